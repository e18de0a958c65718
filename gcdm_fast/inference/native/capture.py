"""Records the torch functions that a model calls on a batch, as a graph.

Unlike torch.fx, this affects no other thread, and it knows every shape.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gcdm_fast.inference.native import taps
from gcdm_fast.inference.native.graph import Graph, Node, Operation, UnsupportedModelError, Window
from gcdm_fast.models import MultiExitModel
from gcdm_fast.models.copying import has_forward_hook
from gcdm_fast.models.probe import QUERIES, tensors_in


def capture(model: MultiExitModel, images: Tensor) -> tuple[Graph, Tensor]:
    """The graph of an eval-mode model, and its logits for these images."""
    _require(not any(map(has_forward_hook, model.modules())), "hooks")
    features, logits = (images,), []
    with _Recorder(images) as recorder:
        for stage in model.stages:
            features, exit_logits = stage(features)
            logits.append(exit_logits)
    return Graph(recorder.nodes, [recorder.node(one) for one in logits]), torch.stack(logits)


def _require(holds: object, what: str) -> None:
    if not holds:
        raise UnsupportedModelError(f"the native runtime has no {what}")


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class _Recorder(TorchFunctionMode):
    """Each handler takes a function's result and its arguments, and gives the result's node."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._batch = len(images)
        # Features are not held, since a large image's would fill the memory.
        self._features = WeakIdKeyDictionary()
        self._features[images] = self._add("input", [], images)

    def node(self, feature: Tensor) -> Node:
        _require(feature in self._features, "constant features")
        node: Node = self._features[feature]
        return node

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs = tensors_in([args, kwargs])
        if func in QUERIES or not any(tensor in self._features for tensor in inputs):
            return result
        name = getattr(func, "__name__", func)
        _require(func in _HANDLERS and isinstance(result, Tensor), name)
        try:
            node = _HANDLERS[func](self, result, *args, **kwargs)
        except TypeError as error:
            raise UnsupportedModelError(f"the native runtime has no such {name}") from error
        if result in self._features and node is not self.node(result):
            _require(not self._is_aliased(result), "changes in place to a view")
        self._features[result] = node
        return result

    def _is_aliased(self, feature: Tensor) -> bool:
        return feature._base is not None or any(other._base is feature for other in self._features)

    def _add(
        self, operation: Operation, inputs: list[Tensor], result: Tensor, **fields: Any
    ) -> Node:
        is_feature = result.ndim in (2, 4) and len(result) == self._batch
        _require(is_feature and result.dtype == torch.float32, "features but float32 maps")
        size = (1, 1) if result.ndim == 2 else (result.shape[2], result.shape[3])
        self.nodes.append(
            Node(operation, [*map(self.node, inputs)], result.shape[1], size, **fields)
        )
        return self.nodes[-1]

    def _constant(self, tensor: Tensor | None, default: Tensor) -> Tensor:
        _require(tensor is None or tensor not in self._features, "weights that depend on the image")
        return default if tensor is None else tensor.detach()

    def convolution(
        self,
        result: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Node:
        _require(groups == 1 and not isinstance(padding, str), "grouped or 'same' convolution")
        window = Window(
            self.node(x).size, *map(_pair, (weight.shape[2:], stride, padding, dilation))
        )
        return self._add(
            "convolution",
            [x],
            result,
            window=window,
            sources=taps.window(*window),
            weight=self._constant(weight, weight).flatten(2).transpose(1, 2),
            bias=self._constant(bias, weight.new_zeros(len(weight))),
        )

    def linear(self, result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Node:
        _require(x.ndim == 2, "linear layers on tokens")
        return self.convolution(result, x, self._constant(weight, weight)[..., None, None], bias)

    def batch_norm(
        self,
        result: Tensor,
        x: Tensor,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Node:
        _require(not training, "batch statistics")
        scale = self._constant(weight, torch.ones_like(mean)) * (variance + eps).rsqrt()
        shift = self._constant(bias, torch.zeros_like(mean)) - mean * scale
        return self._add("affine", [x], result, weight=scale, bias=shift)

    def layer_norm(self, result: Tensor, x: Tensor, shape: Any, **options: Any) -> Node:
        _require(x.ndim == 2 and len(shape) == 1, "layer_norm but of a vector")
        scale = self._constant(options["weight"], x.new_ones(shape))
        shift = self._constant(options["bias"], x.new_zeros(shape))
        weight = torch.cat([scale, shift, scale.new_tensor([options["eps"]])])
        return self._add("layer_norm", [x], result, sources=taps.window((1, 1)), weight=weight)

    def relu(self, result: Tensor, x: Tensor, inplace: bool = False) -> Node:
        return self._add("relu", [x], result)

    def add(self, result: Tensor, x: Tensor, other: Tensor) -> Node:
        _require(isinstance(other, Tensor) and x.shape == other.shape, "broadcast addition")
        return self._add("add", [x, other], result)

    def cat(self, result: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Node:
        _require(dim % result.ndim == 1, "concatenation but of channels")
        return self._add("cat", list(parts), result)

    def index(self, result: Tensor, x: Tensor, key: Any) -> Node:
        is_slice = isinstance(key, tuple) and [type(part) for part in key] == [slice, slice]
        _require(is_slice and key[0] == slice(None), "indexing but of channels")
        channels = range(x.shape[1])[key[1]]
        _require(channels and channels.step == 1, "strided or empty slices")
        return self._add("slice", [x], result, first_channel=channels.start)

    def interpolate(self, result: Tensor, x: Tensor, **options: Any) -> Node:
        is_bilinear = options["mode"] == "bilinear" and not options["antialias"]
        _require(is_bilinear and options["align_corners"], "resizing but bilinear and aligned")
        sources, weight = taps.bilinear(self.node(x).size, _pair(result.shape[2:]))
        return self._add("weighted_sum", [x], result, sources=sources, weight=weight)

    def average(self, result: Tensor, x: Tensor, output_size: Any) -> Node:
        _require(result.shape[2:].numel() == 1, "adaptive pooling but to one pixel")
        source = self.node(x)
        sources = taps.window(source.size, source.size)
        weight = torch.full(sources.shape, 1 / source.pixels, dtype=torch.float32)
        return self._add("weighted_sum", [x], result, sources=sources, weight=weight)

    def mean(self, result: Tensor, x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Node:
        _require({axis % x.ndim for axis in dim} == {2, 3}, "mean but over the pixels")
        return self.average(result, x, 1)

    def max_pool(self, result: Tensor, x: Tensor, kernel: Any, **options: Any) -> Node:
        _require(not options["ceil_mode"], "pooling with ceil_mode")
        geometry = kernel, options["stride"] or kernel, options["padding"], options["dilation"]
        sources = taps.window(self.node(x).size, *map(_pair, geometry))
        # Reading a pixel twice does not change a maximum.
        sources = sources.where(sources >= 0, sources.amax(1, keepdim=True).clamp(min=0))
        return self._add("maximum", [x], result, sources=sources)

    def flatten(self, result: Tensor, x: Tensor, *_: Any, **__: Any) -> Node:
        keeps_channels = result.ndim in (2, 4) and result.shape[:2] == x.shape[:2]
        _require(keeps_channels and self.node(x).pixels == 1, "reshaping of a feature map")
        return self.node(x)

    def dropout(
        self, result: Tensor, x: Tensor, p: float, training: bool, inplace: bool = False
    ) -> Node:
        _require(not training, "dropout")
        return self.node(x)


_HANDLERS: dict[Any, Callable[..., Node]] = {
    functional.conv2d: _Recorder.convolution,
    functional.linear: _Recorder.linear,
    functional.batch_norm: _Recorder.batch_norm,
    functional.layer_norm: _Recorder.layer_norm,
    functional.interpolate: _Recorder.interpolate,
    functional.adaptive_avg_pool2d: _Recorder.average,
    functional.max_pool2d: _Recorder.max_pool,
    functional.dropout: _Recorder.dropout,
    Tensor.mean: _Recorder.mean,
    torch.cat: _Recorder.cat,
    Tensor.__getitem__: _Recorder.index,
    **dict.fromkeys([functional.relu, torch.relu, Tensor.relu, Tensor.relu_], _Recorder.relu),
    **dict.fromkeys([torch.add, Tensor.add, Tensor.add_], _Recorder.add),
    **dict.fromkeys(
        [torch.flatten, Tensor.flatten, Tensor.view, Tensor.reshape], _Recorder.flatten
    ),
}
