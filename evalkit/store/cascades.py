"""What a cascade keeps in the journal, so that a resumed job keeps its sample and its labels."""

import hashlib
import operator
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from evalkit.store.journal import Journal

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
