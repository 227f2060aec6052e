"""How many cells a row of a CSV may have. Leaving out the last ones must be the file's habit."""

from collections import Counter
from collections.abc import Iterable, Iterator

from evalkit.errors import InputError
from evalkit.panel.sources.cells import cell_text
from evalkit.panel.sources.grid import Layout, extent, is_blank
from evalkit.panel.sources.table import Table, name_key
from evalkit.text import counted, one_line

QUOTING = 'put text that holds a separator, a line break or a " in quotes, and double each " in it'
# Mechanical Turk ends its header with these, for the requester to fill in.
REVIEW_COLUMNS = ["approve", "reject"]
# A shorter width that fewer rows share is likelier to come from a stray quote or line break.
HABIT_SHARE = 0.2

Rows = Iterable[tuple[int, list[str]]]


def fitted_rows(
    rows: Rows, layout: Layout, table: Table, separator: str
) -> Iterator[tuple[int, list[str]]]:
    """The rows, each padded to the width of the first."""
    start, header = layout.head[layout.start]
    named, titled = len(header), extent(header)
    full, least, unreviewed = _full_width(layout), _least_width(layout), _unreviewed_width(header)
    first_with_width: dict[int, int] = {}
    for number, cells in rows:
        if number > start and not is_blank(cells):
            width = len(cells)
            if least < titled:
                fits = least <= width <= named and is_blank(cells[titled:])
            else:
                fits = width == full and is_blank(cells[named:])
            if not fits:
                raise InputError(
                    f"{table.place(number)} has {counted(width, 'cell')} "
                    f"({one_line(separator.join(cells), 30)!r}) "
                    f"where line {start} has {named}; {QUOTING}"
                )
            if lacking := [at for at in table.positions if width <= at < titled]:
                raise InputError(
                    f"{table.place(number)} has {counted(width, 'cell')} and ends before the "
                    f"column {one_line(header[lacking[0]], 40)!r}: give each row that cell"
                )
            if width not in first_with_width and list(map(cell_text, cells)) != header:
                first_with_width[width] = number
            cells += [""] * (named - width)
        yield number, cells
    if (shortest := min(first_with_width, default=titled)) < titled:
        left_out = one_line(", ".join(header[shortest:titled]), 60)
        table.notes.append(f"Took the cells that rows leave out at their end as empty: {left_out}.")
        if shortest < min(unreviewed, longest := max(first_with_width)):
            table.warnings.append(
                f"{table.place(first_with_width[longest])} has {longest} cells and line "
                f"{first_with_width[shortest]} has {shortest}; if a text was cut in two, {QUOTING}"
            )


def _full_width(layout: Layout) -> int:
    """Rows may all end in a separator that the header lacks, or the other way round."""
    widths = {len(cells) for cells in layout.body}
    if len(widths) == 1 and len(layout.body) > 1 and min(widths) >= extent(layout.first_row):
        return min(widths)
    return len(layout.first_row)


def _least_width(layout: Layout) -> int:
    rows, widths = len(layout.body), Counter(map(len, layout.body))
    if not layout.has_header or min(widths, default=0) > len(layout.first_row):
        return len(layout.first_row)
    enough = min(rows, max(2, HABIT_SHARE * rows))
    habits = [width for width, count in widths.items() if width > 1 and count >= enough]
    return min([_unreviewed_width(layout.first_row), *habits])


def _unreviewed_width(header: list[str]) -> int:
    rest = extent(header) - len(REVIEW_COLUMNS)
    is_batch = rest > 1 and list(map(name_key, header[rest : extent(header)])) == REVIEW_COLUMNS
    return rest if is_batch else len(header)
