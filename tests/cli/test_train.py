import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gcdm_fast.cli.main import app
from gcdm_fast.models import load_model
from tests.training.helpers import write_colours

TINY = ["--model", "msdnet_cifar_tiny", "--image-size", 8, "--device", "cpu"]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("data"), train=6)


def test_a_subset_trains_and_then_evaluates_with_no_flags(data, tmp_path):
    classes, out = tmp_path / "classes.txt", tmp_path / "[bold]run"
    classes.write_text("pré vert\n[red]\n", encoding="utf-8")
    command = ["train", data, *TINY, "--out", out, "--classes", classes, "--epochs", 2]
    first = run(*command)
    assert "Epoch 2/2: loss" in first.stderr
    assert f"is in {out / 'best.safetensors'}" in first.stdout
    assert load_model(out / "best.safetensors").class_names == ("pré vert", "[red]")
    summary = json.loads(run(*command, "--json").stdout)
    scores = json.loads(run("evaluate", summary["checkpoint"], data, "--json").stdout)
    assert (scores["images"], scores["fused"]) == (6, summary["test"]["fused"])
    assert first.stdout.splitlines()[-2].split("│")[-2].strip() == f"{scores['fused'][-1]:.2f}"


def test_switches_reach_the_recipe(data, tmp_path):
    switches = "--recipe paper --loss mse --js-weight 0 --temperatures 1 --gradient-equilibrium"
    switches += " --lr 0.02 --batch-size 4 --set flip=false --set schedule=cosine --json"
    result = run("train", data, *TINY, "--out", tmp_path, "--max-minutes", 1e-9, *switches.split())
    summary = json.loads(result.stdout)
    expected = {"epochs": 300, "loss": "mse", "js_weight": 0, "temperatures": [1], "flip": False}
    expected |= {"gradient_equilibrium": True, "learning_rate": 0.02, "schedule": "cosine"}
    assert {name: summary["recipe"][name] for name in expected} == expected
    assert (summary["finished"], summary["checkpoint"]) == (False, None)


def test_a_killed_process_resumes_to_the_same_weights(data, tmp_path):
    command = list(map(str, ["train", data, *TINY, "--epochs", 4, "--batch-size", 4, "--out"]))
    launch = [sys.executable, "-m", "gcdm_fast.cli.main", *command, tmp_path / "killed"]
    with subprocess.Popen(launch, stderr=subprocess.PIPE, cwd=Path(__file__).parents[2]) as process:
        assert any(line.startswith(b"Epoch 1/4") for line in process.stderr)
        process.kill()
    assert "resuming after step" in run(*command, tmp_path / "killed").stderr
    run(*command, tmp_path / "whole")
    killed, whole = (tmp_path / name / "last.safetensors" for name in ("killed", "whole"))
    assert killed.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--model", "msdnet_cifar_tny"],
            "unknown preset 'msdnet_cifar_tny'; try msdnet_cifar_tiny",
        ),
        (["--model", "timm/resnet18", "--weights", "gone.pth"], "gone.pth"),
        (["--model", "timm/resnet18.nonsense", "--exits", "layer1"], "cannot make timm/resnet18"),
        (["--model", "torchvision/resnet18.nonsense", "--exits", "layer1"], "cannot make"),
        (["--model", "gone.safetensors"], "--image-size goes with a preset or a backbone"),
        (["--freeze"], "go with a backbone"),
        (["--second-phase"], "--second-phase needs a trained model"),
        (["--recipe", "mine"], "recipe must be one of default, paper"),
        (["--epochs", 0], "epochs must be an integer from 1"),
        (["--batch-size", 1], "a batch needs at least 2 images"),
        (["--temperatures", "hot"], "--temperatures must be numbers"),
        (["--set", "flip"], "--set takes NAME=VALUE"),
        (["--set", "out=1"], "Recipe has no field 'out'"),
        (["--max-minutes", 0], "max_minutes must be positive"),
        (["--classes", "gone.txt"], "gone.txt: No such file"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(data, tmp_path, options, message):
    result = run("train", data, *TINY, "--out", tmp_path / "run", *options)
    (line,) = result.stderr.splitlines()
    assert message in line
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
