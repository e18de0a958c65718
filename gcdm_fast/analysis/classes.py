"""The classes on which an early exit beats the last: the paper's Figure 1a."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gcdm_fast.analysis.chunks import Logits, Samples
from gcdm_fast.analysis.intervals import CONFIDENCE, Difference, accuracy_by_exit, paired_difference
from gcdm_fast.analysis.rules import outcomes_of
from gcdm_fast.exits.outcomes import decide_alone


@dataclass(frozen=True)
class ClassWin:
    """A class, each exit's own top-1 on it, the first best `exit`, and its `gain` over the last.

    The interval is widened for the choice among the early exits, but not among the classes.
    """

    label: int
    images: int
    accuracy: list[float]
    exit: int
    gain: Difference


@dataclass(frozen=True)
class EarlyWins:
    """Of the `classes_present` in the labels, those that an early exit `wins`, the widest first."""

    classes_present: int
    wins: list[ClassWin]


def early_wins(logits: Logits, labels: Tensor) -> EarlyWins:
    """The classes on which some exit alone is strictly more accurate than the last alone."""
    samples = Samples.of(logits, labels)
    hits = outcomes_of(samples, decide_alone).correct
    truth = samples.labels.numpy()
    present, counts = np.unique(truth, return_counts=True)
    by_class = np.split(hits[:, np.argsort(truth)], np.cumsum(counts)[:-1], axis=1)
    wins = []
    for label, own in zip(present.tolist(), by_class, strict=True):
        accuracy = accuracy_by_exit(own)
        best = int(np.argmax(accuracy))
        if accuracy[best] > accuracy[-1]:
            confidence = 1 - (1 - CONFIDENCE) / (samples.exits - 1)
            gain = paired_difference(own[best], own[-1], confidence)
            wins.append(ClassWin(label, own.shape[1], accuracy, best, gain))
    return EarlyWins(len(present), sorted(wins, key=lambda win: -win.gain.points))
