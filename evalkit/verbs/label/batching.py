"""`label --batch`: send a job's rows through a provider's batch route, and collect the answers.

A batch is in the journal before its file is uploaded, and each further step is stored before the
next. So a resumed job finds every batch that may exist, and sends no row that awaits one.
"""

import asyncio
import math
import re
import secrets
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, aclosing, suppress
from functools import partial
from itertools import chain, islice
from typing import TypeVar

from evalkit import clock
from evalkit.client.batch_results import result_lines
from evalkit.client.batches import BatchApi, BatchStatus, ProviderError, request_line
from evalkit.client.endpoint import Endpoint
from evalkit.errors import InputError
from evalkit.execution.failures import CapReached, WorkStopped, backoff_s, is_refused
from evalkit.execution.sender import BackendClient
from evalkit.execution.spending import RequestSize
from evalkit.store.batches import Batch, BatchBook, Line
from evalkit.task.request import unique_mark
from evalkit.text import counted, figure, listed
from evalkit.verbs.label.backlog import Row
from evalkit.verbs.label.batch_lines import BatchFile, BatchLines
from evalkit.verbs.label.labeller import ModelLabeller
from evalkit.verbs.label.opening import Opener

MAX_LINES = 50_000
_MAX_FILE_BYTES = 95_000_000  # OpenAI takes 200 MB, and others 100
_FIRST_POLL_S = 0.5
_MAX_POLL_S = 60
_POLL_GROWTH = 1.3
_MAX_FRUITLESS_ROUNDS = 2
_MAX_REFUSALS = 20  # in a row, for the quota; halving 50,000 lines to one takes 16
_OVER_A_LIMIT = re.compile(
    r"token_limit_exceeded|enqueued|too large|too many (?!requests)|"
    r"HTTP 413|maximum.{0,40}(size|requests|lines)",
    re.IGNORECASE,
)
_T = TypeVar("_T")


async def label_in_batches(labeller: ModelLabeller, opener: Opener, *, cancels: bool) -> None:
    """Send batches until every row that can be sent has an outcome, or cancel the open ones."""
    if labeller.variant.decides:
        raise InputError("a batch holds chat requests, and no decisions: leave out --batch")
    server = await labeller.session.server_for(labeller.server.condition.load)
    endpoint = server.endpoint.without_streams()
    async with (
        aclosing(BatchApi(endpoint)) as api,
        aclosing(BackendClient(endpoint, cache_salt=unique_mark())) as client,
    ):
        job = _BatchJob(labeller, opener, api, client, cancels=cancels)
        try:
            await job.require_routes(endpoint)
            with opener.display.progress.showing(
                "Waiting for batches", opener.queue.rows, job.status
            ):
                await job.recover()
                await (job.cancel() if cancels else job.run())
        except ProviderError as error:
            raise WorkStopped(
                f"the provider's batch route failed ({error}){job.still_running}"
            ) from None
        except asyncio.CancelledError:
            if job.still_running:
                opener.display.say(f"Interrupted{job.still_running}.")
            raise


class _BatchJob:
    """One call's work on a job's batches: `recover` them, and then `run` or `cancel`."""

    def __init__(
        self,
        labeller: ModelLabeller,
        opener: Opener,
        api: BatchApi,
        client: BackendClient,
        *,
        cancels: bool,
    ) -> None:
        settings = labeller.session.settings
        self._labeller = labeller
        record = self._record = opener.record
        self._display = opener.display
        self._api = api
        self._encode = client.body
        self._patience_s = settings.start_timeout_s
        self._book = BatchBook(record.journal, record.name)
        backend = settings.launcher.backend.at_batch_prices()
        self._meter = record.ledger.meter(f"batches at {record.header.place[:16]}", backend)
        self._lines = BatchLines(labeller, client.endpoint, self._book, self._meter, record.header)
        self._statuses: dict[str, BatchStatus] = {}  # of the open batches, by name
        self._max_lines = MAX_LINES
        self._max_open = math.inf
        self._refusals = 0
        self._fruitless_rounds = 0
        self._cancels = cancels
        self._has_progressed = False  # in this round
        self._fault = ""  # why a batch of this round gave nothing
        self._stop = ""  # why no more is to be sent

    @property
    def still_running(self) -> str:
        """The end of a sentence that names the open batches, and says what to do with them."""
        if not (ids := [batch.batch_id or batch.name for batch in self._book.open]):
            return ""
        return (
            f". The provider still has {listed(ids, 5)}. The same command with --resume collects "
            "the answers, and with --resume --cancel it cancels what is not done"
        )

    def status(self) -> str:
        """Return the end of the progress line."""
        states = [status.state.replace("_", " ") for status in self._statuses.values()]
        return "batches: " + ", ".join(f"{states.count(s)} {s}" for s in dict.fromkeys(states))

    async def require_routes(self, endpoint: Endpoint) -> None:
        """Raise InputError if the provider has no batch route."""
        try:
            if endpoint.engine.api != "openai":
                raise ProviderError("Ollama has none", 404)
            await self._patiently(self._api.require_routes)
        except ProviderError as error:
            if error.is_passing or self._book.batches:
                raise
            raise InputError(
                f"the server has no batch route ({error}): leave out --batch"
            ) from None

    async def recover(self) -> None:
        """Finish the step at which an earlier call left each batch, and collect ended ones."""
        if not self._cancels and any(
            batch.scope != self._labeller.answers.scope for batch in self._book.open
        ):
            raise InputError(
                "the request has changed, and this job's batches are of the earlier "
                "one: collect them with the earlier command, or add --cancel to discard them"
            )
        for batch in list(self._book.batches):
            if batch.files_to_delete is not None:
                await self._delete_files(batch)
            elif not batch.batch_id:
                await self._find(batch)
        for batch in self._book.open:  # the cap or the prices may be new
            sizes = (line.body_bytes for line in self._book.lines_of(batch))
            batch.most_cost = sum(
                self._most_cost(RequestSize(size, batch.output_cap, is_dialect_trial=False))
                for size in sizes
            )
        await self._poll()
        # What went wrong before this call is no reason to stop it.
        self._stop = ""
        self._fault = ""

    @property
    def _why_stopped(self) -> str:
        """Why no more is to be sent, or nothing if more is."""
        for batch in self._book.batches:
            if batch.other_model:
                return (
                    f"the model has changed: in {batch.batch_id}, {batch.other_model}. Those "
                    "answers are not used, and stay at the provider. Once the model is restored, "
                    "add --cancel to discard them, and then resume without it"
                )
        return self._stop

    async def _find(self, batch: Batch) -> None:
        """Find out whether a batch was created. If not, give it up."""
        if not batch.file_id:
            uploaded = list[str]()
            with suppress(ProviderError):  # not every provider lists its files
                uploaded = await self._api.files_named(_file_name(batch))
            await self._close(batch, uploaded)
        elif found := await self._patiently(partial(self._api.batch_of, batch.file_id)):
            self._note(batch, found)
        else:
            await self._close(batch, [batch.file_id])

    async def cancel(self) -> None:
        """Cancel the open batches, collect what they have finished, and stop the job."""
        count = len(self._book.open)
        for batch in self._book.open:
            assert batch.batch_id
            if self._statuses[batch.name].state != "cancelling":
                await self._patiently(partial(self._api.cancel, batch.batch_id))
        await self._wait_until(lambda: not self._book.open)
        raise WorkStopped(
            f"cancelled {counted(count, 'batch')}, and the journal has "
            f"{counted(self._labeller.answers.valid, 'answer')}. Leave out --cancel to go on"
        )

    async def run(self) -> None:
        """Send rounds of batches. Each round has the rows that the earlier ones left unanswered."""
        while True:
            self._has_progressed = False
            self._fault = ""
            has_sent = await self._send_round(self._labeller.all_rows()) or self._book.open
            await self._wait_until(lambda: not self._book.open)
            self._fruitless_rounds = (
                0 if self._has_progressed else self._fruitless_rounds + bool(self._fault)
            )
            if self._fruitless_rounds == _MAX_FRUITLESS_ROUNDS:
                self._stop = self._fault
            if self._why_stopped:
                raise WorkStopped(self._why_stopped)
            if not has_sent:
                return
            if self._refusals:
                await asyncio.sleep(backoff_s(self._refusals))

    async def _send_round(self, rows: Iterable[Row]) -> bool:
        """Submit the rows that lack an outcome, as room allows. Return whether there were any."""
        file = None
        has_rows = False
        with ExitStack() as files:
            for keys, request in self._lines.requests(rows):
                has_rows = True
                body = self._encode(request)
                size = RequestSize.of(body, is_dialect_trial=False)
                if file and not self._has_room(file, size):
                    await self._submit(file)
                    file = None
                if not file:
                    await self._wait_for_room(size)
                    if self._why_stopped:
                        return True
                    name = secrets.token_hex(8)
                    file = BatchFile(
                        Batch(
                            name=name,
                            scope=self._labeller.answers.scope,
                            output_cap=size.output_cap,
                        )
                    )
                    files.enter_context(file.content)
                file.content.write(request_line(f"{file.batch.name}-{len(file.lines)}", body))
                file.lines.append(Line(b"".join(keys), len(body)))
                file.batch.most_cost += self._most_cost(size)
                file.batch.output_cap = size.output_cap and max(
                    size.output_cap, file.batch.output_cap or 0
                )
                if not len(file.lines) % 1000:
                    await asyncio.sleep(0)  # so that Ctrl-C is noticed
            if file:
                await self._submit(file)
        return has_rows

    def _most_cost(self, size: RequestSize) -> float:
        return self._meter.most_cost(size) if self._record.ledger.cap else 0.0

    def _money_left(self) -> float:
        """Return the part of the cap that is neither spent nor set aside for an open batch."""
        if not self._record.ledger.cap:
            return math.inf
        return self._record.ledger.left() - sum(batch.most_cost for batch in self._book.open)

    def _has_room(self, file: BatchFile, size: RequestSize) -> bool:
        """Return whether a file can take one more request."""
        return (
            len(file.lines) < self._max_lines
            and file.content.tell() + size.body_bytes < _MAX_FILE_BYTES
            and file.batch.most_cost + self._most_cost(size) <= self._money_left()
        )

    async def _wait_for_room(self, size: RequestSize) -> None:
        """Wait until the quota and the cap allow another batch. Raises CapReached if none will."""

        def can_afford() -> bool:
            return self._most_cost(size) <= self._money_left()

        await self._poll()
        await self._wait_until(
            lambda: not self._book.open or (len(self._book.open) < self._max_open and can_afford())
        )
        if not can_afford() and not self._why_stopped:
            further = f"further requests, at up to {figure(self._most_cost(size))} each,"
            raise CapReached(self._record.ledger.stop_message(further))

    async def _submit(self, file: BatchFile) -> None:
        """Upload a file, and begin its batch. A call that may have failed late is not repeated."""
        batch = file.batch
        self._record.header.is_batching = True
        self._book.add(batch, file.lines)
        self._record.save()
        try:
            batch.file_id = await self._api.upload(_file_name(batch), file.content)
            self._save(batch)
            self._note(batch, await self._api.create(batch.file_id))
            self._display.say(
                f"Submitted {counted(len(file.lines), 'request')} as {batch.batch_id}"
            )
        except ProviderError as error:
            await self._find(batch)
            if _OVER_A_LIMIT.search(str(error)):
                self._make_room(len(file.lines), str(error))
            elif not error.is_passing:
                raise
            elif not batch.batch_id:
                self._count_refusal(str(error))
        finally:
            file.content.close()

    def _make_room(self, lines: int, error: str) -> None:
        """After a refusal for its size, have a batch wait for the others, or else halve it."""
        if others := len(self._book.open):
            self._max_open = others
        else:
            self._max_open = 1
            self._max_lines = max(min(self._max_lines, lines // 2), 1)
        if not self._refusals:
            self._display.say(f"The provider has no room for a batch, so fewer go at once: {error}")
        if not others:
            self._count_refusal(error)

    def _count_refusal(self, error: str) -> None:
        self._refusals += 1
        if self._refusals >= _MAX_REFUSALS:
            self._stop = f"the provider takes no batch ({error})"

    async def _wait_until(self, is_done: Callable[[], bool]) -> None:
        """Poll the open batches, ever more seldom, and collect each as it ends."""
        wait_s = _FIRST_POLL_S
        while not is_done():
            await asyncio.sleep(wait_s)
            await self._poll()
            wait_s = min(_POLL_GROWTH * wait_s, _MAX_POLL_S)

    async def _poll(self) -> None:
        """Ask about each open batch, and collect those that have ended."""
        for batch in self._book.open:
            assert batch.batch_id
            try:
                status = await self._patiently(partial(self._api.status, batch.batch_id))
                self._statuses[batch.name] = status
                if status.has_ended:
                    await self._collect(batch, status)
            except ProviderError as error:
                if not self._cancels or error.status not in (200, 404):
                    raise
                self._display.warn([f"{batch.batch_id} is given up: {error}"])
                await self._close(batch, [*filter(None, [batch.file_id])])
        finished = sum(status.finished for status in self._statuses.values())
        self._display.progress.returned = (
            self._labeller.answers.valid + finished * self._labeller.variant.pack_size
        )

    async def _collect(self, batch: Batch, status: BatchStatus) -> None:
        """Store an ended batch's answers, and note any reason to send less, or no more."""
        lines = len(self._book.lines_of(batch))
        with ExitStack() as stack:
            files = [stack.enter_context(tempfile.TemporaryFile()) for _ in status.result_files]
            for file_id, file in zip(status.result_files, files, strict=True):
                await self._patiently(partial(self._api.download, file_id, file))
            results = result_lines(chain(*files))
            first = list(islice(results, 1))
            if status.finished and not first:  # sending them again would pay twice
                raise ProviderError(f"the results of {status.id} cannot be read", 200)
            results = chain(first, results)
            collected = self._lines.store(batch, results, is_complete=status.state == "completed")
        await self._close(batch, [*filter(None, [batch.file_id]), *status.result_files])
        if collected.answered:
            self._has_progressed = True
            self._refusals = 0
            self._max_open += 1  # the quota may have been another job's
            self._max_lines = min(self._max_lines * 5 // 4 + 1, MAX_LINES)
        if status.state == "cancelled":
            self._stop = f"{status.id} was cancelled at the provider"
        elif status.state == "failed" and _OVER_A_LIMIT.search(status.error):
            self._make_room(lines, status.error)
        elif status.state == "failed":
            self._stop = f"the provider refused {status.id}: {status.error or 'it gave no reason'}"
        elif fault := collected.fault:
            self._fault = f"every request of {status.id} failed: {fault.error}"
            if is_refused(fault):
                self._stop = self._fault
        elif status.state == "expired":
            self._fault = f"{status.id} expired with no answer"
            self._display.say(f"{status.id} expired, so its other rows are sent again")

    async def _close(self, batch: Batch, files: list[str]) -> None:
        """Store that a batch is done with, together with its cost, and delete its files."""
        self._book.release(self._book.lines_of(batch))
        self._statuses.pop(batch.name, None)
        batch.files_to_delete = files
        self._save(batch)
        await self._delete_files(batch)

    async def _delete_files(self, batch: Batch) -> None:
        if batch.other_model and not self._cancels:
            return
        for file_id in batch.files_to_delete or ():
            try:
                await self._patiently(partial(self._api.delete, file_id))
            except ProviderError as error:
                self._display.warn([f"{file_id} could not be deleted at the provider: {error}"])
        self._book.remove(batch)
        self._record.save()

    def _note(self, batch: Batch, status: BatchStatus) -> None:
        """Store the id that the provider has given a batch."""
        batch.batch_id = status.id
        self._statuses[batch.name] = status
        self._save(batch)

    def _save(self, batch: Batch) -> None:
        self._book.update(batch)
        self._record.save()

    async def _patiently(self, call: Callable[[], Awaitable[_T]]) -> _T:
        """Make a call that is safe to repeat, and again while it fails for a passing reason."""
        began = clock.now()
        failures = 0
        while True:
            try:
                return await call()
            except ProviderError as error:
                if not error.is_passing or clock.now() - began > self._patience_s:
                    raise
                failures += 1
                if failures == 1:
                    self._display.say(f"Waiting for the provider: {error}")
            await asyncio.sleep(backoff_s(failures))


def _file_name(batch: Batch) -> str:
    return f"evalkit-{batch.name}.jsonl"
