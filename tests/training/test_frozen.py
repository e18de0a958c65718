"""A frozen backbone's features are computed once for each view."""

import pytest
import timm
import torch

import gcdm_fast as gf
from gcdm_fast.training import frozen, run
from tests.models.helpers import images_for, same_weights
from tests.training.helpers import QUICK


def frozen_model(name="test_resnet", **options):
    torch.manual_seed(0)
    backbone = timm.create_model(name, **({"img_size": 32} if "vit" in name else {}))
    return gf.attach_exits(backbone, num_classes=3, freeze=True, image_size=32, **options)


@pytest.mark.parametrize("head", ["average", "grid"])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_the_heads_give_the_models_logits_from_its_fixed_features(name, head):
    model = frozen_model(name, head=head).train()
    heads, images = frozen.Heads(model, torch.float32, torch.contiguous_format), images_for(model)
    assert frozen.has_fixed_features(model)
    torch.testing.assert_close(heads(heads.fixed_features(images)), model(images))


def test_a_backbone_that_may_change_has_no_fixed_features():
    thawed, hooked = frozen_model(), frozen_model()
    next(thawed.stages[0].body.parameters()).requires_grad_()
    hooked.stages[0].register_forward_hook(lambda *_: None)
    assert not any(map(frozen.has_fixed_features, (thawed, hooked)))


def test_each_view_runs_once_and_a_resumed_run_ends_the_same(data, tmp_path, monkeypatch):
    for module in (frozen, run):
        monkeypatch.setattr(module, "VIEWS", 2)
    passes, compute = [], frozen.Heads.fixed_features
    monkeypatch.setattr(frozen.Heads, "fixed_features", lambda *a: passes.append(1) or compute(*a))
    options = QUICK | {"epochs": 4, "batch_size": 16}
    whole = gf.train(frozen_model(), data, tmp_path / "whole", **options)
    assert len(passes) == 2 * whole.history[0].images // 16
    assert whole.history[-1].loss < whole.history[0].loss

    options["max_minutes"] = 1e-9
    while not (broken := gf.train(frozen_model(), data, tmp_path / "broken", **options)).finished:
        pass
    assert same_weights(broken.model.state_dict(), whole.model.state_dict())
