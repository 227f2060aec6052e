"""Write messages and progress to stderr. A closed or broken stderr never stops a long job."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, cast

from evalkit.text import duration, one_line, roughly

_MAX_SILENCE_S = 40.0

_PROGRESS_LINE_INTERVAL_S = 30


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
def _repeating(action: Callable[[], None], interval_s: float) -> Iterator[None]:
    """Call `action` at intervals on a background thread, until the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(interval_s):
            action()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def heartbeat() -> AbstractContextManager[None]:
    """Report the elapsed time whenever stderr has been quiet for long, as while a server starts."""
    began = time.monotonic()

    def report_if_quiet() -> None:
        now = time.monotonic()
        if now - max(_SAFE_STDERR.wrote_at, began) > _MAX_SILENCE_S:
            tell(f"  still working, {duration(now - began)} in")

    return _repeating(report_if_quiet, _MAX_SILENCE_S / 8)


def _now() -> float:
    from evalkit import clock  # not at the top, where its asyncio would slow `--help` by a third

    return clock.now()


class Progress:
    """Progress on stderr: a live bar on a terminal, and a line at intervals anywhere else."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self._shows_bar = not quiet and STDERR.isatty()
        self.returned = 0  # rows done so far, which the caller counts
        self.deadline: float | None = None  # when a tune's budget ends
        self.plan = ""  # a tune's steps
        self.detail = ""  # what is known so far of a tune's current step

    def say(self, message: str) -> None:
        """Print one line, unless quiet."""
        if not self._quiet:
            tell(one_line(message))

    @contextmanager
    def during_pass(
        self, title: str, requests: int, pass_s: float | None, after_s: float | None
    ) -> Iterator[None]:
        """Show a pass's progress. `pass_s` and `after_s` estimate it and all that follows it."""
        self.returned = 0
        began = _now()

        def time_left() -> str:
            if self.deadline is not None:
                left = f"{duration(max(self.deadline - _now(), 0))} left"
                return "; ".join(filter(None, [left, one_line(self.detail)]))
            spent_s = _now() - began
            if after_s is None or not (pass_s or self.returned):
                return ""
            done = self.returned / requests
            if pass_s and done <= 0.2:  # too early to extrapolate
                whole_s = pass_s
            else:
                whole_s = spent_s / done
            return f"{roughly(max(whole_s - spent_s, 0) + after_s)} left"

        if not self._shows_bar:
            self.say(", ".join(filter(None, [title, time_left()])))
        with self.showing(title, requests, time_left):
            yield
        if self._shows_bar:
            self.say(f"{title}: {duration(_now() - began)}")

    def showing(
        self, title: str, total: int, status: Callable[[], str]
    ) -> AbstractContextManager[object]:
        """Show `returned` out of `total`, followed by a status, until the block ends."""
        if self._shows_bar:
            return self._live_bar(title, total, status)

        def print_line() -> None:
            count = f"  {self.returned:,} of {total:,} rows"
            self.say(", ".join(filter(None, [count, status()])))

        return _repeating(print_line, _PROGRESS_LINE_INTERVAL_S)

    def _live_bar(
        self, title: str, total: int, status: Callable[[], str]
    ) -> AbstractContextManager[object]:
        """Return a display of the plan, the title and a bar, which is redrawn twice a second."""
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        def line() -> Group:
            row = Table.grid(padding=(0, 1))
            bar = ProgressBar(total, self.returned, width=20)
            row.add_row(bar, f"{self.returned:,}/{total:,}", Text(one_line(status())))
            above = filter(None, [self.plan, one_line(title)])
            return Group(*(Text(text, no_wrap=True, overflow="ellipsis") for text in above), row)

        return Live(
            console=Console(file=STDERR),
            get_renderable=line,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
