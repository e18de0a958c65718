"""bfloat16 and int8: how exact they are, and that a policy's promise is about what will run."""

import copy
import json
import math
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gcdm_fast as gf
from gcdm_fast.demo import load_bundle
from gcdm_fast.exits.plan import PrecisionPlan
from gcdm_fast.graph.probe import relative_error
from gcdm_fast.inference import calibration
from gcdm_fast.inference.runtimes import Runtimes, choice
from gcdm_fast.inference.runtimes.captured import CapturedModel
from gcdm_fast.inference.runtimes.cpu.network import NativeRuntime
from gcdm_fast.inference.runtimes.libraries.loading import LIBRARIES
from gcdm_fast.inference.sample import sample_of
from tests.inference.custom_models import LAYERS, conv, one_stage, with_layer
from tests.inference.helpers import CONVOLUTIONAL, KERNELS, assert_same_answers, native, require
from tests.models.helpers import images_for

BEST = next(iter(KERNELS.values()))
MODELS = CONVOLUTIONAL | {name: lambda name=name: with_layer(name) for name in LAYERS}
needs_int8 = pytest.mark.skipif(not BEST.has_int8, reason="needs int8 instructions")
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def error_of_what_varies(logits, expected):
    """Biases alone would give most of a random network's logits."""
    mean = expected.mean(1, keepdim=True)
    return relative_error(logits - mean, expected - mean)


@pytest.mark.parametrize("name", MODELS)
def test_int8_is_close_and_the_same_on_every_instruction_set(name):
    model = MODELS[name]()
    images = images_for(model, 12)
    captured = CapturedModel(model, model.input_shape)
    plan = PrecisionPlan.uniform("int8", model.num_exits)
    plan = replace(plan, ranges=captured.measure_ranges([images]), weight_bits=7)
    errors = [
        error_of_what_varies(
            NativeRuntime(captured.graph, plan, kernels).logits(images), model(images)
        )
        for kernels in KERNELS.values()
    ]
    assert min(errors) > 1e-4
    assert max(errors) < min(0.15, 1.3 * min(errors))


@pytest.mark.parametrize("kernels", KERNELS)
@settings(max_examples=12)
@given(
    widths=st.tuples(st.integers(1, 40), st.integers(1, 80)),
    groups=st.sampled_from([1, 1, 2, 3]),
    kernel=st.integers(1, 3),
    stride=st.integers(1, 2),
    channels=st.integers(1, 5),
)
def test_any_int8_convolution(kernels, widths, groups, kernel, stride, channels):
    torch.manual_seed(0)
    inputs, outputs = (groups * width for width in widths)
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
    model = one_stage(
        lambda x, a, b: b(a(x)), conv(channels, inputs), layer, shape=(channels, 9, 19)
    )
    images = images_for(model, 7).contiguous(memory_format=torch.channels_last)
    logits = native(model, KERNELS[kernels], "int8", images).logits(images)
    assert error_of_what_varies(logits, model(images)) < 0.05


@pytest.mark.parametrize("runtime", ["native", "openvino", "torch"])
@pytest.mark.parametrize("name", ["ranet", "torchvision resnet", "gate", "tokens", "attention"])
def test_bfloat16_is_about_as_exact_as_torchs(name, runtime):
    if runtime != "torch" and not BEST.has_bfloat16:
        pytest.skip("needs bfloat16 instructions")
    require("torch" if runtime == "native" else runtime)
    model = MODELS[name]()
    images, plan = images_for(model, 16), PrecisionPlan.uniform("bfloat16", model.num_exits)
    ours, exact = Runtimes(model, runtime, plan).logits(images), model(images)
    theirs = copy.deepcopy(model).bfloat16()(images.bfloat16()).float()
    assert 1e-5 < relative_error(ours, exact) < 1.5 * relative_error(theirs, exact)


@pytest.mark.parametrize("precisions", [("int8", "float32") * 2, ("float32", "int8") * 2])
def test_stages_of_one_dense_network_can_differ(precisions):
    model = CONVOLUTIONAL["ranet"]()
    images, precisions = images_for(model, 12), (precisions * 2)[: model.num_exits]
    logits, expected = native(model, BEST, precisions, images).logits(images), model(images)
    assert error_of_what_varies(logits, expected) < 0.1
    assert (relative_error(logits[0], expected[0]) < 1e-5) == (precisions[0] == "float32")


@pytest.fixture(scope="module")
def trained():
    bundle = load_bundle()
    batches = [*zip(bundle.images.split(500), bundle.labels.split(500), strict=True)]
    policy = gf.calibrate(bundle.model, batches, max_accuracy_drop=0.02, precision="int8")
    return SimpleNamespace(
        **vars(bundle) | {"images": bundle.images, "batches": batches, "policy": policy}
    )


def accuracy(engine, trained):
    return (engine(trained.images).label == trained.labels).double().mean().item()


@needs_int8
def test_the_recorded_outcome_is_that_of_the_precision_that_runs(trained, tmp_path):
    gf.save_policy(trained.policy, tmp_path / "policy.json")
    policy = gf.load_policy(tmp_path / "policy.json")
    assert policy == trained.policy
    engine = pickle.loads(pickle.dumps(gf.EarlyExit(trained.model, policy)))
    assert {stage[:2] for stage in engine.stages} == {("native", "int8")}
    assert accuracy(engine, trained) == policy.calibration.accuracy
    shares = engine(trained.images).exit.bincount(minlength=5).double() / len(trained.images)
    assert tuple(shares.tolist()) == policy.calibration.exit_shares
    assert policy.calibration.macs < 0.7


@needs_int8
@pytest.mark.parametrize("move", ["no instructions", "fewer bits", "other logits", "other names"])
def test_where_its_precision_cannot_run_a_policy_keeps_its_promise_in_float32(
    trained, move, monkeypatch
):
    plan = replace(trained.policy.plan, weight_bits=8)
    if move in ("no instructions", "fewer bits"):
        kernels = SimpleNamespace(has_int8=move == "fewer bits", weight_bits=7)
        monkeypatch.setattr(choice, "best_kernels", lambda: kernels)
    elif move == "other logits":
        plan = replace(plan, ranges=dict.fromkeys(plan.ranges, plan.ranges["images"]))
    else:
        plan = replace(plan, ranges={})
    policy = replace(trained.policy, plan=plan)
    engine = gf.EarlyExit(trained.model, policy)
    assert engine.precision == "float32"
    assert "int8 precision cannot run" in engine.reason
    assert_same_answers(
        engine(trained.images),
        gf.EarlyExit(trained.model, replace(policy, plan=None))(trained.images),
    )
    assert accuracy(engine, trained) > policy.calibration.full_accuracy - 0.02
    with pytest.raises(gf.InputError, match="cannot run"):
        gf.EarlyExit(trained.model, policy, precision="int8")


@needs_int8
def test_an_image_that_is_not_finite_gets_no_answer_in_int8(trained):
    images = trained.images[:3].clone()
    images[1, 0, -1, -1] = math.nan
    result = gf.EarlyExit(trained.model, trained.policy)(images)
    assert result.confidence.isnan().tolist() == [False, True, False]
    assert result.exit[1] == 4


@needs_int8
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", ["torchvision resnet", "depthwise", "gate", "attention"])
def test_int8_in_the_libraries(library, name):
    require(library)
    model = MODELS[name]()
    images = images_for(model, 12)
    ranges = CapturedModel(model, model.input_shape).measure_ranges([images])
    plan = replace(PrecisionPlan.uniform("int8", model.num_exits), ranges=ranges, weight_bits=7)
    assert (
        1e-3
        < error_of_what_varies(Runtimes(model, library, plan).logits(images), model(images))
        < 0.2
    )


def with_a_sensitive_first_stage(model):
    """The same function, but its first head's pixels are small differences of large numbers."""
    model = copy.deepcopy(model)
    pool = model.stages[0].head.pool
    width = pool.first.conv.in_channels
    up, down = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
    for layer, sign in ((up, 1), (down, -1)):
        layer.weight.copy_(torch.eye(width)[..., None, None])
        layer.bias.fill_(sign * 3000)
    pool.first = nn.Sequential(up, down, pool.first)
    return model.eval()


@needs_int8
def test_auto_spares_only_the_stage_that_int8_would_spoil(trained, monkeypatch):
    def narrower_is_faster(rivals, _):
        return [
            10.0 ** -(rival.plan.precisions.count("int8") if rival.plan else 0) for rival in rivals
        ]

    monkeypatch.setattr(calibration, "full_depth_seconds", narrower_is_faster)
    model = with_a_sensitive_first_stage(trained.model)
    policy = gf.calibrate(model, trained.batches, budget=0.6, precision="auto")
    assert [precision == "int8" for precision in policy.plan.precisions] == [False] + [True] * 4
    in_float32 = accuracy(gf.EarlyExit(model, policy, precision="float32"), trained)
    assert accuracy(gf.EarlyExit(model, policy), trained) >= in_float32 - 0.005


@needs_int8
def test_mistakes(trained, tmp_path):
    model, batches = trained.model, trained.batches
    with pytest.raises(gf.InputError, match="int8 cannot be shown to lose under"):
        gf.calibrate(model, batches[:1], max_accuracy_drop=0.001, precision="int8")
    with pytest.raises(gf.InputError, match="precision must be"):
        gf.calibrate(model, batches, budget=0.5, precision="int4")
    for policy, precision in ((None, "int8"), (trained.policy, "bfloat16")):
        with pytest.raises(gf.InputError, match="needs a policy that was calibrated with it"):
            gf.EarlyExit(model, policy, precision=precision)
    for damage in ({"ranges": {"images": "AAAA"}}, {"runtimes": None}, {"precisions": ["int8"]}):
        record = trained.policy.as_json()
        (tmp_path / "policy.json").write_text(
            json.dumps(record | {"plan": record["plan"] | damage})
        )
        with pytest.raises(gf.InputError, match="damaged exit policy"):
            gf.load_policy(tmp_path / "policy.json")


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(3, 20), st.booleans())
def test_a_sample_is_spread_over_the_loader_and_takes_nothing_from_it(sizes, size, is_iterator):
    numbers = torch.arange(sum(sizes))
    batches = [(part, part) for part in numbers.split(sizes)]
    (sample,), loader = sample_of(iter(batches) if is_iterator else batches, size)
    assert torch.cat([images for images, _ in loader]).equal(numbers)
    assert min(size, len(numbers)) <= len(sample) < 2 * size
    assert is_iterator or sample[-1] >= (len(numbers) - 1) // 2
