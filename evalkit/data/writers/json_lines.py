"""Writing JSON Lines. A source of JSON Lines keeps each line's own text."""

from collections.abc import Iterable
from typing import Any, BinaryIO

from evalkit.data.sources.table import JsonLine, Table
from evalkit.data.values import json_cells, json_text, unique_keys
from evalkit.data.writers.base import AddedColumns, Answer, TableWriter, for_each_answer

_LIKE_OURS = ("predicted_", "outcome", "confidence", "labelled_by")


class JsonLinesWriter(TableWriter):
    """Writes a table as one JSON object on each line."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._has_records = table.header is None
        self._rows_seen = 0

    def look_at(self, batch: Any) -> None:
        if self._has_records:
            # Records may have any number of keys, and only those that ours could repeat matter.
            keys = set().union(*batch)
            self._keys |= dict.fromkeys(k for k in keys if k.strip().lower().startswith(_LIKE_OURS))
            return
        if not self._rows_seen:
            unique_keys(self.names, self._warn)
        if not self.table.dialect:
            for values, notice in self._columns(batch, self._rows_seen):
                json_cells(values, notice)
        self._rows_seen += len(batch)

    def write(self, file: BinaryIO, added: AddedColumns) -> None:
        keys = unique_keys(self.names, self._warn)
        first_row = 0

        def members(answer: Answer) -> str:
            cells = json_cells(answer, lambda _: None)
            return json_text(dict(zip(added.names, cells, strict=True)))[1:]

        for batch, answers in added.batches:
            records: Iterable[dict[str, Any]] = batch
            if not self._has_records:
                columns = [json_cells(*column) for column in self._columns(batch, first_row)]
                records = (dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True))
            lines = map(_line, records, for_each_answer(members, answers))
            # Half a surrogate pair can only be written as an escape, which JSON reads back.
            file.write("".join(lines).encode(errors="backslashreplace"))
            first_row += len(answers)


def _line(record: dict[str, Any], members: str) -> str:
    """Return a record's line, with `members` in place of its closing brace."""
    text = record.text.rstrip() if isinstance(record, JsonLine) else json_text(record)
    return f"{text[:-1]}{', ' if record else ''}{members}\n"
