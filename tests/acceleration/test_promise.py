"""The promise, on a population that is known, over many draws of the images."""

import numpy as np
import pytest

from gcdm_fast.acceleration.certification import Trial, Way, in_order, passing
from gcdm_fast.acceleration.request import Request
from gcdm_fast.exits import ExitRule

SECONDS = [[1.0], [0.2, 0.5, 1.05], [0.1, 0.25, 0.5]]
WAYS = [Way(None, ExitRule("alone"), np.array(s), np.array(s)) for s in SECONDS]


def population(count, random):
    """The network; it with two exits; and those at a precision that changes one answer in 70."""
    labels = random.integers(10, size=count)
    own = np.where(random.random(count) < 0.85, labels, (labels + 1) % 10)
    confidence = random.exponential([[2.0], [4.0], [5.0]], (3, count)).astype(np.float32)
    errs = random.random((3, count)) < np.exp(-confidence) * [[0.6], [0.5], [0]]
    answers = np.where(errs, (own + 9) % 10, own)
    rounded = np.where(random.random(count) < 1 / 70, (answers + 9) % 10, answers)
    all_answers = [own[None], answers, rounded]
    regret = [(one != own).astype(np.float32) / 2 for one in all_answers]
    return Trial(labels, all_answers, [confidence[2:], confidence, confidence], regret)


@pytest.mark.parametrize(("drop", "agreement"), [(0.02, None), (None, 0.97)])
def test_it_holds_as_often_as_stated_and_is_not_empty(drop, agreement):
    random, draws = np.random.default_rng(0), 120
    everyone = population(100_000, random)
    request = Request(
        max_accuracy_drop=drop,
        min_agreement=agreement,
        budget=None,
        confidence=0.9,
        rule="auto",
        precision="auto",
    )
    truth = everyone.labels if drop else everyone.own
    losses, seconds = [], []
    for draw in range(draws):
        if draw % 10 == 0:
            order = in_order(WAYS, population(400, random), request, 1500)
        for setting in passing(order, population(1500, random), request)[-1:]:
            after = everyone.at_exits(everyone.answers, setting)
            losses.append(np.mean(everyone.own == truth) - np.mean(after == truth))
            seconds.append(everyone.seconds(WAYS, setting))
    assert np.sum(np.array(losses) > request.drop) <= 0.1 * draws + 2 * np.sqrt(0.09 * draws)
    assert len(seconds) == draws
    assert np.mean(seconds) < 0.45
