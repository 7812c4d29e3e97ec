"""Applies one publisher's event batches to the precise index of its cache."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from backends.kv_events.pages import BLOCK_TOKENS, Pages
from backends.kv_events.wire import (
    BlockRemoved,
    BlockStored,
    SaltedBlockStored,
    decode_event,
    split_batch,
)
from policies.kv_cache.announced_blocks import (
    AnnouncedBlocks,
    BlockName,
    hash_tokens,
    mark_of,
    root_hash,
)
from policies.kv_cache.precise import PreciseCache

# Blocks on other media must be fetched first, so they are not what a forecast means by cached.
_MAIN_MEDIA = (None, "GPU")
# The other kinds (sliding windows, Mamba) keep only some of a prompt's blocks.
_FULL_ATTENTION_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
_BLOCKS_PER_STEP = 256


class Reader:
    def __init__(
        self,
        cache: PreciseCache,
        blocks: AnnouncedBlocks,
        on_reset: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_reset` is called when the engine empties its cache."""
        self._on_reset = on_reset
        self._pages = Pages()
        self._cache = cache
        self._blocks = blocks
        self._group: int | None = None

    def restart(self) -> None:
        """Forgets everything, as the engine may have come back with another model or block size."""
        self._blocks.clear("nothing has been heard")
        self._blocks.block_tokens, self._group = 0, None
        self._pages.clear()

    def apply(self, payload: bytes, *, is_live: bool) -> Iterator[None]:
        """Applies a batch, yielding after each small step. Raises ValueError if it is malformed."""
        blocks, cache, num_done = self._blocks, self._cache, 0
        for raw in split_batch(payload):
            for num_blocks in self._apply_event(decode_event(raw), is_live):
                memory_blocks = blocks.memory_blocks + self._pages.memory_blocks
                if memory_blocks * len(cache.ranks) > cache.max_blocks:
                    self._pages.clear()
                    blocks.clear("its blocks outgrew their share of prefix_index.max_memory_mb")
                if (num_done := num_done + num_blocks) >= _BLOCKS_PER_STEP:
                    num_done = 0
                    yield
        cache.note_batch()

    def _apply_event(self, event: object, is_live: bool) -> Iterator[int]:
        yield 1
        if isinstance(event, BlockStored):
            if self._is_in_pages(event):
                event = self._pages.join(event)
            if self._should_index(event):
                yield from self._store(event, is_live)
        elif not isinstance(event, BlockRemoved):
            self._blocks.clear()
            self._pages.clear()
            if is_live:
                self._on_reset()
        elif event.medium in _MAIN_MEDIA and event.group_idx in (None, self._group):
            if self._pages.memory_blocks:
                self._pages.remove(set(event.block_hashes))
            for start in range(0, len(event.block_hashes), _BLOCKS_PER_STEP):
                self._blocks.remove(names := event.block_hashes[start : start + _BLOCKS_PER_STEP])
                yield len(names)

    def _is_in_pages(self, event: BlockStored) -> bool:
        is_single = event.block_size == 1 and event.group_idx is None
        may_join = self._blocks.block_tokens in (0, BLOCK_TOKENS)
        return is_single and may_join and event.medium in _MAIN_MEDIA

    def _should_index(self, event: BlockStored) -> bool:
        """Whether the event has whole blocks of the one KV cache group that is indexed."""
        blocks, size = self._blocks, event.block_size
        if event.medium not in _MAIN_MEDIA or event.kv_cache_spec_kind not in _FULL_ATTENTION_KINDS:
            return False
        if not event.block_hashes or (blocks.block_tokens and event.group_idx != self._group):
            return False
        if not size or len(event.token_ids) != size * len(event.block_hashes):
            if event.kv_cache_spec_kind is None and event.group_idx is not None:
                return False  # a sparse group, from a version that does not name the kinds
            raise ValueError("a BlockStored's tokens do not fill its blocks")
        if size > blocks.block_tokens:  # earlier, smaller sizes were parts of blocks
            blocks.clear(blocks.missing)
            blocks.block_tokens, self._group = size, event.group_idx
        return size == blocks.block_tokens

    def _store(self, event: BlockStored, is_live: bool) -> Iterator[int]:
        blocks, size, parent = self._blocks, event.block_size, event.parent_block_hash
        adapter = event.lora_name or (f"#{event.lora_id}" if event.lora_id else None)
        if adapter:
            self._cache.adapters[adapter] = True
        # An engine does not recompute a first block that it has. So known blocks from the start of
        # a prompt report a reuse (`kv_cache_report_mode`), not a second copy.
        are_new = parent is not None
        for start in range(0, len(event.block_hashes), _BLOCKS_PER_STEP):
            end = start + _BLOCKS_PER_STEP
            names = event.block_hashes[start:end]
            ids = array("I", cast(list[int], event.token_ids[start * size : end * size])).tobytes()
            marks = _marks((event.extra_keys or [])[start:end], event.lora_name)
            if parent is None and isinstance(event, SaltedBlockStored) and event.cache_salt:
                marks = {0: mark_of([event.cache_salt])}
            link = root_hash(adapter) if parent is None else self._hash_of(parent, ids)
            if link is not None:
                blocks.store(names, hash_tokens(link, ids, size, marks), are_new=are_new)
            if is_live:
                blocks.watched_tokens += len(names) * size
            parent = names[-1]
            yield len(names)

    def _hash_of(self, parent: BlockName, ids: bytes) -> int | None:
        """The parent's hash.

        A missed parent is inferred, as a busy prefix is not announced again.
        """
        blocks = self._blocks
        if blocks.hash_of(parent) is None and (leading := self._cache.blocks_before(ids)):
            blocks.adopt(parent, leading)
        return blocks.hash_of(parent)


def _marks(extra_keys: Sequence[Sequence[object] | None], adapter: str | None) -> dict[int, bytes]:
    """Each block's extra keys as bytes, less the adapter's name, which is in the root hash."""
    return {
        position: mark_of(keys[1:] if adapter and keys[0] == adapter else keys)
        for position, keys in enumerate(extra_keys)
        if keys
    }
