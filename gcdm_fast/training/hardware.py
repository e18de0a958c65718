"""Getting the most from the device that a run is on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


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
    else:
        yield
