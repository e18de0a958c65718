"""Pads every feature to whole vectors, so that a GPU moves 16 bytes at a time with no edge cases.

A concatenation then has holes between its parts. They hold finite values, which meet zero weights.
"""

import torch
from torch import Tensor

from gcdm_fast.graph import nodes
from gcdm_fast.graph.buffers import round_up
from gcdm_fast.graph.nodes import Graph, Node, UnsupportedModelError


def pad_channels(graph: Graph, vector: int) -> Graph:
    """Of a folded graph. The image, a layer norm and the logits have their padding at the end."""
    # Where each of a node's channels is in its padded form.
    positions: dict[Node, Tensor] = {}

    def padded(node: Node, new: Node) -> Node:
        inner = [positions[source] for source in node.inputs]
        if isinstance(new, nodes.Concatenation):
            channels, parts = 0, []
            for part, within in zip(new.inputs, inner, strict=True):
                parts.append(within + channels)
                channels += part.channels
            positions[node] = torch.cat(parts)
        elif isinstance(new, nodes.Slice):
            chosen = inner[0][new.first :][: node.channels]
            new.first = int(chosen[0]) // vector * vector
            positions[node] = chosen - new.first
            channels = round_up(int(positions[node][-1]) + 1, vector)
        elif not inner or (isinstance(new, nodes.Convolution) and len(inner) == 1):
            positions[node] = torch.arange(node.channels, device="cpu")
            channels = round_up(node.channels, vector)
        else:
            # That of its one input, or of the residual that it adds.
            positions[node], channels = inner[-1], new.inputs[-1].channels
        new.shape = node.shape_with(channels)
        if isinstance(new, nodes.Convolution):
            weight = _spread(new.weight, 1, inner[0], new.inputs[0].channels)
            new.weight = _spread(weight, 0, positions[node], channels)
            new.bias = _spread(new.bias, 0, positions[node], channels)
        must_be_whole = isinstance(new, nodes.LayerNorm) or node in graph.outputs
        if must_be_whole and positions[node][-1] != node.channels - 1:
            raise UnsupportedModelError("the native runtime has no logits or norm of joined parts")
        return new

    return graph.rewritten(padded)


def _spread(values: Tensor, dimension: int, positions: Tensor, size: int) -> Tensor:
    shape = list(values.shape)
    shape[dimension] = size
    return values.new_zeros(shape).index_copy_(dimension, positions.to(values.device), values)
