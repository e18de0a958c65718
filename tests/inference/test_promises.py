"""A policy is made, and accepted, only where its promise means something."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import gcdm_fast as gf
from gcdm_fast.inference import Outcomes
from gcdm_fast.inference.calibration import choose_thresholds
from gcdm_fast.inference.label_check import label_problem
from tests.inference.helpers import spreading_policy
from tests.models.helpers import images_for, small_model


def noisy_answers(seed, classes, accuracy, count=2000):
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    wrong = (labels + random.integers(1, classes, count)) % classes
    return labels, np.where(random.random(count) < accuracy, labels, wrong)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("classes", "accuracy"), [(2, 0.7), (10, 0.3), (100, 0.6), (1000, 0.7)])
def test_labels_in_another_order_are_told_from_a_weak_model(seed, classes, accuracy):
    labels, answers = noisy_answers(seed, classes, accuracy)
    assert label_problem(labels, answers) is None
    assert "class order" in label_problem((labels + 1) % classes, answers)


def test_two_swapped_classes_among_ten_are_named():
    labels, answers = noisy_answers(0, 10, 0.9)
    swapped = np.array([0, 1, 2, 7, 4, 5, 6, 3, 8, 9])[labels]
    assert any(
        f"answers {a} where the label is {10 - a}" in label_problem(swapped, answers)
        for a in (3, 7)
    )


def test_no_drop_is_shown_at_chance():
    model = small_model(num_classes=50)
    images = images_for(model, batch=400)
    labels = (gf.decide(model(images)).label[-1] + 1) % 50
    with pytest.raises(ValueError, match="class order"):
        gf.calibrate(model, [(images, labels)], max_accuracy_drop=0.1)
    with pytest.warns(UserWarning, match="class order"):
        assert gf.calibrate(model, [(images, labels)], budget=0.9).calibration.macs <= 0.9


@pytest.mark.parametrize("seed", range(12))
def test_search_finds_a_policy_whenever_the_default_does(seed):
    random = np.random.default_rng(seed)
    ease = random.normal(size=300 + 150 * seed)
    confidence = ease + np.arange(4)[:, None] * 0.3 + random.normal(0, 0.4, (4, len(ease)))
    outcomes = Outcomes(
        confidence.astype(np.float32), confidence + random.normal(size=len(ease)) > 0
    )
    usual, searched = (
        choose_thresholds(outcomes, [1, 2, 3, 4], max_accuracy_drop=0.01, method=method)
        for method in ("geometric", "search")
    )
    assert np.isfinite(searched).any() == np.isfinite(usual).any()


def test_a_policy_is_tied_to_its_preprocessing_and_image_size(tmp_path):
    model = small_model()
    gf.save_policy(spreading_policy(model, images_for(model, batch=12)), tmp_path / "policy.json")
    policy = gf.load_policy(tmp_path / "policy.json")
    with pytest.raises(ValueError, match="images of 16 x 16 pixels, but these have 32 x 24"):
        gf.EarlyExit(model, policy)(torch.zeros(1, 3, 32, 24))
    model.preprocessing = replace(model.preprocessing, mean=(0, 0, 0))
    with pytest.raises(ValueError, match="made for preprocessing with mean"):
        gf.EarlyExit(model, policy)
