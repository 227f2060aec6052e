"""What the writers share: a source's batches as columns, and the warnings about their values."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

from evalkit.data.sources.cells import cell_text
from evalkit.data.sources.table import Table
from evalkit.data.values import Notice
from evalkit.errors import InputError
from evalkit.text import one_line, unique_name

Answer = tuple[Any, ...]  # a row's added cells. Equal ones are usually the same object

_MOST_SPARSE_COLUMNS = 1000
_SPARSE_FACTOR = 10
_UNNAMED_INDEX = re.compile(r"__index_level_(\d+)__")


@dataclass(frozen=True)
class AddedColumns:
    """The columns that a job adds to its input."""

    names: list[str]
    every_answer: Iterable[Answer]  # for a format that must know their types beforehand
    batches: Iterable[tuple[Any, list[Answer]]]  # each of the source's, with its rows' answers
    own_labels: Collection[str] = ()  # that the user chose, and the model did not write


def for_each_answer(convert: Callable[[Answer], str], answers: list[Answer]) -> list[str]:
    """Convert a batch's answers, and each only once where many rows share it."""
    distinct = dict(zip(map(id, answers), answers, strict=True))
    converted = {key: convert(answer) for key, answer in distinct.items()}
    return [converted[id(answer)] for answer in answers]


class TableWriter:
    """Writes one table. It must first be shown every batch, with `look_at`."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._keys: dict[str, None] = {}  # of JSON records, in order of appearance
        self._widest = 0
        self._notices: dict[str, dict[str, None]] = {}  # the columns that each is about
        self._other_warnings: dict[str, None] = {}

    def look_at(self, batch: Any) -> None:
        """Try a batch's values in this format, and note those that it cannot hold as they are."""
        raise NotImplementedError

    def write(self, file: BinaryIO, added: AddedColumns) -> None:
        """Write every row with its added cells."""
        raise NotImplementedError

    @property
    def warnings(self) -> list[str]:
        """Name each column whose values or name will not be written as they are."""
        about_values = [
            f"in the column{'s' if len(names) > 1 else ''} "
            f"{', '.join(one_line(name) or repr(name) for name in names)}, {notice}"
            for notice, names in self._notices.items()
        ]
        return [*self._other_warnings, *about_values]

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
        return lambda notice: self._notices.setdefault(notice, {}).setdefault(name)

    def _columns(self, batch: Any, first_row: int) -> Iterator[tuple[Sequence[Any], Notice]]:
        """Yield each of a batch's columns as Python values, with where to send notices about it."""
        table = self.table
        if table.header is None:
            self._add_keys(batch)
        notices = map(self._notice_for, self.names)
        if table.arrow_schema is not None:
            from evalkit.data.arrow_values import python_values

            for column, notice in zip(batch.columns, notices, strict=False):
                yield python_values(column, notice), notice
            for index in self._range_indexes:
                rows = range(index["start"], index["stop"], index["step"])
                yield list(rows[first_row : first_row + len(batch)]), next(notices)
        elif table.header is None:
            for key, notice in zip(self._keys, notices, strict=True):
                yield [record.get(key) for record in batch], notice
        else:
            for cells, notice in zip(zip(*batch, strict=True), notices, strict=True):
                blanked = (None if cell == "" else cell for cell in cells)
                yield list(blanked) if table.blanks_are_missing else cells, notice

    def _add_keys(self, records: list[dict[str, Any]]) -> None:
        """Give each key of the records a column. Refuse records that hardly share their keys."""
        for record in records:
            self._keys |= dict.fromkeys(record)
        self._widest = max(self._widest, *map(len, records))
        if len(self._keys) > max(_MOST_SPARSE_COLUMNS, _SPARSE_FACTOR * self._widest):
            raise InputError(
                f"the records of {self.table.name} have over {_MOST_SPARSE_COLUMNS:,} different "
                "keys, and nearly every cell of a table would be empty: write .jsonl instead"
            )

    @cached_property
    def _range_indexes(self) -> list[dict[str, Any]]:
        """The index that pandas stored only as a range, unless it just counts rows from 0."""
        described = self.table.arrow_schema.pandas_metadata or {}
        ranges = [index for index in described.get("index_columns", ()) if isinstance(index, dict)]
        return [
            index
            for index in ranges
            if (index["name"], index["start"], index["step"]) != (None, 0, 1)
            and len(range(index["start"], index["stop"], index["step"])) == self.table.stored_rows
        ]

    @cached_property
    def _arrow_names(self) -> list[str]:
        """The names of an Arrow source's columns and index, for a format without metadata."""
        names = list(self.table.arrow_schema.names)
        names += [str(index["name"] or "__index_level_0__") for index in self._range_indexes]
        taken = {name.casefold() for name in names}
        return [unique_name("index", taken) if _UNNAMED_INDEX.fullmatch(n) else n for n in names]
