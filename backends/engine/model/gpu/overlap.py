"""Lets a kernel start while the one before it still runs, which NVIDIA calls dependent launch.

A decode step is about a hundred kernels of a few microseconds each. On Hopper and newer, each can
load its weights early, so the memory stays busy between them.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def launch_options(device: torch.device) -> dict[str, bool]:
    """The options for a kernel that calls `wait_for_inputs`."""
    overlaps = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"overlaps": overlaps, "launch_pdl": overlaps}


@triton.jit
def wait_for_inputs(overlaps: tl.constexpr) -> None:
    """Waits for the kernel before. Until then, only weights and the step's layout may be read."""
    if overlaps:
        gdc_launch_dependents()
        gdc_wait()
