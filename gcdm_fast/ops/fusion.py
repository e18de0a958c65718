"""Sequential fusion of the exits' evidence."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gcdm_fast.ops import reference
from gcdm_fast.ops.backends import Backend, Kernels
from gcdm_fast.ops.kernel_op import Gradients, KernelOp, Options
from gcdm_fast.ops.logits import Exits, check_step, checked_exits, first_of, shape_of


class Fused(NamedTuple):
    evidence: Tensor
    uncertainty: Tensor


def fuse(logits: Tensor | Sequence[Tensor], *, backend: Backend = "auto") -> Fused:
    """Fuse each exit with all those before it.

    Takes logits `[C, B, K]`, or C tensors `[B, K]`. Gives evidence `[C, B, K]`, whose argmax is
    the fused label, and uncertainty `[C, B]`. Equal to calling `fuse_step` on each exit in turn.
    """
    return Fused(*FUSE.run(backend, checked_exits(logits), None, ()))


def fuse_step(
    fused_evidence: Tensor | None, exit_logits: Tensor, *, backend: Backend = "auto"
) -> Fused:
    """Fuse one exit's logits `[B, K]` onto the evidence so far, which is None at the first exit.

    In plain PyTorch, with (b0, u0) the opinion of `fused_evidence` and (b1, u1) the exit's::

        belief = (b0 + b1) / 4 + b0 * b1 / 2 + b0 * (1 - u0) + b1 * (1 - u1)
        evidence = K * belief / (u0 + u1 + u0 * u1)
        uncertainty = K / (evidence.sum(-1) + K)
    """
    check_step(fused_evidence, exit_logits)
    return Fused(*FUSE.run(backend, exit_logits, fused_evidence, ()))


class _FuseOp(KernelOp):
    name = "fuse"
    differentiable = 2

    def reference(self, logits: Tensor, extra: Tensor | None, options: Options) -> Sequence[Tensor]:
        return reference.fuse(logits, extra)

    def forward(
        self, kernels: Kernels, logits: Exits, extra: Tensor | None, options: Options
    ) -> Sequence[Tensor]:
        *rows, classes = shape_of(logits)
        evidence = first_of(logits).new_empty(*rows, classes, dtype=torch.float32)
        uncertainty = evidence.new_empty(*rows)
        kernels.fuse(logits, extra, evidence, uncertainty, None, None, False)
        return evidence, uncertainty

    def backward(
        self,
        kernels: Kernels,
        logits: Exits,
        extra: Tensor | None,
        options: Options,
        saved: Sequence[Tensor],
        grads: Gradients,
    ) -> list[Tensor]:
        (evidence, uncertainty), (grad_evidence, grad_uncertainty) = saved, grads
        grad_logits = first_of(logits).new_empty(*shape_of(logits))
        grad_initial = None if extra is None else extra.new_empty(*extra.shape)
        kernels.fuse_backward(
            logits,
            extra,
            evidence,
            uncertainty.contiguous(),
            grad_evidence,
            None if grad_uncertainty is None else grad_uncertainty.contiguous(),
            grad_logits,
            grad_initial,
        )
        return [grad_logits] if grad_initial is None else [grad_logits, grad_initial]


FUSE = _FuseOp()
