"""What both forward passes share: the weights of Llama, Mistral, Qwen2 or Qwen3, and the KV cache.

A step's tokens lie end to end, and only attention tells the sequences apart.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backends.engine.scheduler import Chunk


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class LayerWeights(NamedTuple):
    attention_norm: Tensor
    query_key_value: Projection
    head_norms: Tensor | None
    """The weights that normalise each query head and each key head, if the model has them."""
    output: Projection
    mlp_norm: Tensor
    gate_and_up: Projection
    down: Projection


class Transformer(ABC):
    """A model that transformers has loaded, with a paged KV cache.

    The cache is [layer, block, token in block, head, feature], with the key heads before the value
    heads.
    """

    def __init__(self, model: Any, block_tokens: int) -> None:
        config, body = model.config, model.model
        self.embedding: Tensor = body.embed_tokens.weight.data
        self._epsilon: float = config.rms_norm_eps
        self._frequencies: Tensor = body.rotary_emb.inv_freq.float()
        self._rotary_scale: float = body.rotary_emb.attention_scaling
        heads = 2 * config.num_key_value_heads, body.layers[0].self_attn.head_dim
        self.cache = self.embedding.new_zeros((config.num_hidden_layers, 1, block_tokens, *heads))
        self.block_bytes = self.cache.nbytes

    def allocate(self, num_blocks: int, max_rows: int) -> None:
        """Prepares for steps that give up to `max_rows` rows of logits.

        The cache is zeroed, since a mask does not hide a NaN in padding.
        """
        num_layers, _, *block_shape = self.cache.shape
        self.cache = self.cache.new_zeros((num_layers, num_blocks, *block_shape))

    @abstractmethod
    def logits(self, chunks: list[Chunk], num_rows: list[int]) -> Tensor:
        """Caches the chunks, and gives the logits that follow the last `num_rows` tokens of each.

        The next call may overwrite the result.
        """


def last_rows(chunks: list[Chunk], num_rows: list[int]) -> list[int]:
    """The places in a step of the last `num_rows` tokens of each chunk."""
    ends = accumulate(len(chunk.tokens) for chunk in chunks)
    return [row for end, n in zip(ends, num_rows, strict=True) for row in range(end - n, end)]


def take_layers(model: Any) -> Iterator[LayerWeights]:
    """Takes the layers out of `model`, so that each is freed once it has been converted."""
    while model.model.layers:
        layer = model.model.layers.pop(0)
        attention, mlp = layer.self_attn, layer.mlp
        head_norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        for module in (attention.q_proj, attention.k_proj, *head_norms):
            for parameter in module.parameters():
                parameter.data = _in_rotary_pairs(parameter.data, attention.head_dim)
        yield LayerWeights(
            layer.input_layernorm.weight.data,
            _fused(attention.q_proj, attention.k_proj, attention.v_proj),
            torch.stack([norm.weight for norm in head_norms]) if head_norms else None,
            _fused(attention.o_proj),
            layer.post_attention_layernorm.weight.data,
            _fused(mlp.gate_proj, mlp.up_proj),
            _fused(mlp.down_proj),
        )


def _fused(*linears: Any) -> Projection:
    """One product that gives the outputs of several side by side."""
    biases = [linear.bias for linear in linears if linear.bias is not None]
    weight = torch.cat([linear.weight for linear in linears])
    return Projection(weight, torch.cat(biases) if biases else None)


def _in_rotary_pairs(weight: Tensor, head_width: int) -> Tensor:
    """Puts the features that rotate together side by side, where they read as complex numbers.

    Queries and keys get the same order, so their products do not change.
    """
    halves = torch.unflatten(weight, 0, (-1, 2, head_width // 2))
    return halves.transpose(1, 2).reshape(weight.shape)
