"""Write a job's predictions into its journal while requests are out."""

import asyncio
import json
from collections.abc import Awaitable, Sequence
from typing import Any

from evalkit import clock
from evalkit.client.labeller import Prediction
from evalkit.execution.failures import WorkStopped
from evalkit.execution.progress import Progress
from evalkit.store.facts import Response
from evalkit.store.journal import Entry, Journal, JournalHeader
from evalkit.task.fields import Field
from evalkit.task.variant import TaskVariant

_TO_DISK_EVERY_S = 1
_HOPELESS_AFTER = 100  # rows given up, in a job that has no valid answer yet


class JournalWriter:
    """A job's sink. All that comes in one turn of the event loop is written in one transaction."""

    def __init__(
        self,
        journal: Journal,
        header: JournalHeader,
        variant: TaskVariant,
        progress: Progress,
        began: float,
    ) -> None:
        self.journal, self.header = journal, header
        self.valid = progress.returned = journal.count("valid")
        self._fields = [Field(path) for path in variant.answer_paths]
        self._progress, self._counted_until, self._given_up = progress, began, 0
        self._entries: list[Entry] = []
        self._written: asyncio.Future[None] | None = None

    def record(self, response: Response) -> None:
        """Add a response to the job's totals. A check of a server costs tokens too."""
        self.header.usage.add(response)
        if response.role != "check":
            self.header.requests += 1

    def store(self, predictions: list[Prediction]) -> Awaitable[None]:
        """Write final outcomes. Raises WorkStopped if many rows have failed and none has not."""
        entries = []
        for row, outcome, answer, cause in predictions:
            if outcome == "valid":
                content = json.dumps([_value(field, answer) for field in self._fields])
                self.valid += 1
            else:
                content = json.dumps(cause)
                self._given_up += 0 if outcome == "too_long" else 1
            entries.append(Entry(int(row), outcome, content))
        if not self.valid and self._given_up >= _HOPELESS_AFTER:
            raise WorkStopped(
                f"none of the first {_HOPELESS_AFTER} rows got a valid answer ({outcome}: {cause})"
            )
        return self.write(entries)

    def write(self, entries: Sequence[Entry]) -> Awaitable[None]:
        """Queue entries, and return a future that is done once they would outlive a kill."""
        self._entries += entries
        if self._written is None:
            loop = asyncio.get_running_loop()
            self._written = loop.create_future()
            loop.call_soon(self._flush, self._written)
        return self._written

    def save(self) -> None:
        """Write the header with the time spent so far, and force the journal onto the disk."""
        now = clock.now()
        self.header.spent_s += now - self._counted_until
        self._counted_until = now
        self.journal.save(self.header)

    async def keep_saving(self) -> None:
        """Save every second, until cancelled."""
        while True:
            await asyncio.sleep(_TO_DISK_EVERY_S)
            self.save()

    def _flush(self, written: asyncio.Future[None]) -> None:
        entries, self._entries, self._written = self._entries, [], None
        try:
            self.journal.add(entries)
        except Exception as error:  # raised where it is awaited
            if not written.done():
                written.set_exception(error)
            return
        self._progress.returned += len(entries)
        if not written.done():
            written.set_result(None)


def _value(field: Field, answer: Any) -> Any:
    try:
        return field.value_in(answer)
    except LookupError:
        return None
