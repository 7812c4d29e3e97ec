"""The forward pass in plain torch, which runs on any device.

A small model's step is mostly the overhead of torch calls, so this makes as few as it can.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import rms_norm

from backends.engine.model.attention import GatheringAttention
from backends.engine.model.linear import make_linear
from backends.engine.model.transformer import LayerWeights, Transformer, last_rows, take_layers
from backends.engine.scheduler import Chunk

# A model up to this size may keep a second copy of its layers, for a faster prefill on a CPU.
_MAX_TWICE_KEPT_PARAMETERS = 10**9


class TorchTransformer(Transformer):
    def __init__(self, model: Any, block_tokens: int) -> None:
        super().__init__(model, block_tokens)
        is_small = model.num_parameters() <= _MAX_TWICE_KEPT_PARAMETERS
        activation = model.model.layers[0].mlp.act_fn.forward
        self._layers = [
            _Layer(weights, model.config, activation, is_small) for weights in take_layers(model)
        ]
        self._norm = _rms_norm(model.model.norm.weight, self._epsilon)
        self._head = make_linear(model.lm_head.weight, None)

    def logits(self, chunks: list[Chunk], num_rows: list[int]) -> Tensor:
        columns = (
            [token for chunk in chunks for token in chunk.tokens],
            [position for chunk in chunks for position in range(chunk.start, chunk.end)],
            last_rows(chunks, num_rows),
        )
        inputs = torch.tensor([n for column in columns for n in column], device=self.cache.device)
        tokens, positions, rows = inputs.split_with_sizes([len(column) for column in columns])
        attention = GatheringAttention(chunks, self.cache)
        angles = positions[:, None, None] * self._frequencies
        rotation = torch.polar(torch.full_like(angles, self._rotary_scale), angles)
        hidden = self.embedding.index_select(0, tokens)
        for number, layer in enumerate(self._layers):
            query, key_and_value = layer.project(hidden, rotation)
            attention.store(number, key_and_value)
            is_last = layer is self._layers[-1]
            if is_last and not len(rows):
                return hidden.new_empty(0, len(self.embedding))
            attended = attention.attend(number, query)
            if is_last:  # the other rows have no further use
                hidden, attended = hidden.index_select(0, rows), attended.index_select(0, rows)
            layer.update(hidden, attended)
        return self._head(self._norm(hidden))


def _rms_norm(weight: Tensor, epsilon: float) -> Callable[[Tensor], Tensor]:
    width = len(weight)
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return lambda values: rms_norm(values, (width,), weight, epsilon)
    # A CPU has no fused kernel, and this form takes half the calls of torch's own.
    floor, scale = torch.tensor((epsilon * width) ** 0.5), weight * width**0.5
    return lambda values: values.div(vector_norm(values, 2, -1, True).hypot_(floor)).mul_(scale)


class _Layer:
    def __init__(
        self,
        weights: LayerWeights,
        config: Any,
        activation: Callable[[Tensor], Tensor],
        may_keep_twice: bool,
    ) -> None:
        epsilon = config.rms_norm_eps
        self._num_heads, self._num_kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._width = weights.output.weight.shape[1] // self._num_heads
        head_norms = () if weights.head_norms is None else weights.head_norms.unbind()
        self._head_norms = [_rms_norm(weight, epsilon) for weight in head_norms]
        self._attention_norm = _rms_norm(weights.attention_norm, epsilon)
        self._query_key_value = make_linear(*weights.query_key_value, may_keep_twice)
        self._output = make_linear(*weights.output, may_keep_twice)
        self._mlp_norm = _rms_norm(weights.mlp_norm, epsilon)
        self._gate_and_up = make_linear(*weights.gate_and_up, may_keep_twice)
        self._activation = activation
        self._down = make_linear(*weights.down, may_keep_twice)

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
