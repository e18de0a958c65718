"""Going through a caller's batches."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gcdm_fast.errors import InputError
from gcdm_fast.inference.runtimes import Runtimes
from gcdm_fast.models import MultiExitModel, as_multi_exit

Loader = Iterable[tuple[Tensor, Tensor]]


def labelled_logits(runtimes: Runtimes, loader: Loader) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch's logits, and its checked labels on their device."""
    is_empty = True
    for images, labels in loader:
        logits = runtimes.logits(images)
        yield logits, checked_labels(labels, *logits.shape[1:]).to(logits.device)
        is_empty = is_empty and not len(images)
    if is_empty:
        raise InputError("the loader gave no images")


def checked_labels(labels: Tensor, batch: int, classes: int) -> Tensor:
    if labels is None:
        raise InputError("the batches have no labels; ask for `min_agreement`, which needs none")
    if not isinstance(labels, Tensor):
        labels = torch.as_tensor(labels, device="cpu")
    if labels.shape != (batch,) or labels.is_floating_point():
        raise InputError(
            f"labels must be {batch} integers, one for each image; "
            f"got {labels.dtype}, {list(labels.shape)}"
        )
    labels = labels.long()
    outside = labels[(labels < 0) | (labels >= classes)]
    if len(outside):
        raise InputError(f"got the label {int(outside[0])}, but the model has {classes} classes")
    return labels


def images_and_labels(batch: object) -> tuple[Tensor, Any]:
    """Of a batch that may have no labels, which are then None."""
    if isinstance(batch, Mapping) and "pixel_values" in batch:
        batch = batch["pixel_values"], batch.get("labels")
    images, labels, *_ = (*batch, None, None) if isinstance(batch, list | tuple) else (batch, None)
    if not isinstance(images, Tensor):
        raise TypeError(
            f"a batch must be a tensor of images, or (images, labels); got {type(images).__name__}"
        )
    return images, labels


def with_multi_exit_model(
    model: nn.Module, loader: Iterable[Any]
) -> tuple[MultiExitModel, Iterable[Any]]:
    """Wrap a module that returns a list of logits, for the size of the loader's first images."""
    if isinstance(model, MultiExitModel):
        return model, loader
    batches = iter(loader)
    if (first := next(batches, None)) is None:
        raise InputError("the loader gave no images")
    size = images_and_labels(first)[0].shape[-2:]
    return as_multi_exit(model, size), chain([first], batches) if batches is loader else loader
