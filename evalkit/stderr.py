"""Writing messages to stderr. A closed or broken stderr never stops a long job."""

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
    """Redirect a broken stream to the null device, so that flushing it at exit cannot fail."""
    with suppress(OSError, ValueError), open(os.devnull, "w") as null_device:  # noqa: PTH123
        os.dup2(null_device.fileno(), stream.fileno())


class _SafeStderr:
    """A proxy for the current `sys.stderr` that ignores write errors."""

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


_SAFE_STDERR = _SafeStderr()
STDERR = cast("IO[str]", _SAFE_STDERR)


def tell(message: object) -> None:
    """Write one message to stderr."""
    STDERR.write(f"{message}\n")


@contextmanager
def heartbeat() -> Iterator[None]:
    """Report the elapsed time whenever stderr has been quiet for long, as while a server starts."""
    ended = threading.Event()
    began = time.monotonic()

    def watch() -> None:
        while not ended.wait(_LONGEST_SILENCE_S / 8):
            if (now := time.monotonic()) - max(_SAFE_STDERR.wrote_at, began) > _LONGEST_SILENCE_S:
                tell(f"  still working, {duration(now - began)} in")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
