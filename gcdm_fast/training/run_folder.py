"""The files of a run, and the rule that one run never overwrites another unasked."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from gcdm_fast.files import StrPath, write_atomically
from gcdm_fast.inference import Evaluation

_FORMAT_VERSION = 1
_KEY = "gcdm_fast_run"
_WAY_OUT = "choose another folder, or pass --overwrite to replace it"


@dataclass(frozen=True)
class Epoch:
    """One line of the metrics file. The times leave out validation."""

    epoch: int
    loss: float
    learning_rate: float
    images: int
    seconds: float
    loading_seconds: float
    validation: Evaluation

    @property
    def score(self) -> float:
        """What picks the best checkpoint. Every exit counts, because any may give the answer."""
        return sum(self.validation.fused) / len(self.validation.fused)


@dataclass
class Position:
    """How far a run has come. The sums are over the epoch in progress."""

    step: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    loading_seconds: float = 0.0
    history: list[Epoch] = field(default_factory=list)

    @property
    def best(self) -> Epoch | None:
        """Of equal epochs, the latest."""
        return max(reversed(self.history), key=lambda epoch: epoch.score, default=None)


class RunFolder:
    """`settings` are what a saved run must share with this one, to be resumed by it."""

    def __init__(self, path: StrPath, settings: Mapping[str, Any]) -> None:
        self.path = Path(path)
        self.settings = json.loads(json.dumps(settings))
        self.best = self.path / "best.safetensors"
        self.last = self.path / "last.safetensors"
        self.metrics = self.path / "metrics.jsonl"
        self.state = self.path / "resume.state"

    def resume(self) -> tuple[Position, dict[str, Tensor]] | None:
        """Return the saved run, or None if the folder is free for a new one."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file, not a folder")
        results = [path for path in (self.best, self.last, self.metrics) if path.exists()]
        if self.state.exists():
            settings, position, tensors = self._read_state()
            if settings == self.settings:
                for leftover in self.path.glob(f".{'[0-9a-f]' * 32}.tmp"):  # Of a killed save.
                    leftover.unlink()
                return position, tensors
            if position.step or results:
                change = self._first_change(settings)
                raise ValueError(f"{self.path} holds another run ({change}); {_WAY_OUT}")
        elif results:
            raise ValueError(f"{results[0]} exists, and its run cannot be resumed; {_WAY_OUT}")
        return None

    def clear(self) -> None:
        """Remove a run's files, and no others."""
        for path in (self.state, self.best, self.last, self.metrics):
            path.unlink(missing_ok=True)

    def save_state(self, position: Position, tensors: Mapping[str, Tensor]) -> None:
        description = {
            "format_version": _FORMAT_VERSION,
            "settings": self.settings,
            "position": asdict(position),
        }
        packed = {key: value.cpu().contiguous() for key, value in tensors.items()}
        content = safetensors.torch.save(packed, {_KEY: json.dumps(description)})
        write_atomically(self.state, content)

    def save_metrics(self, history: list[Epoch]) -> None:
        lines = "".join(json.dumps(asdict(epoch)) + "\n" for epoch in history)
        write_atomically(self.metrics, lines.encode())

    def _read_state(self) -> tuple[dict[str, Any], Position, dict[str, Tensor]]:
        try:
            with safetensors.safe_open(self.state, framework="pt") as file:
                description = json.loads(file.metadata()[_KEY])
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            if description["format_version"] != _FORMAT_VERSION:
                raise ValueError("another format")
            history = [
                Epoch(**epoch | {"validation": Evaluation(**epoch["validation"])})
                for epoch in description["position"].pop("history")
            ]
            position = Position(**description["position"], history=history)
            return description["settings"], position, tensors
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self.state} is damaged, or from another version of gcdm_fast; {_WAY_OUT}"
            ) from error

    def _first_change(self, saved: Mapping[str, Any]) -> str:
        name = next(n for n in self.settings | saved if saved.get(n) != self.settings.get(n))
        if isinstance(saved.get(name), dict):
            return f"with other {name}"
        return f"its {name} is {saved.get(name)}, not {self.settings.get(name)}"
