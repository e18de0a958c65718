"""Features as the kernels see them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gcdm_fast.ops.backends.triton.overlap import overlapping
from gcdm_fast.training.dense.features import GROUP, as_rows, is_padded, new_values

CHANNEL_GROUP = tl.constexpr(GROUP)


class Map(NamedTuple):
    """The integers are the kernels' own arguments, so no value makes a new form."""

    data: Any
    height: Any
    width: Any
    channels: Any
    stride_groups: Any

    @classmethod
    def of(cls, values: Tensor) -> "Map":
        _, height, width, channels = values.shape
        return cls(values, height, width, channels, as_rows(values).stride(0) // GROUP)


def kernel_of_two_maps(*integers: str) -> Any:
    shapes = [f"{side}_{field}" for side in "ab" for field in Map._fields[1:]]
    return triton.jit(do_not_specialize=[*shapes, "batch", *integers])


@triton.jit
def padded_width(feature: Map) -> tl.tensor:
    return tl.cdiv(feature.channels, CHANNEL_GROUP) * CHANNEL_GROUP


@triton.jit
def places(feature: Map, row: tl.tensor, channel: tl.tensor, count: tl.tensor) -> tl.tuple:
    pointers = feature.data + (row * feature.stride_groups * CHANNEL_GROUP + channel)
    return pointers, (row < count) & (channel < padded_width(feature))


def padded(values: Tensor) -> Tensor:
    if is_padded(values):
        return values
    return new_values(values, values.shape, cleared=True).copy_(values)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *others: Any, **options: Any) -> None:
    # Triton launches on the current device, whatever device the tensors are on.
    with torch.cuda.device(first.get_device()):
        kernel[grid](first, *others, **options, **overlapping(first.device))
