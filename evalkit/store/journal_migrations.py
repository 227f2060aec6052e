"""Converting a version 1 journal, whose answers are keyed by their rows' numbers.

Opening one sets its rows aside. They get their keys once a job brings the same input and task.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import msgspec

from evalkit.data.queue import Queue
from evalkit.data.sources.table import Table
from evalkit.errors import InputError
from evalkit.task.variant import TaskVariant


def set_numbered_rows_aside(database: sqlite3.Connection) -> str | None:
    """Rename a version 1 journal's tables, and return its header; None for any other journal."""
    if "row" not in (name for _, name, *_ in database.execute("PRAGMA table_info(answers)")):
        return None
    database.execute("ALTER TABLE answers RENAME TO numbered_answers")
    database.execute("ALTER TABLE job RENAME TO numbered_job")
    return next((str(head) for (head,) in database.execute("SELECT head FROM numbered_job")), None)


def accounts_in(header: str) -> str:
    """Return the tokens and the time that a version 1 header holds, as an account with no name."""
    with suppress(ValueError, AttributeError):  # reading the header itself reports any damage
        old = json.loads(header)
        account = {"usage": old.get("usage", {}), "seconds": old.get("spent_s", 0)}
        return json.dumps({"": account})
    return "{}"


def has_numbered_rows(database: sqlite3.Connection) -> bool:
    """Return whether the journal has rows that were set aside."""
    query = "SELECT 1 FROM sqlite_master WHERE name = 'numbered_answers'"
    is_there = database.execute(query).fetchone()
    return bool(is_there and database.execute("SELECT 1 FROM numbered_answers").fetchone())


def first_numbered_row(database: sqlite3.Connection, queue: Queue, variant: TaskVariant) -> int:
    """Return the number under which the queue's first row was stored.

    Raises InputError unless the task is the same, and the input is too but for rows at its end.
    """
    header = json.loads(database.execute("SELECT head FROM numbered_job").fetchone()[0])
    (stored,) = database.execute("SELECT max(row) + 1 FROM numbered_answers").fetchone()
    once = "a journal of release 2 must be resumed once with its own"
    task = [variant.name, msgspec.to_builtins(variant.task), variant.schema.document]
    if header["task_digest"] != hashlib.sha256(json.dumps(task, default=str).encode()).hexdigest():
        raise InputError(f"cannot resume: the task, its schema or its shape has changed; {once}")
    for rows in (None, stored):
        digest, header_rows = _input_digest(queue, rows)
        if digest == header["input_digest"]:
            return header_rows
    raise InputError(
        f"cannot resume: {queue.table.name} is not the input that the job began on; {once}"
    )


def key_numbered_rows(
    database: sqlite3.Connection, scope: int, max_tokens: int, keys: Iterable[tuple[int, bytes]]
) -> None:
    """Store the valid answers that were set aside under their rows' keys, in one transaction."""
    (first_id,) = database.execute("SELECT coalesce(max(id), 0) + 1 FROM answers").fetchone()
    with database:
        database.executemany(
            f"INSERT INTO answers SELECT ?1 + {first_id:d}, {scope:d}, ?2, outcome, content,"
            f" {max_tokens:d} FROM numbered_answers WHERE row = ?1 AND outcome = 'valid'",
            keys,
        )
        for marks in ("checked", "verified"):
            database.execute(f"REPLACE INTO {marks} SELECT ?, max(id) FROM answers", (scope,))
        database.execute("DROP TABLE numbered_answers")
        database.execute("DROP TABLE numbered_job")


def _input_digest(queue: Queue, first_rows: int | None) -> tuple[str, int]:
    """Return version 1's digest of a queue, and how many header rows it took as data."""
    table = queue.source.open(queue.fields)
    digests = bytearray()
    keys = dict[str, object]()
    rows = _rows_as_read_before(table, queue.source.source)
    first = list(islice(rows, 1))  # by which the header has been read
    in_the_header = [table.picked(row) for row in table.header_rows[1:]]
    rows = islice(chain(in_the_header, first, rows), first_rows)
    while batch := list(islice(rows, 256)):
        digests += hashlib.blake2b(ascii(batch).encode(), digest_size=8).digest()
        for values in batch if table.header is None else ():
            keys |= values[-1]
    columns = list(keys) if table.header is None else table.header
    return hashlib.sha256(ascii(columns).encode() + digests).hexdigest(), len(in_the_header)


def _rows_as_read_before(table: Table, source: Any) -> Iterator[Any]:
    """Yield each row's text cells and then the whole of it, as the Python values of version 1."""
    for _, values in table.rows:
        if table.index_key:
            del values[-1][table.index_key]  # type: ignore[attr-defined]
        yield values
    for rows, batch in table.arrow_batches:
        if hasattr(source, "iloc"):
            part = source.iloc[rows[0][0] : rows[-1][0] + 1]
            wholes = part.astype(object).where(part.notna(), None).to_numpy().tolist()
        else:
            wholes = zip(*(column.to_pylist() for column in batch.columns), strict=True)
        yield from ((*values, whole) for (_, values), whole in zip(rows, wholes, strict=True))
