"""Finds attention, and what a chain of views does to a feature's pixels.

The chain is run on a tensor of each value's position, whatever calls it is made of.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcdm_fast.graph.nodes import (
    Attention,
    Gather,
    Graph,
    Node,
    Slice,
    UnsupportedModelError,
    View,
    mapped,
)
from gcdm_fast.graph.recognition import RESHAPES

_MOVES = {"permute", "transpose", "movedim", "getitem", "item", "unbind", "chunk", "split", "roll"}


class _Moved(NamedTuple):
    """`places` counts over the source's pixels and channels from 1. Padding is 0."""

    source: Node
    places: Any


def find_attention_and_gathers(graph: Graph) -> Graph:
    """What is not recognised is left as it is."""
    return _Finder().run(graph)


class _Finder:
    def __init__(self) -> None:
        self._new: dict[Node, Node] = {}
        self._moved: dict[Node, _Moved] = {}
        self._gathered: dict[Node, Node] = {}

    def run(self, graph: Graph) -> Graph:
        def rewrite(old: Node, node: Node) -> Node:
            self._new[old] = self._rewrite(old, node)
            return self._new[old]

        return graph.rewritten(rewrite)

    def _rewrite(self, old: Node, node: Node) -> Node:
        is_untyped = type(old) is Node
        if _is_move(old) and (is_untyped or old.inputs[0] in self._moved):
            if moved := self._origin(old.inputs[0]):
                self._moved[old] = _Moved(moved.source, _replayed(old, moved.places))
        elif is_untyped and (found := self._attention(old)):
            places = _places(found).view(-1, old.shape[-2], *old.shape[-3::2]).transpose(1, 2)
            self._moved[old] = _Moved(found, places.reshape(old.shape))
        elif node.channel_axis is not None:
            for index, source in enumerate(old.inputs):
                if source in self._moved and len(source.shape) == len(node.shape):
                    node.inputs[index] = (
                        self._gather(source, node.channel_axis) or node.inputs[index]
                    )
                elif source in self._moved and source.channel_axis is not None:
                    node.inputs[index] = (
                        self._gather(source, source.channel_axis) or node.inputs[index]
                    )
            if is_untyped and len(node.inputs) == 1 and old.called in ("add", "cat"):
                return _with_constant(node) or node
        return node

    def _origin(self, node: Node) -> _Moved | None:
        if node in self._moved:
            return self._moved[node]
        is_feature = node.channel_axis is not None and node.shape
        return _Moved(self._new[node], _places(node)) if is_feature else None

    def _gather(self, node: Node, axis: int) -> Node | None:
        if node not in self._gathered:
            source, places = self._moved[node]
            if found := _as_gather(node, source, places, axis):
                self._gathered[node] = found
        return self._gathered.get(node)

    def _attention(self, node: Node) -> Node | None:
        try:
            queries, keys, values, scale, bias = _attention_parts(node)
        except (UnsupportedModelError, TypeError):
            return None
        parts = []
        for part in (queries, keys, values):
            moved = self._origin(part)
            is_turned = part is keys and node.called != "scaled_dot_product_attention"
            places = moved and (moved.places.mT if is_turned else moved.places)
            if not moved or places.shape != node.shape or places.ndim != 4:  # type: ignore[union-attr]
                return None
            parts.append(_as_gather(part, moved.source, places.transpose(1, 2).flatten(2), 2))  # type: ignore[union-attr]
        windows, heads, tokens, depth = node.shape
        if bias is not None:
            bias = bias.expand(windows, heads, tokens, tokens)
        shape = windows, tokens, heads * depth
        inputs = [part for part in parts if part]
        found = Attention(inputs, shape, heads, scale, bias, channel_axis=2, name=node.name)
        return found if len(inputs) == 3 else None


def _is_move(node: Node) -> bool:
    if node.call is None or len(node.inputs) != 1:
        return False
    if node.call.name == "pad":
        return node.call.kwargs.get("mode") == "constant" and not node.call.kwargs.get("value")
    return node.call.name in _MOVES or node.call.name in RESHAPES


def _replayed(node: Node, value: Any) -> Any:
    assert node.call is not None
    if node.call.name in RESHAPES:
        return value.reshape(node.shape)
    args, kwargs = node.call.arguments([value])
    return node.call.function(*args, **kwargs)


def _places(node: Node) -> Tensor:
    assert node.channel_axis is not None
    others = [size for axis, size in enumerate(node.shape) if axis != node.channel_axis]
    places = torch.arange(1, 1 + math.prod(node.shape), dtype=torch.int32)
    return places.view(*others, node.channels).movedim(-1, node.channel_axis)


def _as_gather(like: Node, source: Node, places: Tensor, axis: int) -> Node | None:
    """If each pixel is the same run of channels of one pixel of the source, or is padding."""
    rows = places.movedim(axis, -1).reshape(-1, places.shape[axis]) - 1
    is_padding, count = rows[:, :1] < 0, rows.shape[1]
    pixels, first = (
        rows[:, 0].div(source.channels, rounding_mode="floor"),
        int(rows[:, 0].max()) % source.channels,
    )
    expected = pixels[:, None] * source.channels + torch.arange(first, first + count)
    if first + count > source.channels or not rows.equal(
        expected.masked_fill(is_padding, -1).int()
    ):
        return None
    if count < source.channels:
        source = source.as_a(Slice, [source], shape=source.shape_with(count), first=first)
    fields: dict[str, Any] = {"shape": tuple(places.shape), "channel_axis": axis}
    if pixels.equal(torch.arange(source.pixels, dtype=pixels.dtype)):
        return like.as_a(View, [source], **fields)
    return like.as_a(Gather, [source], sources=pixels, **fields)


def _with_constant(node: Node) -> Node | None:
    """Such as a class token, or the positions' embeddings."""
    assert node.call is not None
    assert node.channel_axis is not None
    (source,) = node.inputs
    if source.channel_axis != node.channel_axis:
        return None
    args, kwargs = mapped(
        node.call[2:],
        lambda x: torch.zeros_like(x, dtype=torch.int32) if isinstance(x, Tensor) else x,
    )
    blank = node.call._replace(args=args, kwargs=kwargs).arguments([_places(source).clone()])
    found = _as_gather(
        node, source, node.call.function(*blank[0], **blank[1]).int(), node.channel_axis
    )
    if found is None:
        return None
    constant = _replayed(node, torch.zeros(source.shape, dtype=torch.float32)).detach()
    constant = constant.movedim(node.channel_axis, -1).reshape(-1, node.channels).contiguous()
    sources = found.sources if isinstance(found, Gather) else torch.arange(node.pixels).int()
    return node.as_a(Gather, found.inputs, sources=sources, constant=constant)


def _attention_parts(node: Node) -> tuple[Node, Node, Node, float, Tensor | None]:
    """Queries, keys, values, the scale and the bias, of the fused call or of its five steps."""
    assert node.call is not None
    if node.called == "scaled_dot_product_attention" and len(node.inputs) == 3:
        args, kwargs = node.call.arguments(node.inputs)
        return _fused_parts(*args, **kwargs)
    shares, values = _operands(node, "matmul", 2)
    while shares.called in RESHAPES:
        shares = shares.inputs[0]
    (scores,) = _operands(shares, "softmax", 1)
    steps: list[Node] = []
    while len(scores.inputs) == 1 and scores.called in ("add", "mul", "div", *RESHAPES):
        steps.insert(0, scores)
        scores = scores.inputs[0]
    queries, keys = _operands(scores, "matmul", 2)
    scale = 1.0
    if queries.called == "mul" and len(queries.inputs) == 1:
        scale, queries = _factor([queries]), queries.inputs[0]
    bias = torch.zeros(scores.shape, dtype=torch.float32)
    for step in steps:
        bias = _replayed(step, bias)
    scale *= _factor([step for step in steps if step.called in ("mul", "div")])
    return queries, keys, values, scale, bias.reshape(scores.shape) if bias.any() else None


def _fused_parts(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Node, Node, Node, float, Tensor | None]:
    if dropout_p or is_causal:
        raise UnsupportedModelError("it is not plain attention")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    return query, key, value, scale or query.shape[-1] ** -0.5, attn_mask


def _operands(node: Node, name: str, count: int) -> list[Node]:
    if node.called != name or len(node.inputs) != count:
        raise UnsupportedModelError("it is not attention")
    return node.inputs


def _factor(steps: Sequence[Node]) -> float:
    value = torch.ones(())
    for step in steps:
        value = _replayed(step, value)
    if value.numel() > 1:
        raise UnsupportedModelError("it is not plain attention")
    return float(value)
