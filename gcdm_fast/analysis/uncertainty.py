"""Whether the fused confidences are any use, beside each exit's plain softmax."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gcdm_fast.analysis.chunks import Logits, Samples
from gcdm_fast.analysis.intervals import Hits
from gcdm_fast.analysis.metrics import Calibration, RiskCoverage, auroc, calibration, risk_coverage
from gcdm_fast.exits.outcomes import Outcomes
from gcdm_fast.ops import decide, fuse, reference


class Signal(NamedTuple):
    """A confidence's name for people, and how it becomes a probability, if it can."""

    title: str
    probability: Callable[[Tensor], Tensor] | None


SIGNALS = {
    "softmax": Signal("Plain softmax", Tensor.sigmoid),
    "fused_uncertainty": Signal("Fused uncertainty", lambda negated: 1 + negated),
    "fused_margin": Signal("Fused margin", None),
    "fused_softmax": Signal("Fused softmax", Tensor.sigmoid),
    "fused_dirichlet": Signal("Fused Dirichlet", Tensor.clone),
}


@dataclass(frozen=True)
class Quality:
    """Of one confidence at one exit.

    Attributes:
        calibration: None for the margin, which is not a probability.
        wrong_auroc: How well it tells right answers from wrong; None if there is only one kind.
        ood_auroc: How well it tells these images from the others; None without others.
    """

    calibration: Calibration | None
    risk_coverage: RiskCoverage
    wrong_auroc: float | None
    ood_auroc: float | None


def uncertainty_quality(
    logits: Logits, labels: Tensor, ood_logits: Logits | None = None
) -> dict[str, list[Quality]]:
    """The quality of five confidences, by exit. `ood_logits` are of out-of-distribution images.

    "softmax" is the exit's own top probability, judged on its own answers. The others are judged
    on the fused answers: with fused evidence e and strength S, "fused_uncertainty" is 1 - K / S,
    "fused_margin" the margin, "fused_softmax" max softmax(e), "fused_dirichlet" max (e + 1) / S.
    """
    samples = Samples.of(logits, labels)
    unknown: list[Tensor | None] = [None] * len(SIGNALS)
    if ood_logits is not None:
        others = samples.companion("ood_logits", Samples.unlabelled(ood_logits))
        unknown = list(others.map(_signals)[2:])
    own_label, fused_label, *confidences = samples.map(_signals)
    own_hits = Outcomes.from_answers(own_label, confidences[0], samples.labels).correct
    fused_hits = Outcomes.from_answers(fused_label, confidences[2], samples.labels).correct
    results = {}
    for (name, signal), known, other in zip(SIGNALS.items(), confidences, unknown, strict=True):
        hits = own_hits if name == "softmax" else fused_hits
        results[name] = [
            _quality(signal, known[index], hits[index], None if other is None else other[index])
            for index in range(samples.exits)
        ]
    return results


def _signals(logits: Tensor, labels: Tensor) -> list[Tensor]:
    """The plain and the fused label, then `SIGNALS` in forms that do not round to a tie at 1."""
    own_label, own_log_odds = reference.decide(logits, softmax_score=True)
    label, margin, uncertainty = decide(logits)
    log_odds = decide(logits, "softmax").confidence
    expected = (fuse(logits).evidence.amax(-1) + 1) * uncertainty / logits.shape[-1]
    return [own_label, label, own_log_odds, -uncertainty, margin, log_odds, expected]


def _quality(signal: Signal, confidence: Tensor, hits: Hits, ood: Tensor | None) -> Quality:
    values, probability = confidence.numpy(), signal.probability
    return Quality(
        calibration(probability(confidence).clamp(0, 1), hits) if probability else None,
        risk_coverage(values, hits),
        auroc(values[hits], values[~hits]),
        None if ood is None else auroc(values, ood),
    )
