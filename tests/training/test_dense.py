import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gcdm_fast.models import with_collaboration
from gcdm_fast.training.dense import DenseNetwork
from gcdm_fast.training.dense.convolution import convolve
from gcdm_fast.training.dense.features import Feature, Store
from gcdm_fast.training.dense.norm import normalize, normalize_backward
from tests.models.helpers import FAMILIES, images_for, small_model
from tests.models.test_stages import architectures
from tests.training.helpers import needs_gpu


def outcome(model, network, images):
    """The logits, gradients and statistics after one pass."""
    model.train().zero_grad()
    logits = network(images)
    logits.float().sin().sum().backward()
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in model.parameters()]
    return logits.detach().clone(), grads, [buffer.clone() for buffer in model.buffers()]


def relative_error(tensors, expected):
    flat, wanted = (torch.cat([t.flatten() for t in part]) for part in (tensors, expected))
    return (flat - wanted).norm() / wanted.norm()


@settings(max_examples=20)
@given(architectures())
def test_any_architecture_gives_what_autograd_gives(architecture):
    family, fields = architecture
    model = small_model(family, **fields).double()
    twin, images = copy.deepcopy(model), images_for(model, batch=8).double()
    assert DenseNetwork.suits(twin)
    torch.testing.assert_close(
        outcome(twin, DenseNetwork(twin, torch.float64), images), outcome(model, model, images)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_about_as_exact_as_autocast(family):
    model = small_model(family, head_channels=64)
    images = images_for(model, batch=32)
    exact = outcome(model, model, images)[1]
    by_autocast = outcome(model, torch.autocast("cpu", torch.bfloat16)(model), images)[1]
    ours = outcome(model, DenseNetwork(model, torch.bfloat16), images)[1]
    assert relative_error(ours, exact) < 1.5 * relative_error(by_autocast, exact)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (4, 4), (5, 8), (7, 7)])
def test_wide_strided_convolutions_add_to_their_part_of_a_store(size):
    """With small integers, bfloat16 is exact."""
    torch.manual_seed(0)
    conv = nn.Conv2d(64, 64, 3, stride=2, padding=1, bias=False)
    conv.weight.data = torch.randint(-1, 2, conv.weight.shape).float()
    store = Store(torch.randint(-1, 2, (2, *size, 70)).bfloat16())
    store.grad = torch.ones_like(store.values)
    inputs = store.values.float().requires_grad_()
    expected = conv(inputs[..., :64].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    grad = torch.randint(-1, 2, expected.shape).float()
    expected.backward(grad)
    result, backward = convolve(Feature(store, 64), conv.requires_grad_(False))
    backward(grad.bfloat16(), gradients := {})
    assert torch.equal(result.float(), expected)
    assert torch.equal(store.grad.float(), inputs.grad + 1)
    assert torch.equal(gradients[conv.weight].float(), conv.weight.grad)


@settings(max_examples=30)
@given(
    st.integers(2, 40), st.sampled_from([1, 6, 32]), st.integers(1, 40), st.sampled_from([0, 300])
)
def test_batch_norm_at_any_width_and_far_from_zero(images, positions, channels, offset):
    torch.manual_seed(0)
    rows = torch.randn(images * positions, channels) + offset
    norm, grad = nn.BatchNorm2d(channels), torch.randn_like(rows)
    nn.init.normal_(norm.weight)
    exact, inputs = copy.deepcopy(norm).double(), rows.double().requires_grad_()
    expected = exact(inputs[..., None, None]).flatten(1)
    expected.backward(grad.double())
    with torch.no_grad():
        result, statistics = normalize(rows, norm)
        grads = normalize_backward(grad, rows, norm, statistics)
    torch.testing.assert_close(
        [result, *grads, norm.running_var],
        [expected, inputs.grad, exact.weight.grad, exact.bias.grad, exact.running_var],
        rtol=1e-2 if offset else 1e-4,
        atol=1e-2 if offset else 1e-4,
        check_dtype=False,
    )


def test_a_second_backward_is_an_error_and_not_zero():
    model = small_model().train()
    total = DenseNetwork(model, torch.float32)(images_for(model)).sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="runs only once"):
        total.backward()


def test_a_changed_model_is_left_to_autograd():
    replaced, hooked, frozen = (small_model() for _ in range(3))
    replaced.stages[0].head.pool.first.relu = nn.GELU()
    hooked.stages[0].register_forward_hook(print)
    frozen.stages[0].requires_grad_(False)
    changed = [replaced, hooked, frozen, with_collaboration(small_model())]
    assert not any(map(DenseNetwork.suits, changed))


@needs_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_graphs_replay_on_new_images_and_weights(family):
    model = small_model(family).double().cuda()
    twin = copy.deepcopy(model)
    graphed = DenseNetwork(twin, torch.float64, graphs=True)
    for _ in range(3):
        images = torch.randn(8, *model.input_shape, dtype=torch.float64, device="cuda")
        torch.testing.assert_close(outcome(twin, graphed, images), outcome(model, model, images))
        for parameter in (*model.parameters(), *twin.parameters()):
            parameter.data.mul_(0.9)
