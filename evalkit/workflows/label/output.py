"""The labelled file: the input's rows, each with its answer. It appears only once it is whole."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from evalkit import files
from evalkit.analysis.labelling import FirstFailure
from evalkit.data.limits import MAX_LABELS
from evalkit.data.writers import OutputTable, Rows, is_for_spreadsheets, unique_name, writer_for
from evalkit.errors import InputError
from evalkit.store.journal import Journal
from evalkit.task.variant import TaskVariant
from evalkit.text import for_a_spreadsheet
from evalkit.workflows.label.queue import Queue

_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")  # as a label, it is no formula


@dataclass
class Tally:
    """Counts of the outcomes and labels written, and the first example of each failure."""

    outcomes: Counter[str] = field(default_factory=Counter)
    labels: dict[str, Counter[str]] = field(default_factory=dict)
    examples: dict[str, FirstFailure] = field(default_factory=dict)


class Output:
    """The writer of the labelled file, which joins the queue's rows with the journal's answers."""

    def __init__(self, path: Path, queue: Queue, variant: TaskVariant) -> None:
        self.path, self.tally = path, Tally()
        self._queue, self._variant = queue, variant
        self._wanted = [
            *(f"predicted_{answer_path}" for answer_path in variant.answer_paths),
            "outcome",
        ]
        taken = {name.strip().casefold() for name in queue.columns}
        self.added = [unique_name(name, taken) for name in self._wanted]

    @property
    def renamed(self) -> dict[str, str]:
        """The added columns that were renamed because the queue already has their names."""
        return {old: new for old, new in zip(self._wanted, self.added, strict=True) if old != new}

    def write(
        self, journal: Journal, written_digests: list[str], before_it_appears: Callable[[], None]
    ) -> None:
        """Write the file atomically, and append its digest to `written_digests`."""
        queue = self._queue
        sheet = OutputTable(
            queue.columns + self.added, lambda: self._rows(journal), queue.table.arrow_schema
        )
        with files.writing_atomically(self.path) as file:
            writer_for(self.path)(file, sheet)
            file.flush()
            require_replaceable(self.path, written_digests)
            written_digests.append(_digest(Path(file.name)))
            before_it_appears()

    def _rows(self, journal: Journal) -> Iterator[Rows]:
        answer_paths, fields = self._variant.answer_paths, self._variant.fields
        tally = self.tally = Tally(labels={of_field.path: Counter() for of_field in fields})
        counted = [
            (of_field, answer_paths.index(of_field.path))
            for of_field in fields
            if of_field.path in answer_paths
        ]
        shown = _shown if is_for_spreadsheets(self.path) else lambda value: value

        @lru_cache(maxsize=1000)
        def read(content: str) -> tuple[list[Any], tuple[str, ...]]:
            values = json.loads(content)
            return list(map(shown, values)), tuple(
                of_field.label_of(values[at]) for of_field, at in counted
            )

        for batch in self._queue.batches():
            rows, labels = [], Counter[tuple[str, ...]]()
            entries = journal.between(batch.rows)
            for cells, (row, outcome, content) in zip(
                self._queue.cells(batch), entries, strict=True
            ):
                if outcome == "valid":
                    values, row_labels = read(content)
                    labels[row_labels] += 1
                else:
                    values = [None] * len(answer_paths)
                    tally.examples.setdefault(
                        outcome, FirstFailure(row + 1, outcome, json.loads(content))
                    )
                rows.append([*cells, *values, outcome])
            tally.outcomes.update(outcome for _, outcome, _ in entries)
            for row_labels, times in labels.items():
                for (of_field, _), label in zip(counted, row_labels, strict=True):
                    if len(seen := tally.labels[of_field.path]) < MAX_LABELS or label in seen:
                        seen[label] += times
            yield rows


def _shown(value: Any) -> Any:
    is_text = isinstance(value, str) and not _NUMBER.fullmatch(value)
    return for_a_spreadsheet(value) if is_text else value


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
