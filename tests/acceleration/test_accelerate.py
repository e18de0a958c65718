import copy
import pickle
from functools import cache

import pytest
import timm
import torch
from torch import nn

import gcdm_fast as gf
from gcdm_fast.acceleration import timing
from gcdm_fast.data import Preprocessing
from gcdm_fast.inference.runtimes import Runtimes
from tests.acceleration.helpers import Network, batches, drawn, trained_network
from tests.inference.helpers import assert_same_answers, simulate
from tests.models.helpers import images_for, same_weights, small_model

QUIET = {"summarise": False, "precision": "float32"}


def accelerate(network=None, images=None, **options):
    images = batches(600, seed=1, labelled=False) if images is None else images
    return gf.accelerate(network or trained_network(), images, **QUIET | options)


@cache
def promised():
    return accelerate(held_out=batches(1500, seed=2), max_accuracy_drop=0.02)


@torch.no_grad()
def test_most_images_leave_and_the_others_get_the_networks_own_answer():
    fast, (images, labels) = promised(), drawn(2000, seed=3)
    result, own = fast(images), trained_network()(images).argmax(-1)
    stayed = result.exit == fast.model.num_exits - 1
    assert stayed.float().mean() < 0.3
    assert torch.equal(result.label[stayed], own[stayed])
    assert (own == labels).float().mean() - (result.label == labels).float().mean() < 0.02
    assert (fast.runtime, fast.reason) == ("native", None)
    assert_same_answers(result, simulate(fast.model, images, fast.policy))


def test_the_summary_is_of_the_held_out_images():
    fast, (images, labels) = promised(), drawn(1500, seed=2)
    result, summary = fast(images), fast.summary
    assert summary.accuracy_after == pytest.approx((result.label == labels).float().mean())
    assert summary.exit_shares == pytest.approx(
        (result.exit.bincount(minlength=fast.model.num_exits) / 1500).tolist()
    )
    assert summary.speed_up_with_more_images >= summary.speed_up
    for words in ("Top-1", f"Leaving after {summary.exits[0]}", "4,500 more held-out images"):
        assert words in str(summary)


def test_it_saves_and_opens_in_one_call_each(tmp_path):
    fast, images, path = promised(), drawn(50, seed=4)[0], tmp_path / "fast.safetensors"
    fast.save(path)
    with pytest.raises(ValueError, match=r"call load_accelerated\(path, network\)"):
        gf.load_accelerated(path)
    for opened in (gf.load_accelerated(path, Network()), pickle.loads(pickle.dumps(fast))):
        assert (opened.policy, opened.summary) == (fast.policy, fast.summary)
        assert_same_answers(opened(images), fast(images))
    gf.save_model(small_model(), path)
    with pytest.raises(ValueError, match="`accelerate` did not write it"):
        gf.load_accelerated(path)


@torch.no_grad()
def test_with_no_labels_from_a_stream_in_train_mode_and_with_a_softmax():
    network = nn.Sequential(copy.deepcopy(trained_network()), nn.Softmax(-1)).train()
    before = copy.deepcopy(network.state_dict())
    fast = accelerate(network, iter(batches(2000, 1, labelled=False)), min_agreement=0.95)
    assert network.training
    assert same_weights(network.state_dict(), before)
    images = drawn(2000, seed=3)[0]
    result = fast(images)
    assert (result.label == trained_network()(images).argmax(-1)).float().mean() > 0.95
    assert result.exit.float().mean() < fast.model.num_exits - 1.5
    assert fast.summary.accuracy_before is None


def test_a_lower_precision_is_tested_with_the_exits_and_float32_stands_by():
    fast = accelerate(held_out=batches(1000, 2), min_agreement=0.95, precision="int8")
    images = drawn(1000, seed=2)[0]
    own = trained_network()(images).argmax(-1)
    assert fast.precision == "int8"
    assert (fast(images).label == own).float().mean() == pytest.approx(fast.summary.agreement)
    wide = gf.EarlyExit(fast.model, fast.policy, precision="float32")
    assert (wide(images).label == own).float().mean() > 0.95


def test_a_budget_holds_on_the_held_out_images():
    fast = accelerate(held_out=batches(300, 2), budget=0.4)
    spent = torch.tensor(gf.count_macs(fast.model))[fast(drawn(300, 2)[0]).exit].float().mean()
    assert 0.3 < spent / gf.count_macs(gf.cascade([(trained_network(), 16)]))[0] <= 0.4


def test_with_too_few_to_test_on_it_is_the_plain_network_and_says_so():
    fast = accelerate(held_out=batches(50, 2), max_accuracy_drop=0.01)
    images = drawn(50, seed=3)[0]
    assert fast.model.num_exits == 1
    assert torch.equal(fast(images).label, trained_network()(images).argmax(-1))
    assert "No exit could be shown" in str(fast.summary)


def test_a_network_that_cannot_be_cut_still_runs():
    class Reading(Network):
        def forward(self, images):
            return super().forward(images if images.sum().item() < 1e9 else -images)

    network = Reading()
    network.load_state_dict(trained_network().state_dict())
    fast = accelerate(network)
    assert "reads a tensor's values" in fast.summary.notes[0]
    assert fast.summary.agreement == 1


def test_an_exported_program():
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(trained_network(), (drawn(2, 0)[0],), dynamic_shapes=dynamic)
    fast = accelerate(program, held_out=batches(500, 2), min_agreement=0.9)
    assert fast.runtime == "native"
    assert fast.summary.exit_shares[-1] < 0.5
    training = torch.export.export(Network(), (drawn(2, 0)[0],))
    with pytest.raises(ValueError, match="exported in training mode"):
        accelerate(training)


def test_a_model_that_has_exits_keeps_them():
    model = small_model()
    fast = accelerate(model, images_for(model, 300), budget=0.8)
    assert same_weights(fast.model.state_dict(), model.state_dict())
    assert fast.policy.calibration.macs <= 0.8
    assert fast.policy.exit_rule == gf.ExitRule("fused")


def test_the_images_that_fitted_the_heads_never_test_a_later_promise():
    model, images = promised().model, batches(600, seed=1, labelled=False)
    with pytest.raises(ValueError, match="fitted on all these"):
        gf.calibrate(model, images, min_agreement=0.9)
    images += batches(200, seed=3, labelled=False)
    assert gf.calibrate(model, images, min_agreement=0.9).calibration.images == 200
    assert accelerate(model, images, min_agreement=0.9).summary.images < 200


def test_a_grey_network_with_no_convolution():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 5))
    images = torch.randn(300, 1, 8, 8)
    stated = Preprocessing(image_size=8, mean=(0.5,), std=(0.2,))
    fast = accelerate(network, images, preprocessing=stated, class_names=list("abcde"))
    assert torch.equal(fast(images).label, network(images).argmax(-1))
    assert (fast.model.preprocessing, fast.model.class_names) == (stated, tuple("abcde"))


def test_images_in_both_sets_test_nothing():
    images = batches(300, seed=1)
    with pytest.raises(ValueError, match="only repeats"):
        accelerate(images=images, held_out=images)


def shuffled_labels():
    return [(images, (labels + 1) % 4) for images, labels in batches(300, 2)]


MISTAKES = {
    "too few different images": lambda: {"images": batches(50, 1)[:1] * 20},
    "its class names": lambda: {"held_out": shuffled_labels(), "class_names": list("abcd")},
    "has no images": lambda: {"images": []},
    "in floating point": lambda: {"images": [drawn(50, 1)[0].byte()]},
    "not finite": lambda: {"images": [drawn(50, 1)[0] / 0]},
    "one size": lambda: {"images": [*batches(50, 1), torch.ones(1, 3, 8, 8)]},
    "needs labels": lambda: {"max_accuracy_drop": 0.01},
    "only one of": lambda: {"budget": 0.5, "min_agreement": 0.9},
    "such as 0.98": lambda: {"min_agreement": 98},
    "class order": lambda: {"held_out": shuffled_labels(), "max_accuracy_drop": 0.01},
    "for every image": lambda: {"images": [1e-3 * x for x in batches(300, 1, labelled=False)]},
    "not logits": lambda: {"network": trained_network().stem},
    "one number an image": lambda: {"network": nn.Sequential(trained_network(), nn.Linear(4, 1))},
    "look unnormalised": lambda: {
        "network": timm.create_model("test_resnet"),
        "images": [255 * torch.rand(4, 3, 32, 32)],
    },
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistakes(cause):
    with pytest.raises(gf.InputError, match=cause):
        accelerate(**MISTAKES[cause]())


def test_no_exit_is_timed_as_slower_than_a_later_one(monkeypatch):
    monkeypatch.setattr(
        timing,
        "race",
        lambda calls, _: [call() or t for call, t in zip(calls, [4, 2, 8], strict=True)],
    )
    model = small_model()
    (seconds,) = timing.seconds_by_exit([Runtimes(model)], images_for(model), gf.ExitRule())
    assert seconds.tolist() == [1, 1, 4]
