import base64
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from PIL import Image
from typer.testing import CliRunner

from gcdm_fast.cli.main import app
from gcdm_fast.data import ImageLoader
from gcdm_fast.models import save_model
from tests.data.helpers import write_classes
from tests.examples import ROOT
from tests.models.helpers import small_model

CLASSES = ["<b>", "$x$", "[red]"]
RUNS = {"_$x$ <b>": [1, 1, 1], "[red]": [2]}


def run(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"])


def error_of(*arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr


def texts_of(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data"), dict.fromkeys(CLASSES, 6))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")
    for name, layers in RUNS.items():
        model = small_model(num_classes=3, class_names=CLASSES, layers_per_block=layers)
        save_model(model, runs / name / "best.safetensors")
    return [runs / name / "best.safetensors" for name in RUNS]


@pytest.fixture(scope="module")
def both(checkpoints, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    result = run("report", *checkpoints, data, "--out", out)
    assert result.exit_code == 0, result.output
    return out, result.stdout


def test_the_numbers_are_evaluates(both, checkpoints, data):
    numbers = json.loads((both[0] / "report.json").read_text())
    assert list(numbers["models"]) == list(RUNS)
    for checkpoint, model in zip(checkpoints, numbers["models"].values(), strict=True):
        expected = json.loads(run("evaluate", checkpoint, data, "--curve", "--json").stdout)
        assert [model["anytime"][way] for way in ("plain", "fused")] == [
            expected[way] for way in ("plain", "fused")
        ]
        curve = model["rules"]["cdm"]["curve"]
        assert all(point.pop("seconds") > 0 for point in curve)
        assert curve == expected["fused_curve"]
        assert "synthetic" in model["notes"]["ood"]
        assert model["uncertainty"]["fused_margin"][-1]["ood_auroc"] != 0.5
    (pair,) = numbers["comparisons"]
    first, second = (model["anytime"]["fused"][-1] for model in numbers["models"].values())
    assert (pair["baseline"], pair["model"]) == tuple(RUNS)
    assert pair["fused"]["points"] == pytest.approx(second - first)


def test_the_page_stands_alone_and_names_stay_text(both):
    out, printed = both
    page = (out / "index.html").read_text("utf-8")
    assert all(name in printed for name in RUNS)
    assert "_$x$ &lt;b&gt;" in page
    assert "$x$ <b>" not in page
    assert "<th><b>" not in page
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert [link for link in links if not link.startswith(("#", "data:"))] == ["report.json"]
    assert all(f'id="{link[1:]}"' in page for link in links if link.startswith("#"))
    figures = [base64.b64decode(link.split(",")[1]) for link in links if link.startswith("data:")]
    texts = {text for figure in figures for text in texts_of(figure)}
    assert "1. _$x$ <b>" in texts
    assert texts & set(CLASSES)


def test_nothing_is_overwritten_unasked(checkpoints, data, tmp_path, monkeypatch):
    (tmp_path / "index.html").write_text("mine")
    (tmp_path / "notes.txt").write_text("mine")
    arguments = "report", checkpoints[1], data, "--out"
    assert "pass --overwrite" in error_of(*arguments, tmp_path)
    assert "is not a folder" in error_of(*arguments, tmp_path / "notes.txt")
    assert (tmp_path / "index.html").read_text() == "mine"

    passes, iterate = [], ImageLoader.__iter__

    def counted(loader):
        yield from iterate(loader)
        passes.append(len(loader.dataset))

    monkeypatch.setattr(ImageLoader, "__iter__", counted)
    other = write_classes(tmp_path / "other", {"[red]": 4})
    options = "--overwrite", "--json", "--ood", data / "<b>", "--validation", other
    printed = run(*arguments, tmp_path, *options).stdout
    assert printed == (tmp_path / "report.json").read_text()
    (model,) = json.loads(printed)["models"].values()
    assert passes == [model[f"{kind}images"] for kind in ("", "validation_", "ood_")] == [18, 4, 6]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_explain_draws_each_exit_and_the_fusion(checkpoints, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = "explain", checkpoints[0], data / "<b>/00.png"
    assert "[red]" in run(*arguments, "--target", "[red]").stdout
    with Image.open("00-gradcam.png") as figure:
        assert figure.format == "PNG"
    assert "pass --overwrite" in error_of(*arguments)
    assert "must be one of .png" in error_of(*arguments, "--out", "figure.txt")
    result = json.loads(run(*arguments, "--out", "a.svg", "--target", "$x$", "--json").stdout)
    assert [view["exit"] for view in (*result["exits"], result["fused"])] == [0, 1, 2, None]
    assert texts_of((tmp_path / "a.svg").read_bytes()).count("$x$") == 4


def test_the_library_loads_nothing_heavy_until_it_draws():
    program = "import sys, gcdm_fast; gcdm_fast.analyse; print(*sys.modules)"
    command = [sys.executable, "-c", program]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    assert not {"matplotlib", "captum", "triton", "torchvision"} & set(loaded.split())
