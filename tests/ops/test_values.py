"""Ordinary input: golden values, and every size regime and dtype against float64."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gcdm_fast as gf
from tests.ops.helpers import (
    GOLDEN,
    OPS,
    assert_close,
    assert_decides_as_float64,
    check,
    random_logits,
)

SHAPES = [
    *[(3, 19, classes) for classes in (1, 2, 7, 15, 17, 33)],
    *[(3, 5, classes) for classes in (16, 64, 100, 128, 132, 1000, 1025)],
    *[(2, 2, classes) for classes in (4096, 21843)],
    (2, 1, 65537),
    *[(exits, 2, 10) for exits in (1, 2, 24, 64)],
    # Enough samples for several threads, blocks, and few lanes to a sample.
    (2, 150, 12),
]


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: str(len(case["logits"])))
def test_golden(backend, case):
    logits = torch.tensor(case["logits"], device=backend.device, requires_grad=True)
    target = torch.tensor(case["target"], device=backend.device)
    on = {"backend": backend.name}
    assert_close(gf.fuse(logits, **on).evidence, case["fused_evidence"])
    assert_close(gf.evidential_loss(logits, target, **on), case["evidential_loss"])
    losses = {"js_loss": gf.js_loss(logits, **on), "gcdm_loss": gf.gcdm_loss(logits, target, **on)}
    for name, loss in losses.items():
        assert_close(loss, case[name])
        assert_close(torch.autograd.grad(loss, logits)[0], case[f"{name}_grad"])
    weights = [0.9] * (len(logits) - 1) + [1.0]
    imagenet = gf.gcdm_loss(logits, target, 0.1, kind="ce", exit_weights=weights, **on)
    assert_close(imagenet, case["gcdm_loss_imagenet"])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("op", ["opinion", "fuse", "gcdm_loss"])
def test_sizes(backend, op, shape):
    # With one class the loss is zero, which leaves only an absolute error.
    check(op, random_logits(*shape), backend, slack=1e-7 if shape[-1] == 1 else 0)


@pytest.mark.parametrize("shape", [(3, 19, 7), (3, 3, 100), (2, 2, 4099)], ids=str)
@pytest.mark.parametrize("op", ["fuse_step", "js_loss", "evidential_loss"])
def test_sizes_of_ops_that_share_a_kernel(backend, op, shape):
    check(op, random_logits(*shape), backend)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_decide(backend, shape):
    assert_decides_as_float64(random_logits(*shape), backend)


@pytest.mark.parametrize("classes", [1, 2, 17, 100, 4099])
def test_softmax_score(backend, classes):
    assert_decides_as_float64(random_logits(3, 4, classes), backend, "softmax")


def test_softmax_score_is_the_log_odds_of_the_top_class():
    logits = random_logits(3, 4, 10).double()
    probability = gf.fuse(logits).evidence.softmax(-1).amax(-1)
    assert_close(gf.decide(logits, "softmax").confidence, probability.logit(), 1e-10)


@pytest.mark.parametrize("classes", [20, 4099])
@pytest.mark.parametrize("score", ["margin", "softmax"])
def test_decide_step_equals_decide(backend, score, classes):
    logits = random_logits(3, 4, classes).to(backend.device)
    whole = gf.decide(logits, score, backend=backend.name)
    fused = None
    for index, exit_logits in enumerate(logits):
        fused, decision = gf.decide_step(fused, exit_logits, score, backend=backend.name)
        torch.testing.assert_close(tuple(decision), tuple(field[index] for field in whole))
    assert_close(fused, gf.fuse(logits.double()).evidence[-1].cpu())


@pytest.mark.parametrize("classes", [40, 9000])
def test_a_tie_goes_to_the_lowest_index(backend, classes):
    logits = torch.zeros(2, 2, classes, device=backend.device)
    logits[:, 0, [classes - 1, classes // 2, 5]] = 4.0
    decision = gf.decide(logits, backend=backend.name)
    assert decision.label.tolist() == [[5, 0], [5, 0]]
    assert not decision.confidence.any()


@pytest.mark.parametrize("classes", [21, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_half_precision(backend, op, dtype, classes):
    check(op, random_logits(2, 3, classes).to(dtype), backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_precision_value_is_read_and_written_exactly(backend, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(16, -1)
    values = values.to(backend.device)
    tame = values.nan_to_num(0, 0, 0).clamp(-6e4, 6e4)
    evidence = gf.fuse_step(None, tame, backend=backend.name).evidence
    expected = torch.nn.functional.softplus(tame.double()).float()
    torch.testing.assert_close(evidence, expected, rtol=2e-5, atol=1e-37)

    # Softplus has a slope of 1 here, so the gradient is the upstream one, rounded.
    logits = torch.full_like(values, 50.0).requires_grad_()
    upstream = tame.float() * (1 + random_logits(*tame.shape, scale=0.01).to(tame.device))
    upstream[upstream.abs() < 1e-37] = 0
    gf.fuse_step(None, logits, backend=backend.name).evidence.backward(upstream)
    assert torch.equal(logits.grad, upstream.to(dtype))


@pytest.mark.parametrize("shape", [(9,), (4, 9), (2, 3, 2, 9)], ids=str)
def test_opinion_takes_any_leading_dimensions(backend, shape):
    check("opinion", random_logits(*shape), backend)


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 9), st.integers(2, 140)),
    scale=st.floats(0.1, 8),
    seed=st.integers(0, 1000),
)
def test_properties_of_fusion(backend, shape, scale, seed):
    logits = random_logits(*shape, scale=scale, seed=seed).to(backend.device)
    on = {"backend": backend.name}
    belief, uncertainty = gf.opinion(logits, **on)
    torch.testing.assert_close(belief.sum(-1) + uncertainty, torch.ones_like(uncertainty))

    fused = gf.fuse(logits, **on)
    assert (fused.evidence >= 0).all()
    assert_close(fused.evidence, gf.fuse(logits.double()).evidence.cpu())
    # No class, sample or later exit is special.
    assert_close(gf.fuse(logits.flip(-1), **on).evidence.flip(-1), fused.evidence.cpu())
    assert_close(gf.fuse(logits[:1, -1:], **on).evidence, fused.evidence[:1, -1:].cpu())
    assert torch.equal(gf.decide(logits, **on).label, fused.evidence.argmax(-1))
