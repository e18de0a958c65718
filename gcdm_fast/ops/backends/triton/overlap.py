"""Lets a kernel start while the one before it ends, which hides most of a launch's latency."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def await_inputs(OVERLAPS: tl.constexpr) -> None:
    """Before this, a kernel may only read what no kernel writes."""
    if OVERLAPS:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@cache
def overlapping(device: torch.device) -> dict[str, bool]:
    """The options of a launch whose kernel calls `await_inputs`. It has run only on Hopper."""
    if device.type == "cpu" or torch.cuda.get_device_capability(device) != (9, 0):
        return {"OVERLAPS": False}
    return {"OVERLAPS": True, "launch_pdl": True}
