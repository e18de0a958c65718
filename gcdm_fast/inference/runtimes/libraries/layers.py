"""ONNX for one stage of a folded graph, in float32 or int8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gcdm_fast.graph import nodes
from gcdm_fast.graph.nodes import Activation, Convolution, Node
from gcdm_fast.graph.quantisation import (
    Ranges,
    by_weight,
    is_worth_narrowing,
    quantised_weights,
    whole_encoding,
)
from gcdm_fast.graph.taps import Window
from gcdm_fast.inference.runtimes.libraries.calls import resized, write_call
from gcdm_fast.inference.runtimes.libraries.writer import Writer
from gcdm_fast.inference.runtimes.staged import StageGraph, handed_shape

_CLAMPS = Activation.IDENTITY, Activation.RELU, Activation.RELU6


def write_stage(stage: StageGraph, library: str, ranges: Ranges | None, weight_bits: int) -> bytes:
    """With `ranges`, it is in int8, in the form that this library runs fastest."""
    return _StageWriter(stage.nodes, library, ranges, weight_bits).write_all(stage)


class _StageWriter(Writer):
    def __init__(
        self, stage: Sequence[Node], library: str, ranges: Ranges | None, weight_bits: int
    ) -> None:
        super().__init__()
        self._ranges, self._weight_bits = ranges or {}, weight_bits
        self._for_onnxruntime = library == "onnxruntime"
        convolutions = [node for node in stage if isinstance(node, Convolution)]
        self._narrow = {n for n in convolutions if ranges is not None and is_worth_narrowing(n)}
        # These are rounded for all their readers, which can then all work on bytes.
        self._rounded = {x for node in self._narrow if node.is_map for x in node.inputs}
        for node in reversed(stage):
            if node in self._rounded and isinstance(node, nodes.MaxPool | nodes.Gate):
                self._rounded.add(node.inputs[0])

    def write_all(self, stage: StageGraph) -> bytes:
        for node in stage.given:
            name = self.add_input(handed_shape(node))
            is_turned = node.is_map and node.name != "images"
            self._keep(node, self("Transpose", name, perm=[0, 3, 1, 2]) if is_turned else name)
        for node in stage.nodes:
            self._keep(node, self._node(node))
        outputs = {}
        for node in stage.made:
            name = (
                self("Transpose", node, perm=[0, 2, 3, 1])
                if node.is_map
                else self("Identity", node)
            )
            outputs[name] = handed_shape(node)
        return self.finish(outputs)

    def _keep(self, node: Node, name: Any) -> None:
        self.names[node] = self._round(name, node.name) if node in self._rounded else name

    def _node(self, node: Node) -> Any:
        x = node.inputs[0]
        if isinstance(node, Convolution):
            return self._ending(
                node, self._convolution(node) if node.is_map else self._linear(node)
            )
        if isinstance(node, nodes.Pointwise):
            result: Any = self.names[x]
            for operator, values in (("Mul", node.scale), ("Add", node.shift)):
                if values is not None:
                    trailing = [1] * (len(node.shape) - 1 - (node.channel_axis or 0))
                    is_uniform = values.stride(0) == 0
                    result = self(
                        operator, result, values[0] if is_uniform else values.view(-1, *trailing)
                    )
            return self._ending(node, result)
        if isinstance(node, nodes.LayerNorm):
            return self("LayerNormalization", x, node.scale, node.shift, epsilon=node.epsilon)
        if isinstance(node, nodes.Gate):
            return self("Mul", *node.inputs)
        if isinstance(node, nodes.GlobalAverage) and x.is_map:
            pooled = self("GlobalAveragePool", x)
            return pooled if node.is_map else self("Flatten", pooled)
        if isinstance(node, nodes.MaxPool):
            return self("MaxPool", x, **_pooling(node.window), dilations=node.window.dilation)
        if isinstance(node, nodes.AveragePool):
            counts = int(node.counts_padding)
            return self("AveragePool", x, **_pooling(node.window), count_include_pad=counts)
        if isinstance(node, nodes.Resize):
            return resized(
                self, node, mode="linear", coordinate_transformation_mode="align_corners"
            )
        return write_call(self, node)

    def _convolution(self, node: Convolution) -> str:
        weight: Any = node.weight
        bias: Any = node.bias
        if node in self._narrow:
            whole, scale, bias = self._quantised(node)
            weight = self._dequantised(whole, scale, 0)
            if self._for_onnxruntime:
                scale = scale * whole_encoding(self._ranges, node.inputs[0].name).scale
                bias = self._dequantised(
                    (bias / scale).round().clamp(-(2**30), 2**30).int(), scale, 0
                )
        window = node.window
        geometry = {
            "strides": window.stride,
            "pads": 2 * window.padding,
            "dilations": window.dilation,
        }
        result = self("Conv", node.inputs[0], weight, bias, group=node.groups, **geometry)
        # ONNX Runtime has an integer convolution only from bytes to bytes.
        ends_in_bytes = (
            node in self._rounded and len(node.inputs) == 1 and node.activation in _CLAMPS
        )
        if node in self._narrow and self._for_onnxruntime and not ends_in_bytes:
            return self._round(result, node.raw_name)
        return result

    def _linear(self, node: Convolution) -> str:
        x = node.inputs[0]
        if node not in self._narrow:
            return self("Add", self("MatMul", x, node.weight.flatten(1).t()), node.bias)
        whole, scale, bias = self._quantised(node)
        whole = whole.flatten(1).t()
        if not self._for_onnxruntime:
            product = self("MatMul", self._round(x, x.name), self._dequantised(whole, scale, 1))
            return self("Add", product, bias)
        step, zero = self._encoding(x.name)
        operands = self("QuantizeLinear", x, step, zero), whole, step, scale, zero, None, bias
        return self("com.microsoft.MatMulIntegerToFloat", *operands)

    def _ending(self, node: Convolution | nodes.Pointwise, x: str) -> str:
        if len(node.inputs) > 1:
            x = self("Add", x, node.inputs[1])
        match node.activation:
            case Activation.IDENTITY:
                return x
            case Activation.RELU6:
                return self("Clip", x, 0, 6)
            case Activation.HARDSWISH:
                return self("HardSwish", x)
            case Activation.HARDSIGMOID:
                return self("HardSigmoid", x, alpha=1 / 6)
            case Activation.SILU:
                return self("Mul", x, self("Sigmoid", x))
            case Activation.GELU_TANH:
                return self("Gelu", x, approximate="tanh")
        return self(node.activation.name.capitalize(), x)

    def _quantised(self, node: Convolution) -> tuple[Tensor, Tensor, Tensor]:
        """The weights as int8, their scales, and the bias."""
        mean = whole_encoding(self._ranges, node.inputs[0].name).mean
        is_known = len(mean) > 1 and node.inputs[0].channel_axis == node.channel_axis
        mean = by_weight(mean, node.groups, node.channels) if is_known else 0 * mean[0]
        whole, scale, correction = quantised_weights(node.weight, self._weight_bits, mean)
        return whole.to(torch.int8), scale, node.bias + correction

    def _encoding(self, name: str) -> tuple[Any, Any]:
        scale, zero, _ = whole_encoding(self._ranges, name)
        return scale, zero.to(torch.uint8)

    def _round(self, x: Any, name: str) -> str:
        encoding = self._encoding(name)
        return self("DequantizeLinear", self("QuantizeLinear", x, *encoding), *encoding)

    def _dequantised(self, whole: Tensor, scale: Tensor, axis: int) -> str:
        return self("DequantizeLinear", whole, scale, whole.new_zeros(len(scale)), axis=axis)


def _pooling(window: Window) -> dict[str, Any]:
    geometry = {"kernel_shape": window.kernel, "strides": window.stride, "pads": 2 * window.padding}
    return geometry | {"ceil_mode": int(window.rounds_up)}
