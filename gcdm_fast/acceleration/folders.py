"""The images that the command is given, with their labels where those are the network's."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gcdm_fast.acceleration.opening import Opened
from gcdm_fast.acceleration.request import Request
from gcdm_fast.data import ImageLoader, LabelledImages, SplitRecord
from gcdm_fast.data.folders import ImageFiles
from gcdm_fast.data.labelled import canonical
from gcdm_fast.data.listing import find_images, warn_of_unread
from gcdm_fast.data.places import classes_at, open_place
from gcdm_fast.data.sources import numbered_classes, without_trained
from gcdm_fast.data.tree import read_tree, role_of
from gcdm_fast.errors import InputError
from gcdm_fast.graph.cuts import run_once
from gcdm_fast.graph.probe import probe_images
from gcdm_fast.models import MultiExitModel


class Folders(NamedTuple):
    images: Iterable[Any]
    held_out: Iterable[Any] | None
    class_names: tuple[str, ...] | None


def open_images(
    opened: Opened, data: Path, held_out: Path | None, request: Request, workers: int | None
) -> Folders:
    """DATA's test split is never read, so that it can still score the result."""
    network, preprocessing, names = opened
    tree = read_tree(data, names)
    fitting = tree.whole or tree.training or tree.validation
    if fitting is None:
        raise InputError(f"{data} has only test images; to use them, give {tree.test} as the data")
    if held_out is None and tree.training:
        held_out = tree.validation
    knows_its_images = isinstance(network, MultiExitModel) and SplitRecord.stored_in(
        network.metadata
    )
    is_promised_on_training = held_out is None and role_of(fitting.absolute()) == "training"
    if is_promised_on_training and request.budget is None and not knows_its_images:
        raise InputError(
            f"{fitting} holds training images, on which a promise would mean nothing; "
            "give images that are new to the network as `held_out`"
        )
    names = names or _class_names(opened, fitting)

    def batches(folder: Path, is_tested: bool) -> Iterable[Any]:
        present = classes_at(folder)
        is_labelled = names is not None and present and {*present} <= {*map(canonical, names)}
        if is_tested and request.needs_labels and not is_labelled:
            raise InputError(
                f"`max_accuracy_drop` needs a folder in {folder} for each of the network's "
                "classes, or their names in `classes`; `min_agreement` needs no labels"
            )
        images: LabelledImages
        if is_labelled or folder.is_file():
            images = open_place(folder, names if is_labelled else None)
        else:
            images = _pictures(folder)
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
    found = classes_at(folder)
    names = numbered_classes(found, count) or found
    return tuple(names) if len(names) == count else None


def _pictures(folder: Path) -> ImageFiles:
    """Every image under a folder, whatever its class."""
    unread: list[str] = []
    files = [("any", path) for path in find_images(folder, unread=unread)]
    warn_of_unread(unread)
    if not files:
        raise InputError(f"{folder} holds no images")
    return ImageFiles(folder, folder, files, None)


class _Unlabelled:
    def __init__(self, loader: ImageLoader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Any:
        return (images for images, _ in self._loader)
