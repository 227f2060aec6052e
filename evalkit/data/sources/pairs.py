"""Reading JSON rows that are lists, such as `[text, label]`, and so have no column names."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from evalkit.data.sources.cells import cell_text
from evalkit.data.sources.table import NumberedRow, Table, Wanted, name_key
from evalkit.errors import InputError

PAIR = ["text", "label"]


def is_pair(value: object) -> bool:
    """Return whether a value is a list with a text in it, and so not a span or a vector."""
    return isinstance(value, list) and any(isinstance(cell, str) for cell in value)


def fill_pairs(table: Table, values: Iterable[tuple[int, Any]], wanted: Wanted) -> Table:
    """Fill the table from rows that are lists. The first is a header if it has the wanted names."""
    rest = iter(values)
    number, first = next(rest)
    names = [cell_text(cell) if isinstance(cell, str) else "" for cell in first]
    if wanted.header and (wanted.names or set(PAIR)) <= set(map(name_key, names)):
        table.notes.append(f"Took {table.unit} {number} as the header.")
    else:
        rest = chain([(number, first)], rest)
        names = PAIR if len(first) == len(PAIR) else [""] * len(first)
        if wanted.names - set(names):
            raise InputError(
                f"{table.name} holds lists of {len(first)} values without names: "
                "give each column by its position, as in --text 0 --label 1"
            )
        if wanted.names:
            table.notes.append("Took the first of each pair as text, and the second as label.")
    table.choose(names, wanted)
    table.rows = _rows(rest, len(first), table)
    return table


def _rows(values: Iterable[tuple[int, Any]], width: int, table: Table) -> Iterator[NumberedRow]:
    for number, value in values:
        if not isinstance(value, list) or len(value) != width:
            raise InputError(
                f"{table.place(number)} is not a list of {width} values like the first"
            )
        yield number, table.picked(value)
