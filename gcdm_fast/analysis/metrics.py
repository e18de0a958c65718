"""Measures of one confidence `[N]`. A NaN is the least confident of all."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from gcdm_fast import fields
from gcdm_fast.analysis.intervals import Hits, as_array, checked_hits
from gcdm_fast.errors import InputError

_COVERAGE_POINTS = 50
_MOST_BINS = 10_000


@dataclass(frozen=True)
class Calibration:
    """The expected calibration `error`, and each occupied bin's size and means, from 0 to 1."""

    error: float
    images: list[int]
    confidence: list[float]
    accuracy: list[float]


@dataclass(frozen=True)
class RiskCoverage:
    """The error rate, `risk`, on the most confident `coverage` of the images, from 0 to 1.

    `area` is the mean risk over every count of images, not just the points listed.
    """

    area: float
    coverage: list[float]
    risk: list[float]


def calibration(
    probability: ArrayLike | Tensor, hits: ArrayLike | Tensor, bins: int = 15
) -> Calibration:
    """How far the `probability` of being right is from the rate of `hits`, in equal-width bins."""
    values, right = _paired("probability", probability, hits)
    values = np.where(np.isneginf(values), 0, values)
    if values.min() < 0 or values.max() > 1:
        raise InputError(f"probability must be from 0 to 1, got {values.min()} to {values.max()}")
    bins = fields.integer("bins", bins, _MOST_BINS)
    _, group, images = np.unique(
        np.ceil(values * bins).clip(min=1), return_inverse=True, return_counts=True
    )
    confidence, accuracy = (np.bincount(group, column) / images for column in (values, right))
    error = float(np.average(np.abs(confidence - accuracy), weights=images))
    return Calibration(error, images.tolist(), confidence.tolist(), accuracy.tolist())


def risk_coverage(confidence: ArrayLike | Tensor, hits: ArrayLike | Tensor) -> RiskCoverage:
    """The error rate as ever less confident images are answered. Ties share their errors."""
    values, right = _paired("confidence", confidence, hits)
    _, group, sizes = np.unique(-values, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(group, ~right) / sizes, sizes)
    risk = np.cumsum(errors) / np.arange(1, len(values) + 1)
    counts = np.unique(-(-np.arange(1, _COVERAGE_POINTS + 1) * len(values) // _COVERAGE_POINTS))
    coverage = counts / len(values)
    return RiskCoverage(float(risk.mean()), coverage.tolist(), risk[counts - 1].tolist())


def auroc(higher: ArrayLike | Tensor, lower: ArrayLike | Tensor) -> float | None:
    """The chance that one of `higher` exceeds one of `lower`, a tie counting half.

    None if either is empty.
    """
    above, below = np.sort(_ranked("higher", higher)), np.sort(_ranked("lower", lower))
    if not len(above) or not len(below):
        return None
    passed = np.searchsorted(below, above, "left") + np.searchsorted(below, above, "right")
    return float(passed.mean() / (2 * len(below)))


def _ranked(name: str, confidence: ArrayLike | Tensor) -> NDArray[np.float64]:
    values = as_array(confidence).astype(np.float64)
    if values.ndim != 1:
        raise InputError(f"{name} must have one number for each image, got {list(values.shape)}")
    return np.where(np.isnan(values), -np.inf, values)


def _paired(
    name: str, confidence: ArrayLike | Tensor, hits: ArrayLike | Tensor
) -> tuple[NDArray[np.float64], Hits]:
    values, right = _ranked(name, confidence), checked_hits("hits", hits)
    if len(values) != len(right):
        raise InputError(f"{name} has {len(values)} images, but hits has {len(right)}")
    return values, right
