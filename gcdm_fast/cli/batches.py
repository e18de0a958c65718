"""Batches for a command to go through, behind a progress bar."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.console import Console
from rich.markup import escape
from rich.progress import track

from gcdm_fast.errors import printable

if TYPE_CHECKING:
    from torch import Tensor

    from gcdm_fast.data import LabelledImages
    from gcdm_fast.models import MultiExitModel


def tracked_batches(
    description: str,
    dataset: "LabelledImages",
    model: "MultiExitModel",
    batch_size: int | None,
    workers: int | None,
) -> "Iterable[tuple[Tensor, Tensor]]":
    from gcdm_fast.data import ImageLoader

    device = next(model.parameters()).device
    loader = ImageLoader(
        dataset, model.preprocessing, batch_size=batch_size, workers=workers, device=device
    )
    return _Tracked(description, loader)


@dataclass
class _Tracked[Batch]:
    """It can be gone through more than once."""

    description: str
    batches: Iterable[Batch]

    def __iter__(self) -> Iterator[Batch]:
        return iter(tracked(self.description, self.batches))


def tracked[Batch](description: str, batches: Iterable[Batch]) -> Iterable[Batch]:
    stderr = Console(stderr=True)
    text = escape(printable(description))
    return track(batches, text, console=stderr, transient=True, disable=not stderr.is_terminal)
