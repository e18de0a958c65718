import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from gcdm_fast.cli.main import app
from gcdm_fast.data import read_image
from gcdm_fast.models import count_macs, save_model
from gcdm_fast.ops import decide
from tests.data.helpers import write_classes
from tests.models.helpers import small_model, write_authors_checkpoint

CLASSES = ["zebra", "[red]", "ant"]


def run(*arguments):
    return CliRunner().invoke(app, ["evaluate", "--device", "cpu", *map(str, arguments)])


def error_of(*arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.fixture
def model():
    return small_model(num_classes=3, class_names=CLASSES)


@pytest.fixture
def checkpoint(model, tmp_path):
    save_model(model, tmp_path / "best.safetensors")
    return tmp_path / "best.safetensors"


@pytest.fixture
def data(tmp_path):
    write_classes(tmp_path / "[bold]data" / "val", {"zebra": 4, "[red]": 2, "ant": 1})
    return tmp_path / "[bold]data"


def test_json_equals_scoring_each_image_alone(model, checkpoint, data):
    paths = sorted(data.glob("val/*/*.png"))
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in paths])
    with torch.no_grad():
        logits = torch.cat([model(model.preprocessing(read_image(p))[None]) for p in paths], dim=1)
    result = json.loads(run(checkpoint, data, "--json", "--batch-size", 3).stdout)
    for key, answers in {"plain": logits.argmax(-1), "fused": decide(logits).label}.items():
        assert result[key] == pytest.approx(((answers == labels).sum(1) * 100 / 7).tolist())
    assert (result["images"], result["macs"]) == (7, count_macs(model))
    assert result["plain_top5"] == result["fused_top5"] == [100] * 3


def test_the_table_has_a_row_for_each_exit(checkpoint, data):
    figures = json.loads(run(checkpoint, data, "--json").stdout)
    lines = run(checkpoint, data).stdout.splitlines()
    assert lines[0] == f"7 images from {data / 'val'}, on cpu"
    last = [figures[key][-1] for key in ("plain", "fused", "plain_top5", "fused_top5")]
    expected = ["3", *(f"{value:.2f}" for value in [figures["macs"][-1] / 1e6, *last])]
    assert expected in [line.replace("│", " ").split() for line in lines]
    assert f"Balanced top-1: {figures['balanced'][-1]:.2f}" in lines[-1]


def test_an_authors_checkpoint_asks_for_what_it_lacks(data, tmp_path):
    checkpoint = write_authors_checkpoint(tmp_path / "model.pth.tar", classes=4)
    statistics = ["--mean", "0.5,0.5,0.5", "--std", "0.2,0.2,0.2"]
    assert "give --mean and --std" in error_of(checkpoint, data)
    assert "has 3 class folders, but the checkpoint has 4" in error_of(
        checkpoint, data, *statistics
    )
    (tmp_path / "classes.txt").write_text("\n".join([*CLASSES, "bee"]))
    result = run(checkpoint, data, *statistics, "--classes", tmp_path / "classes.txt", "--json")
    assert len(json.loads(result.stdout)["fused"]) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "abacus"], "--device abacus is not a device"),
        (["--device", "cuda:99"], "--device cuda:99 is not available"),
        (["--batch-size", 0], "batch_size must be an integer from 1"),
        (["--mean", "0.5"], "must be given together"),
        (["--mean", "a", "--std", "1"], "--mean must be numbers between commas"),
        (["--mean", "0", "--std", "1"], "but the model takes (3, 16, 16)"),
    ],
)
def test_a_bad_option_gives_one_line(checkpoint, data, options, message):
    assert message in error_of(checkpoint, data, *options)


def test_bad_files_give_one_line_that_names_them(checkpoint, data):
    assert "nowhere: No such file" in error_of(data / "nowhere", data)
    assert "nowhere: No such file" in error_of(checkpoint, data / "nowhere")
    assert "00.png is not a checkpoint" in error_of(data / "val/ant/00.png", data)
    (data / "val/ant/[blue]\n.png").write_text("not an image")
    assert r"ant/[blue]\n.png: it is damaged" in error_of(checkpoint, data)
    write_classes(data / "val", {"<b>": 1})
    assert "the folder '<b>'" in error_of(checkpoint, data)


@pytest.mark.parametrize("arguments", [["--help"], ["evaluate", "--help"]])
def test_help_does_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gcdm_fast.cli.main", *arguments]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=root)
    assert "top-1" in result.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
