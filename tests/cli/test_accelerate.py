import json

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional

import gcdm_fast as gf
from gcdm_fast.acceleration import timing
from tests.acceleration.helpers import batches, drawn, trained_network
from tests.cli.test_early_exit import run

NAMES = ["=1+1", "[red]", "a,b", "north"]
PIXELS = "--mean", "0.5,0.5,0.5", "--std", "0.125,0.125,0.125"
QUICK = "--precision", "float32", "--out", "fast.safetensors"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With data/train, data/val, and weights.pth for timm's test_resnet."""
    root = tmp_path_factory.mktemp("accelerate")
    for seed, split in enumerate(["train", "val"]):
        for index, (image, label) in enumerate(zip(*drawn(200, seed), strict=True)):
            (place := root / "data" / split / NAMES[label]).mkdir(parents=True, exist_ok=True)
            pixels = (127.5 + 255 / 8 * image).clamp(0, 255).byte().permute(1, 2, 0)
            Image.fromarray(pixels.numpy()).save(place / f"{index}.png")
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=4)
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    for images, labels in batches(3000, seed=5):
        functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    wrapped = {f"module.{key}": value for key, value in network.state_dict().items()}
    torch.save({"epoch": 1, "state_dict": wrapped}, root / "weights.pth")
    save_file(network.state_dict(), root / "weights.safetensors")
    return root


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(timing, "_SECONDS", 0)
    (folder / "fast.safetensors").unlink(missing_ok=True)


def named(weights="weights.pth", data="data"):
    size = "--image-size", 16, "--crop-fraction", 1
    return "accelerate", "timm/test_resnet", data, "--weights", weights, *size, *PIXELS, *QUICK


def test_from_weights_and_a_folder_to_answers():
    summary = json.loads(run(*named(), "--max-accuracy-drop", 0.1, "--json").stdout)
    assert summary["images"] == 200
    assert summary["accuracy_before"] > 0.7
    rows = json.loads(run("predict", "fast.safetensors", "data/val", "--json").stdout)
    right = [f"/{row['class_name']}/" in row["path"] for row in rows]
    assert sum(right) / 200 == pytest.approx(summary["accuracy_after"])
    assert gf.load_accelerated("fast.safetensors").summary.agreement == summary["agreement"]


def test_an_exported_program_and_a_folder_with_no_classes():
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(trained_network(), (drawn(2, 0)[0],), dynamic_shapes=dynamic)
    torch.export.save(program, "network.pt2")
    arguments = "accelerate", "network.pt2", "data/train", *QUICK
    assert "--mean and --std" in run(*arguments, fails=True).output
    output = run(*arguments, *PIXELS, "--held-out", "data", "--min-agreement", 0.8).stdout
    assert "On 200 images" in output
    assert "load_accelerated(path, network)" in output
    assert gf.load_accelerated("fast.safetensors", program).summary.agreement > 0.8


def test_mistakes_lose_nothing(folder):
    before = (folder / "weights.safetensors").read_bytes()
    over = "--out", "weights.safetensors", "--overwrite"
    assert "the network itself" in run(*named("weights.safetensors"), *over, fails=True).output
    assert (folder / "weights.safetensors").read_bytes() == before
    other = [part if part != "timm/test_resnet" else "timm/test_vit" for part in named()]
    assert "are not those of timm/test_vit" in run(*other, fails=True).output
    unlabelled = named("weights.safetensors", "data/val/north")
    assert "needs a folder" in run(*unlabelled, "--max-accuracy-drop", 0.1, fails=True).output
    assert "would mean nothing" in run(*named(data="data/train"), fails=True).output
    assert not (folder / "fast.safetensors").exists()
