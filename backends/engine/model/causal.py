"""Causal attention of a chunk to its sequence, whose last tokens are the chunk's own.

Queries and results are [token, key head, query head sharing it, feature]. Keys and values are
[1, key head, token, feature].
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# A tile attends to nothing past its own end, which skips most of what a mask would hide.
_TILE_TOKENS = 64


def causal_anywhere(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Causal attention on any device. A GPU's kernel needs a key head for each query head."""
    from torch.nn.attention.bias import causal_lower_right  # slow to import, and unused on a CPU

    keys, values = (each.repeat_interleave(query.shape[2], 1) for each in (keys, values))
    mask = causal_lower_right(query.shape[0], keys.shape[2])
    by_head = query.flatten(1, 2).transpose(0, 1)[None]
    attended = scaled_dot_product_attention(by_head, keys, values, mask)
    return attended[0].transpose(0, 1).reshape(query.shape)


def causal_on_cpu(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Causal attention on a CPU. Earlier tokens get their own call, which needs no slow mask."""
    num_tokens, num_kv_heads, num_sharing, width = query.shape
    start = keys.shape[2] - num_tokens
    attend = torch._scaled_dot_product_flash_attention_for_cpu
    # The query heads that share a key head pose as its tokens, so that it is read only once.
    folded = query.transpose(0, 1).reshape(1, num_kv_heads, -1, width)
    tiles, end, mask = [], start, _tile_mask(num_tokens, num_sharing, query.dtype)
    for tile in torch.split(folded, _TILE_TOKENS * num_sharing, 2):
        end += tile.shape[2] // num_sharing
        corner = mask[-tile.shape[2] :, start - end :]
        tiles.append(attend(tile, keys[:, :, start:end], values[:, :, start:end], attn_mask=corner))
    attended, log_weight = (torch.cat(parts, 2) for parts in zip(*tiles, strict=True))
    if start:
        earlier, earlier_log_weight = attend(folded, keys[:, :, :start], values[:, :, :start])
        share = (earlier_log_weight - log_weight).sigmoid_()
        attended.lerp_(earlier, share[..., None].to(query.dtype))
    return attended.view(num_kv_heads, num_tokens, num_sharing, width).transpose(0, 1)


@lru_cache(maxsize=8)  # every layer of a step needs the same
def _tile_mask(num_tokens: int, num_sharing: int, dtype: torch.dtype) -> Tensor:
    """The mask of a chunk's last tile. Each other tile's is a lower right corner of it."""
    height = min(num_tokens, _TILE_TOKENS)
    mask = torch.full((height, num_tokens), -torch.inf, dtype=dtype).triu_(num_tokens - height + 1)
    return mask.repeat_interleave(num_sharing, 0)
