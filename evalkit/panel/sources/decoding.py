"""Opening a text file in the one encoding it is said to have."""

from collections.abc import Iterator
from pathlib import Path

from evalkit.errors import InputError


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The file's lines, each ending in a line feed whatever it ended in."""
    problem = f"{path.name} is not {encoding or 'UTF-8'} text"
    remedy = "name its encoding with --encoding, such as cp1252 (Excel on Windows) or utf-16"
    try:
        with path.open(encoding=encoding or "utf-8") as file:
            first = file.readline().removeprefix("\ufeff")
            if "\0" in first:  # UTF-16 without a byte-order mark passes for UTF-8
                raise InputError(f"{problem}: {remedy}-le")
            yield first
            yield from file
    except UnicodeError:
        raise InputError(f"{problem}: {remedy}") from None
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a known text encoding") from None
