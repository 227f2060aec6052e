"""What a journal keeps of a batch, from before its upload until its files are deleted."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from evalkit.errors import InputError
from evalkit.store.journal import KEY_BYTES, Journal


class Batch(msgspec.Struct, kw_only=True):
    """One batch. Each fact is stored before the step that depends on it."""

    name: str  # random; of its file, and the start of its lines' ids
    scope: int
    output_cap: int | None  # of its requests, in tokens
    most_cost: float = 0.0  # under a cap on the cost
    file_id: str | None = None
    batch_id: str | None = None
    files_to_delete: list[str] | None = None  # set once its answers are stored and counted
    other_model: str = ""  # says which answered. Such a batch's files are kept, and stop the job


class Line(NamedTuple):
    """One request of a batch."""

    joined_keys: bytes  # of its rows
    body_bytes: int

    @property
    def keys(self) -> list[bytes]:
        """The journal's key of each of its rows."""
        joined = self.joined_keys
        return [joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES)]


class BatchBook:
    """One job's batches, the rows that await them, and the rows that have failed in one."""

    def __init__(self, journal: Journal, job: str) -> None:
        self._journal = journal
        self._database = journal.database
        self._job = job
        stored = self._database.execute("SELECT state FROM batches WHERE job = ?", (job,))
        try:
            self.batches = [msgspec.json.decode(state, type=Batch) for (state,) in stored]
        except (msgspec.DecodeError, UnicodeError):
            raise InputError(f"{journal.path} is damaged: its batches cannot be read") from None
        self._database.execute(
            "CREATE TEMP TABLE IF NOT EXISTS awaited (key BLOB PRIMARY KEY) WITHOUT ROWID"
        )
        for batch in self.open:
            self.claim(key for line in self.lines_of(batch) for key in line.keys)

    @property
    def open(self) -> list[Batch]:
        """The batches whose answers are not stored yet."""
        return [batch for batch in self.batches if batch.files_to_delete is None]

    def add(self, batch: Batch, lines: Sequence[Line]) -> None:
        """Add a batch. The journal's next commit stores it, as it does every change here."""
        self.batches.append(batch)
        row = batch.name, self._job, msgspec.json.encode(batch), msgspec.msgpack.encode(lines)
        self._database.execute("INSERT INTO batches VALUES (?, ?, ?, ?)", row)

    def update(self, batch: Batch) -> None:
        """Store a batch's new facts."""
        row = msgspec.json.encode(batch), batch.name
        self._database.execute("UPDATE batches SET state = ? WHERE name = ?", row)

    def remove(self, batch: Batch) -> None:
        """Forget a batch."""
        self.batches.remove(batch)
        self._database.execute("DELETE FROM batches WHERE name = ?", (batch.name,))

    def lines_of(self, batch: Batch) -> list[Line]:
        """Return a batch's requests, in the order of their ids."""
        query = "SELECT lines FROM batches WHERE name = ?"
        (stored,) = self._database.execute(query, (batch.name,)).fetchone()
        return msgspec.msgpack.decode(stored, type=list[Line])

    def claim(self, keys: Iterable[bytes]) -> None:
        """Note that rows await a batch."""
        self._database.executemany("INSERT OR IGNORE INTO awaited VALUES (?)", zip(keys))

    def release(self, lines: Iterable[Line]) -> None:
        """Note that the rows of some requests await no batch any more."""
        keys = (key for line in lines for key in line.keys)
        self._database.executemany("DELETE FROM awaited WHERE key = ?", zip(keys))

    def awaited(self, keys: Collection[bytes]) -> set[bytes]:
        """Return those of a few keys whose rows await a batch."""
        return {key for (key,) in self._among("SELECT key FROM awaited WHERE", keys)}

    def failures(self, scope: int, keys: Collection[bytes]) -> dict[bytes, tuple[int, bytes]]:
        """Return how often each of a few rows has failed, and a digest of its last answer."""
        query = f"SELECT key, attempts, answer FROM batch_failures WHERE scope = {scope:d} AND"
        return {key: (attempts, answer) for key, attempts, answer in self._among(query, keys)}

    def note_failure(self, scope: int, key: bytes, attempts: int, answer: bytes) -> None:
        """Record a row's failed attempt."""
        row = scope, key, attempts, answer
        self._database.execute("REPLACE INTO batch_failures VALUES (?, ?, ?, ?)", row)

    def _among(self, query: str, keys: Collection[bytes]) -> Iterator[Any]:
        return self._database.execute(f"{query} key IN ({','.join('?' * len(keys))})", [*keys])
