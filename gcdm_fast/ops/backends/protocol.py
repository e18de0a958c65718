"""What every backend computes. Callers check the inputs and allocate the outputs."""

from typing import Protocol

from torch import Tensor

from gcdm_fast.ops.logits import Exits
from gcdm_fast.ops.loss_options import LossOptions


class Kernels(Protocol):
    """Tensors with a class dimension may have any strides as inputs; all others are contiguous.

    Logits are `[C, B, K]` with leading ones optional, and are never empty. A gradient has the
    dtype of what it is the gradient of, labels are int64, and other outputs are float32.
    """

    def opinion(self, logits: Tensor, belief: Tensor, uncertainty: Tensor, /) -> None: ...

    def opinion_backward(
        self,
        logits: Tensor,
        belief: Tensor,
        uncertainty: Tensor,
        grad_belief: Tensor | None,
        grad_uncertainty: Tensor | None,
        grad_logits: Tensor,
        /,
    ) -> None: ...

    def fuse(
        self,
        logits: Exits,
        initial: Tensor | None,
        evidence: Tensor | None,
        uncertainty: Tensor,
        label: Tensor | None,
        confidence: Tensor | None,
        softmax_score: bool,
        /,
    ) -> None: ...

    def fuse_backward(
        self,
        logits: Exits,
        initial: Tensor | None,
        evidence: Tensor,
        uncertainty: Tensor,
        grad_evidence: Tensor | None,
        grad_uncertainty: Tensor | None,
        grad_logits: Tensor,
        grad_initial: Tensor | None,
        /,
    ) -> None: ...

    def loss(
        self,
        logits: Exits,
        target: Tensor | None,
        options: LossOptions,
        loss: Tensor,
        parts: Tensor,
        stats: Tensor,
        /,
    ) -> None: ...

    def loss_backward(
        self,
        logits: Exits,
        target: Tensor | None,
        options: LossOptions,
        stats: Tensor,
        grad_loss: Tensor,
        grad_logits: Tensor,
        /,
    ) -> None: ...


# The floats that the loss saves for each sample and exit, as LossStats in csrc/rows/loss_state.h.
EXIT_STATS = 6
RATE_STATS = 4


def loss_stats_width(options: LossOptions) -> int:
    return EXIT_STATS + RATE_STATS * len(options.rates)
