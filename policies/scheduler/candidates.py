"""Narrows the backends that can serve a request to those that should.

Each step of `preferred` is only a preference, so none can leave a request with nowhere to go.
"""

from collections.abc import Iterable, Sequence

from policies.api.request import Request
from policies.scheduler.backend import Backend

# After an outage, the others are given this long to come back before one backend gets it all.
_BACKLOG_S = 5.0
# A backlog as small as this does one backend no harm.
_MIN_BACKLOG_SHARE = 8


def preferred(backends: Sequence[Backend], request: Request, now: float) -> Sequence[Backend]:
    if len(backends) < 2:
        return backends
    model, needed = request.model, request.context_tokens
    for backend in backends:
        if (
            backend.context_tokens.get(model, needed) < needed
            or backend.ejected_until > now
            or backend.shunned_until > now
            or now < sum(backend.slow_start)
        ):
            break
    else:
        return backends  # the usual case, in one pass
    backends = _roomy(backends, model, needed)
    backends = [backend for backend in backends if backend.ejected_until <= now] or backends
    backends = [backend for backend in backends if backend.shunned_until <= now] or backends
    return _within_slow_start(backends, now)


def _roomy(backends: Sequence[Backend], model: str | None, needed: int) -> Sequence[Backend]:
    """The backends whose context fits the estimate, or else those with the longest."""
    lengths = [backend.context_tokens.get(model, needed) for backend in backends]
    enough = min(needed, max(lengths))
    return [each for each, length in zip(backends, lengths, strict=True) if length >= enough]


def _within_slow_start(backends: Sequence[Backend], now: float) -> Sequence[Backend]:
    """Gives a new backend a growing share. It looks idle, so it would get a whole burst."""
    settled = [backend.num_in_flight for backend in backends if backend.is_settled(now)]
    if len(settled) in (0, len(backends)):
        return backends
    usual = sum(settled) / len(settled)
    return [
        each
        for each in backends
        if each.is_settled(now) or each.num_in_flight <= usual * each.slow_start_share(now)
    ]


def sharing_backlog(
    able: list[Backend], fleet: Iterable[Backend], model: str | None, num_waiting: int, now: float
) -> list[Backend]:
    """Of the backends that are back, those that do not yet have their part of what has piled up.

    That part grows with time, in case the other backends stay away.
    """
    num_down = sum(not (each.is_up or each.is_draining) for each in fleet if each.serves(model))
    progress = (now - min(each.slow_start[0] for each in able)) / _BACKLOG_S
    if not num_down or not 0 <= progress < 1:
        return able
    num_requests = num_waiting + sum(each.num_in_flight for each in able)
    share = (1 - progress) / (len(able) + num_down) + progress / len(able)
    most = max(_MIN_BACKLOG_SHARE, share * num_requests)
    return [each for each in able if each.num_in_flight < most]
