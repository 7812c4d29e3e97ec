"""Narrows the backends that can serve a request to those that should.

Each step of `preferred` is only a preference, so none can leave a request with nowhere to go.
"""

from collections.abc import Sequence

from policies.api.request import Request
from policies.scheduler.backend import Backend

# A backlog as small as this does one backend no harm.
_MIN_BACKLOG_SHARE = 8


def preferred(backends: Sequence[Backend], request: Request, now: float) -> Sequence[Backend]:
    if len(backends) < 2:
        return backends
    backends = _roomy(backends, request)
    backends = [backend for backend in backends if backend.ejected_until <= now] or backends
    backends = [backend for backend in backends if backend.shunned_until <= now] or backends
    return _within_slow_start(backends, now)


def _roomy(backends: Sequence[Backend], request: Request) -> Sequence[Backend]:
    """The backends whose context fits the estimate, or else those with the longest."""
    model, needed = request.model, request.prompt_tokens + (request.max_tokens or 0)
    lengths = [backend.context_tokens.get(model, needed) for backend in backends]
    if min(lengths) >= needed:
        return backends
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


def within_backlog_share(
    backends: list[Backend], num_expected: int, num_waiting: int, progress: float
) -> list[Backend]:
    """After an outage, the backends that do not yet have their part of what has piled up.

    That part grows as `progress` goes from 0 to 1, in case the other backends stay away.
    """
    num_requests = num_waiting + sum(each.num_in_flight for each in backends)
    share = (1 - progress) / num_expected + progress / len(backends)
    most = max(_MIN_BACKLOG_SHARE, share * num_requests)
    return [each for each in backends if each.num_in_flight < most]
