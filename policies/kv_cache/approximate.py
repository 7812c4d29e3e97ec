"""The approximate index: what each backend has cached, judged from what was sent to it."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from itertools import repeat, takewhile

from msgspec import Struct

from policies.api.prompt import BLOCK_OFFSETS
from policies.api.request import Request
from policies.api.settings import PositiveFloat, PositiveInt, Settings
from policies.kv_cache.cache_size import CacheSize

# A dict entry with its key and its place in a run, when the table is at its emptiest.
_BYTES_PER_BLOCK = 320
# In a burst, more is pinned than an engine can hold. This bounds the work of one eviction.
_MAX_PINS_PASSED = 8


class PrefixIndexSettings(Settings, frozen=True):
    max_memory_mb: PositiveFloat = 256
    default_cache_tokens: PositiveInt = 500_000
    tokenize_timeout_ms: PositiveFloat = 200

    @property
    def max_blocks(self) -> int:
        return int(self.max_memory_mb * 2**20) // _BYTES_PER_BLOCK


class BlockRun(Struct, eq=False):
    """The consecutive blocks that one request was the last to use."""

    blocks: Sequence[int]
    depth: int
    """The number of blocks that come before its first."""
    tokens_per_byte: float
    other_tokens: int
    """What takes room but cannot be matched: the end of the prompt, and the answer."""
    used_at: float
    pinned_for: Request | None = None
    kind: Hashable = None
    """What sort of turn it was, until a later turn takes it over."""
    tokens: int = 0
    pinned_tokens: int = 0


class ApproximateCache:
    """A model of one cache, which evicts as an engine does.

    The least recently used run goes first, from its tail, and running requests are pinned.
    A block therefore never outlives the one before it, which lets a match be a binary search.
    """

    def __init__(self) -> None:
        self.size = CacheSize()
        self.num_tokens = self._pinned_tokens = 0
        self.version = 0
        """A number that changes whenever the content does."""
        self._last_match: tuple[Sequence[int], int, int] = (), 0, 0
        self._owners: dict[int, BlockRun] = {}
        self._runs: OrderedDict[BlockRun, None] = OrderedDict()

    @property
    def num_blocks(self) -> int:
        """Its memory, in blocks. A run takes as much as one."""
        return len(self._owners) + len(self._runs)

    def __contains__(self, block: int) -> bool:
        return block in self._owners

    @property
    def runs(self) -> Iterator[BlockRun]:
        """The runs, least recently used first."""
        return iter(self._runs)

    def cached_blocks(self, request: Request) -> int:
        blocks, owners = request.prompt.blocks, self._owners
        if not blocks or blocks[0] not in owners:
            return 0
        # One decision asks about one prompt many times.
        if self._last_match[0] is not blocks or self._last_match[1] != self.version:
            count = bisect_left(blocks, True, key=lambda block: block not in owners)
            self._last_match = blocks, self.version, count
        return self._last_match[2]

    def cached_tokens(self, request: Request) -> int:
        blocks = request.prompt.blocks
        if not blocks or blocks[0] not in self._owners:
            return 0
        # Engines always compute the last token.
        return min(request.tokens_in_blocks(self.cached_blocks(request)), request.prompt_tokens - 1)

    def has_more_cached(self, request: Request, num_tokens: int) -> bool:
        prompt = request.prompt
        key_bytes = (num_tokens + 1) * prompt.key_bytes / request.prompt_tokens
        index = bisect_left(BLOCK_OFFSETS, key_bytes) - 1
        return 0 <= index < len(prompt.blocks) and prompt.blocks[index] in self._owners

    def deepest_run(self, request: Request) -> BlockRun | None:
        """The run in which the request's match ends."""
        num_blocks = self.cached_blocks(request)
        return self._owners[request.prompt.blocks[num_blocks - 1]] if num_blocks else None

    def tokens_outliving(self, run: BlockRun) -> int:
        """The tokens that would be evicted only after the run: the newer ones, and the pinned."""
        newer = takewhile(lambda each: each is not run, reversed(self._runs))
        return self._pinned_tokens + sum([each.tokens - each.pinned_tokens for each in newer])

    # `PrefixIndex` calls the rest, since it counts the memory.

    def pin(self, request: Request, kind: Hashable, now: float) -> BlockRun:
        prompt = request.prompt
        tail_tokens = request.prompt_tokens - request.tokens_in_blocks(len(prompt.blocks))
        run = BlockRun(
            (), 0, request.prompt_tokens / prompt.key_bytes, tail_tokens, now, request, kind
        )
        self._touch(run, prompt.blocks, now)
        return run

    def unpin(self, run: BlockRun, output_tokens: int, now: float) -> None:
        """Lets the blocks of a request that has ended begin to age, as they do in an engine."""
        if (request := run.pinned_for) and run in self._runs:
            run.other_tokens += output_tokens
            run.pinned_for = None
            self._touch(run, request.prompt.blocks, now)

    def retract(self, run: BlockRun, num_blocks_kept: int) -> None:
        """Takes back the part of a prompt that the backend turned out not to compute."""
        if run in self._runs:
            run.pinned_for = None
            self._cut_tail(run, max(0, num_blocks_kept - run.depth))

    def evict(self, now: float) -> None:
        num_pins_passed, capacity_tokens = 0, self.size.tokens
        while (excess := self.num_tokens - capacity_tokens) > 0:
            run = next(iter(self._runs))
            if run.pinned_for:
                if (num_pins_passed := num_pins_passed + 1) > _MAX_PINS_PASSED:
                    return
                # Later runs may have taken over its first blocks, so it takes them back.
                self._touch(run, run.pinned_for.prompt.blocks, now)
            elif excess >= run.tokens or not run.tokens_per_byte:
                self._cut_tail(run, 0)
            else:
                end = BLOCK_OFFSETS[run.depth] + (run.tokens - excess) / run.tokens_per_byte
                self._cut_tail(run, max(0, bisect_left(BLOCK_OFFSETS, end) - 1 - run.depth))

    def drop_oldest(self) -> None:
        self._cut_tail(next(iter(self._runs)), 0)

    def clear(self) -> None:
        self._owners.clear()
        self._runs.clear()
        self.num_tokens, self._pinned_tokens, self.version = 0, 0, self.version + 1

    def saved(self) -> tuple[list[int], list[int]]:
        """Its blocks in the order of eviction, and the tokens of each. -1 cannot be matched."""
        blocks, tokens = [], []
        for run in self._runs:
            each = (run.tokens - run.other_tokens) // (len(run.blocks) or 1)
            blocks += [-1, *reversed(run.blocks)]
            tokens += [run.tokens - each * len(run.blocks), *repeat(each, len(run.blocks))]
        return blocks, tokens

    def restore(self, blocks: Sequence[int], tokens: Sequence[int]) -> None:
        """Takes in what another process saved, as older than all that is here."""
        for block, size in zip(reversed(blocks), reversed(tokens), strict=True):
            if size and block not in self._owners:
                run = BlockRun([block] if block >= 0 else (), 0, 0.0, size, used_at=0.0)
                self._owners.update(zip(run.blocks, repeat(run)))
                self._runs[run] = None
                self._runs.move_to_end(run, last=False)
                self._recount(run)

    def _touch(self, run: BlockRun, blocks: Sequence[int], now: float) -> None:
        """Makes the run the newest, and the owner of all these blocks."""
        if run.blocks is not blocks:
            depth, owners = 0, self._owners
            while depth < len(blocks) and (owner := owners.get(blocks[depth])) and owner is not run:
                depth += self._take_head(owner, blocks, depth)
            owners.update(zip(blocks, repeat(run)))
            run.blocks, run.depth = blocks, 0
        run.used_at, self._runs[run] = now, None
        self._runs.move_to_end(run)
        self._recount(run)

    def _take_head(self, owner: BlockRun, blocks: Sequence[int], depth: int) -> int:
        """Takes from the run the blocks that it shares with a prompt, and returns their number."""
        own, most = owner.blocks, min(len(owner.blocks), len(blocks) - depth)
        num_shared = bisect_left(range(most), True, key=lambda i: own[i] != blocks[depth + i])
        owner.blocks, owner.depth = own[num_shared:], owner.depth + num_shared
        if len(owner.blocks) < num_shared / 4:
            owner.kind = None
        if not (owner.tokens_per_byte or owner.blocks):  # it was restored, and is that one block
            self._cut_tail(owner, 0)
        else:
            self._recount(owner)
        return num_shared or 1

    def _cut_tail(self, run: BlockRun, num_blocks_kept: int) -> None:
        owners = self._owners
        for block in run.blocks[num_blocks_kept:]:
            if owners.get(block) is run:
                del owners[block]
        run.blocks, run.other_tokens = run.blocks[:num_blocks_kept], 0
        self._recount(run)
        if not run.blocks:
            del self._runs[run]

    def _recount(self, run: BlockRun) -> None:
        size_bytes = BLOCK_OFFSETS[run.depth + len(run.blocks)] - BLOCK_OFFSETS[run.depth]
        tokens = int(size_bytes * run.tokens_per_byte) + run.other_tokens
        self.num_tokens += tokens - run.tokens
        pinned_tokens = tokens if run.pinned_for else 0
        self._pinned_tokens += pinned_tokens - run.pinned_tokens
        run.tokens, run.pinned_tokens, self.version = tokens, pinned_tokens, self.version + 1


class Pin(Struct, frozen=True):
    """A running request's prompt in one cache."""

    cache: ApproximateCache
    run: BlockRun
    num_blocks_before: int
    """How many of its blocks were there already."""


class PrefixIndex:
    """Makes all changes to the approximate caches, so that one memory cap holds over them."""

    def __init__(self) -> None:
        self._max_blocks = PrefixIndexSettings().max_blocks
        self._sizes: dict[ApproximateCache, int] = {}
        self.num_blocks = 0

    def configure(self, settings: PrefixIndexSettings, caches: set[ApproximateCache]) -> None:
        for removed in self._sizes.keys() - caches:
            removed.clear()
        for cache in caches:
            cache.size.default_tokens = settings.default_cache_tokens
        self._max_blocks, self._sizes = (
            settings.max_blocks,
            {each: each.num_blocks for each in caches},
        )
        self.num_blocks = sum(self._sizes.values())
        for cache in caches:
            self._note_change(cache)

    def pin(
        self, cache: ApproximateCache, request: Request, kind: Hashable, now: float
    ) -> Pin | None:
        """Stores the prompt of a request that starts to run."""
        if cache not in self._sizes or not (request.prompt.key_bytes and cache.size.tokens):
            return None
        num_blocks_before = cache.cached_blocks(request)
        run = cache.pin(request, kind, now)
        cache.evict(now)
        self._note_change(cache)
        return Pin(cache, run, num_blocks_before)

    def unpin(self, pin: Pin, output_tokens: int | None, now: float) -> None:
        """Ends a request. `output_tokens` is None if the backend did not compute its prompt."""
        if output_tokens is None:
            pin.cache.retract(pin.run, pin.num_blocks_before)
        else:
            pin.cache.unpin(pin.run, output_tokens, now)
            pin.cache.evict(now)
        self._note_change(pin.cache)

    def restore(
        self, cache: ApproximateCache, blocks: Sequence[int], tokens: Sequence[int]
    ) -> None:
        if cache in self._sizes:
            cache.restore(blocks, tokens)
            self._note_change(cache)

    def clear(self, cache: ApproximateCache) -> None:
        cache.clear()
        self._note_change(cache)

    def _note_change(self, cache: ApproximateCache) -> None:
        """Counts the cache's memory again, and keeps the total under the cap."""
        while cache in self._sizes:
            num_blocks = cache.num_blocks
            self.num_blocks += num_blocks - self._sizes[cache]
            self._sizes[cache] = num_blocks
            if self.num_blocks <= self._max_blocks:
                return
            cache = max(self._sizes, key=self._sizes.__getitem__)
            cache.drop_oldest()
