"""A small batch to watch a model on, and to check a faster form of it against."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# What a model may ask of a feature without depending on its values.
QUERIES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
    *(Tensor.dim, Tensor.size, Tensor.__len__, Tensor.is_floating_point),
}


def probe_images(shape: Sequence[int], count: int = 2) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, *shape, generator=generator, dtype=torch.float32, device="cpu")


def agree(logits: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Values that are not finite, as of a masked class, must be so in both."""
    if logits.shape != expected.shape or not logits.isfinite().equal(finite := expected.isfinite()):
        return False
    logits, expected = logits[finite].double(), expected[finite].double()
    return bool((logits - expected).norm() <= tolerance * expected.norm())


def tensors_in(value: object) -> Iterator[Tensor]:
    """Among a call's arguments, at any depth."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
