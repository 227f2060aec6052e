"""The sheet that a reviewer fills in: write it as CSV or Excel, and read it back."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from evalkit.data.labels import typed_label
from evalkit.data.queue import Queue, QueueSource, named_cells
from evalkit.data.sources.table import cell_text, is_position, name_key
from evalkit.errors import InputError
from evalkit.task.answers import Field
from evalkit.task.rubric import descriptions_in, instruction_in
from evalkit.text import escape_formula, one_line, printable, unique_name
from evalkit.verbs.label.corrections import LabelledFile, LabelledRow

SHEET_SUFFIXES = (".xlsx", ".csv")
_ROW = "row"
_SHOWN = "model_label"  # filled only on rows that were drawn for being unsure
_MAX_SHOWN_CHARS = 30_000
_TEXT_WIDTH = 110  # characters, for all text columns together
_LABEL_WIDTH = 26
_LINE_POINTS = 15
_MAX_ROW_POINTS = 405
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")  # which autocorrect curls


def text_key(texts: Sequence[str]) -> str:
    """Return the part of a row's text that survives in a spreadsheet."""
    shown = ("".join(printable(text)[:_MAX_SHOWN_CHARS].split()) for text in texts)
    plain = (text.translate(_STRAIGHT_QUOTES).lstrip("'") for text in shown)
    return re.sub(r"\?+", "?", "\n".join(plain))


def lossy_key(texts: Sequence[str]) -> str:
    """Return `text_key` for a sheet that Excel saved as plain CSV, which lacks most characters."""
    return text_key([text.encode("cp1252", "replace").decode("cp1252") for text in texts])


class CheckedRow(NamedTuple):
    """A row of a sheet that has come back."""

    place: str  # in the sheet, for a message
    position: int  # in the labelled file when it was drawn, from 0
    key: str  # of its text
    labels: dict[str, str]  # by field; empty if it was not checked
    is_marked_unsure: bool


@dataclass(frozen=True)
class Sheet:
    """The columns of a labelled file's sheets."""

    text_names: list[str]
    fields: list[Field]
    rubric: str

    @classmethod
    def of(cls, labelled: LabelledFile) -> "Sheet":
        """Return the layout for a labelled file. A text column keeps its name, if that is free."""
        written = labelled.written
        taken = {_ROW, _SHOWN, "checked_label"}
        names = [
            unique_name(field if is_position(column) or written.has_requests else column, taken)
            for field, column in written.text_columns.items()
        ]
        return cls(names, labelled.fields, written.task.rubric)

    @property
    def checked_names(self) -> list[str]:
        """The columns that the reviewer fills in."""
        if len(self.fields) == 1:
            return ["checked_label"]
        return [f"checked_{field.path}" for field in self.fields]

    def cells(self, random: list[LabelledRow], unsure: list[LabelledRow]) -> list[list[Any]]:
        """Return the header and the rows. Random rows do not show the model's label."""
        blanks = [""] * len(self.fields)
        header = [_ROW, *self.text_names, *self.checked_names, _SHOWN]
        rows: list[list[Any]] = [header]
        for number, row in enumerate([*random, *unsure]):
            texts = (printable(text)[:_MAX_SHOWN_CHARS] for text in row.texts)
            shown = "" if number < len(random) else ", ".join(filter(None, row.labels))
            rows.append([row.position + 1, *texts, *blanks, shown])
        return rows if unsure else [row[:-1] for row in rows]

    def write(self, file: BinaryIO, suffix: str, rows: list[list[Any]]) -> None:
        """Write a sheet's cells, so that no text can be taken for a formula."""
        if suffix == ".xlsx":
            self._write_workbook(file, rows)
            return
        text = io.StringIO()
        for row in rows:
            csv.writer(text).writerow(escape_formula(str(cell)) for cell in row)
        file.write(text.getvalue().encode("utf-8-sig"))  # by which Excel knows the encoding

    def read(self, source: object, encoding: str | None) -> Iterator[CheckedRow]:
        """Yield a sheet's rows. Raises InputError for a row number or a label that is none."""
        columns = [_ROW, *self.text_names, *self.checked_names]
        queue = Queue(QueueSource(source=source, text=columns, encoding=encoding), columns)
        for batch in queue.first_pass():
            for index, (row, *cells) in enumerate(batch.texts):
                texts = cells[: len(self.text_names)]
                typed = dict(zip(self.fields, cells[len(texts) :], strict=True))
                if not row and not any(typed.values()):  # such as a note under the table
                    continue
                place = queue.table.place(batch.numbers[index])
                if not (
                    number := re.fullmatch(r"(\d+|\d{1,3}(?:[,.\s]\d{3})+)(?:[.,]0{1,2})?", row)
                ):
                    raise InputError(f"{place}: {one_line(row, 40)!r} is not the number of a row")
                position = int(re.sub(r"\D", "", number[1])) - 1
                try:
                    labels = {f.path: typed_label(f, cell) for f, cell in typed.items() if cell}
                except ValueError as error:
                    raise InputError(f"{place}, for row {position + 1}: {error}") from None
                named = named_cells(queue.table, batch, index)
                is_unsure = any(
                    name_key(name) == _SHOWN and cell_text(cell) for name, cell in named
                )
                yield CheckedRow(place, position, text_key(texts), labels, is_unsure)

    def _write_workbook(self, file: BinaryIO, rows: list[list[Any]]) -> None:
        """Write the rows with a drop-down of the labels, which a second sheet describes."""
        from evalkit.data.writers.workbook import new_workbook

        with new_workbook(file) as workbook:
            sheet = workbook.add_worksheet("review")
            wrapped = {"text_wrap": True, "valign": "top", "num_format": "@"}
            text_format = workbook.add_format(wrapped)
            heading = workbook.add_format({"bold": True, "bottom": 1})
            width = _TEXT_WIDTH // len(self.text_names)
            first_checked = 1 + len(self.text_names)
            sheet.set_column(0, 0, 9, workbook.add_format({"valign": "top", "align": "left"}))
            sheet.set_column(1, first_checked - 1, width, text_format)
            sheet.set_column(first_checked, len(rows[0]) - 1, _LABEL_WIDTH, text_format)
            sheet.freeze_panes(1, 0)
            sheet.autofilter(0, 0, len(rows) - 1, len(rows[0]) - 1)
            sheet.set_landscape()
            sheet.fit_to_pages(1, 0)
            for number, row in enumerate(rows):
                lines = max(
                    sum(len(line) // width + 1 for line in str(cell).split("\n")) for cell in row
                )
                sheet.set_row(number, min(lines * _LINE_POINTS + 4, _MAX_ROW_POINTS))
                for column, cell in enumerate(row):
                    if isinstance(cell, int):
                        sheet.write_number(number, column, cell)
                    elif cell:
                        sheet.write_string(number, column, cell, text_format if number else heading)
            guide = workbook.add_worksheet("labels")
            guide.set_column(0, 0, _LABEL_WIDTH, text_format)
            guide.set_column(1, 1, _TEXT_WIDTH, text_format)
            lines_of_guide = [("instruction", instruction_in(self.rubric))]
            described = descriptions_in(self.rubric, self.fields)
            for column, field in enumerate(self.fields, first_checked):
                how = "several, with commas between them, or none" if field.is_set else "one"
                lines_of_guide += [
                    ("", ""),
                    (rows[0][column], f"Give {how}. Leave a row empty to skip it."),
                ]
                first = len(lines_of_guide) + 1
                lines_of_guide += [
                    (label, described.get((field.path, label), "")) for label in field.choices or ()
                ]
                if field.choices:
                    source = f"=labels!$A${first}:$A${len(lines_of_guide)}"
                    rule = {"validate": "list", "source": source, "show_error": not field.is_set}
                    sheet.data_validation(1, column, len(rows) - 1, column, rule)
            for number, cells in enumerate(lines_of_guide):
                for column, cell in enumerate(cells):
                    guide.write_string(number, column, cell[:_MAX_SHOWN_CHARS], text_format)
