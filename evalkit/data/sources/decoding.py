"""Decoding a text file with the given encoding, or UTF-8. An encoding is never guessed."""

import io
from collections.abc import Iterator

from evalkit.data.sources.formats import SourceFile
from evalkit.errors import InputError


def read_lines(file: SourceFile, encoding: str | None, newline: str | None = None) -> Iterator[str]:
    """Yield the file's lines. Line ends become line feeds, unless `newline` is empty."""
    problem = f"{file.name} is not {encoding or 'UTF-8'} text"
    remedy = "name its encoding with --encoding, such as cp1252 (Excel on Windows) or utf-16"
    try:
        with (
            file.open() as stream,
            io.TextIOWrapper(stream, encoding or "utf-8", newline=newline) as text,
        ):
            first = text.readline().removeprefix("\ufeff")
            if "\0" in first:  # UTF-16 without a byte-order mark passes for UTF-8
                raise InputError(f"{problem}: {remedy}-le")
            yield first
            yield from text
    except UnicodeError:
        raise InputError(f"{problem}: {remedy}") from None
    except OSError as error:
        raise InputError(f"{file.name} cannot be read: {error.strerror or error}") from None
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a known text encoding") from None
