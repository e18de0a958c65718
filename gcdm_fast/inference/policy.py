"""Exit policies, and their file format. docs/early-exit.md specifies it."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from gcdm_fast import fields
from gcdm_fast.files import StrPath, write_atomically
from gcdm_fast.models import MultiExitModel
from gcdm_fast.ops.decision import SCORES, Score

FORMAT = "gcdm_fast exit policy"
FORMAT_VERSION = 1
_MAX_FILE_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """What a policy was asked for, and what it did on the images that it was set on."""

    method: str
    images: int
    budget: float | None
    max_accuracy_drop: float | None
    confidence: float | None
    # Fractions, all of them. The MACs are a share of the full model's.
    macs: float
    accuracy: float
    full_accuracy: float
    exit_shares: tuple[float, ...]

    def __post_init__(self) -> None:
        fields.assign(self, exit_shares=fields.numbers("exit_shares", self.exit_shares))


@dataclass(frozen=True, kw_only=True)
class ExitPolicy:
    """An image leaves at the first exit whose fused confidence reaches that exit's threshold.

    Attributes:
        thresholds: One for each exit but the last. None leaves where it is infinite.
        score: The confidence that they apply to, as in `decide`.
        model: The `fingerprint` of the weights that they were set for.
    """

    thresholds: tuple[float, ...]
    score: Score = "margin"
    model: str
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        fields.choice("score", self.score, SCORES)
        values = self.thresholds
        if not isinstance(values, list | tuple) or not all(_is_threshold(v) for v in values):
            raise ValueError(f"thresholds must be a list of numbers, got {values!r}")
        # Rounded as the confidences are, so that every runtime compares alike.
        lowest = torch.finfo(torch.float32).min
        rounded = torch.tensor(values, dtype=torch.float64).float().clamp(min=lowest)
        fields.assign(self, thresholds=tuple(rounded.tolist()))

    def check_model(self, model: MultiExitModel) -> None:
        if self.model != fingerprint(model):
            raise ValueError(
                "the exit policy was made for another model, or for other weights; calibrate again"
            )
        if len(self.thresholds) != model.num_exits - 1:
            raise ValueError(
                f"a model with {model.num_exits} exits needs {model.num_exits - 1} thresholds, "
                f"but the policy has {len(self.thresholds)}"
            )

    def as_json(self) -> dict[str, Any]:
        thresholds = [None if value == math.inf else value for value in self.thresholds]
        header = {"format": FORMAT, "format_version": FORMAT_VERSION}
        return header | asdict(self) | {"thresholds": thresholds}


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
        raise ValueError(f"{path} is not an exit policy: it is not JSON ({error})") from error
    if not isinstance(record, dict) or record.pop("format", None) != FORMAT:
        raise ValueError(f"{path} is JSON, but not an exit policy")
    if (version := record.pop("format_version", None)) != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version!r}, and this gcdm_fast reads "
            f"{FORMAT_VERSION}; upgrade gcdm_fast"
        )
    try:
        if isinstance(thresholds := record.get("thresholds"), list):
            record["thresholds"] = [math.inf if value is None else value for value in thresholds]
        if record.get("calibration") is not None:
            record["calibration"] = fields.from_mapping(Calibration, record["calibration"])
        return fields.from_mapping(ExitPolicy, record)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged exit policy: {error}") from error


def _is_threshold(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value)
