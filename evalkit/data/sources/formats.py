"""Source files, and the formats that their suffixes stand for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

FILE_KINDS = {
    "delimited": (".csv", ".tsv", ".tab", ".psv", ".txt", ".train", ".valid", ".test", ".ft"),
    "workbook": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "json": (".json", ".jsonl", ".ndjson"),
    "parquet": (".parquet", ".pq"),
}


@dataclass(frozen=True)
class SourceFile:
    """A file to read, which may be compressed or inside an archive."""

    path: Path
    name: str  # as messages give it
    suffix: str  # of the content, in lower case: .csv for reviews.CSV.gz
    unpack: Callable[[], IO[bytes]] | None = None

    def open(self) -> IO[bytes]:
        """Open the unpacked content as a binary stream."""
        return self.unpack() if self.unpack else self.path.open("rb")


def plain_file(path: Path, name: str | None = None) -> SourceFile:
    """Return the SourceFile for a file that needs no unpacking."""
    return SourceFile(path, name or path.name, path.suffix.lower())


def kind_of_suffix(suffix: str) -> str | None:
    """Return the format that a suffix stands for, or None if it is unknown."""
    return next((kind for kind, known in FILE_KINDS.items() if suffix.lower() in known), None)


def is_hidden(name: str) -> bool:
    """Return whether a file name is hidden, or is one that a file manager creates for itself."""
    system = ("__macosx", "thumbs.db", "desktop.ini", "icon\r")
    return name.startswith((".", "~$")) or name.lower() in system
