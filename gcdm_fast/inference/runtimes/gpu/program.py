"""Packs a scheduled graph into the tables that the kernel reads."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcdm_fast.graph import nodes, taps
from gcdm_fast.graph.buffers import copy_shared_parts, lay_out
from gcdm_fast.graph.folding import as_feature_maps, fold
from gcdm_fast.graph.nodes import Activation, Graph, Node, UnsupportedModelError
from gcdm_fast.graph.schedule import in_waves, schedule
from gcdm_fast.inference.runtimes.gpu import kernel
from gcdm_fast.inference.runtimes.gpu.kernel import Step
from gcdm_fast.inference.runtimes.gpu.padding import pad_channels

_VECTOR_BYTES = 16
_LINE = 16  # elements
_MOST_TAPS_IN_TURN = 4
_FREE = nodes.Input, nodes.Concatenation, nodes.Slice


class Tables(NamedTuple):
    steps: Tensor
    weights: Tensor
    constants: Tensor
    sources: Tensor


class Program:
    """Each sample has `sample_size` elements of memory, in which every feature has its place.

    Attributes:
        stages: The waves of each, as positions in `steps`. A wave's steps are one launch.
    """

    def __init__(self, graph: Graph, dtype: torch.dtype, device: torch.device, tf32: bool) -> None:
        self.dtype, self.device, self.vector = dtype, device, _VECTOR_BYTES // dtype.itemsize
        self.precision = "tf32" if tf32 and dtype == torch.float32 else "ieee"
        self.input_shape = graph.nodes[0].shape[1:]
        self.classes = graph.outputs[0].channels
        graph = fold(as_feature_maps(graph))
        for node in graph.nodes:
            _check_is_supported(node)
        graph = copy_shared_parts(pad_channels(graph, self.vector))
        image, self._exits = graph.nodes[0], graph.outputs
        stages = [*map(in_waves, schedule(graph))]
        # The image outlives the last stage, so nothing else overwrites its padding of zeros.
        places, scratch_size, kept_size = lay_out([*stages, []], [*graph.outputs, image], _LINE)
        self._places = {
            node: place._replace(offset=place.offset + place.kept * scratch_size)
            for node, place in places.items()
        }
        self.input = self._places[image]
        self.logits = [self._places[node] for node in graph.outputs]
        self.sample_size = scratch_size + kept_size

        self._weights = _Pool(dtype, device)
        self._constants, self._sources = _Pool(torch.float32, device), _Pool(torch.int32, device)
        self.steps: list[Step] = []
        self.stages = [[*filter(None, map(self._add_wave, waves))] for waves in stages]
        table = torch.tensor(self.steps, dtype=torch.int32, device=device)
        pools = self._weights, self._constants, self._sources
        self.tables = Tables(table, *(pool.joined() for pool in pools))

    def _add_wave(self, wave: list[Node]) -> range:
        first = len(self.steps)
        self.steps += [self._step(node) for node in wave if not isinstance(node, _FREE)]
        return range(first, len(self.steps))

    def _step(self, node: Node) -> Step:
        features = *self._vectors(node.inputs[0]), *self._vectors(node), node.pixels

        def step(kind: Any, count: int, constants: Tensor | None) -> Step:
            is_logits = int(node in self._exits)
            return Step(kind.value, *features, count, is_logits, self._constants.add(constants))

        if isinstance(node, nodes.LayerNorm):
            constants = torch.cat([node.scale, node.shift, node.scale.new_tensor([node.epsilon])])
            return step(kernel.LAYER_NORM, 1, constants)._replace(normalised_count=len(node.scale))
        if not isinstance(node, nodes.Convolution):
            sources, weights = _taps(node)
            kind = kernel.MAXIMUM if weights is None else kernel.WEIGHTED_SUM
            if weights is not None and node.pixels == 1 and len(sources) > _MOST_TAPS_IN_TURN:
                kind = kernel.GLOBAL_SUM
            made = step(kind, len(sources), None if weights is None else weights.t())
            return made._replace(sources_offset=self._sources.add(sources.t()))

        size, (rows, columns), stride, padding, dilation, _ = node.window
        weight = node.weight.permute(0, 2, 3, 1).contiguous()
        start = self._weights.add(_nearest_tf32(weight) if self.precision == "tf32" else weight)
        residual = self._vectors(node.inputs[1])[:2] if node.inputs[1:] else (-1, 0)
        geometry = *size, node.window.output_size[1], columns, *stride, *padding, *dilation
        common = step(kernel.CONVOLUTION, rows * columns, node.bias)
        shared = common[: Step._fields.index("weights_offset")]
        relu = int(node.activation == Activation.RELU)
        return Step._make([*shared, start // self.vector, *residual, relu, *geometry])

    def _vectors(self, node: Node) -> tuple[int, int, int]:
        """Its offset, pixel stride and channels."""
        _, offset, stride = self._places[node]
        return offset // self.vector, stride // self.vector, node.channels // self.vector


def _check_is_supported(node: Node) -> None:
    if isinstance(node, nodes.Convolution):
        holds = node.groups == 1 and node.activation in (Activation.IDENTITY, Activation.RELU)
    elif isinstance(node, nodes.LayerNorm):
        holds = node.pixels == 1
    else:
        holds = isinstance(node, (*_FREE, nodes.MaxPool, nodes.Resize, nodes.GlobalAverage))
    if not holds:
        raise UnsupportedModelError(f"on a GPU, the native runtime has no such {node.called}")


def _taps(node: Node) -> tuple[Tensor, Tensor | None]:
    """The sources `[taps, pixels]` of a pooling, a resize or a copy, and their weights if any."""
    if isinstance(node, nodes.MaxPool):
        return node.window.sources_of_maximum(), None
    if isinstance(node, nodes.Resize):
        return taps.bilinear(node.input_size, (node.shape[2], node.shape[3]))
    count = node.inputs[0].pixels
    sources = taps.Window((count, 1), (count // node.pixels, 1)).sources()
    return sources, torch.full(sources.shape, 1 / len(sources), dtype=torch.float32)


def _nearest_tf32(values: Tensor) -> Tensor:
    """As the kernel rounds features."""
    rounded = ((values.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return values.where(values.isnan(), rounded)


class _Pool:
    """Tensors end to end."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        # Never empty, so that it has an address.
        self._parts = [torch.zeros(_VECTOR_BYTES, dtype=dtype, device=device)]
        self._size = _VECTOR_BYTES

    def add(self, values: Tensor | None) -> int:
        """Return where they start."""
        start = self._size
        if values is not None:
            self._parts.append(values.to(self._parts[0]).flatten())
            self._size += values.numel()
        return start

    def joined(self) -> Tensor:
        parts, self._parts = self._parts, []
        return torch.cat(parts)
