"""Picks the fastest setting that keeps the promise, and makes the result of it."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from gcdm_fast.acceleration.certification import Setting, Trial, Way, in_order, on_budget, passing
from gcdm_fast.acceleration.checks import check_answers
from gcdm_fast.acceleration.images import NO_LABEL, Batch, Kept
from gcdm_fast.acceleration.request import Request
from gcdm_fast.acceleration.result import Accelerated
from gcdm_fast.acceleration.summary import Summary, worst_class
from gcdm_fast.acceleration.timing import seconds_of
from gcdm_fast.errors import InputError
from gcdm_fast.exits.policy import Calibration, ExitPolicy, fingerprint, rule_fields
from gcdm_fast.exits.thresholds import never
from gcdm_fast.inference.runtimes.interface import Prediction

_MORE = 4
_MOST_TIMED_IMAGES, _TIMED_SECONDS = 256, 0.5


def conclude(
    ways: Sequence[Way],
    choosing: Kept,
    testing: Iterable[Batch] | None,
    request: Request,
    batch_size: int,
    notes: Sequence[str],
) -> Accelerated:
    chosen_on = Trial.of(ways, choosing)
    check_answers(chosen_on, relies_on_labels=False)
    trial = chosen_on if testing is None else Trial.of(ways, testing)
    if request.needs_labels and NO_LABEL in trial.labels:
        raise InputError("`max_accuracy_drop` needs a label for every held-out image")
    # Names in another order than the network's would make every later answer wrong.
    has_names = ways[0].runtimes.model.class_names is not None and NO_LABEL not in trial.labels
    check_answers(trial, request.needs_labels or has_names)
    plain, hoped = Setting(0, never(len(ways[0].seconds))), None
    if request.budget is None:
        order = in_order(ways, chosen_on, request, len(trial))
        held = [plain, *passing(order, trial, request)]
        hoped = [plain, *passing(order, trial, request, _MORE)][-1]
    else:
        held = on_budget(ways, trial, request.budget)
    best, way = held[-1], ways[held[-1].way]
    model = way.runtimes.model
    # Where the lower precision cannot run, these keep the same promise.
    unrounded = [
        s for s in held if ways[s.way].runtimes.model is model and not ways[s.way].runtimes.plan
    ]
    policy = ExitPolicy(
        thresholds=tuple(unrounded[-1].thresholds if unrounded else never(model.num_exits)),
        plan=way.runtimes.plan,
        plan_thresholds=tuple(best.thresholds) if way.runtimes.plan else None,
        **rule_fields(way.rule),
        model=fingerprint(model),
        preprocessing=model.preprocessing,
        image_sizes=(model.config.image_size,) * 2,
        calibration=_calibration(way, best, trial, request),
    )
    if model.num_exits == 1 < max(len(other.seconds) for other in ways):
        notes = [*notes, "No exit could be shown both to save time and to keep the promise."]
    before, after = _timed(ways, [plain, best], choosing, batch_size)
    gain = trial.seconds(ways, best) / trial.seconds(ways, hoped or best)
    truth = trial.own if NO_LABEL in trial.labels else trial.labels
    answers, is_labelled = trial.at_exits(trial.answers, best), truth is trial.labels
    worst, loss = worst_class(truth, trial.own, answers, model.class_names)
    assert policy.calibration is not None
    summary = Summary(
        images=len(trial),
        batch_size=batch_size,
        seconds_before=before,
        seconds_after=after,
        agreement=1 - trial.changed(best),
        accuracy_before=float(np.mean(trial.own == truth)) if is_labelled else None,
        accuracy_after=float(np.mean(answers == truth)) if is_labelled else None,
        precision=policy.precision,
        rule=way.rule.kind,
        exits=_exit_names(way),
        exit_shares=policy.calibration.exit_shares,
        worst_class=worst,
        worst_class_loss=loss,
        speed_up_with_more_images=None if hoped is None else gain * before / after,
        promise=_promise(request),
        notes=tuple(notes),
    )
    return Accelerated(model, policy, summary)


def _calibration(way: Way, setting: Setting, trial: Trial, request: Request) -> Calibration:
    exits, truth = trial.exits(setting), trial.labels if request.needs_labels else trial.own
    return Calibration(
        method="equal risk",
        images=len(trial),
        budget=request.budget,
        max_accuracy_drop=request.max_accuracy_drop,
        min_agreement=request.min_agreement,
        confidence=None if request.drop is None else request.confidence,
        macs=float(way.macs[exits].mean() / way.macs[-1]),
        accuracy=float(np.mean(trial.at_exits(trial.answers, setting) == truth)),
        full_accuracy=float(np.mean(trial.own == truth)),
        exit_shares=tuple(np.bincount(exits, minlength=len(way.macs)) / len(trial)),
    )


def _timed(
    ways: Sequence[Way], settings: Sequence[Setting], images: Kept, batch_size: int
) -> list[float]:
    """Each one's seconds for an image, over enough real ones that their exits average out."""
    count = min(max(int(_TIMED_SECONDS / ways[0].seconds[-1]), 32), _MOST_TIMED_IMAGES)
    sample = images.spread(max(count // batch_size, 1) * min(batch_size, 16 * _MOST_TIMED_IMAGES))

    def run(setting: Setting) -> Prediction:
        way = ways[setting.way]
        for batch in sample.split(batch_size):
            runtime, prepared = way.runtimes.prepare(batch)
            result = runtime.run(prepared, setting.thresholds, way.rule)
        return result

    sample = sample.to(ways[0].runtimes.device)
    return [float(s) / len(sample) for s in seconds_of([partial(run, one) for one in settings])]


def _exit_names(way: Way) -> tuple[str, ...]:
    early = len(way.seconds) - 1
    names = getattr(way.runtimes.model.config, "exits", [f"exit {i + 1}" for i in range(early)])
    return tuple(names[:early])


def _promise(request: Request) -> str:
    if request.budget is not None:
        return (
            f"These images cost at most {request.budget:.0%} of the MACs. No accuracy is promised."
        )
    sure = f"With {100 * request.confidence:g}% confidence, on new images like these,"
    if request.max_accuracy_drop is not None:
        return f"{sure} top-1 falls by at most {100 * request.max_accuracy_drop:g} in 100."
    assert request.min_agreement is not None
    return f"{sure} at least {100 * request.min_agreement:g}% get the network's own answer."
