"""The base class of all writers, and the writers of CSV, TSV and JSON Lines.

Each writes a queue's rows unchanged, followed by the columns that a job adds.
"""

import codecs
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, BinaryIO

from evalkit.data.sources.table import (
    DelimitedRow,
    JsonLine,
    Notice,
    Table,
    cell_text,
    ignore_notice,
    json_cells,
    json_text,
    text_cells,
    unique_keys,
)
from evalkit.errors import InputError
from evalkit.text import escape_formula, one_line, unique_name

Answer = tuple[Any, ...]  # a row's added cells. Equal ones are usually the same object

# JSON records are too sparse for a table if their distinct keys exceed both of these limits.
_MAX_SPARSE_COLUMNS = 1000
_MAX_COLUMNS_PER_RECORD_KEY = 10  # times the keys of the widest record
_UNNAMED_INDEX = re.compile(r"__index_level_(\d+)__")

SEPARATORS = {".csv": ",", ".tsv": "\t"}
_BOTH_EMPTY = "missing values and empty texts are written alike"

_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")  # a signed number is not a formula
# Labels that a spreadsheet would evaluate: a formula, a function call or a link to another program.
# A word with a sign, such as +ve, does not match.
_ACTIVE_FORMULA = re.compile(r"^\s*=.|\w\(|[|\]].*!")
_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})

_ADDED_COLUMN_PREFIXES = ("predicted_", "outcome", "confidence", "labelled_by")


@dataclass(frozen=True)
class AddedColumns:
    """The columns that a job adds to its input."""

    names: list[str]
    every_answer: Iterable[Answer]  # for a format that must know their types beforehand
    batches: Iterable[tuple[Any, list[Answer]]]  # the source's batches, with their answers
    own_labels: Collection[str] = ()  # labels that the user chose, as opposed to a model's text


def _convert_answers(convert: Callable[[Answer], str], answers: list[Answer]) -> list[str]:
    """Convert a batch's answers to text, calling `convert` once for each distinct object."""
    distinct = dict(zip(map(id, answers), answers, strict=True))
    converted = {key: convert(answer) for key, answer in distinct.items()}
    return [converted[id(answer)] for answer in answers]


def without_formula(cell: Any, own_labels: Collection[str]) -> Any:
    """Return a cell for a delimited file, escaped if it is text that could be a formula."""
    if not isinstance(cell, str) or _NUMBER.fullmatch(cell):
        return cell
    if cell in own_labels and not _ACTIVE_FORMULA.search(cell):
        return cell
    return escape_formula(cell)


def index_range(index: dict[str, Any]) -> range:
    """Return the values of an index that pandas' metadata describes as a range."""
    return range(index["start"], index["stop"], index["step"])


class TableWriter:
    """Writes one table with added columns.

    First call `inspect_batch` with every batch, which completes `names` and `warnings`. Then call
    `write`.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        self._keys: dict[str, None] = {}  # of JSON records, in order of appearance
        self._max_record_keys = 0
        self._rows_seen = 0
        self._notices: dict[str, dict[str, None]] = {}  # each notice's column names
        self._other_warnings: dict[str, None] = {}

    def inspect_batch(self, batch: Any) -> None:
        """Check a batch, and record warnings of values that this format cannot hold unchanged."""
        raise NotImplementedError

    def write(self, file: BinaryIO, added: AddedColumns) -> None:
        """Write every row with its added cells."""
        raise NotImplementedError

    def with_cells(self, batch: Any, changes: Mapping[int, Mapping[str, Any]]) -> Any:
        """Return a batch with some cells replaced, which are given by row and by column name."""
        if self.table.arrow_schema is not None:
            import pyarrow

            for name in {name for cells in changes.values() for name in cells}:
                position = batch.schema.get_field_index(name)
                values = enumerate(batch.column(position).to_pylist())
                new = [changes.get(row, {}).get(name, value) for row, value in values]
                field = batch.schema.field(position)
                try:
                    batch = batch.set_column(position, field, pyarrow.array(new, field.type))
                except (pyarrow.ArrowException, TypeError):
                    raise InputError(
                        f"the column {name} is of the type {field.type}, which cannot hold every "
                        "label: label into a CSV with the same --journal, and review that"
                    ) from None
            return batch
        batch = list(batch)
        for row, cells in changes.items():
            if self.table.header is None:
                batch[row] = {**batch[row], **cells}
            else:
                named = zip(self.table.header, batch[row], strict=True)
                batch[row] = self._row_of([cells.get(name, cell) for name, cell in named])
        return batch

    def _row_of(self, cells: list[Any]) -> Sequence[Any]:
        """Return cells as a row of the source would hold them."""
        return cells

    @property
    def warnings(self) -> list[str]:
        """The warnings about columns whose values or name will not be written unchanged."""
        warnings = list(self._other_warnings)
        for notice, names in self._notices.items():
            noun = "columns" if len(names) > 1 else "column"
            listing = ", ".join(one_line(name) or repr(name) for name in names)
            warnings.append(f"in the {noun} {listing}, {notice}")
        return warnings

    @property
    def names(self) -> list[str]:
        """The names of the source's columns, as it stores them."""
        table = self.table
        if table.arrow_schema is not None:
            return self._arrow_names
        if table.header is None:
            return list(self._keys)
        stored = table.header_rows[0] if table.header_rows else table.header
        return [name if isinstance(name, str) else cell_text(name) for name in stored]

    def _warn(self, warning: str) -> None:
        self._other_warnings[warning] = None

    def _notice_for(self, name: str) -> Notice:
        """Return a callback that records notices about the named column."""
        return lambda notice: self._notices.setdefault(notice, {}).setdefault(name)

    def _python_columns(self, batch: Any, first_row: int) -> Iterator[tuple[Sequence[Any], Notice]]:
        """Yield each of a batch's columns as Python values, with the callback for its notices."""
        table = self.table
        if table.header is None:
            self._add_keys(batch)
        notices = map(self._notice_for, self.names)
        if table.arrow_schema is not None:
            from evalkit.data.sources.parquet import python_values

            for column, notice in zip(batch.columns, notices, strict=False):
                yield python_values(column, notice), notice
            for index in self._range_indexes:
                rows = index_range(index)
                yield list(rows[first_row : first_row + len(batch)]), next(notices)
        elif table.header is None:
            for key, notice in zip(self._keys, notices, strict=True):
                yield [record.get(key) for record in batch], notice
        else:
            for cells, notice in zip(zip(*batch, strict=True), notices, strict=True):
                if table.blanks_are_missing:
                    yield [None if cell == "" else cell for cell in cells], notice
                else:
                    yield cells, notice

    def _add_keys(self, records: list[dict[str, Any]]) -> None:
        """Give each key of the records a column. Refuse records that hardly share their keys."""
        for record in records:
            self._keys |= dict.fromkeys(record)
        self._max_record_keys = max(self._max_record_keys, *map(len, records))
        if len(self._keys) > max(
            _MAX_SPARSE_COLUMNS, _MAX_COLUMNS_PER_RECORD_KEY * self._max_record_keys
        ):
            raise InputError(
                f"the records of {self.table.name} have over {_MAX_SPARSE_COLUMNS:,} different "
                "keys, and nearly every cell of a table would be empty: write .jsonl instead"
            )

    @cached_property
    def _range_indexes(self) -> list[dict[str, Any]]:
        """The index that pandas stored only as a range, unless it just counts rows from 0."""
        metadata = self.table.arrow_schema.pandas_metadata or {}
        ranges = [index for index in metadata.get("index_columns", ()) if isinstance(index, dict)]
        return [
            index
            for index in ranges
            if (index["name"], index["start"], index["step"]) != (None, 0, 1)
            and len(index_range(index)) == self.table.stored_rows
        ]

    @cached_property
    def _arrow_names(self) -> list[str]:
        """The names of an Arrow source's columns and index, for a format without metadata."""
        names = list(self.table.arrow_schema.names)
        names += [str(index["name"] or "__index_level_0__") for index in self._range_indexes]
        taken = {name.casefold() for name in names}
        return [unique_name("index", taken) if _UNNAMED_INDEX.fullmatch(n) else n for n in names]


class DelimitedWriter(TableWriter):
    """Writes a table as CSV or TSV, in UTF-8."""

    def __init__(self, table: Table, suffix: str) -> None:
        super().__init__(table)
        self._separator = SEPARATORS[suffix]
        self._empties_seen: set[tuple[int, str | None]] = set()  # by column: None, "" or both
        dialect = table.dialect
        if dialect and len(table.header or ()) > 1:
            is_csv = suffix == ".csv" and (dialect.suffix == ".csv" or dialect.separator == ";")
            if is_csv:
                self._separator = dialect.separator
        self._keeps_text = bool(dialect and dialect.separator == self._separator)
        self._quote = dialect.quote if dialect and self._keeps_text else '"'

    def inspect_batch(self, batch: Any) -> None:
        if not self.table.dialect:
            for position, (values, notice) in enumerate(
                self._python_columns(batch, self._rows_seen)
            ):
                text_cells(values, notice)
                self._check_empty_cells(position, values, notice)
            self._rows_seen += len(batch)

    def _check_empty_cells(self, position: int, values: Sequence[Any], notice: Notice) -> None:
        """Give a notice once a column has had both missing values and empty texts."""
        self._empties_seen.update((position, empty) for empty in (None, "") if empty in values)
        if {(position, None), (position, "")} <= self._empties_seen:
            notice(_BOTH_EMPTY)

    def write(self, file: BinaryIO, added: AddedColumns) -> None:
        dialect = self.table.dialect
        first_row = 0
        if dialect and dialect.needs_bom:
            file.write(codecs.BOM_UTF8)
        if dialect and self._keeps_text:
            file.write(dialect.first_line.encode())
        file.write("".join(self._header_lines(added.names)).encode(errors="backslashreplace"))
        for batch, answers in added.batches:
            if self._keeps_text:
                rows: Iterable[str] = map(self._stored_text, batch)
            else:
                columns = [text_cells(*column) for column in self._python_columns(batch, first_row)]
                rows = map(self._join_cells, zip(*columns, strict=True))
            endings = _convert_answers(partial(self._added_text, added.own_labels), answers)
            file.write("".join(map(str.__add__, rows, endings)).encode())
            first_row += len(answers)

    def _header_lines(self, added: list[str]) -> Iterator[str]:
        """Yield the header's lines. In a Qualtrics export, our columns get a question and an id."""
        for position, row in enumerate(self.table.header_rows or [self.names]):
            names = added
            if position > 0 and "ImportId" in str(row[0]):
                names = [json.dumps({"ImportId": name}) for name in added]
            if self._keeps_text and isinstance(row, DelimitedRow):
                text = self._stored_text(row)
            else:
                cells = self.names if position == 0 else row
                text = self._join_cells(text_cells(cells, self._warn))
            yield text + self._row_ending(names)

    @cached_property
    def _line_end(self) -> str:
        header = next(iter(self.table.header_rows), None)
        ends_in_lf = isinstance(header, DelimitedRow) and not header.text.endswith("\r\n")
        return "\n" if ends_in_lf else "\r\n"

    @cached_property
    def _width(self) -> int:
        return len(self.names)

    def _stored_text(self, row: DelimitedRow) -> str:
        """Return a row's own text without its line end, with as many cells as the header has."""
        text = row.text.rstrip("\r\n")
        missing = self._width - row.width
        if missing < 0:
            return text.rsplit(self._separator, -missing)[0]
        return text + self._separator * missing

    def _added_text(self, own_labels: Collection[str], answer: Answer) -> str:
        """Return the text that follows a row's own cells, with any formula escaped."""
        shown = [without_formula(cell, own_labels) for cell in answer]
        return self._row_ending(text_cells(shown, ignore_notice))

    def _row_ending(self, cells: Sequence[str]) -> str:
        return self._join_cells(["", *cells]) + self._line_end

    def _row_of(self, cells: list[Any]) -> Sequence[Any]:
        row = DelimitedRow(text_cells(cells, ignore_notice))
        row.text = self._join_cells(row)
        row.width = len(row)
        return row

    def _join_cells(self, cells: Sequence[str]) -> str:
        return self._separator.join(map(self._quoted, cells))

    def _quoted(self, cell: str) -> str:
        """Quote a cell if it needs it. In a file without quoting, escape tabs and line breaks."""
        if not (quote := self._quote):
            return cell.translate(_ESCAPES)
        if quote in cell or self._separator in cell or "\n" in cell or "\r" in cell:
            return quote + cell.replace(quote, 2 * quote) + quote
        return cell


class JsonLinesWriter(TableWriter):
    """Writes a table as one JSON object on each line."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._has_records = table.header is None

    def inspect_batch(self, batch: Any) -> None:
        if self._has_records:
            # Records may have any number of keys, so keep only those that added columns may repeat.
            keys = set().union(*batch)
            self._keys |= dict.fromkeys(
                k for k in keys if k.strip().lower().startswith(_ADDED_COLUMN_PREFIXES)
            )
            return
        # These conversions are made now only for their warnings.
        if not self._rows_seen:
            unique_keys(self.names, self._warn)
        has_typed_cells = not self.table.dialect
        if has_typed_cells:
            for values, notice in self._python_columns(batch, self._rows_seen):
                json_cells(values, notice)
        self._rows_seen += len(batch)

    def write(self, file: BinaryIO, added: AddedColumns) -> None:
        keys = unique_keys(self.names, self._warn)
        first_row = 0

        def members(answer: Answer) -> str:
            cells = json_cells(answer, ignore_notice)
            return json_text(dict(zip(added.names, cells, strict=True)))[1:]

        for batch, answers in added.batches:
            records: Iterable[dict[str, Any]] = batch
            if not self._has_records:
                columns = [json_cells(*column) for column in self._python_columns(batch, first_row)]
                records = (dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True))
            lines = map(_json_line, records, _convert_answers(members, answers))
            # Half a surrogate pair can only be written as an escape, which JSON reads back.
            file.write("".join(lines).encode(errors="backslashreplace"))
            first_row += len(answers)


def _json_line(record: dict[str, Any], members: str) -> str:
    """Return a record's line, with `members` in place of its closing brace."""
    text = record.text.rstrip() if isinstance(record, JsonLine) else json_text(record)
    if not record or members == "}":
        return f"{text[:-1]}{members}\n"
    return f"{text[:-1]}, {members}\n"
