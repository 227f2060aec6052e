"""Read fastText lines, and folders with a text file for each row."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from evalkit.data.sources.table import (
    MAX_ITEM_CHARS,
    SPLIT_NAME,
    NumberedRow,
    SourceFile,
    Table,
    Wanted,
    choose_split,
    is_hidden,
    is_position,
    kind_of_suffix,
    name_key,
    plain_file,
    read_lines,
    require_no_split,
)
from evalkit.errors import InputError
from evalkit.text import counted, one_line

_LABEL_PREFIX = "__label__"
_MAX_HEAD_LINES = 100
_CELL_SEPARATORS = "\t,;|"
_MAX_LINE_CHARS = 20_000

# A byte-order mark is left before a line's first label where files were joined end to end.
_LABEL = re.compile(rf"(?<!\S)\ufeff?{_LABEL_PREFIX}(\S*)\s*")
_LABEL_THEN_CELL = re.compile(rf"{_LABEL_PREFIX}[^\s,;|]+[,;|]\S")

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".eml", ".html", ".htm")

# Mail and news corpora number their files, so what follows a dot need not name a format.
_FORMAT_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{0,7}")

Entry = tuple[str, ...]  # a file's path below the folder


def is_fasttext(file: SourceFile, encoding: str | None, wanted: Wanted) -> bool:
    """Return whether to read the file as fastText lines.

    A delimited file with such labels in a separate column is read as a table, if the wanted columns
    fit that reading.
    """
    head = islice(filter(str.strip, read_lines(file, encoding)), _MAX_HEAD_LINES)
    lines = list(map(_shortened, head))
    labelled = [line for line in map(_unquoted, lines) if _LABEL.search(line)]
    if not labelled or (2 * len(labelled) <= len(lines) and not _LABEL.match(lines[0])):
        return False
    if all(map(_LABEL_THEN_CELL.search, labelled)):
        return False
    text = wanted.columns[0]
    for separator in _CELL_SEPARATORS:
        top = lines[0].split(separator)
        if _LABEL_PREFIX not in lines[0] and top[1:] and wanted.names & set(map(name_key, top)):
            return False
        rows = [line.split(separator) for line in labelled]
        if all(map(_has_labels_in_own_cells, rows)):
            if is_position(text):
                return _LABEL_PREFIX in "".join(rows[0][int(text) : int(text) + 1])
            return _LABEL_PREFIX in lines[0] or text.lower() == "text"
    return True


def read_fasttext(file: SourceFile, encoding: str | None, wanted: Wanted) -> Table:
    """Read fastText lines as a table with the columns text and label."""
    table = Table(file.name, "line")
    positions = table.choose(["text", "label"], wanted)
    if positions[0] != 0:
        raise InputError(f"{file.name} holds fastText lines: give --text text --label label")
    table.notes.append(
        f"Read as fastText lines: the words that start with {_LABEL_PREFIX} are labels."
    )
    table.rows = _fasttext_rows(read_lines(file, encoding), table)
    return table


def _shortened(line: str) -> str:
    """Return the line, without its middle if it is long. Labels are at the start or the end."""
    if len(line) < _MAX_LINE_CHARS:
        return line
    return f"{line[: _MAX_LINE_CHARS // 2]} {line[-_MAX_LINE_CHARS // 2 :]}"


def _has_labels_in_own_cells(cells: list[str]) -> bool:
    """Return whether a row has several cells, none of which mixes labels with other text."""
    return len(cells) > 1 and not any(
        _LABEL.sub("", cell).strip() for cell in cells if _LABEL_PREFIX in cell
    )


def _unquoted(line: str) -> str:
    """Remove the quotes that a CSV writer puts around a line that holds a comma."""
    line = line.strip()
    if line.startswith(f'"{_LABEL_PREFIX}') and line.endswith('"'):
        return line[1:-1].replace('""', '"')
    return line


def _fasttext_rows(lines: Iterator[str], table: Table) -> Iterator[NumberedRow]:
    """Yield each line's text and labels, and warn of lines that have no label."""
    unlabelled = 0
    first_unlabelled = 0
    for number, line in enumerate(map(_unquoted, lines), 1):
        if not line:
            continue
        text = _LABEL.sub("", line).strip()
        labels = list(dict.fromkeys(label.rstrip(",") for label in _LABEL.findall(line)))
        if "" in labels or any(_LABEL_PREFIX in part for part in (text, *labels)):
            raise InputError(
                f"{table.place(number)}: each {_LABEL_PREFIX} must start a word, "
                f"and the label must follow it at once, as in {_LABEL_PREFIX}spam"
            )
        if not labels:
            unlabelled += 1
            first_unlabelled = first_unlabelled or number
        label = labels if len(labels) > 1 else "".join(labels)
        yield number, table.wanted_cells((text, label))
    if unlabelled:
        table.warnings.append(
            f"{table.place(first_unlabelled)} has no label ({counted(unlabelled, 'such line')}); "
            "if it is a title or the rest of a text, fix the source"
        )


@dataclass
class _FolderTable(Table):
    """A table whose rows are files, which messages name by their paths."""

    entries: list[Entry] = field(default_factory=list)

    def place(self, number: int) -> str:
        return f"{self.name}, {one_line('/'.join(self.entries[number - 1]))}"


def read_folder(folder: Path, encoding: str | None, split: str | None, wanted: Wanted) -> Table:
    """Read a folder of Parquet parts, or of texts with the columns text, label and file."""
    name = folder.resolve().name
    try:
        entries = list(_walk(folder, frozenset()))
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None
    texts = [entry for entry in entries if _is_text(entry) and entry[1:]]
    parts = [
        folder.joinpath(*entry)
        for entry in entries
        if kind_of_suffix(Path(entry[-1]).suffix) == "parquet"
        and not any(name.startswith("_") and "=" not in name for name in entry)
    ]
    if len(parts) > sum(not entry[-1].startswith("_") for entry in texts):
        from evalkit.data.sources.parquet import read_parquet_folder

        return read_parquet_folder(folder, parts, split, wanted)
    if not texts:
        raise InputError(
            f"{folder} has no Parquet files and no subfolders of text files, and `datasets` did "
            "not save it: name a file in it"
        )
    if _are_in_splits(texts):
        split = choose_split(sorted({entry[0] for entry in texts}), split, name)
        folder = folder / split
        name = f"{name} (split {split})"
        entries = [entry[1:] for entry in entries if entry[0] == split]
        texts = [entry[1:] for entry in texts if entry[0] == split]
        # Only a split that has no classes, as a test set may, has its texts at the top.
        if classed := [entry for entry in texts if entry[1:]]:
            texts = classed
            if _are_named_as_splits(texts):
                raise InputError(f"{folder} holds splits, not classes: name it as the source")
    else:
        require_no_split(split, name)
    table = _FolderTable(name, "file", entries=texts)
    table.choose(["text", "label", "file"], wanted)
    if others := sorted(set(entries) - set(texts)):
        table.warnings.append(
            f"left out {counted(len(others), 'file')}, as not text or not in a class's folder: "
            + one_line(", ".join(map("/".join, others[:10])), 100)
        )
    if deeper := next((entry for entry in texts if entry[2:]), None):
        table.warnings.append(
            f"{'/'.join(deeper)} and any other nested file take the label of their top folder"
        )
    table.rows = _file_rows(folder, encoding, table)
    return table


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Entry]:
    """Yield the visible files below a folder, in order. `above` holds its resolved ancestors."""
    if (resolved := folder.resolve()) in above:  # a link that leads back up
        return
    for path in sorted(path for path in folder.iterdir() if not is_hidden(path.name)):
        if path.is_dir():
            yield from ((path.name, *entry) for entry in _walk(path, above | {resolved}))
        elif path.is_file() or not path.exists():  # a broken link is reported once it is read
            yield (path.name,)


def _is_text(entry: Entry) -> bool:
    """Return whether a file's suffix is that of a text format, or names no format at all."""
    suffix = Path(entry[-1]).suffix.lower()
    return suffix in _TEXT_SUFFIXES or not _FORMAT_SUFFIX.fullmatch(suffix)


def _are_in_splits(texts: list[Entry]) -> bool:
    """Return whether the top folders are splits: all have subfolders, or they are so named."""
    nested = {entry[0] for entry in texts if entry[2:]}
    return nested == {entry[0] for entry in texts} or _are_named_as_splits(texts)


def _are_named_as_splits(texts: list[Entry]) -> bool:
    """Return whether the top folders are named like splits.

    One such name is not enough unless it has subfolders: `valid` may be a class beside `invalid`.
    """
    tops = {entry[0] for entry in texts}
    nested = {entry[0] for entry in texts if entry[2:]}
    return all(map(SPLIT_NAME.fullmatch, tops)) or any(map(SPLIT_NAME.fullmatch, nested))


def _file_rows(folder: Path, encoding: str | None, table: _FolderTable) -> Iterator[NumberedRow]:
    """Yield a row for each file, from its text, its top folder and its path."""
    for number, entry in enumerate(table.entries, 1):
        file = plain_file(folder.joinpath(*entry), table.place(number))
        # No encoding spends more than four bytes on a character.
        if file.path.exists() and file.path.stat().st_size > 4 * (MAX_ITEM_CHARS + 1):
            raise InputError(f"{file.name} is over the limit of {MAX_ITEM_CHARS:,} characters")
        label = entry[0] if entry[1:] else ""
        cells = ("".join(read_lines(file, encoding)), label, "/".join(entry))
        yield number, table.wanted_cells(cells)
