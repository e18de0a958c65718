"""Chooses how each feature is stored, and adds the nodes that load and convert."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from torch.nn import functional

from gcdm_fast.graph import nodes
from gcdm_fast.graph.buffers import homes
from gcdm_fast.graph.nodes import Convolution, Graph, Node, Pointwise, changed
from gcdm_fast.graph.quantisation import is_worth_narrowing
from gcdm_fast.graph.schedule import Stages
from gcdm_fast.graph.taps import Pair, Window
from gcdm_fast.inference.runtimes.cpu.winograd import IntoTiles, OutOfTiles

_WORD = 4  # bytes
_RESIDUAL_VOTES = 100


class Element(IntEnum):
    """Numbered as in csrc/network/step.h, and named as the precision that stores them."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2

    @property
    def size(self) -> int:
        return _WORD >> self


@dataclass(eq=False, repr=False)
class Load(Node):
    """The incoming images, channels last, inside a border of zeros."""

    border: Pair = (0, 0)


def is_dense(node: Node) -> bool:
    return isinstance(node, Convolution) and not node.is_depthwise


def with_load(graph: Graph, precision: Element) -> Graph:
    """For a lone first convolution, each row of its window becomes one run of the padded image."""
    image = graph.nodes[0]
    first, *others = [node for node in graph.nodes if image in node.inputs] or [image]
    load = image.as_a(Load, [image])
    replacement = None
    if isinstance(first, Convolution) and not others and first.inputs == [image]:
        size, (rows, _), stride, border, dilation, _ = first.window
        if image.channels <= _WORD and first.groups == 1 and dilation == (1, 1):
            channels = (
                _WORD if _element_read_by(first, precision) == Element.INT8 else image.channels
            )
            size = size[0] + 2 * border[0], size[1] + 2 * border[1]
            load = image.as_a(
                Load, [image], shape=(1, channels, *size), channel_axis=1, border=border
            )
            window = Window(size, (rows, 1), stride)
            window = window._replace(extra=(0, first.window.output_size[1] - window.output_size[1]))
            weight = functional.pad(first.weight, (0,) * 5 + (channels - image.channels,))
            weight = weight.permute(0, 3, 1, 2).flatten(1, 2)[..., None]
            replacement = {"window": window, "weight": weight, "inputs": [load]}

    def loaded(old: Node, node: Node) -> Node:
        if old is first and replacement:
            return changed(node, **replacement)
        return load if old is image else node

    return graph.rewritten(loaded)


def choose_elements(
    stages: Stages, outputs: Sequence[Node], precisions: Sequence[Element]
) -> dict[Node, Element]:
    """Each node's. Where a reader needs another, a conversion is put before it in `stages`."""
    home = homes([node for stage in stages for node in stage])
    votes: dict[Node, Counter[Element]] = defaultdict(Counter)
    fixed = {home[node][0]: Element.FLOAT32 for node in outputs}
    needs: dict[Node, Element] = {}
    for stage, precision in zip(stages, precisions, strict=True):
        for node in stage:
            owners = [home[source][0] for source in node.inputs]
            if isinstance(node, nodes.Input | Load):
                fixed[node] = Element.FLOAT32
            elif isinstance(node, nodes.LayerNorm | nodes.Attention | OutOfTiles):
                count = 3 if isinstance(node, nodes.Attention) else 1
                fixed |= dict.fromkeys(owners[:count], Element.FLOAT32)
            elif isinstance(node, IntoTiles):
                needs[node] = Element.FLOAT32
                votes[owners[0]][Element.FLOAT32] += _RESIDUAL_VOTES * math.prod(node.shape)
            elif isinstance(node, Convolution) and is_dense(node):
                needs[node] = _element_read_by(node, precision)
                votes[owners[0]][needs[node]] += _RESIDUAL_VOTES * node.macs
                if isinstance(owners[0], Load) and node.weight.shape[1] > owners[0].channels:
                    is_bytes = needs[node] == Element.INT8
                    fixed[owners[0]] = needs[node] = Element.INT8 if is_bytes else Element.FLOAT32
            elif not isinstance(node, nodes.Concatenation | nodes.Slice):
                # Any convolution outvotes these. A sum of residuals would gather rounding errors.
                is_sum = isinstance(node, Pointwise) and len(node.inputs) > 1
                is_narrow = node.pixels > 1 and not is_sum and not isinstance(node, nodes.Gather)
                votes[owners[0]][precision if is_narrow else Element.FLOAT32] += (
                    10 if is_narrow else 1
                )
            if isinstance(node, nodes.Gate):
                fixed[owners[1]] = Element.FLOAT32
            elif len(owners) == 2 and not isinstance(node, nodes.Concatenation):
                votes[owners[1]][Element.FLOAT32] += _RESIDUAL_VOTES
    chosen = {owner: counts.most_common(1)[0][0] for owner, counts in votes.items()} | fixed
    elements = {node: chosen.get(owner, Element.FLOAT32) for node, (owner, _) in home.items()}
    for stage in stages:
        stage[:] = _with_conversions(stage, needs, elements)
    return elements


def _element_read_by(node: Convolution, precision: Element) -> Element:
    # The other half of a last word could be a NaN, which no zero weight cancels.
    has_half_word = precision == Element.BFLOAT16 and node.weight.shape[1] % 2
    return precision if is_worth_narrowing(node) and not has_half_word else Element.FLOAT32


def _with_conversions(
    stage: list[Node], needs: dict[Node, Element], elements: dict[Node, Element]
) -> list[Node]:
    result = []
    converted: dict[tuple[Node, Element], Node] = {}
    for node in stage:
        if node in needs and elements[source := node.inputs[0]] != needs[node]:
            if (key := (source, needs[node])) not in converted:
                converted[key] = source.as_a(Pointwise, [source])
                elements[converted[key]] = needs[node]
                result.append(converted[key])
            node.inputs[0] = converted[key]
        result.append(node)
    return result
