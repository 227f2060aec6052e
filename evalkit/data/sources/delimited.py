"""Read CSV and other delimited text, detecting its separator and quoting.

A row that does not fit the table is an error.
"""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from evalkit.data.sources.spreadsheet import (
    Layout,
    TextRow,
    fill_from_grid,
    find_layout,
    is_blank,
    used_width,
)
from evalkit.data.sources.table import (
    MAX_ITEM_CHARS,
    DelimitedRow,
    SourceFile,
    Table,
    TextDialect,
    Wanted,
    cell_text,
    name_key,
    read_lines,
)
from evalkit.errors import InputError
from evalkit.text import counted, one_line

_QUOTING_ADVICE = (
    'put text that holds a separator, a line break or a " in quotes, and double each " in it'
)
# Mechanical Turk ends its header with these, for the requester to fill in.
_MTURK_REVIEW_COLUMNS = ["approve", "reject"]
# A shorter width that fewer rows share is likelier to come from a stray quote or line break.
_MIN_SHORT_ROW_SHARE = 0.2

_DOUBLE_QUOTED = re.compile(r'"([^"]|"")*"?')  # a separator or a line break may have cut it short

# If two fit equally well the earlier wins. The comma is last, as prose is likeliest to contain it.
_SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}


def _padded_rows(
    rows: Iterable[TextRow], layout: Layout, table: Table, separator: str
) -> Iterator[TextRow]:
    """Yield the rows padded to the width of the first, and raise at one that does not fit."""
    start, header = layout.head[layout.start]
    header_width = len(header)
    named_width = used_width(header)
    full_width = _full_width(layout)
    min_width = _min_width(layout)
    unreviewed_width = _width_without_review_columns(header)
    first_with_width: dict[int, int] = {}
    for number, cells in rows:
        width = len(cells)
        is_usual = width == header_width == full_width == named_width and width in first_with_width
        if not is_usual and number > start and not is_blank(cells):
            if min_width < named_width:
                fits = min_width <= width <= header_width and is_blank(cells[named_width:])
            else:
                fits = width == full_width and is_blank(cells[header_width:])
            if not fits:
                raise InputError(
                    f"{table.place(number)} has {counted(width, 'cell')} "
                    f"({one_line(separator.join(cells), 30)!r}) "
                    f"where line {start} has {header_width}; "
                    f"{_separator_hidden_by_quotes(layout, separator) or _width_remedy(cells)}"
                )
            if missing := [at for at in table.positions if width <= at < named_width]:
                raise InputError(
                    f"{table.place(number)} has {counted(width, 'cell')} and ends before the "
                    f"column {one_line(header[missing[0]], 40)!r}: give each row that cell"
                )
            if width not in first_with_width and list(map(cell_text, cells)) != header:
                first_with_width[width] = number
            cells += [""] * (header_width - width)
        yield number, cells
    if (shortest := min(first_with_width, default=named_width)) < named_width:
        left_out = one_line(", ".join(header[shortest:named_width]), 60)
        table.notes.append(f"Took the cells that rows leave out at their end as empty: {left_out}.")
        if shortest < min(unreviewed_width, longest := max(first_with_width)):
            table.warnings.append(
                f"{table.place(first_with_width[longest])} has {longest} cells and line "
                f"{first_with_width[shortest]} has {shortest}; if a text was cut in two, "
                f"{_QUOTING_ADVICE}"
            )


def _separator_hidden_by_quotes(layout: Layout, separator: str) -> str | None:
    """Return advice if most first rows have another separator, and a quote opens a cell of it."""
    lines = {number: separator.join(cells) for number, cells in layout.head[layout.start :]}
    for other, name in _SEPARATOR_NAMES.items():
        if other == separator or 2 * sum(other in line for line in lines.values()) <= len(lines):
            continue
        for number, line in lines.items():
            if any(cell.startswith(("'", '"')) for cell in line.split(other)):
                return (
                    f"if its cells are separated by {name}, the quotes from line {number} on "
                    f"cannot be read: {_QUOTING_ADVICE}"
                )
    return None


def _width_remedy(cells: list[str]) -> str:
    """Return advice on how to fix a row that has the wrong number of cells."""
    opens = next((at for at, cell in enumerate(cells) if cell.startswith("'")), len(cells))
    if any(cell.endswith("'") for cell in cells[opens + 1 :]):
        return "it has text in single quotes ('): save the file with double quotes (\")"
    return _QUOTING_ADVICE


def _full_width(layout: Layout) -> int:
    """Return a full row's width, allowing a trailing separator on only the rows or the header."""
    widths = {len(cells) for cells in layout.body}
    if len(widths) == 1 and len(layout.body) > 1 and min(widths) >= used_width(layout.first_row):
        return min(widths)
    return len(layout.first_row)


def _min_width(layout: Layout) -> int:
    """Return the smallest width to accept, where rows commonly omit their last cells."""
    rows = len(layout.body)
    widths = Counter(map(len, layout.body))
    if not layout.has_header or min(widths, default=0) > len(layout.first_row):
        return len(layout.first_row)
    enough = min(rows, max(2, _MIN_SHORT_ROW_SHARE * rows))
    common = [width for width, count in widths.items() if width > 1 and count >= enough]
    return min([_width_without_review_columns(layout.first_row), *common])


def _width_without_review_columns(header: list[str]) -> int:
    """Return the header's width without Mechanical Turk's review columns, if it has them."""
    rest = used_width(header) - len(_MTURK_REVIEW_COLUMNS)
    has_review_columns = (
        rest > 1 and list(map(name_key, header[rest : used_width(header)])) == _MTURK_REVIEW_COLUMNS
    )
    return rest if has_review_columns else len(header)


@dataclass(frozen=True)
class _Reader:
    """One way to parse a delimited file: its separator, padding and quoting."""

    file: SourceFile
    encoding: str | None
    separator: str
    first_line: str  # such as "sep=;", if it declares the separator
    padded: bool = False  # a space follows each separator
    quote: str | None = '"'

    def rows(self) -> Iterator[TextRow]:
        """Yield each row with the number of the line on which it starts."""
        skipped = 1 if self.first_line else 0
        lines = list[str]()

        def kept_lines() -> Iterator[str]:
            for line in islice(read_lines(self.file, self.encoding, ""), skipped, None):
                lines.append(line)
                yield line

        reader = csv.reader(
            kept_lines(),
            delimiter=self.separator,
            skipinitialspace=self.padded,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            strict=True,
        )
        number = first = 1 + skipped
        try:
            for cells in reader:
                row = DelimitedRow(cells)
                row.text = "".join(lines)
                row.width = len(cells)
                lines.clear()
                yield number, row
                number = first + reader.line_num
        except csv.Error as error:
            cause = f"a quote is not closed where its cell ends; {_QUOTING_ADVICE}"
            if "field limit" in str(error):
                cause = f"a cell is far over {MAX_ITEM_CHARS:,} characters, or a quote is open"
            raise _QuotingError(f"{self.file.name}, line {number}: {cause}") from None

    def layout(self, wanted: Wanted) -> Layout | None:
        """Find the table's layout in the rows that precede any quoting error."""

        def rows_until_error() -> Iterator[TextRow]:
            # Under the wrong separator good quotes look broken, so a trial only stops at them.
            with suppress(_QuotingError):
                yield from self.rows()

        return find_layout(rows_until_error(), wanted)


class _QuotingError(InputError):
    """The CSV parser failed, usually at an unclosed quote."""


def read_delimited(file: SourceFile, encoding: str | None, wanted: Wanted) -> Table:
    """Read a delimited text file as a table, detecting its separator and quoting."""
    # Columns that are not read may hold more than an item can.
    csv.field_size_limit(max(csv.field_size_limit(), 16 * MAX_ITEM_CHARS))
    reader, layout = _best_reader(file, encoding, wanted)
    table = Table(file.name, "line")
    if len(layout.first_row) > 1 and reader.separator != ",":
        name = _SEPARATOR_NAMES.get(reader.separator, repr(reader.separator))
        table.notes.append(f"Cells are separated by {name}.")
    if not reader.quote:
        table.notes.append("Quotes are kept as text: each line is a row, and they do not pair up.")
    elif reader.quote == "'":
        table.notes.append("Text is in single quotes.")
    with file.open() as stream:
        has_bom = stream.read(3) == codecs.BOM_UTF8
    is_utf8 = codecs.lookup(encoding or "utf-8").name in ("utf-8", "utf-8-sig", "ascii")
    table.dialect = TextDialect(
        file.suffix, reader.separator, reader.quote, reader.first_line, has_bom or not is_utf8
    )
    return fill_from_grid(table, layout, _checked_rows(reader, layout, table), wanted)


def _best_reader(file: SourceFile, encoding: str | None, wanted: Wanted) -> tuple[_Reader, Layout]:
    """Try each separator and kind of quote, and return the reader whose rows fit best."""
    first_line = next(read_lines(file, encoding, ""))
    if declared := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', first_line, re.IGNORECASE):
        readers = [_Reader(file, encoding, declared[1], first_line)]
    else:
        readers = [_Reader(file, encoding, separator, "") for separator in _SEPARATOR_NAMES]
    trials = []
    for reader in readers:
        if reader.separator == "\t" and _has_bare_quotes(read_lines(file, encoding)):
            reader = replace(reader, quote=None)
        if (layout := reader.layout(wanted)) and _is_padded(reader, layout):
            reader = replace(reader, padded=True)
            layout = reader.layout(wanted)
        if layout:
            trials.append((reader, layout))
        if layout and _any_cell_starts_with("'", layout) and not _reads_well(reader, layout):
            single = replace(reader, quote="'")
            layout = single.layout(wanted)
            if layout and _reads_well(single, layout) and not _has_double_quoted_cell(layout):
                trials.append((single, layout))
    if not trials:
        list(reader.rows())  # raises, if a broken quote is what hid the first row
        raise InputError(f"{file.name} is empty")
    return max(trials, key=lambda trial: _fit_score(trial[1]))


def _fit_score(layout: Layout) -> tuple[bool, bool, int]:
    """Return a sort key for how well a separator's layout fits the file."""
    width = len(layout.first_row)
    return layout.has_wanted_names, width > 1, sum(len(cells) == width for cells in layout.body)


def _is_regular(layout: Layout) -> bool:
    """Return whether the header has the wanted columns, and the first rows all have its width."""
    return layout.has_wanted_names and all(
        len(cells) == len(layout.first_row) for cells in layout.body
    )


def _any_cell_starts_with(quote: str, layout: Layout) -> bool:
    return any(cell.startswith(quote) for _, cells in layout.head for cell in cells)


def _has_double_quoted_cell(layout: Layout) -> bool:
    """Return whether a cell is wholly in double quotes. One that only opens with them is prose."""
    return any(_DOUBLE_QUOTED.fullmatch(cell) for _, cells in layout.head for cell in cells)


def _reads_well(reader: _Reader, layout: Layout) -> bool:
    """Return whether the first rows are regular, and have no quoting error."""
    if not _is_regular(layout):
        return False
    try:
        next(row for row in reader.rows() if row[0] > layout.head[-1][0])
    except _QuotingError:
        return False
    except StopIteration:
        pass
    return True


def _is_padded(reader: _Reader, layout: Layout) -> bool:
    """Return whether a space follows each separator of the header."""
    line = next(islice(read_lines(reader.file, reader.encoding), layout.first_number - 1, None))
    return 0 < line.count(reader.separator) == line.count(reader.separator + " ")


def _has_bare_quotes(lines: Iterable[str]) -> bool:
    """Return whether this is a TSV with no quoting, in which some text opens with a quote."""
    tabs = None
    unpaired = False
    for line in filter(str.strip, lines):
        tabs = tabs or line.count("\t")
        if not tabs or line.count("\t") != tabs:
            return False
        if not unpaired and (line.startswith('"') or '\t"' in line):
            try:
                next(csv.reader([line], delimiter="\t", strict=True))
            except csv.Error:
                unpaired = True
    return unpaired


def _checked_rows(reader: _Reader, layout: Layout, table: Table) -> Iterator[TextRow]:
    """Yield the rows fitted to the header, and warn of any that a stray quote may have merged."""
    start = layout.first_number
    suspects = []

    def watched_rows() -> Iterator[TextRow]:
        last = 0
        before = list[str]()
        for number, cells in reader.rows():
            # Check only rows that span several lines, which the next row's number reveals.
            if number > last + 1 > start + 1 and _looks_like_several_rows(before, reader.separator):
                suspects.append(last)
            last = number
            before = cells
            yield number, cells
        if last > start and _looks_like_several_rows(before, reader.separator):
            suspects.append(last)

    yield from _padded_rows(watched_rows(), layout, table, reader.separator)
    if suspects:
        table.warnings.append(
            f"{table.place(suspects[0])}: a quoted cell runs over lines that each look like a row "
            f"({counted(len(suspects), 'such cell')}); if the quote is a stray one, double it"
        )


def _looks_like_several_rows(cells: list[str], separator: str) -> bool:
    """Detect rows merged into one cell by two stray quotes, which is still valid CSV."""
    row = separator.join(cells)
    if ("\n" not in row and "\r" not in row) or len(cells) == 1:
        return False
    # A separator before a space or a line's end is likelier to be punctuation.
    between_cells = re.compile(f"{re.escape(separator)}(?! |$)")
    return all(
        len(between_cells.findall(line)) >= len(cells) - 1 for line in re.split(r"\r\n?|\n", row)
    )
