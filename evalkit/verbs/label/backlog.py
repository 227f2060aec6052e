"""Read the rows that the journal has no answer for, and write new answers into it."""

import asyncio
import json
import sqlite3
import tempfile
from array import array
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import closing
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from evalkit.analysis.answers import Labels
from evalkit.analysis.scoring import Prediction
from evalkit.data.sources.table import BATCH_BYTES, MAX_ITEM_CHARS
from evalkit.execution.scheduler import PendingRequest
from evalkit.stderr import Progress
from evalkit.store.journal import Answers, Entry, key_of
from evalkit.task.answers import Field
from evalkit.task.task import renderer
from evalkit.task.variant import TaskVariant

_ROWS_PER_BATCH = 16  # more would keep the replies that arrive meanwhile waiting
_MAX_HELD_CHARS = 4 * BATCH_BYTES


T = TypeVar("T")


class Row(NamedTuple):
    """A row's prompt, and its key in the journal."""

    position: int  # in the queue, from 0
    key: bytes
    prompt: str  # or, with an outcome, the cause
    outcome: str | None = None  # of a row that cannot be sent


def render_rows(
    variant: TaskVariant, fields: list[str], texts: Iterable[tuple[int, list[str]]]
) -> Iterator[Row]:
    """Render each row's texts. Equal prompts share a key, unless the task draws at random."""
    render = renderer(variant.task.template)
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:  # a temporary file
        seen.execute("CREATE TABLE seen (key BLOB PRIMARY KEY, times INTEGER) WITHOUT ROWID")
        for position, row_texts in texts:
            outcome = None
            if not (length := sum(map(len, row_texts))):
                outcome = "no_text"
                prompt = "it has no text"
            elif length > MAX_ITEM_CHARS:
                outcome = "too_long"
                prompt = f"it is over {MAX_ITEM_CHARS:,} characters"
            else:
                try:
                    prompt = render(str(position + 1), dict(zip(fields, row_texts, strict=True)))
                except Exception as error:  # a template can raise whatever its filters raise
                    outcome = "template_error"
                    prompt = str(error)
            if outcome:
                yield Row(position, key_of(prompt, -1), prompt, outcome)
                continue
            key = key_of(prompt)
            if variant.task.temperature:
                count = "INSERT INTO seen VALUES (?, 0) ON CONFLICT DO UPDATE SET times = times + 1"
                seen.execute(count, (key,))
                (times,) = seen.execute("SELECT times FROM seen WHERE key = ?", (key,)).fetchone()
                key = key_of(prompt, times)
            yield Row(position, key, prompt)


class Step(NamedTuple):
    """The requests for a small batch of rows, and the entries of those that cannot be sent."""

    works: list[PendingRequest]
    unsendable: list[Entry]
    passed_over: int  # rows that need no request of their own


class PendingRows:
    """Turns rows into requests, and keeps track of those that await an answer."""

    def __init__(self, variant: TaskVariant, answers: Answers) -> None:
        self._variant = variant
        self._answers = answers
        self._awaited: dict[str, Row] = {}  # by the id under which each is sent
        self._awaited_keys: set[bytes] = set()
        self._held_chars = 0

    def is_full(self, concurrency: int) -> bool:
        """Return whether the rows that await an answer fill the slots and their share of memory."""
        return self._held_chars > _MAX_HELD_CHARS and self.can_fill(2 * concurrency)

    def can_fill(self, slots: int) -> bool:
        """Return whether enough rows await an answer to keep so many slots busy."""
        return len(self._awaited) >= slots * self._variant.pack_size

    def steps(self, runs: Iterable[Iterable[Row]]) -> Iterator[Step]:
        """Yield the requests for the rows that have no entry, each prompt once.

        A pack holds neighbouring rows of one run.
        """
        shape = self._variant.shape
        size = self._variant.pack_size
        for run in runs:
            pack: dict[str, str] = {}
            for rows in in_small_batches(run):
                known = self._answers.get([row.key for row in rows])
                works = []
                unsendable = []
                asked = 0
                for row in rows:
                    if row.key in known or row.key in self._awaited_keys:
                        continue
                    if row.outcome:
                        unsendable.append(Entry(row.key, row.outcome, json.dumps(row.prompt)))
                        continue
                    self._await(row_id := str(row.position + 1), row)
                    pack[row_id] = row.prompt
                    asked += 1
                    if len(pack) == size:
                        works.append(PendingRequest(shape.requests(pack, 0)[0], pack))
                        pack = {}
                yield Step(works, unsendable, len(rows) - asked)
            if pack:
                yield Step([PendingRequest(shape.requests(pack, 0)[0], pack)], [], 0)

    def key_of(self, row_id: str) -> bytes:
        """Return the key of a row that awaits an answer."""
        return self._awaited[row_id].key

    def prompt_of(self, row_id: str) -> str:
        """Return the prompt of a row that awaits an answer."""
        return self._awaited[row_id].prompt

    def settle(self, row_id: str) -> None:
        """Note that a row's outcome is in the journal."""
        row = self._awaited.pop(row_id)
        self._awaited_keys.remove(row.key)
        self._held_chars -= len(row.prompt)

    def _await(self, row_id: str, row: Row) -> None:
        self._awaited[row_id] = row
        self._awaited_keys.add(row.key)
        self._held_chars += len(row.prompt)


def in_small_batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Yield the rows in batches that are small in number and in size."""
    few = []
    chars = 0
    for row in rows:
        few.append(row)
        if len(few) == _ROWS_PER_BATCH or (chars := chars + len(row.prompt)) > BATCH_BYTES:
            yield few
            few = []
            chars = 0
    if few:
        yield few


class SpillFile(Generic[T]):
    """An append-only list in a temporary file, for records that would not fit in memory."""

    def __init__(self, record_type: type[T]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        self._decode = msgspec.msgpack.Decoder(record_type).decode

    def append(self, record: T) -> int:
        """Add a record and return its index. All records must be added before any is read."""
        self._ends.append(self._ends[-1] + self._file.write(msgspec.msgpack.encode(record)))
        return len(self._ends) - 2

    def __getitem__(self, index: int) -> T:
        self._file.seek(self._ends[index])
        return self._decode(self._file.read(self._ends[index + 1] - self._ends[index]))

    def close(self) -> None:
        """Delete the file."""
        self._file.close()


class EntryFormat:
    """How the journal stores a variant's answer: a value for each path, then any confidence."""

    def __init__(self, variant: TaskVariant) -> None:
        self._paths = [Field(path) for path in variant.answer_paths]
        self._fields = [field for field in variant.fields if field.path in variant.answer_paths]
        self._has_confidence = variant.gives_confidence
        self.columns = [f"predicted_{path}" for path in variant.answer_paths]
        if self._has_confidence:
            self.columns.append("confidence")

    def entry(self, key: bytes, prediction: Prediction) -> Entry:
        """Return a prediction's entry, which holds its cause if it is not valid."""
        _, outcome, answer, cause, confidence = prediction
        if outcome != "valid":
            return Entry(key, outcome, json.dumps(cause))
        values = [_value_or_none(path, answer) for path in self._paths]
        if self._has_confidence:
            values.append(confidence)
        return Entry(key, outcome, json.dumps(values))

    def labels_in(self, content: str) -> Labels:
        """Return the labels in a valid entry's content."""
        paths = (field.path for field in self._paths)
        values = dict(zip(paths, json.loads(content), strict=False))
        return {field.path: field.label_of(values[field.path]) for field in self._fields}


def _value_or_none(path: Field, answer: Any) -> Any:
    try:
        return path.value_in(answer)
    except LookupError:
        return None


class JournalWriter:
    """Stores all the predictions that come in one turn of the event loop in one transaction."""

    def __init__(
        self, answers: Answers, pending: PendingRows, variant: TaskVariant, progress: Progress
    ) -> None:
        self._answers = answers
        self._pending = pending
        self._progress = progress
        self._format = EntryFormat(variant)
        self._predictions: list[Prediction] = []
        self._written: asyncio.Future[None] | None = None
        self.has_written = asyncio.Event()

    def write(self, predictions: list[Prediction]) -> Awaitable[None]:
        """Queue predictions, and return a future that is done once they would outlive a kill."""
        self._predictions += predictions
        if self._written is None:
            loop = asyncio.get_running_loop()
            self._written = loop.create_future()
            loop.call_soon(self._flush, self._written)
        return self._written

    def _flush(self, written: asyncio.Future[None]) -> None:
        """Commit the queued predictions, and pass the result to those who await it."""
        predictions = self._predictions
        self._predictions = []
        self._written = None
        pending = self._pending
        try:
            self._answers.add([self._format.entry(pending.key_of(p.row), p) for p in predictions])
        except Exception as error:  # raised where it is awaited
            if not written.done():
                written.set_exception(error)
            return
        for prediction in predictions:
            pending.settle(prediction.row)
        self._progress.returned += len(predictions)
        self.has_written.set()
        if not written.done():
            written.set_result(None)
