"""Read a queue: the user's unlabelled rows, with a column for each of a panel's fields."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from evalkit.data.sources.opening import BODY, open_table, with_request_texts
from evalkit.data.sources.table import BATCH_BYTES, NotText, NumberedRow, Table, Wanted, cell_text
from evalkit.errors import InputError

_MAX_BATCH_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class QueueSource:
    """The source of a queue, with the options for reading it."""

    source: object
    text: str | int | Sequence[str | int] | None = (
        None  # the text columns, if not the fields' names
    )
    header: bool = True
    encoding: str | None = None
    sheet: str | int | None = None
    split: str | None = None
    has_requests: bool = False  # it is a batch file, whose last user messages are its texts
    limit: int | None = None  # the most rows to read

    def __post_init__(self) -> None:
        if self.limit is not None and (type(self.limit) is not int or self.limit < 1):
            raise InputError(f"--limit must be a whole number from 1, not {self.limit!r}")

    @property
    def columns(self) -> list[str]:
        """Return the text columns that the user named, or an empty list if none."""
        if isinstance(self.text, str | int):
            return [str(self.text)]
        return list(map(str, self.text or ()))

    def open(self, fields: list[str]) -> Table:
        """Open the source with one column for each field, and with each whole row."""
        if self.has_requests:
            return with_request_texts(
                open_table(self.source, Wanted([BODY], whole=True), encoding=self.encoding)
            )
        if self.columns and len(self.columns) != len(fields):
            raise InputError(f"give --text once for each of the panel's {', '.join(fields)}")
        wanted = Wanted(self.columns or fields, header=self.header, whole=True)
        return open_table(
            self.source, wanted, encoding=self.encoding, sheet=self.sheet, split=self.split
        )


class Batch(NamedTuple):
    """Consecutive rows of a queue."""

    numbers: list[int]  # the line or row numbers that messages give
    texts: list[list[str]]  # of each row's fields, normalized as a panel's items are
    whole: Any  # a list of the rows as they were stored, or an Arrow batch


class Queue:
    """The rows to label, streamed from their source.

    `read_through` comes first: it counts the rows and computes their digest. Each later pass opens
    the source again, and checks it against that digest.
    """

    def __init__(self, source: QueueSource, fields: list[str]) -> None:
        self.fields = fields
        self.source = source
        self.table = source.open(fields)
        self.rows = 0
        self.rows_with_text = 0
        self.is_cut = False  # the source has more rows than its limit
        self.digest = ""  # of the texts in their order, however the file is saved

    def read_through(self, look_at: Callable[[Batch], None]) -> None:
        """Make the first pass, calling `look_at` on each batch. Raises InputError for a bad row."""
        digest = hashlib.sha256()
        for batch in self._batches_within_limit(self.table):
            self.rows += len(batch.texts)
            self.rows_with_text += sum(map(any, batch.texts))
            digest.update(_digest_input(batch))
            look_at(batch)
        if not self.rows:
            raise InputError(f"{self.table.name} has no rows")
        self.digest = digest.hexdigest()

    def texts(self) -> Iterator[tuple[int, list[str]]]:
        """Read the rows again, and yield each one's position and texts."""
        return enumerate(chain.from_iterable(batch.texts for batch in self.batches()))

    def batches(self) -> Iterator[Batch]:
        """Read the rows again. Raises InputError, at the latest at their end, if they changed."""
        digest = hashlib.sha256()
        rows = 0
        for batch in self._batches_within_limit(self.source.open(self.fields)):
            digest.update(_digest_input(batch))
            rows += len(batch.texts)
            if rows > self.rows:
                break
            yield batch
        if digest.hexdigest() != self.digest:
            raise InputError(f"{self.table.name} changed during the job: add --resume")

    def _batches_within_limit(self, table: Table) -> Iterator[Batch]:
        """Yield the batches up to the source's row limit, and set `is_cut` if rows remain."""
        left = self.source.limit
        for batch in _table_batches(table, len(self.fields)):
            if left is not None and len(batch.texts) > left:
                self.is_cut = True
                if left:
                    yield Batch(batch.numbers[:left], batch.texts[:left], batch.whole[:left])
                return
            if left is not None:
                left -= len(batch.texts)
            yield batch


def _table_batches(table: Table, fields: int) -> Iterator[Batch]:
    """Yield a table's rows in batches that are bounded in rows and in bytes."""
    for rows, arrow in table.arrow_batches:
        yield _make_batch(table, rows, fields, arrow)
    rows = []
    size = 0
    for row in table.rows:
        rows.append(row)
        whole = row[1][-1]
        size += len(getattr(whole, "text", None) or str(whole))
        if len(rows) == _MAX_BATCH_ROWS or size > BATCH_BYTES:
            yield _make_batch(table, rows, fields, [values[-1] for _, values in rows])
            rows = []
            size = 0
    if rows:
        yield _make_batch(table, rows, fields, [values[-1] for _, values in rows])


def _make_batch(table: Table, rows: list[NumberedRow], fields: int, whole: Any) -> Batch:
    """Convert the rows' first `fields` values to text. Raises InputError for binary data."""
    columns = []
    for field in range(fields):
        texts: list[str] = []
        try:
            texts += map(cell_text, (values[field] for _, values in rows))
        except NotText as error:
            raise InputError(f"{table.place(rows[len(texts)][0])}: {error}") from None
        if not all(map(str.isascii, texts)):
            texts = list(map(_replace_surrogates, texts))
        columns.append(texts)
    return Batch([number for number, _ in rows], list(map(list, zip(*columns, strict=True))), whole)


def _replace_surrogates(text: str) -> str:
    """Replace any half of a surrogate pair, which no request can carry."""
    return text.encode(errors="replace").decode()


def _digest_input(batch: Batch) -> bytes:
    """Return a batch's texts as the bytes that the queue's digest is computed from."""
    return "\x1e".join([*map("\x1f".join, batch.texts), ""]).encode()
