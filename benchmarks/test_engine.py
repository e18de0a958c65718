"""The early-exit engine against the same network, with its last head only, as others deploy it.

Trained models come from `--checkpoint` and `--test-data`. Their thresholds are set on every second
test image, and all else is measured on the others.
"""

import time
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import pytest
import torch

import gcdm_fast as gf
from benchmarks.backbones import EXITS, backbone, with_exits
from benchmarks.model_peers import Deployed, LastExit, compiled
from benchmarks.scoreboard import duration
from benchmarks.timing import DEVICE, ON_GPU, PAUSE, seconds_per_call
from gcdm_fast.data import ImageLoader, open_test_set
from gcdm_fast.inference import Outcomes, budget_curve, choose_thresholds
from gcdm_fast.inference.runtimes import Runtimes

pytestmark = pytest.mark.filterwarnings("ignore:.*check that the labels")

BUDGETS = np.arange(5, 21) / 20
HALF_A_POINT = 0.005
# On a GPU, "auto" chooses it too, but by a timing that other work on the machine would upset.
LOWER_PRECISION = "bfloat16" if ON_GPU else "auto"


class Trained(NamedTuple):
    name: str
    model: gf.MultiExitModel
    macs: list[int]
    outcomes: Outcomes  # of all the test images, in float32
    # By precision.
    policies: dict[str, gf.ExitPolicy]
    budgets: dict[str, tuple[float, float]]  # with the top-1 that each gives
    fitting_images: torch.Tensor
    images: torch.Tensor
    labels: torch.Tensor
    unfused: float


def with_thresholds(policy, thresholds):
    both = {"thresholds": thresholds, "plan_thresholds": thresholds if policy.plan else None}
    return replace(policy, **both)


@pytest.fixture(scope="module")
def trained(request, checkpoint):
    """The model, with the least budgets at which it is as accurate as its unfused last exit."""
    model = gf.load_model(checkpoint, device=DEVICE)
    dataset = open_test_set(request.config.getoption("--test-data"), model)
    loader = ImageLoader(dataset, model.preprocessing, device=DEVICE)
    images, labels = map(torch.cat, zip(*loader, strict=True))
    # Shuffled, since the folders are sorted by class, and classes differ in difficulty.
    order = 2 * torch.randperm(len(images) // 2, generator=torch.Generator().manual_seed(0))
    fitting = [(images[part], labels[part]) for part in order.split(250)]
    macs, policies, budgets, unfused = gf.count_macs(model), {}, {}, None
    for precision in ("float32", LOWER_PRECISION):
        policy = gf.calibrate(model, fitting, budget=0.5, precision=precision)
        runtimes = Runtimes(model, plan=policy.plan)
        logits = torch.cat([*map(runtimes.logits, images.split(250))], dim=1)
        outcomes = Outcomes.from_logits(logits, labels)
        if unfused is None:
            exact, unfused = outcomes, (logits[-1].argmax(-1) == labels)[1::2].float().mean().item()
        for budget in BUDGETS[macs[0] / macs[-1] <= BUDGETS]:
            thresholds = choose_thresholds(outcomes[::2], macs, budget=budget)
            accuracy = outcomes[1::2].correct_at(outcomes[1::2].exits(thresholds)).mean()
            if accuracy >= unfused:
                break
        policies[policy.precision] = with_thresholds(policy, thresholds)
        budgets[policy.precision] = budget, accuracy
    name = f"{model.config.family}, {macs[-1] / 1e6:.0f}M MACs"
    held = images[order[:300]], images[order + 1].contiguous(), labels[order + 1]
    return Trained(name, model, macs, exact, policies, budgets, *held, unfused)


def latencies(rivals, batches, per_turn, rounds):
    """Seconds by round and batch. In each round every rival gets the same, new batches."""
    stream = cycle(batches)
    seconds = {name: [] for name in rivals}
    for _ in range(rounds):
        turn = list(islice(stream, per_turn))
        for name, rival in rivals.items():
            # Lets the last rival's threads stop spinning, then wakes this one's.
            time.sleep(0 if ON_GPU else PAUSE)
            if per_turn > 1 or not seconds[name]:
                rival(turn[-1])
            seconds[name].append([seconds_per_call(partial(rival, batch)) for batch in turn])
    return {name: np.array(times) for name, times in seconds.items()}


def peers_of(request, network, samples, batch, folder):
    """By (precision, name)."""
    if ON_GPU:
        return {("bfloat16", "torch.compile"): compiled(network, batch, torch.bfloat16)}
    peers = Deployed(network, samples, folder).peers(len(batch), ["float32", "bfloat16", "int8"])
    if not request.config.getoption("--no-compile"):
        peers["float32", "torch.compile"] = compiled(network, batch)
    return peers


def compare(measure, record, table, case, model, policies, peers, batches, per_turn, target):
    """`policies` are by precision, and `peers` as above."""
    rivals = dict(peers)
    for precision, policy in policies.items():
        unreachable = with_thresholds(policy, (1e30,) * len(policy.thresholds))
        rivals[precision, "early exit"] = gf.EarlyExit(model, policy)
        rivals[precision, "none leaving"] = gf.EarlyExit(model, unreachable)
    for rival in rivals.values():
        rival(batches[0])
    times = measure(latencies, rivals, batches, per_turn, rounds=6)
    rates = {key: len(batches[0]) / np.median(t.mean(axis=1)) for key, t in times.items()}
    lowest, case = [*policies][-1], f"{case}, batch {len(batches[0])}"
    baselines = {"the best peer": (lowest, max(peers, key=rates.get), target)}
    if in_float32 := [key for key in peers if key[0] == "float32"]:
        baselines["the float32 peer"] = "float32", max(in_float32, key=rates.get), None
    else:
        baselines["the best peer, ours in float32"] = "float32", next(iter(peers)), None
    for title, (precision, peer, least) in baselines.items():
        for way in ("early exit", "none leaving"):
            ours = precision, way
            median, slowest = map(duration, np.percentile(times[ours], [50, 99]))
            record(
                f"{table}: {way} over {title}",
                case,
                rates[ours] / rates[peer],
                at_least=least and (least if way == "early exit" else 0.95),
                detail=f"{precision} on {rivals[ours].runtime}, median {median}, 99% {slowest}",
                figures={"ours": rates[ours], "peer": rates[peer], "peer is": " ".join(peer[::-1])},
            )
    engine = rivals[lowest, "early exit"]
    deciding = sum(engine.profile(one).decision_seconds for one in batches[:per_turn])
    share = 100 * deciding / times[lowest, "early exit"][0].sum()
    record(f"{table}: deciding", case, share, "%")


@pytest.mark.parametrize("batch", [1, 64, 1024])
@torch.no_grad()
def test_trained_model(request, measure, record, peer_folder, trained, batch):
    whole = len(trained.images) // batch * batch
    batches, labels = trained.images[:whole].split(batch), trained.labels[:whole].cpu()
    network, folder = LastExit(trained.model), peer_folder / trained.name
    peers = peers_of(request, network, trained.fitting_images, batches[0], folder)

    def top1(peer):
        answers = [torch.as_tensor(peer(one)).argmax(-1).cpu() for one in batches]
        return (torch.cat(answers) == labels).float().mean().item()

    accuracies = {key: top1(peer) for key, peer in peers.items()}
    least = accuracies[next(iter(peers))] - HALF_A_POINT  # The first is the most exact.
    holding = {key: peer for key, peer in peers.items() if accuracies[key] >= least}
    compare(
        *(measure, record, "Trained", trained.name, trained.model, trained.policies, holding),
        *(batches, max(100 // batch, 2), 3),
    )
    for precision, (budget, accuracy) in trained.budgets.items():
        figures = {"top-1": 100 * accuracy, "last exit alone": 100 * trained.unfused}
        record("Trained: budget", f"{trained.name}, {precision}", budget, "", figures=figures)


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("name", ["msdnet_imagenet_step4", "ranet_imagenet_gcdm", *EXITS])
@torch.no_grad()
def test_half_the_macs(request, measure, record, peer_folder, name, batch):
    """With random weights and images, on which the exits take fixed shares."""
    torch.manual_seed(0)
    model = with_exits(name, network := backbone(name)) if name in EXITS else gf.create_model(name)
    model, short_name = model.to(DEVICE).eval(), name.rpartition("/")[2]
    network = network.to(DEVICE) if name in EXITS else LastExit(model)
    images = torch.randn(128, *model.input_shape, device=DEVICE)
    labelled = [(part, torch.zeros(32, dtype=torch.int64)) for part in images.split(32)]
    policies = {
        precision: gf.calibrate(model, labelled, budget=0.5, precision=precision)
        for precision in ("float32", "bfloat16" if ON_GPU else "int8")
    }
    peers = peers_of(request, network, images[:4], images[:batch], peer_folder / short_name)
    compare(
        *(measure, record, "Half the MACs", short_name, model, policies, peers),
        *(images.split(batch), 128 // batch if ON_GPU else max(32 // batch, 1), 2),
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
