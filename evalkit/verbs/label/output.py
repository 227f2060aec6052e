"""A job's labelled file, and the record by which the job is resumed."""

import asyncio
import hashlib
import json
import os
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import (
    asynccontextmanager,
    contextmanager,
    suppress,
)
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

from msgspec.structs import replace

from evalkit import clock, files
from evalkit.analysis.remedies import is_passing, remedy_of
from evalkit.data.queue import Queue
from evalkit.data.sources.table import MAX_LABELS, Table
from evalkit.data.writers.text import (
    SEPARATORS,
    AddedColumns,
    Answer,
    DelimitedWriter,
    JsonLinesWriter,
    TableWriter,
)
from evalkit.errors import InputError
from evalkit.execution.spending import Ledger
from evalkit.store.corrections import (
    Correction,
    Reviews,
    RowId,
    RowLabels,
    WrittenOutput,
    load_stored,
    save_stored,
)
from evalkit.store.journal import KEY_BYTES, JobHeader, Journal, copy_of_journal, open_journal
from evalkit.task.answers import Field, members_of
from evalkit.task.variant import TaskVariant
from evalkit.text import counted, unique_name
from evalkit.verbs.label.backlog import EntryFormat, Row
from evalkit.verbs.label.corrections import (
    LabelledFile,
    WrittenLabels,
    corrected_cells,
    find_rows,
    keep_a_copy,
    label_of_nothing,
    locate,
    take_hand_edits,
)
from evalkit.verbs.label.labeller import ModelLabeller
from evalkit.verbs.label.result import FirstFailure
from evalkit.verbs.race.steps import RunOptions

_SUFFIXES = (*SEPARATORS, ".jsonl", ".ndjson", ".parquet", ".xlsx")


_SAVE_INTERVAL_S = 1
_NOT_SENT = "not_sent", json.dumps("the job stopped at its cap")


def require_a_format(path: Path) -> None:
    """Raise InputError unless the path's suffix names a format that can be written."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"cannot tell a format from {path.name}: end it in {', '.join(_SUFFIXES)}")


def writer_for(path: Path, table: Table) -> TableWriter:
    """Return the writer of a table's rows in the format that the path's suffix names."""
    if (suffix := path.suffix.lower()) in SEPARATORS:
        return DelimitedWriter(table, suffix)
    if suffix == ".parquet":
        from evalkit.data.writers.parquet import ParquetWriter

        return ParquetWriter(table)
    if suffix == ".xlsx":
        from evalkit.data.writers.workbook import WorkbookWriter

        return WorkbookWriter(table)
    return JsonLinesWriter(table)


class AnswerSource(Protocol):
    """The journal's answers of one model, or those of a cascade's two stages."""

    def get(self, keys: Sequence[bytes]) -> dict[bytes, tuple[str, str]]:
        """Return each key's outcome and content."""

    def distinct(self) -> Iterator[tuple[str, str]]:
        """Yield each different pair of an outcome and its content."""


@dataclass
class OutputCounts:
    """Counts of the outcomes and labels written, and the first example of each failure."""

    outcomes: Counter[str] = field(default_factory=Counter)
    labels: dict[str, Counter[str]] = field(default_factory=dict)
    examples: dict[str, FirstFailure] = field(default_factory=dict)
    worth_retrying: int = 0  # failed rows that the same request might yet label
    without_confidence: int = 0  # valid answers, where one was asked for
    tags: dict[str, Counter[str]] = field(default_factory=dict)  # of each field that is a set


class Output:
    """The writer of the labelled file, which joins the queue's rows with the journal's answers."""

    def __init__(self, path: Path, queue: Queue, answers: list[Answer] | None) -> None:
        """`answers`, if given, also takes each row's added cells."""
        self._answers = answers
        self.path = path
        self.writer = writer_for(path, queue.table)
        self.corrections: dict[int, Correction] = {}  # by the position of their rows
        self._written = WrittenLabels()
        self._queue = queue
        self._keys = tempfile.TemporaryFile()  # noqa: SIM115

    def set_columns(self, variant: TaskVariant, backend: str, *, is_cascade: bool) -> None:
        """Say which variant's answers are to be written, once the job has settled that."""
        self.counts = OutputCounts(labels={of_field.path: Counter() for of_field in variant.fields})
        self._variant = variant
        self._backend = backend
        self._paths = variant.answer_paths
        self._has_confidence = variant.gives_confidence
        self._fields = [of_field for of_field in variant.fields if of_field.path in self._paths]
        self._columns = EntryFormat(variant).columns
        self._added_names: tuple[str, ...] = ()  # for `labelled_by`, where the journal has none
        if is_cascade:
            self._columns.append("labelled_by")

    def use_corrections(self, corrections: Sequence[Correction]) -> list[str]:
        """Have corrections replace the model's labels. Return warnings on any that cannot."""
        queue = self._queue
        in_doubt = list[RowId]()
        find = partial(find_rows, table=queue.table, batches=queue.batches(), in_doubt=in_doubt)
        self.corrections = locate([one for one in corrections if one.fits(self._fields)], find)
        if self.corrections and "labelled_by" not in self._columns:
            self._columns.append("labelled_by")
            self._added_names = (self._backend,)
        unused = {
            "the task no longer has those labels": sum(
                not c.fits(self._fields) for c in corrections
            ),
            "their rows cannot be told from others with the same text": len(in_doubt),
        }
        return [
            f"{counted(count, 'correction')} went unused, as {why}"
            for why, count in unused.items()
            if count
        ]

    def record(self, *, is_simulated: bool) -> WrittenOutput:
        """Return what a review needs to know of the file that was written."""
        table = self._queue.table
        names = self.writer.names
        columns = table.columns
        if table.header is not None and any(names.count(column) != 1 for column in columns):
            columns = list(map(str, table.positions))
        written = WrittenOutput(
            task=self._variant.shaped("default").with_confidence(False).task,
            schema=self._variant.schema.document,
            text_columns=dict(zip(self._queue.fields, columns, strict=True)),
            has_requests=self._queue.source.has_requests,
            added=self.added,
            backend=self._backend,
            simulated=is_simulated,
        )
        self._written.store_in(written)
        return written

    def noting_keys(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the rows unchanged, and record each one's key for `write` to look its answer up."""
        for row in rows:
            self._keys.write(row.key)
            yield row

    def close(self) -> None:
        """Delete the temporary file of keys."""
        self._keys.close()

    @cached_property
    def added(self) -> dict[str, str]:
        """The name of each added column, by its usual name, which the queue may already have."""
        taken = {name.strip().casefold() for name in self.writer.names}
        usual = [*self._columns, "outcome"]
        return {name: unique_name(name, taken) for name in usual}

    def write(
        self,
        journal: AnswerSource,
        written_digests: list[str],
        save: Callable[[], None],
    ) -> None:
        """Write the file atomically, and append its digest to `written_digests`."""
        every_answer = chain(
            (self._answer(*entry) for entry in journal.distinct()),
            (
                self._corrected(self._answer("", ""), replace(one))
                for one in self.corrections.values()
            ),
        )
        added = AddedColumns(
            list(self.added.values()),
            every_answer,
            self._batches(journal),
            own_labels(self._fields),
        )
        source = self._queue.source.source
        with replacing_output(self.path, source, written_digests, save) as file:
            self.writer.write(file, added)

    def _answer(self, outcome: str, content: str) -> Answer:
        """Return the added cells of a row that has this entry in the journal."""
        if outcome == "valid":
            return (*json.loads(content), *self._added_names, outcome)
        return (*[None] * len(self._columns), outcome)

    def _labels_of(self, answer: Answer) -> RowLabels:
        """Return the labels in a row's added cells."""
        values = ((of_field, answer[self._paths.index(of_field.path)]) for of_field in self._fields)
        return tuple(
            label_of_nothing(of_field, answer[-1] == "valid")
            if value is None
            else of_field.label_of(value)
            for of_field, value in values
        )

    def _corrected(self, answer: Answer, correction: Correction) -> Answer:
        """Return a row's corrected cells, and record the replaced labels in the correction."""
        paths = (of_field.path for of_field in self._fields)
        correction.model = dict(zip(paths, self._labels_of(answer), strict=True))
        cells = dict(zip(self.added, answer, strict=True))
        return tuple((cells | corrected_cells(self._fields, cells, correction)).values())

    def _batches(self, journal: AnswerSource) -> Iterator[tuple[Any, list[Answer]]]:
        """Yield each batch of the queue with its rows' answers, and count them."""
        first = self._keys.seek(0)
        for batch in self._queue.batches():
            joined = self._keys.read(KEY_BYTES * len(batch.texts))
            keys = [joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES)]
            entries: list[tuple[Any, ...]] = list(map(journal.get(keys).__getitem__, keys))
            for position in self.corrections.keys() & range(first, first + len(keys)):
                entries[position - first] += (position,)
            answers = {}
            classes = {}
            for entry, rows in Counter(entries).items():
                outcome, content, *corrected = entry
                answer = self._answer(outcome, content)
                classes[entry] = self._written.number_of(self._labels_of(answer))
                if corrected:
                    answer = self._corrected(answer, self.corrections[corrected[0]])
                answers[entry] = answer
                self._count(answer, rows, is_corrected=bool(corrected))
                if answer[-1] != "valid":
                    self._count_failure((outcome, content), rows, first + entries.index(entry) + 1)
            by_row = [answers[entry] for entry in entries]
            self._written.add(batch.texts, map(classes.__getitem__, entries))
            if self._answers is not None:
                self._answers += by_row
            yield batch.whole, by_row
            first += len(entries)

    def _count_failure(self, entry: tuple[str, str], rows: int, first_row: int) -> None:
        """Count so many rows that failed alike, and keep the first example of each outcome."""
        outcome = entry[0]
        cause = json.loads(entry[1])
        if is_passing(outcome, cause):
            self.counts.worth_retrying += rows
        if outcome not in self.counts.examples:
            remedy = remedy_of(outcome, cause)
            self.counts.examples[outcome] = FirstFailure(first_row, outcome, cause, remedy)

    def _count(self, answer: Answer, rows: int, *, is_corrected: bool) -> None:
        """Count the outcome and the labels of an answer that so many rows have."""
        outcome = answer[-1]
        self.counts.outcomes[outcome] += rows
        if outcome != "valid":
            return
        if self._has_confidence and answer[len(self._paths)] is None and not is_corrected:
            self.counts.without_confidence += rows
        for of_field in self._fields:
            label = of_field.label_of(answer[self._paths.index(of_field.path)])
            seen = self.counts.labels[of_field.path]
            if len(seen) < MAX_LABELS or label in seen:
                seen[label] += rows
            if of_field.is_set:
                tags = self.counts.tags.setdefault(of_field.path, Counter())
                tags.update(dict.fromkeys(members_of(label), rows))


def own_labels(fields: Iterable[Field]) -> set[str]:
    """Return the labels that the user listed, as opposed to a model's free text."""
    return {label for of_field in fields for label in of_field.choices or ()}


@contextmanager
def replacing_output(
    path: Path, source: object, written_digests: list[str], save: Callable[[], None]
) -> Iterator[BinaryIO]:
    """Yield the file that replaces an output atomically, and record its digest.

    `save` is called before the rename, so that a crash leaves either file known, and again after.
    """
    with writing_like(path, source) as file:
        yield file
        file.flush()
        require_replaceable(path, written_digests)
        written_digests.append(file_digest(Path(file.name)))
        save()
    if written_digests[:-1]:  # an edit that restores an earlier output is an edit too
        del written_digests[:-1]
        save()


@contextmanager
def writing_like(path: Path, source: object) -> Iterator[BinaryIO]:
    """Yield a file that is written atomically, and is no more readable than its source."""
    with files.writing_atomically(path) as file:
        if isinstance(source, str | os.PathLike):
            _restrict_permissions_to_source(Path(file.name), Path(source).expanduser())
        yield file


def _restrict_permissions_to_source(output: Path, source: Path) -> None:
    """Take read and write permission on the output from users who may not read its source."""
    with suppress(OSError):  # a data set on the hub has no mode, and some file systems keep none
        unreadable = ~source.stat().st_mode & 0o044
        output.chmod(output.stat().st_mode & ~(unreadable | unreadable >> 1))


def require_replaceable(path: Path, written_digests: list[str]) -> None:
    """Raise InputError if `path` exists, unless this job wrote it and it is unchanged."""
    if path.exists() and not (
        written_digests and path.is_file() and file_digest(path) in written_digests
    ):
        cause = "was edited after it was written" if written_digests else "already exists"
        raise InputError(f"{path} {cause}, and is left as it is: move it, or name another with -o")


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True, kw_only=True)
class JobOptions(RunOptions):
    """Where a job writes, and what it must achieve."""

    journal: Path | None = None
    min_valid: float
    is_temporary: bool = False  # the output is only read back, and the job is never resumed
    answers: list[Answer] | None = None  # takes each row's added cells
    is_batch: bool = False
    cancels: bool = False  # its open batches
    is_dry_run: bool = False


class JobRecord:
    """One output's header in its journal."""

    def __init__(self, journal: Journal, name: str, began: float, max_cost: float | None) -> None:
        before = journal.header(name)
        self.journal = journal
        self.name = name
        self._counted_until = began
        self.header = before or JobHeader()
        self.is_resumed = before is not None
        self.earlier_calls = copy(self.header)
        self._is_waiting = False
        self._max_cost = max_cost
        self.reviewed_as = name  # the job whose corrections it has
        self.notes = list[str]()
        self.identify_as(name)

    def identify_as(self, key: str) -> None:
        """Set the job's key. Calls with one key share costs and a cascade's written labels."""
        self.key = key
        store = partial(self.journal.save_accounts, key)
        self.ledger = Ledger(self.journal.accounts(key), self._max_cost, store, self._counted_until)

    @property
    def written_key(self) -> str:
        """The key under which the journal records a cascade's written labels."""
        return f"written to {self.key}"

    @cached_property
    def reviews(self) -> Reviews:
        """The job's sheets and corrections."""
        return load_stored(self.journal, self.reviewed_as, Reviews) or Reviews()

    def take_edits(self, output: Path, *, is_always_copied: bool = False) -> None:
        """Keep the labels that were edited in the output as corrections, so it can be replaced.

        An output with no such edit may not be replaced, unless it `is_always_copied`.
        """
        digests = self.header.output_digests
        written = load_stored(self.journal, self.reviewed_as, WrittenOutput)
        if not written or not output.is_file() or file_digest(output) in digests:
            return
        try:
            labelled = LabelledFile(output, written)
        except InputError:  # it no longer has the job's columns
            return
        if (edits := take_hand_edits(labelled, self.reviews)) or is_always_copied:
            save_stored(self.journal, self.reviewed_as, self.reviews)
            copy = keep_a_copy(output)
            digests.append(file_digest(copy))
            self.journal.save(self.name, self.header)
            self.notes.append(
                f"Took {counted(edits, 'edited label')} from {output.name} as corrections. Your "
                f"file, with any other edit, is kept as {copy.name}."
            )

    def save(self) -> None:
        """Write the header with the time spent so far, and force the journal onto the disk."""
        self._add_elapsed_time()
        self.ledger.save()
        self.journal.save(self.name, self.header)

    @contextmanager
    def waiting_for_the_first_stage(self) -> Iterator[None]:
        """Count the time in this block as that of a cascade's first stage."""
        self._add_elapsed_time()
        self._is_waiting = True
        try:
            yield
        finally:
            self._add_elapsed_time()
            self._is_waiting = False

    def _add_elapsed_time(self) -> None:
        now = clock.now()
        passed_s = now - self._counted_until
        self._counted_until = now
        self.header.spent_s += passed_s
        if self._is_waiting:
            self.header.first_stage_s += passed_s

    @asynccontextmanager
    async def saving(
        self, labeller: ModelLabeller, *, is_searching: bool = False
    ) -> AsyncIterator[None]:
        """Save the header at first, every second, and at the end.

        While the job `is_searching`, the labeller's rate is not yet the job's.
        """
        header = self.header
        asked_before = self.header.rows_asked
        job = asyncio.current_task()
        assert job
        asking_before_s = header.asking_s

        def save() -> None:
            if not is_searching:
                header.rows_asked = asked_before + labeller.asked
                header.asking_s = asking_before_s + labeller.asking_s
            header.reply_model = labeller.reply_model
            if labeller.controller:
                header.concurrency = labeller.controller.settled
            self.save()

        async def keep_saving() -> None:
            try:
                while True:
                    await asyncio.sleep(_SAVE_INTERVAL_S)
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


def journal_of(output: Path, shared: Path | None) -> tuple[Path, str]:
    """Return the path of an output's journal, and the name of its job there."""
    own = output.with_name(f"{output.name}.journal")
    if shared is None or shared.resolve() == own.resolve():
        return shared or own, ""
    return shared, os.path.relpath(output, shared.parent)


def _require_no_forgotten_batches(record: JobRecord, options: JobOptions) -> None:
    """Raise InputError if this call could pay again for rows that await a batch."""
    for job, count in record.journal.open_batches().items():
        waiting = f"{record.journal.path} awaits {counted(count, 'batch')}"
        if job != record.name:
            raise InputError(f"{waiting} for {job or 'its own output'}: resume that job first")
        if not options.is_batch:
            raise InputError(f"{waiting}: add --batch to collect them, or --batch --cancel")


def partial_path(output: Path) -> Path:
    """Return where a job that stops at its cap writes the rows that it has."""
    return output.with_suffix(f".partial{output.suffix}")


class PartialAnswers(NamedTuple):
    """A journal's answers, with the outcome `not_sent` for every other row."""

    answers: AnswerSource

    def get(self, keys: Sequence[bytes]) -> dict[bytes, tuple[str, str]]:
        return dict.fromkeys(keys, _NOT_SENT) | self.answers.get(keys)

    def distinct(self) -> Iterator[tuple[str, str]]:
        return chain(self.answers.distinct(), [_NOT_SENT])


@contextmanager
def open_record(options: JobOptions, began: float) -> Iterator[JobRecord]:
    """Open the journal. Raises InputError if the output or an earlier job would be overwritten."""
    output = options.output
    path, name = journal_of(output, options.journal)
    if options.is_dry_run:
        with copy_of_journal(path) as journal:
            yield JobRecord(journal, name, began, None)
        return
    for folder in (output.parent, path.parent):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(output.parent, os.W_OK):
        raise InputError(
            f"cannot write to {output.parent}: it is read-only, or permission is denied"
        )
    with open_journal(path) as journal:
        record = JobRecord(journal, name, began, options.max_cost)
        if options.resume:
            record.take_edits(output)
        if record.is_resumed and not options.resume:
            is_in_use = options.journal or output.exists()
            anew = "name another -o" if is_in_use else "delete it to start anew"
            if name in journal.open_batches():
                anew = "--resume --cancel: its batches are still at the provider"
            raise InputError(f"{path} holds a job for {output.name}: add --resume, or {anew}")
        require_replaceable(output, record.header.output_digests if options.resume else [])
        _require_no_forgotten_batches(record, options)
        try:
            yield record
        finally:
            # Otherwise a cap that the preflight alone has reached would start anew.
            journal.is_worth_keeping = bool(options.max_cost and record.ledger.spent.cost)
