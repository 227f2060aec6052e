"""Keeping the journal while requests are out: one write for all that came in a turn of the loop."""

import asyncio
from collections.abc import Awaitable, Sequence

from evalkit import clock
from evalkit.execution.progress import Progress
from evalkit.store.facts import Response
from evalkit.store.journal import Entry, Journal, JournalHeader

_TO_DISK_EVERY_S = 1


class Scribe:
    def __init__(
        self, journal: Journal, head: JournalHeader, progress: Progress, began: float
    ) -> None:
        self.head = head
        self.valid = progress.returned = journal.count("valid")
        self.journal, self.progress, self._counted_until = journal, progress, began
        self._entries: list[Entry] = []
        self._written: asyncio.Future[None] | None = None

    def write(self, entries: Sequence[Entry]) -> Awaitable[None]:
        self._entries += entries
        if self._written is None:
            loop = asyncio.get_running_loop()
            self._written = loop.create_future()
            loop.call_soon(self._flush, self._written)
        return self._written

    def count(self, response: Response) -> None:
        self.head.requests += 1
        self.head.usage.add(response)

    def save(self) -> None:
        now = clock.now()
        self.head.spent_s += now - self._counted_until
        self._counted_until = now
        self.journal.save(self.head)

    async def keep_saving(self) -> None:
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
        self.valid += sum(entry.outcome == "valid" for entry in entries)
        self.progress.returned += len(entries)
        if not written.done():
            written.set_result(None)
