"""Decides what follows a failed attempt: a retry, another model, a resumption, or nothing."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from backends.health import Health
from policies.api import Request
from policies.scheduler.backend import Backend
from policies.scheduler.scheduler import Scheduler
from proxy.config.schema import Limits
from proxy.lifecycle.fallbacks import fallback_after
from proxy.protocol import errors
from proxy.protocol.errors import RequestError, Retry
from tracing.timeline import Outcome

# The retries that are in hand with no success at all, and how long successes are remembered.
_LEAST_IN_HAND = 20
_MEMORY_S = 30.0
# These say nothing against the request, which the backend never ran or was told to give up.
_BLAMELESS = (errors.UNREACHABLE, errors.STALE_SOCKET, errors.DRAINED)
_MAX_BLAMELESS_BREAKS = 8
# A text can have this many times its estimated tokens, and an attachment any number.
_MAX_UNDERESTIMATE = 4
_RESUMABLE = (Outcome.BACKEND_ERROR, Outcome.TIMEOUT, Outcome.BUSY)


class RetryBudget:
    """Limits retries by recent successes, so that a failing fleet does not get three times more."""

    def __init__(self, limits: Limits, clock: Callable[[], float]) -> None:
        self.limits = limits
        self._clock = clock
        self._in_hand, self._at = float(_LEAST_IN_HAND), clock()

    @property
    def in_hand(self) -> float:
        kept = math.exp((self._at - self._clock()) / _MEMORY_S)
        least = min(_LEAST_IN_HAND, self.limits.retry_burst)
        return least + (min(self._in_hand, self.limits.retry_burst) - least) * kept

    def add(self, num_retries: float) -> None:
        self._in_hand, self._at = self.in_hand + num_retries, self._clock()


class Shared(NamedTuple):
    """What the lifecycles of all requests work with."""

    scheduler: Scheduler
    retry_budget: RetryBudget
    health_of: Callable[[Backend], Health]


class ResumableStream(Protocol):
    """What the driver knows of a stream, if resuming is enabled."""

    @property
    def max_resumptions(self) -> int: ...

    @property
    def paused_on(self) -> Backend | None:
        """The drained backend that keeps the stream open until another has carried it on."""

    def obstacle(self) -> str | None:
        """The reason why the answer cannot be continued, if one is known."""

    def can_continue_on(self, backend: Backend) -> bool: ...


class FailedAttempt(NamedTuple):
    request: Request
    """The request, or the stage of it that failed."""
    backend: Backend | None
    """It is None if the request was refused in the queue."""
    error: RequestError
    is_mid_reply: bool
    """Whether the client had been sent part of a reply."""
    num_events: int


class NextAttempt(NamedTuple):
    request: Request
    avoid: frozenset[Backend] = frozenset()
    costs_a_retry: bool = False
    stays_on: Backend | None = None
    """The backend whose paused stream goes on, because no other has carried it on."""


class GiveUp(NamedTuple):
    error: RequestError
    """The error that the client is to get."""
    not_resumed: str | None = None


def after_failure(
    failures: Sequence[FailedAttempt],
    request: Request,
    only: Backend | None,
    stream: ResumableStream | None,
    shared: Shared,
) -> NextAttempt | GiveUp:
    """What follows the last of the request's failed attempts. It changes nothing."""
    scheduler, last = shared.scheduler, failures[-1]
    if last.error.is_interruption or last.error is errors.CLIENT_STALLED:
        return GiveUp(last.error)
    if last.is_mid_reply:
        return _resumption(failures, stream, scheduler) if stream else GiveUp(last.error)
    fallback = fallback_after(scheduler, request, last.error)
    retry = _retry([f for f in failures if f.request.model == request.model], request, only, shared)
    # With a model to fall back on, it does not wait for a backend to come back.
    if retry and (not fallback or scheduler.candidates(request, retry.avoid)):
        return retry
    return NextAttempt(fallback) if fallback else GiveUp(last.error)


def _retry(
    failures: Sequence[FailedAttempt], request: Request, only: Backend | None, shared: Shared
) -> NextAttempt | None:
    (scheduler, budget, health_of), (sent, backend, error, *_) = shared, failures[-1]
    if backend is None:
        return None
    request = replace(request, may_split=False)
    if sent.stage != "whole":
        # Whatever went wrong, the request has not yet been tried as the client sent it.
        avoid = frozenset([] if error.is_from_handover(sent) else [backend])
        return NextAttempt(
            request, avoid if scheduler.candidates(sent, avoid, only) else frozenset()
        )
    tries = [each.backend for each in failures if each.backend and each.request.stage == "whole"]
    untried = scheduler.candidates(request, frozenset(tries), only)
    if too_short := _too_short(request, backend, error, untried):
        return NextAttempt(request, too_short.union(tries))
    # A retry on a backend that shows no trouble multiplies no outage.
    costs_a_retry = all(health_of(each).is_refusing for each in untried)
    is_spent = len(tries) > budget.limits.max_retries or (costs_a_retry and budget.in_hand < 1)
    if error.retry is Retry.NEVER or is_spent:
        return None
    if untried:
        return NextAttempt(request, frozenset(tries), costs_a_retry)
    # With every backend down, it waits like a newcomer in case this is a rollout.
    may_wait = error is errors.UNREACHABLE and not any(each.is_up for each in tries)
    is_allowed = may_wait or error.retry is Retry.ANYWHERE
    return NextAttempt(request, costs_a_retry=True) if is_allowed else None


def _too_short(
    request: Request, backend: Backend, error: RequestError, untried: list[Backend]
) -> frozenset[Backend]:
    """The backends to avoid, if the request may have been too long and others have more room."""
    length = backend.context_tokens.get(request.model)
    if not length or error.code not in errors.MAYBE_TOO_LONG:
        return frozenset()
    if not (request.attachment_tokens or request.context_tokens * _MAX_UNDERESTIMATE > length):
        return frozenset()
    lengths = {each: each.context_tokens.get(request.model, 0) for each in untried}
    if (longest := max(lengths.values(), default=0)) <= length:
        return frozenset()
    return frozenset([backend, *(each for each in untried if lengths[each] < longest)])


def _resumption(
    failures: Sequence[FailedAttempt], stream: ResumableStream, scheduler: Scheduler
) -> NextAttempt | GiveUp:
    sent, backend, error, _, num_events = failures[-1]
    request = replace(
        sent,
        arrived_at=scheduler.clock(),
        is_resumption=True,
        may_split=False,
        may_defer_until=0.0,
        may_wait_for_room=False,
        stage="whole",
        prompt_tokens=sent.prompt_tokens + num_events,
        expected_output_tokens=max(1, sent.expected_output_tokens - num_events),
    )
    breaks = [each for each in failures if each.is_mid_reply]
    candidates = frozenset(scheduler.candidates(request))
    able = frozenset(filter(stream.can_continue_on, candidates))
    if backend is None or (error is errors.DRAINED and not able):
        why_not = "no_backend"
    elif error is not errors.NOT_CONTINUED and _is_over_limit(failures, stream.max_resumptions):
        why_not = "limit"
    else:
        why_not = stream.obstacle() or ("" if error.outcome in _RESUMABLE else "refused")
    if (paused_on := stream.paused_on) and (why_not or paused_on is not backend):
        return NextAttempt(request, stays_on=paused_on)
    if why_not:
        cause = next((each for each in reversed(breaks) if each.num_events), breaks[0])
        return GiveUp(cause.error, why_not)
    # With no other backend left, one that failed may be well again or be back soon.
    failed = [each.backend for each in breaks if each.backend]
    choices = frozenset(failed), frozenset(failed[-1:])
    avoid = next((each for each in choices if able - each), frozenset())
    return NextAttempt(request, avoid | (candidates - able))


def _is_over_limit(failures: Sequence[FailedAttempt], max_resumptions: int) -> bool:
    """A break before the first token counts too, since the request may be what kills backends."""

    def is_blameless(failure: FailedAttempt) -> bool:
        return failure.error in _BLAMELESS or failure.error.outcome is Outcome.BUSY

    breaks = [each for each in failures if each.is_mid_reply or each.error is errors.BROKEN]
    num_blameless = sum(map(is_blameless, breaks))
    if is_blameless(failures[-1]):
        return num_blameless > _MAX_BLAMELESS_BREAKS
    return len(breaks) - num_blameless > max_resumptions
