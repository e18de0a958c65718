"""Opening DATA, a data set's name, a folder or a table, the same way for every command."""

import difflib
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Protocol

from gcdm_fast import fields
from gcdm_fast.data.folders import is_number
from gcdm_fast.data.labelled import LabelledImages, canonical
from gcdm_fast.data.named import NAMED_DATA_SETS, NamedImages
from gcdm_fast.data.places import classes_at, open_place
from gcdm_fast.data.split import SplitRecord
from gcdm_fast.data.tree import Tree, read_tree, role_of
from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath


class Classifier(Protocol):
    """What opening data needs to know of a model."""

    @property
    def num_classes(self) -> int: ...
    @property
    def class_names(self) -> Sequence[str] | None: ...
    @property
    def metadata(self) -> Mapping[str, Any]: ...


def open_test_set(
    data: StrPath, model: Classifier, *, root: StrPath | None = None
) -> LabelledImages:
    """Return the test images of `data`, labelled as `model` labels them.

    Classes that its training left out are skipped; any other unknown class is an error. Of the
    very folder that it was trained on, only the held-out images are returned.
    """
    tree = _tree(data, root, model.class_names)
    images = _labelled_as(model, data, root, tree and _test_folder(data, tree))
    record = SplitRecord.stored_in(model.metadata)
    if tree and tree.whole and record and record.is_source(images):
        if unseen := record.unseen_in(images):
            return _held_out_part(images, unseen)
        warnings.warn(
            f"the model was trained on all of {images.source}, so it will score too well there",
            stacklevel=2,
        )
    return images


def open_calibration_set(
    data: StrPath, model: Classifier, *, root: StrPath | None = None, all_images: bool = False
) -> LabelledImages:
    """Return images of `data` that `model` was not trained on, and that are not for testing.

    They are those held out in its training, or else the validation split, or else a folder with no
    splits. With `all_images` they are the validation split, or else the test split, or the folder.
    """
    record = SplitRecord.stored_in(model.metadata)
    tree = _tree(data, root, model.class_names)
    has_training_images = tree is None or tree.training or tree.whole
    if record and model.class_names and has_training_images and not all_images:
        images, _ = _open_classes(data, root, tree, model.class_names)
        if named := record.named_in(images):
            return without_trained(_held_out_part(images, named), model)
        if record.is_source(images):
            return without_trained(images, model)
    folder = tree and (tree.validation or tree.whole)
    if not all_images and (folder is None or role_of(folder.absolute()) in ("training", "test")):
        lack = "lacks the images held out" if record else "has no recorded part that was held out"
        raise InputError(
            f"{data} {lack} in the model's training, and has no validation split. Give a folder "
            "of other images, or pass `all_images` to use the test images"
        )
    folder = tree and (folder or _test_folder(data, tree))
    return without_trained(_labelled_as(model, data, root, folder), model)


def without_trained(images: LabelledImages, model: Classifier) -> LabelledImages:
    """Leave out the images that the model's checkpoint records as trained on."""
    record = SplitRecord.stored_in(model.metadata)
    if record is None or not len(images):
        return images
    if not (unseen := record.unseen_in(images)):
        raise InputError(
            f"the model was trained on every image of {images.source}, or on a copy of it; "
            "give other images"
        )
    return images.select(unseen)


def open_validation_set(
    data: StrPath, model: Classifier, *, root: StrPath | None = None
) -> LabelledImages:
    """Return the images of `data` that were held out when `model` was trained on it."""
    record = SplitRecord.stored_in(model.metadata)
    if record is None or model.class_names is None:
        raise InputError(
            "the checkpoint does not record a validation split: gcdm-fast did not train it"
        )
    images, _ = open_training_set(data, model.class_names, root=root)
    return record.partition(images)[1]


def open_training_set(
    data: StrPath, classes: Sequence[str] | None = None, *, root: StrPath | None = None
) -> tuple[LabelledImages, tuple[str, ...]]:
    """Return the training images of `classes` (by default all), and the classes left out."""
    tree = _tree(data, root, classes)
    if classes is None:
        return _open(data, root, tree and _training_folder(data, tree), True), ()
    if not fields.names("classes", classes):
        raise InputError("the list of classes is empty")
    return _open_classes(data, root, tree, classes, needs_all=True)


def has_test_set(
    data: StrPath, *, root: StrPath | None = None, classes: Sequence[str] | None = None
) -> bool:
    """Whether `data` keeps test images apart from its training images."""
    tree = _tree(data, root, classes)
    return tree is None or tree.for_testing is not None


def has_any_class(data: StrPath, classes: Sequence[str], *, root: StrPath | None = None) -> bool:
    """Whether `data` has training images of one of these."""
    present = _training_classes(data, root, _tree(data, root, classes))
    return not present or not set(map(canonical, classes)).isdisjoint(present)


def _training_classes(data: StrPath, root: StrPath | None, tree: Tree | None) -> Sequence[str]:
    if tree is None:
        return _open(data, root, None, False).class_names
    return classes_at(_training_folder(data, tree))


def _open_classes(
    data: StrPath,
    root: StrPath | None,
    tree: Tree | None,
    classes: Sequence[str],
    needs_all: bool = False,
) -> tuple[LabelledImages, tuple[str, ...]]:
    """The training images of these classes, and the other classes."""
    folder = tree and _training_folder(data, tree)
    present = _training_classes(data, root, tree)
    wanted, known = dict.fromkeys(map(canonical, classes)), set(present)
    absent = [name for name in wanted if name not in known]
    if absent and (needs_all or len(absent) == len(wanted)):
        close = difflib.get_close_matches(absent[0], present, n=1)
        raise InputError(
            f"{data} has no training images of the class {absent[0]!r}"
            + (f", nor of {len(absent) - 1} more" if absent[1:] else "")
            + (f"; did you mean {close[0]!r}?" if close else "")
        )
    skipped = tuple(name for name in present if name not in wanted)
    return _open(data, root, folder, True, classes, skipped), skipped


def _labelled_as(
    model: Classifier, data: StrPath, root: StrPath | None, folder: Path | None
) -> LabelledImages:
    record = SplitRecord.stored_in(model.metadata)
    names = model.class_names
    if folder and not names:
        names = numbered_classes(classes_at(folder), model.num_classes)
    images = _open(data, root, folder, False, names, record.skipped_classes if record else ())
    if len(images.class_names) != model.num_classes:
        raise InputError(
            f"{images.source} has {len(images.class_names)} "
            f"{'class folders' if folder else 'classes'}, but the checkpoint has "
            f"{model.num_classes} classes and no names to match them by; list them in `classes`"
        )
    return images


def numbered_classes(folders: list[str], count: int) -> list[str] | None:
    """Names for all the labels, if the folders are some of them, counted from 0."""
    numbered = {int(name): name for name in folders if is_number(name)}
    if len(numbered) < len(folders) or 0 not in numbered or max(numbered) >= count:
        return None
    return [numbered.get(label, str(label)) for label in range(count)]


def _held_out_part(images: LabelledImages, indices: Sequence[int]) -> LabelledImages:
    part = images.select(indices)
    part.source = f"the held-out part of {images.source}"
    return part


def _open(
    data: StrPath,
    root: StrPath | None,
    folder: Path | None,
    train: bool,
    class_names: Sequence[str] | None = None,
    skip: Collection[str] = (),
) -> LabelledImages:
    if folder is None:
        return NamedImages(str(data), root, train=train, class_names=class_names, skip=skip)
    return open_place(folder, class_names, skip)


def _tree(data: StrPath, root: StrPath | None, classes: Sequence[str] | None) -> Tree | None:
    """None for a named data set. A folder wins over that of its name, unless a root is given."""
    if str(data) in NAMED_DATA_SETS and (root is not None or not Path(data).is_dir()):
        return None
    names = ", ".join(NAMED_DATA_SETS)
    if root is not None:
        raise InputError(f"a root goes with a named data set ({names}), but {data} is not one")
    if not Path(data).exists():
        raise InputError(f"{data}: No such file or directory, nor a named data set ({names})")
    return read_tree(data, classes)


def _training_folder(data: StrPath, tree: Tree) -> Path:
    return tree.whole or tree.training or _lacks(data, tree, "train")


def _test_folder(data: StrPath, tree: Tree) -> Path:
    return tree.whole or tree.for_testing or _lacks(data, tree, "test or val")


def _lacks(data: StrPath, tree: Tree, missing: str) -> NoReturn:
    present = next(folder for folder in tree if folder)
    raise InputError(f"{data} has a {present.name} folder, but no {missing} folder of classes")
