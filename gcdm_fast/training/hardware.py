"""Getting the most from the device that a run is on."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_LARGEST_MMAP_THRESHOLD = 32 * 2**20


def feature_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Resolve a recipe's precision. "auto" is bfloat16 only where that is not emulated."""
    if precision != "auto":
        native = precision == "bfloat16"
    elif device.type == "cuda":
        with torch.cuda.device(device):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        native = (
            device.type == "cpu" and torch.backends.mkldnn.is_available() and has_instructions()
        )
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


@contextmanager
def tuned_for_training(device: torch.device) -> Iterator[None]:
    """Settings of the whole process that pay when every step has the same shapes."""
    if device.type == "cuda":
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with torch.cuda.device(device):
                yield
        finally:
            torch.backends.cudnn.benchmark = before
    elif platform.libc_ver()[0] == "glibc":
        # Otherwise each step gives its memory back to the kernel, and the next faults it in again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        try:
            yield
        finally:
            # The old value cannot be read. This is the most that glibc raises it to by itself.
            mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)
    else:
        yield
