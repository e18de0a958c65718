"""The early-exit engine against full-depth runs of the same weights.

Trained models come from `--checkpoint` and `--test-data`. Their thresholds are set on every second
test image, and all else is measured on the others.
"""

import time
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torchvision.models import resnet18

import gcdm_fast as gf
from benchmarks.model_peers import LastExit, full_depth_peers, onnx_runtime
from benchmarks.scoreboard import duration
from benchmarks.timing import DEVICE, seconds_per_call
from gcdm_fast.data import ImageLoader, open_test_set
from gcdm_fast.inference import Outcomes, budget_curve, choose_thresholds, fingerprint
from gcdm_fast.inference.runtimes import Runtimes

BUDGETS = np.arange(5, 21) / 20


class Trained(NamedTuple):
    name: str
    model: gf.MultiExitModel
    macs: list[int]
    outcomes: Outcomes  # of all the test images
    policy: gf.ExitPolicy
    images: torch.Tensor
    labels: torch.Tensor
    summary: str


def policy_for(model, thresholds):
    return gf.ExitPolicy(thresholds=thresholds, model=fingerprint(model))


@pytest.fixture(scope="module")
def trained(request, checkpoint):
    """The model, with the least budget at which it is as accurate as its unfused last exit."""
    model = gf.load_model(checkpoint, device=DEVICE)
    dataset = open_test_set(request.config.getoption("--test-data"), model)
    loader = ImageLoader(dataset, model.preprocessing, device=DEVICE)
    images, labels = map(torch.cat, zip(*loader, strict=True))
    logits = torch.cat([*map(Runtimes(model).logits, images.split(256))], dim=1)
    outcomes, macs = Outcomes.from_logits(logits, labels), gf.count_macs(model)
    unfused = (logits[-1].argmax(-1) == labels)[1::2].float().mean().item()
    scored = outcomes[1::2]
    for budget in BUDGETS[macs[0] / macs[-1] <= BUDGETS]:
        thresholds = choose_thresholds(outcomes[::2], macs, budget=budget)
        accuracy = scored.correct_at(scored.exits(thresholds)).mean()
        if accuracy >= unfused:
            break
    summary = f"budget {budget:.2f}, top-1 {accuracy:.2%} against {unfused:.2%} unfused"
    name = f"{model.config.family} {macs[-1] / 1e6:.0f}M MACs"
    # Shuffled, since the folders are sorted by class, and classes differ in difficulty.
    order = 1 + 2 * torch.randperm(len(scored), generator=torch.Generator().manual_seed(0))
    images = images[order].contiguous()
    policy = policy_for(model, thresholds)
    return Trained(name, model, macs, outcomes, policy, images, labels[order], summary)


def latencies(rivals, batches, per_turn, rounds):
    """Seconds by round and batch. In each round every rival gets the same, new batches."""
    stream = cycle(batches)
    seconds = {name: [] for name in rivals}
    for _ in range(rounds):
        turn = list(islice(stream, per_turn))
        for name, rival in rivals.items():
            # Lets the last rival's threads stop spinning, then wakes this one's.
            time.sleep(0.05)
            if per_turn > 1 or not seconds[name]:
                rival(turn[-1])
            seconds[name].append([seconds_per_call(partial(rival, batch)) for batch in turn])
    return {name: np.array(times) for name, times in seconds.items()}


def compare(measure, record, title, model, policy, batches, per_turn, rounds):
    batch = len(batches[0])
    start = time.perf_counter()
    engine = gf.EarlyExit(model, policy)
    engine(batches[0])
    start_up = time.perf_counter() - start
    peers = full_depth_peers(model, batches[0])
    rivals = {
        "early exit": engine,
        "no early exit": gf.EarlyExit(model),
        "textbook": model,
        **peers,
    }
    if DEVICE.type == "cpu":
        rivals["ONNX Runtime, last head only"] = onnx_runtime(LastExit(model), batches[0])
    else:
        rivals["early exit, native"] = gf.EarlyExit(model, policy, runtime="native")
        rivals["no early exit, native"] = gf.EarlyExit(model, runtime="native")
    times = measure(latencies, rivals, batches, per_turn, rounds)
    rate = {name: batch / np.median(t.mean(axis=1)) for name, t in times.items()}

    title = f"{title}, batch {batch}"
    for name, seconds in times.items():
        median, slowest = map(duration, np.percentile(seconds, [50, 99]))
        record(title, name, rate[name], " images/s", detail=f"median {median}, 99% {slowest}")
    peer = max(rate[name] for name in peers)
    record(title, "early exit over the model peer", rate["early exit"] / peer, at_least=2)
    record(title, "early exit over textbook", rate["early exit"] / rate["textbook"], at_least=5)
    record(title, "no early exit over the model peer", rate["no early exit"] / peer, at_least=1)
    deciding = sum(engine.profile(one).decision_seconds for one in batches[:per_turn])
    share = 100 * deciding / times["early exit"][0].sum()
    record(title, "deciding and compacting", share, "%", at_most=3)
    record(title, "start-up", 1000 * start_up, " ms", detail=f"{engine.runtime} runtime")


@pytest.mark.parametrize(("batch", "per_turn"), [(1, 100), (7, 20), (128, 2), (1280, 1)])
@torch.no_grad()
def test_trained_model(measure, record, trained, batch, per_turn):
    batches = [one for one in trained.images.split(batch) if len(one) == batch]
    title = f"{trained.name} ({trained.summary})"
    compare(measure, record, title, trained.model, trained.policy, batches, per_turn, rounds=8)


LARGE_MODELS = {
    "msdnet_imagenet_step4": partial(gf.create_model, "msdnet_imagenet_step4"),
    "ranet_imagenet_gcdm": partial(gf.create_model, "ranet_imagenet_gcdm"),
    "resnet18": lambda: gf.attach_exits(
        resnet18(), ["layer1", "layer2", "layer3", "layer4"], num_classes=1000
    ),
}


@pytest.mark.parametrize(("batch", "per_turn"), [(1, 16), (128, 1)])
@pytest.mark.parametrize("preset", LARGE_MODELS)
@torch.no_grad()
def test_large_model(measure, record, preset, batch, per_turn):
    torch.manual_seed(0)
    model = LARGE_MODELS[preset]().to(DEVICE).eval()
    images = torch.randn(128, *model.input_shape, device=DEVICE)
    logits = Runtimes(model).logits(images)
    outcomes = Outcomes.from_logits(logits, torch.zeros(len(images)))
    policy = policy_for(model, choose_thresholds(outcomes, gf.count_macs(model), budget=0.5))
    title = f"{preset} (random weights and images, fixed exit shares for half the MACs)"
    compare(measure, record, title, model, policy, images.split(batch), per_turn, rounds=4)


def test_bfloat16(race, record, trained):
    engines = {
        "float32": gf.EarlyExit(trained.model, trained.policy),
        "float32 in torch": gf.EarlyExit(trained.model, trained.policy, runtime="torch"),
        "bfloat16": gf.EarlyExit(trained.model, trained.policy, dtype=torch.bfloat16),
    }
    batches = trained.images.split(128)
    times = race({name: partial(engine, batches[0]) for name, engine in engines.items()}, rounds=5)
    for name, engine in engines.items():
        hits = torch.cat([engine(batch).label for batch in batches]) == trained.labels
        detail = f"top-1 {hits.float().mean():.2%}, {engine.runtime} runtime"
        record(
            f"{trained.name}: precision, batch 128",
            name,
            128 / times[name],
            " images/s",
            detail=detail,
        )


def test_threshold_methods(measure, record, trained):
    costs = np.divide(trained.macs, trained.macs[-1])

    def held_out(method, budget, seed):
        halves = np.array_split(np.random.default_rng(seed).permutation(len(trained.outcomes)), 2)
        fitting, scored = (trained.outcomes[half] for half in halves)
        exits = scored.exits(choose_thresholds(fitting, trained.macs, budget=budget, method=method))
        return scored.correct_at(exits).mean(), costs[exits].mean()

    cases = [(method, budget) for budget in (0.35, 0.5, 0.8) for method in ("geometric", "search")]
    means = measure(lambda: [np.mean([held_out(*c, s) for s in range(20)], axis=0) for c in cases])
    for (method, budget), (accuracy, cost) in zip(cases, means, strict=True):
        title = f"{trained.name}: held-out top-1 over 20 splits"
        record(title, f"budget {budget}, {method}", 100 * accuracy, "%", detail=f"{cost:.1%} spent")


def test_budget_curve(race, record):
    generator = np.random.default_rng(0)
    confidence = generator.random((2, 8, 50_000), dtype=np.float32)

    def curve():
        fitting, scored = (Outcomes(values, values > 0.3) for values in confidence)
        return budget_curve(scored, range(1, 9), fitting)

    seconds = race({"curve": curve}, rounds=3)["curve"]
    record("Budget curve", "39 points, 8 exits, 50,000 samples", seconds, " s", at_most=1)
