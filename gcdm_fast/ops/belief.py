"""One exit's belief and uncertainty."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.ops import reference
from gcdm_fast.ops.backends import Backend, Kernels
from gcdm_fast.ops.kernel_op import Gradients, KernelOp, Options
from gcdm_fast.ops.logits import Exits, check_floats, check_sizes, checked_exits, stacked


class Opinion(NamedTuple):
    belief: Tensor
    uncertainty: Tensor


def opinion(logits: Tensor | Sequence[Tensor], *, backend: Backend = "auto") -> Opinion:
    """Belief `[..., K]` and uncertainty `[...]` from logits `[..., K]`. Together they sum to 1.

    In plain PyTorch::

        evidence = softplus(logits)
        strength = evidence.sum(-1) + K
        belief, uncertainty = evidence / strength[..., None], K / strength
    """
    if not isinstance(logits, Tensor):
        logits = stacked(checked_exits(logits))
    check_floats("logits", logits)
    shape = logits.shape
    if not shape:
        raise InputError("logits must be [..., classes], got a scalar")
    check_sizes("logits", 1, math.prod(shape[:-1]), shape[-1])
    return Opinion(*OPINION.run(backend, logits, None, ()))


class _OpinionOp(KernelOp):
    name = "opinion"
    differentiable = 2

    def reference(self, logits: Tensor, extra: Tensor | None, options: Options) -> Sequence[Tensor]:
        return reference.opinion(logits)

    def forward(
        self, kernels: Kernels, logits: Exits, extra: Tensor | None, options: Options
    ) -> Sequence[Tensor]:
        logits = stacked(logits)
        shape = logits.shape
        belief = logits.new_empty(*shape, dtype=torch.float32)
        uncertainty = belief.new_empty(size=shape[:-1])
        kernels.opinion(_as_rows(logits), belief, uncertainty)
        return belief, uncertainty

    def backward(
        self,
        kernels: Kernels,
        logits: Exits,
        extra: Tensor | None,
        options: Options,
        saved: Sequence[Tensor],
        grads: Gradients,
    ) -> list[Tensor]:
        logits = stacked(logits)
        (belief, uncertainty), (grad_belief, grad_uncertainty) = saved, grads
        grad_logits = logits.new_empty(*logits.shape)
        kernels.opinion_backward(
            _as_rows(logits),
            _as_rows(belief),
            uncertainty.contiguous(),
            None if grad_belief is None else _as_rows(grad_belief),
            None if grad_uncertainty is None else grad_uncertainty.contiguous(),
            grad_logits,
        )
        return [grad_logits]


def _as_rows(values: Tensor) -> Tensor:
    return values.flatten(0, -2) if values.dim() > 2 else values


OPINION = _OpinionOp()
