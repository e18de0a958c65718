"""Holding out validation images, and finding the same ones again later."""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gcdm_fast import fields
from gcdm_fast.data.labelled import LabelledImages
from gcdm_fast.errors import InputError

SPLIT_KEY = "split"
_DEFAULT_FRACTION = 0.1
_MOST_BY_DEFAULT = 50_000
# Among a million training images, one other image in a million is then mistaken for one of them.
_HASH = np.dtype("S5")
_MOST_SAMPLED = 64


@dataclass(frozen=True, kw_only=True)
class SplitRecord:
    """What a checkpoint keeps about its data, under `SPLIT_KEY` in its metadata.

    Attributes:
        validation: The name of each held-out image.
        digest: Of their classes and contents.
        skipped_classes: Classes of the data that the model was not trained on.
        trained: A short hash of each image that it was ever trained on, sorted, in base 64.
            It is empty in checkpoint format 1.
    """

    validation: tuple[str, ...]
    digest: str
    skipped_classes: tuple[str, ...] = ()
    trained: str = ""

    def __post_init__(self) -> None:
        fields.assign(
            self,
            validation=fields.names("validation", self.validation),
            skipped_classes=fields.names("skipped_classes", self.skipped_classes),
        )

    @classmethod
    def of(
        cls,
        validation: LabelledImages,
        skipped_classes: tuple[str, ...],
        training: LabelledImages | None = None,
        earlier: "SplitRecord | None" = None,
    ) -> "SplitRecord":
        """`earlier` is the record of the weights that the training starts from."""
        hashes = _hashes(training, range(len(training))) if training else np.empty(0, _HASH)
        hashes = np.union1d(hashes, earlier._trained if earlier else hashes)
        return cls(
            validation=tuple(map(validation.name, range(len(validation)))),
            digest=_digest(validation),
            skipped_classes=skipped_classes,
            trained=base64.b64encode(hashes.tobytes()).decode(),
        )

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
            raise InputError(
                f"{mismatch}: it lacks {len(missing):,} of the {len(self.validation):,} "
                f"validation images, such as {missing[0]}"
            )
        validation = images.select([index_of.pop(name) for name in self.validation])
        if _digest(validation) != self.digest:
            raise InputError(f"{mismatch}: some validation images have other contents or classes")
        return images.select(list(index_of.values())), validation

    def with_new_classes(
        self, images: LabelledImages, validation: LabelledImages, fraction: float | None, seed: int
    ) -> tuple[LabelledImages, LabelledImages]:
        """(training, validation), with unseen images held out of any class that has none."""
        counts, present = Counter(images.labels), set(validation.labels)
        lacking = [i for i, k in enumerate(images.labels) if k not in present and counts[k] > 1]
        parts = [validation]
        if unseen := self._untrained(images, lacking):
            parts.append(hold_out(images, fraction, seed, unseen)[1])
        index_of = {images.name(index): index for index in range(len(images))}
        held_out = [index_of.pop(part.name(i)) for part in parts for i in range(len(part))]
        return images.select(list(index_of.values())), images.select(held_out)

    def is_source(self, images: LabelledImages) -> bool:
        """Whether these are, for the most part, the images that the model was trained on."""
        if not self.trained:
            with suppress(InputError):
                return bool(self.partition(images))
            return False
        sample = range(0, len(images), -(-len(images) // _MOST_SAMPLED))
        return 4 * len(self._untrained(images, sample)) < 3 * len(sample)

    def named_in(self, images: LabelledImages) -> list[int]:
        """The indices of the images with held-out names, if at least half of those are there."""
        names = set(self.validation)
        found = [index for index in range(len(images)) if images.name(index) in names]
        return found if 2 * len(found) >= len(names) else []

    def unseen_in(self, images: LabelledImages) -> list[int]:
        """The indices of the images that the model was never trained on."""
        # A training image that has since been edited has a new hash, but still its name.
        named = self.named_in(images) if not self.trained or self.is_source(images) else []
        return self._untrained(images, named or range(len(images)))

    def _untrained(self, images: LabelledImages, indices: Sequence[int]) -> list[int]:
        if not self.trained:
            return list(indices)
        seen = np.isin(_hashes(images, indices), self._trained)
        return [index for index, was_seen in zip(indices, seen, strict=True) if not was_seen]

    @cached_property
    def _trained(self) -> NDArray[np.bytes_]:
        try:
            return np.frombuffer(base64.b64decode(self.trained), _HASH)
        except (TypeError, ValueError) as error:
            raise InputError("the checkpoint's record of its training images is damaged") from error


def hold_out(
    images: LabelledImages,
    fraction: float | None = None,
    seed: int = 0,
    among: Collection[int] = (),
) -> tuple[LabelledImages, LabelledImages]:
    """Return (training, validation), with the same share of every class held out.

    A class of two or more images gives at least one to each side. By default a tenth is held out,
    or about 50,000 if that is less. Given indices `among`, only those may be held out.
    """
    if fraction is None:
        fraction = min(_DEFAULT_FRACTION, _MOST_BY_DEFAULT / len(images))
    if not 0 < fraction < 1:
        raise InputError(f"validation_fraction must be between 0 and 1, got {fraction!r}")
    by_class = defaultdict(list)
    for index, label in enumerate(images.labels):
        by_class[label].append(index)

    def shuffled_place(index: int) -> bytes:
        # A hash gives the same split in every version of every library, which no generator does.
        return hashlib.sha256(ascii((seed, images.name(index))).encode()).digest()

    held_out: set[int] = set()
    allowed = set(among or range(len(images)))
    for members in by_class.values():
        count = min(max(round(fraction * len(members)), 1), len(members) - 1)
        held_out.update(sorted(allowed.intersection(members), key=shuffled_place)[:count])
    if not held_out:
        raise InputError(f"{images.source} has one image in each class, so none can be held out")
    kept = [index for index in range(len(images)) if index not in held_out]
    return images.select(kept), images.select(sorted(held_out))


def _digest(images: LabelledImages) -> str:
    digest = hashlib.sha256()
    for index, label in enumerate(images.labels):
        digest.update(b"%d:" % label + images.fingerprint(index))
    return digest.hexdigest()


def _hashes(images: LabelledImages, indices: Sequence[int]) -> NDArray[np.bytes_]:
    digests = [hashlib.sha256(images.content(index)).digest() for index in indices]
    return np.array(digests, dtype=_HASH)
