"""The difference between two accuracies on the same images, and how sure it is."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from gcdm_fast.errors import InputError

Hits = NDArray[np.bool_]
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    """In points of top-1, with its interval. `won` and `lost` count the images that differ."""

    points: float
    low: float
    high: float
    won: int
    lost: int
    verdict: Literal["better", "worse", "within noise"]


def paired_difference(
    hits: ArrayLike | Tensor, baseline_hits: ArrayLike | Tensor, confidence: float = CONFIDENCE
) -> Difference:
    """The accuracy of `hits` less that of `baseline_hits`: booleans `[N]`, for the same images.

    The interval is Bonett and Price's adjusted Wald interval for paired proportions. It covers
    the choice of test images, and not the luck of training.
    """
    ours, theirs = checked_hits("hits", hits), checked_hits("baseline_hits", baseline_hits)
    if len(ours) != len(theirs):
        raise InputError(f"the hits must be of the same images, got {len(ours)} and {len(theirs)}")
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, got {confidence}")
    won, lost = int(np.count_nonzero(ours & ~theirs)), int(np.count_nonzero(theirs & ~ours))
    observed = (won - lost) / len(ours)
    # One more win and one more loss keep the interval honest when few images differ.
    padded = len(ours) + 2
    centre = (won - lost) / padded
    spread = math.sqrt(((won + lost + 2) / padded - centre**2) / padded)
    reach = NormalDist().inv_cdf((1 + confidence) / 2) * spread
    low, high = max(min(centre - reach, observed), -1), min(max(centre + reach, observed), 1)
    return Difference(
        100 * observed,
        100.0 * low,
        100.0 * high,
        won,
        lost,
        "better" if low > 0 else "worse" if high < 0 else "within noise",
    )


def differences_by_exit(hits: Hits, baseline_hits: Hits) -> list[Difference]:
    return [paired_difference(*pair) for pair in zip(hits, baseline_hits, strict=True)]


def accuracy_by_exit(hits: Hits) -> list[float]:
    return [100 * int(np.count_nonzero(row)) / len(row) for row in hits]


def as_array(values: ArrayLike | Tensor) -> np.ndarray:
    return np.asarray(values.detach().cpu().double() if isinstance(values, Tensor) else values)


def checked_hits(name: str, hits: ArrayLike | Tensor) -> Hits:
    values = as_array(hits)
    if values.ndim != 1 or not len(values):
        raise InputError(f"{name} must have one entry for each image, got {list(values.shape)}")
    if values.dtype != bool and not np.isin(values, (0, 1)).all():
        raise InputError(f"{name} must be booleans, such as `predicted == labels`")
    return values.astype(bool, copy=False)
