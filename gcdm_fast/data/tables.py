"""Reading a table of file names and labels, as a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from gcdm_fast.data.images import IMAGE_SUFFIXES
from gcdm_fast.data.labelled import canonical
from gcdm_fast.errors import InputError

# The likeliest first. Headings are compared in lower case, without spaces or signs.
_FILE_HEADINGS = (
    *("filepath", "path", "imagepath", "filename", "file", "imagefile", "imagename", "image"),
    *("img", "imageid", "id"),
)
_LABEL_HEADINGS = ("label", "classname", "class", "labels", "category", "target")
_SPLIT_HEADINGS = {"split", "set", "subset", "partition", "isvalid"}
_SEPARATORS = ",;\t|"

Cells = list[tuple[int, list[str]]]  # with each row's line


class Row(NamedTuple):
    line: int
    file: str
    label: str


def read_table(path: Path) -> list[Row]:
    """Titles above the table, blank rows and other columns are passed over."""
    for separator in _SEPARATORS:
        cells = read_cells(path, separator)
        for place, (_, row) in enumerate(cells):
            if columns := _named_columns(row):
                body = [one for one in cells[place + 1 :] if one[1] != row]
                _check_one_split(path, row, body)
                return rows_of(path, body, *columns)
            if columns := _unnamed_columns(path, row):
                return rows_of(path, cells[place:], *columns)
    raise InputError(f'{path} is not a table of images: it needs the columns "file" and "label"')


def read_cells(path: Path, separator: str) -> Cells:
    try:
        text = path.read_text(encoding="utf-8-sig")
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [(reader.line_num, [canonical(cell.strip()) for cell in row]) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f'{path} is not a table in UTF-8; save it as "CSV UTF-8"') from error
    return [(line, row) for line, row in rows if any(row)]


def rows_of(path: Path, cells: Cells, file_column: int, label_column: int) -> list[Row]:
    rows = list(_rows(path, cells, file_column, label_column))
    if not rows:
        raise InputError(f"{path} lists no images")
    spellings: dict[str, str] = {}
    for row in rows:
        if (other := spellings.setdefault(row.label.casefold(), row.label)) != row.label:
            raise InputError(
                f"line {row.line} of {path} has the label {row.label!r}, and an earlier one "
                f"{other!r}; spell them alike, or give the two classes different names"
            )
    return rows


def _rows(path: Path, cells: Cells, *columns: int) -> Iterator[Row]:
    for line, row in cells:
        file, label = (row[column] if column < len(row) else "" for column in columns)
        if not (file and label):
            raise InputError(f"line {line} of {path} has no {'label' if file else 'file name'}")
        # A spreadsheet or pandas may write the class 3 as 3.0.
        yield Row(line, file.replace("\\", "/"), re.sub(r"^(\d+)[.,]0$", r"\1", label))


def _named_columns(row: list[str]) -> tuple[int, int] | None:
    headings = _plain(row)
    file, label = (
        next((headings.index(name) for name in names if name in headings), None)
        for names in (_FILE_HEADINGS, _LABEL_HEADINGS)
    )
    return None if file is None or label is None else (file, label)


def _unnamed_columns(path: Path, row: list[str]) -> tuple[int, int] | None:
    filled = [column for column, cell in enumerate(row) if cell]
    files = [column for column in filled if PurePath(row[column]).suffix.lower() in IMAGE_SUFFIXES]
    if not files or len(filled) < 2:
        return None
    if len(filled) > 2:
        raise InputError(f'{path} has several columns; head the right ones "file" and "label"')
    return files[0], sum(filled) - files[0]


def _check_one_split(path: Path, headings: list[str], body: Cells) -> None:
    for column, heading in enumerate(_plain(headings)):
        if (
            heading in _SPLIT_HEADINGS
            and len({(*row[column : column + 1],) for _, row in body}) > 1
        ):
            raise InputError(
                f"the column {headings[column]!r} of {path} mixes several splits; "
                "save each split as a table of its own"
            )


def _plain(headings: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", heading.lower()) for heading in headings]
