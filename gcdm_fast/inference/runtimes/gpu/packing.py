"""Packs one node into rows of the step table, with its weights and constants."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gcdm_fast.graph import nodes, taps
from gcdm_fast.graph.buffers import Place
from gcdm_fast.graph.nodes import Activation, Convolution, Node, UnsupportedModelError
from gcdm_fast.inference.runtimes.gpu import steps
from gcdm_fast.inference.runtimes.gpu.steps import Step

VECTOR_BYTES = 16
# Each must fit in one tile.
_WIDEST_NORM, _DEEPEST_HEAD = 2**14, 128
# Narrower groups are joined, with zeros between them.
_NARROWEST_GROUP = 32


class Packer:
    def __init__(
        self, places: Mapping[Node, Place], dtype: torch.dtype, device: torch.device, tf32: bool
    ) -> None:
        self._places, self._vector, self._tf32 = places, VECTOR_BYTES // dtype.itemsize, tf32
        self.weights, self.constants, self.sources = (
            _Pool(kind, device, self._vector) for kind in (dtype, torch.float32, torch.int32)
        )

    def steps(self, node: Node, is_logits: bool) -> list[Step]:
        source, *others = node.inputs
        activation = getattr(node, "activation", Activation.IDENTITY)
        features = *self._vectors(source), *self._vectors(node), node.pixels
        places = [number for other in others for number in self._vectors(other)[:2]]
        step = Step(None, *features, int(is_logits), activation.value, *places)
        if isinstance(node, Convolution):
            return list(self._convolution(step, node))
        kind, fields = self._other(step, node)
        return [step._replace(kind=kind.value, **fields)]

    def _other(self, step: Step, node: Node) -> tuple[Any, dict[str, int]]:
        if isinstance(node, nodes.Pointwise):
            shift = torch.zeros(node.channels) if node.shift is None else node.shift
            scale = torch.ones(node.channels) if node.scale is None else node.scale
            return steps.AFFINE, {"constants_offset": self.constants.add(shift, scale)}
        if isinstance(node, nodes.Gate):
            return steps.GATE, {"other_stride": 0}
        if isinstance(node, nodes.GlobalAverage):
            return steps.AVERAGE, {"taps": node.inputs[0].pixels}
        if isinstance(node, nodes.LayerNorm):
            _require(node.channels <= _WIDEST_NORM, node)
            start = self.constants.add(node.shift, node.scale, torch.tensor([node.epsilon]))
            return steps.LAYER_NORM, {"taps": len(node.scale), "constants_offset": start}
        if isinstance(node, nodes.Attention):
            depth = node.channels // node.heads
            _require(depth <= _DEEPEST_HEAD and not depth % self._vector, node)
            return steps.ATTENTION, {
                "taps": node.shape[1],
                "in_channels": depth // self._vector,
                "constants_offset": self.constants.add(torch.tensor([node.scale])),
                "weights_offset": -1 if node.bias is None else self.weights.add(node.bias),
            }
        sources, weights = _taps(node)
        fields = {"taps": len(sources), "sources_offset": self.sources.add(sources)}
        if weights is None:
            return steps.MAXIMUM, fields
        if isinstance(node, nodes.Gather) and node.constant is not None:
            fields["weights_offset"] = self.weights.add(node.constant)
        return steps.WEIGHTED_SUM, fields | {"constants_offset": self.constants.add(weights)}

    def _convolution(self, step: Step, node: Convolution) -> Iterator[Step]:
        size, (rows, columns), stride, padding, dilation, _ = node.window
        geometry = *size, node.window.output_size[1], columns, *stride, *padding, *dilation
        step = Step._make([*step._replace(taps=rows * columns)[: -len(geometry)], *geometry])
        if node.is_depthwise:
            yield step._replace(
                kind=steps.DEPTHWISE.value,
                weights_offset=self.weights.add(node.weight.flatten(1).t()),
                constants_offset=self.constants.add(node.bias),
            )
            return
        is_linear = node.window == taps.Window(size)
        parts = self._dense_parts(node)
        inputs, outputs = step.in_channels // len(parts), step.out_channels // len(parts)
        for index, (weight, bias) in enumerate(
            zip(parts, node.bias.chunk(len(parts)), strict=True)
        ):
            weight = weight.permute(0, 2, 3, 1).contiguous()
            yield step._replace(
                kind=(steps.LINEAR if is_linear else steps.CONVOLUTION).value,
                in_offset=step.in_offset + index * inputs,
                in_channels=inputs,
                out_offset=step.out_offset + index * outputs,
                out_channels=outputs,
                other_offset=step.other_offset + index * outputs if node.inputs[1:] else -1,
                weights_offset=self.weights.add(_nearest_tf32(weight) if self._tf32 else weight),
                constants_offset=self.constants.add(bias),
            )

    def _dense_parts(self, node: Convolution) -> list[Tensor]:
        """The weights of ordinary convolutions, which side by side do the same."""
        widths = node.channels // node.groups, node.weight.shape[1]

        def suits(joined: int) -> bool:
            is_whole = not node.groups % joined and not joined * math.gcd(*widths) % self._vector
            return is_whole and joined * widths[0] >= _NARROWEST_GROUP

        joined = next(filter(suits, range(1, node.groups)), node.groups)
        return list(node.weight_with_groups_joined(joined).chunk(node.groups // joined))

    def _vectors(self, node: Node) -> tuple[int, int, int]:
        """Its offset, pixel stride and channels."""
        _, offset, stride = self._places[node]
        return offset // self._vector, stride // self._vector, node.channels // self._vector


def _require(holds: bool, node: Node) -> None:
    if not holds:
        raise UnsupportedModelError(f"on a GPU, the native runtime has no such {node.called}")


def _taps(node: Node) -> tuple[Tensor, Tensor | None]:
    """The sources `[taps, pixels]` of a pooling or the like, and their weights if any."""
    if isinstance(node, nodes.MaxPool):
        return node.window.sources_of_maximum(), None
    if isinstance(node, nodes.AveragePool):
        return node.window.sources(), node.window.weights_of_average(node.counts_padding)
    if isinstance(node, nodes.Gather):
        return node.sources[None], torch.ones(1, node.pixels)
    _require(isinstance(node, nodes.Resize), node)
    assert isinstance(node, nodes.Resize)
    return taps.bilinear(node.input_size, (node.shape[2], node.shape[3]))


def _nearest_tf32(values: Tensor) -> Tensor:
    """As the kernel rounds features."""
    rounded = ((values.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return values.where(values.isnan(), rounded)


class _Pool:
    """Tensors end to end, each padded to whole vectors."""

    def __init__(self, dtype: torch.dtype, device: torch.device, vector: int) -> None:
        # Never empty, so that it has an address.
        self._parts = [torch.zeros(vector, dtype=dtype, device=device)]
        self._size = self._vector = vector

    def add(self, *tensors: Tensor) -> int:
        """Return the vector at which they start."""
        start = self._size // self._vector
        for values in tensors:
            values = values.to(self._parts[0]).flatten()
            self._parts.append(functional.pad(values, (0, -len(values) % self._vector)))
            self._size += len(self._parts[-1])
        if self._size >= 2**31:
            raise UnsupportedModelError("the native runtime has no room for this many weights")
        return start

    def joined(self) -> Tensor:
        parts, self._parts = self._parts, []
        return torch.cat(parts)
