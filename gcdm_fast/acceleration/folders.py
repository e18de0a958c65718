"""The images that the command is given, with their labels where those are the network's."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from gcdm_fast.acceleration.opening import Opened
from gcdm_fast.data import ClassFolders, ImageLoader, LabelledImages
from gcdm_fast.data.folders import find_classes
from gcdm_fast.data.images import read_image
from gcdm_fast.data.labelled import canonical
from gcdm_fast.data.listing import find_images, warn_of_unread
from gcdm_fast.data.sources import numbered_classes, without_trained
from gcdm_fast.data.tree import read_tree
from gcdm_fast.errors import InputError
from gcdm_fast.graph.cuts import run_once
from gcdm_fast.graph.probe import probe_images
from gcdm_fast.models import MultiExitModel


class Folders(NamedTuple):
    images: Iterable[Any]
    held_out: Iterable[Any] | None
    class_names: tuple[str, ...] | None


def open_images(
    opened: Opened, data: Path, held_out: Path | None, needs_labels: bool, workers: int | None
) -> Folders:
    """DATA's test split is never read, so that it can still score the result."""
    network, preprocessing, names = opened
    tree = read_tree(data, names)
    fitting = tree.whole or tree.training or tree.validation
    if fitting is None:
        raise InputError(f"{data} has only test images; to use them, give {tree.test} as the data")
    if held_out is None and tree.training:
        held_out = tree.validation
    names = names or _class_names(opened, fitting)

    def batches(folder: Path, is_tested: bool) -> Iterable[Any]:
        present = find_classes(folder)
        is_labelled = names is not None and present and {*present} <= {*map(canonical, names)}
        if is_tested and needs_labels and not is_labelled:
            raise InputError(
                f"`max_accuracy_drop` needs a folder in {folder} for each of the network's "
                "classes, or their names in `classes`; `min_agreement` needs no labels"
            )
        images: LabelledImages = ClassFolders(folder, names) if is_labelled else _Pictures(folder)
        if is_tested and isinstance(network, MultiExitModel):
            images = without_trained(images, network)
        loader = ImageLoader(images, preprocessing, workers=workers)
        return loader if is_labelled else _Unlabelled(loader)

    tested = None if held_out is None else batches(held_out, True)
    return Folders(batches(fitting, tested is None), tested, names)


def _class_names(opened: Opened, folder: Path) -> tuple[str, ...] | None:
    """The folders', if they are as many as the network's classes."""
    network, preprocessing, _ = opened
    if isinstance(network, MultiExitModel):
        count = network.num_classes
    else:
        probe = probe_images((preprocessing.channels, *preprocessing.image_size), 1)
        count = run_once(network, probe.to(next(network.parameters())))[0].shape[-1]
    found = find_classes(folder)
    names = numbered_classes(found, count) or found
    return tuple(names) if len(names) == count else None


class _Pictures(LabelledImages):
    """Every image under a folder, whatever its class."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder), ["any"])
        unread: list[str] = []
        self._items = list(find_images(folder, unread=unread))
        self.labels = [0] * len(self._items)
        warn_of_unread(unread)
        if not self._items:
            raise InputError(f"{folder} holds no images")

    def read(self, index: int) -> Image.Image:
        return read_image(self._items[index])

    def name(self, index: int) -> str:
        return os.path.relpath(self._items[index], self.source)

    def fingerprint(self, index: int) -> bytes:
        return Path(self._items[index]).read_bytes()


class _Unlabelled:
    def __init__(self, loader: ImageLoader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Any:
        return (images for images, _ in self._loader)
