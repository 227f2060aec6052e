"""What a job tells the user while it runs, and keeps for its summary."""

from contextlib import (
    AbstractContextManager,
)
from functools import partial

from evalkit import clock
from evalkit.execution.progress import Progress
from evalkit.text import counted, duration, figure, one_line
from evalkit.workflows.label.labeller import ModelLabeller
from evalkit.workflows.label.setup import JobSetup

_LABELS_SHOWN = 5


class JobDisplay:
    """A job's progress, warnings and notes."""

    def __init__(self, choice: JobSetup, progress: Progress) -> None:
        self._choice = choice
        self._progress = progress
        self.say = progress.say
        self.warnings = list[str]()
        self.notes = list[str]()
        self._to_send = 0

    def note(self, note: str) -> None:
        """Say something now, and again in the summary."""
        self.notes.append(note)
        self._progress.say(note)

    def warn(self, warnings: list[str]) -> None:
        """Give warnings now, and again in the summary."""
        self.warnings += warnings
        for warning in warnings:
            self._progress.say(f"Warning: {warning}")

    def measured_rate(self, labeller: ModelLabeller) -> float | None:
        """Return the rate that the run measured, unless the server or the request is another."""
        is_other = (
            labeller.server.unlike_the_run or labeller.server.condition != self._choice.condition
        )
        return None if is_other else self._choice.measured_rate

    def forecast(self, labeller: ModelLabeller, rows: int, answers: int) -> str:
        """Say how many answers the journal has, and how long the other rows should take."""
        rate = self.measured_rate(labeller)
        left = rows - answers
        self._to_send = left
        known = f"; reusing {counted(answers, 'saved answer')}" if answers else ""
        return known + (f"; it should take {duration(left / rate)}" if rate and left > 0 else "")

    def showing(
        self, labeller: ModelLabeller, title: str, rows: int, of: str = ""
    ) -> AbstractContextManager[object]:
        """Return the context that shows a labeller's progress through so many rows."""
        self._progress.returned = 0
        status = partial(self._status, labeller, rows, of, clock.now(), labeller.asked)
        return self._progress.showing(title, rows, status)

    def showing_a_step(
        self, labeller: ModelLabeller, title: str, rows: int
    ) -> AbstractContextManager[object]:
        """Like `showing`, for one of a cascade's steps, whose end is not the job's."""
        return self.showing(labeller, title, rows, " of this step")

    def _status(
        self, labeller: ModelLabeller, rows: int, of: str, began: float, asked_before: int
    ) -> str:
        """Give the rate so far, and the time that the rows which are left would take at it."""
        if not (asked := labeller.asked - asked_before):
            return ""
        rate = asked / (clock.now() - began)
        forecast = self.measured_rate(labeller)
        against = f" against a forecast of {figure(forecast)}" if forecast else ""
        rows_left = rows - self._progress.returned
        if not of and 0 < self._to_send - asked < rows_left:  # saved answers lie among them
            rows_left = self._to_send - asked
        left_s = rows_left / rate
        counts = ", ".join(
            f"{one_line(label, 24)} {n:,}"
            for label, n in labeller.counts.most_common(_LABELS_SHOWN)
        )
        left = f"about {duration(left_s)} left{of}"
        return f"{figure(rate)} rows/s{against}; {left}; commonest new labels: {counts}"
