"""The lean pass as a module, which autograd and DistributedDataParallel can use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from gcdm_fast.models import MultiExitModel
from gcdm_fast.training.dense.graphs import GraphedTrunk
from gcdm_fast.training.dense.trunk import Trunk
from gcdm_fast.training.hardware import autocast


class DenseNetwork(nn.Module):
    """An MSDNet or RANet in training mode, on the model's own parameters and statistics.

    Features have `dtype`; BatchNorm's arithmetic and the linear layers keep the parameters' own.
    With `graphs`, the model is on a GPU, all batches have one shape, and gradients are set to None
    between steps.
    """

    def __init__(self, model: MultiExitModel, dtype: torch.dtype, graphs: bool = False) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        trunk = Trunk(model)
        self.trunk = GraphedTrunk(trunk) if graphs else trunk

    def forward(self, images: Tensor) -> Tensor:
        self.model.check_images(images)
        if images.requires_grad:  # The pass gives the parameters' gradients only.
            with autocast(images.device, self.dtype):
                logits: Tensor = self.model(images)
            return logits
        pooled = _Pass.apply(self.trunk, images.to(self.dtype), *self.trunk.parameters)
        stages: Any = self.model.stages
        linears = [stage.head.linear for stage in stages]
        return torch.stack(
            [linear(x.to(linear.weight.dtype)) for linear, x in zip(linears, pooled, strict=True)]
        )


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trunk: Trunk, images: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        pooled, ctx.differentiate = trunk(images)
        return tuple(pooled)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        return None, None, *ctx.differentiate(grads)
