"""Lays a step out as integers, which reach the GPU in one copy."""

from array import array
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from backends.engine.scheduler import Chunk
from backends.engine.settings import MAX_SPECULATIVE_TOKENS

# Each token of a chunk this short attends as a decode does, so drafts fit in a CUDA graph too.
_MAX_DECODE_TOKENS = 1 + MAX_SPECULATIVE_TOKENS


class Batch(NamedTuple):
    """A step on the device. A row is a token's place in the step."""

    tokens: Tensor
    positions: Tensor
    """Each token's place in its sequence, or -1 if it is padding."""
    table_starts: Tensor
    """Where the blocks of each token's sequence start in `block_table`."""
    decode_tiles: Tensor
    """Pairs of a first row and a number of rows, which here is always one."""
    prefill_tiles: Tensor
    """The same pairs for the longer chunks."""
    block_table: Tensor


class BatchLayout:
    """The fields of a `Batch`, on the host."""

    def __init__(self, chunks: list[Chunk], block_tokens: int, tile_tokens: int) -> None:
        self._columns: list[list[int]] = [[] for _ in Batch._fields]
        tokens, positions, table_starts, decode_tiles, prefill_tiles, table = self._columns
        for _, start, new_tokens, blocks, _ in chunks:
            first, size = len(tokens), len(new_tokens)
            tokens += new_tokens
            positions += range(start, start + size)
            table_starts += [len(table)] * size
            table += blocks[: (start + size - 1) // block_tokens + 1]
            if size <= _MAX_DECODE_TOKENS:
                for row in range(first, first + size):
                    decode_tiles += row, 1
            else:  # the last tiles take longest, so they start first
                for row in reversed(range(first, first + size, tile_tokens)):
                    prefill_tiles += row, min(tile_tokens, first + size - row)
        self.num_tokens = len(tokens)
        self.has_prefill = bool(prefill_tiles)

    def pad(self, num_rows: int) -> None:
        """Adds decodes that touch no block, up to that many rows in all."""
        tokens, positions, table_starts, decode_tiles, _, _ = self._columns
        for row in range(len(tokens), num_rows):
            tokens.append(0)
            positions.append(-1)
            table_starts.append(0)
            decode_tiles += row, 1

    def packed(self) -> Tensor:
        return torch.frombuffer(array("i", list(chain(*self._columns))), dtype=torch.int32)

    def unpack(self, packed: Tensor) -> Batch:
        """Views of a copy of `packed`. The block table takes any room that is left over."""
        sizes = [len(column) for column in self._columns[:-1]]
        return Batch(*packed.split_with_sizes([*sizes, len(packed) - sum(sizes)]))
