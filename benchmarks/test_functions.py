"""The functions that make, store and measure a model, beside torch's own way where it has one."""

from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import resnet18

import gcdm_fast as gf
from benchmarks.scoreboard import duration
from gcdm_fast.inference import fingerprint


@pytest.mark.parametrize("preset", ["msdnet_cifar_tiny", "ranet_imagenet_gcdm"])
def test_model_functions(race, record, tmp_path, preset):
    model = gf.create_model(preset).eval()
    image, backbone = torch.randn(model.input_shape), resnet18()
    checkpoint, pickled, policy_file = (tmp_path / n for n in ("m.safetensors", "m.pt", "p.json"))
    policy = gf.ExitPolicy(thresholds=(1.0,) * (model.num_exits - 1), model=fingerprint(model))

    def count_with_torch():
        with torch.no_grad(), FlopCounterMode(display=False):
            model(image[None])

    ours = {
        "create_model": partial(gf.create_model, preset),
        "save_model": partial(gf.save_model, model, checkpoint),
        "load_model": partial(gf.load_model, checkpoint),
        "count_macs": partial(gf.count_macs, model),
        "EarlyExit": partial(gf.EarlyExit, model, policy),
        "explain": partial(gf.explain, model, image),
        "save_policy": partial(gf.save_policy, policy, policy_file),
        "load_policy": partial(gf.load_policy, policy_file),
        "attach_exits (resnet18)": partial(
            gf.attach_exits, backbone, ["layer2", "layer3", "layer4"], num_classes=100
        ),
    }
    peers = {
        "save_model": lambda: torch.save(model.state_dict(), pickled),
        "load_model": lambda: gf.create_model(preset).load_state_dict(torch.load(pickled)),
        "count_macs": count_with_torch,
    }
    times = race(ours | {f"torch {n}": peer for n, peer in peers.items()}, rounds=3, warm_up=False)
    for name in ours:
        detail = f"torch {duration(times[f'torch {name}'])}" if name in peers else ""
        record(f"Functions, {preset}", name, 1000 * times[name], " ms", detail=detail)
