"""Sets exit thresholds on held-out images."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from gcdm_fast import fields
from gcdm_fast.data import ImageLoader
from gcdm_fast.data.sources import without_trained
from gcdm_fast.errors import InputError
from gcdm_fast.inference.guarantee import within_accuracy_drop
from gcdm_fast.inference.label_check import label_problem
from gcdm_fast.inference.outcomes import Loader, Outcomes, checked_labels
from gcdm_fast.inference.policy import Calibration, ExitPolicy, fingerprint
from gcdm_fast.inference.precision import SAMPLE_SIZE, Request, full_depth_seconds, lower_precisions
from gcdm_fast.inference.runtimes import Runtimes
from gcdm_fast.inference.sample import sample_of
from gcdm_fast.inference.thresholds import FAMILIES, within_budget
from gcdm_fast.models import MultiExitModel, count_macs
from gcdm_fast.ops import decide
from gcdm_fast.ops.decision import SCORES, Score

Method = Literal["geometric", "search"]

_HALF_A_POINT = 0.005


def calibrate(
    model: MultiExitModel,
    loader: Loader,
    *,
    budget: float | None = None,
    max_accuracy_drop: float | None = None,
    confidence: float = 0.95,
    method: Method = "geometric",
    score: Score = "margin",
    precision: Request = "float32",
) -> ExitPolicy:
    """Make a policy from (images, labels) batches that training never saw. Give one of:

    Args:
        budget: The mean MACs allowed, as a share of the full model's. It holds on these images.
        max_accuracy_drop: The top-1 accuracy that may be lost against the full fused model, as a
            fraction: 0.005 is half a point. It holds on new images, with `confidence`.

    `method` is "geometric", the paper's exit shares, or "search", which tunes each threshold.

    `precision` may also be "bfloat16", "int8", or "auto" for the fastest that keeps the accuracy,
    or with a budget stays within half a point of float32's. The drop includes what it costs.
    """
    runtimes = Runtimes(model)
    macs = count_macs(model)
    _check_request(macs, budget, max_accuracy_drop, confidence, method)
    fields.choice("score", score, SCORES)
    fields.choice("precision", precision, get_args(Request))
    sizes: set[tuple[int, int]] = set()
    sample, batches = sample_of(
        _unseen(loader, model), 0 if precision == "float32" else SAMPLE_SIZE
    )
    rivals = [runtimes, *(lower_precisions(runtimes, sample, precision) if sample else [])]
    measured, problem = _measure(rivals, _noting_sizes(batches, sizes), score)

    # Each rival is one more chance to pass by luck, so they share what may go wrong.
    each_confidence = 1 - (1 - confidence) / len(rivals) if rivals[1:] else confidence
    fit = partial(_fit, macs, budget, max_accuracy_drop, each_confidence, method)
    own = fit(measured[0], None)
    assert own is not None
    fits = [own, *(fit(outcomes, measured[0].correct[-1]) for outcomes in measured[1:])]
    best = len(rivals) - 1
    if precision == "auto":
        least = own.accuracy - _HALF_A_POINT if max_accuracy_drop is None else 0
        # Labels that are not the model's cannot show what a precision costs.
        holding = {
            i: f for i, f in enumerate(fits[: 1 if problem else None]) if f and f.accuracy >= least
        }
        seconds = full_depth_seconds(rivals, sample)
        best = min(holding, key=lambda i: holding[i].macs * seconds[i])
    if (chosen := fits[best]) is None:
        raise InputError(
            f"even with no early exit, {precision} cannot be shown to lose under "
            f"{max_accuracy_drop} of top-1 on {len(measured[0]):,} images; "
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
        confidence=None if max_accuracy_drop is None else float(confidence),
        macs=chosen.macs,
        accuracy=chosen.accuracy,
        full_accuracy=float(measured[0].correct[-1].mean()),
        exit_shares=chosen.exit_shares,
    )
    return ExitPolicy(
        thresholds=own.thresholds,
        plan=rivals[best].plan,
        plan_thresholds=chosen.thresholds if best else None,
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


def _measure(
    rivals: Sequence[Runtimes], loader: Loader, score: Score
) -> tuple[list[Outcomes], str | None]:
    """Each rival's outcomes in one pass over the images, and what is wrong with the labels."""
    parts: list[list[Outcomes]] = [[] for _ in rivals]
    labels, answers = [], []
    for images, truth in loader:
        decisions = [decide(rival.logits(images), score) for rival in rivals]
        truth = checked_labels(truth, len(images), rivals[0].model.num_classes)
        for own, decision in zip(parts, decisions, strict=True):
            own.append(Outcomes.from_answers(decision.label, decision.confidence, truth))
        labels.append(truth.cpu().numpy())
        answers.append(decisions[0].label[-1].cpu().numpy())
    if not sum(map(len, labels)):
        raise InputError("the loader gave no images")
    return [*map(Outcomes.join, parts)], label_problem(*map(np.concatenate, (labels, answers)))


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
