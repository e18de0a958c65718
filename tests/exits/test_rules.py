import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gcdm_fast as gf
from gcdm_fast.exits.choice import rules_for
from gcdm_fast.row_cache import RowCache
from tests.models.helpers import images_for, small_model
from tests.ops.helpers import random_logits


@settings(max_examples=20)
@given(
    st.integers(1, 5),
    st.integers(2, 30),
    st.integers(0, 99),
    st.sampled_from(["fused", "alone", "fitted"]),
)
def test_any_rule_can_end_in_the_last_exits_own_answer(exits, classes, seed, kind):
    logits = random_logits(exits, 40, classes, seed=seed)
    (rule,) = rules_for(kind, logits, logits[-1].argmax(-1), "margin", keeps_last=True)
    label = rule.decide(logits).label
    assert torch.equal(label[[0, -1]], logits.argmax(-1)[[0, -1]])


def test_each_kind_is_its_formula():
    logits = random_logits(3, 50, 6)
    assert torch.equal(gf.ExitRule("alone").decide(logits).label, logits.argmax(-1))
    torch.testing.assert_close(gf.ExitRule(alone_from=3).decide(logits), gf.decide(logits))
    fitted = gf.ExitRule("fitted", weights=[(0.5, 2), (-1, 1)]).decide(logits)
    assert torch.equal(fitted.label[2], (logits[2] - 0.5 * logits[0] - 2 * logits[1]).argmax(-1))


def test_fitting_ignores_an_exit_that_is_noise():
    labels = torch.arange(600) % 5
    logits = random_logits(2, 600, 5, scale=1)
    logits[0, torch.arange(600), labels] += 2
    (((before, own),),) = (
        rule.weights for rule in rules_for("fitted", logits, labels, "margin", False)
    )
    assert before > 1.2
    assert abs(own) < 0.2


@pytest.mark.parametrize("rule", ["fused", "alone", "fitted", "auto"])
def test_calibration_with_no_labels_promises_the_backbones_answer(rule, tmp_path):
    torch.manual_seed(0)
    model = gf.attach_exits(timm.create_model("test_resnet"), ["layer2"], image_size=32).eval()
    images = images_for(model, 60)
    policy = gf.calibrate(model, images.split(25), min_agreement=0.999, rule=rule)
    gf.save_policy(policy, tmp_path / "policy.json")
    assert gf.load_policy(tmp_path / "policy.json") == policy
    assert torch.equal(gf.EarlyExit(model, policy)(images).label, model(images)[-1].argmax(-1))


def test_mistakes():
    with pytest.raises(ValueError, match='only a "fitted" rule has weights'):
        gf.ExitRule("alone", weights=[(1, 1)])
    model = small_model()
    with pytest.raises(ValueError, match="have no labels"):
        gf.calibrate(model, [images_for(model)], max_accuracy_drop=0.1)
    with pytest.raises(ValueError, match="rule must be one of"):
        gf.calibrate(model, [], budget=0.9, rule="best")


@settings(max_examples=20)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.sampled_from([1, 100, 10**6]))
def test_a_row_cache_gives_its_rows_back_from_memory_or_disk(counts, limit):
    rows = random_logits(sum(counts) + 1, 2, 3)
    with RowCache(memory_limit=limit) as cache:
        for part in rows.split([1, *counts]):
            cache.append(part)
            assert torch.equal(cache.take([0]), rows[:1])
        assert torch.equal(torch.cat([*cache.batches(4)]), rows)
