"""The nodes of a graph. Each stands for one value, of the shape that it had when captured."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.graph.taps import Pair, Window


class UnsupportedModelError(InputError):
    """The model does something that a runtime cannot."""


class Activation(IntEnum):
    """Numbered as in csrc/network/step.h."""

    IDENTITY = 0
    RELU = 1
    RELU6 = 2
    HARDSWISH = 3
    HARDSIGMOID = 4
    SIGMOID = 5
    SILU = 6
    GELU = 7
    GELU_TANH = 8


@dataclass(frozen=True)
class Operand:
    """In a call's arguments, the value of one of its node's inputs."""

    index: int


class Call(NamedTuple):
    """`name` is the same for a torch function, its method, its operator and its in-place form."""

    function: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def arguments(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def filled(value: Any) -> Any:
            return values[value.index] if isinstance(value, Operand) else value

        return mapped(self.args, filled), mapped(self.kwargs, filled)


@dataclass(eq=False, repr=False)
class Node:
    """The result of any call. Subclasses are the calls that passes understand.

    Attributes:
        shape: Batch first, or empty if the value is not a tensor.
        channel_axis: Where the channels are, if that is known. All other axes are of pixels.
        name: The call's name and count, such as "relu_3". Stored policies refer to it.
    """

    inputs: list["Node"]
    shape: tuple[int, ...]
    channel_axis: int | None = field(default=None, kw_only=True)
    name: str = field(default="", kw_only=True)
    call: Call | None = field(default=None, kw_only=True)

    @property
    def channels(self) -> int:
        assert self.channel_axis is not None
        return self.shape[self.channel_axis]

    @property
    def pixels(self) -> int:
        """Of a graph that was captured on one image."""
        return math.prod(self.shape) // self.channels

    @property
    def is_map(self) -> bool:
        return len(self.shape) == 4 and self.channel_axis == 1

    @property
    def called(self) -> str:
        return self.call.name if self.call else ""

    def as_a[Kind: Node](self, kind: type[Kind], inputs: Iterable["Node"], **fields: Any) -> Kind:
        """The same value, as a node of another type."""
        known: dict[str, Any] = {
            "channel_axis": self.channel_axis,
            "name": self.name,
            "call": self.call,
        }
        return kind(list(inputs), fields.pop("shape", self.shape), **(known | fields))

    def shape_with(self, channels: int) -> tuple[int, ...]:
        return tuple(channels if i == self.channel_axis else n for i, n in enumerate(self.shape))


class Input(Node):
    """What the graph is given."""


@dataclass(eq=False, repr=False)
class Stored(Node):
    """A parameter of the network."""

    path: str


@dataclass(eq=False, repr=False)
class ModuleCall(Node):
    """A module that was not opened. `inside` has each call's name, and its tensors' shapes."""

    path: str
    inside: list[tuple[str, list[tuple[int, ...]]]]


@dataclass(eq=False, repr=False)
class Convolution(Node):
    """Or a linear layer, whose channels come last. A second input is added before `activation`.

    Attributes:
        weight: `[channels, input channels of a group, rows, columns]`.
        raw_name: The name of its value before that addition and the activation.
        parts: If it is several convolutions side by side, each one's name and channels.
    """

    weight: Tensor
    bias: Tensor
    window: Window
    groups: int = 1
    activation: Activation = Activation.IDENTITY
    raw_name: str = ""
    parts: Sequence[tuple[str, int]] = ()

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.channels and self.weight.shape[1] == 1

    @property
    def macs(self) -> int:
        return self.pixels * self.weight.numel()

    def weight_with_groups_joined(self, count: int) -> Tensor:
        """For `count` times fewer groups, with zeros between the old ones."""
        if count == 1:
            return self.weight
        channels = torch.arange(self.channels, device=self.weight.device)
        spread = self.weight.new_zeros(self.channels, count, *self.weight.shape[1:])
        spread[channels, channels * self.groups // self.channels % count] = self.weight
        return spread.flatten(1, 2)


@dataclass(eq=False, repr=False)
class Pointwise(Node):
    """`activation(scale * x + shift + y)`, by channel. The second input, if any, is y."""

    scale: Tensor | None = None
    shift: Tensor | None = None
    activation: Activation = Activation.IDENTITY


class Gate(Node):
    """A feature, times a vector with one value for each channel."""


@dataclass(eq=False, repr=False)
class LayerNorm(Node):
    scale: Tensor
    shift: Tensor
    epsilon: float


class Concatenation(Node):
    """Along the channels."""


@dataclass(eq=False, repr=False)
class Slice(Node):
    """Adjacent channels."""

    first: int


class View(Node):
    """Another shape for the same channels of the same pixels, in the same order."""


@dataclass(eq=False, repr=False)
class Gather(Node):
    """Each pixel is the input's at `sources`, or zero for -1, plus that of a `constant`."""

    sources: Tensor
    constant: Tensor | None = None


@dataclass(eq=False, repr=False)
class Attention(Node):
    """Of queries, keys and values `[windows, tokens, heads * depth]`.

    Attributes:
        bias: Added to the scaled scores, `[windows, heads, tokens, tokens]`.
    """

    heads: int
    scale: float
    bias: Tensor | None


class GlobalAverage(Node):
    """Over all the pixels."""


@dataclass(eq=False, repr=False)
class MaxPool(Node):
    window: Window


@dataclass(eq=False, repr=False)
class AveragePool(Node):
    window: Window
    counts_padding: bool


@dataclass(eq=False, repr=False)
class Resize(Node):
    """Bilinear, with the corners aligned."""

    input_size: Pair


class Graph(NamedTuple):
    # Each comes after its inputs, and the first is the image.
    nodes: list[Node]
    outputs: list[Node]

    def readers(self) -> Counter[Node]:
        return Counter([*self.outputs, *(source for node in self.nodes for source in node.inputs)])

    def starting_at(self, start: Node) -> "Graph":
        """With `start` in place of the first node, and of all that it depends on."""
        new = {self.nodes[0]: start}
        for node in self.nodes[1:]:
            new[node] = changed(node, inputs=[new[source] for source in node.inputs])
        return Graph(list(new.values()), [new[node] for node in self.outputs])

    def rewritten(self, rewrite: Callable[[Node, Node], Node]) -> "Graph":
        """`rewrite(old, copy)` replaces each node. The copy's inputs are already replaced.

        A replacement may read new nodes. Whatever no output needs is dropped.
        """
        new: dict[Node, Node] = {}
        ordered: dict[Node, None] = {}

        def add(node: Node) -> None:
            if node not in ordered:
                for source in node.inputs:
                    add(source)
                ordered[node] = None

        for node in self.nodes:
            new[node] = rewrite(node, changed(node, inputs=[new[source] for source in node.inputs]))
            add(new[node])
        outputs = [new[node] for node in self.outputs]
        return Graph(needed_for(outputs, ordered), outputs)


def changed[Kind: "Node"](node: Kind, **fields: Any) -> Kind:
    """As `dataclasses.replace`, at a fifth of the cost."""
    copy = object.__new__(type(node))
    vars(copy).update(vars(node), **fields)
    return copy


def needed_for(outputs: Iterable[Node], nodes: Iterable[Node]) -> list[Node]:
    """Those of `nodes`, which are in order, that the outputs depend on."""
    needed, kept = set(outputs), []
    for node in reversed(list(nodes)):
        if node in needed:
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to everything in plain lists, tuples, dicts and slices, at any depth."""
    kind = type(value)
    if kind in (tuple, list, Size):
        return (list if kind is list else tuple)([mapped(item, change) for item in value])
    if kind is dict:
        return {key: mapped(item, change) for key, item in value.items()}
    if kind is slice:
        return slice(*mapped((value.start, value.stop, value.step), change))
    return change(value)
