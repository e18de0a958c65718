"""The ops in plain PyTorch: their definition, and the path for what the kernels do not cover."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdm_fast.ops import loss_options
from gcdm_fast.ops.loss_options import IGNORED_LABEL, LossOptions


def opinion(logits: Tensor) -> tuple[Tensor, Tensor]:
    belief, uncertainty, _ = _opinion(_evidence(logits))
    return belief, uncertainty.squeeze(-1)


def fuse(logits: Tensor, initial: Tensor | None) -> tuple[Tensor, Tensor]:
    """Fuse [C, B, K] logits, or one exit's [B, K], onto the evidence so far."""
    evidence = _evidence(logits)
    if logits.dim() == 2:
        fused = evidence if initial is None else _fuse_pair(_widened(initial), evidence)
    else:
        first, *later = evidence.unbind()
        chain = [first]
        for own in later:
            chain.append(_fuse_pair(chain[-1], own))
        fused = torch.stack(chain)
    classes = logits.shape[-1]
    return fused, classes / (fused.sum(-1) + classes)


def decide(evidence: Tensor, softmax_score: bool) -> tuple[Tensor, Tensor]:
    label = evidence.argmax(-1, keepdim=True)
    is_label = torch.arange(evidence.shape[-1], device=evidence.device) == label
    if softmax_score:
        rival = evidence.masked_fill(is_label, -math.inf).logsumexp(-1)
    else:
        rival = evidence.masked_fill(is_label, 0).amax(-1)
    return label.squeeze(-1), evidence.amax(-1) - rival


def loss(logits: Tensor, target: Tensor | None, options: LossOptions) -> tuple[Tensor, Tensor]:
    """The loss, and its weighted evidential and unweighted JS parts as [2, C, B]."""
    if target is None:
        js = _js(_evidence(logits), options)
        evidential, count = torch.zeros_like(js), js.new_full((), js.shape[1])
    else:
        ignored = target == IGNORED_LABEL
        # Masked going in too, lest a NaN in an ignored sample reach the gradient.
        evidence = _evidence(logits.masked_fill(ignored[:, None], 0))
        js = _js(evidence, options).masked_fill(ignored, 0)
        evidential = _evidential(evidence, target, options).masked_fill(ignored, 0)
        count = (~ignored).sum()
    total = evidential + options.js_weight * js
    if options.reduction != loss_options.NO_REDUCTION:
        total = total.sum() / count if options.reduction == loss_options.MEAN else total.sum()
    return total, torch.stack([evidential, js]).detach()


def _widened(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def _evidence(logits: Tensor) -> Tensor:
    # The default threshold of 20 would cost float64 half its digits.
    return F.softplus(_widened(logits), threshold=40)


def _opinion(evidence: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Belief, uncertainty, and 1 - uncertainty in a form that keeps tiny evidence."""
    classes = evidence.shape[-1]
    total = evidence.sum(-1, keepdim=True)
    strength = total + classes
    return evidence / strength, classes / strength, total / strength


def _fuse_pair(prior: Tensor, own: Tensor) -> Tensor:
    b0, u0, certainty0 = _opinion(prior)
    b1, u1, certainty1 = _opinion(own)
    belief = (b0 + b1) / 4 + b0 * b1 / 2 + b0 * certainty0 + b1 * certainty1
    return own.shape[-1] * belief / (u0 + u1 + u0 * u1)


def _js(evidence: Tensor, options: LossOptions) -> Tensor:
    """[C, B], with zeros for the last exit."""
    rates = options.rates[options.first_js_rate :]
    total = torch.zeros_like(evidence[:-1, :, 0])
    shifted = evidence - evidence.detach().amax(-1, keepdim=True)
    for rate in rates:
        log_probabilities = (shifted * rate).log_softmax(-1)
        log_p, log_q = log_probabilities[:-1], log_probabilities[-1:]
        if options.detach_teacher:
            log_q = log_q.detach()
        # log(p / m) and log(q / m), for the mixture m = (p + q) / 2.
        p_ratio = math.log(2) + F.logsigmoid(log_p - log_q)
        q_ratio = math.log(2) + F.logsigmoid(log_q - log_p)
        total = total + (log_p.exp() * p_ratio + log_q.exp() * q_ratio).sum(-1) / (2 * len(rates))
    # Rounding can leave nearly equal exits just below zero. They keep their gradient.
    total = total - total.detach().clamp(max=0)
    # Not F.pad, which in older torch refuses an empty batch.
    return torch.cat([total, torch.zeros_like(evidence[-1:, :, 0])])


def _evidential(evidence: Tensor, target: Tensor, options: LossOptions) -> Tensor:
    classes = evidence.shape[-1]
    smoothing = options.label_smoothing
    one_hot = _one_hot(target, evidence)
    y = one_hot * (1 - smoothing) + smoothing / classes
    strength = evidence.sum(-1, keepdim=True) + classes
    if options.kind == loss_options.SQUARED_ERROR:
        p = (evidence + 1) / strength
        by_class = (evidence / strength - y).square() + p * (1 - p) / (strength + 1)
    else:
        log_q = evidence.log_softmax(-1)
        by_class = -y * log_q
        if options.kind == loss_options.SOFTMAX:
            q = log_q.exp()
            by_class = by_class + q * (1 - q) / ((strength + 1) * classes)
    terms = by_class.sum(-1)
    if not options.exit_weights:
        return terms
    # Python numbers need no copy to the device, which a CUDA graph could not capture.
    return torch.stack([t * w for t, w in zip(terms.unbind(), options.exit_weights, strict=True)])


def _one_hot(target: Tensor, evidence: Tensor) -> Tensor:
    """[B, K]. A label out of range raises on the CPU, and is a device-side assertion on a GPU."""
    # Zeros, from torch's own check of labels, which also works when compiled or batched.
    checked = F.nll_loss(torch.zeros_like(evidence[0]), target, reduction="none")
    is_label = torch.arange(evidence.shape[-1], device=target.device) == target[:, None]
    return is_label.to(evidence.dtype) + checked[:, None]
