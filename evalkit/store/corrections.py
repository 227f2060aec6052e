"""What a journal keeps for reviews: how an output was written, its sheets and corrections."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from evalkit.errors import InputError
from evalkit.store.journal import Journal
from evalkit.task.answers import Field
from evalkit.task.task import Task

REVIEWER = "reviewer"  # in the column `labelled_by`
RowLabels = tuple[str | None, ...]  # one for each field; None where it has none
T = TypeVar("T")


class RowId(NamedTuple):
    """What tells a row from all others, even after its file has been reordered or has grown."""

    text: bytes  # a digest of its text columns
    cells: bytes  # a digest of all its own cells, which tells equal texts apart
    position: int  # from 0, where it was last seen
    copies: int | None = None  # of its text in that file, once they are counted


class Correction(msgspec.Struct):
    """A person's labels for a row. They may be the same as the model's."""

    row: RowId
    labels: dict[str, str]  # by field
    model: dict[str, str | None]  # those that they replace
    from_a_sheet: dict[str, str] = {}  # as it last gave them; a hand edit may have come since

    def fits(self, fields: Sequence[Field]) -> bool:
        """Return whether a task with these fields still allows its labels."""
        allowed = {field.path: field for field in fields}
        return all(
            path in allowed and not allowed[path].unreachable([label])
            for path, label in self.labels.items()
        )


class Draw(msgspec.Struct, kw_only=True):
    """The rows of one sheet, and the file that they were drawn from."""

    random: list[RowId]
    unsure: list[RowId]
    rows: int
    digest: int  # of the texts, in any order


class Reviews(msgspec.Struct):
    """The sheets and the corrections of one job."""

    draws: list[Draw] = []
    corrections: list[Correction] = []


class WrittenOutput(msgspec.Struct, kw_only=True):
    """How to read a job's output, and which labels it was written with."""

    task: Task  # in the default shape
    schema: Any
    text_columns: dict[str, str]  # the output's column, by the template's field
    has_requests: bool = False
    added: dict[str, str]  # the name of each added column, by its usual name
    backend: str = "model"
    simulated: bool = False
    classes: list[RowLabels] = []
    rows: bytes = b""  # for each, a checksum of its text and the index of its class


def load_stored(journal: Journal, job: str, kind: type[T]) -> T | None:
    """Return a job's record of one kind, if it has one."""
    query = "SELECT state FROM reviews WHERE job = ? AND kind = ?"
    if not (found := journal.database.execute(query, (job, kind.__name__)).fetchone()):
        return None
    try:
        return msgspec.msgpack.decode(found[0], type=kind)
    except (msgspec.DecodeError, TypeError):
        raise InputError(f"{journal.path} is damaged: its corrections cannot be read") from None


def save_stored(journal: Journal, job: str, record: Reviews | WrittenOutput) -> None:
    """Commit a job's record."""
    row = job, type(record).__name__, msgspec.msgpack.encode(record)
    with journal.database as database:
        database.execute("REPLACE INTO reviews VALUES (?, ?, ?)", row)
