"""Write a queue's rows as an Excel workbook. Text stays text, and never becomes a formula."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime
from typing import Any, BinaryIO

import xlsxwriter

from evalkit.data.sources.table import AS_TEXT, DateText, Notice, ignore_notice, text_cells
from evalkit.data.writers.text import AddedColumns, TableWriter
from evalkit.errors import InputError

MAX_CELL_CHARS = 32_767
_MAX_ROWS = 1_048_575  # under the header
_MAX_COLUMNS = 16_000
_MAX_EXACT_NUMBER = 10**15
_FIRST_YEAR = 1901  # Excel's calendar is wrong before March 1900


@contextmanager
def new_workbook(file: BinaryIO) -> Iterator[Any]:
    """Yield a workbook whose rows must be written in order, so that it holds one at a time."""
    options = {"constant_memory": True, "use_zip64": True, "default_date_format": "yyyy-mm-dd"}
    with xlsxwriter.Workbook(file, options) as workbook:
        yield workbook


def _as_date_if_one(value: Any) -> Any:
    """Return a date or a timestamp that Arrow gave as text as Python's type, if it has one."""
    if isinstance(value, DateText):
        for kind in (date, datetime):
            with suppress(ValueError):
                return kind.fromisoformat(value)
    return value


def _workbook_cells(values: Sequence[Any], notice: Notice) -> list[Any]:
    """Convert a column's values to those that a workbook can hold, with a notice of each change."""
    cells = []
    for value in map(_as_date_if_one, values):
        if isinstance(value, int | float):
            is_kept = abs(value) < (math.inf if isinstance(value, float) else _MAX_EXACT_NUMBER)
        else:
            is_naive = isinstance(value, date) and not getattr(value, "tzinfo", None)
            is_kept = value is None or (is_naive and value.year >= _FIRST_YEAR)
        if not is_kept and not isinstance(value, str | list | tuple | dict):
            notice(AS_TEXT)
        cells.append(value if is_kept else text_cells([value], notice)[0])
    return cells


class WorkbookWriter(TableWriter):
    """Writes a table as the one sheet of an .xlsx file."""

    def inspect_batch(self, batch: Any) -> None:
        for values, notice in self._python_columns(batch, self._rows_seen):
            lengths = (len(c) for c in _workbook_cells(values, notice) if isinstance(c, str))
            if max(lengths, default=0) > MAX_CELL_CHARS:
                raise self._too_large(f"a cell of over {MAX_CELL_CHARS:,} characters")
        self._rows_seen += len(batch)
        if self._rows_seen > _MAX_ROWS:
            raise self._too_large(f"over {_MAX_ROWS:,} rows")
        if len(self.names) > _MAX_COLUMNS:
            raise self._too_large(f"over {_MAX_COLUMNS:,} columns")

    def write(self, file: BinaryIO, added: AddedColumns) -> None:
        with new_workbook(file) as workbook:
            sheet = workbook.add_worksheet()
            sheet.freeze_panes(1, 0)
            with_time = workbook.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
            for number, cells in enumerate(self._rows(added)):
                for column, cell in enumerate(cells):
                    if isinstance(cell, str) and cell:
                        sheet.write_string(number, column, cell[:MAX_CELL_CHARS])
                    elif isinstance(cell, datetime):
                        sheet.write_datetime(number, column, cell, with_time)
                    else:
                        sheet.write(number, column, cell)

    def _rows(self, added: AddedColumns) -> Iterator[Sequence[Any]]:
        """Yield the header, and then each row's cells."""
        yield [*text_cells(self.names, self._warn), *added.names]
        first_row = 0
        for batch, answers in added.batches:
            columns = [_workbook_cells(*each) for each in self._python_columns(batch, first_row)]
            columns += [_workbook_cells(each, ignore_notice) for each in zip(*answers, strict=True)]
            yield from zip(*columns, strict=True)
            first_row += len(answers)

    def _too_large(self, what: str) -> InputError:
        return InputError(
            f"{self.table.name} has {what}, which a workbook cannot hold: write .csv or .parquet"
        )
