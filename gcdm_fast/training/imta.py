"""Improved techniques for training adaptive networks (Li et al., ICCV 2019)."""

from typing import Any

import torch
from torch import Tensor, nn

from gcdm_fast.models import MultiExitModel, with_collaboration
from gcdm_fast.models.copying import copy_module
from gcdm_fast.training.hardware import autocast


def equilibrate_gradients(model: MultiExitModel) -> None:
    """Make each body's gradient the mean, not the sum, of those from the exits that it feeds."""
    stages: Any = model.stages
    for index, stage in enumerate(stages):
        if grads := [p.grad for p in stage.body.parameters() if p.grad is not None]:
            torch._foreach_div_(grads, model.num_exits - index)


class SecondPhase(nn.Module):
    """Collaborating exits on a frozen network. The old last exit's logits follow theirs."""

    def __init__(self, trained: MultiExitModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.model = with_collaboration(trained).eval().requires_grad_(False)
        last: Any = trained.stages[-1]
        self.teacher = copy_module(last.head.linear).requires_grad_(False)
        self.stages: list[Any] = list(self.model.stages)
        for stage in self.stages:
            for module in filter(None, (stage.hint, stage.head.linear)):
                module.train().requires_grad_()

    def forward(self, images: Tensor) -> Tensor:
        pooled: list[Tensor] = []
        watch = self.stages[-1].head.pool.register_forward_hook(
            lambda *call: pooled.append(call[2])
        )
        with watch, autocast(images.device, self.dtype):
            logits = self.model(images)
        return torch.cat([logits.float(), self.teacher(pooled[-1].float())[None]])
