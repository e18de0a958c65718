"""Running a model's traced graph as steps, and the steps backwards."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from gcdm_fast.models import MultiExitModel
from gcdm_fast.training.dense import steps
from gcdm_fast.training.dense.features import Feature, Store
from gcdm_fast.training.dense.gradients import Gradients
from gcdm_fast.training.dense.layout import Layout
from gcdm_fast.training.dense.steps import Backward
from gcdm_fast.training.pooled import Pooled

# From the gradients of the pooled vectors to those of the parameters.
Differentiate = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Trunk:
    """`Pooled(model)` in training mode, traced, with how wide each chain of `cat`s grows."""

    def __init__(self, model: MultiExitModel) -> None:
        traced = fx.symbolic_trace(Pooled(model))
        self.nodes = list(traced.graph.nodes)
        self.modules: dict[Any, Any] = dict(traced.named_modules())
        self.parameters = list(traced.parameters())
        device = self.parameters[0].device
        self.side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.norms: list[Any] = [m for m in traced.modules() if isinstance(m, nn.BatchNorm2d)]
        self.extended_by: dict[fx.Node, fx.Node] = {}
        widths: dict[fx.Node, int] = {}
        for node in self.nodes[1:-1]:
            arguments: Any = node.args
            if node.target is torch.cat:
                widths[node] = sum(widths[part] for part in arguments[0])
                if arguments[0][0].target is torch.cat:
                    self.extended_by.setdefault(arguments[0][0], node)
            elif isinstance(conv := self.modules.get(node.target), nn.Conv2d):
                widths[node] = conv.out_channels
            else:
                widths[node] = _sliced_width(node) or widths.get(arguments[0], 0)
        self.capacity = widths
        for shorter, longer in reversed(self.extended_by.items()):
            self.capacity[shorter] = self.capacity[longer]

    def __call__(self, images: Tensor) -> tuple[Sequence[Tensor], Differentiate]:
        """Return each exit's pooled vector, and a backward that may be called once."""
        layout = Layout.suiting(images, self.parameters[0])
        first = Store(layout.interleaved(images), needs_grad=False)
        values: dict[fx.Node, Any] = {self.nodes[0]: Feature(first)}
        tape: list[Backward] = []
        for node in self.nodes[1:-1]:
            values[node], backward = self._step(node, values, layout)
            if backward:
                tape.append(backward)
        torch._foreach_add_([norm.num_batches_tracked for norm in self.norms], 1)
        pooled: Any = fx.map_arg(self.nodes[-1].args[0], values.__getitem__)
        vectors = [layout.vectors(feature.values) for feature in pooled]
        return vectors, partial(self._differentiate, layout, pooled, tape)

    def _differentiate(
        self,
        layout: Layout,
        pooled: Sequence[Feature],
        tape: list[Backward],
        grads: Sequence[Tensor],
    ) -> list[Tensor]:
        if not tape:
            raise RuntimeError("this backward frees its features as it goes, so it runs only once")
        for feature, grad in zip(pooled, grads, strict=True):
            feature.add_grad(layout.interleaved(grad[..., None, None]))
        gradients = Gradients(self.side_stream)
        while tape:
            tape.pop()(gradients)
        gradients.join()
        # A layer that feeds no exit gets zeros, as does a bias that BatchNorm cancels.
        return [_like(parameter, gradients.pop(parameter, None)) for parameter in self.parameters]

    def _step(
        self, node: fx.Node, values: dict[fx.Node, Any], layout: Layout
    ) -> tuple[Any, Backward | None]:
        arguments: Any = node.args
        module = self.modules.get(node.target)
        if node.target is torch.cat:
            extends = self.extended_by.get(arguments[0][0]) is node
            parts = [values[part] for part in arguments[0]]
            return steps.append(parts, self.capacity[node] * layout.lanes, extends)
        source = values[arguments[0]]
        if isinstance(module, nn.Conv2d):
            (norm,) = node.users
            return layout.unit(source, module, self.modules[norm.target])
        if isinstance(module, nn.BatchNorm2d | nn.ReLU | nn.Flatten):
            return source, None  # Done with the convolution, or on the way out.
        if width := _sliced_width(node):
            return Feature(source.store, width * layout.lanes), None
        function: Any = module or node.target
        others: Any = fx.map_arg((arguments[1:], node.kwargs), values.__getitem__)
        if function in (getattr, operator.getitem):  # A size to resize to.
            return function(source, *others[0]), None
        return steps.through_autograd(source, lambda x: function(x, *others[0], **others[1]))


def _sliced_width(node: fx.Node) -> int | None:
    """The w of `feature[:, :w]`."""
    index: Any = node.args[-1]
    return index[1].stop if node.target is operator.getitem and isinstance(index, tuple) else None


def _like(parameter: Tensor, grad: Tensor | None) -> Tensor:
    if grad is None:
        return torch.zeros_like(parameter)
    is_alike = grad.dtype == parameter.dtype and grad.stride() == parameter.stride()
    return grad if is_alike else torch.empty_like(parameter).copy_(grad)
