"""A step is autograd's on the owner's model, whatever they did to it, and whenever."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from gcdm_fast.training import Recipe, Trainer
from gcdm_fast.training.objective import training_loss
from gcdm_fast.training.snapshot import Snapshot
from tests.inference.test_owners_code import Rescaling, Viewing, unit
from tests.models.helpers import images_for, small_model
from tests.training.helpers import relative_error

RECIPE = Recipe(precision="float32", momentum=0, weight_decay=0)
LABELS = torch.arange(16) % 7


def share_a_layer(model):
    model.stages[1].head.pool.second = model.stages[0].head.pool.second


CHANGES = {
    "eval mode": lambda m: unit(m).norm.eval(),
    "hook": lambda m: unit(m).register_forward_hook(lambda _, __, x: 2 * x),
    "has a hook": lambda m: m.stages[0].head.register_full_backward_hook(
        lambda _, g, __: (0 * g[0],)
    ),
    "a hook": lambda m: prune.ln_structured(unit(m).conv, "weight", 0.5, n=1, dim=1),
    "shared": share_a_layer,
    "frozen": lambda m: m.stages[0].body.requires_grad_(False),
    "changed": lambda m: setattr(unit(m), "relu", nn.GELU()),
    "norm is changed": lambda m: setattr(unit(m).norm, "momentum", None),
    "linear is changed": lambda m: setattr(m.stages[0].head, "linear", nn.Linear(8, 7, bias=False)),
}


def error_of_a_step(before=id, after=id):
    steps = []
    for is_ours in (True, False):
        model = small_model().train()
        images = images_for(model, batch=16)
        before(model)
        if is_ours:
            trainer = Trainer(model, RECIPE)
        torch.manual_seed(0)
        after(model)
        start = copy.deepcopy(model.state_dict())
        if is_ours:
            trainer.step(images, LABELS, 0.1)
        else:
            training_loss(RECIPE, model(images), LABELS).backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        weights = [name for name, _ in model.named_parameters()]
        steps.append([model.state_dict()[name] - start[name] for name in weights])
    return relative_error(*steps), trainer.reason


def test_an_unchanged_model_takes_the_faster_pass():
    error, reason = error_of_a_step()
    assert error < 1e-3
    assert reason is None


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("cause", CHANGES)
def test_a_changed_model_takes_autograds_step_and_says_why(cause, when):
    error, reason = error_of_a_step(**{when: CHANGES[cause]})
    assert error < 1e-3
    assert reason.endswith(cause)


@pytest.mark.parametrize(
    "change",
    [lambda m: setattr(m, "__class__", Rescaling), lambda m: setattr(unit(m), "relu", Viewing())],
)
def test_the_owners_own_code_runs(change):
    assert error_of_a_step(before=change)[0] < 1e-3


def test_weights_that_are_unfrozen_later_train():
    error, reason = error_of_a_step(CHANGES["frozen"], lambda m: m.requires_grad_())
    assert error < 1e-3
    assert reason is None


def test_the_second_phase_calls_the_models_hooks():
    model = small_model()
    model.register_forward_pre_hook(lambda _, images: (-images[0],))
    images = images_for(model, batch=8)
    teacher = copy.deepcopy(model)(images)[-1]
    trainer = Trainer(model, Recipe(second_phase=True, precision="float32"))
    torch.testing.assert_close(trainer.network(images)[-1], teacher, rtol=1e-3, atol=1e-4)


def test_images_get_their_gradient_and_must_be_floats():
    trainer = Trainer(small_model(), RECIPE)
    images = images_for(trainer.model, batch=16).requires_grad_()
    trainer.step(images, LABELS, 0.1)
    assert images.grad.abs().sum() > 0
    with pytest.raises(ValueError, match=r"must be floating point.*uint8"):
        trainer.step(images.detach().byte(), LABELS, 0.1)
    with pytest.raises(ValueError, match="no weights to train"):
        Trainer(small_model().requires_grad_(False), RECIPE)


def test_weights_that_move_in_memory_are_noticed():
    model = small_model()
    snapshot, weight = Snapshot(model), next(model.parameters())
    weight.data.mul_(2)
    assert snapshot.is_current()
    weight.data = weight.data.clone()
    assert not snapshot.is_current()
