"""The early-exit engine."""

import time
import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import NamedTuple, cast, get_args

import torch
from torch import Tensor, nn

from gcdm_fast import fields
from gcdm_fast.errors import InputError
from gcdm_fast.exits.choice import own_rule
from gcdm_fast.exits.plan import Precision, PrecisionPlan, RuntimeName, StageChoice
from gcdm_fast.exits.policy import ExitPolicy
from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.exits.thresholds import never
from gcdm_fast.graph.nodes import UnsupportedModelError
from gcdm_fast.inference.runtimes import Runtimes
from gcdm_fast.inference.runtimes.interface import Prediction, Profile, Runtime
from gcdm_fast.models import MultiExitModel, as_multi_exit


class _Setting(NamedTuple):
    """One object, so that a call on another thread never sees half of a new policy."""

    policy: ExitPolicy | None
    thresholds: tuple[float, ...]
    exit_rule: ExitRule
    runtimes: Runtimes
    stages: list[StageChoice]
    reason: str | None


class EarlyExit:
    """Classifies images, and runs each only up to the first exit that is confident of it.

    The engine works on a copy of the model, made now. Several threads may call it at once.

    Args:
        policy: From `calibrate`. Without one, every image goes to the last exit.
        runtime: "native" is our own kernels, "onnxruntime" and "openvino" are those libraries
            on the CPU, "compiled" is `torch.compile` on a GPU, and "torch" runs any model
            anywhere. "auto" takes the fastest that gives the model's own logits.
        precision: By default the policy's, or else the model's own.

    Attributes:
        stages: What runs each stage on images of the model's own size, at which precision, and why.
        runtime, precision: Those of every stage, or "mixed". The runtime is "whole" for a model of
            which nothing can be skipped.
        reason: What keeps a faster runtime or the policy's precision from running, or None.
    """

    def __init__(
        self,
        model: nn.Module,
        policy: ExitPolicy | None = None,
        *,
        runtime: RuntimeName = "auto",
        precision: Precision | None = None,
    ) -> None:
        self._asked = precision and fields.choice("precision", precision, get_args(Precision))
        if isinstance(policy, ExitPolicy) and policy.image_sizes:
            model = as_multi_exit(model, policy.image_sizes[1])
        self._runtimes = Runtimes(cast(MultiExitModel, model), runtime)
        if precision not in (None, "int8", self._runtimes.precision):
            self._runtimes = self._runtimes.at(
                PrecisionPlan.uniform(precision, self.model.num_exits)
            )
        self.policy = policy

    @property
    def model(self) -> MultiExitModel:
        return self._runtimes.model

    @property
    def device(self) -> torch.device:
        return self._runtimes.device

    @property
    def stages(self) -> list[StageChoice]:
        return list(self._setting.stages)

    @property
    def runtime(self) -> str:
        names = {stage.runtime for stage in self._setting.stages}
        return names.pop() if len(names) == 1 else "mixed"

    @property
    def precision(self) -> str:
        return self._setting.runtimes.precision

    @property
    def reason(self) -> str | None:
        return self._setting.reason

    @property
    def policy(self) -> ExitPolicy | None:
        """Assigning one checks it, and applies it from the next call on."""
        return self._setting.policy

    @policy.setter
    def policy(self, policy: ExitPolicy | None) -> None:
        if policy is not None:
            if not isinstance(policy, ExitPolicy):
                raise TypeError(f"policy must be an ExitPolicy, got {type(policy).__name__}")
            policy.check_model(self.model)
            if obstacle := self._runtimes.staging.obstacle:
                warnings.warn(f"early exit saves no time here, since {obstacle}", stacklevel=2)
        self._setting = self._setting_for(policy)

    def _setting_for(self, policy: ExitPolicy | None) -> _Setting:
        exit_rule, setback = policy.exit_rule if policy else own_rule(self.model), None
        if policy and policy.plan and self._asked in (None, policy.precision):
            runtimes = self._runtimes.at(policy.plan)
            try:
                _, stages, reason = runtimes.own_choice
                return _Setting(
                    policy, policy.plan_thresholds or (), exit_rule, runtimes, stages, reason
                )
            except UnsupportedModelError as error:
                setback = f"the policy's {policy.precision} precision cannot run, since {error}"
                if self._asked:
                    raise InputError(setback) from error
        is_promised = policy and policy.calibration and policy.calibration.confidence is not None
        if self._asked == "int8" or (is_promised and self._runtimes.plan):
            raise InputError(
                f"`precision` {self._asked} needs a policy that was calibrated with it"
            )
        _, stages, reason = self._runtimes.own_choice
        if setback:
            stages = [stage._replace(reason=f"{setback}; {stage.reason}") for stage in stages]
        thresholds = policy.thresholds if policy else tuple(never(self.model.num_exits))
        return _Setting(policy, thresholds, exit_rule, self._runtimes, stages, setback or reason)

    def __call__(
        self, images: Tensor, *, last_exit: int | None = None, deadline: float | None = None
    ) -> Prediction:
        """Answers in the order of `images`, `[B, channels, height, width]`, on the model's device.

        Args:
            last_exit: No image goes past this exit, counted from 0.
            deadline: Seconds from now. A stage is left out, with all after it, if it would end
                later than that by taking as long as the one before. The first always runs.
        """
        setting = self._setting if last_exit is None else self._up_to(last_exit)
        if deadline is None:
            return self._run(images, setting)
        if not deadline >= 0:
            raise InputError(f"deadline must be a number of seconds, got {deadline}")
        start = stage_start = time.perf_counter()
        for result in self._steps(images, setting):
            if not result.exit.is_cpu:
                torch.accelerator.current_stream(result.exit.device).synchronize()
            now = time.perf_counter()
            if now + (now - stage_start) > start + deadline:
                break
            stage_start = now
        return result

    def refine(self, images: Tensor) -> Iterator[Prediction]:
        """Ever better answers for all the images. A stage runs only when it is asked for."""
        steps = self._steps(images, self._setting)
        return (Prediction(*(field.clone() for field in result)) for result in steps)

    def profile(self, images: Tensor) -> Profile:
        """Classify the images, and tell how many each stage ran and how long deciding took."""
        setting = self._setting
        runtime, images = self._prepare(images, setting)
        if not images.shape[0]:
            return Profile([0] * self.model.num_exits)
        return runtime.profile(images, setting.thresholds, setting.exit_rule)

    def _run(self, images: Tensor, setting: _Setting) -> Prediction:
        runtime, images = self._prepare(images, setting)
        if not images.shape[0]:
            return Prediction.empty(images)
        return runtime.run(images, setting.thresholds, setting.exit_rule)

    def _steps(self, images: Tensor, setting: _Setting) -> Iterator[Prediction]:
        runtime, images = self._prepare(images, setting)
        if not images.shape[0]:
            return iter([Prediction.empty(images)])
        return runtime.steps(images, setting.thresholds, setting.exit_rule)

    def _prepare(self, images: Tensor, setting: _Setting) -> tuple[Runtime, Tensor]:
        if setting.policy is not None and isinstance(images, Tensor) and images.ndim == 4:
            setting.policy.check_image_size(images.shape[2:])
        return setting.runtimes.prepare(images)

    def _up_to(self, last_exit: int) -> _Setting:
        setting, last = self._setting, self.model.num_exits - 1
        if not isinstance(last_exit, Integral) or not 0 <= last_exit <= last:
            raise InputError(f"last_exit must be from 0 to {last}, got {last_exit}")
        return setting._replace(thresholds=setting.thresholds[:last_exit])
