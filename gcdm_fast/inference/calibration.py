"""Sets exit thresholds on held-out images."""

import warnings
from collections.abc import Sequence
from typing import Literal

import numpy as np

from gcdm_fast import fields
from gcdm_fast.data import ImageLoader
from gcdm_fast.data.sources import without_trained
from gcdm_fast.errors import InputError
from gcdm_fast.inference.guarantee import within_accuracy_drop
from gcdm_fast.inference.label_check import label_problem
from gcdm_fast.inference.outcomes import Loader, Outcomes, labelled_logits
from gcdm_fast.inference.policy import Calibration, ExitPolicy, fingerprint
from gcdm_fast.inference.runtimes import Runtimes
from gcdm_fast.inference.thresholds import FAMILIES, within_budget
from gcdm_fast.models import MultiExitModel, count_macs
from gcdm_fast.ops import decide
from gcdm_fast.ops.decision import SCORES, Score

Method = Literal["geometric", "search"]


def calibrate(
    model: MultiExitModel,
    loader: Loader,
    *,
    budget: float | None = None,
    max_accuracy_drop: float | None = None,
    confidence: float = 0.95,
    method: Method = "geometric",
    score: Score = "margin",
) -> ExitPolicy:
    """Make a policy from (images, labels) batches that training never saw. Give one of:

    Args:
        budget: The mean MACs allowed, as a share of the full model's. It holds on these images.
        max_accuracy_drop: The top-1 accuracy that may be lost against the full fused model, as a
            fraction: 0.005 is half a point. It holds on new images, with `confidence`.

    `method` is "geometric", the paper's exit shares, or "search", which tunes each threshold.
    """
    runtimes = Runtimes(model)
    macs = count_macs(model)
    _check_request(macs, budget, max_accuracy_drop, confidence, method)
    fields.choice("score", score, SCORES)
    sizes: set[tuple[int, int]] = set()
    parts, labels, answers = [], [], []
    for logits, truth in labelled_logits(runtimes, _noting_sizes(_unseen(loader, model), sizes)):
        decision = decide(logits, score)
        parts.append(Outcomes.from_answers(decision.label, decision.confidence, truth))
        labels.append(truth.cpu().numpy())
        answers.append(decision.label[-1].cpu().numpy())
    outcomes = Outcomes.join(parts)
    thresholds = choose_thresholds(
        outcomes,
        macs,
        budget=budget,
        max_accuracy_drop=max_accuracy_drop,
        confidence=confidence,
        method=method,
    )
    exits = outcomes.exits(thresholds)
    if problem := label_problem(np.concatenate(labels), np.concatenate(answers)):
        # Geometric shares for a budget are set without the labels, and so is leaving at the end.
        if (budget is None or method == "search") and exits.min() < model.num_exits - 1:
            raise InputError(problem)
        warnings.warn(problem, stacklevel=2)
    heights, widths = zip(*sizes, strict=True)
    calibration = Calibration(
        method=method,
        images=len(outcomes),
        budget=None if budget is None else float(budget),
        max_accuracy_drop=None if max_accuracy_drop is None else float(max_accuracy_drop),
        confidence=None if max_accuracy_drop is None else float(confidence),
        macs=float(np.take(macs, exits).mean() / macs[-1]),
        accuracy=float(outcomes.correct_at(exits).mean()),
        full_accuracy=float(outcomes.correct[-1].mean()),
        exit_shares=tuple(np.bincount(exits, minlength=len(macs)) / len(outcomes)),
    )
    return ExitPolicy(
        thresholds=tuple(thresholds),
        score=score,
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
    _check_request(macs, budget, max_accuracy_drop, confidence, method)
    if spoiled := np.count_nonzero(np.isnan(outcomes.confidence[-1])):
        raise InputError(f"the logits of {spoiled} of the {len(outcomes)} images are not finite")
    costs = np.divide(macs, macs[-1])
    if max_accuracy_drop is not None:
        return within_accuracy_drop(
            FAMILIES[method], outcomes, costs, max_accuracy_drop, confidence
        )
    return within_budget(FAMILIES[method], outcomes, costs, budget or 0)


def _unseen(loader: Loader, model: MultiExitModel) -> Loader:
    if not isinstance(loader, ImageLoader):
        return loader
    images = without_trained(loader.dataset, model)
    if len(images) == len(loader.dataset):
        return loader
    options = {name: getattr(loader, name) for name in ("batch_size", "workers", "device")}
    return ImageLoader(images, loader.preprocessing, **options)


def _noting_sizes(loader: Loader, sizes: set[tuple[int, int]]) -> Loader:
    for images, labels in loader:
        yield images, labels
        sizes.add((images.shape[-2], images.shape[-1]))


def _check_request(
    macs: Sequence[int], budget: float | None, drop: float | None, confidence: float, method: str
) -> None:
    fields.choice("method", method, FAMILIES)
    if (budget is None) == (drop is None):
        raise InputError("give either a budget or a max_accuracy_drop")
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
