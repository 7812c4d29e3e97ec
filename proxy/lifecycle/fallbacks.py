"""Decides when a request for an alias moves on to the next of its models."""

from msgspec.structs import replace

from policies.api import Choice, Refusal, Request
from policies.scheduler.scheduler import Scheduler
from policies.scheduler.waits import Reason, Wait
from proxy.protocol.errors import MAYBE_TOO_LONG, RequestError
from tracing.timeline import Outcome

# A prompt's length is an estimate, so a 400 for one this near the limit is put down to its length.
_NEARLY_TOO_LONG = 0.7
_FAILURES = (Outcome.BACKEND_ERROR, Outcome.TIMEOUT, Outcome.NO_BACKEND)


def first_usable(scheduler: Scheduler, request: Request) -> Request:
    """The request for the first of its models that can take it now, or else as it is."""
    if _can_take(scheduler, request):
        return request
    following = _next_usable(scheduler, request)
    is_better = following and (_can_take(scheduler, following) or not scheduler.candidates(request))
    return following if following and is_better else request


def fallback_after(scheduler: Scheduler, request: Request, error: RequestError) -> Request | None:
    """The request for another model, if one should be tried now that this one has failed."""
    if not request.fallbacks:
        return None
    reasons = _reasons(scheduler, request)
    if error.outcome is Outcome.BUSY:
        should_move = error.is_reply or "overloaded" in reasons
    elif error.code in MAYBE_TOO_LONG:
        should_move = "too_long" in reasons and _overfills(scheduler, request, _NEARLY_TOO_LONG)
    else:
        should_move = error.outcome in _FAILURES or error.code == "backend_404"
    return _next_usable(scheduler, request) if should_move else None


def _next_usable(scheduler: Scheduler, request: Request) -> Request | None:
    """The request for the next model that can take it, or else for the next that is up."""
    last_resort = None
    while request.fallbacks:
        model, *rest = request.fallbacks
        request = replace(request, model=model, fallbacks=tuple(rest), tokenized=None)
        if _can_take(scheduler, request := scheduler.classify(request)):
            return request
        if last_resort is None and scheduler.candidates(request):
            last_resort = request
    return last_resort


def _can_take(scheduler: Scheduler, request: Request) -> bool:
    now, reasons = scheduler.clock(), _reasons(scheduler, request)
    return (
        any(each.ejected_until <= now for each in scheduler.candidates(request))
        and not ("too_long" in reasons and _overfills(scheduler, request, 1.0))
        and not ("overloaded" in reasons and _is_overloaded(scheduler, request))
    )


def _reasons(scheduler: Scheduler, request: Request) -> tuple[str, ...]:
    alias = scheduler.rules.aliases.get(request.alias or "")
    return alias.fall_back_when if alias else ()


def _overfills(scheduler: Scheduler, request: Request, share: float) -> bool:
    """Whether the request needs more than that share of the context on each of its backends."""
    needed = request.context_tokens
    lengths = [each.context_tokens.get(request.model) for each in scheduler.candidates(request)]
    return all(length and needed > share * length for length in lengths)


def _is_overloaded(scheduler: Scheduler, request: Request) -> bool:
    """Whether it would be refused, or would wait in the proxy or past its target in an engine."""
    verdict = scheduler.preview(request)
    if isinstance(verdict, Wait) and verdict.reason is Reason.HOLD and verdict.otherwise:
        verdict = verdict.otherwise
    if not isinstance(verdict, Choice):
        return isinstance(verdict, Wait | Refusal)
    now, allowed_ms = scheduler.clock(), request.targets.ttft_ms or request.targets.total_ms
    backend = next(each for each in scheduler.candidates(request) if each is verdict.backend)
    forecast = backend.forecast(request, now)
    is_late = bool(forecast and allowed_ms and forecast.wait_s * 1000 > allowed_ms)
    return is_late or backend.capacity(request, now).excess > 0
