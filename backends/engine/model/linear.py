"""Matrix products, with the weights stored in the form that is fastest on the device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Linear = Callable[[Tensor], Tensor]

_MAX_FLOAT16 = 65504
_CHECKED_ROWS = 128  # at a time, so that the copies stay in the CPU's caches
# From about this many tokens, a product is bound by arithmetic and not by reading the weights.
_MANY_TOKENS = 48


def make_linear(weight: Tensor, bias: Tensor | None, may_keep_twice: bool = False) -> Linear:
    """A function from [token, input feature] to [token, output feature].

    On a CPU in float32, FBGEMM is fastest for few tokens, because it reads weights of 16 bits,
    and oneDNN is fastest for many. The arithmetic of both is float32.
    """
    is_cpu_float32 = weight.is_cpu and weight.dtype == torch.float32
    has_onednn = is_cpu_float32 and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    if not (is_cpu_float32 and fits_float16(weight)):
        if has_onednn:  # torch's default reads all the weights again for each of a few tokens
            return _onednn(weight, bias)
        return lambda inputs: torch.nn.functional.linear(inputs, weight, bias)
    for_few = _fbgemm(weight, bias)
    if not (may_keep_twice and has_onednn):
        return for_few
    for_many = _onednn(weight, bias)
    return lambda inputs: for_few(inputs) if inputs.shape[0] < _MANY_TOKENS else for_many(inputs)


def fits_float16(weight: Tensor) -> bool:
    """Whether no weight would move by more than float32's rounding of the largest."""
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return False
    largest = _largest(weight)
    error = max(
        _largest(rows.half().float().sub_(rows)) for rows in torch.split(weight, _CHECKED_ROWS)
    )
    return largest <= _MAX_FLOAT16 and error <= math.ldexp(largest, -23)


def _largest(values: Tensor) -> float:
    return max(abs(extreme.item()) for extreme in values.aminmax())


def _fbgemm(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply: Callable[..., Tensor] = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda inputs: multiply(inputs, packed)


def _onednn(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _MANY_TOKENS)
    multiply: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: multiply(inputs, packed, bias, "none", [], "")
