"""The commands calibrate, predict and export, and evaluate's budget curve."""

import csv
import io
import json
import os
from itertools import count, islice

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import gcdm_fast as gf
from gcdm_fast.cli.main import app
from gcdm_fast.data import read_image
from tests.data.helpers import write_classes
from tests.inference.helpers import simulate
from tests.models.helpers import small_model

CLASSES = ["=1+1", "[red]", "a,b"]


def run(*arguments, fails=False):
    device = [] if arguments[0] == "export" else ["--device", "cpu"]
    result = CliRunner().invoke(app, [*map(str, arguments), *device], catch_exceptions=False)
    assert result.exit_code == fails, result.output
    return result


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A folder with the model as m.safetensors, and data/val."""
    monkeypatch.chdir(tmp_path)
    model = small_model(num_classes=3, class_names=CLASSES)
    gf.save_model(model, "m.safetensors")
    write_classes(tmp_path / "data" / "val", dict.fromkeys(CLASSES, 6))
    return model


def calibrate(*options, **expectation):
    return run("calibrate", "m.safetensors", "data", "--out", "p.json", *options, **expectation)


def test_calibrate_then_predict(model, tmp_path):
    write_classes(tmp_path / "data" / "test", dict.fromkeys(CLASSES, 1))
    printed = json.loads(calibrate("--budget", 0.8, "--json").stdout)
    assert printed == json.loads((tmp_path / "p.json").read_text())
    assert printed["calibration"]["images"] == 18

    output = run(
        "predict", "m.safetensors", "data/val", "--policy", "p.json", "--json", "--batch-size", 4
    )
    rows = json.loads(output.stdout)
    paths = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("data/val/*/*"))
    assert [row["path"] for row in rows] == paths
    images = torch.stack([model.preprocessing(read_image(path)) for path in paths])
    expected = simulate(model, images, gf.load_policy("p.json"))
    assert [row["exit"] for row in rows] == expected.exit.tolist()
    assert [row["class_name"] for row in rows] == [CLASSES[label] for label in expected.label]
    assert [row["confidence"] for row in rows] == pytest.approx(
        expected.confidence.tolist(), abs=1e-3
    )


def test_calibrate_uses_the_split_that_training_held_out(model, tmp_path):
    write_classes(tmp_path / "pets", {"cat": 10, "dog": 10})
    run("train", "pets", "--model", "msdnet_cifar_tiny", "--epochs", 1, "--out", "run")
    common = ["run/best.safetensors", "--budget", 0.5, "--out", "p.json", "--overwrite", "--json"]
    assert json.loads(run("calibrate", *common, "pets").stdout)["calibration"]["images"] < 10
    write_classes(tmp_path / "copies", {"cat": 2, "dog": 1})
    assert "trained on every image" in run("calibrate", *common, "copies", fails=True).stderr
    for number, name in enumerate(["cat", "cat", "dog"]):
        (tmp_path / "others/test" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 9), (number, 7, 7)).save(tmp_path / f"others/test/{name}/{number}.png")
    assert "--all-images" in run("calibrate", *common, "others", fails=True).stderr
    other = run("calibrate", *common, "others", "--all-images")
    assert json.loads(other.stdout)["calibration"]["images"] == 3


def test_calibrate_overwrites_only_when_asked(model, tmp_path):
    assert "More images would help" in calibrate("--max-accuracy-drop", 0.001).stdout
    before = (tmp_path / "p.json").read_text()
    assert "--overwrite" in calibrate("--budget", 0.9, fails=True).stderr
    assert "first exit's cost" in calibrate("--budget", 0.01, "--overwrite", fails=True).stderr
    assert "either --budget or" in calibrate("--overwrite", fails=True).stderr
    assert (tmp_path / "p.json").read_text() == before


def test_a_policy_for_another_model(model):
    calibrate("--budget", 0.9)
    gf.save_model(small_model("ranet"), "other.safetensors")
    for command in (["predict", "data"], ["export", "--out", "onnx"]):
        result = run(
            command[0], "other.safetensors", *command[1:], "--policy", "p.json", fails=True
        )
        assert "made for another model" in result.stderr


def test_unreadable_files_are_named_and_cost_no_other_result(model, tmp_path, monkeypatch):
    (tmp_path / "data/val/[red]/broken.png").write_bytes(b"not an image")
    for folder in ("empty", "data/locked"):
        (tmp_path / folder).mkdir()
    os.mkfifo("data/val/pipe.png")
    scandir = os.scandir

    def refusing(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    result = run(
        "predict", "m.safetensors", "gone.png", "x" * 300, "empty", "data", "--json", fails=True
    )
    rows = json.loads(result.stdout)
    failed = [row["path"] for row in rows if row["error"]]
    assert failed == ["gone.png", "x" * 300, "empty", "data/val/[red]/broken.png", "data/locked"]
    assert all(path in result.stderr for path in failed)
    assert sum(row["label"] is not None for row in rows) == 18


@pytest.mark.parametrize("label", range(3))
def test_names_stay_text(model, tmp_path, label):
    for stage in model.stages:
        stage.head.linear.bias.data[label] = 100
    gf.save_model(model, "m.safetensors")
    next(tmp_path.glob("data/val/*/*")).rename("@é\x1b.png")
    (row,) = csv.DictReader(
        io.StringIO(run("predict", "m.safetensors", "@é\x1b.png", "--csv").stdout)
    )
    assert (row["path"], row["class_name"]) == ("'@é\\x1b.png", ["'=1+1", "[red]", "a,b"][label])
    _, line = run("predict", "m.safetensors", "@é\x1b.png").stdout.splitlines()
    assert line.startswith(CLASSES[label])
    assert line.endswith(f"{model.num_exits}  @é\\x1b.png")


@pytest.mark.parametrize("workers", [0, 2])
def test_files_are_read_only_as_results_are_taken(model, tmp_path, workers):
    image, taken = next(tmp_path.glob("data/val/*/*")), count()
    endless = (image for _ in taken)
    results = gf.predict_files(gf.EarlyExit(model), endless, batch_size=4, workers=workers)
    assert len(list(islice(results, 10))) == 10
    assert next(taken) <= 24


def test_export(model, tmp_path):
    files = json.loads(run("export", "m.safetensors", "--out", "onnx", "--json").stdout)["files"]
    assert len(files) == model.num_exits + 2
    assert json.loads((tmp_path / "onnx/model.json").read_text())["class_names"] == CLASSES


def test_evaluate_gives_both_curves(model):
    result = json.loads(run("evaluate", "m.safetensors", "data", "--curve", "--json").stdout)
    for curve in (result["plain_curve"], result["fused_curve"]):
        assert len(curve) == 39
        assert result["macs"][0] <= curve[0]["macs"] < curve[-1]["macs"] <= result["macs"][-1]
    assert "1.95" in run("evaluate", "m.safetensors", "data", "--curve").stdout
