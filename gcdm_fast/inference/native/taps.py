"""Which input pixels each output pixel is made from. Equal geometries share one table."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

Pair = tuple[int, int]


@lru_cache(maxsize=256)
def window(
    size: Pair,
    kernel: Pair = (1, 1),
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
) -> Tensor:
    """[pixels, taps] of a sliding window, with -1 in the padding."""
    numbers = torch.arange(1, size[0] * size[1] + 1, dtype=torch.float64, device="cpu")
    patches = functional.unfold(numbers.view(1, *size), kernel, dilation, padding, stride)
    return (patches - 1).t().int().contiguous()


@lru_cache(maxsize=256)
def bilinear(size: Pair, new_size: Pair) -> tuple[Tensor, Tensor]:
    """[pixels, 4] of sources and of their weights, with the corners aligned."""
    (rows, row_weights), (columns, column_weights) = map(_linear, size, new_size)
    sources = rows[:, None, :, None] * size[1] + columns[None, :, None, :]
    weights = row_weights[:, None, :, None] * column_weights[None, :, None, :]
    return sources.reshape(-1, 4).int(), weights.reshape(-1, 4).float()


def _linear(length: int, new_length: int) -> tuple[Tensor, Tensor]:
    position = torch.linspace(0, length - 1, new_length, dtype=torch.float64, device="cpu")
    below = position.floor()
    neighbours = torch.stack([below, (below + 1).clamp(max=length - 1)], dim=1)
    return neighbours, torch.stack([1 - (position - below), position - below], dim=1)
