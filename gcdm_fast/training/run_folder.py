"""The files of a run, and the rule that one run never overwrites another unasked."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean

from filelock import FileLock, Timeout
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath, write_atomically
from gcdm_fast.inference import Evaluation
from gcdm_fast.tensor_files import read_tensors, write_tensors
from gcdm_fast.training.identity import RunIdentity

_FORMAT_VERSION = 2
_KEY = "gcdm_fast_run"
_WAY_OUT = "choose another folder, or pass `overwrite` to replace it"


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
        """What picks the best checkpoint. Every exit counts, and all classes count alike."""
        return fmean(self.validation.balanced or self.validation.fused)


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
        # A run begun in format 1 has no balanced accuracy, and goes on choosing as it did.
        is_early = any(not epoch.validation.balanced for epoch in self.history)
        return max(
            reversed(self.history),
            key=lambda epoch: fmean(epoch.validation.fused) if is_early else epoch.score,
            default=None,
        )


@dataclass(frozen=True)
class SavedRun:
    identity: RunIdentity
    position: Position
    tensors: dict[str, Tensor]


class RunFolder:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.best = self.path / "best.safetensors"
        self.last = self.path / "last.safetensors"
        self.metrics = self.path / "metrics.jsonl"
        self.state = self.path / "resume.state"
        # Where an overwritten run waits until the new one has an epoch to show.
        self.replaced = self.path / "overwritten-run"
        self._results = (self.best, self.last, self.metrics)
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder")

    def check_start(self, checkpoint: Path) -> None:
        """Refuse to start from a file that the run would replace."""
        own = (f / file.name for f in (self.path, self.replaced) for file in (self.best, self.last))
        if any(checkpoint.resolve() == file.resolve() for file in own):
            raise InputError(
                f"this run would replace {checkpoint}, its start; choose another `out`"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process ends, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another run is training in {self.path} right now") from None
        try:
            yield
        finally:
            lock.release()

    def read(self) -> SavedRun | None:
        if not self.state.exists():
            return None
        try:
            tensors, description = read_tensors(self.state, _KEY)
            if description["format_version"] not in range(1, _FORMAT_VERSION + 1):
                raise InputError("another format")
            history = [
                Epoch(
                    **epoch | {"validation": Evaluation(**{"balanced": []} | epoch["validation"])}
                )
                for epoch in description["position"].pop("history")
            ]
            position = Position(**description["position"], history=history)
            identity = RunIdentity(description["settings"], description.get("start"))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.state} is damaged, or from another version of gcdm_fast; {_WAY_OUT}"
            ) from error
        return SavedRun(identity, position, tensors)

    def resume(self, identity: RunIdentity) -> SavedRun | None:
        """Return the saved run, or None if the folder is free for a new one."""
        results = [path for path in self._results if path.exists()]
        if saved := self.read():
            is_finished = len(saved.position.history) == saved.identity.settings.get("epochs")
            change = identity.difference_from(saved.identity, is_finished)
            if change is None:
                for leftover in self.path.glob(f".{'[0-9a-f]' * 32}.tmp"):  # Of a killed save.
                    leftover.unlink()
                return saved
            if saved.position.step or results:
                raise InputError(f"{self.path} holds another run ({change}); {_WAY_OUT}")
        elif results:
            raise InputError(f"{results[0]} exists, and its run cannot be resumed; {_WAY_OUT}")
        return None

    def set_aside(self) -> None:
        """Make way for a new run. No other file is touched."""
        if any(path.exists() for path in self._results):
            self.replaced.mkdir(exist_ok=True)
            for path in filter(Path.exists, (self.state, *self._results)):
                path.replace(self.replaced / path.name)
        self.state.unlink(missing_ok=True)

    def save_state(
        self, identity: RunIdentity, position: Position, tensors: Mapping[str, Tensor]
    ) -> None:
        description = {"format_version": _FORMAT_VERSION, "position": asdict(position)}
        write_tensors(self.state, tensors, _KEY, description | asdict(identity))

    def save_metrics(self, history: list[Epoch]) -> None:
        lines = "".join(json.dumps(asdict(epoch)) + "\n" for epoch in history)
        write_atomically(self.metrics, lines.encode())

    def drop_replaced(self) -> None:
        with suppress(OSError):  # It is absent, or holds files that are not a run's.
            for path in (self.state, *self._results):
                (self.replaced / path.name).unlink(missing_ok=True)
            self.replaced.rmdir()
