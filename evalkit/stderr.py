"""Telling the user what is going on. A night's work must not end because nobody is listening."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

from evalkit.text import duration

_LONGEST_SILENCE_S = 40.0


def silence(stream: IO[str]) -> None:
    """What is left in a broken stream would fail again when Python exits."""
    with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


class _Forgiving:
    """Whatever stderr is just now, without its failures."""

    wrote_at = 0.0

    def write(self, text: str) -> int:
        self.wrote_at = time.monotonic()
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


_FORGIVING = _Forgiving()
STDERR = cast("IO[str]", _FORGIVING)


def tell(message: object) -> None:
    STDERR.write(f"{message}\n")


@contextmanager
def never_silent_for_long() -> Iterator[None]:
    """A log that stands still for minutes, as while a server starts, looks like a hang."""
    ended, began = threading.Event(), time.monotonic()

    def watch() -> None:
        while not ended.wait(_LONGEST_SILENCE_S / 8):
            if (now := time.monotonic()) - max(_FORGIVING.wrote_at, began) > _LONGEST_SILENCE_S:
                tell(f"  still working, {duration(now - began)} in")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
