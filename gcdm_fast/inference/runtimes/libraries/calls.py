"""ONNX for the calls that have no node type. Each rule takes the call's own arguments.

Shapes are those of one image. The batch is taken to lie along the first axis of whatever is
reshaped, and the probe check refuses a network of which that is not true.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gcdm_fast.graph.nodes import Node, UnsupportedModelError
from gcdm_fast.graph.recognition import RESHAPES, permutation
from gcdm_fast.inference.runtimes.libraries.writer import TO_THE_END, Writer

_RULES: dict[str, Callable[..., Any]] = {}
_UNARY = ("Abs", "Erf", "Exp", "Log", "Neg", "Sqrt", "Tanh", "Mish")
_BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "pow": "Pow", "maximum": "Max"}
_BINARY |= {"matmul": "MatMul", "bmm": "MatMul"}
_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "amax": "ReduceMax"}


def write_call(write: Writer, node: Node) -> Any:
    assert node.call is not None
    name = node.call.name
    if name in RESHAPES:
        is_same = node.shape == node.inputs[0].shape
        return (
            write.names[node.inputs[0]] if is_same else _reshaped(write, node.inputs[0], node.shape)
        )
    args, kwargs = node.call.arguments(node.inputs)
    kwargs.pop("inplace", None)
    try:
        written = _RULES[name](write, node, *args, **kwargs)
    except (KeyError, TypeError):
        written = None
    if not written:
        raise UnsupportedModelError(f"the model's {name} cannot be written as ONNX")
    return written


def _writes(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _reshaped(write: Writer, x: Any, shape: Sequence[int]) -> str:
    return write("Reshape", x, [-1, *shape[1:]])


def _broadcast(write: Writer, operand: Any, rank: int) -> Any:
    """A constant with a row for each of an image's windows is needed once for each image."""
    has_rows = isinstance(operand, Tensor) and operand.ndim == rank and len(operand) > 1
    return write.for_each_image(operand) if has_rows else operand


def _axes(dim: int | Sequence[int]) -> list[int]:
    return [dim] if isinstance(dim, int) else [*dim]


@_writes(*map(str.lower, _UNARY))
def _unary(write: Writer, node: Node, x: Node) -> str:
    return write(node.called.capitalize(), x)


@_writes(*_BINARY, "rsub", "rdiv")
def _binary(write: Writer, node: Node, x: Any, y: Any) -> str:
    name = node.called
    name, x, y = (name, x, y) if name in _BINARY else (name[1:], y, x)
    rank = len(node.shape) if len(node.shape) > 2 else -1
    return write(_BINARY[name], _broadcast(write, x, rank), _broadcast(write, y, rank))


@_writes("rsqrt")
def _reciprocal_root(write: Writer, node: Node, x: Node) -> str:
    return write("Div", 1, write("Sqrt", x))


@_writes("addcmul")
def _add_product(write: Writer, node: Node, x: Any, y: Any, z: Any) -> str:
    return write("Add", x, write("Mul", y, z))


@_writes("clamp", "hardtanh")
def _clamp(write: Writer, node: Node, x: Node, *bounds: Any, **named: Any) -> str:
    low, high = (named.get(n, named.get(f"{n}_val")) for n in ("min", "max"))
    return write("Clip", x, *bounds, *[low, high][len(bounds) :])


@_writes("leaky_relu")
def _leaky_relu(write: Writer, node: Node, x: Node, negative_slope: float) -> str:
    return write("LeakyRelu", x, alpha=float(negative_slope))


@_writes("elu")
def _elu(write: Writer, node: Node, x: Node, alpha: float) -> str:
    return write("Elu", x, alpha=float(alpha))


@_writes("prelu")
def _prelu(write: Writer, node: Node, x: Node, weight: Tensor) -> str:
    return write("PRelu", x, weight.view(-1, *[1] * (len(node.shape) - 2)))


@_writes("softmax", "log_softmax")
def _softmax(write: Writer, node: Node, x: Node, dim: int, **_: Any) -> str:
    return write("Softmax" if node.called == "softmax" else "LogSoftmax", x, axis=dim)


@_writes(*_REDUCTIONS)
def _reduce(write: Writer, node: Node, x: Node, dim: Any, keepdim: bool = False) -> str:
    return write(_REDUCTIONS[node.called], x, _axes(dim), keepdims=int(keepdim))


@_writes("norm", "linalg_vector_norm")
def _norm(write: Writer, node: Node, x: Node, *, dim: Any, keepdim: bool, **options: Any) -> Any:
    is_euclidean = options.get("p", options.get("ord", 2)) in (2, "fro")
    return is_euclidean and write("ReduceL2", x, _axes(dim), keepdims=int(keepdim))


@_writes("normalize")
def _normalize(
    write: Writer, node: Node, x: Node, p: float, dim: Any, eps: float, out: None
) -> Any:
    return p == 2 and write("Div", x, write("Max", write("ReduceL2", x, _axes(dim)), eps))


@_writes("group_norm")
def _group_norm(
    write: Writer, node: Node, x: Node, groups: int, weight: Any, bias: Any, eps: float
) -> str:
    grouped = write("Reshape", x, [0, groups, -1])
    ones = torch.ones(groups, dtype=torch.float32)
    result = _reshaped(
        write, write("InstanceNormalization", grouped, ones, 0 * ones, epsilon=eps), node.shape
    )
    for operator, values in (("Mul", weight), ("Add", bias)):
        if values is not None:
            result = write(operator, result, values.view(-1, *[1] * (len(node.shape) - 2)))
    return result


@_writes("conv1d")
def _convolve_row(
    write: Writer, node: Node, x: Node, weight: Any, bias: Any, *geometry: Any
) -> str:
    stride, padding, dilation, groups = geometry
    return write(
        "Conv", x, weight, bias, strides=stride, pads=2 * padding, dilations=dilation, group=groups
    )


@_writes("interpolate")
def _resize(write: Writer, node: Node, x: Node, **options: Any) -> Any:
    how = {
        "nearest": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        "bilinear": {"mode": "linear"},
        "bicubic": {"mode": "cubic"},
    }[options["mode"]]
    is_plain = not (options["align_corners"] or options["antialias"])
    return is_plain and resized(write, node, **how)


def resized(write: Writer, node: Node, **how: Any) -> str:
    (x,) = node.inputs
    size = write("Concat", write("Shape", x, end=2), node.shape[2:], axis=0)
    return write("Resize", x, None, None, size, **how)


@_writes("scaled_dot_product_attention")
def _attention(
    write: Writer,
    node: Node,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> str | None:
    if dropout_p or is_causal:
        return None
    rank = len(key.shape)
    keys = write("Transpose", key, perm=permutation("transpose", rank, -1, -2))
    scores = write("MatMul", write("Mul", query, scale or query.shape[-1] ** -0.5), keys)
    if isinstance(attn_mask, Tensor) and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    if attn_mask is not None:
        scores = write("Add", scores, _broadcast(write, attn_mask, rank))
    return write("MatMul", write("Softmax", scores, axis=-1), value)


@_writes("einsum")
def _einsum(write: Writer, node: Node, equation: str, *operands: Any) -> str:
    return write("Einsum", *operands, equation=equation)


@_writes("permute", "transpose", "movedim")
def _permute(write: Writer, node: Node, x: Node, *axes: Any) -> str:
    return write("Transpose", x, perm=permutation(node.called, len(x.shape), *axes))


@_writes("expand", "expand_as")
def _expand(write: Writer, node: Node, x: Any, *_: Any) -> str:
    return write("Expand", x, [1, *node.shape[1:]])


@_writes("cat", "concat", "stack")
def _join(write: Writer, node: Node, parts: Sequence[Any], dim: int = 0) -> str:
    parts = [write.for_each_image(part) if isinstance(part, Tensor) else part for part in parts]
    if node.called == "stack":
        parts = [write("Unsqueeze", part, [dim]) for part in parts]
    return write("Concat", *parts, axis=dim)


@_writes("chunk", "split", "unbind")
def _split(write: Writer, node: Node, x: Node, *args: Any, dim: int = 0) -> list[str]:
    assert node.call is not None
    given, dim = (args, dim) if len(args) == (node.called != "unbind") else (args[:-1], args[-1])
    if not given:
        parts = write.several("Split", x.shape[dim], x, [1] * x.shape[dim], axis=dim)
        return [write("Squeeze", part, [dim]) for part in parts]
    pieces = node.call.function(torch.empty(x.shape[dim], dtype=torch.bool), *given, 0)
    return write.several("Split", len(pieces), x, [*map(len, pieces)], axis=dim)


@_writes("item")
def _item(write: Writer, node: Node, whole: Node, index: int) -> Any:
    return write.names[whole][index]


@_writes("getitem")
def _index(write: Writer, node: Node, x: Node, key: Any) -> Any:
    key = key if isinstance(key, tuple) else (key,)
    parts = [part for part in key if part is not None]
    if gaps := [place for place, part in enumerate(parts) if part is ...]:
        parts[gaps[0] : gaps[0] + 1] = [slice(None)] * (len(x.shape) - len(parts) + 1)
    result = write.names[x]
    for axis, part in reversed([*enumerate(parts)]):
        if not isinstance(part, slice):
            result = write("Gather", result, torch.as_tensor(part, dtype=torch.int64), axis=axis)
        elif len(chosen := range(x.shape[axis])[part]) < x.shape[axis]:
            result = write("Slice", result, [chosen.start], [chosen.stop], [axis], [chosen.step])
    return _reshaped(write, result, node.shape) if any(part is None for part in key) else result


@_writes("roll")
def _roll(write: Writer, node: Node, x: Any, shifts: Any, dims: Any) -> Any:
    for shift, axis in zip(_axes(shifts), _axes(dims), strict=True):
        if cut := -shift % node.shape[axis]:
            ends = (
                write("Slice", x, [cut], [TO_THE_END], [axis]),
                write("Slice", x, [0], [cut], [axis]),
            )
            x = write("Concat", *ends, axis=axis)
    return write.names[x] if isinstance(x, Node) else x


@_writes("pad")
def _pad(write: Writer, node: Node, x: Node, pad: Sequence[int], mode: str, value: Any) -> Any:
    if not any(pad):
        return write.names[x]
    before, after = (
        [0] * (len(x.shape) - len(pad) // 2) + [*pad[side::2]][::-1] for side in (0, 1)
    )
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return write("Pad", x, before + after, value or 0, mode=mode)
