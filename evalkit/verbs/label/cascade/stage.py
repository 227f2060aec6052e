"""What a cascade works with: the distinct prompts, a model to ask, and its stored state."""

import hashlib
import json
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from evalkit.store.journal import KEY_BYTES, Answers, Entry, Journal
from evalkit.task.variant import TaskVariant
from evalkit.verbs.label.backlog import Row, SpillFile
from evalkit.verbs.label.labeller import ModelLabeller

_KEY_DTYPE = f"S{KEY_BYTES}"
_MAX_STUDENT_CHARS = 4000  # of a row, that a student reads
# In place of a class. A written prompt has a first stage's label from an earlier call.
WRITTEN = -3
UNASKED = -2
FAILED = -1
_KEYS_PER_QUERY = 2000


Numbers = NDArray[np.int64]
Label = tuple[str, str]  # a field's path, and its label
T = TypeVar("T")


class Ranking(msgspec.Struct):
    """A first stage's labels for the prompts that the model has not answered, the surest first."""

    prompts: Numbers  # each by its place among the queue's keys, in sorted order
    classes: Numbers  # each an index into `values`
    values: list[list[Any]]  # for each of the task's answer paths
    # Random prompts that the model has answered, as if it had not: each with a class and a rank.
    held_out: list[tuple[int, int, int]] = []


class CascadeState(msgspec.Struct):
    """A cascade's progress. Once it has a `sample`, nothing in it changes."""

    pilot: Numbers | None = None  # the prompts that a student is tested on while it learns
    ranking: Ranking | None = None  # None, with a sample, where the first stage was given up
    sample: Numbers | None = None  # ranks of rows, where a prompt takes one for each of its rows


class LabelRows(NamedTuple):
    """Estimates of how many rows of one label a first stage keeps and loses."""

    kept: float = 0.0
    lost: float = 0.0
    at_least: float = 0.0  # the 95% interval of `lost`
    at_most: float = 0.0

    def plus(self, other: "LabelRows") -> "LabelRows":
        """Return the sum over two sets of rows."""
        return LabelRows(*map(operator.add, self, other))


class FirstStageRows(msgspec.Struct, kw_only=True):
    """The prompts whose first-stage labels a job has written, and what is known of those labels."""

    scope: int  # of their entries in the journal
    tolerance: float  # the job's
    keys: bytes = b""  # joined
    weights: Numbers = msgspec.field(default_factory=lambda: np.zeros(0, np.int64))  # rows of each
    changed_at_most: int = 0  # rows
    changed: float | None = 0.0  # an estimate
    sample: int = 0
    labels: list[tuple[Label, LabelRows]] = []


def load_cascade(journal: Journal, identity: str, kind: type[T]) -> T | None:
    """Return what is stored under an identity, or None if there is nothing or it is damaged."""
    query = "SELECT state, digest FROM cascades WHERE identity = ?"
    state, digest = journal.database.execute(query, (identity,)).fetchone() or (None, None)
    if not isinstance(state, bytes) or hashlib.sha256(state).hexdigest() != digest:
        return None
    return msgspec.msgpack.decode(
        state, type=kind, dec_hook=lambda _, data: np.frombuffer(data, "<i8")
    )


def save_cascade(journal: Journal, identity: str, state: CascadeState | FirstStageRows) -> None:
    """Store a cascade's state as MessagePack, and force it onto the disk."""
    encoded = msgspec.msgpack.encode(state, enc_hook=lambda array: array.astype("<i8").tobytes())
    with journal.database as database:
        row = identity, encoded, hashlib.sha256(encoded).hexdigest()
        database.execute("REPLACE INTO cascades VALUES (?, ?, ?)", row)
    journal.database.execute("PRAGMA wal_checkpoint")


class Prompts:
    """The prompts that can be sent, numbered in the order of their keys, in a temporary file.

    So their numbers do not depend on the order of the queue's rows.
    """

    def __init__(self, rows: Iterable[tuple[Row, list[str]]]) -> None:
        """Take each row as it is rendered, and its own texts."""
        self._spilled = SpillFile(tuple[int, str, str])
        keys = bytearray()
        self.unsendable: dict[bytes, Row] = {}
        shared = None  # what every text begins with, such as a batch file's instruction
        for row, texts in rows:
            if row.outcome:
                self.unsendable.setdefault(row.key, row)
                continue
            keys += row.key
            text = "\n".join(texts)
            if shared is None:
                shared = text
            elif not text.startswith(shared):
                shared = commonprefix([shared, text])  # noqa: RUF071
            self._spilled.append((row.position, row.prompt, text))
        start = (shared or "").rfind(" ") + 1
        self._own_part = slice(start, start + _MAX_STUDENT_CHARS)
        self._keys, self._first_row, self.weights = np.unique(
            np.frombuffer(keys, _KEY_DTYPE), return_index=True, return_counts=True
        )
        self.rows = int(self.weights.sum())
        self.digest = hashlib.sha256(self._keys.tobytes() + self.weights.tobytes()).hexdigest()
        # As a random order of the rows first meets each prompt.
        self.shuffled: Numbers = np.argsort(self.random("order").exponential(1 / self.weights))

    def __len__(self) -> int:
        return len(self._keys)

    def random(self, purpose: str) -> np.random.Generator:
        """Return random numbers that depend only on the prompts and the purpose."""
        return np.random.default_rng(list(f"{self.digest} {purpose}".encode()))

    def keys(self, numbers: Numbers) -> list[bytes]:
        """Return the journal's key of each prompt."""
        return [key.ljust(KEY_BYTES, b"\0") for key in self._keys[numbers].tolist()]

    def find(self, joined_keys: bytes) -> tuple[Numbers, NDArray[np.bool_]]:
        """Return the numbers of the keys that are the queue's, and which keys those are."""
        keys = np.frombuffer(joined_keys, _KEY_DTYPE)
        is_here = np.isin(keys, self._keys)
        return np.searchsorted(self._keys, keys[is_here]), is_here

    def row(self, number: int) -> Row:
        """Return the first row that has a prompt."""
        position, prompt, _ = self._stored(number)
        return Row(position, self._keys[number].ljust(KEY_BYTES, b"\0"), prompt)

    def texts(self, numbers: Numbers) -> Iterator[str]:
        """Yield what a student reads of each prompt: its text, less what all begin with."""
        return (self._stored(number)[2][self._own_part] for number in numbers)

    def close(self) -> None:
        """Delete the temporary file."""
        self._spilled.close()

    def _stored(self, number: int) -> tuple[int, str, str]:
        """Return the position, the prompt and the text of the first row that has a prompt."""
        return self._spilled[self._first_row[number]]


# Shows the progress of a labeller through so many rows, under a title.
Showing = Callable[[ModelLabeller, str, int], AbstractContextManager[object]]


def in_batches(numbers: Numbers) -> Iterator[Numbers]:
    """Yield as many prompts at a time as one query of the journal can take."""
    for start in range(0, len(numbers), _KEYS_PER_QUERY):
        yield numbers[start : start + _KEYS_PER_QUERY]


class Classes:
    """Numbers the combinations of labels that answers have. Other values are left out."""

    def __init__(self, variant: TaskVariant) -> None:
        fields = {field.path: field for field in variant.fields}
        self._fields = [fields.get(path) for path in variant.answer_paths]
        self._numbers: dict[tuple[Label, ...], int] = {}
        self.labels: list[tuple[Label, ...]] = []
        self.values: list[list[Any]] = []  # for each answer path; None where it is no label

    def number_of(self, values: Iterable[Any]) -> int:
        """Return the class of an answer, given its value for each answer path."""
        pairs = list(zip(self._fields, values, strict=False))
        labels = tuple((field.path, field.label_of(value)) for field, value in pairs if field)
        if labels not in self._numbers:
            self._numbers[labels] = len(self.labels)
            self.labels.append(labels)
            self.values.append([value if field else None for field, value in pairs])
        return self._numbers[labels]

    def every_label(self) -> list[Label]:
        """Return the labels that were given or are allowed. An empty one stands for any other."""
        allowed = ((f.path, label) for f in self._fields if f for label in f.choices or [""])
        return list(
            dict.fromkeys([*allowed, *(label for labels in self.labels for label in labels)])
        )


class ModelStage:
    """A model, and the class that it has given each prompt so far."""

    def __init__(
        self, labeller: ModelLabeller, prompts: Prompts, classes: Classes, showing: Showing
    ) -> None:
        self.labeller = labeller
        self.prompts = prompts
        self.classes = classes
        self.given = np.full(len(prompts), UNASKED)
        self.confidences: NDArray[np.float64] | None = None  # -1 where there is none
        if labeller.variant.gives_confidence:
            self.confidences = np.full(len(prompts), -1.0)
        self._showing = showing
        self._read = lru_cache(maxsize=10_000)(self._class_and_last_value)
        if labeller.answers.valid:
            self._look_up(np.arange(len(prompts)))

    def unasked(self, numbers: Numbers) -> Numbers:
        """Return those of the prompts that have no outcome yet."""
        return np.extract(self.given[numbers] == UNASKED, numbers)

    def rows_by_label(self, classes: Numbers) -> Counter[Label]:
        """Count each label's rows, given each prompt's class or a negative number."""
        counts = np.bincount(classes[classes >= 0], self.prompts.weights[classes >= 0])
        rows = Counter[Label]()
        for labels, count in zip(self.classes.labels, counts.tolist(), strict=False):
            rows.update(dict.fromkeys(labels, int(count)))
        return rows

    async def ask(
        self, numbers: Numbers, title: str, until: Callable[[], bool] = lambda: False
    ) -> Numbers:
        """Get an outcome for each prompt in turn, or stop early. Return those that were asked."""
        wanted = self.unasked(numbers)
        count = 0

        def chosen() -> Iterator[int]:
            nonlocal count
            while count < len(wanted) and not until():
                count += 1
                yield wanted[count - 1]

        if len(wanted) and not until():
            with self._showing(self.labeller, title, len(wanted)):
                await self.labeller.label([map(self.prompts.row, chosen())])
            self._look_up(wanted[:count])
        return wanted[:count]

    def _look_up(self, numbers: Numbers) -> None:
        """Read the prompts' outcomes from the journal."""
        for some in in_batches(numbers):
            keys = self.prompts.keys(some)
            found = self.labeller.answers.get(keys)
            for number, key in zip(some.tolist(), keys, strict=True):
                outcome, content = found.get(key, (None, ""))
                if outcome == "valid":
                    self.given[number], last = self._read(content)
                    if self.confidences is not None and last is not None:
                        self.confidences[number] = last
                elif outcome:
                    self.given[number] = FAILED

    def _class_and_last_value(self, content: str) -> tuple[int, Any]:
        values = json.loads(content)
        return self.classes.number_of(values), values[-1]


class WrittenRows:
    """The answers of a first stage that a job has written, in this call or an earlier one."""

    def __init__(self, answers: Answers, identity: str, prompts: Prompts, tolerance: float) -> None:
        """Earlier labels are dropped for another request or first stage, or a lower `tolerance`."""
        self.answers = answers
        self._identity = identity
        self._prompts = prompts
        stored = load_cascade(answers.journal, identity, FirstStageRows)
        self.is_recorded = stored is not None
        if not stored or stored.scope != answers.scope or stored.tolerance > tolerance:
            stored = FirstStageRows(scope=answers.scope, tolerance=tolerance)
        self.facts = stored
        stored.tolerance = tolerance
        numbers, is_here = prompts.find(stored.keys)
        # Each further copy of a written prompt may be one more changed row, but no changed
        # prompt has grown by more than the one that has grown most.
        weights = stored.weights.copy()
        weights[is_here] = np.maximum(weights[is_here], prompts.weights[numbers])
        growth = (weights / stored.weights).max(initial=1)
        added = int((weights - stored.weights).sum())
        stored.changed_at_most += min(added, int((growth - 1) * stored.changed_at_most))
        stored.weights = weights
        self.has = np.zeros(len(prompts), bool)  # by the prompt's number
        for some in in_batches(numbers):  # but for any entry that was damaged
            keys = prompts.keys(some)
            found = answers.get(keys)
            self.has[some] = [key in found for key in keys]

    @property
    def rows(self) -> int:
        """How many of the queue's rows have one of these answers."""
        return int(self._prompts.weights[self.has].sum())

    @property
    def changed_at_most(self) -> int:
        """The most of those rows that differ from the model's labels."""
        return min(self.facts.changed_at_most, self.rows)

    @property
    def labels(self) -> dict[Label, LabelRows]:
        """The estimates for each label."""
        return dict(self.facts.labels)

    def add(self, numbers: Numbers, entries: Iterable[list[Entry]], new: FirstStageRows) -> None:
        """Store further prompts' answers, with what is known of them."""
        for batch in entries:
            self.answers.add(batch)
        facts = self.facts
        facts.keys += b"".join(self._prompts.keys(numbers))
        facts.weights = np.concatenate([facts.weights, self._prompts.weights[numbers]])
        facts.changed_at_most += new.changed_at_most
        if facts.changed is None or new.changed is None:
            facts.changed = None
        else:
            facts.changed += new.changed
        facts.sample += new.sample
        labels = self.labels
        for label, rows in new.labels:
            labels[label] = rows.plus(labels.get(label, LabelRows()))
        facts.labels = list(labels.items())
        self.has[numbers] = True
        save_cascade(self.answers.journal, self._identity, facts)
