"""Cascades, exits that are placed without names, and a user's own multi-exit module."""

from dataclasses import replace

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional
from torchvision import models

import gcdm_fast as gf
from gcdm_fast.data import Preprocessing
from gcdm_fast.models.places import find_places
from tests.inference.helpers import assert_same_answers, native, simulate, spreading_policy
from tests.inference.test_export import documented_loop
from tests.models.helpers import images_for
from tests.ops.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*check that the labels")
HALVES = Preprocessing(image_size=32, mean=(0.5,) * 3, std=(0.5,) * 3)


def network(name="test_resnet", **options):
    torch.manual_seed(0)
    return timm.create_model(name, num_classes=7, **options).eval()


def test_each_member_gets_images_as_it_was_trained_on_them():
    small, large = network("test_efficientnet"), network()
    own = replace(HALVES, image_size=12, crop_fraction=0.75, mean=(0.1, 0.2, 0.3), std=(2, 1, 0.5))
    model, pixels = gf.cascade([(small, own), (large, HALVES)]), 255 * torch.rand(2, 3, 32, 32)
    logits = model(HALVES.normalize(pixels))
    assert model.preprocessing == HALVES
    assert_close(logits[0], small(own.normalize(functional.avg_pool2d(pixels[..., 4:28, 4:28], 2))))
    assert torch.equal(logits[1], large(HALVES.normalize(pixels)))


def test_one_network_at_two_sizes_calibrates_runs_saves_and_exports(tmp_path):
    model = gf.cascade([(network(), 14), (network(), 32)])
    images = images_for(model, 20)
    policy = spreading_policy(model, images)
    gf.save_model(model, tmp_path / "model.safetensors")
    engine = gf.EarlyExit(gf.load_model(tmp_path / "model.safetensors"), policy)
    expected = simulate(model, images, policy)
    assert (policy.rule, engine.runtime, len(expected.exit.unique())) == ("alone", "native", 2)
    assert_same_answers(engine(images), expected)
    gf.export_onnx(model, tmp_path / "onnx", policy)
    exported = documented_loop()(tmp_path / "onnx")(images.numpy())
    assert_same_answers(map(torch.from_numpy, exported), expected)


def test_members_must_have_the_same_classes():
    with pytest.raises(ValueError, match="differ in their"):
        gf.cascade([(network(), 32), (timm.create_model("test_resnet"), 32)])


BACKBONES = {
    "resnet": (models.resnet18, "layer1.0"),
    "mobilenet": (models.mobilenet_v3_small, "features.1"),
    "convnext": (lambda: network("test_convnext"), "stages.0"),
    "vit": (lambda: network("test_vit", img_size=64), "blocks.0"),
    "swin": (lambda: models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [4, 4]), "features.1.0"),
}


@pytest.mark.filterwarnings("ignore:torchvision and timm cannot rebuild")
@pytest.mark.parametrize("name", BACKBONES)
@torch.no_grad()
def test_exits_with_no_names_follow_blocks_and_run_on_our_kernels(name):
    make, early_block = BACKBONES[name]
    backbone = make().eval()
    assert any(p.name.startswith(early_block) for p in find_places(backbone, (3, 64, 64), 99))
    model = gf.attach_exits(backbone, image_size=64).eval()
    images = images_for(model)
    logits = model(images)
    assert model.num_exits >= 3
    assert_close(logits[-1], backbone(images))
    assert_close(native(model).logits(images), logits, tolerance=1e-4)


def test_grid_heads_open_again(tmp_path):
    model = gf.attach_exits(network("test_vit", img_size=(48, 80))).eval()
    gf.save_model(model, tmp_path / "model.safetensors")
    images = images_for(model)
    assert model.stages[0].head.pool.size == (3, 5)
    assert torch.equal(gf.load_model(tmp_path / "model.safetensors")(images), model(images))


class OwnExits(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)])
        self.heads = nn.ModuleList([nn.Linear(8, 5), nn.Linear(8, 5)])

    def forward(self, x):
        features = [x := layer(x).relu() for layer in self.layers]
        return [head(one.mean((2, 3))) for head, one in zip(self.heads, features, strict=True)]


@torch.no_grad()
def test_a_module_that_returns_a_list_of_logits():
    torch.manual_seed(0)
    module, images = OwnExits(), torch.randn(40, 3, 8, 8)
    logits = torch.stack(module(images))
    loader = [(images, logits[-1].argmax(-1))]
    assert gf.evaluate(module, iter(loader)).plain[-1] == 100
    first, second = 36 * 27 * 8 + 40, 16 * 72 * 8 + 40
    assert gf.count_macs(gf.as_multi_exit(module, 8)) == [first, first + second]

    policy = gf.calibrate(module, loader, budget=0.75)
    engine = gf.EarlyExit(module, policy)
    assert_same_answers(engine(images), simulate(lambda _: logits, images, policy))
    assert 0 < engine.profile(images).images_by_stage[1] < 40
    with pytest.raises(TypeError, match="see `accelerate`"):
        gf.evaluate(network(), loader)
