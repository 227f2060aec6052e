"""Finding the table in a grid of cells: below any title, with or without a header."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median

from evalkit.data.sources.cells import cell_text
from evalkit.data.sources.table import NumberedRow, Table, Wanted, is_position
from evalkit.errors import InputError
from evalkit.task.label_text import label_key
from evalkit.text import counted, one_line

HEAD_ROWS = 500
MAX_TITLE_ROWS = 30

TextRow = tuple[int, list[str]]  # a row's number and its cells


@dataclass(frozen=True)
class Layout:
    """The position of a table within the first rows of a grid."""

    head: list[TextRow]  # the first rows that are not blank
    start: int  # the index in `head` of the table's first row
    has_header: bool
    found: bool  # whether the header has every wanted name

    @property
    def first_row(self) -> list[str]:
        """Return the table's first row, which is its header if it has one."""
        return self.head[self.start][1]

    @property
    def body(self) -> list[list[str]]:
        """Return the data rows that are in `head`."""
        first = self.start + 1 if self.has_header else self.start
        return [cells for _, cells in self.head[first:]]


def is_blank(cells: Sequence[object]) -> bool:
    """Return whether every cell is empty or whitespace."""
    return not any(not isinstance(cell, str) or cell.strip() for cell in cells)


def extent(cells: Sequence[str]) -> int:
    """Return the number of cells up to the last that is not blank."""
    return max((position + 1 for position, cell in enumerate(cells) if cell.strip()), default=0)


def find_layout(rows: Iterable[NumberedRow], wanted: Wanted) -> Layout | None:
    """Find where the table starts and whether it has a header. Return None for an empty grid."""
    filled = ((number, cells) for number, cells in rows if not is_blank(cells))
    head = [(number, list(map(cell_text, cells))) for number, cells in islice(filled, HEAD_ROWS)]
    if not head:
        return None
    if not wanted.header:
        return Layout(head, 0, has_header=False, found=True)
    top = [cells for _, cells in head[: MAX_TITLE_ROWS + 1]]
    half_width = median(extent(cells) for _, cells in head) / 2
    is_title = [extent(cells) <= half_width for cells in top]
    if names := wanted.names:
        matched = [len(names & set(map(label_key, cells))) for cells in top]
        start = min(range(len(top)), key=lambda row: (-matched[row], is_title[row]))
        return Layout(head, start, has_header=True, found=matched[start] == len(names))
    start = 0 if all(is_title) else is_title.index(False)
    return _layout_by_position(head, start, wanted)


def _layout_by_position(head: list[TextRow], start: int, wanted: Wanted) -> Layout:
    def cell(row: int, column: str) -> str:
        return "".join(head[row][1][int(column) : int(column) + 1])

    first, text = head[start][1], wanted.columns[0]
    if set(wanted.columns) <= set(first):
        return Layout(head, start, has_header=True, found=True)
    if not cell(start, text):  # an unnamed text column: the header ends where the texts begin
        texts = (row for row in range(start, len(head)) if cell(row, text))
        return Layout(head, next(texts, start + 1) - 1, has_header=True, found=True)
    label = wanted.label
    is_data = label is not None and any(
        label_key(cell(row, label)) == label_key(cell(start, label)) != "" and head[row][1] != first
        for row in range(start + 1, len(head))
    )
    return Layout(head, start, has_header=not is_data, found=True)


def fill(table: Table, layout: Layout, rows: Iterable[NumberedRow], wanted: Wanted) -> Table:
    """Give the table the wanted columns of the grid's rows, and note what was left out."""
    number, first = layout.head[layout.start]
    if not wanted.header and not all(map(is_position, wanted.columns)):
        raise InputError("with --no-header, give each column by its position, counted from 0")
    table.choose(first if layout.has_header else [""] * len(first), wanted)
    if above := [cells for _, cells in layout.head[: layout.start]]:
        may_be_data = any(sum(map(bool, cells)) >= sum(map(bool, first)) for cells in above)
        shown = one_line(" / ".join(" ".join(cells) for cells in above), 60)
        (table.warnings if may_be_data else table.notes).append(
            f"Left out {counted(len(above), 'row')} above the table, which starts at "
            f"{table.unit} {number}: {shown}"
        )
    if wanted.header and not layout.has_header:
        table.notes.append(f"Took {table.unit} {number} as data, not a header: its label recurs.")
    elif wanted.header and not wanted.names:
        table.notes.append(
            f"Took {table.unit} {number} as the header "
            f"({one_line(', '.join(table.columns), 60)}); if it is data, add --no-header."
        )
    table.rows = _body(table, layout, rows, wanted)
    return table


def _body(
    table: Table, layout: Layout, rows: Iterable[NumberedRow], wanted: Wanted
) -> Iterator[NumberedRow]:
    start = layout.head[layout.start][0]
    header: Sequence[object] | None = None
    # In a table of one column, an empty cell is a row with no text.
    keeps_blanks = wanted.whole and len(layout.first_row) == 1
    blank = repeated = 0
    for number, cells in rows:
        if number < start:
            continue
        if number == start and layout.has_header:
            header = cells
        elif is_blank(cells) and not (cells and keeps_blanks):
            blank += 1
        elif cells == header and len(cells) > 1:  # as in files joined end to end
            repeated += 1
        else:
            yield number, table.picked(cells)
    for count, kind in ((blank, "blank row"), (repeated, "repeated header")):
        if count:
            table.notes.append(f"Left out {counted(count, kind)}.")
