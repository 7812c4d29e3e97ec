"""Narrows the backends that can serve a request to those that should.

Each step of `preferred` is only a preference, so none can leave a request with nowhere to go.
"""

from collections.abc import Sequence

from policies.api.request import Request
from policies.scheduler.backend import Backend


def preferred(backends: Sequence[Backend], request: Request, now: float) -> Sequence[Backend]:
    if len(backends) < 2:
        return backends
    model, needed = request.model, request.prompt_tokens + (request.max_tokens or 0)
    for backend in backends:
        if (
            backend.context_tokens.get(model, needed) < needed
            or backend.ejected_until > now
            or backend.shunned_until > now
            or not backend.is_settled(now)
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
