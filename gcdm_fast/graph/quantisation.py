"""Features and weights as 8-bit integers: their measured ranges, and what a byte stands for."""

import base64
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gcdm_fast.graph.capture import capture
from gcdm_fast.graph.nodes import (
    Concatenation,
    Convolution,
    Gate,
    Graph,
    Node,
    Pointwise,
    Slice,
    UnsupportedModelError,
    View,
)

# By node name: the least, greatest and mean value, of each channel or of all. See `unpacked`.
Ranges = Mapping[str, str]

# Rare extremes are clipped, so that all other values get finer steps.
_IMAGE_QUANTILE = 0.98
# Other images will reach further in some channels, most of all in those that were quiet.
_HEADROOM, _LEAST_CHANNEL_SHARE = 1.4, 1 / 16
_LEAST_SCALE = 1e-8
_FEWEST_VECTOR_WEIGHTS = 100_000
_STORED = np.dtype("<f4")


class Encoding(NamedTuple):
    """A byte q stands for `(q - zero) * scale`."""

    scale: Tensor
    zero: Tensor
    mean: Tensor

    @classmethod
    def covering(cls, low: Tensor, high: Tensor, mean: Tensor) -> "Encoding":
        low = low.clamp(max=0)
        scale = ((high.clamp(min=0) - low) / 255).clamp(min=_LEAST_SCALE)
        return cls(scale, (-low / scale).round(), mean)


def unpacked(text: str) -> Tensor:
    """`[3, channels]` or `[3, 1]`, from float32 in base 64."""
    values = np.frombuffer(base64.b64decode(text, validate=True), _STORED).reshape(3, -1)
    if not values.size or not np.isfinite(values).all():
        raise ValueError("a range is empty or not finite")
    return torch.from_numpy(values.astype(np.float32))


def is_worth_narrowing(node: Convolution) -> bool:
    """A small layer on one vector, such as a gate's, takes no time and tolerates little error."""
    return node.pixels > 1 or node.weight.numel() >= _FEWEST_VECTOR_WEIGHTS


def quantised_weights(weight: Tensor, bits: int, mean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whole numbers shaped like `weight`, and each output channel's scale and correction.

    Added to the bias, that cancels the rounding for inputs of this `mean`, which broadcasts.
    """
    scale = weight.abs().amax((1, 2, 3)) / (2 ** (bits - 1) - 1)
    scale = scale.where(scale > 0, 1)
    exact = weight / scale.view(-1, 1, 1, 1)
    whole = exact.round()
    return whole, scale, scale * exact.sub_(whole).mul_(mean).sum((1, 2, 3))


def by_weight(values: Tensor, groups: int, channels: int) -> Tensor:
    """From a value for each input channel, one that broadcasts against a convolution's weight."""
    grouped = values.reshape(groups, -1, 1, 1)
    return grouped if groups == 1 else grouped.repeat_interleave(channels // groups, 0)


def whole_encoding(ranges: Ranges, name: str) -> Encoding:
    """One for all the channels. Its mean is that of each, if that was measured."""
    low, high, mean = _range(ranges, name)
    return Encoding.covering(low.min(), high.max(), mean)


def channel_encoding(ranges: Ranges, node: Node) -> Encoding:
    """One for each channel. Each part of a concatenation keeps its own."""
    if isinstance(node, Slice):
        whole = channel_encoding(ranges, node.inputs[0])
        return Encoding(*(values[node.first :][: node.channels] for values in whole))
    if isinstance(node, Concatenation):
        parts = [channel_encoding(ranges, part) for part in _flattened(node)]
    else:
        named = getattr(node, "parts", None) or [(node.name, node.channels)]
        parts = [_of_channels(ranges, *part) for part in named]
    return Encoding(*map(torch.cat, zip(*parts, strict=True)))


def measure_ranges(
    function: Callable[[Tensor], Any], graph: Graph, batches: Iterable[Tensor]
) -> Ranges:
    """Of the nodes of `function`'s folded graph, on these images."""
    # For what is scaled by channel: whether some layer adds its channels together.
    is_mixed: dict[Node, bool] = {}
    for node in reversed(graph.nodes):
        if isinstance(node, Convolution | Gate) or (
            isinstance(node, Pointwise) and node.scale is not None
        ):
            mixes = isinstance(node, Convolution) and not node.is_depthwise
            is_mixed[node.inputs[0]] = mixes or is_mixed.get(node.inputs[0], False)
        elif node in is_mixed and isinstance(node, Concatenation | Slice | View):
            is_mixed |= {x: is_mixed[node] or is_mixed.get(x, False) for x in node.inputs}
    read = {node.name: node for node in is_mixed if node.inputs and node.channel_axis}
    wanted = {name for node in graph.nodes for name in (node.name, getattr(node, "raw_name", ""))}
    seen: dict[str, list[Tensor]] = defaultdict(list)
    images = torch.empty(0)

    def watch(name: str, value: Tensor) -> None:
        if name in wanted and value.is_floating_point() and not value.numel() % len(images):
            axis = read[name].channel_axis if name in read else None
            rows = value.movedim(axis, -1) if axis else value[..., None]
            rows = rows.reshape(len(images), -1, rows.shape[-1])
            seen[name].append(torch.stack([-rows.amin(1), rows.amax(1), rows.mean(1)]))

    for images in batches:
        capture(function, images.clone(), watch)
    ranges = {}
    for name, parts in seen.items():
        values = torch.cat(parts, 1).nan_to_num(0, 0, 0)
        reach, mean = values[:2].clamp(min=0), values[2].mean(0)
        whole = reach.amax(2).quantile(_IMAGE_QUANTILE, dim=1)[:, None]
        if name in read:
            own = (_HEADROOM * reach.amax(1)).clamp(_LEAST_CHANNEL_SHARE * whole, whole)
            # A channel's own scale goes into the weights that mix it, so the two share the strain.
            whole = (own * whole).sqrt() if is_mixed[read[name]] else own
        stored = torch.stack([-whole[0], whole[1], mean * (name in read)]).numpy().astype(_STORED)
        ranges[name] = base64.b64encode(stored.tobytes()).decode()
    return ranges


def _flattened(node: Node) -> list[Node]:
    parts, pending = [], [node]
    while pending:
        if isinstance(part := pending.pop(), Concatenation):
            pending += reversed(part.inputs)
        else:
            parts.append(part)
    return parts


def _of_channels(ranges: Ranges, name: str, channels: int) -> Encoding:
    low, high, mean = _range(ranges, name)
    if len(low) != channels:
        low, high, mean = (x.expand(channels) for x in (low.min(), high.max(), 0 * mean[0]))
    return Encoding.covering(low, high, mean)


def _range(ranges: Ranges, name: str) -> Tensor:
    if name not in ranges:
        raise UnsupportedModelError(f"no range was measured for the model's {name}")
    return unpacked(ranges[name])
