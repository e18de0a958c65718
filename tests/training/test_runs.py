"""A run loses nothing, passes nothing off as its own, and keeps its validation images clean."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import gcdm_fast as gf
from gcdm_fast.data import ClassFolders, ImageLoader, open_calibration_set
from gcdm_fast.training import train
from gcdm_fast.training.run_folder import RunFolder
from tests.data.test_mirroring import draw_classes
from tests.inference.test_owners_code import Rescaling
from tests.models.helpers import images_for, small_model
from tests.training.early_runs import train_early, write_numbered
from tests.training.helpers import QUICK, train_small

AT_ONCE = 1e-9


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    return train_small(data, tmp_path_factory.mktemp("run")).checkpoint.parent


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_run_never_replaces_its_own_start(data, finished, out):
    with pytest.raises(ValueError, match=r"would replace .*best\.safetensors, its start"):
        train(out / "best.safetensors", data, out, overwrite=True, **QUICK)
    assert (out / "best.safetensors").read_bytes() == (finished / "best.safetensors").read_bytes()


def test_an_overwritten_run_stays_until_the_new_one_has_an_epoch(data, finished, out):
    for _ in range(2):
        train_small(data, out, overwrite=True, max_minutes=AT_ONCE)
        kept = out / "overwritten-run" / "best.safetensors"
        assert kept.read_bytes() == (finished / "best.safetensors").read_bytes()
    assert train_small(data, out).finished
    assert not kept.parent.exists()


def test_two_runs_cannot_share_a_folder(data, tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(ValueError, match="another run is training"):
        train_small(data, tmp_path, overwrite=True)
    assert train_small(data, tmp_path).finished


def test_another_model_is_not_answered_with_the_folders(data, out):
    reweighted, changed = small_model(num_classes=3), small_model(num_classes=3)
    nn.init.normal_(reweighted.stages[0].head.linear.weight)
    changed.stages[0].head.pool.first.relu = nn.SiLU()
    for model, cause in {reweighted: "starting weights", changed: "layers"}.items():
        with pytest.raises(ValueError, match=f"another run .with other {cause}"):
            train(model, data, out, **QUICK)


def test_a_script_that_draws_new_weights_resumes_but_other_trained_ones_do_not(data, tmp_path):
    def fresh():
        return small_model(num_classes=3).config.build().apply(redraw)

    def redraw(module):
        if isinstance(module, nn.Conv2d):
            nn.init.normal_(module.weight, std=0.1, generator=generator)

    generator = torch.Generator().manual_seed(0)
    first, second = fresh(), fresh()
    first.preprocessing = second.preprocessing = small_model().preprocessing
    train(first, data, tmp_path, max_minutes=AT_ONCE, **QUICK)
    with pytest.raises(ValueError, match="with other starting weights"):
        train_small(data, tmp_path)
    assert train(second, data, tmp_path, **QUICK).finished


def test_a_damaged_state_is_not_resumed(data, out):
    content = (out / "resume.state").read_bytes()
    (out / "resume.state").write_bytes(content[:-100] + bytes(100))
    with pytest.raises(ValueError, match=r"resume\.state is damaged"):
        train_small(data, out)


def test_a_run_learns_at_its_start_whether_its_result_will_open(data, tmp_path):
    model = small_model(num_classes=3)
    model.stages[0].head.pool.first.relu = nn.SiLU()
    result = train(model, data, tmp_path / "changed", **QUICK)
    images = images_for(model)
    torch.testing.assert_close(gf.load_model(result.checkpoint)(images), result.model(images))
    model.__class__ = Rescaling
    with pytest.warns(UserWarning, match="into=model.*forward of its own"):
        train(model, data, tmp_path / "own", max_minutes=AT_ONCE, **QUICK)
    model.metadata["unstorable"] = object()
    with pytest.raises(ValueError, match="cannot be stored as JSON"):
        train(model, data, tmp_path / "unstorable", **QUICK)
    assert not (tmp_path / "unstorable").exists()


@pytest.mark.parametrize("kind", ["msdnet", "attached"])
def test_a_run_begun_in_format_1_goes_on_to_its_end(kind, tmp_path):
    data, out = write_numbered(tmp_path / "data"), tmp_path / "run"
    out.mkdir()
    shutil.copy(Path(__file__).parent / "data" / f"version1_{kind}.state", out / "resume.state")
    train_early(kind, data, out, max_minutes=AT_ONCE)
    assert RunFolder(out).read().position.step == 2
    result = train_early(kind, data, out)
    assert result.finished
    assert result.recipe.flip is True
    assert gf.load_model(result.checkpoint).class_names == ("1", "10", "2")


def test_fine_tuning_on_a_changed_folder_holds_out_nothing_that_was_trained_on(
    data, finished, tmp_path
):
    folder = shutil.copytree(data / "train", tmp_path / "data")
    first = gf.load_model(finished / "best.safetensors")
    held_out = first.metadata["split"]["validation"]
    (folder / held_out[0]).unlink()
    tuned = train(first, folder, tmp_path / "run", **QUICK | {"seed": 1}).model
    assert tuned.metadata["split"]["validation"] == list(held_out[1:])
    assert len(open_calibration_set(folder, tuned, all_images=True)) == 2
    everything = ImageLoader(ClassFolders(folder), tuned.preprocessing)
    assert gf.calibrate(tuned, everything, budget=1).calibration.images == 2


def test_classes_that_differ_by_direction_are_learnt(tmp_path):
    (tmp_path / "data").mkdir()
    draw_classes(tmp_path / "data", ["left", "right"], 150, seed=0)
    options = QUICK | {"epochs": 8, "batch_size": 16, "learning_rate": 0.1}
    result = train(small_model(num_classes=2), tmp_path / "data", tmp_path / "run", **options)
    assert result.best.validation.fused[-1] >= 90


def test_deep_images_train_in_one_range_that_the_checkpoint_keeps(tmp_path):
    for name, level in {"cold": -20, "hot": 60}.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(10):
            values = level + np.linspace(0, index + 1, 256, dtype=np.float32).reshape(16, 16)
            Image.fromarray(values).save(tmp_path / "data" / name / f"{index}.tif")
    result = train(small_model(num_classes=2), tmp_path / "data", tmp_path / "run", **QUICK)
    assert gf.load_model(result.checkpoint).preprocessing.value_range == (-20, 70)


def test_a_default_device_does_not_disturb_a_run_elsewhere(data, finished, tmp_path):
    model = small_model(num_classes=3)
    with torch.device("meta"):
        checkpoint = train(model, data, tmp_path, **QUICK).checkpoint
    assert checkpoint.read_bytes() == (finished / "best.safetensors").read_bytes()
