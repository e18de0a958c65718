"""The tables that commands print."""

from collections.abc import Iterable, Mapping

from rich.table import Column, Table


def figures_table(*titles: str) -> Table:
    return Table(*(Column(title, justify="right") for title in titles))


def by_exit_table(columns: Mapping[str, Iterable[float]]) -> Table:
    """A row for each exit, counted from 1."""
    table = figures_table("Exit", *columns)
    for number, figures in enumerate(zip(*columns.values(), strict=True), 1):
        table.add_row(str(number), *(f"{figure:,.2f}" for figure in figures))
    return table
