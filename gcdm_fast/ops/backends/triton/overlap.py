"""Lets a kernel start while the one before it ends, which hides most of a launch's latency."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from gcdm_fast.ops.backends.untried import allows_untried_kernels


@triton.jit
def await_inputs(OVERLAPS: tl.constexpr) -> None:
    """Before this, a kernel may only read what no kernel writes."""
    if OVERLAPS:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


def overlapping(device: torch.device) -> dict[str, bool]:
    """The options of a launch whose kernel calls `await_inputs`."""
    if allows_untried_kernels() and _is_hopper(device):
        return {"OVERLAPS": True, "launch_pdl": True}
    return {"OVERLAPS": False}


@cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
