"""Packs one node into the record that csrc/network/step.h describes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gcdm_fast.graph import nodes, taps
from gcdm_fast.graph.buffers import round_up
from gcdm_fast.graph.nodes import Activation, Convolution, Node, UnsupportedModelError
from gcdm_fast.graph.quantisation import (
    Encoding,
    Ranges,
    by_weight,
    channel_encoding,
    quantised_weights,
)
from gcdm_fast.inference.runtimes.cpu.elements import Element, Load
from gcdm_fast.inference.runtimes.cpu.winograd import IntoTiles, OutOfTiles

LINE = 64  # bytes, and the most that a step reads past a feature
# The taps' addresses and one head's keys are kept on the stack.
_MOST_TAPS, _MOST_KEYS = 2048, 2**18
_DTYPES = torch.float32, torch.bfloat16, torch.int8
_CLAMPS = Activation.IDENTITY, Activation.RELU, Activation.RELU6
_MULTIPLIER, _BIAS, _OTHER_SCALE, _OUTPUT_SCALE, _OUTPUT_ZERO = range(5)

Kind = IntEnum(
    "Kind",
    "CONVOLUTION DEPTHWISE WEIGHTED_SUM MAXIMUM GATE AVERAGE LAYER_NORM LOAD "
    "ATTENTION INTO_TILES OUT_OF_TILES",
    start=0,
)


Memory = IntEnum("Memory", "SCRATCH KEPT INCOMING OUTGOING CONSTANT", start=0)


class Place(NamedTuple):
    memory: int
    element: Element
    offset: int
    pixel_stride: int


@dataclass
class Step:
    input: Place
    output: Place
    other: Place | None
    in_channels: int
    out_channels: int
    pixels: int
    constants: Tensor
    activation: Activation
    kind: Kind = Kind.WEIGHTED_SUM
    rescales: bool = False
    groups: int = 1
    taps: int = 1
    sources: Tensor | None = None
    weights: Tensor | None = None
    panel_vectors: int = 1
    zeros: Tensor | None = None
    scalar: float = 0.0
    keys: Place | None = None
    values: Place | None = None
    frame: tuple[int, int, int, int] = (0, 0, 0, 0)


@dataclass
class Packer:
    """`allocate` gives aligned bytes for weights."""

    kernels: Any
    places: Mapping[Node, Place]
    ranges: Ranges
    weight_bits: int
    allocate: Callable[[int], Tensor]
    constants: list[Tensor] = field(default_factory=list)

    def step(self, node: Node) -> Step:
        source, *other = node.inputs
        constants = torch.zeros(_OUTPUT_ZERO + 1, node.channels + LINE // 4, dtype=torch.float32)
        rows = constants[:, : node.channels]
        rows[: _OTHER_SCALE + 1 : 2] = 1
        places = self.places[source], self.places[node], self.places[other[0]] if other else None
        activation = getattr(node, "activation", Activation.IDENTITY)
        step = Step(*places, source.channels, node.channels, node.pixels, constants, activation)
        encoding = self._encoding(source)
        if isinstance(node, Convolution):
            self._convolution(step, node, rows, encoding)
        elif isinstance(node, nodes.Attention):
            self._attention(step, node)
        else:
            _other_step(step, node, rows)
            if encoding:
                rows[_MULTIPLIER] *= encoding.scale
                rows[_BIAS] -= rows[_MULTIPLIER] * encoding.zero
        if isinstance(node, nodes.Gather) and node.constant is not None:
            offset = sum(constant.nbytes for constant in self.constants)
            step.other = Place(Memory.CONSTANT, Element.FLOAT32, offset, 4 * node.channels)
            self.constants.append(node.constant.float().flatten())
        if step.sources is not None:
            step.taps = len(step.sources)
            if step.taps > _MOST_TAPS:
                raise UnsupportedModelError(
                    f"the native runtime has no window of {step.taps} pixels"
                )
            step.zeros = torch.zeros(
                source.channels * step.input.element.size + LINE, dtype=torch.uint8
            )
            if encoding:
                step.zeros[: source.channels] = encoding.zero
        if other and (encoding := self._encoding(other[0])):
            rows[_OTHER_SCALE] = encoding.scale
            rows[_BIAS] -= encoding.scale * encoding.zero
        if encoding := self._encoding(node):
            _encode_output(step, rows, encoding)
        return step

    def _encoding(self, node: Node) -> Encoding | None:
        is_bytes = self.places[node].element == Element.INT8
        return channel_encoding(self.ranges, node) if is_bytes else None

    def _convolution(
        self, step: Step, node: Convolution, rows: Tensor, encoding: Encoding | None
    ) -> None:
        step.sources, weight, rows[_BIAS] = node.window.sources(), node.weight, node.bias
        if node.is_depthwise:
            step.kind = Kind.DEPTHWISE
            if encoding:
                rows[_MULTIPLIER] = encoding.scale
                rows[_BIAS] -= encoding.scale * encoding.zero * weight.sum((1, 2, 3))
            return self._pack(step, weight, Element.FLOAT32)
        # Groups that would leave most lanes empty are joined, with zeros between them.
        joined = math.gcd(node.groups, max(1, self.kernels.lanes * node.groups // node.channels))
        step.kind, step.groups = Kind.CONVOLUTION, node.groups // joined
        weight = node.weight_with_groups_joined(joined)
        step.in_channels, step.out_channels = weight.shape[1], node.channels // step.groups
        if encoding:
            # A first layer reads several pixels as one.
            runs = step.groups * step.in_channels // len(encoding.scale)
            scale, zero, mean = (
                by_weight(v.repeat(runs), step.groups, len(weight)) for v in encoding
            )
            weight, rows[_MULTIPLIER], correction = quantised_weights(
                weight * scale, self.weight_bits, mean / scale
            )
            offset = (weight * (self.kernels.input_offset - zero)).sum((1, 2, 3))
            rows[_BIAS] += rows[_MULTIPLIER] * offset + correction
        self._pack(step, weight, step.input.element)

    def _attention(self, step: Step, node: nodes.Attention) -> None:
        step.kind, step.scalar, step.other = Kind.ATTENTION, node.scale, None
        step.keys, step.values = (self.places[source] for source in node.inputs[1:])
        step.groups, step.in_channels = node.heads, node.channels // node.heads
        step.taps = node.shape[1]
        if step.taps * (step.in_channels + LINE) > _MOST_KEYS:
            raise UnsupportedModelError(
                f"the native runtime has no attention over {step.taps} tokens"
            )
        if node.bias is not None:
            bias = functional.pad(node.bias.float(), (0, -step.taps % self.kernels.lanes))
            step.weights = self.allocate(4 * bias.numel())
            step.weights.view(torch.float32).view(bias.shape).copy_(bias)

    def _pack(self, step: Step, weight: Tensor, element: Element) -> None:
        lanes, most, per_word = self.kernels.lanes, self.kernels.panel_vectors, 4 // element.size
        if _is_paired(step, weight.shape[1] / per_word, lanes):
            lanes, per_word, step.panel_vectors = lanes // 2, 2 * per_word, 0
        padded = round_up(step.out_channels, lanes)
        if step.panel_vectors:
            # Panels of about equal width, so that the last is not a sliver.
            step.panel_vectors = math.ceil(padded // lanes / math.ceil(padded // lanes / most))
        if spare := -weight.shape[1] % per_word:
            weight = functional.pad(weight, (0,) * 5 + (spare,))
        # [groups, taps, words, channels, values of a word]
        words = weight.reshape(step.groups, step.out_channels, -1, per_word, weight[0, 0].numel())
        words = words.permute(0, 4, 2, 1, 3)
        column = weight[0].numel()
        step.weights = self.allocate(step.groups * padded * column * element.size)
        memory, width = (
            step.weights.view(_DTYPES[element]).view(step.groups, -1),
            max(step.panel_vectors, 1) * lanes,
        )
        for panel, values in zip(
            memory.split(width * column, 1), words.split(width, 3), strict=True
        ):
            panel = panel.view(*values.shape[:3], -1, per_word)
            if values.shape[3] < panel.shape[3]:
                panel.zero_()
            panel[:, :, :, : values.shape[3]] = values


def _is_paired(step: Step, words: float, lanes: int) -> bool:
    """Whether a narrow layer takes two words at a time, to fill the vectors."""
    is_narrow = (
        step.kind == Kind.CONVOLUTION and step.groups == 1 and 2 * step.out_channels <= lanes
    )
    # A word past the end could be a NaN, unless it is of bytes.
    return is_narrow and words > 1 and (step.input.element == Element.INT8 or not words % 2)


def _other_step(step: Step, node: Node, rows: Tensor) -> None:
    if isinstance(node, nodes.Pointwise | nodes.LayerNorm):
        for row, values in ((_MULTIPLIER, node.scale), (_BIAS, node.shift)):
            if values is not None:
                rows[row] = values
    if isinstance(node, Load):
        image = node.inputs[0]
        height, width = image.shape[2:] if image.is_map else (1, image.pixels)
        step.kind, step.frame = Kind.LOAD, (height, width, *node.border)
    elif isinstance(node, nodes.LayerNorm):
        step.kind, step.scalar = Kind.LAYER_NORM, node.epsilon
    elif isinstance(node, nodes.GlobalAverage):
        step.kind, step.taps = Kind.AVERAGE, node.inputs[0].pixels
    elif isinstance(node, nodes.MaxPool):
        step.kind, step.sources = Kind.MAXIMUM, node.window.sources_of_maximum()
    elif isinstance(node, nodes.AveragePool):
        step.sources = node.window.sources()
        step.weights = node.window.weights_of_average(node.counts_padding)
    elif isinstance(node, nodes.Gather):
        step.sources = node.sources.int()[None].contiguous()
    elif isinstance(node, IntoTiles):
        step.kind, step.sources = Kind.INTO_TILES, node.window.sources()
    elif isinstance(node, OutOfTiles):
        step.kind, step.frame = Kind.OUT_OF_TILES, (node.shape[2], node.shape[3], 0, 0)
    elif isinstance(node, nodes.Resize):
        step.sources, step.weights = taps.bilinear(node.input_size, (node.shape[2], node.shape[3]))
    else:
        step.sources = taps.Window((node.pixels, 1)).sources()
        if isinstance(node, nodes.Gate) and step.other:
            step.kind, step.other = Kind.GATE, step.other._replace(pixel_stride=0)


def _encode_output(step: Step, rows: Tensor, encoding: Encoding) -> None:
    is_unscaled = step.kind == Kind.CONVOLUTION and step.input.element != Element.INT8
    if is_unscaled or step.kind in (Kind.GATE, Kind.LOAD) or step.activation not in _CLAMPS:
        step.rescales = True
        rows[_OUTPUT_SCALE], rows[_OUTPUT_ZERO] = 1 / encoding.scale, encoding.zero
    else:
        # The range lies within the activation's, so a byte's saturation does its work.
        step.activation = Activation.IDENTITY
        rows[: _OTHER_SCALE + 1] /= encoding.scale
        rows[_BIAS] += encoding.zero
