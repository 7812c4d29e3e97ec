"""Chooses among backends by their room, and keeps the samples of one prompt together."""

from collections.abc import Sequence
from operator import attrgetter

from policies.api import BackendView, Request

# In a decode step, this many tokens of context take about as long as a prompt token does.
_CONTEXT_PER_PROMPT_TOKEN = 400
# A prefill delays the requests that run beside it. In a batch, at least this many soon will.
_SOON_RUNNING = 16

_load = attrgetter("load")


def with_room_or_prefix(request: Request, backends: Sequence[BackendView]) -> Sequence[BackendView]:
    """The backends that would start the request at once, and the one that is worth a wait."""
    roomy = [backend for backend in backends if not backend.is_full]
    if not request.is_batch and len(roomy) in (0, len(backends)):
        return backends
    idlest = min(roomy or backends, key=_load)
    warmest = max(backends, key=lambda backend: (backend.cached_tokens(request), -backend.load))
    if not _is_worth_staying(request, warmest, idlest):
        return _apart_from_its_samples(request, roomy or backends, warmest)
    if request.is_batch and warmest.num_sharing(request):
        return [warmest]
    return [*roomy, warmest] if roomy and warmest.is_full else roomy or backends


def _apart_from_its_samples(
    request: Request, backends: Sequence[BackendView], warmest: BackendView
) -> Sequence[BackendView]:
    """Spreads the samples of a short prompt. If they are long, they would outgrow one cache."""
    whole_tokens = request.tokens_in_blocks(len(request.prompt.blocks))
    if not (request.is_batch and 0 < whole_tokens <= warmest.cached_tokens(request) + 1):
        return backends
    counts = [backend.num_sharing(request) for backend in backends]
    return [each for each, count in zip(backends, counts, strict=True) if count == min(counts)]


def _is_worth_staying(request: Request, warmest: BackendView, idlest: BackendView) -> bool:
    """Whether a second prefill would delay more than the imbalance does. Both are in tokens.

    It needs no cost model, since a batch may be the first thing that a proxy sees.
    """
    saved_tokens = warmest.cached_tokens(request) - idlest.cached_tokens(request)
    if saved_tokens <= request.expected_output_tokens:
        return False
    step_tokens = 1 + request.prompt_tokens / _CONTEXT_PER_PROMPT_TOKEN
    imbalance_tokens = (warmest.load - idlest.load) * step_tokens * request.expected_output_tokens
    return saved_tokens * (idlest.load + _SOON_RUNNING) > imbalance_tokens
