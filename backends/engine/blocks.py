"""Hands out the KV cache in blocks, and finds the blocks that a prompt shares with earlier ones."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator
from hashlib import blake2b
from itertools import groupby
from typing import NamedTuple

from backends.engine.sequence import Sequence


class Stored(NamedTuple):
    """Consecutive blocks of a sequence have entered the prefix cache."""

    hashes: list[bytes]
    parent: bytes | None
    tokens: "array[int]"
    cache_salt: str


class Removed(NamedTuple):
    hash: bytes


class Cleared(NamedTuple):
    pass


CacheEvent = Stored | Removed | Cleared


class BlockManager:
    """Allocates KV blocks. A free block keeps its content until it is needed for another."""

    def __init__(self, num_blocks: int, block_tokens: int) -> None:
        self.num_blocks = num_blocks
        self.block_tokens = block_tokens
        self.on_event: Callable[[CacheEvent], None] | None = None
        self._num_holders = [0] * num_blocks
        self._free = OrderedDict.fromkeys(range(num_blocks))  # next to be overwritten first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def start(self, sequence: Sequence, num_tokens: int) -> bool:
        """Gives the sequence its cached prefix and room for `num_tokens` in all, if that fits."""
        # The last token is always computed, since the next one comes from its logits.
        cached = self._find_prefix(sequence, len(sequence.tokens) - 1)
        num_in_use = sum(block not in self._free for block in cached)
        if self._blocks_for(num_tokens) - num_in_use > self.num_free:
            return False
        for block in cached:
            self._free.pop(block, None)
            self._num_holders[block] += 1
        sequence.blocks, sequence.num_computed = cached, len(cached) * self.block_tokens
        return self.grow(sequence, num_tokens)

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Gives the sequence room for `num_tokens` in all, if that fits."""
        num_needed = self._blocks_for(num_tokens) - len(sequence.blocks)
        if num_needed > self.num_free:
            return False
        for _ in range(num_needed):
            block, _ = self._free.popitem(last=False)
            if block in self._hash_by_block:
                del self._block_by_hash[digest := self._hash_by_block.pop(block)]
                if self.on_event:
                    self.on_event(Removed(digest))
            self._num_holders[block] = 1
            sequence.blocks.append(block)
        return True

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """Counts that many more tokens as computed, and offers the blocks they fill to others."""
        first = sequence.num_computed // self.block_tokens
        sequence.num_computed += num_tokens
        filled = range(first, sequence.num_computed // self.block_tokens)
        for index in filled:
            digest, block = self._hash(sequence, index), sequence.blocks[index]
            if self._block_by_hash.setdefault(digest, block) == block:
                self._hash_by_block[block] = digest
        if filled and self.on_event:
            for event in self._stored(sequence, filled):
                self.on_event(event)

    def release(self, sequence: Sequence) -> None:
        # Tail first, so that it is overwritten before the head that more prompts share.
        for block in reversed(sequence.blocks):
            self._num_holders[block] -= 1
            if not self._num_holders[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_by_block)
        sequence.blocks, sequence.num_computed = [], 0

    def forget_prefixes(self) -> bool:
        """Empties the prefix cache, or returns False if any block is in use."""
        if self.num_free < self.num_blocks:
            return False
        self._block_by_hash.clear()
        self._hash_by_block.clear()
        if self.on_event:
            self.on_event(Cleared())
        return True

    def _stored(self, sequence: Sequence, filled: range) -> Iterator[Stored]:
        """The events for newly filled blocks, less those that repeat a cached one."""
        hashes, size = sequence.block_hashes, self.block_tokens
        for is_new, run in groupby(filled, lambda at: sequence.blocks[at] in self._hash_by_block):
            if is_new:
                indices = list(run)
                first, end = indices[0], indices[-1] + 1
                parent = hashes[first - 1] if first else None
                tokens = sequence.tokens[first * size : end * size]
                yield Stored(hashes[first:end], parent, tokens, sequence.cache_salt)

    def _find_prefix(self, sequence: Sequence, max_tokens: int) -> list[int]:
        blocks = []
        for index in range(max_tokens // self.block_tokens):
            if (block := self._block_by_hash.get(self._hash(sequence, index))) is None:
                break
            blocks.append(block)
        return blocks

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        """A block's hash. It is cryptographic, as a collision would leak another client's text."""
        hashes, size = sequence.block_hashes, self.block_tokens
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else blake2b(sequence.cache_salt.encode()).digest()
            tokens = sequence.tokens[len(hashes) * size : (len(hashes) + 1) * size]
            hashes.append(blake2b(tokens, key=parent, digest_size=16).digest())
        return hashes[index]

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_tokens)
