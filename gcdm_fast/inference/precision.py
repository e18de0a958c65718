"""The lower precisions that calibration tries, measured on a sample of the images."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.exits.plan import Precision, PrecisionPlan
from gcdm_fast.graph.nodes import UnsupportedModelError
from gcdm_fast.graph.probe import relative_error
from gcdm_fast.inference.runtimes import Runtimes
from gcdm_fast.inference.runtimes.captured import CapturedModel
from gcdm_fast.inference.runtimes.cpu.network import best_kernels
from gcdm_fast.inference.runtimes.trial import race

Request = Literal["float32", "bfloat16", "int8", "auto"]

SAMPLE_SIZE = 96
_IMAGES_AT_A_TIME, _TIMED_IMAGES, _COMPARED_IMAGES = 8, 8, 32


def lower_precisions(base: Runtimes, sample: Sequence[Tensor], request: Request) -> list[Runtimes]:
    """Each has its plan pinned to the runtimes that were chosen for it."""
    batches = [part for one in sample for part in base.stage_input(one).split(_IMAGES_AT_A_TIME)]
    if request != "auto":
        try:
            return [_pinned(base, _uniform(base, batches, request))]
        except UnsupportedModelError as error:
            raise InputError(f"the model cannot run in {request} here: {error}") from error
    found = []
    with suppress(UnsupportedModelError):
        found.append(_pinned(base, _uniform(base, batches, "bfloat16")))
    # Without instructions for it, bfloat16 runs in PyTorch, and more slowly than float32.
    found = [
        one
        for one in found
        if base.device.type != "cpu" or one.own_choice.runtime.name not in ("torch", "whole")
    ]
    with suppress(UnsupportedModelError):
        narrow = _pinned(base, _uniform(base, batches, "int8"))
        found.append(narrow)
        found += _sparing_sensitive_stages(
            base, narrow, sample, "bfloat16" if found[1:] else "float32"
        )
    return found


def full_depth_seconds(rivals: Sequence[Runtimes], sample: Sequence[Tensor]) -> list[float]:
    def run(runtimes: Runtimes) -> None:
        runtimes.logits(sample[0][:_TIMED_IMAGES]).cpu()

    return race([partial(run, rival) for rival in rivals])


def _uniform(base: Runtimes, batches: Sequence[Tensor], precision: Precision) -> PrecisionPlan:
    plan = PrecisionPlan.uniform(precision, base.model.num_exits, base.device.type)
    if precision != "int8":
        return plan
    if base.device.type != "cpu":
        raise UnsupportedModelError("int8 runs only on the CPU")
    if base.staging.obstacle or base.precision != "float32":
        raise UnsupportedModelError(base.staging.obstacle or "its weights are not float32")
    core = base.staging.core
    ranges = CapturedModel(core, core.input_shape).measure_ranges(batches)
    return replace(plan, ranges=ranges, weight_bits=best_kernels().weight_bits)


def _pinned(base: Runtimes, plan: PrecisionPlan) -> Runtimes:
    runtimes = base.at(plan)
    choice, core = runtimes.own_choice, base.staging.core
    names = tuple("torch" if s.runtime == "whole" else s.runtime for s in choice.stages)
    error = None
    if not {"torch", "compiled"} & {*names}:
        error = float(f"{CapturedModel(core, core.input_shape).error_of(choice.runtime):.3g}")
    runtimes.plan = replace(plan, runtimes=names, probe_error=error)
    return runtimes


def _sparing_sensitive_stages(
    base: Runtimes, narrow: Runtimes, sample: Sequence[Tensor], wider: Precision
) -> Iterator[Runtimes]:
    """In int8 but for the stage that adds the most error, and then but for the worse half."""
    assert narrow.plan is not None
    plan, exits, images = narrow.plan, base.model.num_exits, sample[0][:_COMPARED_IMAGES]
    assert plan.runtimes is not None
    if "onnxruntime" in plan.runtimes:
        wider = "float32"
    expected = base.logits(images)

    def sparing(spared: Sequence[int]) -> PrecisionPlan:
        precisions = tuple(wider if index in spared else "int8" for index in range(exits))
        return replace(plan, precisions=precisions, probe_error=None)

    def error_without(index: int) -> float:
        return relative_error(base.at(sparing([index])).logits(images), expected)

    if exits > 1:
        by_harm = sorted(range(exits), key=error_without)
        for count in sorted({1, (exits + 1) // 2}):
            yield _pinned(base, sparing(by_harm[:count]))
