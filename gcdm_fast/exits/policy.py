"""Exit policies, and their file format. docs/early-exit.md specifies it."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from gcdm_fast import fields
from gcdm_fast.data.preprocessing import Preprocessing
from gcdm_fast.errors import InputError
from gcdm_fast.exits.plan import PrecisionPlan
from gcdm_fast.exits.rule import ExitRule, Mixture, RuleKind
from gcdm_fast.files import StrPath, write_atomically
from gcdm_fast.models import MultiExitModel
from gcdm_fast.ops.decision import Score

FORMAT = "gcdm_fast exit policy"
FORMAT_VERSION = 2
# In the metadata of a checkpoint that carries its own policy.
METADATA_KEY = "acceleration"
_MAX_FILE_BYTES = 2**25


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """What a policy was asked for, and what it did on the images that it was set on."""

    method: str
    images: int
    budget: float | None
    max_accuracy_drop: float | None
    min_agreement: float | None = None
    confidence: float | None
    # Fractions, all of them. The MACs are a share of the full model's. With no labels, accuracy
    # is agreement with the full model.
    macs: float
    accuracy: float
    full_accuracy: float
    exit_shares: tuple[float, ...]

    def __post_init__(self) -> None:
        fields.assign(self, exit_shares=fields.numbers("exit_shares", self.exit_shares))


@dataclass(frozen=True, kw_only=True)
class ExitPolicy:
    """An image leaves at the first exit whose confidence reaches that exit's threshold.

    Attributes:
        thresholds: One for each exit but the last. None leaves where it is infinite.
        score, rule, rule_weights, alone_from: The fields of its `ExitRule`.
        model: The `fingerprint` of the weights that they were set for.
        preprocessing: The model's when they were set, or None to accept any.
        image_sizes: The least and the greatest (height, width) that they were set on, or None.
        plan: A lower precision to run at, or None.
        plan_thresholds: Those for the plan. `thresholds` are for the model's own precision, and
            keep the same promise wherever the plan cannot run.
    """

    thresholds: tuple[float, ...]
    score: Score = "margin"
    rule: RuleKind = "fused"
    rule_weights: tuple[Mixture, ...] = ()
    alone_from: int | None = None
    model: str
    preprocessing: Preprocessing | None = None
    image_sizes: tuple[tuple[int, int], tuple[int, int]] | None = None
    calibration: Calibration | None = None
    plan_thresholds: tuple[float, ...] | None = None
    plan: PrecisionPlan | None = None

    def __post_init__(self) -> None:
        fields.assign(
            self, thresholds=_rounded(self.thresholds), rule_weights=self.exit_rule.weights
        )
        if self.plan is not None:
            fields.assign(self, plan_thresholds=_rounded(self.plan_thresholds))
            counts = len(self.plan_thresholds or ()), len(self.plan.precisions) - 1
            if self.plan.runtimes is None or {*counts} != {len(self.thresholds)}:
                raise InputError("the plan needs runtimes and thresholds for the same stages")
        if self.image_sizes is not None:
            least, greatest = map(fields.height_and_width, self.image_sizes)
            fields.assign(self, image_sizes=(least, greatest))

    @property
    def exit_rule(self) -> ExitRule:
        return ExitRule(self.rule, self.score, self.rule_weights, self.alone_from)

    @property
    def precision(self) -> str:
        """That of every stage, or "mixed"."""
        return self.plan.precision if self.plan else "float32"

    def check_model(self, model: MultiExitModel) -> None:
        if self.model != fingerprint(model):
            raise InputError(
                "the exit policy was made for another model, or for other weights; calibrate again"
            )
        if len(self.thresholds) != model.num_exits - 1:
            raise InputError(
                f"a model with {model.num_exits} exits needs {model.num_exits - 1} thresholds, "
                f"but the policy has {len(self.thresholds)}"
            )
        self.check_preprocessing(model.preprocessing)

    def check_preprocessing(self, preprocessing: Preprocessing | None) -> None:
        if self.preprocessing is None or preprocessing in (None, self.preprocessing):
            return
        ours, theirs = vars(self.preprocessing), vars(preprocessing)
        name = next(name for name in ours if ours[name] != theirs[name])
        raise InputError(
            f"the exit policy was made for preprocessing with {name} {ours[name]}, "
            f"but the model has {theirs[name]}; calibrate again"
        )

    def check_image_size(self, size: Sequence[int]) -> None:
        if self.image_sizes is None:
            return
        least, greatest = self.image_sizes
        if not (least[0] <= size[0] <= greatest[0] and least[1] <= size[1] <= greatest[1]):
            sizes = " to ".join(f"{h} x {w}" for h, w in dict.fromkeys(self.image_sizes))
            raise InputError(
                f"the exit policy was made for images of {sizes} pixels, but these have "
                f"{size[0]} x {size[1]}; resize them, or calibrate on images like them"
            )

    def as_json(self) -> dict[str, Any]:
        record = {"format": FORMAT, "format_version": FORMAT_VERSION} | asdict(self)
        return _with_replaced(record, math.inf, None)


def rule_fields(rule: ExitRule) -> dict[str, Any]:
    """As `ExitPolicy` takes them."""
    names = "rule", "score", "rule_weights", "alone_from"
    return dict(zip(names, vars(rule).values(), strict=True))


def fingerprint(model: MultiExitModel) -> str:
    """A hash of the weights, whatever their device and memory layout."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy())
    return digest.hexdigest()


def save_policy(policy: ExitPolicy, path: StrPath) -> None:
    """Write the policy as JSON, atomically. An existing file is replaced."""
    write_atomically(path, (json.dumps(policy.as_json(), indent=2) + "\n").encode())


def load_policy(path: StrPath) -> ExitPolicy:
    with Path(path).open("rb") as file:
        content = file.read(_MAX_FILE_BYTES)
    try:
        record = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not an exit policy: it is not JSON ({error})") from error
    return policy_from_json(record, path)


def stored_policy(model: MultiExitModel) -> ExitPolicy | None:
    """That which `accelerate` saved with the model, unless it has been trained since."""
    record = model.metadata.get(METADATA_KEY)
    if not isinstance(record, dict) or record.get("policy") is None:
        return None
    policy = policy_from_json(record["policy"], "the checkpoint's policy")
    return policy if policy.model == fingerprint(model) else None


def policy_from_json(record: Any, path: StrPath) -> ExitPolicy:
    """`path` is for errors."""
    if not isinstance(record, dict) or (record := dict(record)).pop("format", None) != FORMAT:
        raise InputError(f"{path} is JSON, but not an exit policy")
    if (version := record.pop("format_version", None)) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version!r}, and this gcdm_fast reads "
            f"1 to {FORMAT_VERSION}; upgrade gcdm_fast"
        )
    try:
        record = _with_replaced(record, None, math.inf)
        parts = {"calibration": Calibration, "preprocessing": Preprocessing, "plan": PrecisionPlan}
        for name, kind in parts.items():
            if record.get(name) is not None:
                record[name] = fields.from_mapping(kind, record[name])
        return fields.from_mapping(ExitPolicy, record)
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is a damaged exit policy: {error}") from error


def _with_replaced(record: dict[str, Any], old: float | None, new: float | None) -> dict[str, Any]:
    """JSON has no infinity, so a threshold that none passes is null there."""
    return record | {
        name: [new if value == old else value for value in values]
        for name in ("thresholds", "plan_thresholds")
        if isinstance(values := record.get(name), list | tuple)
    }


def _rounded(values: object) -> tuple[float, ...]:
    """As the confidences are, so that every runtime compares alike."""
    if not isinstance(values, list | tuple) or not all(_is_threshold(v) for v in values):
        raise InputError(f"thresholds must be a list of numbers, got {values!r}")
    lowest = torch.finfo(torch.float32).min
    rounded = torch.tensor(values, dtype=torch.float64, device="cpu").float().clamp(min=lowest)
    return tuple(rounded.tolist())


def _is_threshold(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value)
