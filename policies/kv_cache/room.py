"""How much a cache can take in before it evicts a session that is expected back."""

import math
from collections.abc import Callable

from policies.api.request import Request
from policies.kv_cache.approximate import ApproximateCache
from policies.kv_cache.sessions import TurnKind

# The sessions that are in a cache grow with every turn, and need this share of it for that.
HEADROOM = 0.1
# If fewer of the prompts that should be cached are, keeping sessions there would be in vain.
_MIN_HIT_SHARE = 0.3
_VALID_S = 0.1


class SessionRoom:
    """The room in one cache. It is measured again when the cache changes, or after a moment."""

    def __init__(self, keep_s: Callable[[TurnKind], float]) -> None:
        self._keep_s = keep_s
        self._measured: tuple[ApproximateCache, int, int] | None = None
        self._tokens = math.inf
        self._oldest_live_at = math.inf

    def left_after(self, request: Request, cache: ApproximateCache, now: float) -> float:
        """The tokens to spare once it has this request too, or infinity if nothing is at stake."""
        if (state := (cache, cache.version, int(now / _VALID_S))) != self._measured:
            self._measured = state
            self._measure(cache, now)
        if self._tokens == math.inf:
            return math.inf
        needed_tokens = request.expected_tokens - cache.cached_tokens(request)
        run = cache.deepest_run(request)
        if run and not run.pinned_for and run.used_at < self._oldest_live_at:
            needed_tokens += run.tokens  # what is left of its own prompt was counted as room
        return self._tokens - needed_tokens

    def _measure(self, cache: ApproximateCache, now: float) -> None:
        """Measures the room, which ends at the oldest live session because engines evict by age."""
        self._tokens = self._oldest_live_at = math.inf
        capacity_tokens = cache.size.known_tokens
        if not capacity_tokens or cache.size.hit_share < _MIN_HIT_SHARE:
            return
        tokens, has_session = capacity_tokens * (1 - HEADROOM) - cache.num_tokens, False
        kept_s: dict[object, float] = {None: 0.0}
        for run in cache.runs:
            if (kind := run.kind) not in kept_s:
                assert isinstance(kind, TurnKind)
                kept_s[kind] = self._keep_s(kind)
            if run.pinned_for:
                has_session = has_session or bool(kept_s[kind])
            elif now - run.used_at < kept_s[kind]:
                has_session, self._oldest_live_at = True, run.used_at
                break
            else:
                tokens += run.tokens
        if has_session:
            self._tokens = tokens
