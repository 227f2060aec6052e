"""Telling the user what is going on. A night's work must not end because nobody is listening."""

import os
import sys
from contextlib import suppress
from typing import IO, cast


def silence(stream: IO[str]) -> None:
    """What is left in a broken stream would fail again when Python exits."""
    with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


class _Forgiving:
    """Whatever stderr is just now, without its failures."""

    def write(self, text: str) -> int:
        if sys.stderr is not None:
            try:
                sys.stderr.write(text)
                sys.stderr.flush()
            except (OSError, ValueError):
                silence(sys.stderr)
        return len(text)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()

    def __getattr__(self, name: str) -> object:
        return getattr(sys.stderr, name)


STDERR = cast("IO[str]", _Forgiving())


def tell(message: object) -> None:
    STDERR.write(f"{message}\n")
