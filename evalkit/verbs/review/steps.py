"""The steps of `review`: draw a sheet, or match a checked one to its rows and keep its labels."""

import heapq
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalkit import clock
from evalkit.data.labels import Labels, normalize_label, read_fields, read_labels
from evalkit.data.queue import Batch, GivenTask, Queue, QueueSource, named_cells
from evalkit.errors import InputError
from evalkit.store.corrections import Draw, Reviews, WrittenOutput, load_stored, save_stored
from evalkit.store.journal import open_journal
from evalkit.text import natural_order
from evalkit.verbs.label.corrections import (
    OTHER_COLUMNS,
    LabelledFile,
    LabelledRow,
    text_digest,
)
from evalkit.verbs.label.output import JobRecord, writing_like
from evalkit.verbs.review.result import DrawnSheet
from evalkit.verbs.review.sheet import SHEET_SUFFIXES, Sheet

_MAX_SHEET_ROWS = 100_000
_DIGEST_MASK = 2**63 - 1


@dataclass
class ReviewedJob:
    """A labelled file or frame, with its job's record if its journal has one."""

    source: object
    labelled: LabelledFile
    record: JobRecord | None
    reviews: Reviews
    warnings: list[str] = field(default_factory=list)

    @property
    def path(self) -> Path | None:
        """The labelled file, unless the rows are in memory."""
        return Path(self.source) if isinstance(self.source, str | os.PathLike) else None

    @property
    def file_name(self) -> str | None:
        """Its path as text, for a result."""
        return None if self.path is None else str(self.path)

    def save(self) -> None:
        """Store the sheets and the corrections, if there is a journal."""
        if record := self.record:
            save_stored(record.journal, record.reviewed_as, self.reviews)
            save_stored(record.journal, record.reviewed_as, self.labelled.written)


@contextmanager
def open_job(
    source: object,
    journal: tuple[Path, str] | None,
    text: Sequence[str],
    labels: Labels | None,
    own: WrittenOutput | None,
) -> Iterator[ReviewedJob]:
    """Open a labelled source with its journal. Without one, `text` and `labels` describe it.

    Jobs without an output share their record in the journal, so a frame brings its `own`.
    """
    if journal and journal[0].is_file():
        with open_journal(journal[0]) as opened:
            record = JobRecord(opened, journal[1], clock.now(), None)
            if written := own or load_stored(opened, journal[1], WrittenOutput):
                yield ReviewedJob(source, LabelledFile(source, written), record, record.reviews)
                return
    written = _described_output(source, list(text) or ["text"], labels)
    yield ReviewedJob(source, LabelledFile(source, written), None, Reviews())


def _described_output(source: object, text: list[str], labels: Labels | None) -> WrittenOutput:
    """Describe an output that has no journal. Without `labels`, it has those that it holds."""
    lists = read_fields(labels) if labels is not None else {"label": {}}
    names = [f"predicted_{name}" for name in lists]
    try:
        queue = Queue(QueueSource(source=source, text=[*text, *names]), [*text, *names])
    except InputError as error:
        raise InputError(
            f"{error}. Without its job's journal, name its text column with --text, and its labels "
            "with --labels"
        ) from None
    seen: set[str] = set()
    for batch in queue.first_pass():
        columns = {name for name, _ in named_cells(queue.table, batch, 0)}
        try:
            seen |= {normalize_label(cells[-1]) for cells in batch.texts if labels is None}
        except ValueError:
            raise InputError(
                "its labels are sets of tags, which can be reviewed only with the job's journal: "
                "put that beside it, or name it with --journal"
            ) from None
    if labels is None:
        lists = {"label": read_labels(sorted(seen, key=natural_order))}
    fields = ["text"] if len(text) == 1 else text
    given = GivenTask.of_labels(lists, None, fields)
    return WrittenOutput(
        task=given.task,
        schema=given.schema.document,
        text_columns=dict(zip(fields, text, strict=True)),
        added={name: name for name in (*names, *OTHER_COLUMNS) if name in (*names, *columns)},
    )


def add_to_digest(digest: int, row: LabelledRow) -> int:
    """Add a row to a digest of texts that does not depend on their order."""
    return (digest + int.from_bytes(text_digest(row.texts))) & _DIGEST_MASK


def draw_sheet(
    job: ReviewedJob, output: Path | None, random_rows: int, unsure_rows: int, seed: int
) -> tuple[DrawnSheet, list[list[Any]]]:
    """Draw random rows and the least sure others, and write any `output`. Return its cells too."""
    _check_sheet_options(job, output, random_rows, unsure_rows)
    labelled = job.labelled
    rank = random.Random(f"review {seed}").random  # unlike any order that the seed gave the file
    ranks = []
    confidences = []
    digest = 0
    for row in labelled.rows():
        digest = add_to_digest(digest, row)
        if any(row.texts):
            ranks.append((rank(), row.position))
            if unsure_rows and row.confidence is not None:
                confidences.append((row.confidence, row.position))
    drawn = dict.fromkeys(position for _, position in heapq.nsmallest(random_rows, ranks))
    taken = drawn.keys() | labelled.corrected_rows(job.reviews)
    others = (pair for pair in confidences if pair[1] not in taken)
    unsure = dict.fromkeys(position for _, position in heapq.nsmallest(unsure_rows, others))
    rows = {}
    ids = {}
    for row in labelled.rows():
        if row.position in drawn or row.position in unsure:
            ids[row.position] = labelled.id_of(row)
            rows[row.position] = row._replace(batch=Batch([], [], None))
    ids = {row.position: row for row in labelled.find(list(ids.values())) if row}
    sheet = Sheet.of(labelled)
    cells = sheet.cells([rows[n] for n in drawn], [rows[n] for n in unsure])
    draw = Draw(
        random=[ids[n] for n in drawn],
        unsure=[ids[n] for n in unsure],
        rows=labelled.queue.rows,
        digest=digest,
    )
    job.reviews.draws = [*(old for old in job.reviews.draws if old != draw), draw]
    job.save()
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
        with writing_like(output, job.source) as file:
            sheet.write(file, output.suffix.lower(), cells)
    result = DrawnSheet(
        labelled=job.file_name,
        sheet=None if output is None else str(output),
        simulated=labelled.written.simulated,
        rows=len(ranks),
        random=len(drawn),
        unsure=len(unsure),
        checked_columns=sheet.checked_names,
    )
    return result, cells


def _check_sheet_options(
    job: ReviewedJob, output: Path | None, random_rows: int, unsure_rows: int
) -> None:
    """Raise InputError if the sheet cannot be drawn, or would replace a file."""
    if min(random_rows, unsure_rows) < 0 or not 0 < random_rows + unsure_rows <= _MAX_SHEET_ROWS:
        raise InputError(
            f"--random and --unsure must add up to between 1 and {_MAX_SHEET_ROWS:,} rows"
        )
    if unsure_rows and "confidence" not in job.labelled.written.added:
        raise InputError("--unsure needs each label's confidence: label the file with --confidence")
    if output and output.suffix.lower() not in SHEET_SUFFIXES:
        raise InputError(
            f"a sheet's name ends in {' or '.join(SHEET_SUFFIXES)}, unlike {output.name}"
        )
    if output and output.exists():
        raise InputError(f"{output} already exists, and may hold a reviewer's work: name another")
