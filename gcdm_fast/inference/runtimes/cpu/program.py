"""Compiles a graph into the program that csrc/binding/network.cpp reads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcdm_fast.graph.buffers import copy_shared_parts, homes, lay_out, round_up
from gcdm_fast.graph.folding import as_feature_maps, fold
from gcdm_fast.graph.nodes import Concatenation, Convolution, Graph, Input, Pointwise, Slice
from gcdm_fast.graph.quantisation import Ranges
from gcdm_fast.graph.schedule import Stages, merge_siblings, schedule
from gcdm_fast.graph.tokens import find_attention_and_gathers
from gcdm_fast.inference.runtimes.cpu.elements import Element, choose_elements, with_load
from gcdm_fast.inference.runtimes.cpu.steps import LINE, Memory, Packer, Place, Step
from gcdm_fast.inference.runtimes.cpu.winograd import with_winograd

# Enough that the heads' weights serve several samples; few enough that features stay in cache.
GROUP_SIZE = 4
_HUGE_PAGE = 2**21


class Stage(NamedTuple):
    steps: list[Step]
    logits: Place
    macs: int


class Program(NamedTuple):
    """Sizes count floats."""

    stages: list[Stage]
    input_shape: tuple[int, ...]
    classes: int
    scratch_size: int
    kept_size: int
    outgoing_size: int
    constants: Tensor
    group_size: int


def compile_graph(
    graph: Graph,
    precisions: Sequence[str],
    ranges: Ranges,
    weight_bits: int,
    kernels: Any,
    prefer_huge_pages: Callable[[Tensor], None],
) -> Program:
    """The graph has each stage's logits as an output. One more is handed to another runtime.

    Its input is images, or else a channels-last feature from another runtime.
    """
    is_handed_in, exits = graph.nodes[0].name != "images", len(precisions)
    wanted = [Element[precision.upper()] for precision in precisions]
    graph = fold(as_feature_maps(find_attention_and_gathers(graph)))
    graph = copy_shared_parts(merge_siblings(graph, kernels.lanes))
    # Reading past the end of another runtime's array is safe only if that is a whole vector's end.
    if not is_handed_in or graph.nodes[0].channels * 4 % LINE:
        graph = with_load(graph, Element.FLOAT32 if is_handed_in else wanted[0])
    stages = _stages_of(graph, exits)
    macs = [sum(node.macs for node in stage if isinstance(node, Convolution)) for stage in stages]
    in_float32 = {
        n for stage, p in zip(stages, wanted, strict=True) for n in stage if p == Element.FLOAT32
    }
    graph = with_winograd(graph, in_float32, kernels.lanes)
    incoming, outgoing = graph.nodes[0], graph.outputs[exits:]
    home = homes(graph.nodes)
    if outgoing and (
        sum(owner is home[outgoing[0]][0] for owner, _ in home.values()) > 1
        or outgoing[0] is incoming
        or outgoing[0] is graph.outputs[0]
    ):
        outgoing = [outgoing[0].as_a(Pointwise, outgoing)]
        graph = Graph(graph.nodes + outgoing, graph.outputs[:exits] + outgoing)
    stages = _stages_of(graph, exits)
    elements = choose_elements(stages, graph.outputs, wanted)

    classes, external = (
        graph.outputs[0].channels,
        {incoming: Memory.INCOMING} | dict.fromkeys(outgoing, Memory.OUTGOING),
    )
    layout = lay_out(
        ([[node] for node in stage] for stage in stages),
        graph.outputs[:exits],
        LINE,
        lambda node: 0 if node in external else elements[node].size,
        reserved=4 * (classes + 1),
    )
    places = {node: Place(int(p.kept), elements[node], *p[1:]) for node, p in layout.places.items()}
    for node, (owner, channel) in homes([node for stage in stages for node in stage]).items():
        if owner in external:
            places[node] = Place(external[owner], Element.FLOAT32, 4 * channel, 4 * owner.channels)

    packer = Packer(kernels, places, ranges, weight_bits, _Arena(prefer_huge_pages).take)
    packed = [
        Stage(
            [packer.step(n) for n in stage if not isinstance(n, Input | Concatenation | Slice)],
            places[logits],
            count,
        )
        for stage, logits, count in zip(stages, graph.outputs, macs, strict=False)
    ]
    shape = incoming.shape[1:] if incoming.is_map else (incoming.channels, 1, incoming.pixels)
    scratch, kept = ((size + LINE) // 4 for size in (layout.scratch_size, layout.kept_size))
    handed_out = sum(node.channels * node.pixels for node in outgoing)
    constants = torch.cat([*packer.constants, torch.zeros(LINE, dtype=torch.float32)])
    return Program(packed, shape, classes, scratch, kept, handed_out, constants, GROUP_SIZE)


def _stages_of(graph: Graph, exits: int) -> Stages:
    return [graph.nodes] if graph.outputs[exits:] else schedule(graph)


class _Arena:
    """Weights end to end on huge pages, in pieces that double in size."""

    def __init__(self, prefer_huge_pages: Callable[[Tensor], None]) -> None:
        self._prefer_huge_pages = prefer_huge_pages
        self._free = torch.empty(0, dtype=torch.uint8)
        self._next_size = 2 * _HUGE_PAGE

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = torch.empty(max(size, self._next_size) + _HUGE_PAGE, dtype=torch.uint8)
            self._free = self._free[-self._free.data_ptr() % _HUGE_PAGE :]
            self._prefer_huge_pages(self._free)
            self._next_size *= 2
        taken, self._free = self._free[:size], self._free[round_up(size, LINE) :]
        return taken
