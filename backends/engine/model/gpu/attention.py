"""Kernels that write the paged KV cache, and attend to it in place.

`heads` is [token, head, feature], with the query heads first, then the keys and then the values.
A kernel's `cache` is one layer's.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.engine.model.gpu.batch import Batch
from backends.engine.model.gpu.overlap import launch_options, wait_for_inputs

_HEADS_PER_PROGRAM = 16
# Few decodes would leave most of a GPU idle, so their contexts are split among this many programs.
_DECODE_PROGRAMS = 1024
_MAX_SPLITS = 32
# A tile's sides are at least what tensor cores need, and it fits any GPU's shared memory.
_MIN_TILE_SIDE = 16
_MAX_QUERIES, _QUERY_TILE_BYTES = 128, 32 << 10
_MAX_KEYS, _KEY_TILE_BYTES = 64, 8 << 10
_PREFILL_WARPS = 8
# These start anywhere in one buffer, and Triton would compile again for each alignment.
_LAYOUT_ARGUMENTS = ["positions", "table_starts", "block_table", "tiles"]
# This is finite, so that a split with no keys gets a weight of 0 and not NaN.
_NO_SCORE = tl.constexpr(-1e30)


class PagedAttention:
    """Launches the kernels with the sizes that suit one model."""

    def __init__(
        self, num_heads: int, cache: Tensor, frequencies: Tensor, rotary_scale: float
    ) -> None:
        _, _, block_tokens, num_cached_heads, width = cache.shape
        self._num_heads, self._num_kv_heads = num_heads, num_cached_heads // 2
        self._rotation = frequencies, rotary_scale
        self._padded_width = padded_width = max(_MIN_TILE_SIDE, triton.next_power_of_2(width))
        self._options = {
            "num_heads": num_heads,
            "num_kv_heads": self._num_kv_heads,
            "width": width,
            "padded_width": padded_width,
            "block_tokens": block_tokens,
            **launch_options(cache.device),
        }
        # The query heads that share a key head go in one tile, so that it is read only once.
        num_sharing, head_bytes = num_heads // self._num_kv_heads, padded_width * cache.itemsize
        self._decode_queries = max(_MIN_TILE_SIDE, triton.next_power_of_2(num_sharing))
        max_queries = min(_MAX_QUERIES, _QUERY_TILE_BYTES // head_bytes)
        self._prefill_queries = max(self._decode_queries, max_queries)
        self._tile_keys = max(_MIN_TILE_SIDE, min(_MAX_KEYS, _KEY_TILE_BYTES // head_bytes))
        self.tile_tokens = self._prefill_queries // num_sharing

    def store(
        self, heads: Tensor, cache: Tensor, batch: Batch, norms: Tensor | None, epsilon: float
    ) -> None:
        """Normalises and rotates the queries in place, and caches the keys and values."""
        num_heads = self._num_heads + 2 * self._num_kv_heads
        _rotate_and_store[len(heads), triton.cdiv(num_heads, _HEADS_PER_PROGRAM)](
            heads,
            cache,
            batch.positions,
            batch.table_starts,
            batch.block_table,
            norms,
            epsilon,
            *self._rotation,
            _HEADS_PER_PROGRAM,
            **self._options,
        )

    def attend(self, heads: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Gives [token, head and feature]."""
        width = cache.shape[-1]
        output = heads.new_empty(len(heads), self._num_heads * width)
        inputs = heads, cache, batch.positions, batch.table_starts, batch.block_table
        scale = math.log2(math.e) / math.sqrt(width)
        options = {"scale": scale, "tile_keys": self._tile_keys, **self._options}
        if num_programs := len(batch.prefill_tiles) // 2 * self._num_kv_heads:
            _attend[(num_programs,)](
                *inputs,
                batch.prefill_tiles,
                output,
                None,
                self._prefill_queries,
                num_warps=_PREFILL_WARPS,
                **options,
            )
        if num_decodes := len(batch.decode_tiles) // 2:
            num_programs = num_decodes * self._num_kv_heads
            num_splits = min(_MAX_SPLITS, triton.cdiv(_DECODE_PROGRAMS, num_programs))
            shape = num_decodes, self._num_heads, num_splits
            parts = heads.new_empty((*shape, width), dtype=torch.float32)
            log_weights = heads.new_empty(shape, dtype=torch.float32)
            _attend[num_programs, num_splits](
                *inputs, batch.decode_tiles, parts, log_weights, self._decode_queries, **options
            )
            _merge_splits[num_decodes, self._num_heads](
                parts,
                log_weights,
                batch.decode_tiles,
                output,
                num_splits,
                _MAX_SPLITS,
                width,
                self._padded_width,
                num_warps=1,
                **launch_options(heads.device),
            )
        return output


@triton.jit(do_not_specialize_on_alignment=_LAYOUT_ARGUMENTS)
def _rotate_and_store(
    heads: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_table: tl.tensor,
    norms: tl.tensor | None,
    epsilon: tl.constexpr,
    frequencies: tl.tensor,
    rotary_scale: tl.constexpr,
    program_heads: tl.constexpr,
    num_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    block_tokens: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * program_heads + tl.arange(0, program_heads))[:, None]
    features, pairs = tl.arange(0, padded_width)[None, :], tl.arange(0, padded_width // 2)[None, :]
    position = tl.load(positions + row)
    is_used = (position >= 0) & (head < num_heads + 2 * num_kv_heads) & (features < width)
    table = block_table + tl.load(table_starts + row)
    block = tl.load(table + position // block_tokens, position >= 0, 0).to(tl.int64)
    slot = block * block_tokens + position % block_tokens
    angles = position.to(tl.float32) * tl.load(frequencies + pairs, pairs < width // 2, 0.0)
    cos, sin = tl.cos(angles) * rotary_scale, tl.sin(angles) * rotary_scale
    wait_for_inputs(overlaps)

    places = heads + (row * (num_heads + 2 * num_kv_heads) + head) * width + features
    given = tl.load(places, is_used, 0.0).to(tl.float32)
    values = given
    if norms is not None:
        scales = tl.load(norms + tl.where(head < num_heads, 0, width) + features, is_used, 0.0)
        values *= scales * tl.rsqrt(tl.sum(given * given, 1)[:, None] / width + epsilon)
    real, imaginary = tl.split(tl.reshape(values, (program_heads, padded_width // 2, 2)))
    rotated = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    values = tl.where(head < num_heads + num_kv_heads, tl.reshape(rotated, given.shape), given)
    tl.store(places, values, is_used & (head < num_heads))
    cached = cache + (slot * 2 * num_kv_heads + head - num_heads) * width + features
    tl.store(cached, values, is_used & (head >= num_heads))


@triton.jit(do_not_specialize_on_alignment=_LAYOUT_ARGUMENTS)
def _attend(
    heads: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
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
    overlaps: tl.constexpr,
) -> None:
    """Attends from one tile of queries to one key head, over one split of the context.

    With `log_weights`, the output is by tile and split, for `_merge_splits`.
    """
    num_sharing: tl.constexpr = num_heads // num_kv_heads
    tile, kv_head = tl.program_id(0) // num_kv_heads, tl.program_id(0) % num_kv_heads
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    first_row, num_rows = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    position = tl.load(positions + first_row)
    table = block_table + tl.load(table_starts + first_row)
    queries, features = tl.arange(0, tile_queries), tl.arange(0, padded_width)[None, :]
    token, head = queries // num_sharing, kv_head * num_sharing + queries % num_sharing
    row = (first_row + token).to(tl.int64)
    is_used = (token < num_rows)[:, None] & (features < width)
    split_tokens = tl.cdiv(position + num_rows, num_splits * tile_keys) * tile_keys
    start = split * split_tokens
    end = tl.minimum(start + split_tokens, position + num_rows)
    # Every query sees the keys before this one, so they need no mask.
    first_masked = tl.maximum(start, tl.minimum(end, (position + 1) // tile_keys * tile_keys))
    wait_for_inputs(overlaps)

    query_places = (row * (num_heads + 2 * num_kv_heads) + head) * width
    query = tl.load(heads + query_places[:, None] + features, is_used, 0.0)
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


@triton.jit(do_not_specialize=["num_splits"], do_not_specialize_on_alignment=_LAYOUT_ARGUMENTS)
def _merge_splits(
    parts: tl.tensor,
    log_weights: tl.tensor,
    tiles: tl.tensor,
    output: tl.tensor,
    num_splits: tl.int32,
    max_splits: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    tile, head, num_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    splits, features = tl.arange(0, max_splits), tl.arange(0, padded_width)
    index, is_split = (tile * num_heads + head) * num_splits + splits, splits < num_splits
    row = tl.load(tiles + 2 * tile).to(tl.int64)
    wait_for_inputs(overlaps)

    logs = tl.load(log_weights + index, is_split, float("-inf"))
    is_part = is_split[:, None] & (features < width)[None, :]
    values = tl.load(parts + index[:, None] * width + features[None, :], is_part, 0.0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + (row * num_heads + head) * width + features, merged, features < width)
