"""CSV and its kin. A row that does not fit the table is an error, never a guess."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from evalkit.errors import InputError
from evalkit.panel.limits import MAX_ITEM_CHARS
from evalkit.panel.sources.decoding import read_lines
from evalkit.panel.sources.formats import SourceFile
from evalkit.panel.sources.grid import Layout, fill, find_layout
from evalkit.panel.sources.table import Table, Wanted
from evalkit.panel.sources.widths import QUOTING, fitted_rows
from evalkit.text import counted

# Where two fit equally well the earlier wins: prose is likeliest to hold the comma.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}


@dataclass(frozen=True)
class _Reader:
    file: SourceFile
    encoding: str | None
    separator: str
    declared: bool  # by a first line such as "sep=;", which Excel reads and hides
    padded: bool = False  # a space follows each separator
    quoted: bool = True

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with the number of the line on which it starts."""
        reader = csv.reader(
            islice(read_lines(self.file, self.encoding, ""), self.declared, None),
            delimiter=self.separator,
            skipinitialspace=self.padded,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=True,
        )
        number = first = 1 + self.declared
        try:
            for cells in reader:
                yield number, cells
                number = first + reader.line_num
        except csv.Error as error:
            cause = f"a quote is not closed where its cell ends; {QUOTING}"
            if "field limit" in str(error):
                cause = f"a cell is far over {MAX_ITEM_CHARS:,} characters, or a quote is open"
            raise _QuotingError(f"{self.file.name}, line {number}: {cause}") from None

    def layout(self, wanted: Wanted) -> Layout | None:
        def sound_rows() -> Iterator[tuple[int, list[str]]]:
            # Under the wrong separator good quotes look broken, so a trial only stops at them.
            with suppress(_QuotingError):
                yield from self.rows()

        return find_layout(sound_rows(), wanted)


class _QuotingError(InputError):
    pass


def read_delimited(file: SourceFile, encoding: str | None, wanted: Wanted) -> Table:
    # Columns that are not read may hold more than an item can.
    csv.field_size_limit(max(csv.field_size_limit(), 16 * MAX_ITEM_CHARS))
    reader, layout = _best_reader(file, encoding, wanted)
    table = Table(file.name, "line")
    if len(layout.first_row) > 1 and reader.separator != ",":
        name = SEPARATORS.get(reader.separator, repr(reader.separator))
        table.notes.append(f"Cells are separated by {name}.")
    if not reader.quoted:
        table.notes.append("Quotes are kept as text: each line is a row, and they do not pair up.")
    return fill(table, layout, _checked_rows(reader, layout, table), wanted)


def _best_reader(file: SourceFile, encoding: str | None, wanted: Wanted) -> tuple[_Reader, Layout]:
    declared = re.fullmatch(r'"?sep=([^"\n])"?\s*', next(read_lines(file, encoding)), re.IGNORECASE)
    trials = []
    for separator in declared[1] if declared else SEPARATORS:
        reader = _Reader(file, encoding, separator, declared is not None)
        if separator == "\t" and _has_bare_quotes(read_lines(file, encoding)):
            reader = replace(reader, quoted=False)
        if (layout := reader.layout(wanted)) and _is_padded(reader, layout):
            reader = replace(reader, padded=True)
            layout = reader.layout(wanted)
        if layout:
            trials.append((reader, layout))
    if not trials:
        list(reader.rows())  # raises, if a broken quote is what hid the first row
        raise InputError(f"{file.name} is empty")
    return max(trials, key=lambda trial: _fit(trial[1]))


def _fit(layout: Layout) -> tuple[bool, bool, int]:
    width = len(layout.first_row)
    return layout.found, width > 1, sum(len(cells) == width for cells in layout.body)


def _is_padded(reader: _Reader, layout: Layout) -> bool:
    number = layout.head[layout.start][0]
    line = next(islice(read_lines(reader.file, reader.encoding), number - 1, None))
    return 0 < line.count(reader.separator) == line.count(reader.separator + " ")


def _has_bare_quotes(lines: Iterable[str]) -> bool:
    """Whether this is a TSV with no quoting at all, in which some text opens with a quote."""
    tabs, unpaired = None, False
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


def _checked_rows(reader: _Reader, layout: Layout, table: Table) -> Iterator[tuple[int, list[str]]]:
    start = layout.head[layout.start][0]
    swallowed = []

    def watched_rows() -> Iterator[tuple[int, list[str]]]:
        for number, cells in reader.rows():
            if number > start and _looks_like_several_rows(cells, reader.separator):
                swallowed.append(number)
            yield number, cells

    yield from fitted_rows(watched_rows(), layout, table, reader.separator)
    if swallowed:
        table.warnings.append(
            f"{table.place(swallowed[0])}: a quoted cell runs over lines that each look like a row "
            f"({counted(len(swallowed), 'such cell')}); if the quote is a stray one, double it"
        )


def _looks_like_several_rows(cells: list[str], separator: str) -> bool:
    """Two stray quotes are valid CSV, and turn the rows between them into one cell."""
    row = separator.join(cells)
    if ("\n" not in row and "\r" not in row) or len(cells) == 1:
        return False
    # A separator before a space or a line's end is likelier to be punctuation.
    between_cells = re.compile(f"{re.escape(separator)}(?! |$)")
    return all(
        len(between_cells.findall(line)) >= len(cells) - 1 for line in re.split(r"\r\n?|\n", row)
    )
