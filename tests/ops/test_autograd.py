"""The ways that autograd can be driven."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import gcdm_fast as gf
from tests.ops.helpers import OPS, assert_close, random_logits

each_op = pytest.mark.parametrize("op", ["opinion", "fuse", "fuse_step", "gcdm_loss"])


def scalar(op, logits, backend="auto"):
    return sum(output.sin().sum() for output in OPS[op](logits, backend=backend))


@pytest.fixture
def logits(named_backend):
    return random_logits(3, 2, 6).to(named_backend.device).requires_grad_()


@pytest.mark.parametrize("op", OPS)
def test_the_reference_passes_gradcheck(op):
    logits = random_logits(3, 2, 4).double().requires_grad_()
    assert torch.autograd.gradcheck(partial(OPS[op], backend="reference"), logits)


@each_op
def test_backward_twice_changes_nothing(named_backend, logits, op):
    outputs = OPS[op](logits, backend=named_backend.name)
    before = [tensor.detach().clone() for tensor in (logits, *outputs)]
    total = sum(output.square().sum() for output in outputs)
    (once,) = torch.autograd.grad(total, logits, retain_graph=True)
    (scaled,) = torch.autograd.grad(4 * total, logits)
    assert torch.equal(scaled, 4 * once)
    assert all(torch.equal(*pair) for pair in zip(before, (logits, *outputs), strict=True))


def test_two_losses_on_the_same_logits(named_backend, logits):
    def gradient(values, backend):
        total = scalar("js_loss", values, backend) + 3 * scalar("gcdm_loss", values, backend)
        return torch.autograd.grad(total, logits)[0]

    assert_close(gradient(logits, named_backend.name), gradient(logits.double(), "reference"))


@each_op
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(named_backend, logits, op, mode):
    with mode():
        untracked = scalar(op, logits, named_backend.name)
    assert not untracked.requires_grad
    assert untracked == scalar(op, logits, named_backend.name)


@each_op
def test_only_one_exit_requires_a_gradient(named_backend, logits, op):
    exits = [logits[0].detach(), logits[1], logits[2].detach()]
    (actual,) = torch.autograd.grad(scalar(op, exits, named_backend.name), logits)
    (expected,) = torch.autograd.grad(scalar(op, logits.double()), logits)
    assert_close(actual[1], expected[1])


def test_decisions_have_no_gradient(backend):
    logits = random_logits(2, 2, 6).to(backend.device).requires_grad_()
    evidence, decision = gf.decide_step(logits[0].abs(), logits[1], backend=backend.name)
    results = (evidence, *decision, *gf.decide(logits, backend=backend.name))
    assert not any(result.requires_grad for result in results)


@each_op
def test_second_derivatives(named_backend, logits, op):
    def curvature(values, backend):
        # One tensor as two exits must not count twice.
        total = scalar(op, [values[0], values[1], values[0]], backend)
        (gradient,) = torch.autograd.grad(total, logits, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), logits)[0]

    expected = curvature(logits.double(), "reference")
    assert_close(curvature(logits, named_backend.name), expected, 1e-4)


@each_op
def test_func_transforms_and_forward_mode(op):
    batch = random_logits(2, 3, 2, 6)
    function = partial(scalar, op)
    exact = torch.stack([torch.func.grad(function)(one) for one in batch.double()])
    assert_close(torch.vmap(torch.func.grad(function))(batch), exact)
    with forward_ad.dual_level():
        result = function(forward_ad.make_dual(batch[0], batch[1]))
        slope = forward_ad.unpack_dual(result).tangent
    assert_close(slope, (exact[0] * batch[1]).sum(), 1e-4)


def test_a_named_backend_names_the_way_out_of_a_transform(named_backend, logits):
    with pytest.raises(RuntimeError, match='backend="auto" or "reference"'):
        torch.func.grad(partial(scalar, "fuse", backend=named_backend.name))(logits)


def test_a_vectorised_jacobian():
    logits = random_logits(2, 2, 3)
    jacobian = partial(torch.autograd.functional.jacobian, lambda x: gf.fuse(x).evidence)
    assert_close(jacobian(logits, vectorize=True), jacobian(logits.double()))


@each_op
def test_activation_checkpointing(named_backend, logits, op):
    function = partial(scalar, op, backend=named_backend.name)
    total = torch.utils.checkpoint.checkpoint(function, logits, use_reentrant=False)
    gradients = [torch.autograd.grad(t, logits)[0] for t in (total, function(logits))]
    assert torch.equal(*gradients)


@each_op
def test_a_gradient_of_zeros_that_has_no_memory(named_backend, logits, op):
    output = OPS[op](logits, backend=named_backend.name)[0]
    assert not torch.autograd.grad(output.sgn().sum(), logits)[0].any()


def test_a_gradient_that_wraps_its_values():
    logits = random_logits(3, 2, 6).requires_grad_()
    evidence = gf.fuse(logits).evidence
    upstream = torch.ones_like(evidence)
    (expected,) = torch.autograd.grad(evidence, logits, upstream, retain_graph=True)
    (actual,) = torch.autograd.grad(evidence, logits, TwoTensor(upstream, upstream))
    assert_close(actual.a, expected)


def test_a_parameter_as_logits():
    parameter = torch.nn.Parameter(random_logits(3, 2, 6))
    (actual,) = torch.autograd.grad(scalar("gcdm_loss", parameter), parameter)
    assert_close(actual, torch.autograd.grad(scalar("gcdm_loss", parameter.double()), parameter)[0])


@pytest.mark.parametrize(("op", "large_tensors"), [("fuse", 2), ("gcdm_loss", 1)])
def test_backward_saves_no_large_intermediate(op, large_tensors):
    logits = random_logits(4, 3, 500).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        OPS[op](logits, backend="auto")
    sizes = sorted(tensor.numel() for tensor in saved)
    assert sizes[-large_tensors:] == [logits.numel()] * large_tensors
    assert sum(sizes[:-large_tensors]) < 20 * 4 * 3
