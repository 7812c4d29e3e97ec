"""The precise index: what a backend's KV events say it has cached, and whether to trust them."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cachetools import LRUCache

from policies.api.prompt import TOKEN_BYTES, Fallback, Tokenized
from policies.api.request import Request
from policies.kv_cache.announced_blocks import AnnouncedBlocks
from policies.kv_cache.approximate import PrefixIndexSettings

EXACT = "exact"

# An engine announces a prompt's blocks before its first token, so this is only for the way here.
_ANNOUNCEMENT_GRACE_S = 1.0
_MAX_UNANNOUNCED = 3


@dataclass(slots=True)
class _Expected:
    """A prompt that has been sent, and not yet announced to its end."""

    blocks: Sequence[int]
    first_new: int
    num_batches_before: int
    has_begun: bool = False
    due_at: float = math.inf


class PreciseCache:
    def __init__(self) -> None:
        self.ranks: Sequence[AnnouncedBlocks] = ()
        """The announced blocks of each data-parallel engine."""
        self.max_blocks = 0
        self.default_cache_tokens = 0
        self.adapters: LRUCache[str, bool] = LRUCache(1024)
        """The LoRA names that events have shown."""
        self.dispatches: Counter[str] = Counter({EXACT: 0})
        self.last_token_fallback: Fallback | None = None
        self._expected: dict[Tokenized, _Expected] = {}
        self._num_batches = self._num_unannounced = 0
        self._is_silent = False

    @property
    def fallback(self) -> Fallback | None:
        """What is wrong with the events, whatever the request."""
        if not self.ranks:
            return Fallback.NO_SOURCE
        for rank in self.ranks:
            if rank.link_fallback or rank.missing:
                return rank.link_fallback or Fallback.PARTIAL
        if self._is_silent:
            return Fallback.SILENT
        if not self.block_tokens:
            return Fallback.NO_EVENTS
        return Fallback.MISMATCH if self._num_unannounced >= _MAX_UNANNOUNCED else None

    @property
    def block_tokens(self) -> int:
        return max([rank.block_tokens for rank in self.ranks], default=0)

    def cached_tokens(self, request: Request) -> int | None:
        """The cached tokens, or None if unknown. With several ranks, it is their mean."""
        if (tokenized := request.tokenized) is None or self.fallback:
            return None
        if (blocks := tokenized.blocks_by_size.get(size := self.block_tokens)) is None:
            return None
        depths = sorted([rank.depth(blocks) for rank in self.ranks])
        for expected in self._expected.values():
            depths[-1] = _shared_depth(blocks, expected.blocks, depths[-1])
        most = (tokenized.num_tokens - 1) // size  # engines always compute the last token
        return sum([min(depth, most) for depth in depths]) * size // len(depths)

    def expect(self, request: Request) -> str:
        """Notes a dispatch, so that its followers match at once. Says how it was matched."""
        if (tokenized := request.tokenized) is None:
            return "not tokenised"
        blocks = tokenized.blocks_by_size.get(self.block_tokens)
        self.last_token_fallback = tokenized.fallback
        fallback = self.fallback or tokenized.fallback
        if blocks is None:  # it was hashed before the first event showed the size of a block
            fallback = fallback or Fallback.NO_EVENTS
        elif (depth := max([rank.depth(blocks) for rank in self.ranks], default=0)) < len(blocks):
            self._expected[tokenized] = _Expected(blocks, blocks[depth], self._num_batches)
        self.dispatches[fallback or EXACT] += 1
        basis = f"approximate index ({fallback})" if fallback else "precise index"
        return f"{basis}, {tokenized.took_s * 1000:.1f} ms to tokenise"

    def note_computed(self, request: Request, now: float) -> None:
        if request.tokenized and (expected := self._expected.get(request.tokenized)):
            expected.due_at = min(expected.due_at, now + _ANNOUNCEMENT_GRACE_S)

    def withdraw(self, request: Request) -> None:
        """Stops expecting events for a request that has ended, unless its prompt was computed."""
        expected = request.tokenized and self._expected.get(request.tokenized)
        if request.tokenized and expected and expected.due_at == math.inf:
            del self._expected[request.tokenized]

    def note_batch(self) -> None:
        """Notes that a batch of events has been applied."""
        self._num_batches += 1
        self._is_silent = False
        for tokenized, expected in list(self._expected.items()):
            if not expected.has_begun and any(expected.first_new in rank for rank in self.ranks):
                expected.has_begun, self._num_unannounced = True, 0
            if any(expected.blocks[-1] in rank for rank in self.ranks):
                del self._expected[tokenized]

    def review(self, now: float, cache_tokens: int | None) -> None:
        """Checks the events against the prompts that the backend is known to have computed."""
        is_whole = not any(rank.link_fallback or rank.missing for rank in self.ranks)
        for tokenized, expected in list(self._expected.items()):
            if expected.due_at > now:
                continue
            del self._expected[tokenized]
            if is_whole and not expected.has_begun:
                if expected.num_batches_before == self._num_batches:
                    self._is_silent = True
                else:
                    self._num_unannounced += 1
        # After a whole cache's worth, a missed block is evicted, or in use and so adopted.
        for rank in self.ranks:
            if rank.watched_tokens * len(self.ranks) >= (cache_tokens or self.default_cache_tokens):
                rank.missing = None

    def blocks_before(self, ids: bytes) -> Sequence[int] | None:
        """What leads up to these whole blocks, if the prompts just sent leave no doubt of it."""
        size, found = self.block_tokens * TOKEN_BYTES, {}
        for tokenized, expected in self._expected.items():
            start = 0
            while (start := tokenized.ids.find(ids[:size], start + 1)) > 0:
                if start % size:
                    start += size - start % size - 1
                elif ids.startswith(tokenized.ids[start : start + len(ids)]):
                    if leading := expected.blocks[: start // size]:
                        found[leading[-1]] = leading
                    if len(found) > 1:
                        return None
        return next(iter(found.values()), None)


def share_memory(settings: PrefixIndexSettings, caches: Collection[PreciseCache]) -> None:
    for cache in caches:
        cache.max_blocks = settings.max_blocks // len(caches)
        cache.default_cache_tokens = settings.default_cache_tokens


def _shared_depth(blocks: Sequence[int], others: Sequence[int], at_least: int) -> int:
    most = min(len(blocks), len(others))
    if at_least >= most or blocks[at_least] != others[at_least]:
        return at_least
    return bisect_left(range(most), True, at_least, key=lambda i: blocks[i] != others[i])
