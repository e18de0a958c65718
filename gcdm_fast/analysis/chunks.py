"""Going through many samples' logits a few at a time, so that nothing else of their size exists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.inference.loaders import checked_labels
from gcdm_fast.ops.logits import Exits, checked_exits, first_of, shape_of, stacked

Logits = Tensor | Sequence[Tensor]
Validation = tuple[Logits, Tensor]  # Held-out logits, and their labels.

# A CPU is fastest while a chunk fits its cache; an accelerator needs more to stay busy.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**19, 2**24


@dataclass(frozen=True)
class Samples:
    """Checked logits `[C, N, K]` on any device, and labels `[N]` on the CPU."""

    logits: Exits
    labels: Tensor

    @classmethod
    def of(cls, logits: Logits, labels: Tensor) -> "Samples":
        exits = _checked_logits(logits)
        return cls(exits, checked_labels(labels, *shape_of(exits)[1:]).cpu())

    @classmethod
    def unlabelled(cls, logits: Logits) -> "Samples":
        exits = _checked_logits(logits)
        return cls(exits, torch.full((shape_of(exits)[1],), -1))

    @property
    def exits(self) -> int:
        return shape_of(self.logits)[0]

    @property
    def classes(self) -> int:
        return shape_of(self.logits)[2]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice) -> "Samples":
        if isinstance(self.logits, tuple):
            return Samples(tuple(one[rows] for one in self.logits), self.labels[rows])
        return Samples(self.logits[:, rows], self.labels[rows])

    def companion(self, name: str, other: "Samples") -> "Samples":
        """`other`, once it is known to have the exits and classes of these samples."""
        if (other.exits, other.classes) != (self.exits, self.classes):
            raise InputError(
                f"{name} has {other.exits} exits and {other.classes} classes, "
                f"but the logits have {self.exits} and {self.classes}"
            )
        return other

    def held_out(self, validation: Validation | None) -> "Samples | None":
        if validation is None:
            return None
        if not isinstance(validation, Sequence) or len(validation) != 2:
            raise InputError("validation must be a pair: (logits, labels)")
        return self.companion("validation", Samples.of(*validation))

    @torch.no_grad()
    def map(self, function: Callable[[Tensor, Tensor], Sequence[Tensor]]) -> list[Tensor]:
        """Join on the CPU the `[C, B, ...]` tensors that `function(logits, labels)` gives."""
        like = first_of(self.logits)
        elements = _CPU_CHUNK if like.is_cpu else _ACCELERATOR_CHUNK
        step = max(1, elements // (self.exits * self.classes))
        dtype = torch.promote_types(like.dtype, torch.float32)
        joined: list[Tensor] = []
        # Half of one sample is none, and still needs results of the right shape.
        for start in range(0, max(len(self), 1), step):
            chunk = self[start : start + step]
            logits = stacked(chunk.logits).detach().to(dtype).contiguous()
            parts = function(logits, chunk.labels.to(like.device))
            joined = joined or [
                part.new_empty(len(part), len(self), *part.shape[2:], device="cpu")
                for part in parts
            ]
            for whole, part in zip(joined, parts, strict=True):
                whole[:, start : start + step] = part
        return joined


def at_labels(values: Tensor, labels: Tensor) -> Tensor:
    """Each sample's value for its own class: `[..., B]`, from `[..., B, K]`."""
    return values.gather(-1, labels.expand(values.shape[:-1])[..., None])[..., 0]


def _checked_logits(logits: Logits) -> Exits:
    exits = checked_exits(logits)
    if not shape_of(exits)[1]:
        raise InputError("the logits hold no samples")
    return exits
