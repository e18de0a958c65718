"""The native CPU runtime against the model itself."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import gcdm_fast as gf
from gcdm_fast.inference.native.graph import UnsupportedModelError
from gcdm_fast.inference.native.runtime import NativeRuntime
from gcdm_fast.models import Stage
from gcdm_fast.ops.backends import _native
from tests.inference.custom_models import conv, one_stage
from tests.inference.helpers import CONVOLUTIONAL
from tests.models.helpers import images_for, small_model
from tests.ops.helpers import assert_close
from tests.threads import using_threads

each_instruction_set = pytest.mark.parametrize("instruction_set", _native.cpu_kernels())


def assert_same_logits(model, batch=5, instruction_set=None):
    images = images_for(model, batch)
    actual = NativeRuntime(model, model.input_shape, instruction_set).logits(images)
    assert_close(actual, model.double()(images.double()), tolerance=1e-4)


@each_instruction_set
@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_models(name, instruction_set):
    assert_same_logits(CONVOLUTIONAL[name](), instruction_set=instruction_set)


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
def test_any_convolution(instruction_set, shape, outputs, kernel, stride, padding, dilation, batch):
    torch.manual_seed(0)
    layer = nn.Conv2d(shape[0], outputs, kernel, stride, padding, dilation)
    assert_same_logits(
        one_stage(lambda x, c: c(x).relu(), layer, shape=shape), batch, instruction_set
    )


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


def changes_a_viewed_tensor(x, a):
    whole = a(x)
    part = whole[:, :2]
    whole.relu_()
    return part


UNSUPPORTED = {
    "gelu": lambda x, a: functional.gelu(a(x)),
    "relu": lambda x, a: a(x.relu()),
    "in place to a view": changes_a_viewed_tensor,
    "concatenation but of channels": lambda x, a: torch.cat([a(x), a(x)], 2),
    "such add": lambda x, a: torch.add(a(x), a(x), alpha=2),
    "resizing": lambda x, a: functional.interpolate(a(x), scale_factor=2),
    "sum": lambda x, a: a(x) if x.sum() > 0 else -a(x),
    "constant features": lambda x, a: a(x) + torch.ones(len(x), 4, 6, 5),
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_other_models_are_refused_by_name_and_run_in_torch(reason):
    model = one_stage(UNSUPPORTED[reason], conv())
    with pytest.raises(UnsupportedModelError, match=reason):
        gf.EarlyExit(model, runtime="native")
    assert gf.EarlyExit(model).runtime == "torch"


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
    runtime, images = NativeRuntime(model, model.input_shape), images_for(model, 23)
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
    macs = [stage.macs for stage in NativeRuntime(model, model.input_shape).program.stages]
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
