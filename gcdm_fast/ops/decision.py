"""Labels and confidences from the fused evidence."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.ops import reference
from gcdm_fast.ops.backends import Backend, Kernels
from gcdm_fast.ops.kernel_op import KernelOp, Options
from gcdm_fast.ops.logits import Exits, check_step, checked_exits, first_of, shape_of

Score = Literal["margin", "softmax"]
SCORES = get_args(Score)


class Decision(NamedTuple):
    label: Tensor
    confidence: Tensor
    uncertainty: Tensor


def decide(
    logits: Tensor | Sequence[Tensor], score: Score = "margin", *, backend: Backend = "auto"
) -> Decision:
    """The fused label, confidence and uncertainty `[C, B]`, without storing the fused evidence.

    Takes logits `[C, B, K]`, or C tensors `[B, K]`. Has no gradient. In plain PyTorch::

        evidence, uncertainty = fuse(logits)
        label = evidence.argmax(-1)
        first, second = evidence.topk(2).values.unbind(-1)
        confidence = first - second                               # score="margin"
        confidence = evidence.softmax(-1).amax(-1).logit()        # score="softmax"
    """
    return Decision(*DECIDE.run(backend, checked_exits(logits), None, (_is_softmax(score), False)))


def decide_step(
    fused_evidence: Tensor | None,
    exit_logits: Tensor,
    score: Score = "margin",
    *,
    backend: Backend = "auto",
) -> tuple[Tensor, Decision]:
    """`fuse_step` and its decision in one launch: the new evidence `[B, K]`, and a `Decision`."""
    check_step(fused_evidence, exit_logits)
    options = (_is_softmax(score), True)
    *decision, evidence = DECIDE.run(backend, exit_logits, fused_evidence, options)
    return evidence, Decision(*decision)


def _is_softmax(score: Score) -> bool:
    if score not in SCORES:
        raise InputError(f"score must be 'margin' or 'softmax', got {score!r}")
    return score == "softmax"


class _DecideOp(KernelOp):
    name = "decide"
    options_schema = "bool softmax_score, bool keep_evidence"

    def reference(self, logits: Tensor, extra: Tensor | None, options: Options) -> Sequence[Tensor]:
        softmax_score, keep_evidence = options
        evidence, uncertainty = reference.fuse(logits, extra)
        decision = (*reference.decide(evidence, softmax_score), uncertainty)
        return (*decision, evidence) if keep_evidence else decision

    def forward(
        self, kernels: Kernels, logits: Exits, extra: Tensor | None, options: Options
    ) -> Sequence[Tensor]:
        softmax_score, keep_evidence = options
        *rows, classes = shape_of(logits)
        confidence = first_of(logits).new_empty(*rows, dtype=torch.float32)
        uncertainty = torch.empty_like(confidence)
        label = confidence.new_empty(*rows, dtype=torch.int64)
        evidence = confidence.new_empty(*rows, classes) if keep_evidence else None
        kernels.fuse(logits, extra, evidence, uncertainty, label, confidence, softmax_score)
        if evidence is None:
            return label, confidence, uncertainty
        return label, confidence, uncertainty, evidence


DECIDE = _DecideOp()
