"""The losses' options, labels and parts, and that a model learns from them."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gcdm_fast as gf
from tests.ops.helpers import (
    OPS,
    assert_close,
    assert_matches_float64,
    labels_for,
    random_logits,
    values_and_gradient,
)
from tests.threads import using_threads

OPTIONS = [
    {"kind": "ce", "label_smoothing": 0.1},
    {"kind": "softmax", "label_smoothing": 0.3, "exit_weights": [0.5, 0.0, 2.0]},
    {"kind": "mse", "label_smoothing": 0.1, "js_weight": 1.0},
    {"js_weight": 0},
    {"detach_teacher": True},
    {"temperatures": (1.0,)},
    {"temperatures": 0.5},
    {"temperatures": (2.0, 1.0, 1.0)},
    {"temperatures": (0.125, 0.25, 0.5, 0.7, 2.0, 3.0, 4.0, 8.0)},
    {"reduction": "none"},
    {"reduction": "sum"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_gcdm_options(backend, options):
    op = partial(OPS["gcdm_loss"], **options)
    assert_matches_float64(op, random_logits(3, 5, 20), backend, is_loss=True)


@pytest.mark.parametrize(
    "options",
    [{"detach_teacher": True}, {"reduction": "none"}, {"temperatures": (4.0, 2.0, 0.3)}],
    ids=str,
)
def test_js_options(backend, options):
    op = partial(OPS["js_loss"], **options)
    assert_matches_float64(op, random_logits(3, 5, 20), backend, is_loss=True)


def test_the_reference_is_the_documented_expression():
    logits = random_logits(3, 4, 6).double()
    target = labels_for(logits)
    e = F.softplus(logits)
    strength = e.sum(-1, keepdim=True) + 6
    q, p = e.softmax(-1), (e + 1) / strength
    y = F.one_hot(target, 6).double() * 0.8 + 0.2 / 6
    ce = torch.stack([F.cross_entropy(x, target, reduction="none", label_smoothing=0.2) for x in e])
    expected = {
        "ce": ce,
        "softmax": ce + (q * (1 - q) / (strength + 1)).mean(-1),
        "mse": ((e / strength - y) ** 2 + p * (1 - p) / (strength + 1)).sum(-1),
    }
    for kind, terms in expected.items():
        actual = gf.evidential_loss(logits, target, kind, label_smoothing=0.2, reduction="none")
        assert_close(actual, terms, 1e-12)

    p, q = (e[:-1] / 3).softmax(-1), (e[-1] / 3).softmax(-1)
    m = (p + q) / 2
    js = (p * (p / m).log() + q * (q / m).log()).sum(-1) / 2
    assert_close(gf.js_loss(logits, [3.0], reduction="none"), js, 1e-12)


def test_only_a_detached_teacher_gets_no_gradient(backend):
    for detach in (False, True):
        op = partial(OPS["js_loss"], detach_teacher=detach)
        _, gradient = values_and_gradient(op, random_logits(2, 2, 5), backend.name, backend.device)
        assert gradient[-1].any() != detach


def test_one_exit_has_no_js(backend):
    logits = random_logits(1, 2, 5).to(backend.device).requires_grad_()
    loss = gf.js_loss(logits, backend=backend.name)
    assert loss == 0
    assert not torch.autograd.grad(loss, logits)[0].any()
    assert gf.js_loss(logits, reduction="none", backend=backend.name).shape == (0, 2)


def test_ignored_samples_drop_out_even_with_nan(backend):
    logits = random_logits(3, 6, 20).to(backend.device)
    logits[:, 4] = math.nan
    logits.requires_grad_()
    target = torch.tensor([1, -100, 3, 19, -100, 0], device=backend.device)
    kept = target != -100
    actual = gf.gcdm_loss(logits, target, return_parts=True, backend=backend.name)
    expected = gf.gcdm_loss(logits[:, kept].double(), target[kept], return_parts=True)
    for part, expected_part in zip(actual, expected, strict=True):
        assert_close(part, expected_part)
    gradient, expected_gradient = (
        torch.autograd.grad(p.total, logits)[0] for p in (actual, expected)
    )
    assert_close(gradient, expected_gradient)
    assert not gradient[:, ~kept].any()


def test_a_batch_of_ignored_samples_acts_as_in_torch(backend):
    logits = random_logits(2, 2, 5).to(backend.device).requires_grad_()
    loss = gf.gcdm_loss(logits, torch.full((2,), -100, device=backend.device), backend=backend.name)
    assert loss.isnan()
    assert not torch.autograd.grad(loss, logits)[0].any()


@pytest.mark.parametrize("label", [5, -1, 2**32 + 1])
def test_a_label_out_of_range(backend, label, monkeypatch):
    if backend.device != "cpu":
        pytest.skip("an assertion ends the process's use of its GPU, so test_gpu.py starts one")
    if backend.name == "triton":
        from triton.runtime.interpreter import interpreter_builder as builder

        monkeypatch.setattr(builder, "options", replace(builder.options, debug=True))
    call = partial(gf.gcdm_loss, random_logits(2, 2, 5), backend=backend.name)
    assert call(torch.tensor([4, -100])).isfinite()
    error = IndexError if backend.raises_on_bad_label else Exception
    with pytest.raises(error, match=f"(?i)target ({label} )?is out of bounds"):
        call(torch.tensor([0, label]))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_parts(backend, reduction):
    logits = random_logits(3, 4, 10).to(backend.device).requires_grad_()
    target = labels_for(logits)
    on = {"reduction": reduction, "backend": backend.name}
    total, evidential, js = gf.gcdm_loss(logits, target, return_parts=True, **on)
    assert [part.requires_grad for part in (total, evidential, js)] == [True, False, False]
    assert_close(evidential, gf.evidential_loss(logits.double(), target, reduction=reduction))
    assert_close(js, gf.js_loss(logits.double(), reduction=reduction))
    assert_close(total.sum(), evidential.sum() + js.sum() / 2)


def test_other_forms_of_labels_and_weights(named_backend):
    logits = random_logits(2, 4, 10).to(named_backend.device)
    target = labels_for(logits)
    loss = partial(gf.evidential_loss, logits, backend=named_backend.name)
    expected = loss(target, exit_weights=[0.5, 1.0])
    assert loss(target.to(torch.uint8), exit_weights=(0.5, 1)) == expected
    assert loss(target.repeat_interleave(2)[::2], exit_weights=torch.tensor([0.5, 1])) == expected


def test_the_module_passes_on_its_options():
    logits = random_logits(2, 4, 10)
    options = {"js_weight": 0.3, "kind": "ce", "exit_weights": [0.9, 1.0]}
    module = gf.GCDMLoss(**options)
    assert module(logits, labels_for(logits)) == gf.gcdm_loss(logits, labels_for(logits), **options)
    assert "kind='ce'" in repr(module)


def test_results_repeat_bit_for_bit_on_any_thread_count(backend):
    logits = random_logits(*((2, 20, 40) if backend.is_emulated else (5, 333, 100)))
    threads = torch.get_num_threads()
    runs = []
    for count in (threads, threads) if backend.name == "reference" else (1, 3):
        with using_threads(count):
            runs.append(values_and_gradient(OPS["gcdm_loss"], logits, backend.name, backend.device))
    assert all(torch.equal(*pair) for pair in zip(*runs, strict=True))


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.tuples(st.integers(2, 3), st.integers(1, 9), st.integers(2, 70)),
    scale=st.floats(0.1, 30),
    temperature=st.floats(0.1, 5),
    seed=st.integers(0, 1000),
)
def test_js_is_bounded_and_symmetric(backend, shape, scale, temperature, seed):
    logits = random_logits(*shape, scale=scale, seed=seed).to(backend.device)
    js = partial(gf.js_loss, temperatures=temperature, reduction="none", backend=backend.name)
    terms = js(logits)
    assert ((terms >= 0) & (terms <= math.log(2) + 1e-6)).all()
    torch.testing.assert_close(js(logits.flip(0))[0], terms[0], atol=1e-6, rtol=1e-5)


def train_on_clusters(backend, device):
    """The losses, and the final fused accuracy, of a three-exit network on 100 classes."""
    torch.manual_seed(0)
    target = torch.arange(100).repeat(8)
    inputs = (torch.randn(100, 32)[target] + 0.7 * torch.randn(800, 32)).to(device)
    target = target.to(device)
    bodies = [torch.nn.Sequential(torch.nn.Linear(n, 48), torch.nn.ReLU()) for n in (32, 48, 48)]
    heads = [torch.nn.Linear(48, 100) for _ in bodies]
    optimizer = torch.optim.Adam(torch.nn.ModuleList(bodies + heads).to(device).parameters(), 0.01)

    def exits(features):
        return [head(features := body(features)) for body, head in zip(bodies, heads, strict=True)]

    criterion, losses = gf.GCDMLoss(backend=backend), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append(criterion(exits(inputs[:600]), target[:600]))
        losses[-1].backward()
        optimizer.step()
    hits = gf.decide(exits(inputs[600:])).label[-1] == target[600:]
    return torch.stack(losses).detach(), hits.float().mean().item()


def test_the_kernel_and_the_reference_learn_alike(named_backend):
    if named_backend.is_emulated:
        pytest.skip("too slow in the interpreter")
    losses, accuracy = train_on_clusters(named_backend.name, named_backend.device)
    reference_losses, reference_accuracy = train_on_clusters("reference", named_backend.device)
    assert_close(losses, reference_losses, tolerance=0.01)
    assert accuracy > 0.85
    assert accuracy == pytest.approx(reference_accuracy, abs=0.02)
