"""JSON and JSON Lines. A nested value is a column with a dotted name, such as `data.text`."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from evalkit.errors import InputError
from evalkit.panel.sources.decoding import read_lines
from evalkit.panel.sources.formats import SourceFile
from evalkit.panel.sources.table import NumberedRow, Table, Wanted, name_key
from evalkit.text import one_line

Record = dict[str, Any]
Numbered = Iterable[tuple[int, Any]]


def read_records(file: SourceFile, encoding: str | None, wanted: Wanted) -> Table:
    values: Callable[[], Numbered]
    if _is_one_record_a_line(file, encoding):
        table, values = Table(file.name, "line"), partial(_lines, file, encoding)
    else:
        listed = _listed(_decode("".join(read_lines(file, encoding)), file, 1), wanted)
        table, values = Table(file.name, "record"), partial(enumerate, listed, 1)
    names = _column_names(_objects(values(), table), wanted)
    if not names:
        raise InputError(f"{file.name} is empty")
    keys = [names[position] for position in table.choose(names, wanted)]
    table.rows = _rows(_objects(values(), table), keys)
    return table


def _unique_keys(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) != len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice in one object")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _decode(text: str, file: SourceFile, first_line: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        near = one_line(text[max(0, error.pos - 15) : error.pos + 15])
        raise InputError(
            f"{file.name}, {place} is not valid JSON: {error.msg}, near {near!r}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file.name}, from line {first_line}: {error}") from None


def _is_one_record_a_line(file: SourceFile, encoding: str | None) -> bool:
    """Judged by content, because either form is saved under either extension."""
    lines = list(islice(filter(str.strip, read_lines(file, encoding)), 2))
    first = "".join(lines[:1]).strip()
    return not lines or (len(lines) > 1 and first.startswith("{") and first.endswith("}"))


def _lines(file: SourceFile, encoding: str | None) -> Numbered:
    for number, line in enumerate(read_lines(file, encoding), 1):
        if line.strip():
            yield number, _decode(line, file, number)


def _listed(document: Any, wanted: Wanted) -> list[Any]:
    """The records of a document that is a list, wraps one, or holds a table column by column."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    parts = list(document.values())
    if not wanted.names & set(map(name_key, document)):
        lists = [part for part in parts if isinstance(part, list) and part]
        lists = [part for part in lists if isinstance(part[0], dict)]
        return lists[0] if len(lists) == 1 else [document]
    if not all(isinstance(part, list | dict) for part in parts):
        return [document]
    columns = [dict(enumerate(part)) if isinstance(part, list) else part for part in parts]
    if any(column.keys() != columns[0].keys() for column in columns):
        raise InputError("the JSON document's columns do not all have the same rows")
    return [
        {name: column[row] for name, column in zip(document, columns, strict=True)}
        for row in columns[0]
    ]


def _objects(values: Numbered, table: Table) -> Iterator[tuple[int, Record]]:
    for number, value in values:
        if not isinstance(value, dict):
            raise InputError(f'{table.place(number)} is not a JSON object such as {{"text": "…"}}')
        yield number, value


def _column_names(records: Iterable[tuple[int, Record]], wanted: Wanted) -> list[str]:
    """Keys in order of appearance. The first records may lack some, such as the label."""
    names: dict[str, None] = {}
    missing = wanted.names
    for _, record in records:
        new = [name for name, _ in _flattened(record) if name not in names]
        names.update(dict.fromkeys(new))
        missing -= set(map(name_key, new))
        if names and not missing:
            break
    return list(names)


def _flattened(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield from ((f"{prefix}{key}", value) for key, value in record.items())
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            for index, member in enumerate(value):
                if isinstance(member, dict):
                    yield from _flattened(member, f"{prefix}{key}.{index}.")


def _rows(records: Iterable[tuple[int, Record]], keys: list[str]) -> Iterator[NumberedRow]:
    for number, record in records:
        yield number, [record[key] if key in record else _search(record, key) for key in keys]


def _search(record: Record, key: str) -> Any:
    folded = name_key(key)
    return next((value for name, value in _flattened(record) if name_key(name) == folded), None)
