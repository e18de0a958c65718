"""`accelerate` with a one-point promise, on fine-tuned networks and images that it never saw.

It downloads timm's weights. CIFAR-100 comes from `--test-data`, and Fashion-MNIST from `--root`.
"""

import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch

import gcdm_fast as gf
from benchmarks.fine_tuned import TASKS, fine_tuned, parts_of
from benchmarks.model_peers import Deployed
from benchmarks.test_engine import HALF_A_POINT, latencies
from benchmarks.timing import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="its peers are for the CPU")

WITH_TARGETS = "ResNet-18", "MobileNetV3", "DeiT-Tiny"


def batches_of(part):
    return list(zip(*(tensor.split(64) for tensor in part), strict=True))


def top1(classify, batches):
    return 100 * float(torch.cat([classify(x) == y for x, y in batches]).float().mean())


@pytest.mark.parametrize("name", TASKS)
@torch.no_grad()
def test_accelerate(request, measure, record, peer_folder, name):
    task, option = TASKS[name], request.config.getoption
    data, root = (
        (option("--test-data"), None) if task.data == "cifar100" else (task.data, option("--root"))
    )
    if not (data and (root or task.data == "cifar100")):
        pytest.skip(f"needs {task.data}")
    parts, folder = parts_of(task, data, root), peer_folder / name
    network = fine_tuned(task, parts, folder / "weights.pth")
    accelerate = partial(gf.accelerate, network, batches_of(parts.training), max_accuracy_drop=0.01)
    start = time.perf_counter()
    ours = {"default": accelerate(held_out=batches_of(parts.held_out))}
    record(
        "Time to accelerate",
        name,
        time.perf_counter() - start,
        " s",
        at_most=120 if name == "ResNet-18" else None,
    )
    if name in WITH_TARGETS:
        ours["float32"] = accelerate(held_out=batches_of(parts.held_out), precision="float32")

    test, summary = batches_of(parts.test)[:-1], ours["default"].summary
    again = top1(lambda x: ours["default"](x).label, batches_of(parts.held_out))
    assert again == pytest.approx(100 * summary.accuracy_after, abs=0.2)
    before = top1(lambda x: network(x).argmax(-1), test)
    figures = {"before": before, "precision": summary.precision, "rule": summary.rule}
    figures["exits"] = ", ".join(summary.exits) or "none"
    record(
        "Top-1 on the test images",
        name,
        top1(lambda x: ours["default"](x).label, test),
        "",
        figures=figures,
    )
    deployed = Deployed(network, parts.training[0][: 100 if task.frozen else 300], folder)

    def contest():
        for batch in (64, 1):
            peers = deployed.peers(batch, ["float32", "bfloat16", "int8"])
            if batch > 1:
                accuracy = {
                    key: top1(lambda x, peer=peer: torch.as_tensor(peer(x)).argmax(-1), test)
                    for key, peer in peers.items()
                    if key[0] != "float32"
                }
            images = parts.test[0][: 64 * len(test)].split(batch)
            per_turn = max((32 if task.frozen else 128) // batch, 1)
            times = latencies(ours | peers, images, per_turn, rounds=3 if task.frozen else 7)
            yield (
                batch,
                {key: batch / np.mean(t.mean(axis=1)) for key, t in times.items()},
                accuracy,
            )

    for batch, rates, accuracy in measure(lambda: list(contest())):
        exact = [key for key in rates if key[0] == "float32"]
        holding = [key for key, value in accuracy.items() if value >= before - 100 * HALF_A_POINT]
        tables = {
            "Against float32": ("default", exact, 3),
            "Against int8, however accurate": (
                "default",
                [k for k in accuracy if k[0] == "int8"],
                2,
            ),
            "Against the best peer": ("default", exact + holding, 2),
            "Exits alone, in float32": ("float32", exact, 2.5),
        }
        for table, (way, rivals, target) in tables.items():
            if way in rates:
                peer = max(rivals, key=rates.get)
                figures = {"ours": rates[way], "peer": rates[peer], "peer is": " ".join(peer[::-1])}
                figures["peer's top-1"] = accuracy.get(peer, before)
                record(
                    table,
                    f"{name}, batch {batch}",
                    rates[way] / rates[peer],
                    at_least=target if name in WITH_TARGETS else None,
                    figures=figures,
                )


def test_memory(measure, record):
    """On made-up images that are never all in memory, and a network that is quick to run."""
    program = """
import resource, sys, torch, gcdm_fast as gf
from torch import nn
torch.manual_seed(0)
widths = 3, 64, 128, 256, 256
blocks = [nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.ReLU()) for a, b in zip(widths, widths[1:])]
network = nn.Sequential(*blocks, nn.Flatten(), nn.BatchNorm1d(4096), nn.Linear(4096, 10))
for _ in range(60):
    network(torch.randn(16, 3, 64, 64))
images = (torch.randn(100, 3, 64, 64) for _ in range(int(sys.argv[1]) // 100))
gf.accelerate(network, images, precision="float32", summarise=False)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""

    def peak(count):
        return float(subprocess.check_output([sys.executable, "-c", program, str(count)]))

    for count, megabytes in measure(lambda: {n: peak(n) for n in (3000, 30_000)}).items():
        record("Peak memory", f"{count:,} images", megabytes, " MB")
