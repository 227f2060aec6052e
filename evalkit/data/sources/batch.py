"""Reading an OpenAI batch file: requests that differ only in their last user message."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from evalkit.data.sources.archives import source_file
from evalkit.data.sources.cells import Verbatim
from evalkit.data.sources.decoding import read_lines
from evalkit.data.sources.formats import kind_of_suffix
from evalkit.data.sources.opening import open_table
from evalkit.data.sources.table import NumberedRow, Table, Wanted
from evalkit.errors import InputError
from evalkit.task.written import Body, without_the_item
from evalkit.text import one_line

BODY = "body"
CUSTOM_ID = "custom_id"

_A_REQUESTS_KEY = re.compile(r'"body"\s*:\s*\{')
_LINES = 10


def first_request(source: object, encoding: str | None) -> tuple[Body, str] | None:
    """Return a batch file's first body and its place, or None if the source is no batch file."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if (
        not path
        or not path.is_file()
        or kind_of_suffix((file := source_file(path)).suffix) != "json"
    ):
        return None
    # Any other JSON is left unparsed, since reading it may need the user's columns or split.
    if not any(map(_A_REQUESTS_KEY.search, islice(read_lines(file, encoding), _LINES))):
        return None
    table = open_table(source, Wanted(["0"], whole=True), encoding=encoding)
    for number, values in table.rows:
        record = values[-1]
        if not isinstance(record, dict) or not isinstance(record.get(BODY), dict):
            return None
        if "messages" not in record[BODY] and not record.keys() >= {CUSTOM_ID, "url"}:
            return None
        _split(record[BODY], table, number)
        return record[BODY], table.place(number)
    return None


def as_items(table: Table) -> Table:
    """Replace a table's first column, of bodies, with the text of each one's last user message."""
    table.columns[0] = "text"
    table.rows = _items(table.rows, table)
    return table


def _items(rows: Iterable[NumberedRow], table: Table) -> Iterator[NumberedRow]:
    """Yield the rows with their items' text. Raises InputError at a request unlike the first."""
    first: tuple[int, Body] | None = None
    for number, (body, *others) in rows:
        rest, text = _split(body, table, number)
        first = first or (number, rest)
        if key := _difference(first[1], rest):
            raise InputError(
                f"{table.place(number)} differs from {table.unit} {first[0]} in "
                f"{one_line(key, 80)}, and only the last user message may differ: give each kind "
                "of request its own file"
            )
        yield number, [Verbatim(text), *others]


def _split(body: Any, table: Table, number: int) -> tuple[Body, str]:
    try:
        return without_the_item(body)
    except ValueError as error:
        raise InputError(f"{table.place(number)}: {error}") from None


def _difference(first: Body, other: Body) -> str | None:
    """Name the first part in which two bodies differ. The order of a schema's properties counts."""
    for key in first | other:
        old = first.get(key)
        new = other.get(key)
        if key == "messages" and old != new and len(old or ()) == len(new or ()):
            return next(
                f"messages[{at}]"
                for at in range(len(old or ()))
                if first[key][at] != other[key][at]
            )
        if old != new or (key == "response_format" and _properties(old) != _properties(new)):
            return key
    return None


def _properties(response_format: Any) -> list[str]:
    with suppress(LookupError, TypeError):
        return list(response_format["json_schema"]["schema"]["properties"])
    return []
