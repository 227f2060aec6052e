"""Find the table in a grid of cells, for workbooks and delimited text, and read workbooks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from evalkit.data.sources.table import (
    BATCH_BYTES,
    NumberedRow,
    SourceFile,
    Table,
    Wanted,
    cell_text,
    is_position,
    position_of,
)
from evalkit.errors import InputError
from evalkit.task.answers import label_key
from evalkit.text import counted, one_line

_MAX_HEAD_ROWS = 500
_MAX_TITLE_ROWS = 30
_MIN_HEAD_ROWS = 5
_IMPORT_ID = re.compile(r"""\{\s*["']ImportId["']\s*:""")
_RESPONDENT_ID_HEADERS = {(name, "") for name in ("respondent id", "respondent_id", "respondentid")}

TextRow = tuple[int, list[str]]  # a row's number and its cells


@dataclass(frozen=True)
class Layout:
    """The position of a table within the first rows of a grid."""

    head: list[TextRow]  # the first rows that are not blank
    start: int  # the index in `head` of the table's first row
    has_header: bool
    has_wanted_names: bool  # whether the header has every wanted name

    @property
    def first_row(self) -> list[str]:
        """Return the table's first row, which is its header if it has one."""
        return self.head[self.start][1]

    @property
    def first_number(self) -> int:
        """Return the line or row number of the table's first row."""
        return self.head[self.start][0]

    @property
    def header_height(self) -> int:
        """Return how many rows the header has.

        Qualtrics adds one of questions, and one of ids. SurveyMonkey adds one of answer types.
        """
        if not self.has_header:
            return 0
        below = [cells for _, cells in self.head[self.start + 1 : self.start + 3]]
        for count, cells in enumerate(below, 2):
            if all(_IMPORT_ID.match(cell) for cell in cells if cell):
                return count
        second = [label_key(cell) for cell in below[0]] if below else []
        pairs = set(zip(map(label_key, self.first_row), [*second, ""], strict=False))
        is_surveymonkey = "open-ended response" in second or (
            "response" in second and not _RESPONDENT_ID_HEADERS.isdisjoint(pairs)
        )
        is_qualtrics_workbook = ("responseid", "response id") in pairs  # it has no row of ids
        return 2 if is_surveymonkey or is_qualtrics_workbook else 1

    @property
    def body(self) -> list[list[str]]:
        """Return the data rows that are in `head`."""
        return [cells for _, cells in self.head[self.start + self.header_height :]]


def is_blank(cells: Sequence[object]) -> bool:
    """Return whether every cell is empty or whitespace."""
    for cell in cells:  # noqa: SIM110, as every row comes here and a generator takes twice as long
        if not isinstance(cell, str) or (cell and not cell.isspace()):
            return False
    return True


def used_width(cells: Sequence[str]) -> int:
    """Return the number of cells up to the last that is not blank."""
    return max((position + 1 for position, cell in enumerate(cells) if cell.strip()), default=0)


def find_layout(rows: Iterable[NumberedRow], wanted: Wanted) -> Layout | None:
    """Find where the table starts and whether it has a header. Return None for an empty grid."""
    if not (head := _read_head(rows)):
        return None
    if not wanted.header:
        return Layout(head, 0, has_header=False, has_wanted_names=True)
    top = [cells for _, cells in head[: _MAX_TITLE_ROWS + 1]]
    half_width = median(used_width(cells) for _, cells in head) / 2
    is_title = [used_width(cells) <= half_width for cells in top]
    if names := wanted.names:
        matched = [len(names & set(map(label_key, cells))) for cells in top]
        start = min(range(len(top)), key=lambda row: (-matched[row], is_title[row]))
        return Layout(head, start, has_header=True, has_wanted_names=matched[start] == len(names))
    start = 0 if all(is_title) else is_title.index(False)
    return _layout_by_position(head, start, wanted)


def _read_head(rows: Iterable[NumberedRow]) -> list[TextRow]:
    """Return the first rows that are not blank, as text: fewer of them if they are large."""
    head = list[TextRow]()
    size = 0
    for number, cells in islice((row for row in rows if not is_blank(row[1])), _MAX_HEAD_ROWS):
        texts = list(map(cell_text, cells))
        head.append((number, texts))
        size += sum(map(len, texts))
        if size > BATCH_BYTES and len(head) >= _MIN_HEAD_ROWS:
            break
    return head


def _layout_by_position(head: list[TextRow], start: int, wanted: Wanted) -> Layout:
    """Decide whether a table has a header, when its columns are all given by position.

    The first row counts as data if its label recurs in a later row.
    """

    def cell(row: int, column: str) -> str:
        return "".join(head[row][1][int(column) : int(column) + 1])

    first = head[start][1]
    text = wanted.columns[0]
    if set(wanted.columns) <= set(first):
        return Layout(head, start, has_header=True, has_wanted_names=True)
    if not cell(start, text):  # an unnamed text column: the header ends where the texts begin
        texts = (row for row in range(start, len(head)) if cell(row, text))
        return Layout(head, next(texts, start + 1) - 1, has_header=True, has_wanted_names=True)
    label = wanted.label
    is_data = label is not None and any(
        label_key(cell(row, label)) == label_key(cell(start, label)) != "" and head[row][1] != first
        for row in range(start + 1, len(head))
    )
    return Layout(head, start, has_header=not is_data, has_wanted_names=True)


def fill_from_grid(
    table: Table, layout: Layout, rows: Iterable[NumberedRow], wanted: Wanted
) -> Table:
    """Give the table the wanted columns of the grid's rows, and note what was left out."""
    number, first = layout.head[layout.start]
    if not wanted.header and not all(map(is_position, wanted.columns)):
        raise InputError("with --no-header, give each column by its position, counted from 0")
    names = first if layout.has_header else [""] * len(first)
    table.choose(names, wanted)
    if above := [cells for _, cells in layout.head[: layout.start]]:
        may_be_data = any(sum(map(bool, cells)) >= sum(map(bool, first)) for cells in above)
        shown = one_line(" / ".join(" ".join(cells) for cells in above), 60)
        message = (
            f"Left out {counted(len(above), 'row')} above the table, which starts at "
            f"{table.unit} {number}: {shown}"
        )
        if may_be_data:
            table.warnings.append(message)
        else:
            table.notes.append(message)
    if wanted.header and not layout.has_header:
        table.notes.append(f"Took {table.unit} {number} as data, not a header: its label recurs.")
    elif wanted.header and not wanted.names:
        table.notes.append(
            f"Took {table.unit} {number} as the header "
            f"({one_line(', '.join(table.columns), 60)}); if it is data, add --no-header."
        )
    if (further := layout.header_height - 1) > 0:
        table.notes.append(
            f"Took {counted(further, 'more row')} as the header, as survey tools export it."
        )
    table.rows = _data_rows(table, layout, rows, wanted)
    return table


def _data_rows(
    table: Table, layout: Layout, rows: Iterable[NumberedRow], wanted: Wanted
) -> Iterator[NumberedRow]:
    """Yield the data rows, leaving out titles, the header, its repeats and blank rows."""
    start = layout.first_number
    header_rows = table.header_rows
    header_numbers = {n for n, _ in layout.head[layout.start : layout.start + layout.header_height]}
    # In a table of one column, an empty cell is a row with no text.
    keeps_blanks = wanted.whole and len(layout.first_row) == 1
    blank = 0
    repeated = 0
    for number, cells in rows:
        if number < start:
            continue
        if number in header_numbers:
            header_rows.append(cells)
        elif is_blank(cells) and not (cells and keeps_blanks):
            blank += 1
        elif cells in header_rows and len(cells) > 1:  # as in files joined end to end
            repeated += 1
        else:
            yield number, table.wanted_cells(cells)
    for count, kind in ((blank, "blank row"), (repeated, "repeated header")):
        if count:
            table.notes.append(f"Left out {counted(count, kind)}.")


def read_spreadsheet(file: SourceFile, sheet: str | None, wanted: Wanted) -> Table:
    """Read the given sheet, or else the first visible one that has the wanted columns."""
    try:
        with CalamineWorkbook.from_path(file.path) as workbook:
            names = _sheets_to_read(workbook, sheet, file)
            sheets = [workbook.get_sheet_by_name(name) for name in names]
    except CalamineError as error:
        raise InputError(f"{file.name} cannot be read as a workbook: {error}") from None
    tables: list[tuple[CalamineSheet, Layout]] = [
        (candidate, layout)
        for candidate in sheets
        if (layout := find_layout(_sheet_rows(candidate), wanted))
    ]
    if not tables:
        if sheet:
            raise InputError(f"{file.name} is empty in sheet {sheet!r}")
        raise InputError(f"{file.name} is empty")
    fitting = [(candidate, layout) for candidate, layout in tables if layout.has_wanted_names]
    if fitting:
        chosen, layout = fitting[0]
    else:
        chosen, layout = max(tables, key=lambda pair: pair[0].height)
    table = Table(file.name, "row", blanks_are_missing=True)
    if len(workbook.sheet_names) > 1:
        table.name += f" (sheet {chosen.name})"
    if others := [candidate.name for candidate, _ in fitting[1:]]:
        table.warnings.append(
            f"read only the sheet {chosen.name}, not {', '.join(others)}; --sheet chooses another"
        )
    return fill_from_grid(table, layout, _sheet_rows(chosen), wanted)


def _sheets_to_read(workbook: CalamineWorkbook, sheet: str | None, file: SourceFile) -> list[str]:
    """Return the chosen sheet, or else every visible worksheet."""
    if sheet is not None:
        return [workbook.sheet_names[position_of(sheet, workbook.sheet_names, file.name, "sheet")]]
    return [
        metadata.name
        for metadata in workbook.sheets_metadata
        if metadata.typ == SheetTypeEnum.WorkSheet and metadata.visible == SheetVisibleEnum.Visible
    ]


def _sheet_rows(sheet: CalamineSheet) -> Iterator[NumberedRow]:
    """Yield rows from column A on, repeating a vertically merged cell in each row that it spans."""
    if sheet.start is None:
        return
    merged: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        merged[top].append((column, bottom))
    margin: list[object] = [""] * sheet.start[1]
    spanning: list[tuple[int, int, object]] = []
    for index, values in enumerate(sheet.iter_rows()):
        cells = [*margin, *map(_int_if_whole, values)]
        spanning = [span for span in spanning if index <= span[1]]
        for column, _, value in spanning:
            cells[column] = value
        for column, bottom in merged.get(index, ()):
            if column < len(cells):
                spanning.append((column, bottom, cells[column]))
        yield index + 1, cells


def _int_if_whole(value: object) -> object:
    """Convert a whole float to an integer, since a workbook stores every number as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
