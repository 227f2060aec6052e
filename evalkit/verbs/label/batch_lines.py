"""Write a job's rows as the lines of a batch, and store the answers in its results."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from typing import IO

from evalkit.analysis.scoring import (
    Prediction,
    is_other_model,
    is_other_snapshot,
    predictions_in,
)
from evalkit.client.batch_results import ResultLine
from evalkit.client.endpoint import Endpoint
from evalkit.execution.failures import attempts_allowed
from evalkit.execution.spending import Meter, RequestSize
from evalkit.execution.token_limits import too_long_cause
from evalkit.store.batches import Batch, BatchBook, Line
from evalkit.store.facts import Response
from evalkit.store.journal import Entry, JobHeader, key_of
from evalkit.task.request import Request
from evalkit.verbs.label.backlog import EntryFormat, Row, in_small_batches
from evalkit.verbs.label.labeller import ModelLabeller

_ENTRIES_PER_COMMIT = 2000
_MAX_OWN_FIRST_FAILURES = 20  # if more new rows fail, and none succeeds, the fault is not theirs
_ACCOUNT_STATUSES = (401, 402, 403, 404, 429)


@dataclass
class BatchFile:
    """A file of requests that is being written."""

    batch: Batch
    lines: list[Line] = field(default_factory=list)
    content: IO[bytes] = field(default_factory=tempfile.TemporaryFile)


@dataclass
class Collected:
    """What came of a batch's lines."""

    answered: int = 0  # lines, validly or not
    fault: Response | None = None  # where none was answered, and its rows are not to blame


class BatchLines:
    """Turns one labeller's rows into requests for batches, and their results into entries."""

    def __init__(
        self,
        labeller: ModelLabeller,
        endpoint: Endpoint,
        book: BatchBook,
        meter: Meter,
        header: JobHeader,
    ) -> None:
        self._header = header
        self._labeller = labeller
        self._variant = labeller.variant
        self._answers = labeller.answers
        self._endpoint = endpoint
        self._book = book
        self._meter = meter
        self._format = EntryFormat(self._variant)
        self._limits = labeller.session.known.token_limits
        self._empty_request = cache(self._request_without_text)

    def requests(self, rows: Iterable[Row]) -> Iterator[tuple[list[bytes], Request]]:
        """Yield the request of each row that has no outcome and awaits no batch, with its keys.

        A row that has failed before is asked alone, and in full.
        """
        pack: dict[bytes, str] = {}
        for some in in_small_batches(row for row in rows if not row.outcome):
            prompts = {row.key: row.prompt for row in some}
            done = self._answers.get([*prompts]).keys() | self._book.awaited(prompts)
            new = [key for key in prompts if key not in done]
            self._book.claim(new)
            failed = self._book.failures(self._answers.scope, new)
            for key in new:
                if key in failed:
                    request = self._request({key: prompts[key]})
                    yield [key], request.in_full() if request.early_end else request
                    continue
                pack[key] = prompts[key]
                if len(pack) == self._variant.pack_size:
                    yield [*pack], self._request(pack)
                    pack = {}
        if pack:
            yield [*pack], self._request(pack)

    def _request(self, prompts: dict[bytes, str]) -> Request:
        numbered = {str(number): prompt for number, prompt in enumerate(prompts.values())}
        (request,) = self._variant.shape.requests(numbered, 0)
        return self._limits.applied_to(request) if self._limits else request

    def _request_without_text(self, rows: int) -> Request:
        return self._variant.shape.requests(dict.fromkeys(map(str, range(rows)), ""), 0)[0]

    def store(self, batch: Batch, results: Iterable[ResultLine], *, is_complete: bool) -> Collected:
        """Store a batch's answers, and count its tokens. Results may be in any order, or repeated.

        A row that has failed is left without an outcome for as long as it has attempts left.
        """
        lines = self._book.lines_of(batch)
        if batch.scope != self._answers.scope:  # of an earlier request, so only its cost counts
            for result in (result for result in results if result.was_run):
                self._count(batch, lines[0], self._response(result, 1))
            return Collected()
        failed: dict[int, Response] = {}
        entries = self._valid_entries(batch, lines, results, failed, is_complete=is_complete)
        valid = 0
        while some := list(islice(entries, _ENTRIES_PER_COMMIT)):
            valid += len(some)
            known = self._answers.get([entry.key for entry in some])
            self._add([entry for entry in some if known.get(entry.key, ("",))[0] != "valid"])
        answered = valid + sum(not response.failure for response in failed.values())
        own = (n for n, response in failed.items() if not self._is_too_long(lines[n], response))
        if (
            not answered
            and (suspects := list(own))
            and self._is_not_their_fault(lines, failed, suspects)
        ):
            return Collected(fault=failed[suspects[0]])
        for number, response in failed.items():
            self._count_attempt(batch, lines[number], response)
        return Collected(answered)

    def _valid_entries(
        self,
        batch: Batch,
        lines: list[Line],
        results: Iterable[ResultLine],
        failed: dict[int, Response],
        *,
        is_complete: bool,
    ) -> Iterator[Entry]:
        """Yield the valid answers, and put each line that lacks any into `failed`."""
        numbers = {f"{batch.name}-{number}": number for number in range(len(lines))}
        for result in results:
            if (number := numbers.get(result.custom_id)) is None:
                continue
            keys = lines[number].keys
            if not result.was_run:
                is_complete = False
                continue
            response = self._response(result, len(keys))
            if response.failure and number in failed:
                continue
            self._count(batch, lines[number], response)
            if self._is_of_another_model(response):
                expected = self._labeller.reply_model
                batch.other_model = f"{response.model} answered, not {expected}"
                del numbers[result.custom_id]
                continue
            predictions = predictions_in(response, self._variant)
            valid = [(k, p) for k, p in zip(keys, predictions, strict=True) if p.outcome == "valid"]
            yield from (self._format.entry(key, prediction) for key, prediction in valid)
            failed[number] = response
            if len(valid) == len(keys):
                del failed[number]
            if not response.failure:  # after an error, a repeated line may still bring an answer
                del numbers[result.custom_id]
        for number in set(numbers.values()) - failed.keys() if is_complete else ():
            items = self._empty_request(len(lines[number].keys)).items
            error = "its batch was completed without a result for it"
            failed[number] = Response(role="scored", items=items, failure="cut", error=error)
            self._count(batch, lines[number], failed[number])

    def _response(self, result: ResultLine, rows: int) -> Response:
        return result.response_to(self._empty_request(rows), self._endpoint)

    def _is_of_another_model(self, response: Response) -> bool:
        """Return whether a response names another model or snapshot than the job's first did."""
        labeller = self._labeller
        expected = labeller.reply_model = labeller.reply_model or response.model or None
        return is_other_model(response, expected) or is_other_snapshot(
            response.model, expected or ""
        )

    def _count(self, batch: Batch, line: Line, response: Response) -> None:
        size = RequestSize(line.body_bytes, batch.output_cap, is_dialect_trial=False)
        self._meter.count_unreserved(size, response)
        self._header.requests += 1

    def _add(self, entries: list[Entry]) -> None:
        self._answers.add(entries)
        self._labeller.asked += len(entries)
        self._labeller.newly_valid += sum(entry.outcome == "valid" for entry in entries)

    def _is_too_long(self, line: Line, response: Response) -> str | None:
        """Return why a line did not fit the context, or None. Its size stands for its text."""
        if not response.failure:
            return None
        request = replace(self._empty_request(len(line.keys)), prompt="x" * line.body_bytes)
        return too_long_cause(request, response, self._endpoint)

    def _is_not_their_fault(
        self, lines: list[Line], failed: dict[int, Response], suspects: list[int]
    ) -> bool:
        """Return whether the account, the model or the provider made all these lines fail."""
        if not self._answers.valid or any(failed[n].status in _ACCOUNT_STATUSES for n in suspects):
            return True
        keys = ([lines[number].keys[0]] for number in suspects)
        first_failures = sum(not self._book.failures(self._answers.scope, key) for key in keys)
        return first_failures > _MAX_OWN_FIRST_FAILURES

    def _count_attempt(self, batch: Batch, line: Line, response: Response) -> None:
        """Count a failed attempt of a line's rows. The last one is stored as the outcome."""
        scope = self._answers.scope
        keys = line.keys
        request = self._empty_request(len(keys))
        is_raised = self._raises_the_cap(batch, request, response)
        earlier = self._book.failures(scope, keys)
        answer = b"" if response.failure else key_of(response.text)
        too_long = self._is_too_long(line, response)
        for key, prediction in zip(keys, predictions_in(response, self._variant), strict=True):
            if prediction.outcome == "valid":
                continue
            if too_long:
                prediction = Prediction(prediction.row, "too_long", cause=too_long)
            attempts, last_answer = earlier.get(key, (0, b""))
            # The next request is another one: alone, in full, or with a higher cap.
            is_another = is_raised or len(keys) > 1 or (request.early_end and key not in earlier)
            attempts += not is_another
            self._book.note_failure(scope, key, attempts, b"" if is_another else answer)
            is_repeated = answer and answer == last_answer and not request.decoding.temperature
            is_last = (
                too_long
                or is_repeated
                or attempts >= attempts_allowed(prediction.outcome, response)
            )
            if is_last and not is_another:
                self._add([self._format.entry(key, prediction)])

    def _raises_the_cap(self, batch: Batch, request: Request, response: Response) -> bool:
        """Raise evalkit's own cap if thinking used it up, and return whether it did."""
        if not self._limits or not batch.output_cap or response.failure not in (None, "size"):
            return False
        raised = self._limits.raised(request.capped(batch.output_cap), response, self._endpoint)
        if raised:
            self._limits.keep(request, raised)
        return self._limits.applied_to(request).decoding.max_tokens > batch.output_cap
