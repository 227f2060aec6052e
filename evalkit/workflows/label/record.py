"""Where a job keeps its state: its options, and its header in the journal."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from evalkit import clock
from evalkit.data.writers.base import Answer
from evalkit.errors import InputError
from evalkit.execution.spending import Ledger
from evalkit.store.journal import JobHeader, Journal, open_journal
from evalkit.workflows.label.labeller import ModelLabeller
from evalkit.workflows.label.output import require_replaceable
from evalkit.workflows.race.start import RunOptions

_TO_DISK_EVERY_S = 1


@dataclass(frozen=True, kw_only=True)
class JobOptions(RunOptions):
    """Where a job writes, and what it must achieve."""

    journal: Path | None = None
    min_valid: float
    is_temporary: bool = False  # the output is only read back, and the job is never resumed
    answers: list[Answer] | None = None  # takes each row's added cells


class JobRecord:
    """One output's header in its journal."""

    def __init__(self, journal: Journal, name: str, began: float, max_cost: float | None) -> None:
        before = journal.header(name)
        self.journal = journal
        self.name = name
        self._counted_until = began
        self.header = before or JobHeader()
        self.is_resumed = before is not None
        self._is_waiting = False
        self._max_cost = max_cost
        self.known_as(name)

    def known_as(self, key: str) -> None:
        """Count the job's cost, and keep its cascade's labels, with the calls that had this key."""
        self.key = key
        store = partial(self.journal.save_accounts, key)
        self.ledger = Ledger(self.journal.accounts(key), self._max_cost, store, self._counted_until)

    def save(self) -> None:
        """Write the header with the time spent so far, and force the journal onto the disk."""
        self._count_the_time()
        self.ledger.save()
        self.journal.save(self.name, self.header)

    @contextmanager
    def waiting_for_the_first_stage(self) -> Iterator[None]:
        """Count the time in this block as that of a cascade's first stage."""
        self._count_the_time()
        self._is_waiting = True
        try:
            yield
        finally:
            self._count_the_time()
            self._is_waiting = False

    def _count_the_time(self) -> None:
        now = clock.now()
        passed_s = now - self._counted_until
        self._counted_until = now
        self.header.spent_s += passed_s
        self.header.first_stage_s += passed_s if self._is_waiting else 0

    @asynccontextmanager
    async def saving(self, labeller: ModelLabeller) -> AsyncIterator[None]:
        """Save the header at first, every second, and at the end."""
        header = self.header
        asked_before = self.header.rows_asked
        job = asyncio.current_task()
        assert job
        asking_before_s = header.asking_s

        def save() -> None:
            header.rows_asked = asked_before + labeller.asked
            header.asking_s = asking_before_s + labeller.asking_s
            header.reply_model = labeller.reply_model
            self.save()

        async def keep_saving() -> None:
            try:
                while True:
                    await asyncio.sleep(_TO_DISK_EVERY_S)
                    save()
            except Exception:
                job.cancel()  # which raises this error below
                raise

        save()
        saving = asyncio.ensure_future(keep_saving())
        try:
            yield
        finally:
            saving.cancel()
            await asyncio.wait([saving])
            if not saving.cancelled():
                saving.result()
            save()


@contextmanager
def open_record(options: JobOptions, began: float) -> Iterator[JobRecord]:
    """Open the journal. Raises InputError if the output or an earlier job would be overwritten."""
    output = options.output
    own = output.with_name(f"{output.name}.journal")
    path = options.journal or own
    for folder in (output.parent, path.parent):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(output.parent, os.W_OK):
        raise InputError(
            f"cannot write to {output.parent}: it is read-only, or permission is denied"
        )
    name = "" if path.resolve() == own.resolve() else os.path.relpath(output, path.parent)
    with open_journal(path) as journal:
        record = JobRecord(journal, name, began, options.max_cost)
        require_replaceable(output, record.header.output_digests if options.resume else [])
        if record.is_resumed and not options.resume:
            anew = "name another -o" if options.journal else "delete it to start anew"
            raise InputError(f"{path} holds a job for {output.name}: add --resume, or {anew}")
        try:
            yield record
        finally:
            # Otherwise a cap that the preflight alone has reached would start anew.
            journal.is_worth_keeping = bool(options.max_cost and record.ledger.spent.cost)
