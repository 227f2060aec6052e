"""The `Table` that every reader returns, and what readers and writers share.

This covers file formats, limits, the choice of columns and splits, and the conversion of cells to
text or JSON. Writers run the same conversions over the input before a job as when they write its
output, so the notices come before the first request, and nothing can fail later that did not fail
then.
"""

import base64
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from evalkit.errors import InputError, suggest
from evalkit.task.answers import label_key, label_text
from evalkit.text import one_line, unique_name

MAX_ITEM_CHARS = 1_000_000
MAX_PANEL_ITEMS = 250_000
MAX_PANEL_BYTES = 500_000_000
MAX_LABELS = 10_000
BATCH_BYTES = 2_000_000  # a source is held in memory only about this much at a time


FILE_KINDS = {
    "delimited": (".csv", ".tsv", ".tab", ".psv", ".txt", ".train", ".valid", ".test", ".ft"),
    "workbook": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "json": (".json", ".jsonl", ".ndjson"),
    "parquet": (".parquet", ".pq"),
}

NumberedRow = tuple[int, Sequence[object]]

SPLIT_NAME = re.compile(r"(.*[-_ ])?(train(ing)?|test(ing)?|dev|eval|val(id(ation)?)?)", re.I)

Notice = Callable[[str], None]  # receives a message on how a column's values are changed

AS_TEXT = "values of a type that the format lacks are written as text"
AS_JSON = "lists and objects are written as JSON text"
_AS_BASE64 = "bytes are written as base64 text"
_AS_ESCAPES = "broken Unicode is written as escapes"
_NOT_FINITE = "NaN and infinities are written as text"
_PLAIN_TYPES = {type(None), bool, int, str}


@dataclass(frozen=True)
class SourceFile:
    """A file to read, which may be compressed or inside an archive."""

    path: Path
    name: str  # as messages give it
    suffix: str  # of the content, in lower case: .csv for reviews.CSV.gz
    unpack: Callable[[], IO[bytes]] | None = None

    def open(self) -> IO[bytes]:
        """Open the unpacked content as a binary stream."""
        if self.unpack:
            return self.unpack()
        return self.path.open("rb")


def plain_file(path: Path, name: str | None = None) -> SourceFile:
    """Return the SourceFile for a file that needs no unpacking."""
    return SourceFile(path, name or path.name, path.suffix.lower())


def kind_of_suffix(suffix: str) -> str | None:
    """Return the format that a suffix stands for, or None if it is unknown."""
    return next((kind for kind, known in FILE_KINDS.items() if suffix.lower() in known), None)


def is_hidden(name: str) -> bool:
    """Return whether a file name is hidden, or is one that a file manager creates for itself."""
    system = ("__macosx", "thumbs.db", "desktop.ini", "icon\r")
    return name.startswith((".", "~$")) or name.lower() in system


def read_lines(file: SourceFile, encoding: str | None, newline: str | None = None) -> Iterator[str]:
    """Yield the file's lines. Line ends become line feeds, unless `newline` is empty."""
    problem = f"{file.name} is not {encoding or 'UTF-8'} text"
    remedy = "name its encoding with --encoding, such as cp1252 (Excel on Windows) or utf-16"
    try:
        with (
            file.open() as stream,
            io.TextIOWrapper(stream, encoding or "utf-8", newline=newline) as text,
        ):
            first = text.readline().removeprefix("\ufeff")
            if "\0" in first:  # UTF-16 without a byte-order mark passes for UTF-8
                raise InputError(f"{problem}: {remedy}-le")
            yield first
            yield from text
    except UnicodeError:
        raise InputError(f"{problem}: {remedy}") from None
    except OSError as error:
        raise InputError(f"{file.name} cannot be read: {error.strerror or error}") from None
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a known text encoding") from None


class NotText(ValueError):
    """A cell holds an image, a sound or other bytes that are not text."""

    def __str__(self) -> str:
        return "it holds an image or other binary data, and evalkit takes text only"


class Verbatim(str):
    """Text that is sent exactly as it is, as a batch file's messages are."""

    __slots__ = ()


def cell_text(value: object) -> str:
    """Return the value as normalized text, or "" if it is missing. Text is never parsed."""
    if not isinstance(value, str):
        value = _value_text(value)
    elif isinstance(value, Verbatim):
        return str(value)
    if "\r" in value:
        value = value.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", value.strip())


def _value_text(value: object) -> str:
    """Return the text of a value that is not a string. Raises NotText for binary data."""
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        value = value.tolist()
    match value:
        case None:
            return ""
        case object() if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
            return ""
        case float() if math.isnan(value):
            return ""
        case bool() | int() | float():
            return label_text(value)
        case Decimal() if abs(value.adjusted()) < 100:  # any other keeps its exponent
            return format(value.normalize(), "f")
        case bytes():
            return _decode_bytes(value)
        case {"bytes": _, "path": _}:
            raise NotText
        case datetime() if value.time() == time() and value.tzinfo is None:
            return str(value.date())  # spreadsheets and pandas store a date as its midnight
        case list() | tuple() | dict():
            if not value:
                return ""
            return json.dumps(value, ensure_ascii=False, default=_value_text)
    return str(value)


def _decode_bytes(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise NotText from None


class DelimitedRow(list[str]):
    """The cells of a delimited row, with the text that they were parsed from."""

    __slots__ = ("text", "width")
    text: str
    width: int  # the number of cells in `text`, before the row was fitted to the header


class JsonLine(dict[str, Any]):
    """A record of JSON Lines, with the text that it was parsed from."""

    __slots__ = ("text",)
    text: str


@dataclass(frozen=True)
class TextDialect:
    """How a delimited file is written."""

    suffix: str
    separator: str
    quote: str | None  # None where quotes are ordinary text
    first_line: str = ""  # such as "sep=;", which Excel reads and hides
    needs_bom: bool = False  # it has a byte-order mark, or is not UTF-8


@dataclass(frozen=True)
class Wanted:
    """The columns to read, by name or position. The first is a text column."""

    columns: list[str]
    label: str | None = None
    header: bool = True
    whole: bool = False  # each row's values are followed by the row itself, as it was stored

    @property
    def names(self) -> set[str]:
        """Return the normalized names of the columns that are not given by position."""
        return {name_key(column) for column in self.columns if not is_position(column)}


@dataclass
class Table:
    """The wanted columns of a source. Notes and warnings are complete once the rows are read."""

    name: str
    unit: str  # what a row's number counts, as the user would look it up: line, row or record
    columns: list[str] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    rows: Iterable[NumberedRow] = ()
    revision: str | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The names of all the columns. None unless rows are wanted whole, and None for JSON records.
    header: list[str] | None = None
    header_rows: list[Sequence[object]] = field(default_factory=list)  # of a grid, as stored
    dialect: TextDialect | None = None
    index_key: str | None = None  # added to each JSON record, for the index that pandas saved
    blanks_are_missing: bool = False  # as in a workbook, whose empty cells are read as ""
    # An Arrow source that is wanted whole has these in place of `rows`. Each batch comes with the
    # wanted values of its rows.
    arrow_schema: Any = None
    stored_rows: int | None = None  # as a Parquet file's footer says
    arrow_batches: Iterable[tuple[list[NumberedRow], Any]] = ()

    def place(self, number: int) -> str:
        """Return a row's location for a message, such as "reviews.csv, line 3"."""
        return f"{self.name}, {self.unit} {number}"

    def choose(self, names: Sequence[str], wanted: Wanted) -> list[int]:
        """Find the wanted columns among all of the source's, and return their positions."""
        positions = [position_of(column, names, self.name) for column in wanted.columns]
        self.positions = positions
        self.header = list(names) if wanted.whole else None
        self.columns = [
            cell_text(names[position]) or f"column_{position}" for position in positions
        ]
        for column, position in zip(wanted.columns, positions, strict=True):
            if is_position(column) and int(column) != position and int(column) < len(names):
                self.warnings.append(
                    f"{column!r} was taken as the name of the column at position {position}; "
                    "if the first row is data, add --no-header"
                )
        return positions

    def wanted_cells(self, cells: Sequence[object]) -> list[object]:
        """Return a row's wanted cells, followed by the whole row if that is wanted too."""
        values = [cells[position] for position in self.positions]
        if self.header is not None:
            if isinstance(cells, list):
                del cells[len(self.header) :]  # what follows a trailing separator
            values.append(cells)
        return values


def name_key(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or Unicode form."""
    return label_key(cell_text(name))


def is_position(column: str) -> bool:
    """Return whether a column is given as digits, which can be a position."""
    return column.isascii() and column.isdigit()


def position_of(wanted: str, names: Sequence[str], where: str, kind: str = "column") -> int:
    """Return the position of a column, sheet or split, or raise with the available names.

    An exact name wins over one in another case, and a name wins over a position.
    """
    key = name_key(wanted)
    matches = [position for position, name in enumerate(names) if name == wanted]
    if not matches:
        matches = [position for position, name in enumerate(names) if name_key(name) == key]
    if len(matches) > 1:
        raise InputError(
            f"{where} has {len(matches)} {kind}s named {wanted!r}, at positions "
            f"{', '.join(map(str, matches))}: give the position instead of the name"
        )
    if matches:
        return matches[0]
    if is_position(wanted) and int(wanted) < len(names):
        return int(wanted)
    known = [one_line(name, 40) or f"{position} (unnamed)" for position, name in enumerate(names)]
    listing = one_line(", ".join(known), 1000) or "none"
    message = f"{where} has no {kind} {wanted!r}; its {kind}s are {listing}"
    hint = suggest(wanted, known)
    if hint.endswith("?"):
        message += f"; {hint}"
    raise InputError(message)


def choose_split(splits: Sequence[str], split: str | None, where: str) -> str:
    """Return the split that was asked for, or the only one. Raise if the choice is unclear."""
    if split is not None:
        return splits[position_of(split, splits, where, "split")]
    if len(splits) != 1:
        listing = one_line(", ".join(splits), 1000)
        raise InputError(f"{where} has the splits {listing}: choose one with --split")
    return splits[0]


def require_no_split(split: str | None, where: str) -> None:
    """Raise InputError if a split was asked for. Call it for a source that has none."""
    if split is not None:
        raise InputError(f"{where} has no splits: leave out --split")


class DateText(str):
    """A date or time as ISO 8601 text, from a column whose values may not fit Python's types."""

    __slots__ = ()


def ignore_notice(notice: str) -> None:
    """Discard a notice, where it has already been given or is of no use to the user."""


def unique_keys(columns: Sequence[str], warn: Notice) -> list[str]:
    """Return a unique key for each column, and warn of those that repeat another's name."""
    taken = {name.casefold() for name in columns}
    seen = set()
    keys = []
    for position, name in enumerate(columns):
        key = name
        if not name or name in seen:
            key = unique_name(name or f"column_{position}", taken)
        if key != name and any(columns):
            warn(f"the column {name!r} at position {position} is written as {key}")
        keys.append(key)
        seen.add(name)
    return keys


def json_cells(values: Sequence[Any], notice: Notice) -> Sequence[Any]:
    """Convert a column's values to ones that strict JSON can hold, with a notice of each change."""
    if set(map(type, values)) <= _PLAIN_TYPES:
        return values
    return [_json_value(value, notice) for value in values]


def _json_value(value: Any, notice: Notice) -> Any:
    """Convert one value to what strict JSON can hold, with a notice if that changes its type."""
    match value:
        case DateText() | date() | time():
            notice(AS_TEXT)
            return str(value)
        case None | int() | str():
            return value
        case float():
            if not math.isfinite(value):
                notice(_NOT_FINITE)
                return json.dumps(value)
            return value
        case bytes():
            notice(_AS_BASE64)
            return base64.b64encode(value).decode()
        case list() | tuple():
            return [_json_value(member, notice) for member in value]
        case dict():
            return {str(key): _json_value(member, notice) for key, member in value.items()}
    if hasattr(value, "tolist") and (plain := value.tolist()) is not value:  # NumPy's types
        return _json_value(plain, notice)
    notice(AS_TEXT)
    return str(value)


def json_text(value: Any) -> str:
    """Return a value as JSON with every digit of its numbers, even those that no float holds."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        pass
    match value:
        case Decimal():
            return str(value)
        case list() | tuple():
            return f"[{', '.join(map(json_text, value))}]"
        case dict():
            pairs = (f"{json_text(str(key))}: {json_text(inner)}" for key, inner in value.items())
            return f"{{{', '.join(pairs)}}}"
    return json_text(_json_value(value, ignore_notice))


def text_cells(values: Sequence[Any], notice: Notice) -> Sequence[str]:
    """Convert a column's values to text that can be encoded as UTF-8. None becomes empty."""
    if set(map(type, values)) != {str}:
        values = [value if type(value) is str else _output_text(value, notice) for value in values]
    if all(map(str.isascii, values)):
        return values
    escaped = [value.encode(errors="backslashreplace").decode() for value in values]
    if escaped != list(values):
        notice(_AS_ESCAPES)
    return escaped


def _output_text(value: Any, notice: Notice) -> str:
    """Return a value as the text of an output cell. Unlike `cell_text`, it is not normalized."""
    match value:
        case None:
            return ""
        case bool():
            return "true" if value else "false"
        case str() | int() | float() | Decimal() | date() | time():
            return str(value)
        case list() | tuple() | dict():
            notice(AS_JSON)
            return json_text(value)
    plain = _json_value(value, notice)
    if isinstance(plain, str):
        return plain
    return _output_text(plain, notice)
