import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import gcdm_fast as gf
from gcdm_fast.inference import engine as engine_module
from gcdm_fast.inference.runtimes import cuda_graphs
from gcdm_fast.inference.runtimes.libraries.loading import LIBRARIES
from tests.inference.helpers import (
    CONVOLUTIONAL,
    assert_same_answers,
    policy_of,
    require,
    simulate,
    spreading_policy,
    transformer,
)
from tests.models.helpers import images_for, small_model


class ReplayedOnCpu(cuda_graphs.GraphedStages):
    """Has a graph's fixed inputs and outputs, and so tests all but the capture itself."""

    def _on(self, device):
        return nullcontext()

    def _capture(self, index, inputs):
        stage = self._stages[index]
        features, logits = stage(inputs)

        def replay():
            new_features, new_logits = stage(inputs)
            for output, values in zip(
                (*features, logits), (*new_features, new_logits), strict=True
            ):
                output.copy_(values.clone())

        return cuda_graphs.Captured(inputs, replay, features, logits)


@pytest.fixture(
    params=[
        "native",
        "onnxruntime",
        "openvino",
        "torch",
        "graphs on the cpu",
        "cuda native",
        "cuda torch",
    ]
)
def make_engine(request, monkeypatch):
    on_gpu = request.param.startswith("cuda")
    if request.param in LIBRARIES:
        require(request.param)
    if on_gpu:
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def make(model, policy=None):
        if on_gpu:
            engine = gf.EarlyExit(model.cuda(), policy, runtime=request.param.split()[1])
            model.cpu()
            return engine
        engine = gf.EarlyExit(
            model, policy, runtime="torch" if " " in request.param else request.param
        )
        if request.param == "graphs on the cpu":
            runtime = engine._runtimes.for_shape(model.input_shape)
            runtime.graphs = ReplayedOnCpu(list(runtime.model.stages))
        return engine

    return make


@pytest.fixture(scope="module")
def case():
    model = small_model("ranet")
    images = images_for(model, 37)
    policy = spreading_policy(model, images)
    return SimpleNamespace(
        model=model, images=images, policy=policy, expected=simulate(model, images, policy)
    )


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_answers_equal_the_simulation_and_those_of_one_image_at_a_time(make_engine, name):
    model = CONVOLUTIONAL[name]()
    images = images_for(model, 21)
    policy = spreading_policy(model, images)
    engine, expected = make_engine(model, policy), simulate(model, images, policy)
    assert len(expected.exit.unique()) == model.num_exits
    assert_same_answers(engine(images), expected)
    singles = [engine(image[None]) for image in images]
    assert_same_answers(map(torch.cat, zip(*singles, strict=True)), expected)


def test_a_transformer_does_not_run_in_torch():
    model = transformer()
    images = images_for(model, 12)
    policy = spreading_policy(model, images)
    engine = gf.EarlyExit(model, policy)
    assert engine.runtime != "torch"
    assert_same_answers(engine(images), simulate(model, images, policy))


def test_the_softmax_score(make_engine, case):
    policy = spreading_policy(case.model, case.images, "softmax")
    expected = simulate(case.model, case.images, policy)
    assert_same_answers(make_engine(case.model, policy)(case.images), expected)


RULES = {
    "alone": {"rule": "alone"},
    "fitted": {"rule": "fitted", "rule_weights": [(0.5, 0.8), (1.2, -0.3)], "alone_from": 4},
    "fused but the last": {"alone_from": 5},
}


@pytest.mark.parametrize("rule", RULES)
def test_every_runtime_follows_the_rule(make_engine, case, rule):
    policy = replace(case.policy, **RULES[rule])
    confidence = policy.exit_rule.decide(case.model(case.images)).confidence
    policy = replace(policy, thresholds=confidence[:-1].quantile(0.81, dim=1).tolist())
    engine, expected = make_engine(case.model, policy), simulate(case.model, case.images, policy)
    assert len(expected.exit.unique()) > 2
    assert_same_answers(engine(case.images), expected)
    assert_same_answers([*engine.refine(case.images)][-1], expected)


def test_a_batch_larger_than_any_graph(make_engine, case):
    result = make_engine(case.model, case.policy)(case.images.repeat(15, 1, 1, 1))
    assert_same_answers(result, (field.repeat(15) for field in case.expected))


def test_all_leave_at_once_or_none_early(make_engine, case):
    last = case.model.num_exits - 1
    at_once = policy_of(case.model, [-math.inf] * last)
    assert not make_engine(case.model, at_once)(case.images).exit.any()
    assert (
        make_engine(case.model, at_once).profile(case.images).images_by_stage == [37] + [0] * last
    )
    never = simulate(case.model, case.images, policy_of(case.model, [math.inf] * last))
    assert_same_answers(make_engine(case.model)(case.images), never)


def test_each_stage_runs_only_the_images_that_reach_it(make_engine, case):
    reaching = [int((case.expected.exit >= i).sum()) for i in range(case.model.num_exits)]
    assert make_engine(case.model, case.policy).profile(case.images).images_by_stage == reaching


def test_skipped_stages_are_never_called(case):
    engine = gf.EarlyExit(case.model, case.policy, runtime="torch")
    calls = []
    for index, stage in enumerate(engine._runtimes.for_shape(case.model.input_shape).model.stages):
        stage.register_forward_hook(lambda _, __, out, i=index: calls.append((i, len(out[1]))))
    early = case.expected.exit <= 1
    engine(case.images[early])
    assert calls == [(0, int(early.sum())), (1, int((case.expected.exit == 1).sum()))]


def test_refine_and_last_exit(make_engine, case):
    engine = make_engine(case.model, case.policy)
    answers = list(engine.refine(case.images))
    assert len(answers) == case.model.num_exits
    for index, answer in enumerate(answers):
        assert torch.equal(answer.exit.cpu(), case.expected.exit.clamp(max=index))
        assert_same_answers(answer, engine(case.images, last_exit=index))
    assert_same_answers(answers[-1], case.expected)
    assert len(list(engine.refine(case.images[case.expected.exit == 0]))) == 1


@pytest.mark.parametrize(
    ("deadline", "last"), [(0, 0), (1.9, 0), (2.0, 1), (3.5, 2), (math.inf, None)]
)
def test_deadline(make_engine, case, monkeypatch, deadline, last):
    engine = make_engine(case.model)
    seconds = iter(range(100))
    monkeypatch.setattr(engine_module, "time", SimpleNamespace(perf_counter=lambda: next(seconds)))
    assert_same_answers(engine(case.images, deadline=deadline), engine(case.images, last_exit=last))


def test_calls_from_several_threads(make_engine, case):
    engine = make_engine(case.model, case.policy)
    parts = [slice(start, start + size) for start in range(12) for size in (1, 3, 20)]
    with ThreadPoolExecutor(4) as pool:
        for part, result in zip(
            parts, pool.map(lambda p: engine(case.images[p]), parts), strict=True
        ):
            assert_same_answers(result, (field[part] for field in case.expected))


def test_a_nan_goes_to_the_end_and_touches_no_other_image(make_engine, case):
    images = case.images.clone()
    images[0, 0, 3, 3] = math.nan
    result = make_engine(case.model, case.policy)(images)
    assert result.confidence[0].isnan()
    assert result.exit[0] == case.model.num_exits - 1
    assert_same_answers((field[1:] for field in result), (field[1:] for field in case.expected))


def test_the_callers_modes_and_dtype_change_nothing(make_engine, case):
    engine = make_engine(case.model, case.policy)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_same_answers(engine(case.images), case.expected)
    result = engine(case.images.double().requires_grad_())
    assert_same_answers(result, case.expected)
    assert not result.confidence.requires_grad


def test_other_image_sizes_and_an_empty_batch(make_engine, case):
    engine = make_engine(case.model, replace(case.policy, image_sizes=None))
    for side in range(9, 15):
        images = torch.randn(2, 3, side, 20, generator=torch.Generator().manual_seed(side))
        assert_same_answers(engine(images), simulate(case.model, images, case.policy))
    assert [field.shape for field in engine(case.images[:0])] == [(0,)] * 4
    assert engine(case.images[:0], deadline=1).label.shape == (0,)


def test_the_engine_keeps_its_own_weights_and_leaves_the_model_alone(make_engine):
    model = small_model().train()
    images = images_for(model, 4)
    engine = make_engine(model)
    before = engine(images)
    assert model.training
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same_answers(engine(images), before)


def test_a_pickled_engine(case):
    engine = pickle.loads(pickle.dumps(gf.EarlyExit(case.model, case.policy)))
    assert_same_answers(engine(case.images), case.expected)


def test_a_stage_that_cannot_be_captured_runs_without_a_graph(case):
    class Uncapturable(ReplayedOnCpu):
        def _capture(self, index, inputs):
            raise RuntimeError("it waits for the host")

    engine = gf.EarlyExit(case.model, case.policy, runtime="torch")
    runtime = engine._runtimes.for_shape(case.model.input_shape)
    runtime.graphs = Uncapturable(list(runtime.model.stages))
    with pytest.warns(UserWarning, match="without a CUDA graph: it waits"):
        assert_same_answers(engine(case.images), case.expected)


def test_mistakes(case):
    engine = gf.EarlyExit(case.model)
    with pytest.raises(ValueError, match="made for another model"):
        gf.EarlyExit(small_model("ranet", num_classes=2), case.policy)
    with pytest.raises(ValueError, match="but the policy has 1"):
        gf.EarlyExit(case.model, policy_of(case.model, [1.0]))
    with pytest.raises(TypeError, match="policy must be an ExitPolicy, got str"):
        gf.EarlyExit(case.model, "policy.json")
    with pytest.raises(ValueError, match="no instructions for that precision"):
        gf.EarlyExit(case.model, runtime="native", precision="float16")
    with pytest.raises(ValueError, match=r"got torch\.uint8"):
        engine(case.images.byte())
    for side in (0, 100_000):
        with pytest.raises(ValueError, match=f"each side.*got {side}"):
            engine(torch.zeros(()).expand(1, 3, 16, side))
    with pytest.raises(ValueError, match="images must be"):
        engine(case.images[0])
    with pytest.raises(ValueError, match=r"last_exit must be from 0 to \d, got -1"):
        engine(case.images, last_exit=-1)
    with pytest.raises(ValueError, match=r"deadline.*got nan"):
        engine(case.images, deadline=math.nan)
