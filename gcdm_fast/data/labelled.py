"""What every data set offers, wherever its images are kept."""

import copy
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from PIL import Image

from gcdm_fast import fields
from gcdm_fast.errors import InputError


class LabelledImages(ABC):
    """Images in a fixed order, each with a label.

    Attributes:
        source: Where they come from, for messages.
        class_names: One for each label.
        labels: One for each image.
    """

    def __init__(self, source: str, class_names: Sequence[str]) -> None:
        self.source = source
        self.class_names = fields.names("class_names", class_names)
        self.labels: list[int] = []
        self._items: list[Any] = []  # Whatever a subclass finds each image by.
        self._label_of = {canonical(name): label for label, name in enumerate(self.class_names)}

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read(self, index: int) -> Image.Image:
        """Decode one image."""

    @abstractmethod
    def name(self, index: int) -> str:
        """What identifies an image within its data set, on any machine."""

    @abstractmethod
    def fingerprint(self, index: int) -> bytes:
        """Bytes that are quick to get, and differ for another image."""

    def content(self, index: int) -> bytes:
        """Bytes that only a copy of the image shares."""
        return self.fingerprint(index)

    def select(self, indices: Sequence[int]) -> Self:
        """Return a data set of these images only."""
        chosen = copy.copy(self)
        chosen.labels = [self.labels[index] for index in indices]
        chosen._items = [self._items[index] for index in indices]
        return chosen

    def _label(self, class_name: str, kind: str) -> int:
        if class_name not in self._label_of:
            raise InputError(
                f"the {kind} {class_name!r} in {self.source} is not one of the "
                f"{len(self.class_names)} known classes"
            )
        return self._label_of[class_name]


def canonical(name: str) -> str:
    """macOS stores an accent apart from its letter; other systems join them."""
    return unicodedata.normalize("NFC", name)
