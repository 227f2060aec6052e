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
    outcomes: Counter[str] = field(default_factory=Counter)
    labels: dict[str, Counter[str]] = field(default_factory=dict)
    examples: dict[str, FirstFailure] = field(default_factory=dict)


class Output:
    def __init__(self, path: Path, queue: Queue, variant: TaskVariant) -> None:
        self.path, self.tally = path, Tally()
        self._queue, self._variant = queue, variant
        self._wanted = [*(f"predicted_{one}" for one in variant.answer_paths), "outcome"]
        taken = {name.strip().casefold() for name in queue.columns}
        self.added = [unique_name(name, taken) for name in self._wanted]

    @property
    def renamed(self) -> dict[str, str]:
        return {old: new for old, new in zip(self._wanted, self.added, strict=True) if old != new}

    def write(
        self, journal: Journal, ours: list[str], before_it_appears: Callable[[], None]
    ) -> None:
        """Its digest is added to `ours`."""
        queue = self._queue
        sheet = OutputTable(
            queue.columns + self.added, lambda: self._rows(journal), queue.table.arrow_schema
        )
        with files.writing_atomically(self.path) as file:
            writer_for(self.path)(file, sheet)
            file.flush()
            require_replaceable(self.path, ours)
            ours.append(_digest(Path(file.name)))
            before_it_appears()

    def _rows(self, journal: Journal) -> Iterator[Rows]:
        answer_paths, fields = self._variant.answer_paths, self._variant.fields
        tally = self.tally = Tally(labels={one.path: Counter() for one in fields})
        counted = [
            (one, answer_paths.index(one.path)) for one in fields if one.path in answer_paths
        ]
        shown = _shown if is_for_spreadsheets(self.path) else lambda value: value

        @lru_cache(maxsize=1000)
        def read(content: str) -> tuple[list[Any], tuple[str, ...]]:
            values = json.loads(content)
            return list(map(shown, values)), tuple(one.label_of(values[at]) for one, at in counted)

        for batch in self._queue.batches():
            rows, labels = [], Counter[tuple[str, ...]]()
            entries = journal.between(batch.rows)
            for cells, (row, outcome, content) in zip(
                self._queue.cells(batch), entries, strict=True
            ):
                if outcome == "valid":
                    values, own = read(content)
                    labels[own] += 1
                else:
                    values = [None] * len(answer_paths)
                    tally.examples.setdefault(
                        outcome, FirstFailure(row + 1, outcome, json.loads(content))
                    )
                rows.append([*cells, *values, outcome])
            tally.outcomes.update(outcome for _, outcome, _ in entries)
            for own, times in labels.items():
                for (one, _), label in zip(counted, own, strict=True):
                    if len(seen := tally.labels[one.path]) < MAX_LABELS or label in seen:
                        seen[label] += times
            yield rows


def _shown(value: Any) -> Any:
    is_text = isinstance(value, str) and not _NUMBER.fullmatch(value)
    return for_a_spreadsheet(value) if is_text else value


def require_replaceable(path: Path, ours: list[str]) -> None:
    if path.exists() and not (ours and path.is_file() and _digest(path) in ours):
        cause = "was edited after it was written" if ours else "already exists"
        raise InputError(f"{path} {cause}, and is left as it is: move it, or name another with -o")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
