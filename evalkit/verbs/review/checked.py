"""Match a checked sheet to the rows of its labelled file, estimate from it, and keep its labels."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from evalkit import files
from evalkit.data.freeze.steps import freeze_panel
from evalkit.data.writers.text import AddedColumns, Answer, without_formula
from evalkit.errors import InputError
from evalkit.store.corrections import REVIEWER, Correction, Draw, RowId, RowLabels
from evalkit.task.task import SCHEMA_FILE, write_task
from evalkit.text import counted, listed, unique_name
from evalkit.verbs.label.corrections import (
    LabelledFile,
    add_corrections,
    corrected_cells,
    same_row,
    text_digest,
)
from evalkit.verbs.label.output import own_labels, replacing_output, writer_for
from evalkit.verbs.review.result import ReviewResult, SampledLabel, review_field
from evalkit.verbs.review.sheet import CheckedRow, Sheet, lossy_key, text_key
from evalkit.verbs.review.steps import ReviewedJob, add_to_digest

_MIN_DRAWN_SHARE = 0.8  # of a sheet's rows, for it to be a draw's; a person may add a few


class _FileRow(NamedTuple):
    """A row of the labelled file that has the text of one in the sheet."""

    id: RowId
    texts: list[str]
    model: dict[str, str | None]  # its labels before any correction
    is_counted: bool  # false if a reviewer's labels have replaced the model's without a record


class _Match(NamedTuple):
    """A row of the sheet, with its row of the file."""

    checked: CheckedRow
    row: _FileRow
    is_random: bool


def read_checked(
    job: ReviewedJob, source: object, encoding: str | None, panel: Path | None
) -> tuple[ReviewResult, dict[int, Correction]]:
    """Read a checked sheet, and keep its labels. Return the result and all corrections by row."""
    labelled = job.labelled
    if panel and panel.exists() and (not panel.is_dir() or any(panel.iterdir())):
        raise InputError(f"{panel} already exists: name a new folder for the panel")
    sheet = list(Sheet.of(labelled).read(source, encoding))
    if job.record and job.path:
        job.record.take_edits(job.path, is_always_copied=True)
    earlier = labelled.corrected_rows(job.reviews)
    draw = _draw_of(sheet, job.reviews.draws)
    given, candidates = _scan(job, earlier, {row.key for row in sheet}, draw)
    matches = _match(job, sheet, candidates, draw)
    sample = [match for match in matches if match.is_random]
    checked = [match for match in matches if match.checked.labels]
    fields = {}
    for field in labelled.fields:
        path = field.path
        counts = Counter[str | None]()
        for labels, rows in given.items():
            counts[labelled.named(labels)[path]] += rows
        labels_checked = [
            SampledLabel(row.id.position, "\n".join(row.texts), typed.labels[path], row.model[path])
            for typed, row, _ in sample
            if path in typed.labels
        ]
        fields[path] = review_field(field, counts, labels_checked)
    if panel:
        _write_panel(labelled, sample, panel)
    new = [Correction(row.id, typed.labels, row.model, typed.labels) for typed, row, _ in checked]
    add_corrections(job.reviews, earlier, new)
    corrections = {one.row.position: one for one in new} | earlier
    if job.record and job.path and corrections:
        _rewrite(job, corrections)
    job.save()
    drawn = len(draw.random if draw else sample)
    result = ReviewResult(
        labelled=job.file_name,
        simulated=labelled.written.simulated,
        rows=given.total(),
        random=drawn,
        unchecked=drawn - sum(bool(match.checked.labels) for match in sample),
        others_checked=sum(not match.is_random for match in checked),
        corrected=sum(one.model != one.model | one.labels for one in new),
        is_kept=job.record is not None,
        fields=fields,
        panel=None if panel is None else str(panel),
        warnings=job.warnings,
        notes=job.record.notes if job.record else [],
    )
    return result, corrections


def _draw_of(sheet: Sequence[CheckedRow], draws: Sequence[Draw]) -> Draw | None:
    """Return the draw that most of a sheet's rows are from, if any is."""
    positions = {row.position for row in sheet}

    def fit(draw: Draw) -> tuple[int, int]:
        drawn = {row.position for row in (*draw.random, *draw.unsure)}
        return len(positions & drawn), -len(drawn)

    best = max(reversed(draws), key=fit, default=None)
    return best if best and fit(best)[0] >= _MIN_DRAWN_SHARE * len(positions) else None


def _scan(
    job: ReviewedJob, earlier: Mapping[int, Correction], keys: set[str], draw: Draw | None
) -> tuple[Counter[RowLabels], dict[str, list[_FileRow]]]:
    """Count the model's labels in the rows that were drawn from, and find the sheet's texts."""
    labelled = job.labelled
    given = Counter[RowLabels]()
    when_drawn = None
    candidates = defaultdict(list)
    digest = replaced = 0
    drawn = {row.text for row in (*draw.random, *draw.unsure)} if draw else set()
    for row in labelled.rows():
        labels = row.labels
        if correction := earlier.get(row.position):
            labels = tuple(correction.model.get(field.path) for field in labelled.fields)
            if not job.path:  # another model's frame may have the same corrections
                labels = labelled.labels_by_the_model(row) or labels
                correction.model = labelled.named(labels)
        is_counted = bool(correction) or not row.is_reviewed
        replaced += not is_counted
        given[labels] += is_counted and any(row.texts)
        own_keys = {text_key(row.texts)}
        if text_digest(row.texts) in drawn:
            own_keys.add(lossy_key(row.texts))
        for key in own_keys & keys:
            found = _FileRow(labelled.id_of(row), row.texts, labelled.named(labels), is_counted)
            candidates[key].append(found)
        digest = add_to_digest(digest, row)
        if draw and (row.position + 1, digest) == (draw.rows, draw.digest):
            when_drawn = given.copy()
    if replaced:
        job.warnings.append(
            f"the estimates leave out {counted(replaced, 'row')} on which a reviewer's labels have "
            "already replaced the model's"
        )
    if draw and when_drawn is None:
        job.warnings.append(
            "the file's rows are no longer those that the sheet was drawn from, so the estimates "
            "hold only if the new rows are like the old. Draw a new sheet to be sure"
        )
    elif when_drawn and (added := given.total() - when_drawn.total()):
        job.warnings.append(
            f"the file has grown by {counted(added, 'row')} since the sheet was drawn, and the "
            "estimates leave those out"
        )
    return +(when_drawn or given), candidates


def _match(
    job: ReviewedJob,
    sheet: Sequence[CheckedRow],
    candidates: Mapping[str, list[_FileRow]],
    draw: Draw | None,
) -> list[_Match]:
    """Pair the sheet's rows with the file's, by their text. Raises InputError if few have one."""
    drawn = {row.position: row for row in (*draw.random, *draw.unsure)} if draw else {}
    at_random = {row.position for row in draw.random} if draw else None
    matches: dict[int, _Match] = {}
    unmatched = []
    for checked in sheet:
        rows = {row.id.position: row for row in candidates.get(checked.key, ())}
        ids = [row.id for row in rows.values()]
        wanted = drawn.get(checked.position, RowId(b"", b"", checked.position))
        if not (found := same_row(wanted, [one for one in ids if one.text == wanted.text] or ids)):
            unmatched.append(checked)
            continue
        row = rows[found.position]._replace(id=found)
        was_drawn = at_random is None or checked.position in at_random
        match = _Match(checked, row, was_drawn and row.is_counted and not checked.is_marked_unsure)
        first = matches.setdefault(found.position, match).checked
        if not first.labels:
            matches[found.position] = match
        elif checked.labels not in ({}, first.labels):
            raise InputError(f"{first.place} and {checked.place} give one row different labels")
    name = job.labelled.table.name
    if 2 * len(unmatched) > len(sheet):
        raise InputError(
            f"the sheet is not of {name}: {len(unmatched):,} of its {counted(len(sheet), 'row')} "
            f"have a text that is not there, such as {unmatched[0].place}"
        )
    if unmatched:
        numbers = listed([str(row.position + 1) for row in unmatched])
        job.warnings.append(
            f"left out {counted(len(unmatched), 'row')} of the sheet ({numbers}), whose text does "
            f"not single out a row of {name}"
        )
    if not draw and job.record:
        job.warnings.append("this job did not draw the sheet, whose rows are taken to be random")
    return list(matches.values())


def changed_cells(labelled: LabelledFile, correction: Correction) -> dict[str, Any]:
    """Return the cells that a correction gives its row, by the names that the output has."""
    added = {"labelled_by": "labelled_by"} | labelled.written.added
    cells = corrected_cells(labelled.fields, added, correction)
    return {added[name]: cell for name, cell in cells.items() if name in added}


def _rewrite(job: ReviewedJob, corrections: Mapping[int, Correction]) -> None:
    """Write the labelled file again, with the corrections and the column `labelled_by`."""
    labelled = job.labelled
    written = labelled.written
    record = job.record
    path = job.path
    assert path and record
    writer = writer_for(path, labelled.table)
    for batch, _ in labelled.batches():
        writer.inspect_batch(batch.whole)
    names = []
    if "labelled_by" not in written.added:
        names = [unique_name("labelled_by", {name.casefold() for name in writer.names})]
    listed_labels = own_labels(labelled.fields)

    def batches() -> Iterator[tuple[Any, list[Answer]]]:
        for _, of_batch in groupby(labelled.rows(), lambda row: row.position - row.place):
            rows = list(of_batch)
            changes = {}
            answers = list[Answer]()
            for row in rows:
                who = written.backend if any(row.labels) else None
                if correction := corrections.get(row.position):
                    who = REVIEWER
                    changes[row.place] = {
                        name: without_formula(cell, listed_labels)
                        if labelled.table.dialect
                        else cell
                        for name, cell in changed_cells(labelled, correction).items()
                        if name in written.added.values()
                    }
                answers.append((who,) * len(names))
            yield writer.with_cells(rows[0].batch.whole, changes), answers

    def save() -> None:
        written.added = written.added | dict(zip(["labelled_by"], names, strict=False))
        job.save()
        record.journal.save(record.name, record.header)

    added = AddedColumns(names, [(REVIEWER,) * len(names)], batches(), [written.backend])
    with replacing_output(path, path, record.header.output_digests, save) as file:
        writer.write(file, added)


def _write_panel(labelled: LabelledFile, sample: Sequence[_Match], folder: Path) -> None:
    """Freeze the checked random rows as a panel, with the job's task."""
    import pandas as pd

    written = labelled.written
    paths = [field.path for field in labelled.fields]
    taken = {name.casefold() for name in (*written.text_columns, *paths)}
    id_column = unique_name("row", taken)
    rows = [
        [str(row.id.position + 1), *row.texts, *map(checked.labels.get, paths)]
        for checked, row, _ in sample
        if checked.labels.keys() == set(paths)
    ]
    if not rows:
        raise InputError("no random row is checked in every field, so there is no panel to make")
    frame = pd.DataFrame(rows, columns=[id_column, *written.text_columns, *paths], dtype=object)
    folder.mkdir(parents=True, exist_ok=True)
    write_task(folder, written.task)
    files.write_json(folder / SCHEMA_FILE, written.schema)
    freeze_panel(
        frame, folder, text=list(written.text_columns), label=paths, id=id_column, size="all"
    )
