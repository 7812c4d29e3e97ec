"""Decides whether a request that failed gets another try, and where."""

import math
from collections.abc import Callable

from backends.health import Health
from policies.scheduler.backend import Backend
from policies.scheduler.lease import Lease
from policies.scheduler.scheduler import Scheduler
from proxy.config.schema import Limits
from proxy.protocol import errors
from proxy.protocol.errors import RequestError, Retry
from tracing.timeline import Outcome

# The retries that are in hand with no success at all, and how long successes are remembered.
_LEAST_IN_HAND = 20
_MEMORY_S = 30.0


class RetryBudget:
    """Limits retries by recent successes, so that a failing fleet does not get three times more."""

    def __init__(self, limits: Limits, clock: Callable[[], float]) -> None:
        self.limits = limits
        self._clock = clock
        self._in_hand, self._at = float(_LEAST_IN_HAND), clock()

    @property
    def has_retry(self) -> bool:
        return self._refresh() >= 1

    def note_success(self) -> None:
        self._in_hand = self._refresh() + self.limits.retry_share

    def take(self) -> None:
        self._in_hand = self._refresh() - 1

    def _refresh(self) -> float:
        kept = math.exp((self._at - (now := self._clock())) / _MEMORY_S)
        least = min(_LEAST_IN_HAND, self.limits.retry_burst)
        in_hand = min(self._in_hand, self.limits.retry_burst)
        self._in_hand, self._at = least + (in_hand - least) * kept, now
        return self._in_hand


class Retries:
    """The tries of one request."""

    _last: Lease

    def __init__(
        self,
        scheduler: Scheduler,
        budget: RetryBudget,
        health_of: Callable[[Backend], Health],
        only: Backend | None,
    ) -> None:
        self._scheduler = scheduler
        self._budget = budget
        self._health_of = health_of
        self._only = only
        self._tried = frozenset[Backend]()
        self._num_colocated_tries = 0

    def note_call(self, lease: Lease) -> None:
        self._last = lease
        if lease.request.stage == "whole":
            self._tried |= {lease.backend}
            self._num_colocated_tries += 1

    def claim(self, error: RequestError) -> frozenset[Backend]:
        """Takes a retry from the budget, and returns the backends that it must keep off."""
        avoid = self.avoid_after(error)
        if self._last.request.stage == "whole" and not self._is_free():
            self._budget.take()
        return avoid or frozenset()

    def _untried(self) -> list[Backend]:
        return self._scheduler.candidates(self._last.request, self._tried, self._only)

    def _is_free(self) -> bool:
        """Whether a backend is left that shows no trouble. A retry there multiplies no outage."""
        return any(not self._health_of(each).is_refusing for each in self._untried())

    def avoid_after(self, error: RequestError) -> frozenset[Backend] | None:
        """The backends that a retry must keep off, or None if there is to be no retry."""
        request, candidates = self._last.request, self._scheduler.candidates
        if request.stage != "whole":
            # Whatever went wrong, the request has not yet been tried as the client sent it.
            if error.outcome in (Outcome.CLIENT_LEFT, Outcome.CLIENT_STALLED):
                return None
            avoid = frozenset([] if error.is_from_handover(request) else [self._last.backend])
            return avoid if candidates(request, avoid, self._only) else frozenset()
        if (
            error.retry is Retry.NEVER
            or not (self._budget.has_retry or self._is_free())
            or self._num_colocated_tries > self._budget.limits.max_retries
        ):
            return None
        if self._untried():
            return self._tried
        # With every backend down, it waits like a newcomer in case this is a rollout.
        may_wait = error is errors.UNREACHABLE and not any(each.is_up for each in self._tried)
        return frozenset() if may_wait or error.retry is Retry.ANYWHERE else None
