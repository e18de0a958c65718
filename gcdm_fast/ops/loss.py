"""The Jensen-Shannon, evidential and combined GCDM losses."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn

from gcdm_fast.errors import InputError
from gcdm_fast.ops.backends import Backend
from gcdm_fast.ops.logits import Exits, check_same_device, checked_exits, first_of, shape_of
from gcdm_fast.ops.loss_op import LOSS
from gcdm_fast.ops.loss_options import IGNORED_LABEL, Kind, Reduction, gcdm_options, js_options

DEFAULT_TEMPERATURES = (0.5, 1.0)


class LossParts(NamedTuple):
    """`total` is `evidential + js_weight * js`, and alone has a gradient."""

    total: Tensor
    evidential: Tensor
    js: Tensor


def js_loss(
    logits: Tensor | Sequence[Tensor],
    temperatures: Sequence[float] | float = DEFAULT_TEMPERATURES,
    detach_teacher: bool = False,
    *,
    reduction: Reduction = "mean",
    backend: Backend = "auto",
) -> Tensor:
    """The Jensen-Shannon divergence of each early exit from the last, in nats.

    Takes logits `[C, B, K]`, or C tensors `[B, K]`. The result is a mean over temperatures and
    samples and a sum over exits, or `[C - 1, B]` with `reduction="none"`. For one temperature::

        probabilities = (softplus(logits) / temperature).softmax(-1)
        p, q = probabilities[:-1], probabilities[-1]
        m = (p + q) / 2
        js = (p * (p / m).log() + q * (q / m).log()).sum(-1) / 2
    """
    options = js_options(temperatures, detach_teacher, reduction)
    loss = LOSS.run(backend, checked_exits(logits), None, options)[0]
    return loss[:-1] if reduction == "none" else loss


def evidential_loss(
    logits: Tensor | Sequence[Tensor],
    target: Tensor,
    kind: Kind = "softmax",
    exit_weights: Sequence[float] | Tensor | None = None,
    label_smoothing: float = 0.0,
    *,
    reduction: Reduction = "mean",
    backend: Backend = "auto",
) -> Tensor:
    """Each exit's classification loss on its evidence, for class indices `target` `[B]`.

    The result is a mean over samples and a weighted sum over exits, or `[C, B]` with
    `reduction="none"`. Samples labelled -100 are left out. With y the smoothed one-hot label::

        e = softplus(logits)
        S = e.sum(-1, keepdim=True) + K
        q, p = e.softmax(-1), (e + 1) / S
        ce = -(y * q.log()).sum(-1)
        softmax = ce + (q * (1 - q) / (S + 1)).mean(-1)
        mse = ((e / S - y) ** 2 + p * (1 - p) / (S + 1)).sum(-1)
    """
    exits = checked_exits(logits)
    options = gcdm_options(
        shape_of(exits)[0], 0.0, 1.0, False, kind, exit_weights, label_smoothing, reduction
    )
    return LOSS.run(backend, exits, _checked_target(target, exits), options)[0]


@overload
def gcdm_loss(
    logits: Tensor | Sequence[Tensor],
    target: Tensor,
    js_weight: float | None = None,
    *,
    return_parts: Literal[True],
    **options: Any,
) -> LossParts: ...


@overload
def gcdm_loss(
    logits: Tensor | Sequence[Tensor],
    target: Tensor,
    js_weight: float | None = None,
    **options: Any,
) -> Tensor: ...


def gcdm_loss(  # type: ignore[misc]
    logits: Tensor | Sequence[Tensor],
    target: Tensor,
    js_weight: float | None = None,
    *,
    temperatures: Sequence[float] | float = DEFAULT_TEMPERATURES,
    detach_teacher: bool = False,
    kind: Kind = "softmax",
    exit_weights: Sequence[float] | Tensor | None = None,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    return_parts: bool = False,
    backend: Backend = "auto",
) -> Tensor | LossParts:
    """`evidential_loss + js_weight * js_loss` in one pass; `js_weight` defaults to 1 / (C - 1).

    Samples labelled -100 are left out of both terms. With `return_parts`, gives `LossParts` for
    logging, without waiting for the device. A JS term of weight 0 is skipped, and reported as 0.
    """
    exits = checked_exits(logits)
    target = _checked_target(target, exits)
    options = gcdm_options(
        shape_of(exits)[0],
        js_weight,
        temperatures,
        detach_teacher,
        kind,
        exit_weights,
        label_smoothing,
        reduction,
    )
    total, parts = LOSS.run(backend, exits, target, options)[:2]
    if not return_parts:
        return total
    if reduction == "none":
        return LossParts(total, parts[0], parts[1, :-1])
    parts = parts.sum((1, 2))
    if reduction == "mean":
        parts = parts / (target != IGNORED_LABEL).sum()
    return LossParts(total, *parts.unbind())


class GCDMLoss(nn.Module):
    """`gcdm_loss` as a module: takes its options here, and `(logits, target)` in each call."""

    def __init__(self, js_weight: float | None = None, **options: Any) -> None:
        super().__init__()
        self.options = {"js_weight": js_weight, **options}
        # An empty batch launches nothing, and shows a wrong option now rather than in training.
        weights = options.get("exit_weights")
        logits = torch.empty(1 if weights is None else len(weights), 0, 1, device="cpu")
        target = torch.empty(0, dtype=torch.int64, device="cpu")
        gcdm_loss(logits, target, **{**self.options, "backend": "reference"})

    def forward(self, logits: Tensor | Sequence[Tensor], target: Tensor) -> Tensor | LossParts:
        result: Tensor | LossParts = gcdm_loss(logits, target, **self.options)
        return result

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


def _checked_target(target: Tensor, exits: Exits) -> Tensor:
    if not isinstance(target, Tensor):
        raise TypeError(f"target must be a tensor, got {type(target).__name__}")
    if target.dtype != torch.int64:
        if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
            raise TypeError(f"target must hold integer class indices, got {target.dtype}")
        target = target.long()
    logits = first_of(exits)
    if target.shape != (logits.shape[-2],):
        raise InputError(
            f"target must have one label per sample, shape [{logits.shape[-2]}], "
            f"got {list(target.shape)}"
        )
    check_same_device("target", target, logits)
    return target
