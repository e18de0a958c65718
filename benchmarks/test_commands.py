"""What people wait for, each in a fresh process: imports, and whole commands on image files."""

import json
import subprocess
import sys
from dataclasses import asdict
from functools import partial
from tempfile import mkdtemp

import numpy as np
import pytest
import torch
from PIL import Image

import gcdm_fast as gf
from benchmarks.backbones import EXITS, backbone, with_exits
from benchmarks.model_peers import onnx_program
from benchmarks.scoreboard import duration
from gcdm_fast.data import ImageLoader, open_test_set

COMMAND = "-m", "gcdm_fast.cli.main"
# The preset, how many files, their (width, height), their format, and the peer's batch size.
FOLDERS = {
    "small": ("msdnet_cifar_tiny", 10_000, (32, 32), "png", 100),
    "many": ("msdnet_cifar_tiny", 100_000, (32, 32), "png", 100),
    "large": ("msdnet_imagenet_step4", 512, (500, 375), "jpg", 16),
}


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return partial(subprocess.run, command, check=True, capture_output=True, text=True)


def test_imports(measure, record):
    def seconds(statement):
        clock = f"t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        run = python("-c", f"import time, torch; {clock}")
        return float(np.median([float(run().stdout) for _ in range(5)]))

    statements = "import gcdm_fast", "from gcdm_fast import fuse"
    for statement, taken in measure(lambda: {s: seconds(s) for s in statements}).items():
        record("After import torch", statement, 1000 * taken, " ms", at_most=50)


def test_help(race, record):
    times = race({"help": python(*COMMAND, "--help")}, rounds=5)
    record("Commands", "--help", times["help"], " s", at_most=0.5)


def write_pictures(folder, count, size, suffix):
    """Smooth noise, which compresses about as a photograph does."""
    random = np.random.default_rng(0)
    for index in range(count):
        (place := folder / f"{index % 10}").mkdir(parents=True, exist_ok=True)
        coarse = random.integers(0, 256, (size[1] // 4, size[0] // 4, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(size).save(place / f"{index}.{suffix}")


def write_inputs(folder, preset, count, size, suffix):
    """A model with random weights, and a policy that gives the exits fixed shares."""
    data, checkpoint, policy = (folder / n for n in ("data", "model.safetensors", "policy.json"))
    write_pictures(data, count, size, suffix)
    torch.manual_seed(0)
    model = gf.create_model(preset).eval()
    model.class_names = [*map(str, range(model.num_classes))]
    gf.save_model(model, checkpoint)
    loader = ImageLoader(open_test_set(data, model), model.preprocessing)
    gf.save_policy(gf.calibrate(model, loader, budget=0.5), policy)
    return model, loader, data, checkpoint, policy


@pytest.mark.parametrize("case", FOLDERS)
@torch.no_grad()
def test_end_to_end(race, record, tmp_path, case):
    preset, count, size, suffix, batch = FOLDERS[case]
    model, loader, data, checkpoint, policy = write_inputs(tmp_path, preset, count, size, suffix)
    onnx_program(model, torch.zeros(batch, *model.input_shape)).save(tmp_path / "model.onnx")
    settings = json.dumps(asdict(model.preprocessing))
    options = {
        "evaluate": [],
        "calibrate": ["--budget=0.5", "--out", tmp_path / "new.json", "--overwrite"],
        "predict": ["--policy", policy],
    }
    ours = {
        name: python(*COMMAND, name, checkpoint, data, "--device=cpu", *own)
        for name, own in options.items()
    }
    others = {
        "peer": python("-m", "benchmarks.peer_command", tmp_path / "model.onnx", data, settings),
        "import torch": python("-c", "import torch"),
        "decoding": lambda: [None for _ in loader.raw_batches()],
    }
    times = race(ours | others, rounds=3, warm_up=False)
    for name in ours:
        detail = ", ".join(f"{key} {duration(times[key])}" for key in [name, *others])
        title = f"{name}, {preset}, {count:,} files"
        record("Commands", title, times["peer"] / times[name], at_least=2, detail=detail)


def test_commands_without_a_peer(race, record, tmp_path):
    preset, *pictures, _ = FOLDERS["small"]
    _, loader, data, checkpoint, _ = write_inputs(tmp_path, preset, *pictures)

    def into(name):
        return "--out", tmp_path / name, "--overwrite"

    arguments = {
        "info": [],
        "demo": [],
        "train": [data, "--model", preset, "--epochs=1", *into("run")],
        "report": [checkpoint, data, *into("report")],
        "explain": [checkpoint, loader.dataset.paths[0], *into("figure.png")],
    }
    calls = {name: python(*COMMAND, name, *own) for name, own in arguments.items()}
    calls["export"] = lambda: python(
        *COMMAND, "export", checkpoint, "--out", mkdtemp(dir=tmp_path)
    )()
    for name, seconds in race(calls, rounds=3, warm_up=False).items():
        record(f"Commands without a peer, {preset}, {pictures[0]:,} files", name, seconds, " s")


@pytest.mark.parametrize(
    "name", ["msdnet_cifar_tiny", "torchvision/resnet18", "timm/deit_tiny_patch16_224"]
)
@pytest.mark.filterwarnings("ignore:.*check that the labels")
def test_start_up_with_a_stored_policy(measure, record, tmp_path, name):
    """Opening both files, making the engine and classifying an image, the second time."""
    model = with_exits(name, backbone(name)) if name in EXITS else gf.create_model(name).eval()
    labelled = [(torch.randn(16, *model.input_shape), torch.zeros(16, dtype=torch.int64))]
    files = tmp_path / "model.safetensors", tmp_path / "policy.json"
    gf.save_model(model, files[0])
    gf.save_policy(gf.calibrate(model, labelled, budget=0.6, precision="int8"), files[1])
    program = (
        "import sys, time, torch; start = time.perf_counter(); import gcdm_fast as gf; "
        "model = gf.load_model(sys.argv[1]); "
        "gf.EarlyExit(model, gf.load_policy(sys.argv[2]))(torch.zeros(1, *model.input_shape)); "
        "print(time.perf_counter() - start)"
    )
    seconds = measure(lambda: [float(python("-c", program, *files)().stdout) for _ in range(4)])
    record("Start-up after import torch", name, float(np.median(seconds[1:])), " s", at_most=1)
