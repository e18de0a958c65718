"""Shares the nodes out among the stages, so that each exit costs the least work."""

from collections import defaultdict

import torch
from torch.nn import functional

from gcdm_fast.graph.buffers import round_up
from gcdm_fast.graph.nodes import (
    Concatenation,
    Convolution,
    Graph,
    Input,
    Node,
    Slice,
    changed,
    needed_for,
)

Stages = list[list[Node]]


def schedule(graph: Graph) -> Stages:
    """Each stage's nodes: those that its exit is the first to need, whatever module holds them."""
    stages, left = [], graph.nodes
    for logits in graph.outputs:
        stages.append(needed_for([logits], left))
        done = set(stages[-1])
        left = [node for node in left if node not in done]
    return stages


def handed_over(stages: Stages, outputs: list[Node]) -> Stages:
    """What each stage is given by those before it. The first has the images."""
    given: Stages = [[]]
    for stage, logits in reversed([*zip(stages, outputs, strict=True)]):
        wanted = dict.fromkeys([*given[0], logits, *(x for node in stage for x in node.inputs)])
        made = {node for node in stage if not isinstance(node, Input)}
        given.insert(0, [node for node in wanted if node not in made])
    return given


def in_waves(stage: list[Node]) -> Stages:
    """Group a stage's nodes so that none reads what another of its group computes."""
    ready: dict[Node, int] = {}
    waves: dict[int, list[Node]] = defaultdict(list)
    for node in stage:
        wave = max((ready.get(source, 0) for source in node.inputs), default=0)
        waves[wave].append(node)
        ready[node] = wave + (not isinstance(node, Input | Concatenation | Slice))
    return [waves[wave] for wave in sorted(waves)]


def merge_siblings(graph: Graph, lanes: int) -> Graph:
    """Run a stage's like convolutions of one feature as one, where that fills the vectors better.

    They may read different numbers of its first channels, as RANet's lateral connections do.
    """
    # These are better written straight into their concatenation.
    parts = {x for node in graph.nodes if isinstance(node, Concatenation) for x in node.inputs}
    families: dict[object, list[list[Convolution]]] = defaultdict(lambda: [[]])
    for index, stage in enumerate(schedule(graph)):
        for node in stage:
            is_plain = isinstance(node, Convolution) and len(node.inputs) == node.groups == 1
            if isinstance(node, Convolution) and is_plain and node not in parts:
                groups = families[index, _whole(node.inputs[0]), node.window, node.activation]
                apart = _cost(groups[-1], lanes) + _cost([node], lanes)
                if _cost([*groups[-1], node], lanes) > apart:
                    groups.append([])
                groups[-1].append(node)
    family_of = {
        n: group for groups in families.values() for group in groups if group[1:] for n in group
    }
    merged: dict[Node, Node] = {}

    def replaced(old: Node, node: Node) -> Node:
        if not isinstance(old, Convolution) or old not in family_of:
            return node
        siblings = family_of[old]
        if old is siblings[0]:
            merged[old] = _merged(siblings, _whole(node.inputs[0]))
        first = sum(sibling.channels for sibling in siblings[: siblings.index(old)])
        return node.as_a(Slice, [merged[siblings[0]]], first=first)

    return graph.rewritten(replaced)


def _whole(feature: Node) -> Node:
    is_prefix = isinstance(feature, Slice) and feature.first == 0
    return _whole(feature.inputs[0]) if is_prefix else feature


def _cost(siblings: list[Convolution], lanes: int) -> int:
    depth = max((node.inputs[0].channels for node in siblings), default=0)
    return depth * round_up(sum(node.channels for node in siblings), lanes)


def _merged(siblings: list[Convolution], whole: Node) -> Node:
    """One convolution of the widest input, of which each sibling becomes a slice."""
    depth = max(node.inputs[0].channels for node in siblings)
    source = whole.as_a(Slice, [whole], shape=whole.shape_with(depth), first=0)
    weights = [functional.pad(n.weight, (0,) * 5 + (depth - n.weight.shape[1],)) for n in siblings]
    bias = torch.cat([node.bias for node in siblings])
    return changed(
        siblings[0],
        inputs=[source],
        shape=siblings[0].shape_with(len(bias)),
        weight=torch.cat(weights),
        bias=bias,
        parts=[(node.name, node.channels) for node in siblings],
    )
