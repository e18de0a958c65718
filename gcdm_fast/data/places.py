"""A place is where one split's images are labelled: by folders, a table, or a file beside them."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path

from gcdm_fast.data.folders import ClassFolders, ImageFiles, find_classes, in_label_order
from gcdm_fast.data.labelled import canonical
from gcdm_fast.data.listing import find_images
from gcdm_fast.data.tables import Row, read_cells, read_table, rows_of
from gcdm_fast.errors import InputError

# ImageNet's validation images lie in ILSVRC/Data/CLS-LOC/val, under the folder of their labels.
_DEEPEST_BELOW_LABELS = 4


def open_place(
    place: Path, class_names: Sequence[str] | None = None, skip: Collection[str] = ()
) -> ImageFiles:
    """Labels follow `class_names` and `skip` as in `ClassFolders`."""
    if (table := table_of(place)) is None:
        return ClassFolders(place, class_names, skip)
    root, skipped = place if place.is_dir() else place.parent, set(map(canonical, skip))
    rows = [row for row in _read(table) if row.label not in skipped]
    if not rows:
        raise InputError(f"{table} lists no image of the model's classes")
    labelled: dict[str, Row] = {}
    for row, path in zip(rows, _located(rows, root, table), strict=True):
        if (first := labelled.setdefault(path, row)).label != row.label:
            raise InputError(
                f"lines {first.line} and {row.line} of {table} give {row.file} different labels"
            )
    return ImageFiles(root, place, sorted((r.label, p) for p, r in labelled.items()), class_names)


def classes_at(place: Path) -> list[str]:
    """In label order."""
    table = table_of(place)
    return in_label_order(row.label for row in _read(table)) if table else find_classes(place)


def table_of(place: Path) -> Path | None:
    """The file that labels a place's images, unless folders do."""
    if place.is_file():
        return place
    if place.absolute().name != "val":
        return None
    above = place.absolute().parents[:_DEEPEST_BELOW_LABELS]
    tables = [place / "val_annotations.txt", *(up / "LOC_val_solution.csv" for up in above)]
    table = next(filter(Path.is_file, tables), None)
    # People often sort these images into class folders, and leave the file where it was.
    return table if table and find_classes(place) in ([], ["images"]) else None


def _read(table: Path) -> list[Row]:
    if table.name == "val_annotations.txt":
        return rows_of(table, read_cells(table, "\t"), 0, 1)
    if table.name == "LOC_val_solution.csv":
        boxed = rows_of(table, read_cells(table, ",")[1:], 0, 1)
        return [row._replace(label=row.label.split()[0]) for row in boxed]
    return read_table(table)


def _located(rows: Sequence[Row], root: Path, table: Path) -> Iterator[str]:
    """A row has a path from `root`, or the end of one, with or without its suffix."""

    @cache
    def by_name() -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in map(Path, find_images(root)):
            for name in {path.name, path.stem}:
                found[canonical(name)].append(path)
        return found

    for row in rows:
        if os.path.isfile(path := root / row.file):  # noqa: PTH113 (that raises on a bad name)
            yield str(path)
            continue
        *folders, name = canonical(row.file).removeprefix("./").split("/")
        ending = "/" + "/".join(folders) if folders else ""
        matches = [
            one
            for one in by_name().get(name, [])
            if canonical(f"/{one.parent.as_posix()}").endswith(ending)
        ]
        # As in train.csv beside train/ and test/.
        matches = [one for one in matches if root / table.stem in one.parents] or matches
        if len(matches) != 1:
            problem = f"may be {matches[0]} or {matches[1]}" if matches else f"is not in {root}"
            raise InputError(f"{row.file!r}, on line {row.line} of {table}, {problem}")
        yield str(matches[0])
