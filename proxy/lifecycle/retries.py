"""Decides whether a request that failed gets another try, and where."""

from dataclasses import dataclass

from policies.scheduler.backend import Backend
from policies.scheduler.lease import Lease
from policies.scheduler.scheduler import Scheduler
from proxy.config.schema import Limits
from proxy.lifecycle import errors
from proxy.lifecycle.errors import RequestError, Retry
from tracing.timeline import Outcome


@dataclass(slots=True)
class RetryBudget:
    """Limits the retries of all requests, so that a failing fleet does not get three times more."""

    limits: Limits
    owed: float = 0.0

    def note_request(self) -> None:
        self.owed = max(0.0, self.owed - self.limits.retry_share)

    @property
    def has_retry(self) -> bool:
        return self.owed + 1 <= self.limits.retry_burst


class Retries:
    """The tries of one request."""

    _last: Lease

    def __init__(self, scheduler: Scheduler, budget: RetryBudget, only: Backend | None) -> None:
        self._scheduler = scheduler
        self._budget = budget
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
        self._budget.owed += self._last.request.stage == "whole"
        return avoid or frozenset()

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
            or not self._budget.has_retry
            or self._num_colocated_tries > self._budget.limits.max_retries
        ):
            return None
        if candidates(request, self._tried, self._only):
            return self._tried
        # With every backend down, it waits like a newcomer in case this is a rollout.
        may_wait = error is errors.UNREACHABLE and not any(each.is_up for each in self._tried)
        return frozenset() if may_wait or error.retry is Retry.ANYWHERE else None
