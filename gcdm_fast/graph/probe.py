"""A small batch to watch a model on, and to check a faster form of it against."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def probe_images(shape: Sequence[int], count: int = 2) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, *shape, generator=generator, dtype=torch.float32, device="cpu")


def relative_error(logits: Tensor, expected: Tensor) -> float:
    """Values that are not finite, as of a masked class, must be so in both."""
    if logits.shape != expected.shape or not logits.isfinite().equal(finite := expected.isfinite()):
        return math.inf
    logits, expected = logits[finite].double(), expected[finite].double()
    error = (logits - expected).norm()
    return float(error / expected.norm()) if error else 0.0


def agree(logits: Tensor, expected: Tensor, tolerance: float) -> bool:
    return relative_error(logits, expected) <= tolerance


def tensors_in(value: object) -> Iterator[Tensor]:
    """Among a call's arguments, at any depth."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
