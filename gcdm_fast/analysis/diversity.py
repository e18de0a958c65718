"""How differently the exits err: the paper's Table 3 and Figure 1b."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gcdm_fast.analysis.chunks import Logits, Samples
from gcdm_fast.analysis.rules import answers_of
from gcdm_fast.exits.outcomes import Outcomes, decide_alone


@dataclass(frozen=True)
class Pairwise:
    """A measure for each pair of exits `[C][C]`, and its `mean` over pairs of different exits.

    None stands where it is undefined, as is the correlation with an exit that is always right.
    """

    mean: float | None
    matrix: list[list[float | None]]


@dataclass(frozen=True)
class Diversity:
    """Lower is more diverse, but for the variance.

    Attributes:
        correlation, q_statistic: Of being right, from -1 to 1.
        kohavi_wolpert: The mean over images of p(1 - p), p being the share of exits that are right.
        agreement: The share of images to which two exits give the same label.
        shared_hits: Of the images that the row's exit gets right, the share that the column's does.
    """

    correlation: Pairwise
    q_statistic: Pairwise
    kohavi_wolpert: float
    agreement: Pairwise
    shared_hits: Pairwise


def exit_diversity(logits: Logits, labels: Tensor) -> Diversity:
    """The diversity of the exits' own answers. One with a NaN is wrong, and agrees with none."""
    samples = Samples.of(logits, labels)
    label, confidence = answers_of(samples, decide_alone)
    right = Outcomes.from_answers(label, confidence, samples.labels).correct.astype(np.float64)
    wrong = 1 - right
    both, only_row, neither = right @ right.T, right @ wrong.T, wrong @ wrong.T
    alike, unlike = both * neither, only_row * only_row.T
    spread = right.sum(1) * wrong.sum(1)
    answers = np.where(confidence.isnan().numpy(), np.nan, label.numpy())
    same_label = np.stack([(answers == row).sum(1) for row in answers])
    share_right = right.mean(0)
    return Diversity(
        correlation=_pairwise(alike - unlike, np.sqrt(np.outer(spread, spread))),
        q_statistic=_pairwise(alike - unlike, alike + unlike),
        kohavi_wolpert=float(np.mean(share_right * (1 - share_right))),
        agreement=_pairwise(same_label, np.full(same_label.shape, float(len(samples)))),
        shared_hits=_pairwise(both, both + only_row),
    )


def _pairwise(numerator: NDArray[np.float64], denominator: NDArray[np.float64]) -> Pairwise:
    defined = denominator > 0
    values = numerator / np.where(defined, denominator, 1)
    between = values[defined & ~np.eye(len(values), dtype=bool)]
    matrix = np.ma.masked_array(values, ~defined).tolist()
    return Pairwise(float(between.mean()) if len(between) else None, matrix)
