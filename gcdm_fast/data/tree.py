"""Telling a folder of splits, such as train and test, from a folder of classes."""

import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gcdm_fast.data.labelled import canonical
from gcdm_fast.data.listing import entries, find_images, is_image, subfolders
from gcdm_fast.data.places import classes_at, table_of
from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath

# The usual name of each comes first.
_WORDS = {
    "training": ("train", "training", "trainset", "trainingset", "trainval", "traindata"),
    "validation": ("val", "valid", "validation", "validate", "valset", "dev"),
    "test": ("test", "testing", "testset", "testdata", "eval", "evaluation", "holdout"),
}
_WRAPPERS = ("images", "imgs", "data")
# With more folders than this, they are classes, whatever they hold.
_MOST_SPLITS = 10


class Tree(NamedTuple):
    """The places in DATA that have labels: `whole` if it has no splits, or else each split's."""

    whole: Path | None = None
    training: Path | None = None
    validation: Path | None = None
    test: Path | None = None

    @property
    def for_testing(self) -> Path | None:
        return self.test or self.validation


def read_tree(data: StrPath, classes: Collection[str] | None = None) -> Tree:
    """Go by the shape of the tree, by its names, and by the `classes` if they are known."""
    data, known = Path(data), set(map(canonical, classes or ()))
    if table_of(data):
        return Tree(data)
    folders = _holding_images(data)
    named = known & _names(folders)
    if len(named) > _MOST_SPLITS:
        return Tree(data)
    # Many classes need no look inside, unless a name suggests a split.
    looked_at = [f for f in folders if len(folders) <= _MOST_SPLITS or role_of(f)]
    inside = {folder: _classes_in(_unwrapped(folder)) for folder in looked_at}
    if named and all(len(known & names) <= len(named) for names in inside.values()):
        return Tree(data)
    if any(names and role_of(folder) for folder, names in inside.items()):
        return _of_splits(data, folders, inside)
    if len(folders) == 1 and len(inside[folders[0]]) > 1 and not _count_loose(data):
        return read_tree(folders[0], classes)  # As an archive unpacks.
    _check_are_classes(data, inside if len(inside) == len(folders) else {})
    return Tree(data)


def find_test_folder(data: StrPath) -> Path:
    """Return the test split of `data`, or else its validation split, or else `data`."""
    return read_tree(data).for_testing or Path(data)


def role_of(folder: Path) -> str | None:
    """What a name such as `Train`, `seg_test` or `valid2017` says that a folder is for."""
    words = {word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", folder.name)}
    return next((role for role, usual in _WORDS.items() if words.intersection(usual)), None)


def _of_splits(data: Path, folders: list[Path], inside: dict[Path, set[str]]) -> Tree:
    labelled = [folder for folder, names in inside.items() if names and role_of(folder)]
    fullest = max(labelled, key=lambda f: (len(inside[f]), role_of(f) == "training"))
    classes = inside[fullest]
    others = [folder for folder in folders if not role_of(folder)]
    is_echoed = any(len(names & classes) > 1 for f, names in inside.items() if f != fullest)
    is_paired = len({*map(role_of, folders)} - {None}) > 1 and len(others) < len(folders) / 2
    if others and not is_echoed and not is_paired:
        if len(classes) == 1:
            return Tree(data)
        raise _ambiguous(f"{fullest} may be a split, or a class like {others[0].name}", fullest)
    # One folder of another name, as in test/unknown, holds images without labels.
    labelled = [f for f in labelled if len(inside[f]) > 1 or inside[f] & classes]
    return Tree(None, *(_only(role, labelled) for role in _WORDS))


def _only(role: str, folders: list[Path]) -> Path | None:
    found = [folder for folder in folders if role_of(folder) == role]
    found = [f for f in found if f.name == _WORDS[role][0]] or found
    found = [f for f in found if f.name.lower() in _WORDS[role]] or found
    if found[1:]:
        raise InputError(
            f"both {found[0]} and {found[1]} look like the {role} split; "
            f"rename the right one to {_WORDS[role][0]}, or give it as the data"
        )
    return _unwrapped(found[0]) if found else None


def _check_are_classes(data: Path, inside: dict[Path, set[str]]) -> None:
    if len(inside) < 2:
        return
    first, second, *_ = inside
    roles = set(map(role_of, inside))
    if None not in roles and len(roles) > 1:
        raise InputError(
            f"{first} and {second} look like splits, but hold no class folders; "
            "put each image in a folder named after its class"
        )
    shared = sorted(set.intersection(*inside.values()))
    if len(shared) > 1:
        raise _ambiguous(
            f"every folder in {data} holds {shared[0]} and {shared[1]}, so the classes may be "
            f"those, or {first.name} and {second.name}",
            first,
        )


def _ambiguous(cause: str, split: Path) -> InputError:
    return InputError(f"{cause}; give a folder such as {split} as the data, or list the `classes`")


def _unwrapped(folder: Path) -> Path:
    """From seg_train to seg_train/seg_train, and from train to train/images."""
    inner = _holding_images(folder)
    if len(inner) != 1 or not role_of(folder) or not _classes_in(inner[0]):
        return folder
    is_wrapper = role_of(inner[0]) == role_of(folder) or inner[0].name.lower() in _WRAPPERS
    return _unwrapped(inner[0]) if is_wrapper else folder


def _classes_in(folder: Path) -> set[str]:
    """None, if most of its images lie loose in it."""
    if table_of(folder):
        return set(classes_at(folder))
    inner = _holding_images(folder)
    if inner and (loose := _count_loose(folder)):
        deeper = (image for each in inner for image in find_images(each))
        if len(list(islice(deeper, loose + 1))) <= loose:
            return set()
    return _names(inner)


def _holding_images(folder: Path) -> list[Path]:
    return [inner for inner in subfolders(folder) if any(find_images(inner))]


def _count_loose(folder: Path) -> int:
    return sum(map(is_image, entries(folder)))


def _names(folders: list[Path]) -> set[str]:
    return {canonical(folder.name) for folder in folders}
