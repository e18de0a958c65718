"""Which input pixels each output pixel is made from. Equal geometries share one table."""

from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

Pair = tuple[int, int]


class Window(NamedTuple):
    """A sliding window. Each field is (vertical, horizontal).

    Attributes:
        extra: The outputs that rounding up adds, which reach past the padding.
    """

    input_size: Pair
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    extra: Pair = (0, 0)

    @property
    def output_size(self) -> Pair:
        rows, columns = (
            (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1 + extra
            for length, kernel, stride, padding, dilation, extra in zip(*self, strict=True)
        )
        return rows, columns

    @property
    def rounds_up(self) -> bool:
        return self.extra != (0, 0)

    def sources(self) -> Tensor:
        """`[taps, pixels]`, with -1 in the padding."""
        if (table := _windows.get(self)) is None:
            rows, columns = map(_positions, *self)
            rows, columns = rows.t()[:, None, :, None], columns.t()[None, :, None, :]
            sources = rows * self.input_size[1] + columns
            sources.masked_fill_((rows < 0) | (columns < 0), -1)
            table = _windows[self] = sources.flatten(2).flatten(0, 1).contiguous()
        return table

    def sources_of_maximum(self) -> Tensor:
        """Without padding: reading a pixel twice does not change a maximum."""
        sources = self.sources()
        return sources.where(sources >= 0, sources.amax(0).clamp(min=0))

    def weights_of_average(self, counts_padding: bool) -> Tensor:
        counted = (self.sources() >= 0) | counts_padding
        return (counted / counted.sum(0)).float()


# Only while a program uses it: a large image's tables take hundreds of megabytes.
_windows: WeakValueDictionary[Window, Tensor] = WeakValueDictionary()


def _positions(
    length: int, kernel: int, stride: int, padding: int, dilation: int, extra: int
) -> Tensor:
    """[outputs, taps] along one axis."""
    padded = torch.arange(
        -padding, length + padding + extra * stride, dtype=torch.int32, device="cpu"
    )
    padded[padded >= length] = -1
    return padded.unfold(0, dilation * (kernel - 1) + 1, stride)[:, ::dilation].contiguous()


def bilinear(size: Pair, new_size: Pair) -> tuple[Tensor, Tensor]:
    """`[4, pixels]` of sources and of their weights, with the corners aligned."""
    (rows, row_weights), (columns, column_weights) = map(_linear, size, new_size)
    sources = rows[:, None, :, None] * size[1] + columns[None, :, None, :]
    weights = row_weights[:, None, :, None] * column_weights[None, :, None, :]
    return sources.reshape(-1, 4).t().int().contiguous(), weights.reshape(
        -1, 4
    ).t().float().contiguous()


def _linear(length: int, new_length: int) -> tuple[Tensor, Tensor]:
    position = torch.linspace(0, length - 1, new_length, dtype=torch.float64, device="cpu")
    below = position.floor()
    neighbours = torch.stack([below, (below + 1).clamp(max=length - 1)], dim=1)
    return neighbours, torch.stack([1 - (position - below), position - below], dim=1)
