"""`review`, which works on a labelled file or frame."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit.api.labelling import read_back
from evalkit.api.results import Labelled, Reviewed, job_of
from evalkit.data.labels import Labels
from evalkit.data.queue import QueueSource, as_queue_source
from evalkit.errors import InputError
from evalkit.files import StrPath
from evalkit.store.corrections import Correction
from evalkit.verbs.label.output import journal_of
from evalkit.verbs.review.checked import changed_cells, read_checked
from evalkit.verbs.review.steps import ReviewedJob, draw_sheet, open_job

if TYPE_CHECKING:
    import pandas as pd


def review(
    labelled: object,
    output: StrPath | None = None,
    *,
    random: int = 200,
    unsure: int = 0,
    seed: int = 0,
    checked: object = None,
    panel: StrPath | None = None,
    journal: StrPath | None = None,
    text: str | Sequence[str] | None = None,
    labels: Labels | None = None,
    encoding: str | None = None,
) -> Reviewed:
    """Draw rows for a person to check, or read a `checked` sheet and say how right the labels are.

    `labelled` is an output of `label`, its result, or a DataFrame. `output` is the sheet to write,
    and `.to_pandas()` gives it too. `checked` is such a file or DataFrame, with `checked_label`
    filled in. Its labels are kept with the job, and `.to_pandas()` then gives the corrected rows.
    `panel` names a new folder for the checked random rows.

    A DataFrame, or a file without its journal, needs `text` unless that column is named so. It
    needs `labels` if there are several fields, or if the model never gave one of them.
    """
    if checked is None and panel is not None:
        raise InputError("--panel is made of checked rows, so it needs --checked SHEET")
    if checked is not None and output is not None:
        raise InputError("-o names a new sheet, and --checked one that is filled in: give one")
    shared = None if journal is None else Path(journal).expanduser()
    source, job_in = _source_and_journal(labelled, shared)
    columns = QueueSource(source=source, text=text).columns
    own = job_of(labelled).written if isinstance(labelled, Labelled) else None
    with open_job(source, job_in, columns, labels, own) as job:
        if shared and not job.record:
            raise InputError(f"{shared} holds no job that wrote {job.labelled.table.name}")
        if checked is None:
            sheet = None if output is None else Path(output).expanduser()
            drawn, cells = draw_sheet(job, sheet, random, unsure, seed)
            return Reviewed(drawn, partial(_as_frame, cells))
        folder = None if panel is None else Path(panel).expanduser()
        result, corrections = read_checked(job, checked, encoding, folder)
    return Reviewed(result, partial(_corrected_frame, job, corrections))


def _source_and_journal(labelled: Any, shared: Path | None) -> tuple[Any, tuple[Path, str] | None]:
    """Return the rows to review, and the journal and the name of their job if it has any."""
    if isinstance(labelled, Labelled):
        job = job_of(labelled)
        return job.output or labelled.to_pandas(), (Path(job.journal), job.reviewed_as)
    if isinstance(labelled, str | os.PathLike):
        path = Path(labelled).expanduser()
        return path, journal_of(path, shared)
    return as_queue_source(labelled).source, None


def _as_frame(cells: list[list[Any]]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(cells[1:], columns=cells[0]).astype(dict.fromkeys(cells[0][1:], object))


def _corrected_frame(job: ReviewedJob, corrections: Mapping[int, Correction]) -> "pd.DataFrame":
    """Return the labelled rows with their corrections. A DataFrame keeps its index."""
    source: Any = job.source
    if job.path:
        frame = read_back(job.path, job.labelled.label_columns[0])
        if job.record:
            return frame
    else:
        frame = source.copy() if hasattr(source, "iloc") else source.to_pandas()
    written = job.labelled.written
    if "labelled_by" not in written.added:
        labels = frame[job.labelled.label_columns].astype("string").fillna("")
        frame["labelled_by"] = (labels != "").any(axis=1).map({True: written.backend, False: None})
    columns: dict[str, list[Any]] = {}
    for position, correction in corrections.items():
        for name, cell in changed_cells(job.labelled, correction).items():
            if name not in columns:
                columns[name] = frame[name].tolist()
            columns[name][position] = cell
    return frame.assign(**columns)
