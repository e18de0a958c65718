import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import gcdm_fast as gf
from gcdm_fast.exits import thresholds
from gcdm_fast.exits.guarantee import drop_is_below
from gcdm_fast.inference import Outcomes, budget_curve, choose_thresholds
from tests.models.helpers import images_for, small_model

MACS = [20, 45, 70, 100]
COSTS = np.divide(MACS, 100)
each_method = pytest.mark.parametrize("method", ["geometric", "search"])


def draw(samples, seed):
    """Later exits are better, easy samples are easy for all, and confidence is a noisy guide."""
    generator = np.random.default_rng(seed)
    noise = 0.4 * generator.normal(size=(4, samples)) + generator.normal(size=samples)
    merit = noise + np.array([[0], [0.3], [0.5], [0.6]])
    confidence = np.exp(merit + 0.5 * generator.normal(size=merit.shape))
    return Outcomes(confidence.astype(np.float32), merit > 0)


def test_geometric_shares_by_hand():
    confidence = np.array([[7, 1, 6, 2, 5, 3, 4], [9, 1, 9, 8, 9, 2, 9], [0] * 7], dtype=np.float32)
    outcomes = Outcomes(confidence, confidence > 0)
    # Shares of 4 : 2 : 1. Exit 1 takes 7, 6, 5 and 4; of the rest, exit 2 takes 8 and 2.
    chosen = thresholds.geometric(outcomes, np.ones(3), np.log(0.5))
    assert chosen == [3.5, 1.5]
    assert outcomes.exits(chosen).tolist() == [0, 2, 0, 1, 0, 1, 0]


def test_neighbouring_floats_are_still_told_apart():
    confidence = np.array([[1, np.nextafter(np.float32(1), np.float32(2))], [0, 0]], np.float32)
    outcomes = Outcomes(confidence, confidence > 0)
    assert outcomes.exits(thresholds.geometric(outcomes, np.ones(2), 0)).tolist() == [1, 0]


@each_method
@settings(max_examples=25)
@given(st.integers(1, 300), st.floats(0.2, 1), st.sampled_from([0, 1, 6]), st.integers(0, 99))
def test_the_budget_holds_even_with_ties(method, samples, budget, digits, seed):
    drawn = draw(samples, seed)
    outcomes = Outcomes(drawn.confidence.round(digits) * (seed % 5 > 0), drawn.correct)
    chosen = choose_thresholds(outcomes, MACS, budget=budget, method=method)
    assert COSTS[outcomes.exits(chosen)].mean() <= budget + 1e-12


@pytest.mark.parametrize("budget", [0.2, 0.21, 0.5, 0.99, 1])
def test_geometric_shares_spend_the_budget(budget):
    outcomes = draw(2000, 0)
    chosen = choose_thresholds(outcomes, MACS, budget=budget)
    assert COSTS[outcomes.exits(chosen)].mean() == pytest.approx(budget, abs=1e-3)


def test_the_search_passes_over_a_useless_exit():
    outcomes, new = draw(4000, 0), draw(20_000, 1)
    for sample in (outcomes, new):
        sample.correct[1] = False
    accuracy = {}
    for method in ("geometric", "search"):
        chosen = choose_thresholds(outcomes, MACS, budget=0.5, method=method)
        accuracy[method] = new.correct_at(new.exits(chosen)).mean()
    assert accuracy["search"] > accuracy["geometric"] + 0.05


@each_method
def test_an_accuracy_drop_holds_on_new_data_over_many_resamples(method):
    population, resamples, drop, confidence = draw(100_000, 1000), 120, 0.02, 0.8
    drops, costs = [], []
    for seed in range(resamples):
        chosen = choose_thresholds(
            draw(1000, seed), MACS, max_accuracy_drop=drop, confidence=confidence, method=method
        )
        exits = population.exits(chosen)
        drops.append(population.correct[-1].mean() - population.correct_at(exits).mean())
        costs.append(COSTS[exits].mean())
    assert np.mean(np.array(drops) > drop) <= 1 - confidence
    # Never leaving early would hold too.
    assert np.mean(costs) < 0.8


@pytest.mark.parametrize("samples", [100, 400, 1500])
@pytest.mark.parametrize("gain_rate", [0, 0.002, 0.03])
def test_the_exact_error_rate_of_the_drop_test(samples, gain_rate):
    drop = 0.01
    rates = [drop + gain_rate, gain_rate, 1 - drop - 2 * gain_rate]
    counts = [
        (lost, gained)
        for lost in range(min(samples // 2, 120))
        for gained in range(samples // 2)[:120]
    ]
    passing = [(*c, samples - sum(c)) for c in counts if drop_is_below(drop, *c, samples, 0.95)]
    assert stats.multinomial.pmf(passing, samples, rates).sum() <= 0.05


def test_too_few_images_to_show_anything_give_no_early_exit():
    assert choose_thresholds(draw(50, 0), MACS, max_accuracy_drop=0.001) == [np.inf] * 3


def test_the_curve():
    outcomes = draw(4001, 0)
    for curve in (budget_curve(outcomes, MACS), budget_curve(outcomes, MACS, draw(4000, 1))):
        assert [point.ratio for point in curve] == pytest.approx(np.arange(1, 40) / 20)
        for point in curve:
            shares = point.ratio ** np.arange(4)
            assert point.macs == pytest.approx(shares @ MACS / shares.sum(), abs=1.5)
        assert curve[0].accuracy == pytest.approx(100 * outcomes.correct[0].mean(), abs=1)
        assert curve[0].accuracy + 10 < min(point.accuracy for point in curve[19:])


def test_unfused_outcomes_are_each_exits_own():
    logits = torch.tensor([[[9.0, 0]], [[0, 0.1]]])
    assert Outcomes.from_logits(logits, torch.tensor([0])).correct.tolist() == [[True], [True]]
    alone = Outcomes.from_logits(logits, torch.tensor([0]), fused=False)
    assert alone.correct.tolist() == [[True], [False]]


def test_the_policy_reports_what_the_engine_then_does():
    model = small_model()
    images, labels = images_for(model, 60), torch.arange(60) % model.num_classes
    policy = gf.calibrate(model, zip(images.split(16), labels.split(16), strict=True), budget=0.7)
    result, macs = gf.EarlyExit(model, policy)(images), torch.tensor(gf.count_macs(model))
    report = policy.calibration
    assert report.macs == pytest.approx((macs[result.exit].sum() / 60 / macs[-1]).item())
    assert report.macs <= 0.7
    assert report.accuracy == pytest.approx((result.label == labels).sum().item() / 60)
    assert report.exit_shares == pytest.approx((result.exit.bincount() / 60).tolist())


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({}, "either a budget or"),
        ({"budget": 0.5, "max_accuracy_drop": 0.1}, "either a budget or"),
        ({"budget": 50}, "at most 1; got 50"),
        ({"budget": 0.01}, "below the first exit's cost"),
        ({"max_accuracy_drop": -0.1}, "fraction.*got -0.1"),
        ({"max_accuracy_drop": 0.1, "confidence": 95}, "confidence.*got 95"),
        ({"budget": 0.9, "method": "best"}, "method.*got 'best'"),
        ({"budget": 0.9, "score": "entropy"}, "score.*got 'entropy'"),
        ({"budget": 0.9}, "gave no images"),
    ],
)
def test_mistakes(request_, message):
    with pytest.raises(ValueError, match=message):
        gf.calibrate(small_model(), [], **request_)


def test_images_with_a_nan_are_refused():
    model = small_model()
    with pytest.raises(ValueError, match="2 of the 2 images are not finite"):
        gf.calibrate(model, [(images_for(model) * torch.nan, torch.tensor([0, 1]))], budget=0.9)
