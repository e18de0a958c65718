"""Launches the Triton kernels. This module is an implementation of the `Kernels` protocol."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcdm_fast.ops.backends.protocol import loss_stats_width
from gcdm_fast.ops.backends.triton.fusion import fuse_backward_kernel, fuse_kernel
from gcdm_fast.ops.backends.triton.loss import loss_kernel, total_kernel
from gcdm_fast.ops.backends.triton.loss_backward import loss_backward_kernel
from gcdm_fast.ops.backends.triton.opinion import opinion_backward_kernel, opinion_kernel
from gcdm_fast.ops.logits import Exits, stacked
from gcdm_fast.ops.loss_options import NO_REDUCTION, LossOptions

_SMALL_TILE = 256
_LARGEST_TILE = 4096
_ELEMENTWISE_TILE = 1024
_VALUES_PER_WARP = 256
# With more, ptxas spills registers to fit two blocks on a multiprocessor.
_MOST_WARPS = 8


class _Layout(NamedTuple):
    logits: Tensor
    exits: int
    samples: int
    classes: int
    block: int

    @property
    def resident(self) -> bool:
        return self.classes <= self.block

    def workspace(self) -> Tensor:
        return self.logits.new_empty(self.samples, self.classes, dtype=torch.float32)

    def launch(self, kernel: Any, *arguments: Any, tiles: int = 1, **constants: Any) -> None:
        rows = max(_SMALL_TILE // self.block, 1)
        # Triton launches on the current device, whatever device the tensors are on.
        with torch.cuda.device(self.logits.get_device()):
            kernel[(-(-self.samples // rows), tiles)](
                self.logits,
                *arguments,
                self.samples,
                K=self.classes,
                ROWS=rows,
                BLOCK=self.block,
                num_warps=min(rows * self.block // _VALUES_PER_WARP, _MOST_WARPS),
                **constants,
            )


def _layout(logits: Exits, largest_tile: int = _LARGEST_TILE) -> _Layout:
    logits = stacked(logits).contiguous()
    exits, samples, classes = (1, 1, *logits.shape)[-3:]
    block = min(1 << (classes - 1).bit_length(), largest_tile)
    return _Layout(logits, exits, samples, classes, max(block, 2))


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _gradient(grad: Tensor | None) -> tuple[Tensor | None, bool]:
    """A gradient that the kernels can read, and whether it is one value broadcast."""
    if grad is not None and not any(grad.stride()):
        return grad, True
    return _contiguous(grad), False


def opinion(logits: Tensor, belief: Tensor, uncertainty: Tensor) -> None:
    _layout(logits).launch(opinion_kernel, belief, uncertainty)


def opinion_backward(
    logits: Tensor,
    belief: Tensor,
    uncertainty: Tensor,
    grad_belief: Tensor | None,
    grad_uncertainty: Tensor | None,
    grad_logits: Tensor,
) -> None:
    grad_belief, broadcast = _gradient(grad_belief)
    tensors = (belief.contiguous(), uncertainty, grad_belief, grad_uncertainty, grad_logits)
    _layout(logits).launch(opinion_backward_kernel, *tensors, BROADCAST=broadcast)


def fuse(
    logits: Exits,
    initial: Tensor | None,
    evidence: Tensor | None,
    uncertainty: Tensor,
    label: Tensor | None,
    confidence: Tensor | None,
    softmax_score: bool,
) -> None:
    layout = _layout(logits)
    overwrite = evidence is None and not layout.resident
    layout.launch(
        fuse_kernel,
        _contiguous(initial),
        layout.workspace() if overwrite else evidence,
        *(uncertainty, label, confidence),
        OVERWRITE=overwrite,
        SOFTMAX_SCORE=softmax_score,
        EXITS=layout.exits,
    )


def fuse_backward(
    logits: Exits,
    initial: Tensor | None,
    evidence: Tensor,
    uncertainty: Tensor,
    grad_evidence: Tensor | None,
    grad_uncertainty: Tensor | None,
    grad_logits: Tensor,
    grad_initial: Tensor | None,
) -> None:
    layout = _layout(logits)
    grad_evidence, broadcast = _gradient(grad_evidence)
    layout.launch(
        fuse_backward_kernel,
        *(_contiguous(initial), evidence.contiguous(), uncertainty),
        *(grad_evidence, grad_uncertainty, grad_logits, grad_initial),
        None if layout.resident else layout.workspace(),
        BROADCAST=broadcast,
        EXITS=layout.exits,
    )


def loss(
    logits: Exits,
    target: Tensor | None,
    options: LossOptions,
    loss: Tensor,
    parts: Tensor,
    stats: Tensor,
) -> None:
    layout = _layout(logits)
    layout.launch(
        loss_kernel,
        *(target, parts, stats),
        *_loss_scalars(options),
        options.label_smoothing,
        FIRST_JS_RATE=options.first_js_rate,
        KIND=options.kind,
        EXITS=layout.exits,
        # Keeps the assertion on the labels, and adds none on integer overflow.
        debug=target is not None,
        sanitize_overflow=False,
    )
    rows = layout.exits * layout.samples
    losses = stats[rows * loss_stats_width(options) :]
    if options.reduction == NO_REDUCTION:
        loss.copy_(losses[:rows].view_as(loss))
        return
    with torch.cuda.device(loss.get_device()):
        total_kernel[(1,)](losses, loss, rows, layout.exits, options.reduction, _LARGEST_TILE)


def loss_backward(
    logits: Exits,
    target: Tensor | None,
    options: LossOptions,
    stats: Tensor,
    grad_loss: Tensor,
    grad_logits: Tensor,
) -> None:
    layout = _layout(logits, _ELEMENTWISE_TILE)
    layout.launch(
        loss_backward_kernel,
        *(target, stats, grad_loss, grad_logits),
        *_loss_scalars(options),
        tiles=-(-layout.classes // layout.block),
        FIRST_JS_RATE=options.first_js_rate,
        DETACH_TEACHER=options.detach_teacher,
        KIND=options.kind,
        REDUCTION=options.reduction,
        EXITS=layout.exits,
    )


def _loss_scalars(options: LossOptions) -> tuple[Any, ...]:
    return tuple(options.rates), tuple(options.exit_weights) or None, options.js_weight
