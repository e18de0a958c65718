"""The one op behind all three losses."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from gcdm_fast.ops import reference
from gcdm_fast.ops.backends import Kernels
from gcdm_fast.ops.backends.protocol import loss_stats_width
from gcdm_fast.ops.kernel_op import Gradients, KernelOp, Options
from gcdm_fast.ops.logits import Exits, first_of, shape_of
from gcdm_fast.ops.loss_options import LOSS_OPTIONS_SCHEMA, NO_REDUCTION, LossOptions


class _LossOp(KernelOp):
    """Gives the loss, its parts `[2, C, B]`, and the statistics that the backward kernel reads."""

    name = "loss"
    options_schema = LOSS_OPTIONS_SCHEMA
    differentiable = 1

    def reference(self, logits: Tensor, extra: Tensor | None, options: Options) -> Sequence[Tensor]:
        return reference.loss(logits, extra, LossOptions(*options))

    def forward(
        self, kernels: Kernels, logits: Exits, extra: Tensor | None, options: Options
    ) -> Sequence[Tensor]:
        options = _named(options)
        exits, samples, _ = shape_of(logits)
        parts = first_of(logits).new_empty(2, exits, samples, dtype=torch.float32)
        reduced = options.reduction != NO_REDUCTION
        loss = parts.new_empty(size=() if reduced else (exits, samples))
        stats = parts.new_empty(exits * samples * (loss_stats_width(options) + 2) + int(reduced))
        target = None if extra is None else extra.contiguous()
        kernels.loss(logits, target, options, loss, parts, stats)
        return loss, parts, stats

    def saved(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs[2:]

    def backward(
        self,
        kernels: Kernels,
        logits: Exits,
        extra: Tensor | None,
        options: Options,
        saved: Sequence[Tensor],
        grads: Gradients,
    ) -> list[Tensor]:
        grad_logits = first_of(logits).new_empty(*shape_of(logits))
        target = None if extra is None else extra.contiguous()
        grad_loss = cast(Tensor, grads[0]).contiguous()
        kernels.loss_backward(logits, target, _named(options), saved[0], grad_loss, grad_logits)
        return [grad_logits]


def _named(options: Options) -> LossOptions:
    # The dispatcher hands the options back as a plain tuple.
    return options if isinstance(options, LossOptions) else LossOptions(*options)


LOSS = _LossOp()
