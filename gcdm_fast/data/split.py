"""Holding out validation images, and finding the same ones again later."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gcdm_fast import fields
from gcdm_fast.data.labelled import LabelledImages

SPLIT_KEY = "split"
_DEFAULT_FRACTION = 0.1
_MOST_BY_DEFAULT = 50_000


@dataclass(frozen=True, kw_only=True)
class SplitRecord:
    """What a checkpoint keeps about its data, under `SPLIT_KEY` in its metadata.

    Attributes:
        validation: The name of each held-out image.
        digest: Of their classes and contents.
        skipped_classes: Classes of the data that the model was not trained on.
    """

    validation: tuple[str, ...]
    digest: str
    skipped_classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        fields.assign(
            self,
            validation=fields.names("validation", self.validation),
            skipped_classes=fields.names("skipped_classes", self.skipped_classes),
        )

    @classmethod
    def of(cls, validation: LabelledImages, skipped_classes: tuple[str, ...]) -> "SplitRecord":
        names = tuple(map(validation.name, range(len(validation))))
        return cls(validation=names, digest=_digest(validation), skipped_classes=skipped_classes)

    @classmethod
    def stored_in(cls, metadata: Mapping[str, Any]) -> "SplitRecord | None":
        stored = metadata.get(SPLIT_KEY)
        is_ours = isinstance(stored, dict) and "digest" in stored
        return fields.from_mapping(cls, metadata[SPLIT_KEY]) if is_ours else None

    def partition(self, images: LabelledImages) -> tuple[LabelledImages, LabelledImages]:
        """Return (all other images, the recorded ones), or say how the data differ."""
        index_of = {images.name(index): index for index in range(len(images))}
        mismatch = f"{images.source} is not the data that the model was trained on"
        if missing := [name for name in self.validation if name not in index_of]:
            raise ValueError(
                f"{mismatch}: it lacks {len(missing):,} of the {len(self.validation):,} "
                f"validation images, such as {missing[0]}"
            )
        validation = images.select([index_of.pop(name) for name in self.validation])
        if _digest(validation) != self.digest:
            raise ValueError(f"{mismatch}: some validation images have other contents or classes")
        return images.select(list(index_of.values())), validation


def hold_out(
    images: LabelledImages, fraction: float | None = None, seed: int = 0
) -> tuple[LabelledImages, LabelledImages]:
    """Return (training, validation), with the same share of every class held out.

    A class of two or more images gives at least one to each side. By default a tenth is held out,
    or about 50,000 if that is less.
    """
    if fraction is None:
        fraction = min(_DEFAULT_FRACTION, _MOST_BY_DEFAULT / len(images))
    if not 0 < fraction < 1:
        raise ValueError(f"validation_fraction must be between 0 and 1, got {fraction!r}")
    by_class = defaultdict(list)
    for index, label in enumerate(images.labels):
        by_class[label].append(index)

    def shuffled_place(index: int) -> bytes:
        # A hash gives the same split in every version of every library, which no generator does.
        return hashlib.sha256(ascii((seed, images.name(index))).encode()).digest()

    held_out: set[int] = set()
    for members in by_class.values():
        count = min(max(round(fraction * len(members)), 1), len(members) - 1)
        held_out.update(sorted(members, key=shuffled_place)[:count])
    if not held_out:
        raise ValueError(f"{images.source} has one image in each class, so none can be held out")
    kept = [index for index in range(len(images)) if index not in held_out]
    return images.select(kept), images.select(sorted(held_out))


def _digest(images: LabelledImages) -> str:
    digest = hashlib.sha256()
    for index, label in enumerate(images.labels):
        digest.update(b"%d:" % label + images.fingerprint(index))
    return digest.hexdigest()
