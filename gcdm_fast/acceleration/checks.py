"""Noticing images and labels on which a promise would mean nothing."""

import numpy as np
from torch import Tensor

from gcdm_fast.acceleration.certification import Trial
from gcdm_fast.data import Preprocessing
from gcdm_fast.errors import InputError
from gcdm_fast.inference.label_check import label_problem
from gcdm_fast.models import MultiExitModel

# No normalised image comes near it.
_LARGEST_NORMALISED = 30
_SLACK = 8


def check_range(model: MultiExitModel, images: Tensor, stated: Preprocessing | None) -> None:
    """A network of the user's own may take any range, unless they say which."""
    largest = float(images.abs().max())
    if stated is not None:
        limit = _SLACK * max(
            max(abs(m), abs(1 - m)) / s for m, s in zip(stated.mean, stated.std, strict=True)
        )
    else:
        limit = _LARGEST_NORMALISED if model.config.is_buildable else np.inf
    if largest > limit:
        raise InputError(
            f"the images reach {largest:.0f}, so they look unnormalised. Scale them as in the "
            "network's training, or if it takes such values, give a `preprocessing` that says so"
        )


def check_answers(trial: Trial, relies_on_labels: bool) -> None:
    if len(np.unique(trial.own)) == 1:
        raise InputError(
            f"the network answers {trial.own[0]} for every image. Check that they are scaled as "
            "in its training, and that they are of several classes"
        )
    if relies_on_labels and (problem := label_problem(trial.labels, trial.own)):
        raise InputError(
            f"{problem}, that its class names are too, "
            "and that the images are scaled as in its training"
        )
