"""Replaying a trunk's thousands of small kernels as CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gcdm_fast.errors import InputError
from gcdm_fast.graph_capture import GraphFamily
from gcdm_fast.models import MultiExitModel
from gcdm_fast.training.dense.trunk import Differentiate, Trunk


class GraphedTrunk:
    """A `Trunk` that is captured on its first batch. Each call overwrites the last one's results.

    The loss, the optimizer and communication stay outside, so the rate may change freely.
    """

    def __init__(self, trunk: Trunk) -> None:
        self.trunk = trunk
        self.parameters = trunk.parameters
        self.images: Tensor | None = None

    def __call__(self, images: Tensor) -> tuple[Sequence[Tensor], Differentiate]:
        if self.images is None:
            self.images = images.clone()
            with torch.cuda.device(images.device):
                self._capture(self.images)
        _refill(self.images, images)
        self.forward_graph.replay()
        return [vector.detach() for vector in self.pooled], self._differentiate

    def _differentiate(self, grads: Sequence[Tensor]) -> list[Tensor]:
        torch._foreach_copy_(self.pooled_grads, list(grads))
        self.backward_graph.replay()
        # Autograd adopts a tensor that nobody else holds, and would copy these themselves.
        return [grad.detach() for grad in self.parameter_grads]

    def _capture(self, images: Tensor) -> None:
        with _keeping_statistics(self.trunk):
            pooled, differentiate = self.trunk(images)
            differentiate(pooled)
        self.pooled_grads = [torch.zeros_like(vector) for vector in pooled]
        family = GraphFamily()
        self.forward_graph, (self.pooled, differentiate) = family.capture(
            lambda: self.trunk(images)
        )
        self.backward_graph, self.parameter_grads = family.capture(
            lambda: differentiate(self.pooled_grads)
        )


class GraphedStep:
    """The pass, the loss and all the gradients as one graph, which autograd takes no part in.

    Handing hundreds of gradients to autograd would take the host longer than the device takes.
    """

    def __init__(
        self, model: MultiExitModel, dtype: torch.dtype, loss: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        self._model, self._dtype, self._loss, self._trunk = model, dtype, loss, Trunk(model)
        stages: Any = model.stages
        self._linears = [p for stage in stages for p in stage.head.linear.parameters()]
        self._parameters = [*self._trunk.parameters, *self._linears]
        self._inputs: tuple[Tensor, Tensor] | None = None

    def suits(self, images: Tensor) -> bool:
        """Whether nothing waits for autograd: no hook, and no gradient to add to."""
        return not images.requires_grad and not any(
            p._backward_hooks or p._post_accumulate_grad_hooks or p.grad is not None
            for p in self._parameters
        )

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        """Set the parameters' gradients, which the next call overwrites, and return the loss."""
        self._model.check_images(images)
        if self._inputs is None:
            inputs = images.to(self._dtype, copy=True), labels.clone()
            with torch.cuda.device(images.device), torch.no_grad():
                with _keeping_statistics(self._trunk):
                    self._compute(*inputs)
                self._graph, self._results = GraphFamily().capture(lambda: self._compute(*inputs))
            self._inputs = inputs
        _refill(self._inputs[0], images)
        _refill(self._inputs[1], labels)
        self._graph.replay()
        loss, grads = self._results
        for parameter, grad in zip(self._parameters, grads, strict=True):
            parameter.grad = grad
        return loss.clone()

    def _compute(self, images: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
        pooled, differentiate = self._trunk(images)
        leaves = [tensor.detach().requires_grad_() for tensor in (*pooled, *self._linears)]
        vectors, linears = leaves[: len(pooled)], leaves[len(pooled) :]
        with torch.enable_grad(), torch.autocast("cuda", enabled=False):
            layers = zip(vectors, linears[::2], linears[1::2], strict=True)
            logits = [
                functional.linear(x.to(weight.dtype), weight, bias) for x, weight, bias in layers
            ]
            loss = self._loss(torch.stack(logits), labels)
        grads = torch.autograd.grad(loss, leaves)
        return loss.detach(), [*differentiate(grads[: len(pooled)]), *grads[len(pooled) :]]


def _refill(captured: Tensor, values: Tensor) -> None:
    if values.shape != captured.shape or values.is_floating_point() != captured.is_floating_point():
        raise InputError(
            f"the graph takes {captured.dtype} {[*captured.shape]}, "
            f"got {values.dtype} {[*values.shape]}"
        )
    captured.copy_(values)


@contextmanager
def _keeping_statistics(trunk: Trunk) -> Iterator[None]:
    statistics = [buffer for norm in trunk.norms for buffer in norm.buffers()]
    before = [buffer.clone() for buffer in statistics]
    try:
        yield
    finally:
        torch._foreach_copy_(statistics, before)
