"""Passes that leave fewer nodes."""

from gcdm_fast.graph import nodes
from gcdm_fast.graph.nodes import (
    Activation,
    Convolution,
    Graph,
    Node,
    Pointwise,
    UnsupportedModelError,
    changed,
)

_SPATIAL = (
    Convolution
    | nodes.MaxPool
    | nodes.AveragePool
    | nodes.Resize
    | nodes.GlobalAverage
    | nodes.Gate
)


def fold(graph: Graph) -> Graph:
    """Make each BatchNorm, residual addition and activation part of the node before it."""
    readers = graph.readers()

    def folded(old: Node, node: Node) -> Node:
        if isinstance(node, Pointwise):
            for place, (source, host) in enumerate(zip(old.inputs, node.inputs, strict=True)):
                others = node.inputs[:place] + node.inputs[place + 1 :]
                is_alone = readers[source] == 1 and _has_same_channels(host, node)
                if is_alone and (merged := _absorbing(host, node, others)):
                    merged.name = node.name
                    return merged
        return node

    return graph.rewritten(folded)


def _has_same_channels(host: Node, node: Node) -> bool:
    if host.shape == node.shape or host.channel_axis is None or node.channel_axis is None:
        return host.channel_axis == node.channel_axis
    return True  # A dropped view lay between them.


def _absorbing(host: Node, node: Pointwise, residual: list[Node]) -> Node | None:
    if not isinstance(host, Convolution | Pointwise) or host.activation != Activation.IDENTITY:
        return None
    if node.scale is None and node.shift is None:
        if residual and len(host.inputs) > 1:
            return None
        return changed(host, inputs=host.inputs + residual, activation=node.activation)
    if len(host.inputs) > 1 or not isinstance(host, Convolution):
        return None
    weight, bias = host.weight, host.bias
    if node.scale is not None:
        weight, bias = weight * node.scale.view(-1, 1, 1, 1), bias * node.scale
    bias = bias if node.shift is None else bias + node.shift
    return changed(host, weight=weight, bias=bias, raw_name=node.name)


def as_feature_maps(graph: Graph) -> Graph:
    """For our kernels, to which a value is only its channels and pixels. Views are dropped."""

    def checked(old: Node, node: Node) -> Node:
        name = node.called
        if type(node) is Node:
            raise UnsupportedModelError(f"the native runtime has no such {name}")
        changes_axis = isinstance(node, nodes.View | nodes.Gather | nodes.GlobalAverage)
        if not changes_axis and any(one.channel_axis != node.channel_axis for one in old.inputs):
            raise UnsupportedModelError(f"the native runtime has no {name} but of channels")
        if isinstance(node, _SPATIAL) and node.is_map and node.shape[0] > 1:
            raise UnsupportedModelError(f"the native runtime has no {name} of several windows")
        return node.inputs[0] if isinstance(node, nodes.View) else node

    return graph.rewritten(checked)
