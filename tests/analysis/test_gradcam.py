import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gcdm_fast as gf
from gcdm_fast.analysis import explain
from gcdm_fast.models import with_collaboration
from tests.models.helpers import images_for, same_weights, small_model

captum = pytest.importorskip("captum.attr")  # A GPU machine with no registry may lack it.


class OneExit(nn.Module):
    def __init__(self, model, index):
        super().__init__()
        self.model, self.index, self.layer = copy.deepcopy(model), index, nn.Identity()
        head = self.model.stages[index].head
        head.pool = nn.Sequential(self.layer, head.pool)
        for module in self.modules():
            module.inplace = False

    def forward(self, images):
        return self.model(images)[self.index]


def scaled(values):
    return values.detach() / values.abs().max()


@pytest.mark.filterwarnings("ignore:Setting backward hooks")
def test_an_exits_maps_are_captums():
    model = small_model(image_size=32)
    images = images_for(model, 1).requires_grad_()
    shown = [view for view in explain(model, images[0]).exits if view.grad_cam.any()]
    assert shown
    for view in shown:
        network = OneExit(model, view.exit)
        assert view.label == network(images).argmax()
        coarse = captum.LayerGradCam(network, network.layer).attribute(images, view.label)
        cam = F.interpolate(coarse, 32, mode="bilinear")[0, 0].relu()
        torch.testing.assert_close(view.grad_cam, scaled(cam), rtol=1e-3, atol=1e-4)
        guided = captum.GuidedGradCam(network, network.layer).guided_backprop.attribute(
            images, view.label
        )
        expected = scaled(guided[0] * cam)
        torch.testing.assert_close(view.guided_grad_cam, expected, rtol=1e-3, atol=1e-4)


def test_the_fused_map_takes_its_gradient_through_the_fusion():
    model = small_model(image_size=32)
    images = images_for(model, 1)
    features, read = (images,), []
    for stage in model.stages:
        features, feature = stage.body(features)
        read.append(feature.detach().requires_grad_())
    logits = [stage.head(feature) for stage, feature in zip(model.stages, read, strict=True)]
    evidence = gf.fuse(logits, backend="reference").evidence[-1, 0]
    parts = zip(torch.autograd.grad(evidence.max(), read), read, strict=True)
    coarse = sum((g.sum((2, 3), keepdim=True) * f).sum(1, keepdim=True) for g, f in parts)
    fused = explain(model, images[0]).fused
    assert (fused.exit, fused.label) == (None, evidence.argmax())
    expected = scaled(F.interpolate(coarse, 32, mode="bilinear")[0, 0].relu())
    torch.testing.assert_close(fused.grad_cam, expected, rtol=1e-3, atol=1e-4)


class Reorder(nn.Module):
    def __init__(self, as_tokens):
        super().__init__()
        self.as_tokens = as_tokens

    def forward(self, feature):
        feature = feature.permute(0, 2, 3, 1)
        return F.pad(feature.flatten(1, 2), (0, 0, 1, 0)) if self.as_tokens else feature


@pytest.mark.filterwarnings("ignore:torchvision and timm cannot rebuild")
@pytest.mark.parametrize("as_tokens", [False, True])
def test_tokens_and_channels_last_maps_point_at_the_object(as_tokens):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 12, 4, 4, bias=False), Reorder(as_tokens))
    model = gf.attach_exits(backbone, ["1"], 3, image_size=(16, 24))
    model.stages[0].head.pool.norm = nn.Identity()
    nn.init.zeros_(model.stages[0].head.linear.bias)
    image = torch.zeros(3, 16, 24)
    image[:, 4:8, 16:20] = 1
    cam = explain(model, image).fused.grad_cam
    assert cam[4:8, 16:20].max() == 1
    assert not cam[:, :12].any()


def test_a_target_is_explained_everywhere_and_the_model_stays():
    names = ["2", "b", "c"]
    model = with_collaboration(small_model(num_classes=3, class_names=names, in_channels=1)).train()
    before = copy.deepcopy(model.state_dict())
    for target, label in {"2": 0, 2: 2}.items():
        with torch.inference_mode():
            result = explain(model, images_for(model, 1)[0], target)
        assert [view.label for view in (*result.exits, result.fused)] == [label] * 4
    assert result.fused.guided_grad_cam.shape == (1, 16, 16)
    assert model.training
    assert same_weights(before, model.state_dict())


def test_mistakes_are_named():
    model = small_model()
    image = images_for(model, 1)[0]
    with pytest.raises(ValueError, match="nor a label from 0 to 6"):
        explain(model, image, 7)
    with pytest.raises(ValueError, match=r"one \[channels, height, width\]"):
        explain(model, image[None])
    with pytest.raises(ValueError, match="not finite"):
        explain(model, image * math.nan)
