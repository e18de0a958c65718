"""The engine and `evaluate` compute what `model(images)` computes, whatever its owner did to it."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import gcdm_fast as gf
from gcdm_fast.models import MultiExitModel
from tests.inference.helpers import assert_same_answers, simulate, spreading_policy
from tests.models.helpers import images_for, small_model


class Rescaling(MultiExitModel):
    def forward(self, images):
        return super().forward(2 * images - 1)


class Averaging(MultiExitModel):
    def forward(self, images):
        return (super().forward(images) + super().forward(images.flip(3))) / 2


class ByBatchSize(nn.Module):
    def forward(self, x):
        return x.relu() if x.shape[0] < 5 else x.abs()


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).relu().view_as(x)


def unit(model):
    return model.stages[0].head.pool.first


CHANGES = {
    "pre-hook": (lambda m: m.register_forward_pre_hook(lambda _, x: (x[0].flip(3),)), False),
    "hook": (lambda m: m.register_forward_hook(lambda _, __, z: z.roll(1, -1)), True),
    "stage hook": (
        lambda m: m.stages[1].register_forward_hook(lambda *c: (c[2][0], -c[2][1])),
        False,
    ),
    "layer hook": (lambda m: unit(m).norm.register_forward_hook(lambda _, __, x: -x), False),
    "rescaling": (lambda m: setattr(m, "__class__", Rescaling), False),
    "averaging": (lambda m: setattr(m, "__class__", Averaging), True),
    "batch size": (lambda m: setattr(unit(m), "relu", ByBatchSize()), True),
    "view": (lambda m: setattr(unit(m), "relu", Viewing()), False),
    "pruned": (lambda m: prune.l1_unstructured(unit(m).conv, "weight", 0.5), False),
    "weight norm": (lambda m: parametrizations.weight_norm(unit(m).conv), False),
}


@pytest.mark.filterwarnings("ignore:early exit saves no time")
@pytest.mark.parametrize("case", CHANGES)
def test_the_answers_are_the_models_own(case):
    change, runs_whole = CHANGES[case]
    model = small_model()
    change(model)
    images = images_for(model, batch=12)
    policy = spreading_policy(model, images)
    engine = gf.EarlyExit(model, policy)
    assert_same_answers(engine(images), simulate(model, images, policy))
    assert (engine.runtime == "whole") == runs_whole
    assert (engine.reason is None) == (engine.runtime == "native")
    labels = model(images)[-1].argmax(-1)
    assert gf.evaluate(model, [(images, labels)]).plain[-1] == 100


def test_an_assigned_policy_is_checked_and_applied():
    model = small_model()
    images = images_for(model, batch=12)
    engine = gf.EarlyExit(model)
    engine.policy = policy = spreading_policy(model, images)
    assert_same_answers(engine(images), simulate(model, images, policy))
    with pytest.raises(ValueError, match="another model"):
        engine.policy = spreading_policy(small_model("ranet"), images)
    engine.policy = None
    assert engine(images).exit.tolist() == [2] * 12


def test_a_default_device_changes_nothing_for_a_model_that_is_elsewhere():
    model = small_model()
    images = images_for(model, batch=12)
    policy = spreading_policy(model, images)
    batches = [(images, torch.zeros(12, dtype=torch.int64))]
    expected = gf.evaluate(model, batches)
    with torch.device("meta"):
        answers = [gf.EarlyExit(model, policy, runtime=r)(images) for r in ("native", "torch")]
        assert gf.evaluate(model, batches) == expected
        assert gf.calibrate(model, batches, budget=policy.calibration.budget) == policy
    for answer in answers:
        assert_same_answers(answer, simulate(model, images, policy))


def test_shapes_in_turn_are_compiled_once(monkeypatch):
    from gcdm_fast.inference.runtimes import Runtimes

    built, build = [], Runtimes._build
    monkeypatch.setattr(Runtimes, "_build", lambda self, s: built.append(s) or build(self, s))
    engine = gf.EarlyExit(small_model())
    for side in [*range(16, 24)] * 2:
        engine(torch.zeros(1, 3, side, side))
    assert len(built) == 8
