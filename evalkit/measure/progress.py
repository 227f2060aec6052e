"""Telling the user how a race is going, on stderr, at no cost to the timed loop."""

from collections.abc import Iterator
from contextlib import contextmanager

from evalkit import clock
from evalkit.stderr import STDERR, tell
from evalkit.text import duration, one_line


class Progress:
    """A live bar on a terminal, and a line for each pass anywhere else."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self._live = not quiet and STDERR.isatty()
        self.returned = 0
        self.deadline: float | None = None  # of a tune
        self.standing = ""

    def say(self, message: str) -> None:
        if not self._quiet:
            tell(one_line(message))

    @contextmanager
    def during_pass(
        self, title: str, requests: int, pass_s: float | None, after_s: float | None
    ) -> Iterator[None]:
        """`pass_s` and `after_s` are guesses at this pass and at all that follows it."""
        self.returned = 0
        began = clock.now()

        def time_left() -> str:
            if self.deadline is not None:
                left = f"{duration(max(self.deadline - clock.now(), 0))} left"
                return "; ".join(filter(None, [left, one_line(self.standing)]))
            spent_s = clock.now() - began
            if after_s is None or not (pass_s or self.returned):
                return ""
            done = self.returned / requests
            whole_s = spent_s / done if done > 0.2 or not pass_s else pass_s
            return f"about {duration(max(whole_s - spent_s, 0) + after_s)} left"

        if not self._live:
            self.say(", ".join(filter(None, [title, time_left()])))
            yield
            return
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        def line() -> Group:
            row = Table.grid(padding=(0, 1))
            bar = ProgressBar(requests, self.returned, width=20)
            row.add_row(bar, f"{self.returned}/{requests}", Text(time_left()))
            return Group(Text(one_line(title), no_wrap=True, overflow="ellipsis"), row)

        console = Console(file=STDERR)
        with Live(
            console=console,
            get_renderable=line,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ):
            yield
        self.say(f"{title}: {duration(clock.now() - began)}")
