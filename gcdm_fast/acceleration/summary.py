"""What an acceleration gained, and what it cost."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gcdm_fast import fields
from gcdm_fast.errors import printable


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Measured on the images that tested the promise. Shares and accuracies are fractions.

    Attributes:
        seconds_before, seconds_after: For an image. Before is the network's best float32 runtime.
        accuracy_before, accuracy_after: None without labels.
        exits: The module that each early exit follows, or its number.
        worst_class, worst_class_loss: The class that loses most accuracy, or without labels the
            answer that changes most, and how much.
        speed_up_with_more_images: An estimate, for four times as many images to test on.
    """

    images: int
    batch_size: int
    seconds_before: float
    seconds_after: float
    agreement: float
    accuracy_before: float | None
    accuracy_after: float | None
    precision: str
    rule: str
    exits: tuple[str, ...]
    exit_shares: tuple[float, ...]
    worst_class: str | None
    worst_class_loss: float
    speed_up_with_more_images: float | None
    promise: str
    notes: tuple[str, ...]

    def __post_init__(self) -> None:
        names = "exits", "exit_shares", "notes"
        fields.assign(self, **{name: tuple(getattr(self, name)) for name in names})

    @property
    def speed_up(self) -> float:
        return self.seconds_before / self.seconds_after

    def __str__(self) -> str:
        before, after = (f"{1000 * s:.3g} ms" for s in (self.seconds_before, self.seconds_after))
        rows = [
            (
                f"Time for an image, at batch {self.batch_size}",
                before,
                f"{after} ({self.speed_up:.1f}x)",
            ),
            ("Precision", "float32", self.precision),
        ]
        if self.accuracy_before is not None and self.accuracy_after is not None:
            rows.append(("Top-1", f"{self.accuracy_before:.2%}", f"{self.accuracy_after:.2%}"))
        rows.append(("The network's own answer", "100%", f"{self.agreement:.2%}"))
        places = [*(f"Leaving after {name}" for name in self.exits), "Running to the end"]
        rows += [
            (place, "", f"{share:.1%}")
            for place, share in zip(places, self.exit_shares, strict=True)
        ]
        if self.worst_class is not None:
            rows.append(
                (f"Class that loses most: {self.worst_class}", "", f"-{self.worst_class_loss:.1%}")
            )
        table = Table(f"On {self.images:,} images", "Before", "After")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        text = io.StringIO()
        Console(file=text, width=100).print(table)
        return "\n".join([text.getvalue().rstrip(), *map(printable, self._sentences())])

    def _sentences(self) -> list[str]:
        sentences = [self.promise, *self.notes]
        if (more := self.speed_up_with_more_images) is not None:
            outcome = (
                f"would allow about {more:.1f}x"
                if more > 1.05 * self.speed_up
                else "would gain little"
            )
            sentences.append(f"{3 * self.images:,} more held-out images {outcome}.")
        return sentences


def worst_class(
    truth: NDArray[np.int64],
    before: NDArray[np.int64],
    after: NDArray[np.generic],
    names: Sequence[str] | None,
) -> tuple[str | None, float]:
    lost = np.bincount(truth, (before == truth).astype(float) - (after == truth))
    shares = lost / np.maximum(np.bincount(truth), 1)
    label = int(np.argmax(shares))
    if shares[label] <= 0:
        return None, 0.0
    return names[label] if names else str(label), float(shares[label])
