"""ONNX Runtime and OpenVINO against the model itself, and the choice among the runtimes."""

import itertools
import subprocess
import sys

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional
from torchvision import models

import gcdm_fast as gf
from gcdm_fast.exits.plan import PrecisionPlan
from gcdm_fast.inference.runtimes import Runtimes, fastest
from gcdm_fast.inference.runtimes.captured import CapturedModel
from gcdm_fast.inference.runtimes.libraries.loading import LIBRARIES
from tests.inference.custom_models import LAYERS, WIDTH, with_layer
from tests.inference.helpers import (
    assert_same_answers,
    attached,
    require,
    simulate,
    spreading_policy,
)
from tests.models.helpers import images_for
from tests.ops.helpers import assert_close


def only(function):
    return lambda: (function,)


OTHER_CALLS = {
    "arithmetic": only(lambda x: (1 - x.tanh()).exp() / (x.abs() + 1).sqrt() + (x**2 + 1).rsqrt()),
    "clamps": only(lambda x: x.clamp(min=-1) + x.clamp(0, 2) + functional.hardtanh(x)),
    "leaks": lambda: (None, nn.LeakyReLU(0.2), nn.PReLU(WIDTH), nn.ELU(), nn.Mish()),
    "softmax": only(lambda x: x.softmax(1) + functional.log_softmax(x, -1)),
    "reductions": only(lambda x: x.sum(1, True) * x.amax(3, keepdim=True) + x.mean(2, True)),
    "norms": only(lambda x: functional.normalize(x) * x.norm(p=2, dim=(2, 3), keepdim=True)),
    "group norm": lambda: (None, nn.GroupNorm(4, WIDTH)),
    "row": lambda: (lambda x, c: c(x.flatten(2))[..., None], nn.Conv1d(WIDTH, 3, 3, padding=1)),
    "nearest": lambda: (None, nn.Upsample(scale_factor=2)),
    "bilinear": lambda: (None, nn.Upsample((4, 9), mode="bilinear")),
    "shuffle": only(lambda x: x.view(len(x), 2, -1, 6, 5).transpose(1, 2).reshape(x.shape)),
    "pieces": only(lambda x: torch.cat([*x.chunk(5, 1)[::-1], *x.split([1, WIDTH - 1], dim=1)], 1)),
    "stack": only(lambda x: torch.stack(x.unbind(2)[::2], 1)),
    "indexing": only(lambda x: x[:, None, 3, 1::2, ...] + x[..., torch.tensor([5, 0, 1]), :]),
    "roll and pad": only(lambda x: functional.pad(x.roll((1, -2), (2, 3)), (1, 0, 0, 2), value=3)),
    "products": only(lambda x: torch.einsum("bchw,bchv->bcwv", x, x) @ x.transpose(2, 3)),
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", LAYERS | OTHER_CALLS)
@torch.no_grad()
def test_calls(name, library):
    require(library)
    model = with_layer(name, LAYERS | OTHER_CALLS)
    images = images_for(model, 3)
    assert_close(Runtimes(model, library).logits(images), model(images), tolerance=1e-4)


def swin():
    backbone = models.SwinTransformer([2, 2], 8, [2, 2], [1, 2], [3, 3], num_classes=7)
    return attached(backbone, ["features.1"])


BACKBONES = {
    "swin": swin,
    "vit": lambda: attached(
        models.VisionTransformer(32, 8, 2, 2, 16, 32), ["encoder.layers.encoder_layer_0"]
    ),
    "timm vit": lambda: attached(timm.create_model("test_vit", img_size=32), ["blocks.2"]),
    "efficientnet": lambda: attached(
        timm.create_model("test_efficientnet"), ["blocks.1", "blocks.3"]
    ),
    "convnext": lambda: attached(timm.create_model("test_convnext"), ["stages.1"]),
}


@pytest.mark.filterwarnings("ignore:torchvision and timm cannot rebuild")
@pytest.mark.parametrize("name", BACKBONES)
def test_backbones_leave_early_in_every_runtime(name):
    torch.manual_seed(0)
    model = BACKBONES[name]()
    images = images_for(model, 19)
    policy = spreading_policy(model, images)
    for runtime in ("native", *LIBRARIES):
        require("torch" if runtime == "native" else runtime)
        engine = gf.EarlyExit(model, policy, runtime=runtime)
        assert_same_answers(engine(images), simulate(model, images, policy))


@pytest.fixture(scope="module")
def efficientnet():
    torch.manual_seed(0)
    return BACKBONES["efficientnet"]()


@pytest.mark.parametrize("names", list(itertools.permutations(["native", *LIBRARIES])))
@torch.no_grad()
def test_each_stage_can_run_in_another_runtime(efficientnet, names):
    for library in LIBRARIES:
        require(library)
    captured, images = (
        CapturedModel(efficientnet, efficientnet.input_shape),
        images_for(efficientnet, 5),
    )
    runtime = (
        fastest.Contest(captured, PrecisionPlan.uniform("float32", 3)).named(names, "").runtime
    )
    assert runtime.name == "mixed"
    assert_close(runtime.logits(images), efficientnet(images), tolerance=1e-4)


def test_the_winners_of_a_trial_are_remembered_and_a_damaged_verdict_is_not_trusted(
    efficientnet, monkeypatch, tmp_path
):
    require("onnxruntime")
    races = []

    def second_wins(calls):
        races.append(calls)
        return [1 if index == 1 else 2 for index in range(len(calls))]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fastest, "_FEWEST_MACS_FOR_A_LIBRARY", 0)
    monkeypatch.setattr(fastest, "race", second_wins)
    first = gf.EarlyExit(efficientnet).stages
    assert {stage[:2] for stage in first} == {("onnxruntime", "float32")}
    count = len(races)
    assert gf.EarlyExit(efficientnet).stages == first
    assert len(races) == count
    for damage in ("[[", "[[1, 2], {}]", '[["native"], {}]'):
        next(tmp_path.rglob("*.json")).write_text(damage)
        assert gf.EarlyExit(efficientnet).stages == first


def test_no_library_is_loaded_with_its_telemetry_on(tmp_path):
    for library in LIBRARIES:
        require(library)
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it would report')")
    program = """
import os, sys
from gcdm_fast.inference.runtimes.libraries.loading import load

class Guard:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"

del os.environ["ORT_DISABLE_TELEMETRY"]
assert not {"onnxruntime", "openvino"} & set(sys.modules)
sys.meta_path.insert(0, Guard())
sys.path.insert(0, sys.argv[1])
print(load("onnxruntime").__name__, load("openvino").__name__)
"""
    result = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True
    )
    assert result.stdout.split() == [*LIBRARIES], result.stderr
