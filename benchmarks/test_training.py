"""A training step with default settings, against the textbook way to train the same network."""

import gc
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context

import pytest
import torch

import gcdm_fast as gf
from benchmarks import peers
from benchmarks.memory import peak_bytes
from benchmarks.timing import DEVICE, ON_GPU, graphed, synchronize
from gcdm_fast.cli.allocator import keep_freed_memory
from gcdm_fast.data import ClassFolders
from gcdm_fast.data.augmentation import Augmentation
from gcdm_fast.data.batches import TrainingBatches
from gcdm_fast.training import Recipe, Trainer
from gcdm_fast.training.hardware import autocast, feature_dtype, tuned_for_training
from tests.data.helpers import write_classes

PRESETS = ["msdnet_cifar_even7", "ranet_c3_even"]
DEFAULTS = Recipe()
RATE = 0.01


@pytest.fixture(autouse=True)
def tuned():
    """The allocator's or cuDNN's settings, as the `train` command makes them."""
    keep_freed_memory()
    with tuned_for_training(DEVICE):
        yield


def random_batch(model, batch):
    images = torch.randn(batch, *model.input_shape, device=DEVICE)
    return images, torch.randint(model.num_classes, (batch,), device=DEVICE)


def ours(preset, precision, batch=DEFAULTS.batch_size, **changes):
    model = gf.create_model(preset).to(DEVICE)
    trainer = Trainer(model, Recipe(precision=precision, **changes))
    return partial(trainer.step, *random_batch(model, batch), RATE)


def textbook(
    preset, batch=DEFAULTS.batch_size, dtype=torch.float32, layout=torch.contiguous_format
):
    """The model's own forward: eager, with a `cat` in every layer; by default float32 and NCHW."""
    model = gf.create_model(preset).to(DEVICE, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, weight_decay=1e-4)
    images, labels = random_batch(model, batch)
    images = images.contiguous(memory_format=layout)

    def step():
        with autocast(DEVICE, dtype):
            logits = model(images)
        peers.gcdm_loss(logits, labels, peers.softplus_by_parts).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def rivals(preset):
    return {
        "textbook": partial(textbook, preset),
        "default": partial(ours, preset, "auto"),
        "float32": partial(ours, preset, "float32"),
    }


def case_name(preset, name):
    dtype = str(feature_dtype("auto", DEVICE)).removeprefix("torch.")
    return f"{preset}, default ({dtype})" if name == "default" else f"{preset}, {name}"


@cache
def kept_textbook(preset):
    return textbook(preset)


def textbook_step(preset):
    kept_textbook(preset)()
    synchronize()


@pytest.mark.parametrize("preset", PRESETS)
def test_speed(race, record, preset):
    calls = {name: make() for name, make in rivals(preset).items()}
    threads = [torch.get_num_threads()]
    with ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, threads) as untuned:
        calls["untuned"] = lambda: untuned.submit(textbook_step, preset).result()
        for call in calls.values():  # Compiling and tuning need not wait for a turn.
            call()
        times = race(calls, rounds=7)
    speeds = {name: DEFAULTS.batch_size / seconds for name, seconds in times.items()}
    baselines = {"untuned": "in a process of its own", "textbook": "given our process's tuning"}
    for baseline, where in baselines.items():
        for name, target in {"default": 4 if DEVICE.type == "cuda" else 2, "float32": None}.items():
            record(
                f"Training speed against the textbook, {where}",
                case_name(preset, name),
                speeds[name] / speeds[baseline],
                at_least=target,
                detail=f"ours {speeds[name]:,.0f}, textbook {speeds[baseline]:,.0f} images/s",
            )


@pytest.mark.parametrize(
    ("preset", "batch"),
    [
        *[(preset, DEFAULTS.batch_size) for preset in PRESETS],
        *[("msdnet_cifar_tiny", batch) for batch in (8, 100, 1280)],
        ("msdnet_imagenet_step4", 32),
    ],
)
def test_against_the_fastest_eager_way(race, record, preset, batch):
    """Of the textbook, and the same with channels last and autocast to our default precision."""
    dtype = feature_dtype("auto", DEVICE)
    others = {
        "textbook": textbook(preset, batch),
        "channels last": textbook(preset, batch, dtype, torch.channels_last),
    }
    times = race({"ours": ours(preset, "auto", batch), **others}, rounds=5)
    record(
        "Training speed against the fastest eager way",
        f"{case_name(preset, 'default')}, batch {batch}",
        min(times[name] for name in others) / times["ours"],
        at_least=2,
        detail=", ".join(f"{name} {batch / t:,.0f}" for name, t in times.items()) + " images/s",
    )


def compiled_step(preset, batch):
    """In bfloat16 and channels last, with the loss compiled too, and all in one CUDA graph."""
    model = gf.create_model(preset).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), RATE, 0.9, weight_decay=1e-4, fused=True)
    images, labels = random_batch(model, batch)
    images = images.contiguous(memory_format=torch.channels_last)

    @torch.compile(dynamic=False)
    def loss():
        with autocast(DEVICE, torch.bfloat16):
            logits = model(images)
        return peers.gcdm_loss(logits, labels)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    step()
    gc.collect()  # Compiling may leave that step's autograd graph in a cycle.
    replay = graphed(step)
    # The graph reads tensors that `step` owns.
    return lambda _=step: replay()


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize(
    ("preset", "batch"),
    [*((p, 128) for p in [*PRESETS, "msdnet_cifar_tiny"]), ("msdnet_imagenet_step4", 64)],
)
def test_against_torch_compile(race, record, preset, batch):
    calls = {"ours": ours(preset, "auto", batch), "peer": compiled_step(preset, batch)}
    calls["ours"]()
    times = race(calls, rounds=7, turn_seconds=0.1)
    record(
        "Training speed against torch.compile in a CUDA graph",
        f"{preset}, batch {batch}",
        times["peer"] / times["ours"],
        at_least=1.5,
        figures={name: batch / seconds for name, seconds in times.items()},
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_peak_memory(measure, record, preset):
    def from_nothing(make):
        """So that weights, momentum and a CUDA graph's capture count too."""
        step = make()
        step()
        step()

    peaks = measure(
        lambda: {name: peak_bytes(partial(from_nothing, m)) for name, m in rivals(preset).items()}
    )
    for name, target in {"default": 0.5, "float32": None}.items():
        record(
            "Peak training memory against the textbook",
            case_name(preset, name),
            peaks[name] / peaks["textbook"],
            at_most=target,
            detail=f"ours {peaks[name] / 1e6:,.0f}, textbook {peaks['textbook'] / 1e6:,.0f} MB",
        )


def test_loading_share(race, record, tmp_path):
    """With the smallest preset, where loading weighs most."""
    preset, steps = "msdnet_cifar_tiny", 4
    batches = TrainingBatches(
        ClassFolders(write_classes(tmp_path, {"noise": steps * DEFAULTS.batch_size}, side=32)),
        gf.create_model(preset).preprocessing,
        Augmentation(DEFAULTS.shift, flip=DEFAULTS.flip, erase=DEFAULTS.erase),
        DEFAULTS.batch_size,
        device=DEVICE,
    )
    batches.load()
    times = race({"epoch": lambda: list(batches.epoch(0)), "step": ours(preset, "auto")})
    share = times["epoch"] / (times["epoch"] + steps * times["step"])
    record("Loading, as a share of training", preset, 100 * share, "%", at_most=5)
