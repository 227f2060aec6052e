"""Read a labelled file back, find the rows that corrections belong to, and take hand edits.

A correction belongs to a row's text. Where texts are equal, the row's other cells tell them apart.
"""

import hashlib
import shutil
import zlib
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from evalkit.data.labels import typed_label
from evalkit.data.queue import Batch, Queue, QueueSource, named_cells
from evalkit.data.sources.table import NotText, Table, cell_text
from evalkit.errors import InputError
from evalkit.store.corrections import REVIEWER, Correction, Reviews, RowId, RowLabels, WrittenOutput
from evalkit.task.answers import Field, fields_of
from evalkit.task.schema import Schema
from evalkit.task.variant import EXPLANATION_KEYS

OTHER_COLUMNS = ("outcome", "confidence", "labelled_by")


def text_digest(texts: Sequence[str]) -> bytes:
    """Return the digest of a row's text columns."""
    return hashlib.blake2b("\x1f".join(texts).encode(), digest_size=12).digest()


def row_id(table: Table, batch: Batch, index: int, position: int, ours: Collection[str]) -> RowId:
    """Identify a batch's row. The columns that a job added are `ours`, and are left out."""
    cells = set()
    for name, value in named_cells(table, batch, index):
        with suppress(NotText):
            if name not in ours and (text := cell_text(value)):
                cells.add(ascii(text.casefold()))
    return RowId(text_digest(batch.texts[index]), text_digest(sorted(cells)), position)


def same_row(wanted: RowId, candidates: Sequence[RowId]) -> RowId | None:
    """Return which of the rows with a text is the wanted one, or None if that is in doubt."""
    alike = [row for row in candidates if row.cells == wanted.cells]
    if not alike and wanted.copies not in (None, len(candidates)):
        return None
    rows = alike or candidates
    if len(rows) > 1:
        rows = [row for row in rows if row.position == wanted.position] or alike
    return rows[0]._replace(copies=len(candidates)) if rows else None


def find_rows(
    wanted: Sequence[RowId],
    table: Table,
    batches: Iterable[Batch],
    ours: Collection[str] = (),
    in_doubt: list[RowId] | None = None,
) -> list[RowId | None]:
    """Find rows in a table. The columns that a job added to it are `ours`.

    Rows whose text is there, but which cannot be told from others, are added to `in_doubt`.
    """
    candidates: dict[bytes, list[RowId]] = {row.text: [] for row in wanted}
    positions = count()
    for batch in batches if wanted else ():
        for index, (texts, position) in enumerate(zip(batch.texts, positions, strict=False)):
            if (found := candidates.get(text_digest(texts))) is not None:
                found.append(row_id(table, batch, index, position, ours))
    rows = [same_row(row, candidates[row.text]) for row in wanted]
    if in_doubt is not None:
        in_doubt += [
            one for one, row in zip(wanted, rows, strict=True) if candidates[one.text] and not row
        ]
    return rows


def locate(
    corrections: Sequence[Correction], find: Callable[[list[RowId]], list[RowId | None]]
) -> dict[int, Correction]:
    """Return each correction by the position of its row. Of two for one row, the later counts."""
    located = {}
    for correction, row in zip(corrections, find([one.row for one in corrections]), strict=True):
        if row:
            correction.row = row
            located[row.position] = correction
    return located


class WrittenLabels:
    """Records the model's labels as an output is written, so that later edits can be found."""

    def __init__(self) -> None:
        self._classes: dict[RowLabels, int] = {}
        self._rows = array("I")

    def number_of(self, labels: RowLabels) -> int:
        """Return the class of a row's labels."""
        return self._classes.setdefault(labels, len(self._classes))

    def add(self, texts: Iterable[Sequence[str]], classes: Iterable[int]) -> None:
        """Record some rows, by their text columns and their classes."""
        pairs = zip(map(_checksum, texts), classes, strict=True)
        self._rows.extend(chain.from_iterable(pairs))

    def store_in(self, written: WrittenOutput) -> None:
        """Put what was recorded into an output's record."""
        written.classes = list(self._classes)
        written.rows = self._rows.tobytes()


def _checksum(texts: Sequence[str]) -> int:
    return zlib.crc32("\x1f".join(texts).encode())


class LabelledRow(NamedTuple):
    """A row of a labelled file."""

    position: int  # from 0
    texts: list[str]
    labels: RowLabels
    confidence: float | None
    is_reviewed: bool
    batch: Batch
    place: int  # in the batch


class LabelledFile:
    """A job's output, read back as often as needed."""

    def __init__(self, source: object, written: WrittenOutput) -> None:
        self.written = written
        schema = Schema(written.schema)
        self.fields = [
            field
            for field in fields_of(schema, written.task.label)
            if f"predicted_{field.path}" in written.added
        ]
        self.label_columns = [written.added[f"predicted_{field.path}"] for field in self.fields]
        self._others = [name for name in OTHER_COLUMNS if name in written.added]
        columns = [*written.text_columns.values(), *self.label_columns]
        columns += map(written.added.__getitem__, self._others)
        self.queue = Queue(
            QueueSource(source=source, text=columns, has_requests=written.has_requests), columns
        )
        self.table = self.queue.table
        self._typed = lru_cache(maxsize=10_000)(self._typed_labels)

    def batches(self) -> Iterator[tuple[Batch, list[list[str]]]]:
        """Yield each batch with its text columns alone, and each row's added cells."""
        width = len(self.written.text_columns)
        for batch in self.queue.batches() if self.queue.digest else self.queue.first_pass():
            own = batch._replace(texts=[cells[:width] for cells in batch.texts])
            yield own, [cells[width:] for cells in batch.texts]

    def rows(self) -> Iterator[LabelledRow]:
        """Yield every row. Raises InputError for a label that the task does not have."""
        positions = count()
        width = len(self.fields)
        for batch, added in self.batches():
            for place, (cells, position) in enumerate(zip(added, positions, strict=False)):
                others = dict(zip(self._others, cells[width:], strict=True))
                try:
                    labels = self._typed(tuple(cells[:width]), others.get("outcome") == "valid")
                except ValueError as error:
                    raise InputError(f"{self.table.place(batch.numbers[place])}: {error}") from None
                confidence = None
                with suppress(ValueError):
                    confidence = float(others.get("confidence", "").replace(",", "."))
                is_reviewed = others.get("labelled_by") == REVIEWER
                texts = batch.texts[place]
                yield LabelledRow(position, texts, labels, confidence, is_reviewed, batch, place)

    def id_of(self, row: LabelledRow) -> RowId:
        """Identify one of its rows."""
        return row_id(self.table, row.batch, row.place, row.position, self.written.added.values())

    def find(self, wanted: list[RowId]) -> list[RowId | None]:
        """Find rows in it."""
        batches = (batch for batch, _ in self.batches())
        return find_rows(wanted, self.table, batches, self.written.added.values())

    def corrected_rows(self, reviews: Reviews) -> dict[int, Correction]:
        """Return the corrections that its task allows, by the positions of their rows."""
        return locate([one for one in reviews.corrections if one.fits(self.fields)], self.find)

    def labels_by_the_model(self, row: LabelledRow) -> RowLabels | None:
        """Return the labels that the model gave a row, if it is still where it was written."""
        checksum, number = memoryview(self.written.rows).cast("I")[2 * row.position :][:2] or (
            -1,
            0,
        )
        return self.written.classes[number] if checksum == _checksum(row.texts) else None

    def hand_edits(self, earlier: Mapping[int, Correction]) -> Iterator[Correction]:
        """Yield a correction for each row whose labels are not those that it was written with."""
        import numpy as np

        written = np.frombuffer(self.written.rows, np.uint32).reshape(-1, 2)
        texts = (texts for batch, _ in self.batches() for texts in batch.texts)
        checksums = np.fromiter(map(_checksum, texts), np.uint32)
        if np.array_equal(checksums, written[:, 0]):
            firsts = np.arange(len(written))
            ends = firsts + 1
        else:  # rows have moved, so a row may be any of those that had its text
            written = np.unique(written, axis=0)
            firsts = written[:, 0].searchsorted(checksums)
            ends = written[:, 0].searchsorted(checksums, "right")
        for row, first, end in zip(self.rows(), firsts, ends, strict=True):
            before = [self.named(self.written.classes[number]) for number in written[first:end, 1]]
            if correction := earlier.get(row.position):
                before = [correction.model | correction.labels]
            filled = {path: label for path, label in self.named(row.labels).items() if label}
            if before and not any(filled.items() <= labels.items() for labels in before):
                yield Correction(self.id_of(row), filled, before[0])

    def named(self, labels: RowLabels) -> dict[str, str | None]:
        """Return a row's labels by field."""
        return {field.path: label for field, label in zip(self.fields, labels, strict=True)}

    def _typed_labels(self, cells: tuple[str, ...], is_valid: bool) -> RowLabels:
        """Read a row's label cells. A null is an empty cell, and in some formats so is no tag."""
        return tuple(
            typed_label(field, cell)
            if cell or (field.is_set and is_valid)
            else label_of_nothing(field, is_valid)
            for field, cell in zip(self.fields, cells, strict=True)
        )


def label_of_nothing(field: Field, is_valid: bool) -> str | None:
    """Return the label of a field without a value: "null" if that is a valid answer's own."""
    return "null" if is_valid and None in (field.values or ()) else None


def add_corrections(
    reviews: Reviews, earlier: Mapping[int, Correction], new: Iterable[Correction]
) -> None:
    """Add corrections to a job's. `earlier` has the present ones by the positions of their rows."""
    for correction in new:
        if not (old := earlier.get(correction.row.position)):
            reviews.corrections.append(correction)
        elif correction.labels != old.from_a_sheet or not correction.from_a_sheet:
            old.labels = old.labels | correction.labels
            old.from_a_sheet = correction.from_a_sheet or old.from_a_sheet


def take_hand_edits(labelled: LabelledFile, reviews: Reviews) -> int:
    """Add the labels that were edited in an output to its job's corrections, and count them."""
    earlier = labelled.corrected_rows(reviews)
    edits = list(labelled.hand_edits(earlier))
    add_corrections(reviews, earlier, locate(edits, labelled.find).values())
    return len(edits)


def keep_a_copy(edited: Path) -> Path:
    """Copy an edited output to a free name beside it, as it may hold more than corrections."""
    names = (edited.with_stem(f"{edited.stem}.edited-{number}") for number in count(1))
    copy = next(path for path in names if not path.exists())
    shutil.copy2(edited, copy)
    return copy


def corrected_cells(
    fields: Sequence[Field], columns: Iterable[str], correction: Correction
) -> dict[str, Any]:
    """Return the added cells that a correction changes, by the usual names of their `columns`.

    A rationale or a confidence is emptied where it was for another label.
    """
    labels = correction.model | correction.labels
    cells: dict[str, Any] = {"labelled_by": REVIEWER}
    if labels != correction.model:
        stale = ("confidence", *(f"predicted_{key}" for key in EXPLANATION_KEYS))
        cells |= {name: None for name in columns if name.lower() in stale}
    for field in fields:
        if field.path in correction.labels:
            cells[f"predicted_{field.path}"] = field.value_of(correction.labels[field.path])
    if None not in labels.values():
        cells["outcome"] = "valid"
    return cells
