"""Well-known classifiers with no image leaving, against the same network in the best runtime.

Every exit is computed and tested, against thresholds that no image reaches.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

import gcdm_fast as gf
from benchmarks.backbones import EXITS, backbone, with_exits
from benchmarks.model_peers import Deployed, compiled
from benchmarks.timing import DEVICE, PAUSE, take_turns

pytestmark = [
    pytest.mark.skipif(DEVICE.type != "cpu", reason="these runtimes are for the CPU"),
    pytest.mark.filterwarnings("ignore:.*check that the labels"),
]


def engines_for(model, images):
    labelled = [(images, torch.zeros(len(images), dtype=torch.int64))]
    unreachable = (1e30,) * (model.num_exits - 1)
    policy = gf.calibrate(model, labelled, budget=1, precision="int8")
    policy = replace(policy, thresholds=unreachable, plan_thresholds=unreachable)
    return {name: gf.EarlyExit(model, policy, precision=name) for name in ("float32", "int8")}


@pytest.mark.parametrize("name", EXITS)
@torch.no_grad()
def test_none_leaving(request, measure, record, peer_folder, name):
    network, short_name = backbone(name), name.partition("/")[2]
    images = torch.randn(64, 3, 224, 224)
    deployed = Deployed(network, images[:4], peer_folder / short_name)
    engines = engines_for(with_exits(name, network), images[:4])
    times = {}

    def contest():
        contenders = None
        for batch, rounds in ((1, 9), (64, 2)):
            rivals = {(precision, "ours"): engine for precision, engine in engines.items()}
            rivals |= deployed.peers(batch, ["float32", "int8"], contenders)
            if not request.config.getoption("--no-compile"):
                rivals["float32", "torch.compile"] = compiled(network, images[:batch])
            calls = {key: partial(rival, images[:batch]) for key, rival in rivals.items()}
            times[batch] = take_turns(calls, rounds, 0.05, pause=PAUSE)
            # A peer that takes twice as long as another for one image will not win for many.
            best = {
                p: min(t for (q, n), t in times[1].items() if q == p and n != "ours")
                for p in engines
            }
            contenders = [key for key, seconds in times[1].items() if seconds < 2 * best[key[0]]]

    measure(contest)
    for batch, seconds in times.items():
        for precision, engine in engines.items():
            rates = {who: batch / t for (kind, who), t in seconds.items() if kind == precision}
            figures = rates | {"runtime": engine.runtime}
            ratio = rates.pop("ours") / max(rates.values())
            table, case = f"None leaving, {precision}", f"{short_name}, batch {batch}"
            record(table, case, ratio, at_least=0.95, figures=figures)
