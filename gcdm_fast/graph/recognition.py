"""Gives a type to each call that passes understand, and follows where the channels are."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gcdm_fast.graph import nodes
from gcdm_fast.graph.nodes import Activation, Graph, Node, Pointwise
from gcdm_fast.graph.taps import Pair, Window

# Each takes a node and its call's arguments, and gives a typed node or None.
Reader = Callable[..., Node | None]
_READERS: dict[str, Reader] = {}
_ACTIVATIONS = {activation.name.lower(): activation for activation in Activation}
# Only the shape of their result matters.
RESHAPES = (
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("contiguous", "clone", "detach", "to", "float", "type", "type_as"),
    *("dropout", "dropout1d", "dropout2d", "alpha_dropout"),
)


def recognise(graph: Graph) -> Graph:
    """Of a graph captured on one image."""

    def typed(_: Node, node: Node) -> Node:
        if node.call is None:
            return node
        axes = (one.channel_axis for one in node.inputs if len(one.shape) == len(node.shape))
        node.channel_axis = next(filter(None, axes), None)
        args, kwargs = node.call.arguments(node.inputs)
        try:
            return (
                _READERS.get(node.call.name, lambda *_, **__: None)(node, *args, **kwargs) or node
            )
        except TypeError:  # A form of the call that its reader does not take.
            return node

    return graph.rewritten(typed)


def pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def permutation(name: str, rank: int, *axes: Any) -> list[int]:
    """What `permute`, `transpose` or `movedim` does, as the arguments of `permute`."""
    given = [axis % rank for axis in (axes[0] if isinstance(axes[0], Sequence) else axes)]
    if name == "permute":
        return given
    order, (first, second) = list(range(rank)), given
    if name == "transpose":
        order[first], order[second] = second, first
    else:
        order.insert(second, order.pop(first))
    return order


def _reads(*names: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        _READERS.update(dict.fromkeys(names, reader))
        return reader

    return register


@_reads("conv2d")
def _convolution(
    node: Node,
    x: Node,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node | None:
    if node.inputs != [x] or len(x.shape) != 4:
        return None
    kernel = pair(weight.shape[2:])
    if isinstance(padding, str):
        reach = [
            d * (k - 1) * (padding == "same") for d, k in zip(pair(dilation), kernel, strict=True)
        ]
        if reach[0] % 2 or reach[1] % 2:
            return None
        padding = reach[0] // 2, reach[1] // 2
    window = Window(pair(x.shape[2:]), kernel, *map(pair, (stride, padding, dilation)))
    return _weighted(node, 1, weight, bias, window, groups)


@_reads("linear")
def _linear(node: Node, x: Node, weight: Tensor, bias: Tensor | None = None) -> Node | None:
    if node.inputs != [x] or weight.ndim != 2:
        return None
    if feature := _flattened_map(x):
        size = pair(feature.shape[2:])
        whole = node.as_a(Node, [feature], shape=(*node.shape, 1, 1))
        weight = weight.unflatten(1, feature.shape[1:])
        whole = _weighted(whole, 1, weight, bias, Window(size, size), 1)
        flatten = nodes.Call(torch.flatten, "flatten", (nodes.Operand(0), 1), {})
        return node.as_a(nodes.View, [whole], channel_axis=1, call=flatten)
    window = Window((math.prod(x.shape[:-1]), 1))
    return _weighted(node, len(node.shape) - 1, weight[..., None, None], bias, window, 1)


def _flattened_map(vector: Node) -> Node | None:
    """A linear layer on it is a convolution whose window is the whole map."""
    source = vector
    while type(source) is Node and source.call and source.called in RESHAPES:
        if source.call.kwargs.get("training") or len(source.inputs) != 1:
            return None
        source = source.inputs[0]
    is_whole = source.is_map and vector.shape == (1, math.prod(source.shape))
    return source if is_whole and source.shape[0] == 1 and source.pixels > 1 else None


def _weighted(
    node: Node, axis: int, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Node:
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    fields = {"weight": weight.detach(), "bias": bias.detach(), "window": window, "groups": groups}
    return node.as_a(
        nodes.Convolution, node.inputs, channel_axis=axis, raw_name=node.name, **fields
    )


@_reads("batch_norm")
def _batch_norm(
    node: Node,
    x: Node,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Node | None:
    if training or node.inputs != [x]:
        return None
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    return node.as_a(Pointwise, [x], channel_axis=1, scale=scale, shift=shift)


@_reads("layer_norm")
def _layer_norm(
    node: Node, x: Node, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Node | None:
    if len(shape) != 1 or node.inputs != [x]:
        return None
    scale = torch.ones(*shape) if weight is None else weight.detach()
    shift = torch.zeros_like(scale) if bias is None else bias.detach()
    axis = len(node.shape) - 1
    return node.as_a(nodes.LayerNorm, [x], channel_axis=axis, scale=scale, shift=shift, epsilon=eps)


@_reads(*_ACTIVATIONS)
def _activation(node: Node, x: Node, inplace: bool = False, approximate: str = "none") -> Node:
    name = "gelu_tanh" if approximate == "tanh" else node.called
    return node.as_a(Pointwise, [x], activation=_ACTIVATIONS[name])


@_reads("hardtanh")
def _hardtanh(node: Node, x: Node, min_val: float, max_val: float, inplace: bool = False) -> Any:
    return (min_val, max_val) == (0, 6) and node.as_a(Pointwise, [x], activation=Activation.RELU6)


@_reads("add")
def _add(node: Node, x: Any, y: Any) -> Node | None:
    if len(node.inputs) == 2:
        return node.as_a(Pointwise, [x, y]) if x.shape == y.shape else None
    shift = _by_channel(node, y if x is node.inputs[0] else x)
    return None if shift is None else node.as_a(Pointwise, node.inputs, shift=shift)


@_reads("mul")
def _multiply(node: Node, x: Any, y: Any) -> Node | None:
    if len(node.inputs) == 1:
        scale = _by_channel(node, y if x is node.inputs[0] else x)
        return None if scale is None else node.as_a(Pointwise, node.inputs, scale=scale)
    for feature, factor in ((x, y), (y, x)):
        is_alike = factor.channel_axis is not None and factor.channel_axis == feature.channel_axis
        if is_alike and feature.shape == node.shape and len(factor.shape) == len(node.shape):
            if factor.pixels == 1 and factor.channels == feature.channels:
                return node.as_a(nodes.Gate, [feature, factor])
            if factor.called == "sigmoid" and factor.inputs == [feature]:
                return node.as_a(Pointwise, [feature], activation=Activation.SILU)
    return None


def _by_channel(node: Node, constant: Any) -> Tensor | None:
    """One value for each channel, if the constant varies along no other axis."""
    if node.channel_axis is None or node.inputs[0].shape != node.shape:
        return None
    values = torch.as_tensor(constant).detach().float()
    shape = [1] * (len(node.shape) - values.ndim) + [*values.shape]
    fits = shape[node.channel_axis] == values.numel()
    return values.flatten().expand(node.channels) if fits else None


@_reads("cat", "concat")
def _concatenate(node: Node, parts: Sequence[Any], dim: int = 0) -> Any:
    axes = {getattr(part, "channel_axis", None) for part in parts}
    return axes == {dim % len(node.shape)} and node.as_a(nodes.Concatenation, parts)


@_reads("getitem")
def _index(node: Node, x: Node, key: Any) -> Node | None:
    key = key if isinstance(key, tuple) else (key,)
    if x.channel_axis is None or not all(type(p) is slice or p in (None, ...) for p in key):
        return None
    if math.prod(node.shape) == math.prod(x.shape):
        return _reshape(node, x)
    if None in key or len(node.shape) != len(x.shape) or node.shape != x.shape_with(node.channels):
        return None
    part = key[x.channel_axis - len(x.shape)] if ... in key else key[x.channel_axis]
    channels = range(x.channels)[part]
    return (
        node.as_a(nodes.Slice, [x], first=channels.start)
        if channels and channels.step == 1
        else None
    )


@_reads(*RESHAPES)
def _reshape(node: Node, x: Node, *_: Any, **options: Any) -> Node | None:
    node.channel_axis = None
    if x.channel_axis is None or options.get("training"):
        return None
    before = math.prod(x.shape[: x.channel_axis])
    for axis in range(1, len(node.shape)):
        if node.shape[axis] == x.channels and math.prod(node.shape[:axis]) == before:
            return node.as_a(nodes.View, [x], channel_axis=axis)
    return None


@_reads("permute", "transpose", "movedim")
def _permute(node: Node, x: Node, *axes: Any) -> Node | None:
    if x.channel_axis is None or not axes:
        return None
    order = permutation(node.called, len(x.shape), *axes)
    node.channel_axis = order.index(x.channel_axis)
    others = [axis for axis in order if axis != x.channel_axis and x.shape[axis] > 1]
    return node.as_a(nodes.View, [x]) if others == sorted(others) else None


@_reads("mean")
def _mean(node: Node, x: Node, dim: Any, keepdim: bool = False) -> Node | None:
    axes = {axis % len(x.shape) for axis in ([dim] if isinstance(dim, int) else dim)}
    if (
        x.channel_axis is None
        or x.shape[0] > 1
        or axes != set(range(1, len(x.shape))) - {x.channel_axis}
    ):
        return None
    return node.as_a(nodes.GlobalAverage, [x], channel_axis=x.channel_axis if keepdim else 1)


@_reads("adaptive_avg_pool2d")
def _adaptive_average(node: Node, x: Node, output_size: Any) -> Node | None:
    node.channel_axis = 1
    if node.pixels == 1:
        return node.as_a(nodes.GlobalAverage, [x]) if x.is_map else None
    (rows, spare_rows), (columns, spare_columns) = map(divmod, x.shape[-2:], node.shape[-2:])
    return None if spare_rows or spare_columns else _average_pool(node, x, (rows, columns))


@_reads("avg_pool2d")
def _average_pool(
    node: Node,
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node | None:
    window = _pooling_window(node, x, kernel_size, stride, padding, 1)
    if divisor_override or (window.rounds_up and count_include_pad):
        return None
    return node.as_a(nodes.AveragePool, [x], window=window, counts_padding=count_include_pad)


@_reads("max_pool2d")
def _max_pool(
    node: Node,
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node:
    window = _pooling_window(node, x, kernel_size, stride, padding, dilation)
    return node.as_a(nodes.MaxPool, [x], window=window)


def _pooling_window(node: Node, x: Node, kernel: Any, stride: Any, *others: Any) -> Window:
    node.channel_axis = 1
    window = Window(*map(pair, (x.shape[2:], kernel, stride or kernel, *others)))
    missing = [a - b for a, b in zip(node.shape[2:], window.output_size, strict=True)]
    return window._replace(extra=pair(missing))


@_reads("interpolate")
def _interpolate(node: Node, x: Node, *_: Any, **options: Any) -> Any:
    is_aligned = options["mode"] == "bilinear" and options["align_corners"]
    suits = is_aligned and not options["antialias"]
    return suits and node.as_a(nodes.Resize, [x], channel_axis=1, input_size=pair(x.shape[2:]))
