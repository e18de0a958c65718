"""Pads every feature to whole vectors, so that a GPU moves 16 bytes at a time with no edge cases.

A concatenation then has holes between its parts. They hold finite values, which meet zero weights.
"""

import torch
from torch import Tensor
from torch.nn import functional

from gcdm_fast.graph import nodes
from gcdm_fast.graph.buffers import round_up
from gcdm_fast.graph.nodes import Graph, Node, UnsupportedModelError
from gcdm_fast.graph.taps import Window


def pad_channels(graph: Graph, vector: int) -> Graph:
    """Of a folded graph. The image, a layer norm and the logits have their padding at the end."""
    # Where each of a node's channels is in its padded form.
    positions: dict[Node, Tensor] = {}

    def padded(node: Node, new: Node) -> Node:
        inner = [positions[source] for source in node.inputs]
        mixes = isinstance(node, nodes.Convolution) and not node.is_depthwise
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
        elif not inner or (mixes and len(inner) == 1):
            positions[node] = torch.arange(node.channels, device="cpu")
            channels = round_up(node.channels, vector)
        else:
            # That of its inputs, or of the residual that it adds.
            positions[node] = inner[-1]
            if not (mixes or all(map(inner[-1].equal, inner))):
                raise UnsupportedModelError(
                    f"the native runtime has no {node.called} of joined parts"
                )
            channels = round_up(int(inner[-1][-1]) + 1, vector)
        new.shape = node.shape_with(channels)
        if isinstance(new, nodes.Convolution) and mixes and new.groups > 1:
            if channels != node.channels or new.inputs[0].channels != node.inputs[0].channels:
                raise UnsupportedModelError("the native runtime has no groups of so odd a width")
        elif isinstance(new, nodes.Convolution):
            if mixes:
                new.weight = _spread(new.weight, 1, inner[0], new.inputs[0].channels)
            else:
                new.groups = channels
            new.weight = _spread(new.weight, 0, positions[node], channels)
            new.bias = _spread(new.bias, 0, positions[node], channels)
        elif isinstance(new, nodes.Pointwise):
            new.scale, new.shift = (
                None if values is None else _spread(values, 0, positions[node], channels)
                for values in (new.scale, new.shift)
            )
        elif isinstance(new, nodes.Gather) and new.constant is not None:
            new.constant = _spread(
                new.constant.view(-1, node.channels), 1, positions[node], channels
            )
        must_be_whole = isinstance(new, nodes.LayerNorm | nodes.Attention) or node in graph.outputs
        if must_be_whole and positions[node][-1] != node.channels - 1:
            raise UnsupportedModelError("the native runtime has no logits or norm of joined parts")
        return new

    return graph.rewritten(padded)


def with_pixels_paired(graph: Graph, vector: int) -> Graph:
    """Put two of the image's pixels in a vector, if all that reads it takes even steps across."""
    image = graph.nodes[0]
    readers = [node for node in graph.nodes if image in node.inputs]
    if image.channels > vector // 2 or image.shape[3] % 2 or not all(map(_takes_pairs, readers)):
        return graph

    def paired(old: Node, node: Node) -> Node:
        if old is image:
            node.shape = 1, vector, image.shape[2], image.shape[3] // 2
        elif isinstance(node, nodes.Convolution) and old in readers:
            size, kernel, stride, padding, dilation, _ = node.window
            left = padding[1] % 2
            spare = left, (left + kernel[1]) % 2, 0, 0, 0, vector // 2 - image.channels
            pairs = torch.unflatten(functional.pad(node.weight, spare), 3, (-1, 2))
            node.weight = pairs.permute(0, 4, 1, 2, 3).flatten(1, 2)
            window = Window(
                (size[0], size[1] // 2),
                (kernel[0], node.weight.shape[3]),
                (stride[0], stride[1] // 2),
                (padding[0], (padding[1] + left) // 2),
                dilation,
            )
            node.window = window._replace(extra=(0, node.shape[3] - window.output_size[1]))
        return node

    return graph.rewritten(paired)


def _takes_pairs(node: Node) -> bool:
    if not (isinstance(node, nodes.Convolution) and node.is_map and len(node.inputs) == 1):
        return False
    return node.groups == node.window.dilation[1] == 1 and node.window.stride[1] % 2 == 0


def _spread(values: Tensor, dimension: int, positions: Tensor, size: int) -> Tensor:
    shape = list(values.shape)
    shape[dimension] = size
    return values.new_zeros(shape).index_copy_(dimension, positions.to(values.device), values)
