"""The images that a report runs a model on."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gcdm_fast.data import (
    NAMED_DATA_SETS,
    ClassFolders,
    LabelledImages,
    SplitRecord,
    find_images,
    find_test_folder,
    has_test_set,
    open_test_set,
    open_validation_set,
)
from gcdm_fast.data.folders import ImageFiles
from gcdm_fast.data.named import NamedImages
from gcdm_fast.data.sources import without_trained
from gcdm_fast.data.tree import read_tree
from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath
from gcdm_fast.models import MultiExitModel

_MOST_SHUFFLED = 2000


@dataclass(frozen=True)
class Origins:
    """Where each set of images came from, in words."""

    test: str
    validation: str
    ood: str


@dataclass(frozen=True)
class Sources:
    """With `shuffle_ood`, the `ood` images are test images whose pixels are yet to be shuffled."""

    test: LabelledImages
    validation: LabelledImages | None
    ood: LabelledImages
    shuffle_ood: bool
    origins: Origins

    @classmethod
    def open(
        cls,
        model: MultiExitModel,
        data: StrPath,
        validation: StrPath | None,
        ood: LabelledImages | None,
        root: StrPath | None,
    ) -> "Sources":
        test = open_test_set(data, model, root=root)
        held_out, fitted_on = _validation_images(model, data, validation, root, test)
        if ood is not None:
            return cls(test, held_out, ood, False, Origins(test.source, fitted_on, ood.source))
        spread = test.select(range(0, len(test), -(-len(test) // _MOST_SHUFFLED)))
        stand_in = "test images with their pixels shuffled, a synthetic stand-in for real ones"
        return cls(test, held_out, spread, True, Origins(test.source, fitted_on, stand_in))

    def has_test_images_of(self, other: "Sources") -> bool:
        ours, theirs = (map(s.test.name, range(len(s.test))) for s in (self, other))
        return list(ours) == list(theirs)


def open_unlabelled(data: StrPath, root: StrPath | None) -> LabelledImages:
    """A named data set's test images, or those at any depth in a folder or in its test split."""
    if Path(data).is_dir():
        with suppress(InputError):  # Without labels, it matters little which folders are splits.
            data = find_test_folder(data)
        return _AnyImages(Path(data))
    if str(data) not in NAMED_DATA_SETS:
        raise InputError(f"{data} is neither a folder nor one of {', '.join(NAMED_DATA_SETS)}")
    return NamedImages(str(data), root, train=False)


class _AnyImages(ClassFolders):
    """A folder as one class."""

    def __init__(self, root: Path) -> None:
        LabelledImages.__init__(self, str(root), ["unknown"])
        self.root = root
        self._items = list(find_images(root))
        self.labels = [0] * len(self._items)
        if not self._items:
            raise InputError(f"the folder {root} holds no images")


def _validation_images(
    model: MultiExitModel,
    data: StrPath,
    given: StrPath | None,
    root: StrPath | None,
    test: LabelledImages,
) -> tuple[LabelledImages | None, str]:
    """The best at hand that the model was not trained on and is not scored on."""

    def is_test(folder: Path) -> bool:
        return isinstance(test, ImageFiles) and test.place.samefile(folder)

    if given is not None:
        if not Path(given).exists():
            raise InputError(
                f"the validation images must be in a folder or a table, but {given} is not one"
            )
        tree = read_tree(given, model.class_names)
        folder = tree.validation or tree.test or tree.whole or Path(given)
        if is_test(folder):
            raise InputError(f"{given} gives the test images, so it cannot serve for validation")
        images = without_trained(open_test_set(folder, model), model)
        return images, images.source
    lack = "the checkpoint records no validation split"
    if SplitRecord.stored_in(model.metadata):
        lack = "the data has no training images to take the recorded validation split from"
        if has_test_set(data, root=root, classes=model.class_names):
            try:
                images = without_trained(open_validation_set(data, model, root=root), model)
                return images, "the split held out in training"
            except InputError as error:
                lack = f"the recorded validation split cannot be used ({error})"
    if isinstance(test, ImageFiles):
        split = read_tree(data, model.class_names).validation
        if split and not is_test(split):
            return without_trained(open_test_set(split, model), model), str(split)
    return None, f"each half of the test images serves for the other, since {lack}"
