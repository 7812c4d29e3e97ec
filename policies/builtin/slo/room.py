"""Chooses among backends by their room, and keeps the samples of one prompt together."""

from collections.abc import Sequence

from policies.api import BackendView, Request
from policies.api.backend import shortlist
from policies.api.request import SHORT_PROMPT_TOKENS

# In a decode step, this many tokens of context take about as long as a prompt token does.
_CONTEXT_PER_PROMPT_TOKEN = 400
# A prefill delays the requests that run beside it. In a batch, at least this many soon will.
_SOON_RUNNING = 16
# A prefix is long if it is not short, or if it is this many times as long as the answer.
_ANSWERS_PER_LONG_PREFIX = 4


def with_room_or_prefix(request: Request, backends: Sequence[BackendView]) -> Sequence[BackendView]:
    """The backends that would start the request at once, and any that its prefix makes better."""
    roomy = [backend for backend in backends if not backend.is_full_for(request)] or backends
    if not request.is_batch and len(roomy) == len(backends):
        return backends
    cached = {backend: backend.cached_tokens(request) for backend in shortlist(request, backends)}
    home = _home(request, cached)
    long_tokens = min(
        SHORT_PROMPT_TOKENS, _ANSWERS_PER_LONG_PREFIX * request.expected_output_tokens
    )
    if cached[home] - min(cached.values()) > long_tokens:
        if request.is_batch and home.num_sharing(request):
            return [home]
        return roomy if home in roomy else [*roomy, home]
    whole_tokens = request.tokens_in_blocks(len(request.prompt.blocks))
    if request.is_batch and 0 < whole_tokens <= min(long_tokens, max(cached.values()) + 1):
        # The samples of a prompt are alike in length, so long ones would outgrow one cache.
        counts = [backend.num_sharing(request) for backend in roomy]
        return [each for each, count in zip(roomy, counts, strict=True) if count == min(counts)]
    return roomy


def _home(request: Request, cached_tokens: dict[BackendView, int]) -> BackendView:
    """The backend at which the prefill saved most outweighs the load. Both are in prompt tokens.

    It needs no cost model, since a batch may be the first thing that a proxy sees.
    """
    num_delayed = min([backend.load for backend in cached_tokens]) + _SOON_RUNNING
    step_tokens = 1 + request.prompt_tokens / _CONTEXT_PER_PROMPT_TOKEN
    answer_tokens = step_tokens * request.expected_output_tokens
    return min(
        cached_tokens,
        key=lambda each: each.load * answer_tokens - cached_tokens[each] * num_delayed,
    )
