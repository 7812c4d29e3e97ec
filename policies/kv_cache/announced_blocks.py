"""The blocks that one engine has announced and not yet taken back.

The engine's hashes are opaque, and are called names here. Blocks are matched by our own hashes.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from xxhash import xxh3_64_intdigest

from policies.api.prompt import TOKEN_BYTES, Fallback

BlockName = int | bytes

# A reference in a list, against a block's entries in two tables.
_ANCESTORS_PER_BLOCK = 8


class AnnouncedBlocks:
    """The blocks of one engine. It evicts tails before heads, so a match is a binary search."""

    def __init__(self) -> None:
        self.block_tokens = 0
        """The size of a block, or 0 until an event has shown it."""
        self.link_fallback: Fallback | None = Fallback.DISCONNECTED
        self.missing: str | None = "nothing has been heard"
        """Why the engine may hold blocks that are not here."""
        self.watched_tokens = 0
        """The tokens that were stored since the last block whose event was missed."""
        self._hashes: dict[BlockName, int] = {}
        self._num_holders: dict[int, int] = {}
        self._num_copies: dict[BlockName, int] = {}
        self._ancestors: dict[BlockName, Sequence[int]] = {}
        self._num_ancestors = 0

    def __contains__(self, block: int) -> bool:
        return block in self._num_holders

    @property
    def num_blocks(self) -> int:
        return len(self._num_holders)

    @property
    def memory_blocks(self) -> int:
        """Its memory, in units of what an ordinary block takes."""
        num_entries = max(len(self._hashes), len(self._num_holders))
        return num_entries + self._num_ancestors // _ANCESTORS_PER_BLOCK

    def depth(self, blocks: Sequence[int]) -> int:
        held = self._num_holders
        if not blocks or blocks[0] not in held:
            return 0
        return bisect_left(blocks, True, key=lambda block: block not in held)

    def hash_of(self, name: BlockName) -> int | None:
        return self._hashes.get(name)

    def store(self, names: Sequence[BlockName], blocks: Sequence[int], *, are_new: bool) -> None:
        """Adds blocks. An engine can hold a block twice, and then announces two removals."""
        for name, block in zip(names, blocks, strict=True):
            if name not in self._hashes:
                self._hashes[name] = block
                self._num_holders[block] = self._num_holders.get(block, 0) + 1
            elif are_new:
                self._num_copies[name] = self._num_copies.get(name, 1) + 1

    def adopt(self, name: BlockName, blocks: Sequence[int]) -> None:
        """Takes in a block whose announcement was missed, given the prompt that ends with it.

        Those before it have no known names, but the engine keeps them for at least as long.
        """
        self.store([name], blocks[-1:], are_new=False)
        self._ancestors[name] = ancestors = blocks[:-1]
        self._num_ancestors += len(ancestors)
        for block in ancestors:
            self._num_holders[block] = self._num_holders.get(block, 0) + 1

    def remove(self, names: Iterable[BlockName]) -> None:
        for name in names:
            if num_copies := self._num_copies.pop(name, 0):
                if num_copies > 2:
                    self._num_copies[name] = num_copies - 1
            elif name in self._hashes:
                ancestors = self._ancestors.pop(name, ())
                self._num_ancestors -= len(ancestors)
                for block in (self._hashes.pop(name), *ancestors):
                    if num_left := self._num_holders.pop(block) - 1:
                        self._num_holders[block] = num_left

    def clear(self, missing: str | None = None) -> None:
        """Forgets all blocks. With no reason given, the engine is known to be empty too."""
        self.missing, self.watched_tokens, self._num_ancestors = missing, 0, 0
        self._hashes, self._num_holders, self._num_copies, self._ancestors = {}, {}, {}, {}


def root_hash(adapter: str | None) -> int:
    """What a prompt's first block follows. Each LoRA adapter has a cache of its own."""
    return xxh3_64_intdigest((adapter or "").encode())


def mark_of(extra_keys: Sequence[object]) -> bytes:
    """Sets a block apart from others with the same tokens: a cache salt, an image's digest."""
    return msgspec.msgpack.encode(extra_keys) if extra_keys else b""


def hash_tokens(link: int, ids: bytes, block_tokens: int, marks: Mapping[int, bytes]) -> list[int]:
    """One hash for each whole block, chained from `link`. `marks` is by position among them."""
    size = block_tokens * TOKEN_BYTES
    pieces = [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]
    for position, mark in marks.items():
        if position < len(pieces):
            pieces[position] += mark
    return [link := xxh3_64_intdigest(piece, link) for piece in pieces]
