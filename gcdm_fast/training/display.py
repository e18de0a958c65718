"""Progress on standard error: a line for each epoch and, on a terminal, a bar."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from gcdm_fast.training.run_folder import Epoch


class Display:
    """A context manager, which says nothing unless `enabled`."""

    def __init__(self, enabled: bool) -> None:
        self.console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False)
        self.bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[status]}"),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            disable=not (enabled and self.console.is_terminal),
        )
        self.task = self.bar.add_task("Reading the data", total=None, status="")

    def __enter__(self) -> "Display":
        self.bar.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True, emoji=False)

    def begin(self, step: int, steps_per_epoch: int, epochs: int) -> None:
        self.first_step, self.started = step, time.monotonic()
        self.steps_per_epoch, self.epochs = steps_per_epoch, epochs
        self.bar.update(self.task, description="Training", total=epochs * steps_per_epoch)

    def advance(self, step: int, loss: float) -> None:
        self.bar.update(
            self.task,
            completed=step,
            description=f"Epoch {(step - 1) // self.steps_per_epoch + 1}/{self.epochs}",
            status=f"loss {loss:.3f}, {self._time_left(step)} left",
        )

    def end_epoch(self, epoch: Epoch) -> None:
        accuracies = " ".join(f"{value:.1f}" for value in epoch.validation.fused)
        self.say(
            f"Epoch {epoch.epoch}/{self.epochs}: loss {epoch.loss:.3f}, "
            f"validation top-1 by exit {accuracies}, {epoch.images / epoch.seconds:,.0f} images/s, "
            f"{self._time_left(epoch.epoch * self.steps_per_epoch)} left"
        )

    def _time_left(self, step: int) -> timedelta:
        pace = (time.monotonic() - self.started) / (step - self.first_step)
        return timedelta(seconds=round(pace * (self.epochs * self.steps_per_epoch - step)))
