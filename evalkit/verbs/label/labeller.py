"""Label rows with one setup: ask for those that the journal lacks, and watch its model."""

import asyncio
import json
import math
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice

from evalkit import clock
from evalkit.analysis.answers import Labels
from evalkit.analysis.remedies import remedy_of
from evalkit.analysis.scoring import Prediction, expected_model, is_other_model, is_other_snapshot
from evalkit.data.queue import Queue, spread_rows
from evalkit.errors import EvalkitError
from evalkit.execution.concurrency import MAX_PER_REPLICA, ConcurrencyController
from evalkit.execution.failures import WorkStopped
from evalkit.execution.loads import AdaptiveLoop
from evalkit.execution.recovery import RetryFailures
from evalkit.execution.scheduler import Executor, PendingRequest, connections_allowed
from evalkit.execution.sender import Sink
from evalkit.servers.model_check import KnownAnswer
from evalkit.servers.preflight import dialect_for_confidence
from evalkit.servers.server import ServerChanged
from evalkit.servers.session import ServerSession
from evalkit.servers.shape_checks import constrain_variant
from evalkit.stderr import Progress
from evalkit.store.facts import Response
from evalkit.store.journal import Answers, JobHeader
from evalkit.store.race import Condition, Load
from evalkit.task.request import Request
from evalkit.task.shapes.config import OutputConstraint
from evalkit.task.variant import TaskVariant
from evalkit.verbs.label.backlog import EntryFormat, JournalWriter, PendingRows, Row, render_rows
from evalkit.verbs.label.model_watch import JournalSample, ModelWatch, deletion_note, stored_answers
from evalkit.verbs.label.server_check import CheckedServer

_CHECK_INTERVAL_S = 30
_FINAL_CHECK_TIMEOUT_S = 2  # for a job that is being stopped
_KNOWN_GOOD_REQUESTS = 3
_MAX_COUNTED_LABELS = 1000  # different labels
_MAX_FIRST_FAILURES = 100  # rows given up, with no valid answer yet
_MAX_OTHER_MODEL_REPLIES = 10  # from another model, with none from the expected one


@dataclass(frozen=True)
class JobContext:
    """What all of a job's labellers share."""

    queue: Queue
    header: JobHeader
    execute: Executor
    progress: Progress
    workers: int = 1


class ModelLabeller:
    """A setup with its answers in the journal. Each row is asked for once, and then looked up."""

    def __init__(
        self,
        context: JobContext,
        session: ServerSession,
        server: CheckedServer,
        answers: Answers,
    ) -> None:
        self.session = session
        self.server = server
        self.answers = answers
        self.variant = server.variant
        self.reply_model = server.reply_model
        self.asked = self.newly_valid = 0  # rows, since it was made
        self.controller: ConcurrencyController | None = None  # unless the concurrency is fixed
        self._asking_s = 0.0
        self._asking_since: float | None = None
        self.counts: Counter[str] = Counter()  # of their labels
        self.watch = ModelWatch(
            session,
            server,
            answers,
            Sink(self._count_a_check, context.progress.say),
            lambda: self.condition.concurrency,
        )
        self._check_is_due = asyncio.Event()
        self._not_checking = asyncio.Event()  # while the model is asked again, the slots wait
        self.context = context
        self._known_good: list[Request] = []
        # The outcome and cause, once the first rows have all failed.
        self._first_failure: tuple[str, str] | None = None
        self._given_up = self._expected_model_replies = self._other_model_replies = 0

    def adapt_concurrency(self, start: int) -> None:
        """Find the concurrency while rows are sent, beginning at `start`."""
        settings = self.session.settings
        replicas = len(settings.launcher.backend.urls)
        least = max(replicas, self.context.workers)
        most = max(connections_allowed(MAX_PER_REPLICA * replicas), least)
        self.controller = ConcurrencyController(
            start, range(least, most + 1), self.alone_s or math.inf, settings.race.timeout
        )

    @property
    def alone_s(self) -> float:
        """The latency of one request on an idle server, or 0 if that is not known."""
        return self.server.facts.setups[self.variant.name].latency_s or 0.0

    @property
    def condition(self) -> Condition:
        """Its setup, at the concurrency that it has settled on."""
        if self.controller:
            return self.server.condition.setup.under(Load(self.controller.settled))
        return self.server.condition

    @property
    def concurrency(self) -> int:
        """The number of requests that it keeps in flight now."""
        return self.controller.level if self.controller else self.server.condition.concurrency

    @property
    def asking_s(self) -> float:
        """The total time for which it has been sending rows."""
        if self._asking_since is None:
            return self._asking_s
        return self._asking_s + clock.now() - self._asking_since

    def rows(self, texts: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
        """Render rows, given by their position and texts, as this setup sends them."""
        return render_rows(self.variant, self.context.queue.fields, texts)

    def all_rows(self) -> Iterator[Row]:
        """Read the queue again, and render each of its rows."""
        return self.rows(self.context.queue.texts())

    def stored_answers(self) -> JournalSample:
        """Sample the journal's answers to the queue. A few also show whether a server is well."""
        stored = stored_answers(self.answers, self.server, self.all_rows(), self.context.queue.rows)
        for row, _, pack in islice(stored.verified + stored.later, _KNOWN_GOOD_REQUESTS):
            self._known_good += self.variant.shape.requests({row: pack[row]}, 0)
        return stored

    def labels_of(self, keys: Sequence[bytes]) -> list[Labels | None]:
        """Return the labels in each key's answer, or None where it has no valid one."""
        labels_in = EntryFormat(self.variant).labels_in
        found = self.answers.get(keys)
        entries = (found.get(key, ("", "")) for key in keys)
        return [labels_in(content) if outcome == "valid" else None for outcome, content in entries]

    async def find_form(self, variant: TaskVariant) -> OutputConstraint | None:
        """Return the output constraint with which its server takes another variant.

        Raises UnsupportedShape if there is none.
        """
        load = self.server.condition.load
        sink = Sink(self._count_reply, self.context.progress.say)
        server = await self.session.server_for(load)
        async with self.session.requester(load, "check", sink, self.alone_s) as requester:
            requester = replace(requester, replicas=server.reached[:1])
            item = next(iter(variant.prompts))
            plain = variant.with_confidence(False)
            form = (await constrain_variant(requester, plain, server, item, check=True)).form
            if variant.gives_confidence:
                dialect = self.server.facts.dialect
                await dialect_for_confidence(requester, variant.constrained(form), dialect)
        return form

    def adopt_answers(self, other: "ModelLabeller") -> None:
        """Take another labeller's valid answers as its own, for the rows that it has none for."""
        theirs = EntryFormat(other.variant).columns
        places = [theirs.index(column) for column in EntryFormat(self.variant).columns]

        @lru_cache(maxsize=10_000)
        def converted(content: str) -> str:
            values = json.loads(content)
            return json.dumps([values[place] for place in places])

        for entries in other.answers.valid_entries():
            known = self.answers.get([entry.key for entry in entries])
            new = (entry for entry in entries if entry.key not in known)
            self.answers.add([entry._replace(content=converted(entry.content)) for entry in new])

    async def label(self, runs: Iterable[Iterable[Row]]) -> None:
        """Send rows until each has an outcome in the journal. A pack holds rows of one of `runs`.

        If the model changes, the answers since its last check are deleted, and the job stops.
        """
        with self._stopping_at_a_change():
            await self.session.server_for(self.server.condition.load)  # a start is not its rate
            try:
                await self._send_and_watch(runs)
            except (asyncio.CancelledError, WorkStopped):
                await self._check_as_it_stops()
                raise
            await self.watch.check_the_server()

    async def check_before_writing(self) -> None:
        """Ask the model again, and stop the job if it has changed."""
        with self._stopping_at_a_change():
            await self.watch.check_before_writing()

    @contextmanager
    def _stopping_at_a_change(self) -> Iterator[None]:
        """Turn a change of model into WorkStopped, and delete the unverified answers."""
        try:
            yield
        except ServerChanged as error:
            cause = self.session.settings.secrets.scrub(str(error))
            raise WorkStopped(
                f"{cause}. {deletion_note(self.watch.forget(error))}; restore the server"
            ) from None

    async def _check_as_it_stops(self) -> None:
        """Check the server once more, so that the last answers are trusted or deleted now."""
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.watch.check_the_server(), _FINAL_CHECK_TIMEOUT_S)
        except ServerChanged as error:
            self.context.progress.say(
                f"The server has changed. {deletion_note(self.watch.forget(error))}."
            )

    async def _send_and_watch(self, runs: Iterable[Iterable[Row]]) -> None:
        """Send the rows, and check the model now and then, until either ends."""
        self._asking_since = began = clock.now()
        self._not_checking.set()
        tasks = [
            asyncio.ensure_future(self._send(runs)),
            asyncio.ensure_future(self._keep_checking()),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)
        finally:
            self._asking_s += clock.now() - began
            self._asking_since = None
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _keep_checking(self) -> None:
        """Check the server at intervals, and ask the model again whenever that is due."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._check_is_due.wait(), _CHECK_INTERVAL_S)
            self._check_is_due.clear()
            if failure := self._first_failure:
                self._first_failure = None
                await self._require_any_valid_answer(*failure)
            await self.watch.check_the_server()
            if self.watch.is_due:
                self._not_checking.clear()
                await self.watch.check_the_model()
                if self.controller:
                    self.controller.restart_window()
            self._not_checking.set()

    async def _send(self, runs: Iterable[Iterable[Row]]) -> None:
        """Run the scheduler, with the backlog as its source and the journal as its sink."""
        context = self.context
        variant = self.variant
        load = self.server.condition.load
        pending = PendingRows(variant, self.answers)
        writer = JournalWriter(self.answers, pending, variant, context.progress)
        steps = pending.steps(runs)
        controller = self.controller
        has_more_rows = True

        async def source() -> list[PendingRequest]:
            nonlocal has_more_rows
            while pending.is_full(self.concurrency):
                writer.has_written.clear()
                await writer.has_written.wait()
            while step := next(steps, None):
                context.progress.returned += step.passed_over
                if step.unsendable:
                    self.answers.add(step.unsendable)
                if step.works:
                    return step.works
                await asyncio.sleep(0)
            has_more_rows = False
            return []

        def record(response: Response) -> None:
            self._record(response)
            if not controller or response.role == "check":
                return
            if response.unreachable:
                controller.restart_window()
            elif has_more_rows or pending.can_fill(controller.level):
                controller.note(response)

        def store(predictions: list[Prediction]) -> Awaitable[None]:
            self._count(predictions, pending)
            written = writer.write(predictions)
            if self._not_checking.is_set():
                return written
            return after_the_check(written)

        async def after_the_check(written: Awaitable[None]) -> None:
            await written
            await self._not_checking.wait()

        policy = partial(RetryFailures, longest_wait_s=self.session.settings.start_timeout_s)
        workload = await self.session.workload(load, policy, self.alone_s)
        workload = replace(
            workload,
            endpoint=replace(workload.endpoint, reply_model=self.reply_model),
            variant=variant,
            known_good=self._known_good,
        )
        sink = Sink(record, context.progress.say, store, partial(self.session.reconnect, load))
        if controller:
            controller.restart_window()
            workload = replace(workload, load=AdaptiveLoop(controller.levels[-1]))
            sink = sink._replace(next_level=controller.next_level)
        await context.execute(workload, sink, source)

    def _record(self, response: Response) -> None:
        """Count a response, and have the model checked once a server is back from an outage."""
        self._count_reply(response)
        if self.watch.sees_a_return(response):
            self._not_checking.clear()
            self._check_is_due.set()

    def _count_a_check(self, response: Response) -> None:
        self.context.header.repeated_requests += 1
        self._count_reply(response)

    def _count_reply(self, response: Response) -> None:
        """Count a response. Raises ServerChanged if replies show another model."""
        if response.role != "check":
            self.context.header.requests += 1
        if response.failure or not response.model:
            return
        expected = self.reply_model = self.reply_model or expected_model(None, [response])
        if response.model == expected or not expected:
            self._expected_model_replies += 1
            return
        if is_other_model(response, expected):
            self._other_model_replies += 1
        is_replaced = (
            not self._expected_model_replies
            and self._other_model_replies >= _MAX_OTHER_MODEL_REPLIES
        )
        if is_replaced or is_other_snapshot(response.model, expected):
            raise ServerChanged(f"the model has changed: {response.model} answers, not {expected}")

    def _count(self, predictions: list[Prediction], pending: PendingRows) -> None:
        """Count final outcomes. Call for a check once many rows have failed and none is valid."""
        self.asked += len(predictions)
        fields = self.variant.fields
        counts = self.counts
        size = self.variant.pack_size
        for place, (row, outcome, answer, cause, _) in enumerate(predictions):
            if place % size == 0:
                pack = {p.row: pending.prompt_of(p.row) for p in predictions[place : place + size]}
            if outcome == "valid":
                self.newly_valid += 1
                labels = {field.path: field.label_in(answer) for field in fields}
                label = labels[fields[0].path]
                self.watch.note(KnownAnswer(row, labels, pack), label)
                if (label or "") in counts or len(counts) < _MAX_COUNTED_LABELS:
                    counts[label or ""] += 1
            elif outcome != "too_long":
                self._given_up += 1
                if self._given_up == _MAX_FIRST_FAILURES and not self._has_valid_answer:
                    self._first_failure = outcome, cause
                    self._not_checking.clear()
                    self._check_is_due.set()

    @property
    def _has_valid_answer(self) -> bool:
        return bool(self.answers.valid or self.newly_valid)

    async def _require_any_valid_answer(self, outcome: str, cause: str) -> None:
        """Try rows from all over the queue, as the first ones failed. Stop the job if all fail."""
        texts = spread_rows(row for row in self.context.queue.texts() if any(row[1]))
        rows = [row for row in self.rows(reversed(texts)) if not row.outcome]
        sink = Sink(self._count_reply, self.context.progress.say)
        async with self.session.requester(self.server.condition.load, "check", sink) as requester:
            for row in rows:
                (request,) = self.variant.shape.requests({str(row.position + 1): row.prompt}, 0)
                replica = requester.replicas[0]
                response, _ = await requester.sender.send_within_limits(request, "check", replica)
                if self.variant.read(response)[0].outcome == "valid":
                    return
        raise EvalkitError(
            f"none of the first {_MAX_FIRST_FAILURES} rows got a valid answer, nor did {len(rows)} "
            f"from all over the file ({outcome}: {cause}). {remedy_of(outcome, cause)} "
            "With that changed, add --resume"
        )
