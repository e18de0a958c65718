import copy
import json
import shutil

import pytest
import timm
import torch
from torchvision import models

from gcdm_fast.data import ImageLoader, open_test_set, open_validation_set
from gcdm_fast.data.batches import TrainingBatches
from gcdm_fast.inference import evaluate
from gcdm_fast.models import attach_exits, load_model
from gcdm_fast.training import train
from tests.data.helpers import write_fashion_mnist
from tests.models.helpers import FAMILIES, same_weights, small_model
from tests.training.helpers import COLOURS, QUICK, needs_gpu, train_small, write_colours


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_learns_and_the_checkpoint_reproduces_its_figures(data, tmp_path, family, device):
    result = train_small(data, tmp_path, family, epochs=6, device=device)
    assert result.finished
    assert result.test.fused[-1] == 100
    assert result.history[-1].loss < result.history[0].loss
    model = load_model(tmp_path / "best.safetensors", device=device)
    assert model.class_names == tuple(COLOURS)
    assert same_weights(model.state_dict(), result.model.state_dict())
    assert model.metadata["training"]["epoch"] == result.best.epoch
    assert result.best.score == max(epoch.score for epoch in result.history)
    figures = {open_validation_set: result.best.validation, open_test_set: result.test}
    for open_set, expected in figures.items():
        again = evaluate(model, ImageLoader(open_set(data, model), model.preprocessing))
        assert vars(again).items() >= vars(expected).items()
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in lines] == [e.loss for e in result.history]


def test_neither_held_out_nor_test_images_are_trained_on(data, tmp_path, monkeypatch):
    trained_on, original = set(), TrainingBatches.epoch

    def watched(batches, *position):
        trained_on.update(batches.loader.dataset.paths)
        return original(batches, *position)

    monkeypatch.setattr(TrainingBatches, "epoch", watched)
    model = train_small(data, tmp_path, epochs=1).model
    held_out = set(open_validation_set(data, model).paths)
    assert trained_on == set(map(str, data.glob("train/*/*.png"))) - held_out
    assert len(held_out) == 3


def test_the_test_set_changes_nothing(data, tmp_path):
    shutil.copytree(data / "train", tmp_path / "flat")
    without, with_test = train_small(tmp_path / "flat", tmp_path / "a"), train_small(data, tmp_path)
    assert without.test is None
    assert without.checkpoint.read_bytes() == with_test.checkpoint.read_bytes()


def test_the_callers_model_and_generator_are_left_alone(data, tmp_path):
    model = small_model(num_classes=3)
    weights, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    train(model, data, tmp_path, **QUICK)
    assert torch.equal(torch.get_rng_state(), generator)
    assert same_weights(model.state_dict(), weights)
    assert (model.metadata, model.class_names, model.training) == ({}, None, False)


def test_a_preset_takes_the_shape_of_a_named_data_set(tmp_path):
    root = write_fashion_mnist(tmp_path)
    options = QUICK | {"epochs": 1, "batch_size": 64, "root": root, "recipe": "paper"}
    result = train("msdnet_cifar_tiny", "fashion-mnist", tmp_path / "run", **options)
    assert (result.model.input_shape, result.model.class_names[0]) == ((1, 28, 28), "T-shirt/top")
    assert (result.recipe.batch_size, result.test.images) == (20, 30)


def test_large_images_are_cropped_at_random(data, tmp_path):
    model = small_model(num_classes=3, stem="imagenet", image_size=(72, 80))
    result = train(model, data, tmp_path, **QUICK | {"epochs": 4, "workers": 2})
    assert result.recipe.min_crop_area < 1
    assert result.history[-1].loss < result.history[0].loss


@pytest.mark.parametrize(("family", "loss"), [("msdnet", "cross-entropy"), ("ranet", "softmax")])
def test_the_second_phase_keeps_the_split_and_the_subset(data, tmp_path, family, loss):
    model, options = small_model(family, num_classes=2), QUICK | {"loss": loss, "epochs": 1}
    classes = ["pré vert", "[red]"]
    first = train(model, data, tmp_path, classes=classes, gradient_equilibrium=True, **options)
    second = train(first.checkpoint, data, tmp_path / "2", second_phase=True, seed=5, **options)
    before, after = load_model(first.checkpoint), load_model(second.checkpoint)
    assert after.config.collaborative
    assert after.metadata["split"] == before.metadata["split"]
    assert (after.class_names, second.test.images) == (tuple(classes), 6)
    assert same_weights(after.stages[1].body.state_dict(), before.stages[1].body.state_dict())


def test_going_on_with_other_data_holds_out_anew(data, tmp_path):
    first, other = train_small(data, tmp_path, epochs=1), write_colours(tmp_path / "other", train=5)
    with pytest.raises(ValueError, match="not the data that the model was trained on"):
        train(first.checkpoint, other, tmp_path / "2", second_phase=True, **QUICK)
    second = train(first.checkpoint, other, tmp_path / "2", **QUICK)
    assert len(open_validation_set(other, second.model)) == 3


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", ["resnet", "convnext", "vit"])
def test_a_backbone_trains_frozen_or_not(data, tmp_path, name, freeze):
    backbone, exits = {
        "resnet": lambda: (models.resnet18(), ["layer1", "layer2"]),
        "convnext": lambda: (timm.create_model("test_convnext"), ["stages.1", "stages.3"]),
        "vit": lambda: (timm.create_model("test_vit", img_size=32), ["blocks.1", "blocks.5"]),
    }[name]()
    model = attach_exits(backbone, exits, 3, freeze=freeze, image_size=32)
    loaded = load_model(train(model, data, tmp_path, **QUICK | {"epochs": 1}).checkpoint)
    for old, new in zip(model.stages, loaded.stages, strict=True):
        assert same_weights(old.body.state_dict(), new.body.state_dict()) == freeze
        assert not torch.equal(old.head.linear.weight, new.head.linear.weight)


def test_a_backbone_by_name_gets_its_pretrained_weights(data, tmp_path, monkeypatch):
    published = models.resnet18().state_dict()
    monkeypatch.setattr(models.ResNet18_Weights, "get_state_dict", lambda *_, **__: published)
    options = QUICK | {"exits": ["layer1", "layer2"], "freeze": True, "image_size": 16}
    model = load_model(train("torchvision/resnet18", data, tmp_path, **options).checkpoint)
    assert torch.equal(model.stages[0].body.backbone.conv1.weight, published["conv1.weight"])


def test_a_model_that_does_not_fit_the_data_is_refused(data, tmp_path):
    with pytest.raises(ValueError, match="the model has 7 classes, and the data 3"):
        train(small_model(), data, tmp_path)
    with pytest.raises(ValueError, match="class 'pré vert', which the model lacks"):
        train(small_model(num_classes=2, class_names=["=1+1", "[red]"]), data, tmp_path)
    with pytest.raises(TypeError, match="got Linear"):
        train(torch.nn.Linear(1, 1), data, tmp_path)
    assert not list(tmp_path.iterdir())
