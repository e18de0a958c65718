"""Training-mode BatchNorm and ReLU of a matrix `[positions, channels]`, with torch's kernels."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

_threshold_backward = torch.ops.aten.threshold_backward.default
_batch_norm_backward = torch.ops.aten.native_batch_norm_backward.default


class Statistics(NamedTuple):
    """Of one batch, for each channel."""

    mean: Tensor
    inverse_std: Tensor


def activate(rows: Tensor, norm: nn.BatchNorm2d) -> tuple[Tensor, Statistics]:
    """Apply `norm` and a ReLU, and update the running mean and variance."""
    assert norm.momentum is not None
    running = norm.running_mean, norm.running_var
    normalized, *statistics = torch.native_batch_norm(
        rows, norm.weight, norm.bias, *running, True, norm.momentum, norm.eps
    )
    return normalized.relu_(), Statistics(*statistics)


def activate_backward(
    grad: Tensor, rows: Tensor, activated: Tensor, norm: nn.BatchNorm2d, statistics: Statistics
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the rows, the weight and the bias."""
    passed = _threshold_backward(grad, activated, 0)
    row_grad, weight_grad, bias_grad = _batch_norm_backward(
        passed, rows, norm.weight, None, None, *statistics, True, norm.eps, [True] * 3
    )
    return row_grad, weight_grad, bias_grad
