"""The queue, read through once before anything is sent, and then again for each use."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from evalkit.data.queue import QueueSource
from evalkit.data.sources.table import Table
from evalkit.data.writers import ABSENT
from evalkit.errors import InputError

_BATCH_ROWS = 256


class Batch(NamedTuple):
    """Consecutive rows of the queue."""

    rows: range
    values: list[Sequence[Any]]  # for each row: its text cells, and then the whole of it


class Queue:
    """The rows to label, read in batches and checked against their first reading."""

    def __init__(self, source: QueueSource, fields: list[str]) -> None:
        """Read the whole source once. Raises InputError for a fault anywhere in it."""
        self.fields, self._source = fields, source
        self.table = table = source.open(fields, whole=True)
        self.rows = 0
        self._digests = bytearray()
        keys: dict[str, object] = {}
        for batch in _batches(table):
            self.rows = batch.rows.stop
            self._digests += _digest(batch)
            for values in batch.values if table.header is None else ():
                keys |= values[-1]
        if not self.rows:
            raise InputError(f"{table.name} has no rows")
        self.columns = list(keys) if table.header is None else table.header

    @property
    def digest(self) -> str:
        """A digest of the rows' contents, independent of how the file is saved."""
        return hashlib.sha256(ascii(self.columns).encode() + self._digests).hexdigest()

    def batches(self) -> Iterator[Batch]:
        """Read the rows again, and raise InputError at the first batch that has changed."""
        seen = 0
        for batch in _batches(self._source.open(self.fields, whole=True)):
            digest = _digest(batch)
            if not self._digests.startswith(digest, seen):
                break
            seen += len(digest)
            yield batch
        else:
            if seen == len(self._digests):
                return
        raise InputError(f"{self.table.name} changed during the job: restore it, and add --resume")

    def cells(self, batch: Batch) -> list[Sequence[object]]:
        """Return each row's cells, one for each of `columns`."""
        if self.table.header is not None:
            return [values[-1] for values in batch.values]
        return [[values[-1].get(key, ABSENT) for key in self.columns] for values in batch.values]


def _batches(table: Table) -> Iterator[Batch]:
    rows, first = iter(table.rows), 0
    while values := [row for _, row in islice(rows, _BATCH_ROWS)]:
        yield Batch(range(first, first + len(values)), values)
        first += len(values)


def _digest(batch: Batch) -> bytes:
    return hashlib.blake2b(ascii(batch.values).encode(), digest_size=8).digest()
