"""Which input pixels each output pixel is made from. Equal geometries share one table."""

from weakref import WeakValueDictionary

import torch
from torch import Tensor

Pair = tuple[int, int]


# Only while a program uses it: a large image's tables take hundreds of megabytes.
_windows: WeakValueDictionary[tuple[Pair, ...], Tensor] = WeakValueDictionary()


def window(
    size: Pair,
    kernel: Pair = (1, 1),
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
) -> Tensor:
    """[pixels, taps] of a sliding window, with -1 in the padding."""
    key = size, kernel, stride, padding, dilation
    if (table := _windows.get(key)) is None:
        rows, columns = map(_positions, *key)
        rows, columns = rows[:, None, :, None], columns[None, :, None, :]
        sources = (rows * size[1] + columns).masked_fill_((rows < 0) | (columns < 0), -1)
        table = _windows[key] = sources.reshape(-1, kernel[0] * kernel[1])
    return table


def _positions(length: int, kernel: int, stride: int, padding: int, dilation: int) -> Tensor:
    """[outputs, taps] along one axis."""
    padded = torch.arange(-padding, length + padding, dtype=torch.int32, device="cpu")
    padded[padded >= length] = -1
    return padded.unfold(0, dilation * (kernel - 1) + 1, stride)[:, ::dilation].contiguous()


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
