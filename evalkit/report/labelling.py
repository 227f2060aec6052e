"""A labelling job's summary as a document."""

from collections.abc import Iterator
from itertools import islice

from evalkit.analysis.labelling import JobResult
from evalkit.report.document import (
    SIMULATED,
    Block,
    Document,
    Opening,
    Paragraph,
    Point,
    Section,
    Table,
)
from evalkit.report.words.names import IN_YOUR_CURRENCY
from evalkit.text import counted, duration, figure, one_line, percent, sentence

_LABELS_SHOWN = 12


def labelling_document(job: JobResult, *, brief: bool) -> Document:
    """Build the document that summarises a labelling job."""
    is_whole = job.valid == job.rows
    rows = counted(job.rows, "row")
    return Document(
        title="evalkit label",
        opening=Opening(
            f"Labelled {'all ' if is_whole else f'{job.valid:,} of '}{rows} into {job.output}",
            "good" if is_whole and not job.warnings else "unsure" if job.valid else "bad",
            [Point("", line) for line in _summary_lines(job)],
        ),
        banners=[SIMULATED] if job.simulated else [],
        sections=[
            *([] if is_whole else [_left_empty(job)]),
            *(
                _label_counts(field, counts, job.valid, brief)
                for field, counts in job.labels.items()
                if counts
            ),
        ],
    )


def _summary_lines(job: JobResult) -> Iterator[str]:
    yield f"By {job.condition}, in {counted(job.requests, 'request')}."
    took = f"It took {duration(job.spent_s)}"
    if job.spent_s and job.valid:
        took += f", at {figure(job.valid / job.spent_s)} rows a second"
    if job.forecast_s:
        error = job.spent_s / job.forecast_s - 1
        took += f": {percent(abs(error))} {'over' if error > 0 else 'under'} the forecast of "
        took += duration(job.forecast_s)
    yield f"{took}."
    if job.cost is not None:
        yield f"It cost {figure(job.cost)} {IN_YOUR_CURRENCY}."
    yield f"Added the columns {', '.join(job.added_columns)}."
    yield from (f"Warning: {sentence(warning)}" for warning in job.warnings)
    yield from job.notes
    if job.outcomes.keys() - {"valid", "no_text"}:
        yield "The same command with --resume tries the failed rows again."
    else:
        yield f"Nothing is left to resume, so {job.journal} can be deleted."


def _left_empty(job: JobResult) -> Section:
    rows = [
        [
            example.outcome,
            f"{job.outcomes[example.outcome]:,}",
            f"row {example.row:,}: {one_line(example.cause, 200)}",
        ]
        for example in job.examples
    ]
    return Section(
        "Left empty",
        [Table(["outcome", "rows", "first"], rows, [False, True, False])],
        folded=False,
    )


def _label_counts(field: str, counts: dict[str, int], valid: int, brief: bool) -> Section:
    shown = islice(counts.items(), _LABELS_SHOWN if brief else None)
    rows = [[label, f"{times:,}", percent(times / valid)] for label, times in shown]
    blocks: list[Block] = [Table([field, "rows", "share"], rows, [False, True, True])]
    if more := len(counts) - len(rows):
        blocks.append(Paragraph(f"And {more:,} more; --json has them all.", aside=True))
    return Section("Labels", blocks, folded=False)
