"""All the analyses of one model's logits."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import Tensor

from gcdm_fast import fields
from gcdm_fast.analysis.accuracy import Anytime, CurvePoint, Trial, check_costs
from gcdm_fast.analysis.belief import BeliefSteps, belief_steps
from gcdm_fast.analysis.chunks import Logits, Samples, Validation
from gcdm_fast.analysis.classes import EarlyWins, early_wins
from gcdm_fast.analysis.diversity import Diversity, exit_diversity
from gcdm_fast.analysis.intervals import Difference, Hits, accuracy_by_exit, differences_by_exit
from gcdm_fast.analysis.rules import RULES
from gcdm_fast.analysis.uncertainty import Quality, uncertainty_quality
from gcdm_fast.errors import InputError
from gcdm_fast.ops.decision import Score


@dataclass(frozen=True)
class RuleResult:
    """By exit: a rule's top-1, and how far CDM leads it. Its budget `curve` needs the MACs."""

    accuracy: list[float]
    cdm_lead: list[Difference]
    curve: list[CurvePoint] | None


@dataclass(frozen=True)
class Analysis:
    """What `analyse` found.

    Attributes:
        validation_images: 0 if each half of the images served as the other's validation data.
        hits: For each rule, booleans `[C, N]` for `paired_difference`. Not in the JSON.
    """

    images: int
    validation_images: int
    ood_images: int
    exits: int
    classes: int
    class_names: list[str] | None
    macs: list[float] | None
    seconds: list[float] | None
    score: Score
    anytime: Anytime
    rules: dict[str, RuleResult]
    diversity: Diversity
    early_wins: EarlyWins
    belief: dict[str, BeliefSteps]
    uncertainty: dict[str, list[Quality]]
    hits: dict[str, Hits] = field(repr=False, compare=False)

    def as_json(self) -> dict[str, Any]:
        numbers = asdict(replace(self, hits={}))
        del numbers["hits"]
        return numbers

    def class_name(self, label: int) -> str:
        return self.class_names[label] if self.class_names else str(label)


def analyse(
    logits: Logits,
    labels: Tensor,
    *,
    validation: Validation | None = None,
    ood_logits: Logits | None = None,
    macs: Sequence[float] | None = None,
    seconds: Sequence[float] | None = None,
    class_names: Sequence[str] | None = None,
    rules: Sequence[str] = RULES,
    score: Score = "margin",
) -> Analysis:
    """Run every analysis on logits `[C, N, K]`, or C tensors `[N, K]`, and labels `[N]`.

    Args:
        validation: Held-out (logits, labels), to fit rules and thresholds on. Without it, every
            second sample is scored with what was fitted on the others, and the reverse.
        ood_logits: Of images from another distribution.
        macs, seconds: What an image costs up to each exit. Without `macs` there are no curves.
        rules: The rivals to try, from `RULES`. "plain" and "cdm" always run.
        score: The confidence by which samples leave under "plain" and "cdm".
    """
    test = Samples.of(logits, labels)
    held_out = test.held_out(validation)
    check_costs(test.exits, macs, seconds)
    names = None if class_names is None else list(fields.names("class_names", class_names))
    if names is not None and len(names) != test.classes:
        raise InputError(f"got {len(names)} class names for {test.classes} classes")
    wanted = [fields.choice("each of rules", name, RULES) for name in fields.names("rules", rules)]
    uncertainty = uncertainty_quality(test.logits, test.labels, ood_logits)
    results: dict[str, RuleResult] = {}
    hits = {}
    for name in dict.fromkeys(["cdm", "plain", *wanted]):
        trial = Trial.of(test, name, held_out, score)
        hits[name] = trial.hits
        results[name] = RuleResult(
            accuracy_by_exit(trial.hits),
            differences_by_exit(hits["cdm"], trial.hits),
            None if macs is None else trial.curve(macs, seconds),
        )
    return Analysis(
        images=len(test),
        validation_images=0 if held_out is None else len(held_out),
        ood_images=0 if ood_logits is None else len(ood_logits[0]),
        exits=test.exits,
        classes=test.classes,
        class_names=names,
        macs=None if macs is None else [float(cost) for cost in macs],
        seconds=None if seconds is None else [float(cost) for cost in seconds],
        score=score,
        anytime=Anytime.of(hits["plain"], hits["cdm"]),
        rules=results,
        diversity=exit_diversity(test.logits, test.labels),
        early_wins=early_wins(test.logits, test.labels),
        belief=belief_steps(test.logits, test.labels),
        uncertainty=uncertainty,
        hits=hits,
    )
