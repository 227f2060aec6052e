"""A file to read, packed or not, and what its name says about it."""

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
    path: Path
    name: str  # as messages give it
    suffix: str  # of the content, in lower case: .csv for reviews.CSV.gz
    unpack: Callable[[], IO[bytes]] | None = None

    def open(self) -> IO[bytes]:
        return self.unpack() if self.unpack else self.path.open("rb")


def plain_file(path: Path, name: str | None = None) -> SourceFile:
    return SourceFile(path, name or path.name, path.suffix.lower())


def kind_of_suffix(suffix: str) -> str | None:
    return next((kind for kind, known in FILE_KINDS.items() if suffix.lower() in known), None)


def is_hidden(name: str) -> bool:
    """Whether a file manager made the entry for itself, or does not show it."""
    system = ("__macosx", "thumbs.db", "desktop.ini", "icon\r")
    return name.startswith((".", "~$")) or name.lower() in system
