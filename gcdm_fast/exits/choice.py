"""Fitting exit rules to logits, and choosing among them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from gcdm_fast.exits.outcomes import Outcomes
from gcdm_fast.exits.rule import RULE_KINDS, ExitRule, Mixture
from gcdm_fast.exits.thresholds import geometric, within_budget
from gcdm_fast.models import MultiExitModel
from gcdm_fast.ops.decision import Score

_BUDGETS = 8
# Towards each exit alone, as strongly as this many images would pull.
_PRIOR_IMAGES = 5


def own_rule(model: MultiExitModel, score: Score = "margin") -> ExitRule:
    """Fusion helps exits that were trained together, and can hurt others."""
    return ExitRule("fused" if model.config.exits_train_together else "alone", score)


def rules_for(
    kind: str, logits: Tensor, targets: Tensor, score: Score, keeps_last: bool
) -> list[ExitRule]:
    """That of this kind, or all for "auto", fitted to logits `[C, N, K]` and labels `[N]`."""
    early = len(logits) - keeps_last
    return [
        ExitRule(
            one,
            score,
            _fitted_weights(logits[:early], targets) if one == "fitted" else (),
            early if keeps_last else None,
        )
        for one in RULE_KINDS
        if kind in (one, "auto")
    ]


def most_accurate(
    rules: Sequence[ExitRule], logits: Tensor, labels: Tensor, costs: NDArray[np.float64]
) -> ExitRule:
    """On average over the budgets."""

    def accuracy(rule: ExitRule) -> float:
        outcomes = Outcomes.from_answers(*rule.decide(logits)[:2], labels)
        budgets = np.linspace(costs[0], 1, _BUDGETS + 1)[1:]
        exits = (outcomes.exits(within_budget(geometric, outcomes, costs, b)) for b in budgets)
        return float(np.mean([outcomes.correct_at(one).mean() for one in exits]))

    return max(rules, key=accuracy) if rules[1:] else rules[0]


def _fitted_weights(logits: Tensor, targets: Tensor) -> tuple[Mixture, ...]:
    """Each exit's in turn, for the least cross-entropy."""
    if len(logits) < 2:
        return ()
    logits, targets = logits.detach().cpu().float(), targets.cpu()
    usable = logits.isfinite().all(2).all(0)
    # A class that is masked with minus infinity has no weighted sum.
    if not usable.any():
        return ()
    total, weights = logits[0, usable], []
    for own in logits[1:, usable]:
        before, share = _best_mixture(torch.stack([total, own], -1), targets[usable])
        total = before * total + share * own
        weights.append((before, share))
    return tuple(weights)


def _best_mixture(parts: Tensor, targets: Tensor) -> Mixture:
    with torch.inference_mode(False), torch.enable_grad():
        parts, targets, prior = parts.clone(), targets.clone(), parts.new_tensor([0.0, 1.0])
        weights = prior.clone().requires_grad_()
        optimizer = torch.optim.LBFGS([weights], max_iter=15, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            pull = (weights - prior).square().sum() * (_PRIOR_IMAGES / len(targets))
            value = functional.cross_entropy(parts @ weights, targets) + pull
            value.backward()
            return value

        optimizer.step(loss)
    before, own = weights.tolist()
    return before, own
