"""Attention over the paged KV cache. One object serves all the layers of one step.

The cache is [layer, block, token in block, head, feature], with the key heads before the value
heads.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from backends.engine.model.causal import causal_anywhere, causal_on_cpu
from backends.engine.scheduler import Chunk

# Bounds the copy of the cache that one call attends to. A CPU's copy should stay in its caches.
MAX_GROUP_TOKENS = {"cpu": 1024, "cuda": 1 << 17}


class Attention(ABC):
    def __init__(self, chunks: list[Chunk], cache: Tensor) -> None:
        self._cache = cache
        self._block_tokens = size = cache.shape[2]
        self._num_kv_heads = cache.shape[3] // 2
        self._by_slot = cache.flatten(1, 2)
        self._slots = self._indices(
            [
                chunk.blocks[at // size] * size + at % size
                for chunk in chunks
                for at in range(chunk.start, chunk.end)
            ]
        )

    def store(self, layer: int, key_and_value: Tensor) -> None:
        self._by_slot[layer].index_copy_(0, self._slots, key_and_value)

    @abstractmethod
    def attend(self, layer: int, query: Tensor) -> Tensor:
        """Takes [token, head, feature] and gives [token, head and feature]."""

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self._cache.device)


class _Prefill(NamedTuple):
    rows: slice
    blocks: Tensor
    context_tokens: int


class _Decodes(NamedTuple):
    """A group of decodes, whose contexts are padded to one length."""

    rows: Tensor
    blocks: Tensor
    mask: Tensor


class GatheringAttention(Attention):
    """Copies each sequence's blocks together and attends to the copy. It runs on any device."""

    def __init__(self, chunks: list[Chunk], cache: Tensor) -> None:
        super().__init__(chunks, cache)
        first_rows = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        placed = list(zip(first_rows, chunks, strict=False))
        self._prefills = [
            _Prefill(slice(row, row + len(chunk.tokens)), self._block_table([chunk])[0], chunk.end)
            for row, chunk in placed
            if len(chunk.tokens) > 1
        ]
        singles = [(row, chunk) for row, chunk in placed if len(chunk.tokens) == 1]
        groups = _group_by_length(singles, MAX_GROUP_TOKENS[cache.device.type])
        self._decodes = [self._pad(group) for group in groups]

    def attend(self, layer: int, query: Tensor) -> Tensor:
        cache = self._cache[layer]
        query = torch.unflatten(query, 1, (self._num_kv_heads, -1))
        if not self._prefills and len(self._decodes) == 1:  # the usual step, with rows in order
            return self._decode(cache, query, self._decodes[0]).flatten(1)
        output = query.new_empty(query.shape)
        causal = causal_on_cpu if cache.is_cpu else causal_anywhere
        for rows, blocks, end in self._prefills:
            keys, values = (each[:, :, :end] for each in _gather(cache, blocks, 1))
            output[rows] = causal(query[rows], keys, values)
        for group in self._decodes:
            attended = self._decode(cache, query.index_select(0, group.rows), group)
            output.index_copy_(0, group.rows, attended)
        return output.flatten(1)

    def _decode(self, cache: Tensor, query: Tensor, group: _Decodes) -> Tensor:
        # The query heads that share a key head pose as its tokens, so that it is read only once.
        keys, values = _gather(cache, group.blocks, query.shape[0])
        return scaled_dot_product_attention(query, keys, values, group.mask)

    def _pad(self, group: list[tuple[int, Chunk]]) -> _Decodes:
        rows, chunks = zip(*sorted(group, key=lambda single: single[0]), strict=True)
        table = self._block_table(list(chunks))
        positions = torch.arange(table.shape[1] * self._block_tokens, device=table.device)
        is_hidden = positions >= self._indices([chunk.end for chunk in chunks])[:, None]
        mask = self._cache.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
        return _Decodes(self._indices(list(rows)), table.flatten(), mask[:, None, None])

    def _block_table(self, chunks: list[Chunk]) -> Tensor:
        """The blocks that each chunk sees, padded with block 0."""
        rows = [chunk.blocks[: (chunk.end - 1) // self._block_tokens + 1] for chunk in chunks]
        num_blocks = max(map(len, rows))
        padded = [row + [0] * (num_blocks - len(row)) for row in rows]
        return torch.tensor(padded, device=self._cache.device)


def _gather(cache: Tensor, blocks: Tensor, num_sequences: int) -> tuple[Tensor, ...]:
    """The keys and the values, each as [sequence, head, token, feature]."""
    _, _, num_heads, width = cache.shape
    copy = cache.index_select(0, blocks).view(num_sequences, -1, num_heads, width)
    return copy.transpose(1, 2).chunk(2, 1)


def _group_by_length(
    singles: list[tuple[int, Chunk]], max_tokens: int
) -> Iterator[list[tuple[int, Chunk]]]:
    """Groups decodes by context length, so that padding at most doubles a context."""
    group: list[tuple[int, Chunk]] = []
    for single in sorted(singles, key=lambda single: -single[1].end):
        longest = group[0][1].end if group else 0
        if 2 * single[1].end < longest or (len(group) + 1) * longest > max_tokens:
            yield group
            group = []
        group.append(single)
    if group:
        yield group
