"""The forward pass of Llama, Mistral, Qwen2 and Qwen3, on weights that transformers has loaded.

A small model's step is mostly the overhead of torch calls, so this makes as few as it can.
A step's tokens lie end to end, and only attention tells the sequences apart.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import rms_norm

from backends.engine.model.attention import Attention
from backends.engine.model.linear import Linear, make_linear

# A model up to this size may keep a second copy of its layers, for a faster prefill on a CPU.
_MAX_TWICE_KEPT_PARAMETERS = 10**9


class Transformer:
    def __init__(self, model: Any) -> None:
        """Takes the layers out of `model`, so that each is freed once it has been converted."""
        config, body = model.config, model.model
        self.embedding: Tensor = body.embed_tokens.weight.data
        self.num_layers: int = config.num_hidden_layers
        self.num_kv_heads: int = config.num_key_value_heads
        self.head_width: int = body.layers[0].self_attn.head_dim
        is_small = model.num_parameters() <= _MAX_TWICE_KEPT_PARAMETERS
        self._layers = [
            _Layer(body.layers.pop(0), config, is_small) for _ in range(self.num_layers)
        ]
        self._norm = _rms_norm(body.norm.weight, config)
        self._head = make_linear(model.lm_head.weight, None)
        self._frequencies: Tensor = body.rotary_emb.inv_freq.float()
        self._rotary_scale: float = body.rotary_emb.attention_scaling

    def logits(
        self, tokens: Tensor, positions: Tensor, attention: Attention, rows: Tensor
    ) -> Tensor:
        """Caches every token's keys and values, and gives the logits that follow `rows`."""
        angles = positions[:, None, None] * self._frequencies
        rotation = torch.polar(torch.full_like(angles, self._rotary_scale), angles)
        hidden = self.embedding.index_select(0, tokens)
        for number, layer in enumerate(self._layers):
            query, key_and_value = layer.project(hidden, rotation)
            attention.store(number, key_and_value)
            if number == self.num_layers - 1 and not len(rows):
                return hidden.new_empty(0, len(self.embedding))
            attended = attention.attend(number, query)
            if number == self.num_layers - 1:  # the other rows have no further use
                hidden, attended = hidden.index_select(0, rows), attended.index_select(0, rows)
            layer.update(hidden, attended)
        return self._head(self._norm(hidden))


def _rms_norm(weight: Tensor, config: Any) -> Callable[[Tensor], Tensor]:
    width, epsilon = len(weight), config.rms_norm_eps
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return lambda values: rms_norm(values, (width,), weight, epsilon)
    # A CPU has no fused kernel, and this form takes half the calls of torch's own.
    floor, scale = torch.tensor((epsilon * width) ** 0.5), weight * width**0.5
    return lambda values: values.div(vector_norm(values, 2, -1, True).hypot_(floor)).mul_(scale)


class _Layer:
    def __init__(self, layer: Any, config: Any, may_keep_twice: bool) -> None:
        def fused(*linears: Any) -> Linear:
            """One product that gives the outputs of several side by side."""
            biases = [linear.bias for linear in linears if linear.bias is not None]
            weight = torch.cat([linear.weight for linear in linears])
            return make_linear(weight, torch.cat(biases) if biases else None, may_keep_twice)

        attention, mlp = layer.self_attn, layer.mlp
        self._width = width = attention.head_dim
        self._num_heads, self._num_kv_heads = config.num_attention_heads, config.num_key_value_heads
        head_norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        for module in (attention.q_proj, attention.k_proj, *head_norms):
            for parameter in module.parameters():
                parameter.data = _in_rotary_pairs(parameter.data, width)
        self._head_norms = [_rms_norm(norm.weight, config) for norm in head_norms]
        self._attention_norm = _rms_norm(layer.input_layernorm.weight, config)
        self._query_key_value = fused(attention.q_proj, attention.k_proj, attention.v_proj)
        self._output = fused(attention.o_proj)
        self._mlp_norm = _rms_norm(layer.post_attention_layernorm.weight, config)
        self._gate_and_up = fused(mlp.gate_proj, mlp.up_proj)
        self._activation = mlp.act_fn.forward
        self._down = fused(mlp.down_proj)

    def project(self, hidden: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        """The queries, and the keys followed by the values, as [token, head, feature]."""
        heads = self._query_key_value(self._attention_norm(hidden))
        heads = heads.view(hidden.shape[0], -1, self._width)
        query_and_key = heads.narrow(1, 0, self._num_heads + self._num_kv_heads)
        if self._head_norms:
            parts = query_and_key.split_with_sizes((self._num_heads, self._num_kv_heads), 1)
            for norm, part in zip(self._head_norms, parts, strict=True):
                part.copy_(norm(part))
        if heads.dtype == torch.float32:
            query_and_key.view(torch.complex64).mul_(rotation)
        else:
            rotated = query_and_key.float().view(torch.complex64).mul_(rotation)
            query_and_key.copy_(rotated.view(torch.float32))
        query, key_and_value = heads.split_with_sizes((self._num_heads, 2 * self._num_kv_heads), 1)
        return query, key_and_value

    def update(self, hidden: Tensor, attended: Tensor) -> None:
        """Adds the outputs of attention and of the MLP to `hidden`."""
        hidden.add_(self._output(attended))
        gate, up = self._gate_and_up(self._mlp_norm(hidden)).chunk(2, 1)
        hidden.add_(self._down(self._activation(gate).mul_(up)))


def _in_rotary_pairs(weight: Tensor, head_width: int) -> Tensor:
    """Puts the features that rotate together side by side, where they read as complex numbers.

    Queries and keys get the same order, so their products do not change.
    """
    halves = torch.unflatten(weight, 0, (-1, 2, head_width // 2))
    return halves.transpose(1, 2).reshape(weight.shape)
