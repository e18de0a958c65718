import errno
import json
import os

import pytest
import safetensors
import safetensors.torch
import torch

from gcdm_fast.models import ModelConfig, MultiExitModel, load_model, save_model
from tests.models.helpers import DATA, FAMILIES, images_for, normal_draws, same_weights, small_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "best.safetensors"


@pytest.mark.parametrize("family", FAMILIES)
def test_round_trip(family, path):
    names = ["[red]", "é", "=1+1"]
    model = small_model(family, num_classes=3, class_names=names, image_size=(9, 14))
    model.metadata["epoch"] = 4
    save_model(model.to(memory_format=torch.channels_last), path, metadata={"split": [3, 1]})
    loaded = load_model(str(path))
    assert not loaded.training
    assert same_weights(loaded.state_dict(), model.state_dict())
    assert (loaded.config, loaded.preprocessing) == (model.config, model.preprocessing)
    assert loaded.class_names == tuple(names)
    assert loaded.metadata == {"epoch": 4, "split": [3, 1]}
    torch.testing.assert_close(loaded(images_for(model)), model(images_for(model)))


@pytest.mark.parametrize("family", [*FAMILIES, "attached"])
def test_format_version_1_still_loads(family):
    model = load_model(DATA / f"version1_{family}.safetensors")
    assert (model.config.family, model.class_names) == (family, ("cat", "dog", "émeu"))
    assert model.preprocessing.image_size == (16, 16)
    logits = model(normal_draws("images", [1, *model.input_shape]))
    torch.testing.assert_close(logits, torch.tensor(model.metadata["logits"]), rtol=0, atol=1e-4)


def test_the_same_model_gives_the_same_bytes(path):
    save_model(small_model(), path)
    first = path.read_bytes()
    save_model(load_model(path), path)
    assert path.read_bytes() == first


def test_a_loaded_model_does_not_depend_on_its_file(path):
    model = small_model()
    save_model(model, path)
    loaded = load_model(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert same_weights(loaded.state_dict(), model.state_dict())


def test_a_full_disk_leaves_the_last_checkpoint(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save_model(small_model(), path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device.*best.safetensors"):
        save_model(small_model("ranet"), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("value", [torch.ones(1), float("nan")])
def test_metadata_must_be_json(path, value):
    with pytest.raises(ValueError, match="metadata cannot be stored as JSON"):
        save_model(small_model(), path, metadata={"loss": value})
    assert not path.exists()


def test_a_model_of_ones_own_loads_into_its_code(path):
    def own():
        return MultiExitModel(small_model().stages, ModelConfig(num_classes=7, image_size=16))

    model = own()
    torch.nn.init.ones_(model.stages[0].head.linear.bias)
    save_model(model, path)
    with pytest.raises(ValueError, match=r"load_model\(path, into=model\)"):
        load_model(path)
    assert same_weights(load_model(path, into=own()).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(format_version=3), "format version 3.*upgrade"),
        (lambda d: d.pop("format_version"), "no format version"),
        (lambda d: d.pop("class_names"), "no valid 'class_names'"),
        (lambda d: d.update(family="future"), "family must be one of"),
        (lambda d: d["config"].pop("growth"), "needs the field 'growth'"),
        (lambda d: d["config"].update(num_classes=8), r"linear.weight is \(7, 8\) in the file"),
        (lambda d: d["preprocessing"].update(std=[0, 0, 0]), "std must be 3 positive numbers"),
    ],
)
def test_a_wrong_description_is_explained(path, edit, message):
    model = small_model()
    save_model(model, path)
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["gcdm_fast"])
    edit(description)
    safetensors.torch.save_file(model.state_dict(), path, {"gcdm_fast": json.dumps(description)})
    with pytest.raises(ValueError, match=f"best.safetensors: .*{message}"):
        load_model(path)


def test_a_foreign_safetensors_file_is_refused(path):
    safetensors.torch.save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="not a gcdm_fast checkpoint"):
        load_model(path)


@pytest.mark.parametrize("length", [20, -1])
def test_a_cut_off_file_is_refused(path, length):
    save_model(small_model(), path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="not a whole checkpoint"):
        load_model(path)


def test_a_version_1_model_that_dropped_its_backbones_end_keeps_its_exits():
    model = load_model(DATA / "version1_cut_short.safetensors")
    logits = model(normal_draws("images", [1, *model.input_shape]))
    torch.testing.assert_close(logits, torch.tensor(model.metadata["logits"]), rtol=0, atol=1e-4)
