"""The images that `accelerate` fitted a model's exits on, which cannot test a promise."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.inference.loaders import images_and_labels
from gcdm_fast.models import MultiExitModel

_KEY, _BYTES = "fitted_on", 6


def digests(images: Tensor) -> list[bytes]:
    values = images.detach().to("cpu", torch.float32).contiguous().numpy()
    return [hashlib.sha256(image.data).digest()[:_BYTES] for image in values]


def note_fitted(model: MultiExitModel, fitted: Iterable[bytes]) -> None:
    model.metadata[_KEY] = base64.b64encode(b"".join(sorted(fitted))).decode()


def fitted_on(model: MultiExitModel) -> set[bytes]:
    joined = base64.b64decode(model.metadata.get(_KEY, ""))
    return {joined[start : start + _BYTES] for start in range(0, len(joined), _BYTES)}


def without_fitted(loader: Iterable[Any], model: MultiExitModel) -> Iterable[Any]:
    if not (fitted := fitted_on(model)):
        return loader
    rest = _Without(loader, fitted)
    return iter(rest) if isinstance(loader, Iterator) else rest


class _Without:
    def __init__(self, loader: Iterable[Any], barred: set[bytes]) -> None:
        self._loader, self._barred = loader, barred

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        is_empty = True
        for images, labels in map(images_and_labels, self._loader):
            if rows := [i for i, one in enumerate(digests(images)) if one not in self._barred]:
                yield images[rows], None if labels is None else torch.as_tensor(labels)[rows]
                is_empty = False
        if is_empty:
            raise InputError("the model's exits were fitted on all these images; give others")
