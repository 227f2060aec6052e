"""The labelled file: the input's rows, each with its answer. It appears only once it is whole."""

import hashlib
import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from evalkit import files
from evalkit.analysis.labelling import FirstFailure
from evalkit.data.limits import MAX_LABELS
from evalkit.data.queue import Queue
from evalkit.data.writers import writer_for
from evalkit.data.writers.base import AddedColumns, Answer
from evalkit.errors import InputError
from evalkit.store.journal import KEY_BYTES
from evalkit.task.variant import TaskVariant
from evalkit.text import unique_name
from evalkit.workflows.label.backlog import Row
from evalkit.workflows.label.journal_writer import EntryFormat


class AnswerSource(Protocol):
    """The journal's answers of one model, or those of a cascade's two stages."""

    def get(self, keys: Sequence[bytes]) -> dict[bytes, tuple[str, str]]:
        """Return each key's outcome and content."""

    def distinct(self) -> Iterator[tuple[str, str]]:
        """Yield each different pair of an outcome and its content."""


@dataclass
class Tally:
    """Counts of the outcomes and labels written, and the first example of each failure."""

    outcomes: Counter[str] = field(default_factory=Counter)
    labels: dict[str, Counter[str]] = field(default_factory=dict)
    examples: dict[str, FirstFailure] = field(default_factory=dict)
    without_confidence: int = 0  # valid answers, where one was asked for


class Output:
    """The writer of the labelled file, which joins the queue's rows with the journal's answers."""

    def __init__(
        self,
        path: Path,
        queue: Queue,
        variant: TaskVariant,
        answers: list[Answer] | None,
        *,
        is_cascade: bool,
    ) -> None:
        """`answers`, if given, also takes each row's added cells."""
        self._answers = answers
        self.path = path
        self.writer = writer_for(path, queue.table)
        self.tally = Tally(labels={of_field.path: Counter() for of_field in variant.fields})
        self._queue = queue
        self._paths = variant.answer_paths
        self._has_confidence = variant.gives_confidence
        self._fields = [of_field for of_field in variant.fields if of_field.path in self._paths]
        self._columns = [*EntryFormat(variant).columns, *(["labelled_by"] if is_cascade else [])]
        self._keys = tempfile.TemporaryFile()  # noqa: SIM115

    def noting_keys(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Pass all of the queue's rows on, and remember the key of each one's answer."""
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
        before_it_appears: Callable[[], None],
    ) -> None:
        """Write the file atomically, and append its digest to `written_digests`."""
        every_answer = (self._answer(*entry) for entry in journal.distinct())
        labels = {label for of_field in self._fields for label in of_field.choices or ()}
        added = AddedColumns(
            list(self.added.values()), every_answer, self._batches(journal), labels
        )
        with files.writing_atomically(self.path) as file:
            if isinstance(source := self._queue.source.source, str | os.PathLike):
                _no_more_open_than(Path(file.name), Path(source).expanduser())
            self.writer.write(file, added)
            file.flush()
            require_replaceable(self.path, written_digests)
            written_digests.append(_digest(Path(file.name)))
            before_it_appears()

    def _answer(self, outcome: str, content: str) -> Answer:
        """Return the added cells of a row that has this entry in the journal."""
        values = json.loads(content) if outcome == "valid" else [None] * len(self._columns)
        return (*values, outcome)

    def _batches(self, journal: AnswerSource) -> Iterator[tuple[Any, list[Answer]]]:
        """Yield each batch of the queue with its rows' answers, and count them."""
        first = self._keys.seek(0)
        for batch in self._queue.batches():
            joined = self._keys.read(KEY_BYTES * len(batch.texts))
            keys = [joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES)]
            entries = list(map(journal.get(keys).__getitem__, keys))
            answers = {}
            for entry, rows in Counter(entries).items():
                answers[entry] = self._answer(*entry)
                self._count(answers[entry], rows)
                if (outcome := entry[0]) != "valid" and outcome not in self.tally.examples:
                    row = first + entries.index(entry) + 1
                    self.tally.examples[outcome] = FirstFailure(row, outcome, json.loads(entry[1]))
            by_row = [answers[entry] for entry in entries]
            if self._answers is not None:
                self._answers += by_row
            yield batch.whole, by_row
            first += len(entries)

    def _count(self, answer: Answer, rows: int) -> None:
        self.tally.outcomes[outcome := answer[-1]] += rows
        if outcome == "valid" and self._has_confidence and answer[len(self._paths)] is None:
            self.tally.without_confidence += rows
        for of_field in self._fields if outcome == "valid" else ():
            label = of_field.label_of(answer[self._paths.index(of_field.path)])
            if len(seen := self.tally.labels[of_field.path]) < MAX_LABELS or label in seen:
                seen[label] += rows


def _no_more_open_than(output: Path, source: Path) -> None:
    """Keep an output from the users who may not read its source."""
    with suppress(OSError):  # a data set on the hub has no mode, and some file systems keep none
        unreadable = ~source.stat().st_mode & 0o044
        output.chmod(output.stat().st_mode & ~(unreadable | unreadable >> 1))


def require_replaceable(path: Path, written_digests: list[str]) -> None:
    """Raise InputError if `path` exists, unless this job wrote it and it is unchanged."""
    if path.exists() and not (
        written_digests and path.is_file() and _digest(path) in written_digests
    ):
        cause = "was edited after it was written" if written_digests else "already exists"
        raise InputError(f"{path} {cause}, and is left as it is: move it, or name another with -o")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
