import copy
import warnings
from dataclasses import replace

import pytest
import timm
import torch
from torch import nn
from torchvision import models

from gcdm_fast.inference import inference_copy
from gcdm_fast.models import attach_exits, count_macs, load_model, save_model
from gcdm_fast.models.pretrained import pretrained_preprocessing
from tests.data.helpers import noise_image
from tests.models.contract import check_stages, check_traced, with_export, with_fx
from tests.models.helpers import images_for, same_weights

RESNET_EXITS = ["layer2", "layer3", "layer4"]
VIT_BLOCK = "encoder.layers.encoder_layer_"
BACKBONES = {
    "torchvision/resnet18": ({}, RESNET_EXITS),
    "torchvision/convnext_tiny": ({}, ["features.3", "features.7"]),
    "torchvision/vit_b_32": ({"image_size": 64}, [f"{VIT_BLOCK}3", f"{VIT_BLOCK}11"]),
    "timm/resnet10t": ({}, RESNET_EXITS),
    "timm/convnext_atto": ({}, ["stages.1", "stages.2.blocks.2", "stages.3"]),
    "timm/test_vit": ({"img_size": 64}, ["blocks.1", "blocks.5"]),
    "timm/swin_tiny_patch4_window7_224": ({"img_size": 64}, ["layers.1", "layers.3"]),
}


def make_backbone(name, **options):
    torch.manual_seed(0)
    library, architecture = name.split("/")
    create = timm.create_model if library == "timm" else models.get_model
    return create(architecture, num_classes=5, **options).eval()


@pytest.fixture(scope="module")
def resnet():
    return make_backbone("timm/resnet10t")


@pytest.mark.parametrize("name", BACKBONES)
def test_backbone_becomes_stages_that_save_and_load(name, tmp_path):
    options, exits = BACKBONES[name]
    backbone = make_backbone(name, **options)
    # torchvision's transformers start with a classifier of zeros, which would hide any fault.
    nn.init.normal_([m for m in backbone.modules() if isinstance(m, nn.Linear)][-1].weight, std=0.1)
    model = attach_exits(backbone, exits, image_size=64).eval()
    images = images_for(model)
    with torch.no_grad():
        logits = model(images)
        assert logits.shape == (len(exits), 2, 5)
        torch.testing.assert_close(logits[-1], backbone(images))
        torch.testing.assert_close(inference_copy(model)(images), logits, rtol=1e-3, atol=1e-4)
    check_stages(model)
    macs = count_macs(model)
    assert macs[0] < 0.7 * macs[-1]

    path = tmp_path / "model.safetensors"
    save_model(model, path)
    loaded = load_model(path)
    path.unlink()
    assert loaded.config == model.config
    assert loaded.config.backbone == name
    torch.testing.assert_close(loaded(images), logits)


@pytest.mark.parametrize("name", ["timm/resnet10t", "timm/test_vit"])
@pytest.mark.parametrize("trace", [with_fx, with_export])
def test_stages_can_be_traced(name, trace):
    options, exits = BACKBONES[name]
    check_traced(attach_exits(make_backbone(name, **options), exits, image_size=64).eval(), trace)


@pytest.mark.parametrize("freeze", [True, False])
def test_freezing_holds_weights_and_statistics_even_after_loading(resnet, freeze, tmp_path):
    original = copy.deepcopy(resnet.state_dict())
    attached = attach_exits(resnet, RESNET_EXITS, 3, freeze=freeze, image_size=32)
    save_model(attached, tmp_path / "model.safetensors")
    for model in (attached, load_model(tmp_path / "model.safetensors").train()):
        before = copy.deepcopy(model.state_dict())
        model(images_for(model)).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        changed = {k for k, value in model.state_dict().items() if not value.equal(before[k])}
        assert {f"stages.{i}.head.linear.weight" for i in range(3)} <= changed
        assert any(".body." in key for key in changed) != freeze
        assert any("running_mean" in key for key in changed) != freeze
    assert same_weights(resnet.state_dict(), original)
    assert all(parameter.requires_grad for parameter in resnet.parameters())


@pytest.mark.parametrize(
    ("name", "exits", "count"),
    [
        ("timm/resnet10t", ["layer1", "layer2"], 3),
        ("timm/mobilenetv3_small_050", ["blocks.1", "blocks.5"], 2),
        ("timm/test_efficientnet", ["blocks.1"], 2),
        ("torchvision/mobilenet_v3_small", ["features.3", "features.11"], 2),
        ("torchvision/squeezenet1_1", ["features.4", "features.12"], 2),
        ("torchvision/regnet_x_400mf", ["trunk_output.block2"], 2),
    ],
)
def test_the_last_exit_is_the_backbones_answer_whatever_is_named(name, exits, count, tmp_path):
    backbone = make_backbone(name)
    model = attach_exits(backbone, exits, image_size=(32, 48), freeze=True)
    save_model(model, tmp_path / "model.safetensors")
    images = images_for(model)
    for each in (model.train(), load_model(tmp_path / "model.safetensors").train()):
        logits = each(images)
        assert len(logits) == count
        torch.testing.assert_close(logits[-1], backbone(images), rtol=1e-4, atol=0)
        assert not any(p.requires_grad for p in each.stages[-1].parameters())


def test_a_frozen_classifier_trains_if_its_classes_are_new(resnet):
    model = attach_exits(resnet, RESNET_EXITS, freeze=True, image_size=32, new_classes=True)
    trained = [name for name, p in model.stages[-1].named_parameters() if p.requires_grad]
    assert trained == ["head.linear.weight", "head.linear.bias"]


def test_googlenet_opens_again_with_its_input_transform(tmp_path):
    backbone = make_backbone("torchvision/googlenet", transform_input=True, init_weights=False)
    model = attach_exits(backbone, ["inception3b", "inception5b"], image_size=32).eval()
    save_model(model, tmp_path / "model.safetensors")
    images = images_for(model)
    torch.testing.assert_close(
        load_model(tmp_path / "model.safetensors")(images)[-1], backbone(images)
    )


def test_channels_are_found_where_the_map_is_as_wide_as_they_are_many():
    backbone = models.SwinTransformer([4, 4], 8, [1, 1], [1, 1], [4, 4], num_classes=5)
    with pytest.warns(UserWarning, match="cannot rebuild"):
        model = attach_exits(backbone, ["features.1", "features.3"], image_size=32)
    assert model.config.channel_axes[0] == 3


def test_every_torchvision_weight_set_gets_its_own_transforms():
    image = noise_image(300, 260)
    by_transforms = {
        repr(weights.transforms()): (f"torchvision/{name}.{weights.name}", weights.transforms())
        for name in models.list_models(models)
        for weights in models.get_model_weights(name)
    }
    for name, transforms in by_transforms.values():
        ours = pretrained_preprocessing(nn.Identity(), name)
        grey_level = 1 / 255 / min(transforms.std)
        assert (ours(image) - transforms(image)).abs().max() < 3.1 * grey_level, name


def test_a_backbone_without_a_classifier():
    backbone = timm.create_model("test_vit", num_classes=0, in_chans=1, img_size=32)
    with pytest.raises(ValueError, match="num_classes is needed"):
        attach_exits(backbone, ["blocks.5"])
    model = attach_exits(backbone, ["blocks.2", "norm"], class_names=["a", "b"])
    assert model(torch.ones(3, 1, 32, 32)).shape == (2, 3, 2)
    assert model.config.backbone == "timm/test_vit"


def test_timm_preprocessing_is_picked_up():
    backbone = timm.create_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    preprocessing = attach_exits(backbone, ["blocks.0"]).preprocessing
    expected = timm.data.resolve_model_data_config(backbone)
    assert (preprocessing.mean, preprocessing.std) == (expected["mean"], expected["std"])
    assert preprocessing.image_size == expected["input_size"][1:]
    assert preprocessing.crop_fraction == expected["crop_pct"]
    assert preprocessing.interpolation == expected["interpolation"]


def test_a_changed_architecture_is_never_rebuilt_as_the_stock_one(tmp_path):
    class Shifted(nn.GELU):
        def forward(self, x):
            return super().forward(x) + 1

    backbone = make_backbone("timm/test_vit", img_size=32, num_heads=4)
    backbone.blocks[0].mlp.act = nn.SiLU()
    path = tmp_path / "model.safetensors"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = attach_exits(backbone, ["blocks.2"]).eval()
    save_model(model, path)
    torch.testing.assert_close(load_model(path)(images_for(model)), model(images_for(model)))

    backbone.blocks[0].mlp.act = Shifted()
    with pytest.warns(UserWarning, match="cannot rebuild this backbone"):
        model = attach_exits(backbone, ["blocks.2"]).eval()
    save_model(model, path)
    with pytest.raises(ValueError, match="into=model"):
        load_model(path)
    assert same_weights(
        load_model(path, into=copy.deepcopy(model)).state_dict(), model.state_dict()
    )


@pytest.mark.parametrize(
    "change",
    [
        {"backbone": "timm/local-dir:somewhere"},
        {"backbone": "elsewhere/resnet18"},
        {"backbone_options": {"checkpoint_path": "missing.pth"}},
    ],
)
def test_a_configuration_can_only_name_an_architecture(resnet, change):
    config = attach_exits(resnet, ["layer1"], image_size=32).config
    with pytest.raises(ValueError, match=r"not in the installed|must describe the architecture"):
        replace(config, **change).build()


@pytest.mark.parametrize(
    ("exits", "message"),
    [
        (["layer5"], "no module 'layer5'; try layer"),
        (["layer3", "layer2"], "in the order in which they run"),
        (["layer2", "layer2"], "holds 'layer2' twice"),
        (["layer2.0", "layer2"], "holds no other exit; 'layer2' is not one"),
        (["layer2.0.conv1"], "other values bypass it"),
        ([], "at least one module"),
        ("layer2", "must be a list of strings"),
    ],
)
def test_bad_exits_are_explained(resnet, exits, message):
    with pytest.raises(ValueError, match=message):
        attach_exits(resnet, exits, image_size=32)


def test_a_wrong_image_size_is_explained():
    with pytest.raises(ValueError, match=r"does not take images of shape \(3, 48, 48\)"):
        attach_exits(make_backbone("timm/vit_tiny_patch16_224"), ["blocks.1"], image_size=48)


def test_more_exits_than_the_ops_take_are_refused():
    backbone = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(129)))
    with pytest.raises(ValueError, match="at most 128 modules, got 129"):
        attach_exits(backbone, [*map(str, range(129))], 2)
