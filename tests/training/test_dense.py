import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gcdm_fast.models import with_collaboration
from gcdm_fast.training import Recipe, Trainer
from gcdm_fast.training.dense import DenseNetwork, features, obstacle, steps, trunk
from tests.models.helpers import FAMILIES, images_for, small_model
from tests.models.test_stages import architectures
from tests.training.helpers import needs_gpu, outcome, relative_error


@settings(max_examples=20)
@given(architectures())
def test_any_architecture_gives_what_autograd_gives(architecture):
    family, fields = architecture
    model = small_model(family, **fields).double()
    twin, images = copy.deepcopy(model), images_for(model, batch=8).double()
    assert obstacle(twin.train()) is None
    torch.testing.assert_close(
        outcome(twin, DenseNetwork(twin, torch.float64), images), outcome(model, model, images)
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_about_as_exact_as_autocast(family, device):
    model = small_model(family, head_channels=64).to(device)
    images = images_for(model, batch=32).to(device)
    exact = outcome(model, model, images)[1]
    by_autocast = outcome(model, torch.autocast(device, torch.bfloat16)(model), images)[1]
    ours = outcome(model, DenseNetwork(model, torch.bfloat16, device == "cuda"), images)[1]
    assert relative_error(ours, exact) < 1.5 * relative_error(by_autocast, exact)


@pytest.mark.parametrize("module", ["norm", "gpu.norm"], ids=["torch", "triton"])
@settings(max_examples=15)
@given(
    st.integers(2, 40), st.sampled_from([1, 6, 32]), st.integers(1, 40), st.sampled_from([0, 300])
)
def test_batch_norm_at_any_width_and_far_from_zero(module, images, positions, channels, offset):
    kernels = pytest.importorskip(f"gcdm_fast.training.dense.{module}")
    torch.manual_seed(0)
    rows = torch.randn(images * positions, channels) + offset
    norm, grad = nn.BatchNorm2d(channels), torch.randn_like(rows)
    nn.init.normal_(norm.weight)
    exact, inputs = copy.deepcopy(norm).double(), rows.double().requires_grad_()
    if module == "gpu.norm" and torch.cuda.is_available():
        rows, grad, norm = rows.cuda(), grad.cuda(), norm.cuda()
    with torch.no_grad():
        result, statistics = kernels.activate(rows, norm)
        grads = kernels.activate_backward(grad, rows, result, norm, statistics)
    normalized = exact(inputs[..., None, None]).flatten(1)
    # Within rounding of zero, the ReLU may go either way.
    normalized.backward((grad * (result > 0)).cpu().double())
    torch.testing.assert_close(
        [result, *grads, *norm.buffers()][:-1],
        [normalized.relu(), inputs.grad, exact.weight.grad, exact.bias.grad, *exact.buffers()][:-1],
        check_device=False,
        rtol=1e-2 if offset else 1e-4,
        atol=1e-2 if offset else 1e-4,
        check_dtype=False,
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("msdnet", {"image_size": (9, 6), "channels": 5, "growth": 2, "head_channels": 5}),
        ("ranet", {"image_size": 8, "channels": 3, "growth": 6, "layers_per_block": [1] * 6}),
    ],
    ids=FAMILIES,
)
def test_the_triton_kernels_give_what_autograd_gives(family, fields, monkeypatch):
    """In float32, to which they are never put, so that a small error shows."""
    pytest.importorskip("triton")
    for module in (features, steps, trunk):
        monkeypatch.setattr(module, "takes_gpu_kernels", lambda _: True)
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = small_model(family, **fields).to("cuda" if torch.cuda.is_available() else "cpu")
    twin, images = copy.deepcopy(model), images_for(model, batch=6).to(next(model.parameters()))
    actual = outcome(twin, DenseNetwork(twin, torch.float32), images)
    for ours, expected in zip(actual, outcome(model.double(), model, images.double()), strict=True):
        assert relative_error(ours, expected) < 1e-3


def test_a_second_backward_is_an_error_and_not_zero():
    model = small_model().train()
    total = DenseNetwork(model, torch.float32)(images_for(model)).sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="runs only once"):
        total.backward()


def test_a_wrong_pass_is_noticed(monkeypatch):
    model = small_model().train()
    monkeypatch.setattr(features.Feature, "add_grad", lambda *_: None)
    assert obstacle(model) == "the faster pass differs from autograd on a trial batch"
    assert "plain MSDNet or RANet" in obstacle(with_collaboration(model))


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


@needs_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_steps_in_one_graph_equal_those_through_autograd(family):
    models = [small_model(family).cuda() for _ in range(2)]
    trainers, hooked = [Trainer(model, Recipe()) for model in models], []
    next(models[1].parameters()).register_hook(hooked.append)
    for _ in range(3):
        images = torch.randn(16, *models[0].input_shape, device="cuda")
        labels = torch.randint(models[0].num_classes, (16,), device="cuda")
        torch.testing.assert_close(
            *(t.step(images, labels, 0.01) for t in trainers), rtol=1e-3, atol=0
        )
    assert len(hooked) == 3
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-2, atol=1e-3)
