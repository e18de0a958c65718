"""Sharing the caller's images out, so that none both makes a choice and tests it."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.inference.fitted import digests
from gcdm_fast.inference.loaders import checked_labels, images_and_labels
from gcdm_fast.row_cache import RowCache

NO_LABEL = -1
_BATCH, _MEMORY_LIMIT = 64, 2**26
_MOST_CHOOSING, _MOST_TESTING = 2000, 10_000


class Batch(NamedTuple):
    images: Tensor
    # NO_LABEL where there is none.
    labels: Tensor

    def where(self, chosen: Tensor) -> "Batch":
        return Batch(self.images[chosen.to(self.images.device)], self.labels[chosen])


class Source:
    """The caller's batches, which are read only once: they may come shuffled, or not again."""

    def __init__(self, batches: Iterable[Any], name: str) -> None:
        if isinstance(batches, Tensor):
            batches = batches.split(_BATCH)
        rest = (pair for pair in map(images_and_labels, batches) if len(pair[0]))
        if (first := next(rest, None)) is None:
            raise InputError(f"`{name}` has no images")
        self.first, self.has_labels, self._name = first[0], first[1] is not None, name
        self._check(self.first)
        self._pairs = chain([first], rest)
        try:
            self.count = len(batches) * len(self.first) if isinstance(batches, Sized) else None
        except TypeError:  # A DataLoader over a stream.
            self.count = None

    def read(self, classes: int, shape: tuple[int, ...]) -> Iterator[Batch]:
        for images, labels in self._pairs:
            self._check(images)
            if images.shape[1:] != shape:
                raise InputError(
                    f"`{self._name}` has images of {[*images.shape[1:]]} as well as {[*shape]}; "
                    "resize them to one size"
                )
            if labels is None:
                labels = torch.full((len(images),), NO_LABEL, device="cpu")
            else:
                labels = checked_labels(labels, len(images), classes).cpu()
            yield Batch(images.detach().float(), labels)

    def _check(self, images: Tensor) -> None:
        if images.ndim != 4 or not images.is_floating_point():
            raise InputError(
                f"`{self._name}` must give batches [batch, channels, height, width] in floating "
                f"point, as the network takes them; got {images.dtype}, {[*images.shape]}"
            )
        if not images.isfinite().all():
            raise InputError(f"`{self._name}` has an image with a value that is not finite")


class Kept:
    """Images that are needed again, with their labels. For a `with` block."""

    def __init__(self) -> None:
        self.images, self._labels = RowCache(memory_limit=_MEMORY_LIMIT), list[Tensor]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.images.__exit__(*error)

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[Batch]:
        if len(self):
            labels = torch.cat(self._labels).split(_BATCH)
            yield from map(Batch, self.images.batches(_BATCH), labels)

    def add(self, batch: Batch) -> None:
        self.images.append(batch.images)
        self._labels.append(batch.labels)

    def spread(self, count: int) -> Tensor:
        """From all through, since folders are read class by class. Too few are repeated."""
        return self.images.take(index * len(self) // count for index in range(count))


@dataclass
class Dealer:
    """Gives each image a part by its own bytes, so a repeated one cannot have two."""

    choosing: Kept
    testing: Kept | None
    seen: set[bytes]
    # Those that fit the heads or choose the exits.
    taught: list[bytes] = field(default_factory=list)

    def deal(self, source: Source, batches: Iterable[Batch], fits: bool) -> Iterator[Batch]:
        """Keep the images to choose and to test on, and yield those to fit heads on, if any."""
        shares = [0.25, 0.0] if self.testing is None else [0.15, 0.4]
        shares = shares if fits else [share / sum(shares) for share in shares]
        if source.count:
            limits = _MOST_CHOOSING / source.count, _MOST_TESTING / source.count
            shares = [*map(min, shares, limits)]
        for batch in batches:
            batch, names = self.unseen(batch)
            lots = torch.tensor([int.from_bytes(n[:3]) / 2**24 for n in names], device="cpu")
            self.choosing.add(batch.where(lots < shares[0]))
            is_tested = (lots >= shares[0]) & (lots < sum(shares))
            self.taught += compress(names, (~is_tested).tolist())
            if self.testing is not None:
                self.testing.add(batch.where(is_tested))
            if fits and (is_left := lots >= sum(shares)).any():
                yield batch.where(is_left)

    def unseen(self, batch: Batch) -> tuple[Batch, list[bytes]]:
        """Those that come for the first time, and their digests."""
        names, is_new = digests(batch.images), []
        for name in names:
            is_new.append(name not in self.seen)
            self.seen.add(name)
        return batch.where(torch.tensor(is_new, device="cpu")), [*compress(names, is_new)]
