"""Read JSON and JSON Lines, whose rows may be objects or lists.

A JSON document may hold several splits, or have one of the layouts that pandas writes. A nested
value is a column with a dotted name, such as `data.text`.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import chain, islice
from typing import Any

from evalkit.data.sources.table import (
    JsonLine,
    NumberedRow,
    SourceFile,
    Table,
    Wanted,
    cell_text,
    choose_split,
    name_key,
    read_lines,
    require_no_split,
)
from evalkit.errors import InputError
from evalkit.task.schema import without_repeated_keys
from evalkit.text import one_line, unique_name

_PAIR_COLUMNS = ["text", "label"]

Record = dict[str, Any]
NumberedValues = Iterable[tuple[int, Any]]

_FLOAT_DIGITS = 17


def _is_list_row(value: object) -> bool:
    """Return whether a value is a list that contains a string, unlike a span or a vector."""
    return isinstance(value, list) and any(isinstance(cell, str) for cell in value)


def _fill_from_lists(table: Table, values: Iterable[tuple[int, Any]], wanted: Wanted) -> Table:
    """Fill the table from rows that are lists. The first is a header if it has the wanted names."""
    rest = iter(values)
    number, first = next(rest)
    names = [cell_text(cell) if isinstance(cell, str) else "" for cell in first]
    if wanted.header and (wanted.names or set(_PAIR_COLUMNS)) <= set(map(name_key, names)):
        table.notes.append(f"Took {table.unit} {number} as the header.")
    else:
        rest = chain([(number, first)], rest)
        names = _PAIR_COLUMNS if len(first) == len(_PAIR_COLUMNS) else [""] * len(first)
        if wanted.names - set(names):
            raise InputError(
                f"{table.name} holds lists of {len(first)} values without names: "
                "give each column by its position, as in --text 0 --label 1"
            )
        if wanted.names:
            table.notes.append("Took the first of each pair as text, and the second as label.")
    table.choose(names, wanted)
    table.rows = _list_rows(rest, len(first), table)
    return table


def _list_rows(
    values: Iterable[tuple[int, Any]], width: int, table: Table
) -> Iterator[NumberedRow]:
    """Yield the wanted cells of each row, which must be a list of `width` values."""
    for number, value in values:
        if not isinstance(value, list) or len(value) != width:
            raise InputError(
                f"{table.place(number)} is not a list of {width} values like the first"
            )
        yield number, table.wanted_cells(value)


def _find_rows(
    document: Any, name: str, split: str | None, wanted: Wanted
) -> tuple[str, list[Any]]:
    """Return a JSON document's table name, which includes any chosen split, and its rows."""
    splits = _possible_splits(document, wanted)
    if split is None and splits:
        wrapped = [key for key in splits if _is_list_of_objects(document[key])]
        if _has_wanted_key(document, wanted):
            splits = []
        elif len(wrapped) == 1 and (
            splits == wrapped or _may_have_columns(document[wrapped[0]][0], wanted)
        ):
            return name, document[wrapped[0]]
        elif any("." in column for column in wanted.names) and not wrapped:
            splits = []  # one record, whose dotted columns no pair can have
    if not splits:
        require_no_split(split, name)
        return name, _document_rows(document, wanted)
    split = choose_split(splits, split, name)
    return f"{name} (split {split})", _document_rows(document[split], wanted)


def _possible_splits(document: Any, wanted: Wanted) -> list[str]:
    """Return the keys of the document whose values could each be a table."""
    if not isinstance(document, dict) or _is_pandas_split(document):
        return []
    return [
        key
        for key, part in document.items()
        if (isinstance(part, list) and part and _is_list_row(part[0]))
        or _is_list_of_objects(part)
        or (
            _has_wanted_key(part, wanted)
            and all(isinstance(column, list) for column in part.values())
        )
    ]


def _is_list_of_objects(part: Any) -> bool:
    return isinstance(part, list) and bool(part) and isinstance(part[0], dict)


def _has_wanted_key(part: Any, wanted: Wanted) -> bool:
    """Return whether a value is an object with a key named like one of the wanted columns."""
    return isinstance(part, dict) and bool(wanted.names & set(map(name_key, part)))


def _may_have_columns(record: dict[str, Any], wanted: Wanted) -> bool:
    """Return whether the record may have a wanted column, counting positions and nested ones."""
    tops = {column.partition(".")[0] for column in wanted.names} | wanted.names
    return not tops or bool(tops & set(map(name_key, record)))


def _is_pandas_split(document: dict[str, Any]) -> bool:
    """Return whether the document has the layout that pandas writes for orient="split"."""
    columns = document.get("columns")
    data = document.get("data")
    return (
        isinstance(columns, list)
        and isinstance(data, list)
        and all(isinstance(row, list) and len(row) == len(columns) for row in data)
    )


class _IndexedRows(list[Any]):
    """Records to which their pandas index was added, under `key`."""

    key: str


def _with_index(records: list[Record], index: Sequence[Any]) -> list[Any]:
    """Add each record's index to it, unless that only counts the rows from 0."""
    if len(index) != len(records) or list(map(str, index)) == list(map(str, range(len(index)))):
        return records
    key = unique_name("index", {name.casefold() for record in records for name in record})
    rows = _IndexedRows(record | {key: label} for record, label in zip(records, index, strict=True))
    rows.key = key
    return rows


def _document_rows(document: Any, wanted: Wanted) -> list[Any]:
    """Return a document's rows, whether it is stored by row, by column or as one record."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    if _is_pandas_split(document):
        names = list(map(str, document["columns"]))
        if len(set(names)) < len(names):
            raise InputError("the JSON document has several columns of one name: rename them")
        records = [dict(zip(names, row, strict=True)) for row in document["data"]]
        if isinstance(index := document.get("index"), list):
            return _with_index(records, index)
        return records
    parts = list(document.values())
    if (
        parts
        and not _has_wanted_key(document, wanted)
        and all(_has_wanted_key(p, wanted) for p in parts)
    ):
        return _with_index(parts, list(document))  # as pandas writes for orient="index"
    if not _has_wanted_key(document, wanted) or not all(
        isinstance(part, list | dict) for part in parts
    ):
        return [document]
    columns = [dict(enumerate(part)) if isinstance(part, list) else part for part in parts]
    if any(column.keys() != columns[0].keys() for column in columns):
        raise InputError("the JSON document's columns do not all have the same rows")
    records = [
        {name: column[row] for name, column in zip(document, columns, strict=True)}
        for row in columns[0]
    ]
    return _with_index(records, list(columns[0]))


def read_records(
    file: SourceFile, encoding: str | None, split: str | None, wanted: Wanted
) -> Table:
    """Read a JSON or JSON Lines file as a table."""
    values: Callable[[], NumberedValues]
    if _is_json_lines(file, encoding):
        require_no_split(split, file.name)
        table = Table(file.name, "line")
        values = partial(_decode_lines, file, encoding)
    else:
        text = "".join(read_lines(file, encoding))
        document = _decode(text, file, 1)
        if file.suffix != ".json" and _is_list_row(document):  # JSON Lines with only one line
            document = [document]
        name, rows = _find_rows(document, file.name, split, wanted)
        if rows and rows[0] is document and "\n" not in text.strip():
            rows = [_with_source_text(document, text)]
        table = Table(name, "record")
        values = partial(enumerate, rows, 1)
        if isinstance(rows, _IndexedRows):
            table.index_key = rows.key
    if any(_is_list_row(first) for _, first in islice(values(), 1)):
        return _fill_from_lists(table, values(), wanted)
    if not wanted.header:
        raise InputError(f"{table.name} names its columns: leave out --no-header")
    names = _column_names(_require_objects(values(), table), wanted)
    if not names:
        raise InputError(f"{file.name} is empty")
    keys = [names[position] for position in table.choose(names, wanted)]
    table.header = None  # each record names its own columns
    table.rows = _record_rows(_require_objects(values(), table), keys, wanted)
    return table


def _exact_number(text: str) -> float | Decimal:
    """Parse a JSON fraction as a float, or as a Decimal if a float would lose part of it."""
    number = float(text)
    if len(text) <= _FLOAT_DIGITS and number and math.isfinite(number):
        return number
    exact = Decimal(text)
    digits = "".join(map(str, exact.as_tuple().digits)).rstrip("0")
    if len(digits) <= _FLOAT_DIGITS and math.isfinite(number) and bool(number) == bool(exact):
        return number
    return exact


_DECODER = json.JSONDecoder(object_pairs_hook=without_repeated_keys, parse_float=_exact_number)


def _with_source_text(value: Any, line: str) -> Any:
    """Return an object as a JsonLine that keeps its line. Other values are unchanged."""
    if isinstance(value, dict):
        value = JsonLine(value)
        value.text = line
    return value


def _decode(text: str, file: SourceFile, first_line: int) -> Any:
    """Parse JSON that starts at `first_line` of a file. Raises InputError with a fault's place."""
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        near = one_line(text[max(0, error.pos - 15) : error.pos + 15])
        raise InputError(
            f"{file.name}, {place} is not valid JSON: {error.msg}, near {near!r}"
        ) from None
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise InputError(f"{file.name}, from line {first_line}: {error}") from None


def _is_json_lines(file: SourceFile, encoding: str | None) -> bool:
    """Detect JSON Lines by content, because both forms are saved under either extension."""
    lines = list(islice(filter(str.strip, read_lines(file, encoding)), 2))
    first = "".join(lines[:1]).strip()
    if len(lines) > 1 and first.startswith("["):
        with suppress(ValueError, RecursionError):  # else it only opens a longer list
            return _is_list_row(json.loads(first))
    return not lines or (len(lines) > 1 and first.startswith("{") and first.endswith("}"))


def _decode_lines(file: SourceFile, encoding: str | None) -> NumberedValues:
    for number, line in enumerate(read_lines(file, encoding), 1):
        if line.strip():
            yield number, _with_source_text(_decode(line, file, number), line)


def _require_objects(values: NumberedValues, table: Table) -> Iterator[tuple[int, Record]]:
    for number, value in values:
        if not isinstance(value, dict):
            raise InputError(f'{table.place(number)} is not a JSON object such as {{"text": "…"}}')
        yield number, value


def _column_names(records: Iterable[tuple[int, Record]], wanted: Wanted) -> list[str]:
    """Return keys in order of appearance, reading records until every wanted one is found."""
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
    """Yield a record's keys and values, and then its nested ones under dotted names."""
    yield from ((f"{prefix}{key}", value) for key, value in record.items())
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            for index, member in enumerate(value):
                if isinstance(member, dict):
                    yield from _flattened(member, f"{prefix}{key}.{index}.")


def _record_rows(
    records: Iterable[tuple[int, Record]], keys: list[str], wanted: Wanted
) -> Iterator[NumberedRow]:
    """Yield each record's values for `keys`, followed by the record if it is wanted whole."""
    for number, record in records:
        values = [record[key] if key in record else _find_value(record, key) for key in keys]
        if wanted.whole:
            values.append(record)
        yield number, values


def _find_value(record: Record, key: str) -> Any:
    """Return the value for a key that is dotted or spelled differently, or None if it is absent."""
    folded = name_key(key)
    return next((value for name, value in _flattened(record) if name_key(name) == folded), None)
