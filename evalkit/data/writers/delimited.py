"""Writing CSV and TSV. A delimited source keeps its dialect, and each row keeps its own text."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, BinaryIO

from evalkit.data.sources.table import DelimitedRow, Table
from evalkit.data.values import EmptyCells, text_cells
from evalkit.data.writers.base import AddedColumns, Answer, TableWriter, for_each_answer
from evalkit.text import for_a_spreadsheet

SEPARATORS = {".csv": ",", ".tsv": "\t"}

_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")  # as a label, it is no formula
# What makes a label more than a word with a sign: a formula, a function, or another program's data.
_COMPUTES = re.compile(r"^\s*=.|\w\(|[|\]].*!")
_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})


class DelimitedWriter(TableWriter):
    """Writes a table as CSV or TSV, in UTF-8."""

    def __init__(self, table: Table, suffix: str) -> None:
        super().__init__(table)
        self._separator = SEPARATORS[suffix]
        self._empty_cells = EmptyCells()
        self._rows_seen = 0
        dialect = table.dialect
        if dialect and len(table.header or ()) > 1:
            is_csv = suffix == ".csv" and (dialect.suffix == ".csv" or dialect.separator == ";")
            self._separator = dialect.separator if is_csv else self._separator
        self._keeps_text = bool(dialect and dialect.separator == self._separator)
        self._quote = dialect.quote if dialect and self._keeps_text else '"'

    def look_at(self, batch: Any) -> None:
        if not self.table.dialect:
            for position, (values, notice) in enumerate(self._columns(batch, self._rows_seen)):
                text_cells(values, notice)
                self._empty_cells.look_at(position, values, notice)
            self._rows_seen += len(batch)

    def write(self, file: BinaryIO, added: AddedColumns) -> None:
        dialect = self.table.dialect
        first_row = 0
        if dialect and dialect.needs_a_mark:
            file.write(codecs.BOM_UTF8)
        if dialect and self._keeps_text:
            file.write(dialect.first_line.encode())
        file.write("".join(self._header(added.names)).encode(errors="backslashreplace"))
        as_given = {label for label in added.own_labels if not _COMPUTES.search(label)}
        for batch, answers in added.batches:
            if self._keeps_text:
                rows: Iterable[str] = map(self._stored_text, batch)
            else:
                columns = [text_cells(*column) for column in self._columns(batch, first_row)]
                rows = map(self._joined, zip(*columns, strict=True))
            endings = for_each_answer(partial(self._ending, as_given), answers)
            file.write("".join(map(str.__add__, rows, endings)).encode())
            first_row += len(answers)

    def _header(self, added: list[str]) -> Iterator[str]:
        """Yield the header's lines. In a Qualtrics export, our columns get a question and an id."""
        for position, row in enumerate(self.table.header_rows or [self.names]):
            is_of_ids = position and "ImportId" in str(row[0])
            names = [json.dumps({"ImportId": name}) for name in added] if is_of_ids else added
            if self._keeps_text and isinstance(row, DelimitedRow):
                text = self._stored_text(row)
            else:
                text = self._joined(text_cells(row if position else self.names, self._warn))
            yield f"{text}{self._separator}{self._joined(names)}{self._line_end}"

    @cached_property
    def _line_end(self) -> str:
        header = next(iter(self.table.header_rows), None)
        is_bare = isinstance(header, DelimitedRow) and not header.text.endswith("\r\n")
        return "\n" if is_bare else "\r\n"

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

    def _ending(self, as_given: set[str], answer: Answer) -> str:
        """Return what follows a row's own cells. A model's text is never left as a formula."""
        shown = [
            for_a_spreadsheet(cell)
            if isinstance(cell, str) and cell not in as_given and not _NUMBER.fullmatch(cell)
            else cell
            for cell in answer
        ]
        return self._separator + self._joined(text_cells(shown, lambda _: None)) + self._line_end

    def _joined(self, cells: Sequence[str]) -> str:
        return self._separator.join(map(self._quoted, cells))

    def _quoted(self, cell: str) -> str:
        if not (quote := self._quote):
            return cell.translate(_ESCAPES)
        if quote in cell or self._separator in cell or "\n" in cell or "\r" in cell:
            return quote + cell.replace(quote, 2 * quote) + quote
        return cell
