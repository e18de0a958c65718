"""A model as a graph of operations on feature maps."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from gcdm_fast.errors import InputError

Operation = Literal[
    "input",
    "convolution",
    "weighted_sum",
    "maximum",
    "layer_norm",
    "cat",
    "slice",
    "affine",
    "relu",
    "add",
]


class UnsupportedModelError(InputError):
    """The model does something that the native kernels cannot."""


class Window(NamedTuple):
    """Each as (vertical, horizontal)."""

    input_size: tuple[int, int]
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]


@dataclass(eq=False)
class Node:
    """A feature of one sample. A vector is a feature map of one pixel."""

    operation: Operation
    # A convolution's second input, if it has one, is added before its ReLU.
    inputs: list["Node"] = field(repr=False)
    channels: int
    size: tuple[int, int]
    # [pixels, taps]: the input pixels of each output pixel.
    sources: Tensor | None = None
    # A convolution's [channels, taps, input channels], a sum's [pixels, taps], or else a scale.
    weight: Tensor | None = None
    bias: Tensor | None = None
    window: Window | None = None  # of a convolution
    relu: bool = False
    first_channel: int = 0  # of a slice

    @property
    def pixels(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def parameters(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of a convolution or an affine."""
        assert self.weight is not None
        assert self.bias is not None
        return self.weight, self.bias


class Graph(NamedTuple):
    # Each comes after its inputs, and the first is the image.
    nodes: list[Node]
    exits: list[Node]
