"""Reading a folder of text files, laid out as class/file or split/class/file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from evalkit.data.limits import MAX_ITEM_CHARS
from evalkit.data.sources.decoding import read_lines
from evalkit.data.sources.formats import is_hidden, kind_of_suffix, plain_file
from evalkit.data.sources.splits import SPLIT_NAME, choose_split, refuse_split
from evalkit.data.sources.table import NumberedRow, Table, Wanted
from evalkit.errors import InputError
from evalkit.text import counted, one_line

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".eml", ".html", ".htm")

# Mail and news corpora number their files, so what follows a dot need not name a format.
_FORMAT_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{0,7}")

Entry = tuple[str, ...]  # a file's path below the folder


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
        entries = list(_entries(folder, frozenset()))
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
        from evalkit.data.sources.parquet import read_parts

        return read_parts(folder, parts, split, wanted)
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
        refuse_split(split, name)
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
    table.rows = _rows(folder, encoding, table)
    return table


def _entries(folder: Path, above: frozenset[Path]) -> Iterator[Entry]:
    if (resolved := folder.resolve()) in above:  # a link that leads back up
        return
    for path in sorted(path for path in folder.iterdir() if not is_hidden(path.name)):
        if path.is_dir():
            yield from ((path.name, *entry) for entry in _entries(path, above | {resolved}))
        elif path.is_file() or not path.exists():  # a broken link is reported once it is read
            yield (path.name,)


def _is_text(entry: Entry) -> bool:
    suffix = Path(entry[-1]).suffix.lower()
    return suffix in TEXT_SUFFIXES or not _FORMAT_SUFFIX.fullmatch(suffix)


def _are_in_splits(texts: list[Entry]) -> bool:
    nested = {entry[0] for entry in texts if entry[2:]}
    return nested == {entry[0] for entry in texts} or _are_named_as_splits(texts)


def _are_named_as_splits(texts: list[Entry]) -> bool:
    """Return whether the top folders are named like splits.

    One such name is not enough unless it has subfolders: `valid` may be a class beside `invalid`.
    """
    tops = {entry[0] for entry in texts}
    nested = {entry[0] for entry in texts if entry[2:]}
    return all(map(SPLIT_NAME.fullmatch, tops)) or any(map(SPLIT_NAME.fullmatch, nested))


def _rows(folder: Path, encoding: str | None, table: _FolderTable) -> Iterator[NumberedRow]:
    for number, entry in enumerate(table.entries, 1):
        file = plain_file(folder.joinpath(*entry), table.place(number))
        # No encoding spends more than four bytes on a character.
        if file.path.exists() and file.path.stat().st_size > 4 * (MAX_ITEM_CHARS + 1):
            raise InputError(f"{file.name} is over the limit of {MAX_ITEM_CHARS:,} characters")
        label = entry[0] if entry[1:] else ""
        cells = ("".join(read_lines(file, encoding)), label, "/".join(entry))
        yield number, table.picked(cells)
