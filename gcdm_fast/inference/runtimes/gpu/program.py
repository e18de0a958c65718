"""Packs a scheduled graph into the tables that the kernel reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from gcdm_fast.graph import nodes
from gcdm_fast.graph.buffers import copy_shared_parts, lay_out
from gcdm_fast.graph.folding import as_feature_maps, fold
from gcdm_fast.graph.nodes import Activation, Graph, Node, UnsupportedModelError
from gcdm_fast.graph.schedule import in_waves, schedule
from gcdm_fast.graph.tokens import find_attention_and_gathers
from gcdm_fast.inference.runtimes.gpu.packing import VECTOR_BYTES, Packer
from gcdm_fast.inference.runtimes.gpu.padding import pad_channels, with_pixels_paired
from gcdm_fast.inference.runtimes.gpu.steps import Step
from gcdm_fast.ops.backends.untried import allows_untried_kernels

_LINE = 64  # elements
_FREE = nodes.Input, nodes.Concatenation, nodes.Slice


class Tables(NamedTuple):
    steps: Tensor
    weights: Tensor
    constants: Tensor
    sources: Tensor


class Program:
    """Each sample has `sample_size` elements of memory, in which every feature has its place.

    Attributes:
        stages: The waves of each, as positions in `steps`. A wave's steps may run at once.
    """

    def __init__(self, graph: Graph, dtype: torch.dtype, device: torch.device, tf32: bool) -> None:
        self.dtype, self.device, self.vector = dtype, device, VECTOR_BYTES // dtype.itemsize
        self.precision = "tf32" if tf32 and dtype == torch.float32 else "ieee"
        self.input_shape = graph.nodes[0].shape[1:]
        self.classes = graph.outputs[0].channels
        with device:
            graph = fold(as_feature_maps(find_attention_and_gathers(graph)))
        graph = copy_shared_parts(pad_channels(with_pixels_paired(graph, self.vector), self.vector))
        image = graph.nodes[0]
        stages = [*map(in_waves, schedule(graph))]
        # The image outlives the last stage, so nothing else overwrites its padding of zeros.
        places, scratch_size, kept_size = lay_out([*stages, []], [*graph.outputs, image], _LINE)
        places = {
            node: place._replace(offset=place.offset + place.kept * scratch_size)
            for node, place in places.items()
        }
        paired = self.input_shape[2] // image.shape[3]
        self.input = places[image]._replace(pixel_stride=places[image].pixel_stride // paired)
        self.logits = [places[node] for node in graph.outputs]
        self.sample_size = scratch_size + kept_size

        packer = Packer(places, dtype, device, self.precision == "tf32")
        self.steps: list[Step] = []

        def add(wave: list[Node]) -> range:
            first = len(self.steps)
            for node in wave:
                if not (allows_untried_kernels() or _has_run(node)):
                    raise UnsupportedModelError(
                        f"our kernel for {node.called} has never run on a GPU"
                    )
                if not isinstance(node, _FREE):
                    self.steps += packer.steps(node, node in graph.outputs)
            return range(first, len(self.steps))

        self.stages = [[*filter(None, map(add, waves))] for waves in stages]
        table = torch.tensor(self.steps, dtype=torch.int32, device=device)
        pools = packer.weights, packer.constants, packer.sources
        self.tables = Tables(table, *(pool.joined() for pool in pools))


def _has_run(node: Node) -> bool:
    if getattr(node, "activation", Activation.IDENTITY) > Activation.RELU:
        return False
    if isinstance(node, nodes.Convolution):
        return node.groups == 1
    if isinstance(node, nodes.Pointwise):  # as a copy
        return node.scale is None and node.shift is None and len(node.inputs) == 1
    if isinstance(node, nodes.LayerNorm):
        return node.pixels == 1
    return isinstance(node, (*_FREE, nodes.MaxPool, nodes.Resize, nodes.GlobalAverage))
