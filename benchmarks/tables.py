"""Fills the manual's tables from `results/`. Run as `python -m benchmarks.tables`.

A table follows a comment that names the first column, and then each other on a line of its own:

    <!-- results: Model
    Speed-up = engine-avx512-1-threads | Trained: early exit over the best peer
    Images/s = engine-avx512-1-threads | Trained: early exit over the best peer | ours
    -->

That is a heading, a file, one of its tables, and optionally one of the scores' figures.
"""

import re
from pathlib import Path

from benchmarks import results
from benchmarks.scoreboard import Scoreboard, number

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"(<!-- results: (.+)\n((?:.+\n)+?)-->\n)(?:\n(?:\|.*\n)+)?")


def filled(page: str) -> str:
    return _BLOCK.sub(lambda found: f"{found[1]}\n{_table(found[2], found[3])}", page)


def _table(first_heading: str, specification: str) -> str:
    columns = dict(line.split(" = ") for line in specification.splitlines())
    cells = [_column(*source.split(" | ")) for source in columns.values()]
    rows = [[first_heading, *columns], ["---", *["--:"] * len(columns)]]
    rows += [[case, *(column.get(case, "") for column in cells)] for case in cells[0]]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _column(name: str, table: str, figure: str | None = None) -> dict[str, str]:
    scores = Scoreboard(results.read(name)).by_table()[table]
    if not scores:
        raise LookupError(f"{name} has no table {table!r}")
    scores.sort(key=lambda score: _in_order(score.case))
    if figure:
        return {s.case: number(s.figures[figure]) for s in scores if figure in s.figures}
    return {score.case: number(score.value) + score.unit.strip("x") for score in scores}


def _in_order(case: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", case)]


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
