"""Opening DATA, a data set's name or a folder, the same way for every command."""

import difflib
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from gcdm_fast import fields
from gcdm_fast.data.folders import (
    ClassFolders,
    find_classes,
    find_test_folder,
    find_training_folder,
)
from gcdm_fast.data.labelled import LabelledImages, canonical
from gcdm_fast.data.named import NAMED_DATA_SETS, NamedImages
from gcdm_fast.data.split import SplitRecord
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

    Classes that its training left out are skipped; any other unknown class is an error.
    """
    record = SplitRecord.stored_in(model.metadata)
    images = _open(data, root, False, model.class_names, record.skipped_classes if record else ())
    if len(images.class_names) != model.num_classes:
        kind = "class folders" if isinstance(images, ClassFolders) else "classes"
        raise ValueError(
            f"{images.source} has {len(images.class_names)} {kind}, but the checkpoint has "
            f"{model.num_classes} classes and no names to match them by; list them with --classes"
        )
    if record and not has_test_set(data, root=root) and _holds(images, record):
        warnings.warn(
            f"the model was trained on {images.source}, so it will score too well there",
            stacklevel=2,
        )
    return images


def open_validation_set(
    data: StrPath, model: Classifier, *, root: StrPath | None = None
) -> LabelledImages:
    """Return the images of `data` that were held out when `model` was trained on it."""
    record = SplitRecord.stored_in(model.metadata)
    if record is None or model.class_names is None:
        raise ValueError(
            "the checkpoint does not record a validation split: gcdm-fast did not train it"
        )
    images, _ = open_training_set(data, model.class_names, root=root)
    return record.partition(images)[1]


def open_training_set(
    data: StrPath, classes: Sequence[str] | None = None, *, root: StrPath | None = None
) -> tuple[LabelledImages, tuple[str, ...]]:
    """Return the training images of `classes` (by default all), and the classes left out."""
    if classes is None:
        return _open(data, root, True, None, ()), ()
    if _is_named(data, root):
        present = list(NamedImages(str(data), root, train=False).class_names)
    else:
        present = find_classes(_folder(data, train=True))
    wanted = dict.fromkeys(map(canonical, fields.names("classes", classes)))
    if not wanted:
        raise ValueError("the list of classes is empty")
    known = set(present)
    if absent := [name for name in wanted if name not in known]:
        close = difflib.get_close_matches(absent[0], present, n=1)
        raise ValueError(
            f"{data} has no training images of the class {absent[0]!r}"
            + (f", nor of {len(absent) - 1} more" if absent[1:] else "")
            + (f"; did you mean {close[0]!r}?" if close else "")
        )
    skipped = tuple(name for name in present if name not in wanted)
    return _open(data, root, True, classes, skipped), skipped


def has_test_set(data: StrPath, *, root: StrPath | None = None) -> bool:
    """Whether `data` keeps test images apart from its training images."""
    return _is_named(data, root) or find_test_folder(data) != Path(data)


def _holds(images: LabelledImages, record: SplitRecord) -> bool:
    with suppress(ValueError):
        record.partition(images)
        return True
    return False


def _open(
    data: StrPath,
    root: StrPath | None,
    train: bool,
    class_names: Sequence[str] | None,
    skip: Collection[str],
) -> LabelledImages:
    if _is_named(data, root):
        return NamedImages(str(data), root, train=train, class_names=class_names, skip=skip)
    return ClassFolders(_folder(data, train), class_names, skip)


def _is_named(data: StrPath, root: StrPath | None) -> bool:
    """A folder wins over the data set of the same name, unless a root is given."""
    if str(data) in NAMED_DATA_SETS:
        return root is not None or not Path(data).is_dir()
    names = ", ".join(NAMED_DATA_SETS)
    if root is not None:
        raise ValueError(f"a root goes with a named data set ({names}), but {data} is not one")
    if not Path(data).exists():
        raise ValueError(f"{data}: No such file or directory, nor a named data set ({names})")
    return False


def _folder(data: StrPath, train: bool) -> Path:
    training, test = find_training_folder(data), find_test_folder(data)
    wanted, other = (training, test) if train else (test, training)
    if wanted == Path(data) != other:  # The other split would be taken for a class.
        missing = "train" if train else "test or val"
        raise ValueError(f"{data} has a {other.name} folder, but no {missing} folder of classes")
    return wanted
