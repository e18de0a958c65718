import pytest
import torch
from torchvision import models

from gcdm_fast.inference import inference_copy
from gcdm_fast.models import attach_exits, count_macs, load_model, save_model, with_collaboration
from tests.models.contract import check_traced, with_export, with_fx
from tests.models.helpers import FAMILIES, images_for, small_model


@pytest.fixture(params=[*FAMILIES, "attached"])
def plain(request):
    if request.param in FAMILIES:
        return small_model(request.param)
    return attach_exits(models.resnet18(), ["layer1", "layer2"], 7, image_size=16).eval()


@pytest.fixture
def model(plain):
    model = with_collaboration(plain)
    for stage in model.stages:
        torch.nn.init.normal_(stage.head.linear.weight, std=0.3)
    return model


def test_it_starts_with_the_same_answers_and_costs_more(plain):
    model, images = with_collaboration(plain), images_for(plain)
    torch.testing.assert_close(model(images), plain(images))
    width = plain.stages[1].head.linear.in_features
    assert count_macs(model)[1] - count_macs(plain)[1] == 2 * 7 * width
    assert not plain.config.collaborative


@torch.no_grad()
def test_each_exit_reads_the_logits_before_as_the_last_feature(model):
    images = images_for(model, batch=4)
    features, first = model.stages[0]((images,))
    assert features[-1] is first
    kept = tuple(feature[1:] for feature in features)
    second = model.stages[1](kept)[1]
    torch.testing.assert_close(second, model(images)[1, 1:], rtol=1e-3, atol=1e-4)
    assert not torch.allclose(model.stages[1]((*kept[:-1], -kept[-1]))[1], second)


def test_it_saves_loads_traces_and_folds(model, tmp_path):
    save_model(model, tmp_path / "model.safetensors")
    loaded, images = load_model(tmp_path / "model.safetensors"), images_for(model)
    assert torch.equal(loaded(images), model(images))
    check_traced(loaded, with_fx)
    torch.testing.assert_close(inference_copy(loaded)(images), model(images), rtol=1e-3, atol=1e-4)
    with pytest.raises(ValueError, match="already collaborate"):
        with_collaboration(loaded)


def test_it_exports():
    check_traced(with_collaboration(small_model()), with_export)
