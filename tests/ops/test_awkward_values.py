"""Extreme, masked and non-finite logits."""

import math
from functools import partial

import pytest
import torch

import gcdm_fast as gf
from tests.ops.helpers import (
    OPS,
    assert_close,
    assert_decides_as_float64,
    assert_matches_float64,
    check,
    labels_for,
    random_logits,
    values_and_gradient,
)


def one_confident_logit():
    logits = random_logits(3, 2, 10, scale=1)
    logits[1, 0, 4] = 60
    return logits


def masked(first_unmasked):
    logits = random_logits(3, 2, 20)
    logits[..., :first_unmasked] = -math.inf
    return logits


EXTREMES = {
    "one of 60": one_confident_logit(),
    "120 against 130": torch.tensor([[[120.0, 0.0]], [[130.0, 0.0]]]),
    "1e4": 1e4 * random_logits(3, 4, 10).sign() + random_logits(3, 4, 10, seed=2),
    "near -20": random_logits(3, 4, 20, scale=1) - 20,
    "near -50": random_logits(3, 4, 20, scale=1) - 50,
    "some masked": masked(5),
    "all but the last masked": masked(19),
    "all masked": masked(20),
}


@pytest.mark.parametrize("case", EXTREMES)
@pytest.mark.parametrize("op", OPS)
def test_extremes(backend, op, case):
    # Where the exits agree to below float32's range, the JS term has only an absolute error.
    agree = case.startswith(("120", "near"))
    check(op, EXTREMES[case], backend, slack=1e-6 if agree and op == "js_loss" else 1e-30)


@pytest.mark.parametrize("case", EXTREMES)
def test_extreme_decisions(backend, case):
    assert_decides_as_float64(EXTREMES[case], backend)


def test_huge_evidence_does_not_overflow(backend):
    if backend.name == "reference":
        pytest.skip("autograd squares the strength")
    check("fuse", 1e20 * random_logits(3, 2, 10).abs(), backend, slack=1e-20)


def test_low_temperature(backend):
    op = partial(OPS["js_loss"], temperatures=(0.05,))
    assert_matches_float64(op, random_logits(3, 8, 20), backend, is_loss=True)


@pytest.mark.parametrize("op", OPS)
def test_masked_classes_get_exactly_no_gradient(backend, op):
    *_, gradient = values_and_gradient(OPS[op], masked(5), backend.name, backend.device)
    assert not gradient[..., :5].any()


def test_masked_classes_have_exactly_no_evidence(backend):
    evidence = gf.fuse(masked(5).to(backend.device), backend=backend.name).evidence
    assert not evidence[..., :5].any()
    assert evidence[..., 5:].all()


def test_a_long_constant_row_sums_accurately(backend):
    check("gcdm_loss", torch.full((2, 1, 65537), 0.3) + torch.eye(2, 65537)[:, None], backend)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("spoiled_exit", [0, 1, 2])
def test_a_non_finite_logit_spoils_only_its_sample(backend, value, spoiled_exit):
    clean = random_logits(3, 6, 20).to(backend.device)
    logits = clean.clone()
    logits[spoiled_exit, 1, 18] = value
    on = {"backend": backend.name}
    others = [0, 2, 3, 4, 5]
    for score in ("margin", "softmax"):
        decision, expected = gf.decide(logits, score, **on), gf.decide(clean, score, **on)
        assert not decision.confidence[spoiled_exit:, 1].isfinite().any()
        assert ((decision.label >= 0) & (decision.label < 20)).all()
        for field, clean_field in zip(decision, expected, strict=True):
            assert torch.equal(field[:, others], clean_field[:, others])
            assert torch.equal(field[:spoiled_exit], clean_field[:spoiled_exit])

    for op in ("js_loss", "evidential_loss", "gcdm_loss"):
        unreduced = partial(OPS[op], reduction="none")
        loss, gradient = values_and_gradient(unreduced, logits, backend.name)
        clean_loss, clean_gradient = values_and_gradient(unreduced, clean, backend.name)
        assert not loss[min(spoiled_exit, len(loss) - 1), 1].isfinite()
        assert torch.equal(loss[:, others], clean_loss[:, others])
        assert torch.equal(gradient[:, others], clean_gradient[:, others])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_nearly_equal_exits_in_half_precision(backend, dtype):
    logits = (random_logits(1, 4, 100) + random_logits(3, 4, 100, scale=0.02, seed=1)).to(dtype)
    exact_logits = logits.double().requires_grad_()
    exact = gf.js_loss(exact_logits)
    (65536 * exact).backward()

    logits = logits.to(backend.device).requires_grad_()
    with torch.autocast(backend.device, dtype):
        loss = gf.js_loss(logits, backend=backend.name)
    (65536 * loss).backward()
    assert loss.dtype == torch.float32
    assert abs(loss.item() - exact.item()) < 1e-6
    assert_close(logits.grad, exact_logits.grad, tolerance=torch.finfo(dtype).eps / 2)


def test_js_of_equal_exits_is_tiny_and_never_negative(backend):
    logits = random_logits(1, 32, 8) + random_logits(2, 32, 8, scale=1e-5, seed=1)
    js = gf.js_loss(logits.to(backend.device), reduction="none", backend=backend.name)
    assert ((js >= 0) & (js < 1e-6)).all()


def test_an_empty_batch(backend):
    logits = torch.empty(3, 0, 5, device=backend.device, requires_grad=True)
    on = {"backend": backend.name}
    assert gf.opinion(logits, **on).belief.shape == (3, 0, 5)
    assert gf.decide(logits, **on).label.shape == (3, 0)
    assert gf.decide_step(logits[0], logits[1], **on)[0].shape == (0, 5)
    assert gf.js_loss(logits, reduction="none", **on).shape == (2, 0)
    loss = gf.gcdm_loss(logits, labels_for(logits), **on)
    assert loss.isnan()
    (loss + gf.fuse(logits, **on).evidence.sum()).backward()
    assert logits.grad.shape == (3, 0, 5)
