"""Label rows with one setup: ask for those that the journal lacks, and watch its model."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from evalkit import clock
from evalkit.analysis.comparison.answers import Labels
from evalkit.analysis.scoring.models import expected_model, is_other_model, is_other_snapshot
from evalkit.client.labeller import Prediction
from evalkit.execution.backlog import Work
from evalkit.execution.failures import JOB, WorkStopped
from evalkit.execution.progress import Progress
from evalkit.execution.scheduler import Executor
from evalkit.execution.sender import Sink
from evalkit.servers.identify import ServerChanged
from evalkit.servers.session import ServerSession
from evalkit.store.facts import Response
from evalkit.store.journal import Answers, JobHeader
from evalkit.task.request import Request
from evalkit.text import counted
from evalkit.workflows.label.backlog import Backlog, Row, rendered
from evalkit.workflows.label.journal_writer import JournalWriter
from evalkit.workflows.label.servers import CheckedServer

_CHECK_EVERY_S = 30
_KNOWN_GOOD = 3
_MOST_COUNTED = 1000  # different labels
_HOPELESS_AFTER = 100  # rows given up, with no valid answer yet
_STRANGE_REPLIES = 10  # from another model, with none from the expected one


@dataclass(frozen=True)
class JobContext:
    """What all of a job's labellers share."""

    fields: list[str]  # of the queue
    header: JobHeader
    execute: Executor
    progress: Progress


class ModelLabeller:
    """A setup with its answers in the journal. Each row is asked for once, and then looked up."""

    def __init__(
        self,
        context: JobContext,
        session: ServerSession,
        server: CheckedServer,
        answers: Answers,
    ) -> None:
        self.session, self.server, self.answers = session, server, answers
        self.variant, self.reply_model = server.variant, server.reply_model
        self.asked = self.newly_valid = 0  # rows, since it was made
        self._asking_s = 0.0
        self._asking_since: float | None = None
        self.counts: Counter[str] = Counter()  # of their labels
        self.is_checked = True  # its model was the same after the last answer
        self._context = context
        self._known_good: list[Request] = []
        self._given_up = self._own_replies = self._strange_replies = 0

    @property
    def asking_s(self) -> float:
        """The time for which it has had rows out, since it was made."""
        began = self._asking_since
        return self._asking_s + (0 if began is None else clock.now() - began)

    def rows(self, texts: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
        """Render rows, given by their position and texts, as this setup sends them."""
        return rendered(self.variant, self._context.fields, texts)

    def note_answered(self, rows: Iterable[Row]) -> None:
        """Find a few rows that already have a valid answer, to check the server with."""
        answered = (row for row in rows if self.labels_of([row.key]) != [None])
        for row in islice(answered, _KNOWN_GOOD if self.answers.valid else 0):
            self._known_good += self.variant.shape.requests({str(row.position + 1): row.prompt}, 0)

    def labels_of(self, keys: Sequence[bytes]) -> list[Labels | None]:
        """Return the labels in each key's answer, or None where it has no valid one."""
        paths, found = self.variant.answer_paths, self.answers.get(keys)

        def labels_in(content: str) -> Labels:
            values = dict(zip(paths, json.loads(content), strict=False))
            given = (field for field in self.variant.fields if field.path in values)
            return {field.path: field.label_of(values[field.path]) for field in given}

        entries = (found.get(key, ("", "")) for key in keys)
        return [labels_in(content) if outcome == "valid" else None for outcome, content in entries]

    async def label(self, runs: Iterable[Iterable[Row]]) -> None:
        """Go on until each row has an outcome in the journal. Packs are formed within a run.

        If the model changes, the answers since its last check are deleted, and the job stops.
        """
        try:
            await self.session.server_for(self.server.condition.load)  # a start is not its rate
            await self._send_and_watch(runs)
            await self._check_the_model()
        except ServerChanged as error:
            forgotten = self.answers.journal.forget_unchecked(self.answers.scope)
            raise WorkStopped(
                f"{self.session.settings.secrets.scrub(str(error))}. Deleted "
                f"{counted(forgotten, 'answer')} from since its last check; restore the server"
            ) from None

    async def _send_and_watch(self, runs: Iterable[Iterable[Row]]) -> None:
        """Send the rows, and check the model now and then, until either ends."""
        self._asking_since = began = clock.now()
        tasks = [
            asyncio.ensure_future(self._send(runs)),
            asyncio.ensure_future(self._keep_checking()),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)
        finally:
            self._asking_s, self._asking_since = self._asking_s + clock.now() - began, None
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            await self._check_the_model()

    async def _check_the_model(self) -> None:
        """Ask the server what it serves, and mark the answers from before that as checked."""
        position = self.answers.journal.last_id
        self.is_checked = await self.session.require_unchanged()
        if self.is_checked:
            self.answers.mark_checked(position)

    async def _send(self, runs: Iterable[Iterable[Row]]) -> None:
        """Run the scheduler, with the backlog as its source and the journal as its sink."""
        context, variant, load = self._context, self.variant, self.server.condition.load
        backlog = Backlog(variant, self.answers, load.concurrency)
        writer = JournalWriter(self.answers, backlog, variant, context.progress)
        steps = backlog.steps(runs)

        async def source() -> list[Work]:
            while backlog.is_full:
                writer.has_written.clear()
                await writer.has_written.wait()
            while step := next(steps, None):
                context.progress.returned += step.passed_over
                if step.unsendable:
                    self.answers.add(step.unsendable)
                if step.works:
                    return step.works
                await asyncio.sleep(0)
            return []

        def store(predictions: list[Prediction]) -> Awaitable[None]:
            self._count(predictions)
            return writer.write(predictions)

        checked_s = self.server.facts.setups[variant.name].latency_s or 0.0
        workload = await self.session.workload(load, JOB, checked_s)
        workload = replace(
            workload,
            endpoint=replace(workload.endpoint, reply_model=self.reply_model),
            variant=variant,
            known_good=self._known_good,
            longest_wait_s=self.session.settings.start_timeout_s,
        )
        reconnect = partial(self.session.reconnect, load)
        await context.execute(
            workload, source, Sink(self._record, context.progress.say, store, reconnect)
        )

    def _record(self, response: Response) -> None:
        """Count a response. Raises ServerChanged if replies show another model."""
        if response.role != "check":
            self._context.header.requests += 1
        if response.failure or not response.model:
            return
        expected = self.reply_model = self.reply_model or expected_model(None, [response])
        if response.model == expected or not expected:
            self._own_replies += 1
            return
        self._strange_replies += 1 if is_other_model(response, expected) else 0
        is_replaced = not self._own_replies and self._strange_replies >= _STRANGE_REPLIES
        if is_replaced or is_other_snapshot(response.model, expected):
            raise ServerChanged(f"the model has changed: {response.model} answers, not {expected}")

    def _count(self, predictions: list[Prediction]) -> None:
        """Count final outcomes. Raises WorkStopped if many rows have failed and none has not."""
        self.asked += len(predictions)
        field, counts = self.variant.fields[0], self.counts
        for _, outcome, answer, cause, _ in predictions:
            if outcome == "valid":
                self.newly_valid += 1
                if (label := field.label_in(answer) or "") in counts or len(counts) < _MOST_COUNTED:
                    counts[label] += 1
            elif outcome != "too_long":
                self._given_up += 1
                if (
                    not (self.answers.valid or self.newly_valid)
                    and self._given_up >= _HOPELESS_AFTER
                ):
                    raise WorkStopped(
                        f"none of the first {_HOPELESS_AFTER} rows got a valid answer "
                        f"({outcome}: {cause})"
                    )
