"""The loss that a recipe asks for."""

import torch
from torch import Tensor
from torch.nn import functional

from gcdm_fast.ops import gcdm_loss, js_loss
from gcdm_fast.training.recipes import PLAIN_LOSS, Recipe


def training_loss(recipe: Recipe, logits: Tensor, labels: Tensor) -> Tensor:
    """From `[C, B, K]` logits; in the second phase, the teacher's follow as one more exit."""
    if not recipe.second_phase:
        return _supervised(recipe, logits, labels, recipe.early_exit_weight)
    logits, teacher = logits[:-1], logits[-1].detach()
    share, temperature = recipe.distillation_weight, recipe.distillation_temperature
    taught, target = ((z / temperature).log_softmax(-1) for z in (logits[:-1], teacher))
    divergence = (target.exp() * (target - taught)).sum() / teacher.numel()
    supervised = _supervised(recipe, logits, labels, recipe.early_exit_weight * (1 - share))
    return supervised + share * temperature**2 * divergence


def _supervised(recipe: Recipe, logits: Tensor, labels: Tensor, early_weight: float) -> Tensor:
    weights = [early_weight] * (len(logits) - 1) + [1.0]
    if recipe.loss != PLAIN_LOSS:
        return gcdm_loss(
            logits,
            labels,
            recipe.js_weight,
            temperatures=recipe.temperatures,
            kind=recipe.loss,
            exit_weights=weights,
            label_smoothing=recipe.label_smoothing,
        )
    terms = [
        weight * functional.cross_entropy(z, labels, label_smoothing=recipe.label_smoothing)
        for weight, z in zip(weights, logits.float(), strict=True)
    ]
    if recipe.js_weight:
        terms.append(recipe.js_weight * js_loss(logits, recipe.temperatures))
    return torch.stack(terms).sum()
