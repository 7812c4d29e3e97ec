"""Attention over a paged KV cache, in the form that transformers' attention interface calls.

A step's tokens lie end to end in one row, so every matrix product serves prefills and decodes
together. Only attention tells the sequences apart.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from backends.engine.scheduler import Chunk

# Bounds the copy of the cache that one call attends to.
_MAX_GROUP_TOKENS = 1 << 17


class _Prefill(NamedTuple):
    rows: slice
    blocks: Tensor
    context_tokens: int


class _Decodes(NamedTuple):
    """Single tokens whose contexts are padded to one length."""

    rows: Tensor
    blocks: Tensor
    mask: Tensor


class PagedStep:
    """Where one step's tokens go in the cache, and what each may see. All layers share it."""

    def __init__(self, chunks: list[Chunk], cache: Tensor) -> None:
        """`cache` is [layer, key or value, head, block, token in block, feature]."""
        self._cache = cache
        self._block_tokens = size = cache.shape[4]
        self._slots = self._indices(
            [
                c.blocks[at // size] * size + at % size
                for c in chunks
                for at in range(c.start, c.end)
            ]
        )
        placed = list(zip(accumulate([len(c.tokens) for c in chunks]), chunks, strict=True))
        self._prefills = [
            _Prefill(slice(end - len(c.tokens), end), self._indices(self._seen_blocks(c)), c.end)
            for end, c in placed
            if len(c.tokens) > 1
        ]
        singles = [(end - 1, chunk) for end, chunk in placed if len(chunk.tokens) == 1]
        self._decodes = [self._pad(group) for group in _alike_in_length(singles)]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes [1, head, token, feature] and gives [token, head, feature]."""
        cache = self._cache[layer]
        cache.flatten(2, 3).index_copy_(2, self._slots, torch.cat((key, value)))
        by_token = query[0].transpose(0, 1)
        output = query.new_empty(by_token.shape)
        for rows, blocks, context_tokens in self._prefills:
            keys, values = _gather(cache, blocks)[:, None, :, :context_tokens]
            mask = causal_lower_right(rows.stop - rows.start, context_tokens)
            output[rows] = scaled_dot_product_attention(
                query[:, :, rows], keys, values, mask, scale=scale, enable_gqa=True
            )[0].transpose(0, 1)
        _, num_kv_heads, _, _, width = cache.shape
        for decodes in self._decodes:
            count = decodes.mask.shape[0]
            padded = _gather(cache, decodes.blocks).view(2, num_kv_heads, count, -1, width)
            keys, values = padded.transpose(1, 2)
            # The heads that share a key head pose as its tokens, so that it is read only once.
            queries = by_token.index_select(0, decodes.rows).view(count, num_kv_heads, -1, width)
            seen = scaled_dot_product_attention(queries, keys, values, decodes.mask, scale=scale)
            output.index_copy_(0, decodes.rows, seen.reshape(count, -1, width))
        return output

    def _pad(self, group: list[tuple[int, Chunk]]) -> _Decodes:
        tables = [self._seen_blocks(chunk) for _, chunk in group]
        num_blocks = max(map(len, tables))
        padded = [block for table in tables for block in table + [0] * (num_blocks - len(table))]
        positions = torch.arange(num_blocks * self._block_tokens, device=self._cache.device)
        is_hidden = positions >= self._indices([chunk.end for _, chunk in group])[:, None]
        mask = self._cache.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
        rows = self._indices([row for row, _ in group])
        return _Decodes(rows, self._indices(padded), mask[:, None, None])

    def _seen_blocks(self, chunk: Chunk) -> list[int]:
        return chunk.blocks[: (chunk.end - 1) // self._block_tokens + 1]

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self._cache.device)


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    paged_step: PagedStep,
    **_: object,
) -> tuple[Tensor, None]:
    return paged_step.attend(module.layer_idx, query, key, value, scaling), None


def _gather(cache: Tensor, blocks: Tensor) -> Tensor:
    return cache.index_select(2, blocks).flatten(2, 3)


def _alike_in_length(singles: list[tuple[int, Chunk]]) -> Iterator[list[tuple[int, Chunk]]]:
    """Groups in which padding at most doubles a context."""
    group: list[tuple[int, Chunk]] = []
    for single in sorted(singles, key=lambda single: -single[1].end):
        longest = group[0][1].end if group else 0
        if 2 * single[1].end < longest or (len(group) + 1) * longest > _MAX_GROUP_TOKENS:
            yield group
            group = []
        group.append(single)
    if group:
        yield group
