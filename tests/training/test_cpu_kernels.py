"""The CPU's training kernels against autograd in float64."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gcdm_fast.ops.backends import _native
from gcdm_fast.training.dense import DenseNetwork, cpu
from gcdm_fast.training.dense.features import Feature, Store
from gcdm_fast.training.dense.gradients import Gradients
from gcdm_fast.training.dense.layout import Layout
from tests.models.helpers import images_for, small_model
from tests.models.test_stages import architectures
from tests.threads import using_threads
from tests.training.helpers import outcome, relative_error

each_build = pytest.mark.parametrize(
    ("kernels", "dtype"),
    [
        pytest.param(kernels, dtype, id=f"{name}-{dtype}")
        for dtype in (torch.float32, torch.bfloat16)
        for name, kernels in _native.training_kernels(dtype == torch.bfloat16).items()
    ],
)
sizes = st.tuples(st.integers(1, 12), st.integers(1, 12))


def interleaved(batch, kernels, dtype):
    """As the first channels of a store whose others must not be read."""
    values = Layout(len(batch), kernels.lanes, None).interleaved(batch.detach().to(dtype))
    unwritten = torch.full_like(values[..., : kernels.lanes], torch.nan)
    return torch.cat([values, unwritten], -1)[..., : values.shape[-1]]


def small_integers(*shape):
    return torch.randint(-1, 2, shape).double().requires_grad_()


@each_build
@settings(max_examples=40)
@given(
    samples=st.integers(1, 70),
    size=sizes,
    channels=st.tuples(st.integers(1, 27), st.integers(1, 27)),
    side=st.sampled_from([1, 3, 7]),
    stride=st.integers(1, 2),
    thread_count=st.sampled_from([1, 2, 3, 4]),
)
def test_any_convolution_and_its_gradients_are_exact_on_integers(
    kernels, dtype, samples, size, channels, side, stride, thread_count
):
    torch.manual_seed(0)
    inputs, weight = (
        small_integers(samples, channels[0], *size),
        small_integers(*channels[::-1], side, side),
    )
    expected = nn.functional.conv2d(inputs, weight, None, stride, side // 2)
    expected.backward(grad := small_integers(*expected.shape))
    source, upstream = (interleaved(x, kernels, dtype) for x in (inputs, grad))
    result, total = torch.empty_like(upstream), source.clone()
    packed = weight.detach().float().permute(0, 2, 3, 1).contiguous()
    weight_grad = torch.empty_like(packed)
    forward, backward = cpu.convolution_taps(size, side, stride)
    with using_threads(thread_count):
        kernels.convolve(source, packed, *forward, result)
        kernels.convolve(upstream, packed, *backward, total, transposed=True, adds=True)
        kernels.weight_gradient(source, upstream, forward.table, weight_grad)
    assert torch.equal(result, interleaved(expected, kernels, dtype))
    assert torch.equal(total, interleaved(inputs + inputs.grad, kernels, dtype))
    assert torch.equal(weight_grad.permute(0, 3, 1, 2).double(), weight.grad)


@each_build
@settings(max_examples=25)
@given(st.integers(3, 70), sizes, st.integers(1, 9), st.sampled_from([0, 100]), st.integers(1, 3))
def test_batch_norm_on_any_batch_and_far_from_zero(
    kernels, dtype, samples, size, channels, offset, thread_count
):
    torch.manual_seed(0)
    conv, norm = nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels)
    nn.init.dirac_(conv.weight)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    exact = copy.deepcopy(nn.Sequential(conv, norm, nn.ReLU())).double()
    inputs = (
        (3 * torch.randn(samples, channels, *size) + offset).to(dtype).double().requires_grad_()
    )
    expected = exact(inputs)
    # Within rounding of zero, the ReLU may go either way.
    grad = torch.randn_like(expected).to(dtype) * ((expected > 1e-3) | (expected == 0))
    expected.backward(grad.double())
    source, gradients = Feature(Store(interleaved(inputs, kernels, dtype))), Gradients()
    with using_threads(thread_count):
        result, backward = cpu.unit(kernels, samples, source, conv, norm)
        result.add_grad(interleaved(grad, kernels, dtype))
        backward(gradients)
    torch.testing.assert_close(
        [result.values, source.grad()],
        [interleaved(x, kernels, dtype) for x in (expected, inputs.grad)],
        rtol=torch.finfo(dtype).eps,
        atol=1e-4,
    )
    torch.testing.assert_close(
        [gradients[norm.weight], gradients[norm.bias], norm.running_mean, norm.running_var],
        [exact[1].weight.grad, exact[1].bias.grad, exact[1].running_mean, exact[1].running_var],
        rtol=1e-4,
        atol=1e-3,
        check_dtype=False,
    )


@settings(max_examples=15)
@given(architectures(), st.integers(8, 40))
def test_any_architecture_on_any_batch(architecture, batch):
    family, fields = architecture
    model = small_model(family, **fields)
    twin, images = copy.deepcopy(model), images_for(model, batch)
    assert Layout.suiting(images, next(twin.parameters())).lanes > 1
    actual = outcome(twin, DenseNetwork(twin, torch.float32), images)
    for ours, expected in zip(actual, outcome(model.double(), model, images.double()), strict=True):
        assert relative_error(ours, expected) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_reaches_the_logits(dtype):
    model = small_model().train()
    images = images_for(model, 20)
    images[-1, 0, 1, 1] = torch.nan
    assert DenseNetwork(model, dtype)(images).isnan().all()


def test_tables_stay_on_the_cpu_whatever_the_default_device():
    with torch.device("meta"):
        assert all(taps.table.is_cpu for taps in cpu.convolution_taps((13, 2), 3, 2))


def test_tensors_that_do_not_fit_are_refused():
    kernels = cpu.kernels_for(torch.float32)
    taps, _ = cpu.convolution_taps((4, 4), 1, 1)
    feature, weight = torch.zeros(1, 4, 4, kernels.lanes), torch.zeros(1, 1, 1, 1)
    half = feature[:, :2]
    for source, target in [(feature.bfloat16(), feature), (feature, half), (half, feature)]:
        with pytest.raises(ValueError, match="kernel got"):
            kernels.convolve(source, weight, *taps, target)
