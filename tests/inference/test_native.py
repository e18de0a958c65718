"""The native CPU runtime against the model itself."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import gcdm_fast as gf
from gcdm_fast.graph.nodes import UnsupportedModelError
from gcdm_fast.inference.runtimes.cpu.steps import Kind
from gcdm_fast.inference.runtimes.libraries.loading import LIBRARIES
from gcdm_fast.models import Stage
from tests.inference.custom_models import LAYERS, conv, one_stage, with_layer
from tests.inference.helpers import CONVOLUTIONAL, each_instruction_set, native
from tests.models.helpers import images_for, small_model
from tests.ops.helpers import assert_close
from tests.threads import using_threads


def assert_same_logits(model, batch=5, kernels=None):
    images = images_for(model, batch)
    actual = native(model, kernels).logits(images)
    assert_close(actual, model.double()(images.double()), tolerance=1e-4)


@each_instruction_set
@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_models(name, kernels):
    assert_same_logits(CONVOLUTIONAL[name](), kernels=kernels)


@pytest.mark.parametrize("preset", ["msdnet_cifar_even7", "ranet_c3_even", "msdnet_imagenet_lg6"])
def test_presets(preset):
    torch.manual_seed(0)
    assert_same_logits(gf.create_model(preset, image_size=32).eval(), batch=2)


@each_instruction_set
@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 20), st.integers(5, 9), st.integers(5, 9)),
    outputs=st.integers(1, 150),
    kernel=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    dilation=st.integers(1, 2),
    batch=st.integers(1, 11),
)
def test_any_convolution(kernels, shape, outputs, kernel, stride, padding, dilation, batch):
    torch.manual_seed(0)
    layer = nn.Conv2d(shape[0], outputs, kernel, stride, padding, dilation)
    assert_same_logits(one_stage(lambda x, c: c(x).relu(), layer, shape=shape), batch, kernels)


WIRINGS = {
    "one part twice": lambda x, a, b: torch.cat([y := a(x), b(x), y], 1),
    "a part of two": lambda x, a, b: torch.cat(
        [torch.cat([y := a(x), x], 1), torch.cat([b(x), y], 1)], 1
    ),
    "a slice as a part": lambda x, a, b: torch.cat([a(x)[:, 1:3], b(x)], dim=-3),
    "siblings": lambda x, a, b: torch.cat([a(x)[:, :2], b(x)[:, 1:]], 1),
    "residual first": lambda x, a, b: (a(x).relu() + b(x)).relu(),
    "residual second": lambda x, a, b: a(x).add_(b(x).relu()),
    "resize": lambda x, a, b: functional.interpolate(
        a(x), (9, 1), mode="bilinear", align_corners=True
    ),
    "max pool": lambda x, a, b: functional.max_pool2d(a(x), 3, 2, 1),
}


@pytest.mark.parametrize("wiring", WIRINGS)
def test_wirings(wiring):
    torch.manual_seed(0)
    assert_same_logits(one_stage(WIRINGS[wiring], conv(), conv()))


@each_instruction_set
@pytest.mark.parametrize("layer", LAYERS)
def test_layers(layer, kernels):
    assert_same_logits(with_layer(layer), kernels=kernels)


@each_instruction_set
@settings(max_examples=25)
@given(
    groups=st.integers(2, 70),
    widths=st.just((1, 1)) | st.tuples(st.integers(1, 5), st.integers(1, 9)),
    kernel=st.integers(1, 5),
    stride=st.integers(1, 2),
    batch=st.integers(1, 6),
)
def test_any_grouped_convolution(kernels, groups, widths, kernel, stride, batch):
    torch.manual_seed(0)
    inputs, outputs = (groups * width for width in widths)
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
    assert_same_logits(one_stage(lambda x, c: c(x), layer, shape=(inputs, 7, 5)), batch, kernels)


@each_instruction_set
@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(60, 75), st.integers(12, 19), st.integers(12, 19)),
    outputs=st.integers(60, 75),
    padding=st.integers(0, 1),
    batch=st.integers(1, 5),
)
def test_wide_3_by_3_layers_in_winograds_form(kernels, shape, outputs, padding, batch):
    torch.manual_seed(0)
    layers = nn.Conv2d(shape[0], outputs, 3, padding=padding), conv(outputs, outputs)
    model = one_stage(lambda x, a, b: (b(y := a(x).relu()) + y).relu(), *layers, shape=shape)
    assert Kind.OUT_OF_TILES in {
        step.kind for step in native(model, kernels).program.stages[0].steps
    }
    assert_same_logits(model, batch, kernels)


def changes_a_viewed_tensor(x, a):
    whole = a(x)
    part = whole[:, :2]
    whole.relu_()
    return part


UNSUPPORTED = {
    "another view": (changes_a_viewed_tensor, "torch"),
    "values in Python": (lambda x, a: a(x) if x.sum() > 0 else -a(x), "torch"),
    "cumsum": (lambda x, a: a(x).cumsum(1), "torch"),
    "add": (lambda x, a: torch.add(a(x), a(x), alpha=2), "torch"),
    "cat": (lambda x, a: torch.cat([a(x), a(x)], 3), "library"),
    "interpolate": (lambda x, a: functional.interpolate(a(x), scale_factor=2), "library"),
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_other_models_are_refused_by_name_and_run_elsewhere(reason):
    function, where = UNSUPPORTED[reason]
    model = one_stage(function, conv())
    with pytest.raises(UnsupportedModelError, match=reason):
        gf.EarlyExit(model, runtime="native")
    engine = gf.EarlyExit(model)
    assert engine.runtime in (LIBRARIES if where == "library" else ["torch"])
    assert reason in engine.reason


def test_work_that_the_capture_cannot_see_is_caught():
    def hidden(x, a):
        y = a(x)
        with torch._C.DisableTorchFunction():
            y.detach().mul_(3)
        return y

    with pytest.raises(UnsupportedModelError, match="does not reproduce"):
        gf.EarlyExit(one_stage(hidden, conv()), runtime="native")


def test_logits_do_not_depend_on_the_batch_the_layout_or_the_threads():
    model = small_model("ranet", image_size=32, channels=16, growth=8, head_channels=128)
    runtime, images = native(model), images_for(model, 23)
    expected = runtime.logits(images)
    strided = images.repeat_interleave(2, -1)[..., ::2]
    for view in (strided, images.contiguous(memory_format=torch.channels_last)):
        assert torch.equal(runtime.logits(view), expected)
    for count in (1, 3):
        with using_threads(count):
            for size in (1, 5, 23):
                assert torch.equal(runtime.logits(images[:size]), expected[:, :size])


def test_fine_scales_wait_until_an_exit_needs_them():
    model = gf.create_model("msdnet_imagenet_step4").eval()
    macs = [stage.macs for stage in native(model).program.stages]
    published = gf.count_macs(model)
    assert (round(macs[0] / 1e6), round(published[0] / 1e6)) == (254, 337)
    assert sum(macs) == published[-1]


def test_a_stage_with_no_work_of_its_own():
    class Given(nn.Module):
        def forward(self, features):
            return (), features[0]

    class Keeping(Stage):
        def forward(self, features):
            logits = super().forward(features)[1]
            return (logits,), logits

    model = one_stage(lambda x, a: a(x), conv(3, 64), shape=(3, 24, 24))
    (first,) = model.stages
    model.stages = nn.ModuleList([Keeping(first.body, first.head), Given()])
    engine = gf.EarlyExit(model, runtime="native")
    assert all(engine(images_for(model, 1)).exit == 1 for _ in range(200))
