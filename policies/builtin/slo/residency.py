"""Admission by residency: a cold turn waits, so that the sessions in the caches stay there.

When live sessions outgrow the caches, each is evicted just before it returns, every turn becomes a
full prefill, and the fleet does less than it did with fewer users.
"""

from collections.abc import Sequence

from policies.api import BackendView, CacheLoad, Context, Defer, Request

# A turn is warm where this share of what it has in common with the turn before is still cached.
_WARM_SHARE = 0.8
# A request is short if it adds no more than this share of a cache.
_SHORT_SHARE = 0.02
# A tenant need not wait while its sessions take less than this part of its share of the caches.
_ENTITLED_SHARE = 0.7


def with_room(
    request: Request, backends: Sequence[BackendView], context: Context
) -> Sequence[BackendView] | Defer:
    """The backends on which the request would evict no live session, or else a wait for one."""
    if not request.may_defer_until or request.expected_tokens <= _short_tokens(backends[0]):
        return backends
    load = context.cache_load()
    if not load.live_tokens > load.cache_tokens > 0:
        return backends
    room = {backend: backend.room_left_after(request, context.now) for backend in backends}
    if fitting := [each for each in backends if room[each] >= 0 or _is_cheap(request, each)]:
        return fitting
    if context.now < request.may_defer_until and not _is_entitled(request, load):
        return Defer(f"its {request.prompt_tokens:,} tokens would evict a live session")
    return [max(backends, key=room.__getitem__)]


def _short_tokens(backend: BackendView) -> float:
    return _SHORT_SHARE * (backend.cache_tokens or 0)


def _is_cheap(request: Request, backend: BackendView) -> bool:
    """Whether the turn is warm there, or adds little."""
    warm_tokens = request.prompt_tokens - _short_tokens(backend)
    if request.session and request.session.kept_tokens:
        warm_tokens = min(warm_tokens, _WARM_SHARE * request.session.kept_tokens)
    return warm_tokens <= 0 or backend.has_more_cached(request, int(warm_tokens))


def _is_entitled(request: Request, load: CacheLoad) -> bool:
    """Whether other tenants, or lower priorities, hold room that is this tenant's share."""
    live_tokens, own = load.resident_tokens, request.tenant._replace(priority=request.priority)
    if not any(each != own and each.priority <= own.priority for each in live_tokens):
        return False
    left_tokens = load.cache_tokens
    left_tokens -= sum(
        tokens for each, tokens in live_tokens.items() if each.priority > own.priority
    )
    weights = sum(each.weight for each in {own, *live_tokens} if each.priority == own.priority)
    share_tokens = left_tokens * own.weight / weights
    return live_tokens.get(own, 0) + request.prompt_tokens <= _ENTITLED_SHARE * share_tokens
