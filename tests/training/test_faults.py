import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import timm
import torch

from gcdm_fast.models import attach_exits, load_model
from gcdm_fast.training import Trainer, TrainingDiverged, loop, train
from tests.models.helpers import same_weights, small_model
from tests.training.helpers import QUICK, train_small

AT_ONCE = 1e-9
TWO_STEPS_AN_EPOCH = {"batch_size": 16, "averaging": 0.9}


class Killed(BaseException):
    pass


def results_in(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    metrics = [(line["epoch"], line["loss"], line["validation"]) for line in lines]
    return metrics, [(folder / f"{name}.safetensors").read_bytes() for name in ("best", "last")]


def fail_at_call(monkeypatch, owner, name, number, error):
    original, calls = getattr(owner, name), itertools.count()

    def failing(*arguments):
        if next(calls) == number:
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)


@pytest.fixture(scope="module")
def undisturbed(data, tmp_path_factory):
    return train_small(data, tmp_path_factory.mktemp("run"), **TWO_STEPS_AN_EPOCH).checkpoint.parent


@pytest.mark.parametrize("write", range(10))
def test_a_run_killed_at_any_write_ends_the_same(data, undisturbed, tmp_path, monkeypatch, write):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(loop, "_LARGEST_SAVING_SHARE", 1e9)
    fail_at_call(monkeypatch, Path, "replace", write, Killed)
    with pytest.raises(Killed):
        train_small(data, tmp_path, **TWO_STEPS_AN_EPOCH)
    train_small(data, tmp_path, **TWO_STEPS_AN_EPOCH)
    assert results_in(tmp_path) == results_in(undisturbed)


@pytest.mark.parametrize("case", ["dropout", "second phase"])
def test_stopping_at_every_chance_ends_the_same(data, undisturbed, tmp_path, case):
    options = QUICK | {"batch_size": 11, "second_phase": case == "second phase"}
    model = undisturbed / "best.safetensors"
    if case == "dropout":
        dropping = {"drop_path_rate": 0.5}
        backbone = timm.create_model("test_vit", img_size=32, **dropping)
        model = attach_exits(backbone, ["blocks.1", "blocks.5"], 3, backbone_options=dropping)
    train(model, data, tmp_path / "whole", **options)
    calls = [train(model, data, tmp_path, max_minutes=AT_ONCE, **options) for _ in range(5)]
    assert [result.finished for result in calls] == [False] * 4 + [True]
    assert results_in(tmp_path) == results_in(tmp_path / "whole")


def test_a_full_disk_leaves_a_run_that_resumes(data, undisturbed, tmp_path, monkeypatch):
    fail_at_call(monkeypatch, os, "fsync", 5, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(OSError, match=r"No space left.*\.safetensors"):
        train_small(data, tmp_path, **TWO_STEPS_AN_EPOCH)
    assert load_model(tmp_path / "last.safetensors").metadata["training"]["epoch"] == 1
    train_small(data, tmp_path, **TWO_STEPS_AN_EPOCH)
    assert results_in(tmp_path) == results_in(undisturbed)


@pytest.mark.parametrize(("step", "cause"), [(2, "the loss is nan"), (3, "a weight is not finite")])
def test_divergence_stops_the_run_and_is_never_saved(data, tmp_path, monkeypatch, step, cause):
    original, steps = Trainer.step, itertools.count()

    def spoiling(trainer, *batch):
        loss = original(trainer, *batch)
        if next(steps) == step:
            trainer.model.stages[0].head.linear.bias.data.fill_(torch.nan)
        return loss

    monkeypatch.setattr(Trainer, "step", spoiling)
    with pytest.raises(
        TrainingDiverged, match=rf"{cause} at step 4, .*last.safetensors holds epoch 1"
    ):
        train_small(data, tmp_path, batch_size=16)
    assert all(p.isfinite().all() for p in load_model(tmp_path / "last.safetensors").parameters())
    assert train_small(data, tmp_path, batch_size=16).finished


def test_a_run_that_saved_no_progress_gives_way(data, tmp_path):
    with pytest.raises(TrainingDiverged, match=r"no epoch had ended\. Try a learning rate below"):
        train_small(data, tmp_path, learning_rate=1e38)
    assert train_small(data, tmp_path).finished


def test_another_run_is_replaced_only_when_asked(data, undisturbed, tmp_path):
    out = shutil.copytree(undisturbed, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    fewer = shutil.copytree(data, tmp_path / "fewer")
    next(fewer.glob("train/*/*.png")).unlink()
    with pytest.raises(ValueError, match=r"holds another run \(its epochs is 2, not 1\)"):
        train_small(data, out, epochs=1, **TWO_STEPS_AN_EPOCH)
    with pytest.raises(ValueError, match="with other model settings"):
        train_small(data, out, "ranet", **TWO_STEPS_AN_EPOCH)
    with pytest.raises(ValueError, match="with other data"):
        train_small(fewer, out, **TWO_STEPS_AN_EPOCH)
    next(fewer.glob("train/*/*.png")).write_text("not an image")
    with pytest.raises(ValueError, match="cannot read the image"):
        train_small(fewer, out, overwrite=True)
    assert train_small(data, out, **TWO_STEPS_AN_EPOCH).finished
    assert results_in(out) == results_in(undisturbed)
    assert len(train_small(data, out, epochs=1, overwrite=True).history) == 1
    assert (out / "notes.txt").read_text() == "mine"


def test_a_checkpoint_without_a_sound_state_is_kept(data, undisturbed, tmp_path):
    out = shutil.copytree(undisturbed, tmp_path / "run")
    (out / "resume.state").write_bytes(b"cut off")
    with pytest.raises(ValueError, match=r"resume\.state is damaged"):
        train_small(data, out, **TWO_STEPS_AN_EPOCH)
    (out / "resume.state").unlink()
    with pytest.raises(ValueError, match=r"best\.safetensors exists"):
        train_small(data, out, **TWO_STEPS_AN_EPOCH)
    with pytest.raises(ValueError, match="is a file, not a folder"):
        train(small_model(num_classes=3), data, out / "best.safetensors", **QUICK)
    kept, original = (load_model(folder / "best.safetensors") for folder in (out, undisturbed))
    assert same_weights(kept.state_dict(), original.state_dict())
