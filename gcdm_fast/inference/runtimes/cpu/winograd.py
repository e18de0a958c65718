"""Turns a float32 3 x 3 convolution into Winograd's F(4 x 4, 3 x 3), where that is less work."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from gcdm_fast.graph.buffers import round_up
from gcdm_fast.graph.nodes import Convolution, Graph, Node, Pointwise
from gcdm_fast.graph.taps import Window

_POINTS = 36
_FILTER_TRANSFORM = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_DENOMINATOR = 24
# In multiply-adds: transforming one channel of a tile, and starting a group.
_TRANSFORM_COST, _GROUP_COST = 400, 2000
# With fewer tiles the products wait for their weights, and longer if those are not in the cache.
_FEWEST_TILES, _FEWEST_TILES_FROM_MEMORY, _CACHED_WEIGHTS = 8, 16, 2**18
_MOST_WORK_LEFT = 0.7


@dataclass(eq=False, repr=False)
class IntoTiles(Node):
    window: Window


@dataclass(eq=False, repr=False)
class OutOfTiles(Pointwise):
    """It ends as the convolution does, and has its `parts`."""

    parts: Sequence[tuple[str, int]] = ()


def with_winograd(graph: Graph, allowed: Collection[Node], lanes: int) -> Graph:
    def rewrite(old: Node, node: Node) -> Node:
        if old in allowed and isinstance(node, Convolution) and _gains(node, lanes):
            return _in_tiles(node)
        return node

    return graph.rewritten(rewrite)


def _gains(node: Convolution, lanes: int) -> bool:
    window = node.window
    if (window.kernel, window.stride, window.dilation, node.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    outputs, inputs = (round_up(count, lanes) for count in node.weight.shape[:2])
    weights = _POINTS * outputs * node.weight.shape[1]
    tiles = math.prod(math.ceil(side / 4) for side in window.output_size)
    fewest = _FEWEST_TILES if weights <= _CACHED_WEIGHTS else _FEWEST_TILES_FROM_MEMORY
    work = weights * max(tiles, fewest) + _TRANSFORM_COST * tiles * (inputs + outputs)
    return work + _POINTS * _GROUP_COST < _MOST_WORK_LEFT * node.macs


def _in_tiles(node: Convolution) -> Node:
    source, *residual = node.inputs
    size = [math.ceil(side / 4) for side in node.window.output_size]
    window = Window(node.window.input_size, (6, 6), (4, 4), node.window.padding)
    window = window._replace(
        extra=(size[0] - window.output_size[0], size[1] - window.output_size[1])
    )
    tiles = IntoTiles([source], (1, _POINTS * source.channels, *size), window, channel_axis=1)
    matrix = torch.tensor(_FILTER_TRANSFORM, dtype=torch.float32) / _DENOMINATOR
    weight = torch.kron(matrix, matrix) @ node.weight.reshape(-1, 9).t()
    weight = weight.view(_POINTS * node.channels, -1, 1, 1)
    shape, bias = (1, len(weight), *size), weight.new_zeros(len(weight))
    product = Convolution(
        [tiles], shape, weight, bias, Window((size[0], size[1])), _POINTS, channel_axis=1
    )
    ending = {"shift": node.bias, "activation": node.activation, "parts": node.parts}
    return node.as_a(OutOfTiles, [product, *residual], **ending)
