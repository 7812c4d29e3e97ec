"""Attention that reads the paged KV cache in place, with Triton kernels for a GPU."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.engine.model.attention import Attention
from backends.engine.scheduler import Chunk

# Few decodes would leave most of a GPU idle, so their contexts are split among this many programs.
_DECODE_PROGRAMS = 1024
_MAX_SPLITS = 32
# A tile's sides are at least what tensor cores need, and it fits any GPU's shared memory.
_MIN_TILE_SIDE = 16
_MAX_QUERIES, _QUERY_TILE_BYTES = 128, 32 << 10
_MAX_KEYS, _KEY_TILE_BYTES = 64, 8 << 10
_PREFILL_WARPS = 8
# This is finite, so that a split with no keys gets a weight of 0 and not NaN.
_NO_SCORE = tl.constexpr(-1e30)


class PagedAttention(Attention):
    """Cuts a step into tiles, each of which is some consecutive tokens of one chunk.

    A tile is four numbers: its first row in the step, its number of rows, its first position in
    the sequence, and where the sequence's blocks start in the block table.
    """

    def __init__(self, chunks: list[Chunk], cache: Tensor, num_heads: int) -> None:
        super().__init__(chunks, cache)
        width = cache.shape[-1]
        self._padded_width = padded_width = max(_MIN_TILE_SIDE, triton.next_power_of_2(width))
        # The query heads that share a key head go in one tile, so that it is read only once.
        num_sharing, head_bytes = num_heads // self._num_kv_heads, padded_width * cache.itemsize
        self._decode_queries = max(_MIN_TILE_SIDE, triton.next_power_of_2(num_sharing))
        max_queries = min(_MAX_QUERIES, _QUERY_TILE_BYTES // head_bytes)
        self._prefill_queries = max(self._decode_queries, max_queries)
        self._sizes = {
            "tile_keys": max(_MIN_TILE_SIDE, min(_MAX_KEYS, _KEY_TILE_BYTES // head_bytes)),
            "scale": math.log2(math.e) / math.sqrt(width),
            "num_heads": num_heads,
            "num_kv_heads": self._num_kv_heads,
            "width": width,
            "padded_width": padded_width,
            "block_tokens": self._block_tokens,
        }
        self._table, self._decodes, self._prefills = (
            torch.tensor(numbers, dtype=torch.int32, device=cache.device)
            for numbers in self._lay_out(chunks, self._prefill_queries // num_sharing)
        )

    def attend(self, layer: int, query: Tensor) -> Tensor:
        num_tokens, num_heads, width = query.shape
        output = query.new_empty(num_tokens, num_heads * width)
        inputs = query, query.stride(0), self._cache[layer], self._table
        if num_programs := len(self._prefills) // 4 * self._num_kv_heads:
            _attend[(num_programs,)](
                *inputs,
                self._prefills,
                output,
                None,
                self._prefill_queries,
                num_warps=_PREFILL_WARPS,
                **self._sizes,
            )
        if num_decodes := len(self._decodes) // 4:
            num_programs = num_decodes * self._num_kv_heads
            num_splits = min(_MAX_SPLITS, triton.cdiv(_DECODE_PROGRAMS, num_programs))
            shape = num_decodes, num_heads, num_splits
            parts = query.new_empty((*shape, width), dtype=torch.float32)
            log_weights = query.new_empty(shape, dtype=torch.float32)
            _attend[num_programs, num_splits](
                *inputs, self._decodes, parts, log_weights, self._decode_queries, **self._sizes
            )
            _merge_splits[num_decodes, num_heads](
                parts,
                log_weights,
                self._decodes,
                output,
                num_splits,
                _MAX_SPLITS,
                width,
                self._padded_width,
                num_warps=1,
            )
        return output

    def _lay_out(self, chunks: list[Chunk], tile_tokens: int) -> tuple[list[int], ...]:
        """The block table, the tiles of the decodes, and the tiles of the longer chunks."""
        table: list[int] = []
        decodes: list[int] = []
        prefills: list[int] = []
        row = 0
        for chunk in chunks:
            size = len(chunk.tokens)
            tiles = decodes if size == 1 else prefills
            for at in reversed(range(0, size, tile_tokens)):  # the last tiles take longest
                tiles += row + at, min(tile_tokens, size - at), chunk.start + at, len(table)
            table += chunk.blocks[: (chunk.end - 1) // self._block_tokens + 1]
            row += size
        return table, decodes, prefills


@triton.jit
def _attend(
    queries: tl.tensor,
    query_stride: tl.constexpr,
    cache: tl.tensor,
    block_table: tl.tensor,
    tiles: tl.tensor,
    output: tl.tensor,
    log_weights: tl.tensor | None,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
    scale: tl.constexpr,
    num_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    block_tokens: tl.constexpr,
) -> None:
    """Attends from one tile of queries to one key head, over one split of the context.

    With `log_weights`, the output is by tile and split, for `_merge_splits`.
    """
    num_sharing: tl.constexpr = num_heads // num_kv_heads
    tile, kv_head = tl.program_id(0) // num_kv_heads, tl.program_id(0) % num_kv_heads
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    first_row, num_rows = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    position, table = tl.load(tiles + 4 * tile + 2), block_table + tl.load(tiles + 4 * tile + 3)
    lanes, features = tl.arange(0, tile_queries), tl.arange(0, padded_width)[None, :]
    token, head = lanes // num_sharing, kv_head * num_sharing + lanes % num_sharing
    row = (first_row + token).to(tl.int64)
    is_used = (token < num_rows)[:, None] & (features < width)
    split_tokens = tl.cdiv(position + num_rows, num_splits * tile_keys) * tile_keys
    start = split * split_tokens
    end = tl.minimum(start + split_tokens, position + num_rows)
    # Every query sees the keys before this one, so they need no mask.
    first_masked = tl.maximum(start, tl.minimum(end, (position + 1) // tile_keys * tile_keys))

    query = tl.load(queries + (row * query_stride + head * width)[:, None] + features, is_used, 0.0)
    highest = tl.full((tile_queries,), _NO_SCORE, tl.float32)
    total = tl.zeros((tile_queries,), tl.float32)
    attended = tl.zeros((tile_queries, padded_width), tl.float32)
    for is_masked in tl.static_range(2):
        for first_key in range(
            first_masked if is_masked else start, end if is_masked else first_masked, tile_keys
        ):
            key_positions = first_key + tl.arange(0, tile_keys)
            if block_tokens % tile_keys == 0:
                blocks = tl.load(table + first_key // block_tokens)
            else:
                blocks = tl.load(table + key_positions // block_tokens, key_positions < end, 0)
            slots = blocks.to(tl.int64) * block_tokens + key_positions % block_tokens
            places = cache + ((slots * 2 * num_kv_heads + kv_head) * width)[:, None] + features
            is_key = features < width
            if is_masked:
                is_key &= (key_positions < end)[:, None]
            keys = tl.load(places, is_key, 0.0)
            values = tl.load(places + num_kv_heads * width, is_key, 0.0)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if is_masked:
                is_seen = key_positions[None, :] <= (position + token)[:, None]
                scores = tl.where(is_seen, scores, float("-inf"))
            new_highest = tl.maximum(highest, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_highest[:, None])
            decay = tl.exp2(highest - new_highest)
            total = total * decay + tl.sum(weights, 1)
            attended = tl.dot(
                weights.to(values.dtype), values, attended * decay[:, None], input_precision="ieee"
            )
            highest = new_highest

    total = tl.where(total > 0, total, 1.0)
    if log_weights is None:
        index = row * num_heads + head
    else:
        index = (tile.to(tl.int64) * num_heads + head) * num_splits + split
        tl.store(log_weights + index, highest + tl.log2(total), token < num_rows)
    tl.store(output + index[:, None] * width + features, attended / total[:, None], is_used)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits(
    parts: tl.tensor,
    log_weights: tl.tensor,
    tiles: tl.tensor,
    output: tl.tensor,
    num_splits: tl.int32,
    max_splits: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    tile, head, num_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    splits, features = tl.arange(0, max_splits), tl.arange(0, padded_width)
    index, is_split = (tile * num_heads + head) * num_splits + splits, splits < num_splits
    row = tl.load(tiles + 4 * tile).to(tl.int64)

    logs = tl.load(log_weights + index, is_split, float("-inf"))
    is_part = is_split[:, None] & (features < width)[None, :]
    values = tl.load(parts + index[:, None] * width + features[None, :], is_part, 0.0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + (row * num_heads + head) * width + features, merged, features < width)
