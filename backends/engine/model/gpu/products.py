"""A layer's matrix products, each with the small operations around it.

For one token, a product takes only as long as reading its weights, so one kernel does it all. For
more tokens, cuBLAS multiplies.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from backends.engine.model.gpu.overlap import launch_options, wait_for_inputs
from backends.engine.model.transformer import Projection

_WEIGHTS_PER_PROGRAM = 8192
_WEIGHTS_PER_WARP = 2048
_GATES_PER_PROGRAM = 1024


class Norm(NamedTuple):
    """An RMS normalisation."""

    weight: Tensor
    epsilon: float

    def __call__(self, values: Tensor) -> Tensor:
        return rms_norm(values, self.weight.shape, self.weight, self.epsilon)


def project(hidden: Tensor, norm: Norm, projection: Projection) -> Tensor:
    if len(hidden) > 1:
        return linear(norm(hidden), *projection)
    return _one_token(hidden, projection, hidden.new_empty(1, len(projection.weight)), norm)


def project_gated(hidden: Tensor, norm: Norm, gate_and_up: Projection) -> Tensor:
    """The SiLU of the first half of the projection, times its second half."""
    width = len(gate_and_up.weight) // 2
    output = hidden.new_empty(len(hidden), width)
    if len(hidden) == 1:
        return _one_token(hidden, gate_and_up, output, norm, is_gated=True)
    _gate[len(hidden), triton.cdiv(width, _GATES_PER_PROGRAM)](
        project(hidden, norm, gate_and_up),
        output,
        width,
        _GATES_PER_PROGRAM,
        **launch_options(hidden.device),
    )
    return output


def add_projection(hidden: Tensor, inputs: Tensor, projection: Projection) -> None:
    if len(hidden) == 1:
        _one_token(inputs, projection, hidden, is_added=True)
        return
    hidden.addmm_(inputs, projection.weight.T)
    if projection.bias is not None:
        hidden.add_(projection.bias)


def _one_token(
    inputs: Tensor,
    projection: Projection,
    output: Tensor,
    norm: Norm | None = None,
    is_gated: bool = False,
    is_added: bool = False,
) -> Tensor:
    num_inputs, num_outputs = inputs.shape[1], output.shape[1]
    padded_inputs = triton.next_power_of_2(num_inputs)
    weights_per_output = padded_inputs * (1 + is_gated)
    program_outputs = max(1, _WEIGHTS_PER_PROGRAM // weights_per_output)
    _multiply_vector[(triton.cdiv(num_outputs, program_outputs),)](
        inputs,
        *projection,
        *(norm or (None, 0.0)),
        output,
        num_inputs,
        num_outputs,
        padded_inputs,
        program_outputs,
        is_gated,
        is_added,
        num_warps=min(32, program_outputs * weights_per_output // _WEIGHTS_PER_WARP),
        **launch_options(inputs.device),
    )
    return output


@triton.jit
def _multiply_vector(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    norm_weight: tl.tensor | None,
    epsilon: tl.constexpr,
    output: tl.tensor,
    num_inputs: tl.constexpr,
    num_outputs: tl.constexpr,
    padded_inputs: tl.constexpr,
    program_outputs: tl.constexpr,
    is_gated: tl.constexpr,
    is_added: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * program_outputs + tl.arange(0, program_outputs)
    columns = tl.arange(0, padded_inputs)[None, :]
    is_row, is_column = rows < num_outputs, columns < num_inputs
    places, is_weight = weight + rows[:, None] * num_inputs + columns, is_row[:, None] & is_column
    weights = tl.load(places, is_weight, 0.0, eviction_policy="evict_first")
    if is_gated:
        places += num_outputs * num_inputs
        up_weights = tl.load(places, is_weight, 0.0, eviction_policy="evict_first")
    if norm_weight is not None:
        scales = tl.load(norm_weight + columns, is_column, 0.0).to(tl.float32)
    wait_for_inputs(overlaps)

    values = tl.load(inputs + columns, is_column, 0.0).to(tl.float32)
    if is_added:
        residual = tl.load(output + rows, is_row).to(tl.float32)
    if norm_weight is not None:
        values *= scales * tl.rsqrt(tl.sum(values * values, 1)[:, None] / num_inputs + epsilon)
    result = tl.sum(weights.to(tl.float32) * values, 1)
    if bias is not None:
        result += tl.load(bias + rows, is_row).to(tl.float32)
    if is_gated:
        up = tl.sum(up_weights.to(tl.float32) * values, 1)
        if bias is not None:
            up += tl.load(bias + num_outputs + rows, is_row).to(tl.float32)
        result *= tl.sigmoid(result) * up
    if is_added:
        result += residual
    tl.store(output + rows, result, is_row)


@triton.jit
def _gate(
    gate_and_up: tl.tensor,
    output: tl.tensor,
    width: tl.constexpr,
    program_gates: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * program_gates + tl.arange(0, program_gates)
    places, is_column = gate_and_up + row * 2 * width + columns, columns < width
    wait_for_inputs(overlaps)

    gate = tl.load(places, is_column).to(tl.float32)
    up = tl.load(places + width, is_column).to(tl.float32)
    tl.store(output + row * width + columns, gate * tl.sigmoid(gate) * up, is_column)
