"""Running a model's traced graph as steps, and the steps backwards."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gcdm_fast.graph.capture import capture_modules
from gcdm_fast.graph.nodes import Node
from gcdm_fast.graph.probe import probe_images
from gcdm_fast.models import MultiExitModel
from gcdm_fast.training.dense import steps
from gcdm_fast.training.dense.features import Feature, Store, takes_gpu_kernels
from gcdm_fast.training.dense.gradients import Gradients
from gcdm_fast.training.dense.layout import Layout
from gcdm_fast.training.dense.steps import Backward
from gcdm_fast.training.pooled import Pooled

# From the gradients of the pooled vectors to those of the parameters.
Differentiate = Callable[[Sequence[Tensor]], Sequence[Tensor]]


# Sizes are nodes of the graph, so any will do.
_PROBE_SIDE = 8


class Trunk:
    """`Pooled(model)` in training mode, captured, with how wide each chain of `cat`s grows."""

    def __init__(self, model: MultiExitModel) -> None:
        pooled, was_training = Pooled(model), model.training
        probe = probe_images((model.input_shape[0], _PROBE_SIDE, _PROBE_SIDE), 1)
        try:
            probe = probe.to(next(model.eval().parameters()))
            self.graph = capture_modules(pooled, probe, pooled, lambda _, m: not m._modules).graph
        finally:
            model.train(was_training)
        calls = {node: node.call for node in self.graph.nodes if node.call}
        layers = dict.fromkeys(c.function for c in calls.values() if c.name == "module")
        self.parameters = [parameter for layer in layers for parameter in layer.parameters()]
        device = self.parameters[0].device
        self.side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.norm_after: dict[Node, Any] = {
            node.inputs[0]: call.function
            for node, call in calls.items()
            if isinstance(call.function, nn.BatchNorm2d)
        }
        self.norms = list(self.norm_after.values())
        self.capacity = {node: node.shape[1] for node, call in calls.items() if call.name == "cat"}
        self.extended_by: dict[Node, Node] = {}
        for node in self.capacity:
            if node.inputs[0] in self.capacity:
                self.extended_by.setdefault(node.inputs[0], node)
        for shorter, longer in reversed(self.extended_by.items()):
            self.capacity[shorter] = self.capacity[longer]

    def __call__(self, images: Tensor) -> tuple[Sequence[Tensor], Differentiate]:
        """Return each exit's pooled vector, and a backward that may be called once."""
        layout = Layout.suiting(images, self.parameters[0])
        first = Store(layout.interleaved(images), needs_grad=False)
        values: dict[Node, Any] = {self.graph.nodes[0]: Feature(first)}
        tape: list[Backward] = []
        for node in self.graph.nodes[1:]:
            values[node], backward = self._step(node, [values[x] for x in node.inputs], layout)
            if backward:
                tape.append(backward)
        torch._foreach_add_([norm.num_batches_tracked for norm in self.norms], 1)
        pooled = [values[node] for node in self.graph.outputs]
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

    def _step(self, node: Node, inputs: list[Any], layout: Layout) -> tuple[Any, Backward | None]:
        assert node.call is not None
        function, name, source = node.call.function, node.call.name, inputs[0]
        if name == "cat":
            extends = self.extended_by.get(node.inputs[0]) is node
            return steps.append(inputs, self.capacity[node] * layout.lanes, extends)
        if isinstance(function, nn.Conv2d):
            return layout.unit(source, function, self.norm_after[node])
        if isinstance(function, nn.BatchNorm2d | nn.ReLU | nn.Flatten | nn.Identity):
            return source, None  # Done with the convolution, or on the way out.
        if name == "getitem":  # The first channels.
            return Feature(source.store, node.shape[1] * layout.lanes), None
        (_, *args), kwargs = node.call.arguments(inputs)
        if name == "size":
            return source.shape[args[0]], None
        if name == "interpolate" and takes_gpu_kernels(source.values):
            from gcdm_fast.training.dense.gpu.resize import resize

            return resize(source, tuple(args[0] if args else kwargs["size"]))
        return steps.through_autograd(source, lambda x: function(x, *args, **kwargs))


def _like(parameter: Tensor, grad: Tensor | None) -> Tensor:
    if grad is None:
        return torch.zeros_like(parameter)
    is_alike = grad.dtype == parameter.dtype and grad.stride() == parameter.stride()
    return grad if is_alike else torch.empty_like(parameter).copy_(grad)
