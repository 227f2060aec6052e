"""The result of `label`, and its rows as a DataFrame."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit.analysis.labelling import JobResult
from evalkit.api.results import Result
from evalkit.data.queue import Queue, QueueSource
from evalkit.data.writers.base import AddedColumns
from evalkit.errors import EvalkitError
from evalkit.report.labelling import labelling_document, labelling_json
from evalkit.workflows.label.record import JobOptions

if TYPE_CHECKING:
    import pandas as pd


class Labelled(Result):
    """The summary of a labelling job, and its rows."""

    def __init__(self, job: JobResult, rows: Callable[[], "pd.DataFrame"] | None) -> None:
        super().__init__("labelling", job, labelling_document, labelling_json, job.exit_code)
        self._rows = rows

    def to_pandas(self) -> "pd.DataFrame":
        """Return the rows with their answers. A DataFrame or a Series keeps its index and types.

        Any other source is read back from the output, where a CSV's cells are all text.
        """
        if self._rows is None:
            raise EvalkitError(self._document(brief=True).opening.headline)
        return self._rows()


def labelled(job: JobResult, source: Any, options: JobOptions) -> Labelled:
    """Return a job's result. An output that was only temporary is taken into memory."""
    if job.is_stopped:
        return Labelled(job, None)
    if options.answers is not None:
        frame = source.iloc[: job.rows].copy()
        for name, cells in zip(job.added_columns, zip(*options.answers, strict=True), strict=True):
            frame.insert(frame.shape[1], name, list(cells))
    elif options.is_temporary:
        frame = _read_back(options.output)
    else:
        return Labelled(job, partial(_read_back, options.output.resolve()))
    if options.is_temporary:
        options.output.unlink()
    return Labelled(job, frame.copy)


def _read_back(path: Path) -> "pd.DataFrame":
    """Read an output as evalkit reads any table, so that no text is taken for a number."""
    from evalkit.data.writers.parquet import ParquetWriter

    if path.suffix.lower() == ".parquet":
        return _as_frame(path)
    queue = Queue(QueueSource(source=path, text="outcome"), ["text"])
    content = io.BytesIO()
    writer = ParquetWriter(queue.table)
    queue.read_through(lambda batch: writer.look_at(batch.whole))
    writer.write(content, AddedColumns([], [], ((batch.whole, []) for batch in queue.batches())))
    return _as_frame(content)


def _as_frame(parquet: Path | io.BytesIO) -> "pd.DataFrame":
    """Read Parquet without turning whole numbers into floats where some are missing."""
    import pyarrow.parquet

    frame: pd.DataFrame = pyarrow.parquet.read_table(parquet).to_pandas(integer_object_nulls=True)
    return frame
