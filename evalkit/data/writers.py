"""Writing rows as CSV, JSON Lines or Parquet, a batch at a time."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from evalkit.errors import InputError

ABSENT: Any = object()  # the cell of a key that a JSON record does not have
Rows = list[list[Any]]
_ROW_GROUP = 10_000


@dataclass(frozen=True)
class OutputTable:
    """A table to write: its column names, and a function that yields its rows in batches.

    The Parquet writer calls `batches` twice, first to infer the column types.
    """

    columns: list[str]
    batches: Callable[[], Iterable[Rows]]
    arrow_schema: Any = None  # of the first columns, where the source had one


def unique_name(name: str, taken: set[str]) -> str:
    """Return the name, numbered if it is taken, and add it to `taken`. Case is ignored."""
    free, number = name, 1
    while free.casefold() in taken:
        number += 1
        free = f"{name}_{number}"
    taken.add(free.casefold())
    return free


def as_text(value: object) -> str:
    """Return a cell's value as text: empty if missing, and JSON for booleans and collections."""
    if isinstance(value, str):
        return value
    if value is None or value is ABSENT:
        return ""
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=_json_fallback)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _json_fallback(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else as_text(value)


def _unique_keys(columns: list[str]) -> list[str]:
    """Return a unique key for each column, since a CSV can have unnamed or repeated columns."""
    taken, seen, keys = {name.casefold() for name in columns}, set(), []
    for position, name in enumerate(columns):
        keys.append(
            name if name and name not in seen else unique_name(name or f"column_{position}", taken)
        )
        seen.add(name)
    return keys


def _write_delimited(separator: str, file: BinaryIO, sheet: OutputTable) -> None:
    text = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
    writer = csv.writer(text, delimiter=separator)
    writer.writerow(sheet.columns)
    for rows in sheet.batches():
        writer.writerows(
            [cell if type(cell) is str else as_text(cell) for cell in row] for row in rows
        )
    text.detach()


def _write_lines(file: BinaryIO, sheet: OutputTable) -> None:
    keys, encode = _unique_keys(sheet.columns), msgspec.json.Encoder(enc_hook=_json_fallback).encode
    for rows in sheet.batches():
        for row in rows:
            record = {key: cell for key, cell in zip(keys, row, strict=True) if cell is not ABSENT}
            try:
                file.write(encode(record) + b"\n")
            except UnicodeEncodeError:  # half a surrogate pair can only be written as an escape
                file.write(json.dumps(record, default=_json_fallback).encode() + b"\n")


def _write_parquet(file: BinaryIO, sheet: OutputTable) -> None:
    import pyarrow
    import pyarrow.parquet

    schema = _parquet_schema(sheet)

    def column(cells: Sequence[Any], kind: Any) -> Any:
        present = [None if cell is ABSENT else cell for cell in cells]
        if kind == pyarrow.string():
            spelled = (None if cell is None else as_text(cell) for cell in present)
            present = [cell and cell.encode(errors="backslashreplace") for cell in spelled]
        return pyarrow.array(present, kind)

    def write(rows: Rows) -> None:
        columns = list(map(column, zip(*rows, strict=True), schema.types))
        writer.write_batch(pyarrow.record_batch(columns, schema=schema))

    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        group: Rows = []
        for rows in sheet.batches():
            if len(group) >= _ROW_GROUP:
                write(group)
                group = []
            group += rows
        write(group)


def _parquet_schema(sheet: OutputTable) -> Any:
    """Infer the Arrow schema from the rows. A column of mixed types is written as text."""
    import pyarrow

    given = list(sheet.arrow_schema or ())
    kinds: list[set[object]] = [set() for _ in sheet.columns]
    for rows in sheet.batches():
        for position in range(len(given), len(kinds)):
            cells = (row[position] for row in rows)
            kinds[position].update(
                _kind(cell) for cell in cells if cell is not None and cell is not ABSENT
            )
    types: list[tuple[set[object], Any]] = [
        ({bool}, pyarrow.bool_()),
        ({int, "large"}, pyarrow.int64()),
        ({int, float}, pyarrow.float64()),
        ({date}, pyarrow.date32()),
        ({datetime}, pyarrow.timestamp("us")),
        ({"texts"}, pyarrow.list_(pyarrow.string())),
    ]
    found = [
        (key, next((kind for known, kind in types if seen and seen <= known), pyarrow.string()))
        for key, seen in zip(_unique_keys(sheet.columns), kinds, strict=True)
    ]
    metadata = sheet.arrow_schema.metadata if given else None
    return pyarrow.schema([*given, *found[len(given) :]], metadata)


def _kind(value: object) -> object:
    """Return a value's type, or a marker for a large integer or a list of texts."""
    match value:
        case bool():
            return bool
        case int():
            return int if abs(value) < 2**53 else "large" if abs(value) < 2**63 else str
        case datetime():
            return datetime if value.tzinfo is None else str
        case list() if all(isinstance(member, str) and member.isprintable() for member in value):
            return "texts"
    return type(value)


Writer = Callable[[BinaryIO, OutputTable], None]
_DELIMITED = {".csv": ",", ".tsv": "\t"}
_WRITERS: dict[str, Writer] = {
    **{suffix: partial(_write_delimited, separator) for suffix, separator in _DELIMITED.items()},
    ".jsonl": _write_lines,
    ".ndjson": _write_lines,
    ".parquet": _write_parquet,
}


def writer_for(path: Path) -> Writer:
    """Return the writer for the format that the path's suffix names."""
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"cannot tell a format from {path.name}: end it in {', '.join(_WRITERS)}")
    return _WRITERS[path.suffix.lower()]


def is_for_spreadsheets(path: Path) -> bool:
    """Return whether the path names a CSV or TSV file, which a spreadsheet may open."""
    return path.suffix.lower() in _DELIMITED
