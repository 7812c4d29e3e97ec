"""Faster stand-ins for the modules that lead the profile. They compute the same function."""

import math

import torch
from torch import Tensor, nn

# Past this, float16 has no values.
_MAX_HALF = 65504


class HalfStoredLinear(nn.Module):
    """Float32 arithmetic on weights that are kept in 16 bits, as most checkpoints have them.

    A decode step on a CPU is bound by reading the weights, and this reads half the bytes.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight, linear.bias)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default

    @staticmethod
    def can_hold(weight: Tensor) -> bool:
        """Whether no weight would move by more than float32's rounding of the largest."""
        if "fbgemm" not in torch.backends.quantized.supported_engines:
            return False
        largest = weight.abs().max().item()
        error = weight.half().float().sub_(weight).abs_().max().item()
        return largest <= _MAX_HALF and error <= math.ldexp(largest, -23)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._multiply(inputs, self._packed)
        return outputs


def speed_up(model: nn.Module) -> None:
    for name in [name for name, _ in model.named_modules()]:
        module = model.get_submodule(name)
        if type(module).__name__.endswith("RMSNorm"):
            norm = nn.RMSNorm(module.weight.shape, module.variance_epsilon)  # type: ignore[arg-type]
            norm.weight = module.get_parameter("weight")
            model.set_submodule(name, norm)
        elif isinstance(module, nn.Linear):
            weight = module.weight
            is_cpu_float32 = weight.is_cpu and weight.dtype == torch.float32
            if is_cpu_float32 and HalfStoredLinear.can_hold(weight):
                model.set_submodule(name, HalfStoredLinear(module))
