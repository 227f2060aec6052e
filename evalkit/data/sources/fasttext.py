"""Reading fastText lines: words that start with `__label__` are labels, and the rest is text."""

import re
from collections.abc import Iterator
from itertools import islice

from evalkit.data.sources.decoding import read_lines
from evalkit.data.sources.formats import SourceFile
from evalkit.data.sources.table import NumberedRow, Table, Wanted, is_position, name_key
from evalkit.errors import InputError
from evalkit.text import counted

PREFIX = "__label__"
HEAD_LINES = 100
SEPARATORS = "\t,;|"
_LONG_LINE = 20_000

# A byte-order mark is left before a line's first label where files were joined end to end.
_LABEL = re.compile(rf"(?<!\S)\ufeff?{PREFIX}(\S*)\s*")
_LABEL_THEN_CELL = re.compile(rf"{PREFIX}[^\s,;|]+[,;|]\S")


def is_fasttext(file: SourceFile, encoding: str | None, wanted: Wanted) -> bool:
    """Return whether to read the file as fastText lines.

    A delimited file with such labels in a separate column is read as a table, if the wanted columns
    fit that reading.
    """
    head = islice(filter(str.strip, read_lines(file, encoding)), HEAD_LINES)
    lines = [line if len(line) < _LONG_LINE else _ends_of(line) for line in head]
    labelled = [line for line in map(_unquoted, lines) if _LABEL.search(line)]
    if not labelled or (2 * len(labelled) <= len(lines) and not _LABEL.match(lines[0])):
        return False
    if all(map(_LABEL_THEN_CELL.search, labelled)):
        return False
    text = wanted.columns[0]
    for separator in SEPARATORS:
        top = lines[0].split(separator)
        if PREFIX not in lines[0] and top[1:] and wanted.names & set(map(name_key, top)):
            return False
        rows = [line.split(separator) for line in labelled]
        if all(map(_keeps_labels_apart, rows)):
            if is_position(text):
                return PREFIX in "".join(rows[0][int(text) : int(text) + 1])
            return PREFIX in lines[0] or text.lower() == "text"
    return True


def read_fasttext(file: SourceFile, encoding: str | None, wanted: Wanted) -> Table:
    """Read fastText lines as a table with the columns text and label."""
    table = Table(file.name, "line")
    positions = table.choose(["text", "label"], wanted)
    if positions[0] != 0:
        raise InputError(f"{file.name} holds fastText lines: give --text text --label label")
    table.notes.append(f"Read as fastText lines: the words that start with {PREFIX} are labels.")
    table.rows = _rows(read_lines(file, encoding), table)
    return table


def _ends_of(line: str) -> str:
    """Return a long line without its middle. Labels are at the start or the end."""
    return f"{line[: _LONG_LINE // 2]} {line[-_LONG_LINE // 2 :]}"


def _keeps_labels_apart(cells: list[str]) -> bool:
    return len(cells) > 1 and not any(
        _LABEL.sub("", cell).strip() for cell in cells if PREFIX in cell
    )


def _unquoted(line: str) -> str:
    """Remove the quotes that a CSV writer puts around a line that holds a comma."""
    line = line.strip()
    if line.startswith(f'"{PREFIX}') and line.endswith('"'):
        return line[1:-1].replace('""', '"')
    return line


def _rows(lines: Iterator[str], table: Table) -> Iterator[NumberedRow]:
    unlabelled = first_unlabelled = 0
    for number, line in enumerate(map(_unquoted, lines), 1):
        if not line:
            continue
        text = _LABEL.sub("", line).strip()
        labels = list(dict.fromkeys(label.rstrip(",") for label in _LABEL.findall(line)))
        if "" in labels or any(PREFIX in part for part in (text, *labels)):
            raise InputError(
                f"{table.place(number)}: each {PREFIX} must start a word, "
                f"and the label must follow it at once, as in {PREFIX}spam"
            )
        if not labels:
            unlabelled = unlabelled + 1
            first_unlabelled = first_unlabelled or number
        cells = (text, labels if len(labels) > 1 else "".join(labels))
        yield number, table.picked(cells)
    if unlabelled:
        table.warnings.append(
            f"{table.place(first_unlabelled)} has no label ({counted(unlabelled, 'such line')}); "
            "if it is a title or the rest of a text, fix the source"
        )
