"""The approximate index: what each backend has cached, judged from what was sent to it."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import count

from policies.api.request import Prompt, Request
from policies.kv_cache.prefix_hashes import BLOCK_BYTES, BLOCK_OFFSETS
from policies.settings import PositiveFloat, PositiveInt, Settings

# An OrderedDict entry with its key and value, when the table is at its emptiest.
_BYTES_PER_BLOCK = 320


class PrefixIndexSettings(Settings, frozen=True):
    max_memory_mb: PositiveFloat = 256
    default_cache_tokens: PositiveInt = 500_000
    tokenize_timeout_ms: PositiveFloat = 200

    @property
    def max_blocks(self) -> int:
        return int(self.max_memory_mb * 2**20) // _BYTES_PER_BLOCK


class ApproximateCache:
    """Evicts as the engine does: least recently used first, and a prompt's tail before its head.

    A block therefore never outlives the one before it, which lets a match be a binary search.
    """

    def __init__(self) -> None:
        self.capacity_tokens: int | None = None
        self.num_tokens = 0
        self.newest: Prompt | None = None
        self.tokens_by_block: OrderedDict[Hashable, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self.tokens_by_block)

    def cached_blocks(self, request: Request) -> int:
        blocks, held = request.prompt.blocks, self.tokens_by_block
        if not blocks or blocks[0] not in held:
            return 0
        return bisect_left(blocks, True, key=lambda block: block not in held)

    def cached_tokens(self, request: Request) -> int:
        if not (num_blocks := self.cached_blocks(request)):
            return 0
        # Engines always compute the last token.
        return min(request.tokens_in_blocks(num_blocks), request.prompt_tokens - 1)

    def has_more_cached(self, request: Request, num_tokens: int) -> bool:
        prompt = request.prompt
        key_bytes = (num_tokens + 1) * prompt.key_bytes / request.prompt_tokens
        index = bisect_left(BLOCK_OFFSETS, key_bytes) - 1
        return 0 <= index < len(prompt.blocks) and prompt.blocks[index] in self.tokens_by_block

    def evict_down_to(self, capacity_tokens: int) -> None:
        num_tokens, pop = self.num_tokens, self.tokens_by_block.popitem
        while num_tokens > capacity_tokens:
            num_tokens -= pop(False)[1]
        self.num_tokens = num_tokens

    def evict_oldest(self) -> None:
        self.num_tokens -= self.tokens_by_block.popitem(last=False)[1]


class PrefixIndex:
    """Writes to every approximate cache, so that one memory cap holds over them all."""

    def __init__(self) -> None:
        self._settings = PrefixIndexSettings()
        self._caches: set[ApproximateCache] = set()
        self._filler_ids = count(-1, -1)  # block hashes are never negative
        self.num_blocks = 0

    def configure(self, settings: PrefixIndexSettings, caches: set[ApproximateCache]) -> None:
        for removed in self._caches - caches:
            self.clear(removed)
        self._settings, self._caches = settings, caches
        self._enforce_memory_cap()

    def store(self, cache: ApproximateCache, request: Request, output_tokens: int = 0) -> None:
        """Marks the prompt as just used. Its answer takes room too, but cannot be matched."""
        prompt, held = request.prompt, cache.tokens_by_block
        if cache not in self._caches or not prompt.key_bytes:
            return
        blocks_before, added_tokens = len(held), output_tokens
        if output_tokens:
            held[next(self._filler_ids)] = output_tokens
        tokens_per_byte = request.prompt_tokens / prompt.key_bytes
        # If nothing was stored since its dispatch, it is still there and still the newest.
        is_newest, cache.newest = cache.newest is prompt, prompt
        blocks = () if is_newest else prompt.blocks
        for block, size_bytes in zip(blocks[::-1], BLOCK_BYTES[: len(blocks)][::-1], strict=True):
            if block in held:
                held.move_to_end(block)
            else:
                held[block] = tokens = int(size_bytes * tokens_per_byte + 0.5)
                added_tokens += tokens
        cache.num_tokens += added_tokens

        capacity_tokens = cache.capacity_tokens
        if capacity_tokens is None:
            capacity_tokens = self._settings.default_cache_tokens
        cache.evict_down_to(capacity_tokens)
        self.num_blocks += len(held) - blocks_before
        self._enforce_memory_cap()

    def restore(
        self, cache: ApproximateCache, blocks: Sequence[int], tokens: Sequence[int]
    ) -> None:
        """Takes another process's snapshot, oldest first, as older than all that is there."""
        held = cache.tokens_by_block
        if cache not in self._caches:
            return
        for saved, size in zip(reversed(blocks), reversed(tokens), strict=True):
            if (block := saved if saved >= 0 else next(self._filler_ids)) not in held:
                held[block] = size
                held.move_to_end(block, last=False)
                cache.num_tokens += size
                self.num_blocks += 1
        self._enforce_memory_cap()

    def retract(self, cache: ApproximateCache, request: Request, keep_blocks: int) -> None:
        """Takes back the part of a prompt that the backend turned out not to compute."""
        cache.newest = None
        for block in request.prompt.blocks[keep_blocks:]:
            if block in cache.tokens_by_block:
                cache.num_tokens -= cache.tokens_by_block.pop(block)
                self.num_blocks -= 1

    def clear(self, cache: ApproximateCache) -> None:
        self.num_blocks -= len(cache)
        cache.tokens_by_block.clear()
        cache.num_tokens, cache.newest = 0, None

    def _enforce_memory_cap(self) -> None:
        max_blocks = self._settings.max_blocks
        while (excess := self.num_blocks - max_blocks) > 0:
            largest = max(self._caches, key=len)
            for _ in range(min(excess, len(largest) // 2 + 1)):
                largest.evict_oldest()
                self.num_blocks -= 1
