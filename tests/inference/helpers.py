from importlib.util import find_spec

import pytest
import timm
import torch
from torch import nn
from torchvision import models

import gcdm_fast as gf
from gcdm_fast.exits.plan import PrecisionPlan
from gcdm_fast.inference import Outcomes, fingerprint
from gcdm_fast.inference.runtimes.captured import CapturedModel
from gcdm_fast.inference.runtimes.cpu.network import NativeRuntime
from gcdm_fast.models import with_collaboration
from gcdm_fast.ops.backends import _native
from tests.models.helpers import small_model


def attached(backbone, exits, **options):
    return gf.attach_exits(backbone, exits, 7, image_size=32, **options).eval()


def seeded(make):
    return lambda: (torch.manual_seed(0), make())[1]


def _flattening():
    features = nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 6, (3, 5), 3), nn.ReLU()
    classifier = nn.Flatten(), nn.Dropout(), nn.Linear(6 * 5 * 4, 9), nn.ReLU(), nn.Linear(9, 7)
    return nn.Sequential(*features, *classifier)


CONVOLUTIONAL = {
    "msdnet": lambda: small_model("msdnet"),
    "ranet": lambda: small_model("ranet"),
    "odd msdnet": lambda: small_model("msdnet", image_size=(33, 48), in_channels=1),
    "odd ranet": lambda: small_model("ranet", image_size=(57, 45), stem="imagenet"),
    "collaborating": seeded(lambda: with_collaboration(small_model("ranet")).eval()),
    "torchvision resnet": seeded(lambda: attached(models.resnet18(), ["layer1", "layer2"])),
    "flattening": seeded(lambda: attached(_flattening(), ["1"])),
    "timm resnet": seeded(lambda: attached(timm.create_model("resnet18"), ["layer2", "layer4"])),
}


def transformer():
    torch.manual_seed(0)
    options = {"img_size": 32, "depth": 3}
    backbone = timm.create_model("vit_tiny_patch16_224", **options)
    return attached(backbone, ["blocks.0", "blocks.1", "blocks.2"], backbone_options=options)


def policy_of(model, thresholds, score="margin"):
    return gf.ExitPolicy(thresholds=list(thresholds), score=score, model=fingerprint(model))


def spreading_policy(model, images, score="margin"):
    """A policy under which about as many of these images leave at each exit."""
    labels = torch.zeros(len(images), dtype=torch.int64)
    macs = gf.count_macs(model)
    budget = sum(macs) / len(macs) / macs[-1]
    return gf.calibrate(model, [(images, labels)], budget=budget, score=score)


@torch.no_grad()
def simulate(model, images, policy):
    """The answers from a full-depth run of the model itself."""
    logits = model(images)
    decision = policy.exit_rule.decide(logits)
    outcomes = Outcomes.from_answers(*decision[:2], torch.zeros(len(images)))
    exits = torch.from_numpy(outcomes.exits(policy.thresholds)).to(images.device)
    fields = (field.gather(0, exits[None])[0] for field in decision)
    return gf.Prediction(*fields, exits)


def assert_same_answers(actual, expected):
    torch.testing.assert_close(
        tuple(actual), tuple(expected), check_device=False, rtol=2e-3, atol=1e-4
    )


def native(model, kernels=None, precision="float32", images=None):
    """Our CPU kernels with no check around them. Ranges for int8 are measured on `images`."""
    captured = CapturedModel(model, model.input_shape)
    precisions = [precision] * model.num_exits if isinstance(precision, str) else precision
    plan = PrecisionPlan(
        precisions=precisions,
        ranges={} if images is None else captured.measure_ranges([images]),
        weight_bits=kernels.weight_bits if kernels else 7,
    )
    return NativeRuntime(captured.graph, plan, kernels)


KERNELS = {kernels.name: kernels for kernels in _native.network_kernels()}
each_instruction_set = pytest.mark.parametrize(
    "kernels", [pytest.param(KERNELS[name], id=name) for name in _native.cpu_kernels()]
)


def require(library):
    """OpenVINO is an extra, and a machine with no registry may lack both."""
    if not find_spec(library):
        pytest.skip(f"needs {library}")
