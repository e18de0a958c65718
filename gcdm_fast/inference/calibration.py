"""Sets exit thresholds on held-out images."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gcdm_fast import fields
from gcdm_fast.data import ImageLoader
from gcdm_fast.data.sources import without_trained
from gcdm_fast.errors import InputError
from gcdm_fast.exits.choice import most_accurate, own_rule, rules_for
from gcdm_fast.exits.guarantee import fitting_and_testing, within_accuracy_drop
from gcdm_fast.exits.outcomes import Outcomes
from gcdm_fast.exits.policy import Calibration, ExitPolicy, fingerprint, rule_fields
from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.exits.thresholds import FAMILIES, within_budget
from gcdm_fast.inference.fitted import without_fitted
from gcdm_fast.inference.label_check import label_problem
from gcdm_fast.inference.loaders import (
    Loader,
    checked_labels,
    images_and_labels,
    with_multi_exit_model,
)
from gcdm_fast.inference.precision import SAMPLE_SIZE, Request, full_depth_seconds, lower_precisions
from gcdm_fast.inference.runtimes import Runtimes
from gcdm_fast.inference.sample import sample_of
from gcdm_fast.models import MultiExitModel, count_macs
from gcdm_fast.ops.decision import SCORES, Score
from gcdm_fast.row_cache import RowCache

Method = Literal["geometric", "search"]
RuleRequest = Literal["fused", "alone", "fitted", "auto"]

_HALF_A_POINT = 0.005
_MOST_RULE_LOGITS = 2**24


def calibrate(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    budget: float | None = None,
    max_accuracy_drop: float | None = None,
    min_agreement: float | None = None,
    confidence: float = 0.95,
    method: Method = "geometric",
    rule: RuleRequest | None = None,
    score: Score = "margin",
    precision: Request = "float32",
) -> ExitPolicy:
    """Make a policy from (images, labels) batches that training never saw. Give one of:

    Args:
        budget: The mean MACs allowed, as a share of the full model's. It holds on these images.
        max_accuracy_drop: The top-1 accuracy that may be lost against the full model, as a
            fraction: 0.005 is half a point. It holds on new images, with `confidence`.
        min_agreement: The share of new images that must get the full model's answer, likewise.
            The batches then need no labels.

    `rule` is the kind of `ExitRule`, or "auto" for the most accurate. By default, exits that were
    trained together are fused, and others answer alone.

    `method` is "geometric", the paper's exit shares, or "search", which tunes each threshold.

    `precision` may also be "bfloat16", "int8", or "auto" for the fastest that keeps the accuracy,
    or with a budget stays within half a point of float32's. The drop includes what it costs.
    """
    model, loader = with_multi_exit_model(model, loader)
    runtimes = Runtimes(model)
    macs, drop = count_macs(model), drop_for(max_accuracy_drop, min_agreement)
    check_request(macs, budget, drop, confidence, method)
    if rule is not None:
        fields.choice("rule", rule, get_args(RuleRequest))
    fields.choice("score", score, SCORES)
    fields.choice("precision", precision, get_args(Request))
    sizes: set[tuple[int, int]] = set()
    sample, batches = sample_of(
        without_fitted(unseen_in(loader, model), model),
        0 if precision == "float32" else SAMPLE_SIZE,
    )
    rivals = [runtimes, *(lower_precisions(runtimes, sample, precision) if sample else [])]
    chooser = _RuleChooser(model, rule, score, np.divide(macs, macs[-1]), drop is not None)
    exit_rule, measured, full, problem = _measure(
        rivals, _noting_sizes(batches, sizes), chooser, uses_labels=min_agreement is None
    )

    # Each rival is one more chance to pass by luck, so they share what may go wrong.
    each_confidence = 1 - (1 - confidence) / len(rivals) if rivals[1:] else confidence
    fit = partial(_fit, macs, budget, drop, each_confidence, method)
    keeps_full_answer = exit_rule.ends_as(chooser.full_rule, len(macs))
    own = fit(measured[0], None if keeps_full_answer else full)
    if own is None:
        raise InputError(
            f"the rule {exit_rule.kind} cannot be shown to keep the accuracy of the fused model on "
            f'{len(full):,} images; give more images, or `rule` "fused"'
        )
    fits = [own, *(fit(outcomes, full) for outcomes in measured[1:])]
    best = len(rivals) - 1
    if precision == "auto":
        least = own.accuracy - _HALF_A_POINT if drop is None else 0
        # Labels that are not the model's cannot show what a precision costs.
        holding = {
            i: f for i, f in enumerate(fits[: 1 if problem else None]) if f and f.accuracy >= least
        }
        seconds = full_depth_seconds(rivals, sample)
        best = min(holding, key=lambda i: holding[i].macs * seconds[i])
    if (chosen := fits[best]) is None:
        raise InputError(
            f"even with no early exit, {precision} cannot be shown to lose under "
            f"{drop:g} of top-1 on {len(measured[0]):,} images; "
            'give more images, or `precision` "auto"'
        )
    if problem:
        # Geometric shares for a budget are set without the labels, and so is leaving at the end.
        if (budget is None or method == "search") and (best or own.macs < 1):
            raise InputError(problem)
        warnings.warn(problem, stacklevel=2)
    heights, widths = zip(*sizes, strict=True)
    calibration = Calibration(
        method=method,
        images=len(measured[0]),
        budget=None if budget is None else float(budget),
        max_accuracy_drop=None if max_accuracy_drop is None else float(max_accuracy_drop),
        min_agreement=None if min_agreement is None else float(min_agreement),
        confidence=None if drop is None else float(confidence),
        macs=chosen.macs,
        accuracy=chosen.accuracy,
        full_accuracy=float(full.mean()),
        exit_shares=chosen.exit_shares,
    )
    return ExitPolicy(
        thresholds=own.thresholds,
        plan=rivals[best].plan,
        plan_thresholds=chosen.thresholds if best else None,
        **rule_fields(exit_rule),
        model=fingerprint(model),
        preprocessing=model.preprocessing,
        image_sizes=((min(heights), min(widths)), (max(heights), max(widths))),
        calibration=calibration,
    )


def choose_thresholds(
    outcomes: Outcomes,
    macs: Sequence[int],
    *,
    budget: float | None = None,
    max_accuracy_drop: float | None = None,
    confidence: float = 0.95,
    method: Method = "geometric",
) -> list[float]:
    """`calibrate`, for outcomes that are already at hand."""
    check_request(macs, budget, max_accuracy_drop, confidence, method)
    fit = _fit(macs, budget, max_accuracy_drop, confidence, method, outcomes, None)
    assert fit is not None
    return list(fit.thresholds)


class _Fit(NamedTuple):
    """Thresholds, and what they do on the images."""

    thresholds: tuple[float, ...]
    macs: float
    accuracy: float
    exit_shares: tuple[float, ...]


def _fit(
    macs: Sequence[int],
    budget: float | None,
    drop: float | None,
    confidence: float,
    method: Method,
    outcomes: Outcomes,
    baseline: NDArray[np.bool_] | None,
) -> _Fit | None:
    if spoiled := np.count_nonzero(np.isnan(outcomes.confidence[-1])):
        raise InputError(f"the logits of {spoiled} of the {len(outcomes)} images are not finite")
    costs, family = np.divide(macs, macs[-1]), FAMILIES[method]
    thresholds = (
        within_budget(family, outcomes, costs, budget or 0)
        if drop is None
        else within_accuracy_drop(family, outcomes, costs, drop, confidence, baseline)
    )
    if thresholds is None:
        return None
    exits = outcomes.exits(thresholds)
    shares = np.bincount(exits, minlength=len(macs)) / len(outcomes)
    spent, accuracy = np.take(macs, exits).mean() / macs[-1], outcomes.correct_at(exits).mean()
    return _Fit(tuple(thresholds), float(spent), float(accuracy), tuple(shares))


@dataclass
class _RuleChooser:
    model: MultiExitModel
    request: str | None
    score: Score
    costs: NDArray[np.float64]
    is_promising: bool

    @property
    def full_rule(self) -> ExitRule:
        """What gives the full model's answer, which a promise is about."""
        keeps_last = self.request is not None and self.model.config.ends_in_own_answer
        return ExitRule("alone", self.score) if keeps_last else own_rule(self.model, self.score)

    def choose(self, logits: RowCache, labels: Tensor) -> ExitRule:
        """On images that do not then test the promise."""
        if self.request is None:
            return self.full_rule
        rows = np.concatenate(fitting_and_testing(len(labels))[: 1 if self.is_promising else 2])
        rows = rows[: max(_MOST_RULE_LOGITS // logits.shape.numel(), 256)]
        some, labels = logits.take(rows).transpose(0, 1), labels[rows]
        keeps_last = self.model.config.ends_in_own_answer
        rules = rules_for(self.request, some, labels, self.score, keeps_last)
        return most_accurate(rules, some, labels, self.costs)


def _measure(
    rivals: Sequence[Runtimes], loader: Loader, chooser: _RuleChooser, uses_labels: bool
) -> tuple[ExitRule, list[Outcomes], NDArray[np.bool_], str | None]:
    """In one pass over the images: the rule, each rival's outcomes under it, where the full model
    is right, and what is wrong with the labels."""
    given, own = [], []
    with ExitStack() as stack:
        caches = [stack.enter_context(RowCache()) for _ in rivals]
        for images, truth in loader:
            all_logits = [rival.logits(images) for rival in rivals]
            for cache, logits in zip(caches, all_logits, strict=True):
                cache.append(logits.transpose(0, 1))
            own.append(chooser.full_rule.decide(all_logits[0]).label[-1].cpu())
            if uses_labels:
                given.append(checked_labels(truth, len(images), chooser.model.num_classes).cpu())
        if not len(caches[0]):
            raise InputError("the loader gave no images")
        answers, labels = torch.cat(own), torch.cat(given or own)
        rule = chooser.choose(caches[0], labels)
        measured = [_outcomes(cache, rule, labels) for cache in caches]
    problem = label_problem(labels.numpy(), answers.numpy()) if uses_labels else None
    return rule, measured, (answers == labels).numpy(), problem


def _outcomes(logits: RowCache, rule: ExitRule, labels: Tensor) -> Outcomes:
    size = max(2**22 // logits.shape.numel(), 1)
    batches = zip(logits.batches(size), labels.split(size), strict=True)
    return Outcomes.join(
        [Outcomes.from_answers(*rule.decide(z.transpose(0, 1))[:2], y) for z, y in batches]
    )


def drop_for(max_accuracy_drop: float | None, min_agreement: float | None) -> float | None:
    """Agreement is accuracy, with the full model's answers for labels."""
    if min_agreement is None:
        return max_accuracy_drop
    if max_accuracy_drop is not None:
        raise InputError("give `max_accuracy_drop` or `min_agreement`, not both")
    if not 0 < min_agreement <= 1:
        raise InputError(f"`min_agreement` is a fraction, such as 0.98; got {min_agreement}")
    return 1 - min_agreement


def unseen_in(loader: Iterable[Any], model: MultiExitModel) -> Iterable[Any]:
    if not isinstance(loader, ImageLoader):
        return loader
    images = without_trained(loader.dataset, model)
    if len(images) == len(loader.dataset):
        return loader
    options = {name: getattr(loader, name) for name in ("batch_size", "workers", "device")}
    return ImageLoader(images, loader.preprocessing, **options)


def _noting_sizes(loader: Loader, sizes: set[tuple[int, int]]) -> Loader:
    for images, labels in map(images_and_labels, loader):
        yield images, labels
        sizes.add((images.shape[-2], images.shape[-1]))


def check_request(
    macs: Sequence[int], budget: float | None, drop: float | None, confidence: float, method: str
) -> None:
    fields.choice("method", method, FAMILIES)
    if (budget is None) == (drop is None):
        raise InputError("give either a budget or a max_accuracy_drop, or else a min_agreement")
    if budget is not None and not 0 < budget <= 1:
        raise InputError(f"budget is a share of the MACs, above 0 and at most 1; got {budget}")
    if budget is not None and budget < macs[0] / macs[-1]:
        raise InputError(
            f"a budget of {budget} is below the first exit's cost, "
            f"{macs[0] / macs[-1]:.4f} of the full model's MACs"
        )
    if drop is not None and not 0 <= drop < 1:
        raise InputError(f"max_accuracy_drop is a fraction, such as 0.005; got {drop}")
    if not 0.5 <= confidence < 1:
        raise InputError(f"confidence must be at least 0.5 and below 1, got {confidence}")
