"""The native GPU runtime against the model itself; with no GPU, in Triton's interpreter."""

import copy
import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torchvision.models.swin_transformer import ShiftedWindowAttention

import gcdm_fast as gf
from gcdm_fast.exits import ExitRule
from gcdm_fast.ops.backends.untried import allow_untried_kernels
from tests.inference.custom_models import LAYERS, conv, one_stage, with_layer
from tests.inference.helpers import (
    CONVOLUTIONAL,
    assert_same_answers,
    simulate,
    spreading_policy,
    transformer,
)
from tests.inference.test_native import WIRINGS
from tests.models.helpers import images_for, small_model
from tests.ops.helpers import assert_close
from tests.training.helpers import needs_gpu

pytest.importorskip("triton")
from gcdm_fast.inference.runtimes.captured import CapturedModel
from gcdm_fast.inference.runtimes.gpu import replay as runtime_module
from gcdm_fast.inference.runtimes.gpu.program import Program
from gcdm_fast.inference.runtimes.gpu.replay import GpuRuntime
from gcdm_fast.inference.runtimes.gpu.slots import Slots, plan_launches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def exact_runtime(model):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return GpuRuntime(copy.deepcopy(model).to(DEVICE), model.input_shape, torch.float32)


def assert_same_logits(model, batch=3):
    images = images_for(model, batch)
    actual = exact_runtime(model).logits(images.to(DEVICE)).cpu()
    assert_close(actual, model.double()(images.double()), tolerance=1e-4)


@settings(max_examples=8)
@given(
    shape=st.tuples(st.integers(1, 20), st.integers(5, 7), st.integers(5, 7)),
    outputs=st.integers(1, 70),
    kernel=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    dilation=st.tuples(st.integers(1, 2), st.integers(1, 2)),
)
def test_any_convolution(shape, outputs, kernel, stride, padding, dilation):
    torch.manual_seed(0)
    layer = nn.Conv2d(shape[0], outputs, kernel, stride, padding, dilation)
    assert_same_logits(one_stage(lambda x, c: c(x).relu(), layer, shape=shape))


@settings(max_examples=10)
@given(
    shape=st.tuples(st.integers(1, 2), st.just(5), st.sampled_from([6, 8])),
    kernel=st.integers(1, 5),
    stride=st.sampled_from([2, 4]),
    padding=st.integers(0, 3),
)
def test_any_first_layer_that_reads_pairs_of_pixels(shape, kernel, stride, padding):
    torch.manual_seed(0)
    layer = nn.Conv2d(shape[0], 5, kernel, stride, padding)
    assert_same_logits(one_stage(lambda x, c: c(x), layer, shape=shape), batch=2)


MORE_WIRINGS = {
    "an unaligned slice": lambda x, a, b: b(a(x)[:, 1:]),
    "global pooling": lambda x, a, b: functional.adaptive_avg_pool2d(a(x), 1),
}


@pytest.mark.parametrize("wiring", WIRINGS | MORE_WIRINGS)
def test_wirings(wiring):
    torch.manual_seed(0)
    assert_same_logits(one_stage((WIRINGS | MORE_WIRINGS)[wiring], conv(), conv()))


GPU_LAYERS = LAYERS | {
    "groups apart": lambda: (None, conv(36, 96), nn.Conv2d(96, 192, 3, groups=12), nn.ReLU())
}


@pytest.mark.parametrize("layer", GPU_LAYERS)
def test_layers(layer):
    assert_same_logits(with_layer(layer, GPU_LAYERS), batch=2)


def test_layers_that_have_never_run_on_a_gpu_are_off_by_default():
    allow_untried_kernels(False)
    assert_same_logits(small_model("ranet", image_size=8), batch=1)
    with pytest.raises(ValueError, match="conv2d has never run on a GPU"):
        exact_runtime(with_layer("depthwise"))


def test_attention_in_shifted_windows():
    torch.manual_seed(0)
    layer = ShiftedWindowAttention(8, [3, 3], [1, 1], 2).eval()
    model = one_stage(
        lambda x, a, b: b(a(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
        *(conv(3, 8), layer),
        shape=(3, 6, 6),
    )
    assert_same_logits(model, batch=2)


def test_layer_norm():
    torch.manual_seed(0)
    model = one_stage(lambda x, a: a(x), conv())
    head = model.stages[0].head
    head.pool = nn.Sequential(nn.Conv2d(4, 150, (6, 5)), nn.Flatten(), nn.LayerNorm(150))
    head.linear = nn.Linear(150, 9)
    for parameter in head.pool[2].parameters():
        nn.init.normal_(parameter)
    assert_same_logits(model)


def test_magnified_rounding_passes_the_check_and_unseen_work_does_not(monkeypatch):
    def hidden(x, a):
        y = a(x)
        with torch._C.DisableTorchFunction():
            y.detach().mul_(1.02)
        return y

    monkeypatch.setitem(runtime_module.GPU_TOLERANCES, torch.float16, 1e-6)
    torch.manual_seed(0)
    sound, unsound = (one_stage(f, conv()).to(DEVICE) for f in (lambda x, a: a(x), hidden))
    assert GpuRuntime(sound, sound.input_shape, torch.float16).program.dtype == torch.float16
    with pytest.raises(ValueError, match="does not reproduce"):
        GpuRuntime(unsound, unsound.input_shape, torch.float16)


def test_early_exit_in_parts_and_after_a_nan(monkeypatch):
    monkeypatch.setattr(runtime_module, "MOST_SLOTS", 4)
    model = small_model(image_size=8)
    images = images_for(model, 7)
    policy = spreading_policy(model, images)
    expected, runtime = simulate(model, images, policy), exact_runtime(model)
    images, options = images.to(DEVICE), (policy.thresholds, ExitRule())
    assert runtime.run(images[:3] * math.nan, *options).confidence.isnan().all()
    assert_same_answers(runtime.run(images, *options), expected)
    first, *_, last = runtime.steps(images[:3], *options)
    assert not first.exit.any()
    assert_same_answers(last, (field[:3] for field in expected))
    reaching = [int((expected.exit[:2] >= stage).sum()) for stage in range(model.num_exits)]
    assert runtime.profile(images[:2], *options).images_by_stage == reaching


@needs_gpu
@pytest.mark.parametrize("name", CONVOLUTIONAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_cuda_tensor_cores_are_about_as_exact_as_torchs(name, dtype):
    model = CONVOLUTIONAL[name]().cuda()
    images = images_for(model, 200).cuda()
    ours = GpuRuntime(model, model.input_shape, dtype).logits(images)
    exact = copy.deepcopy(model).double()(images.double())
    # cuDNN does not always take TF32, which is as exact as float16.
    rounded = torch.float16 if dtype == torch.float32 else dtype
    theirs = model.to(rounded)(images.to(rounded))
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()


@needs_gpu
def test_cuda_streams_take_turns_with_the_slots():
    model = small_model("ranet").cuda()
    engine, batches = gf.EarlyExit(model, runtime="native"), images_for(model, 64).cuda().split(8)
    expected, results = [*map(engine, batches)], []
    torch.cuda.synchronize()
    for batch in batches:
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(engine(batch))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize("name", ["odd ranet", "torchvision resnet", "transformer"])
def test_cuda_launches_without_a_graph(name):
    """Which a sanitizer can follow, with an allocation of its own for each tensor."""
    model = (CONVOLUTIONAL | {"transformer": transformer})[name]()
    images, graph = images_for(model, 37), CapturedModel(model.cuda(), model.input_shape).graph
    program = Program(graph, torch.bfloat16, torch.device("cuda", 0), tf32=False)
    slots = Slots(program, 64, plan_launches(program, 64))
    slots.admit(images)
    assert_close(slots.logits()[:, :37], model(images.cuda()), tolerance=0.05)


@needs_gpu
def test_cuda_takes_our_kernels_and_else_compiles():
    assert gf.EarlyExit(small_model().cuda()).runtime == "native"
    model = one_stage(lambda x, a: a(x).cumsum(1), conv()).cuda()
    engine, images = gf.EarlyExit(model), images_for(model, 9).cuda()
    assert (engine.runtime, "cumsum" in engine.reason) == ("compiled", True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "stage .* runs without")
        for batch in (images, images[:3]):
            expected = gf.decide(model(batch)).confidence[-1]
            torch.testing.assert_close(engine(batch).confidence, expected, rtol=0, atol=1e-2)
