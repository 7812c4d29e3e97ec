"""Corrects the size of a cache by whether the prompts that it should hold were found there."""

from msgspec import Struct

from policies.api.request import Request
from policies.kv_cache.approximate import ApproximateCache

# A shorter match tells too little about a cache, and is too cheap to matter.
MIN_CHECKED_TOKENS = 256
# Prompt lengths are estimates, so the end of a match may fall on either side of a block's edge.
_BLOCK_MARGIN = 1.25


class ExpectedHit(Struct, eq=False):
    """What the index expects to be cached for one request. All counts are estimated tokens."""

    prompt_tokens: int
    cached_tokens: int
    depth_tokens: int = 0
    """The tokens in the cache that are newer than the end of its match."""
    shared_tokens: int = 0
    """The part of its match that others have used since."""
    is_in_doubt: bool = False
    """Whether the engine may have evicted the match."""
    found_tokens: int | None = None
    """What was really cached, as far as the first token's time shows."""

    @classmethod
    def of(cls, request: Request, cache: ApproximateCache, cached_tokens: int) -> "ExpectedHit":
        run = cache.deepest_run(request) if cached_tokens >= MIN_CHECKED_TOKENS else None
        if run is None or run.pinned_for:
            return cls(request.prompt_tokens, cached_tokens)
        depths = cache.tokens_outliving(run), request.tokens_in_blocks(run.depth)
        return cls(request.prompt_tokens, cached_tokens, *depths, is_in_doubt=True)

    def teach(self, cache: ApproximateCache, found_tokens: int, block_tokens: int) -> None:
        """Tells the cache of a hit or a miss. A difference that blocks explain is no miss."""
        rounding_tokens = max(64, _BLOCK_MARGIN * block_tokens, min(self.prompt_tokens / 8, 1024))
        tolerance = max(0.3 * (self.prompt_tokens - self.cached_tokens), rounding_tokens)
        depth_tokens = self.depth_tokens + max(0, found_tokens - self.shared_tokens)
        if found_tokens < min(self.cached_tokens - tolerance, 0.9 * self.cached_tokens):
            cache.size.note_miss(depth_tokens, cache.num_tokens)
        elif self.cached_tokens - self.shared_tokens >= MIN_CHECKED_TOKENS:
            cache.size.note_hit(depth_tokens)
