"""What `label` and `tune` share: the queue as it is given, and the task that goes with it."""

import heapq
import os
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from evalkit.data.given_task import GivenTask, label_schema
from evalkit.data.items import Item
from evalkit.data.label_list import Labels, read_fields
from evalkit.data.label_list import read_options as read_options
from evalkit.data.panel import LoadedPanel
from evalkit.data.queue import Batch, Queue, QueueSource
from evalkit.data.sources.batch import first_request
from evalkit.data.sources.table import is_position
from evalkit.errors import InputError
from evalkit.stderr import tell
from evalkit.store.reader import StoredRun
from evalkit.task.written import task_of
from evalkit.text import listed, one_line, printable

_ITEMS = 12  # of the queue's first rows, for the preflight
_LONGEST_ITEM = 2000  # characters
_LONGEST_OF_A_BATCH = 4
_RUBRIC_LINES = 30


def queue_of(source: Any, **reading: Any) -> QueueSource:
    """Return the queue of any source. A Series or a list becomes a DataFrame."""
    queue = QueueSource(source=source, **reading)
    if isinstance(source, str | os.PathLike):
        is_batch = not queue.columns and first_request(source, queue.encoding) is not None
        return replace(queue, has_requests=is_batch)
    if not isinstance(source, list | tuple) and getattr(source, "ndim", None) != 1:
        return queue
    import pandas

    if isinstance(source, list | tuple) and source and all(isinstance(row, dict) for row in source):
        return replace(queue, source=pandas.DataFrame(source, dtype=object))
    series = pandas.Series(source, dtype=object if isinstance(source, list | tuple) else None)
    return replace(
        queue, source=series.to_frame("text" if series.name is None else series.name), text=0
    )


def given_panel(
    queue: QueueSource, labels: Labels | None, prompt: str | None, *, quiet: bool
) -> LoadedPanel | None:
    """Make a panel of the queue's first rows, whose task comes from the labels or its requests.

    The task is shown. Return None if neither gives one.
    """
    if prompt is not None and (labels is None or queue.has_requests):
        raise InputError("--prompt goes with --labels, and a panel or a batch file has its own")
    lists = None if labels is None else read_fields(labels)
    fields = _fields_of(queue)
    if queue.has_requests and (request := first_request(queue.source, queue.encoding)):
        given = GivenTask.of_request(*request, label_schema(lists) if lists else None)
    elif lists:
        given = GivenTask.of_labels(lists, prompt, fields)
    else:
        return None
    items, longest = _first_and_longest(Queue(queue, fields))
    if not quiet and not queue.has_requests:
        lines = given.task.rubric.splitlines()
        more = [f"… and {len(lines) - _RUBRIC_LINES:,} more lines"] if lines[_RUBRIC_LINES:] else []
        shown = "\n".join(f"  {line}".rstrip() for line in [*lines[:_RUBRIC_LINES], *more])
        tell(printable(f"Each row is sent after this system message:\n{shown}"))
    return given.with_room_for(longest).panel_of(items)


def with_tuned_columns(queue: QueueSource, run: StoredRun) -> tuple[QueueSource, list[str]]:
    """Give a queue the text columns that a tune was given, if it has them and names none itself.

    A column's position means the same only in the tune's own file. Also return any warning.
    """
    columns = run.manifest.tuned_columns
    tune = run.manifest.tune
    path = Path(queue.source) if isinstance(queue.source, str | os.PathLike) else None
    is_its_file = tune and tune.queue.path and path and path.name == Path(tune.queue.path).name
    if queue.columns or queue.has_requests or not columns or not run.panel:
        return queue, []
    warning = (
        f"the tune read --text {listed(columns)}, but this file's labels are for its column "
        f"{listed(list(run.panel.items[0].fields))}: if that is the wrong one, give --text"
    )
    if any(map(is_position, columns)) and not is_its_file:
        return queue, [warning]
    tuned = replace(queue, text=columns)
    try:
        Queue(replace(tuned, limit=1), list(run.panel.items[0].fields)).read_through(lambda _: None)
    except InputError:
        return queue, [warning]
    return tuned, []


def require_the_same_requests(queue: QueueSource, panel: LoadedPanel) -> None:
    """Raise InputError if a batch file's requests are not those of the panel that is to be sent."""
    if queue.has_requests and (request := first_request(queue.source, queue.encoding)):
        own = panel.variant
        (task, schema) = task_of(*request)
        task = msgspec.structs.replace(task, context=own.task.context, label=own.task.label)
        if task != own.task or schema not in (None, own.schema.document):
            raise InputError(
                f"{request[1]} is not the request of the panel or the run, which would be sent in "
                "its place: leave out --panel and --use, or tune on this file"
            )


def _fields_of(queue: QueueSource) -> list[str]:
    """Name a task's fields after the queue's text columns."""
    if len(queue.columns) < 2:
        return ["text"]
    return [f"column_{name}" if is_position(name) else one_line(name) for name in queue.columns]


def _first_and_longest(queue: Queue) -> tuple[list[Item], list[str]]:
    """Return some of the first rows with text as items, and the longest texts of all."""
    items: list[Item] = []
    longest: list[str] = []

    def look_at(batch: Batch) -> None:
        rows = (row for row in zip(batch.numbers, batch.texts, strict=True) if any(row[1]))
        for number, texts in islice(rows, _ITEMS - len(items)):
            cut = (text[:_LONGEST_ITEM] for text in texts)
            items.append(
                Item(f"{queue.table.unit}-{number}", dict(zip(queue.fields, cut, strict=True)))
            )
        longest[:] = heapq.nlargest(
            _LONGEST_OF_A_BATCH, [*longest, *map("".join, batch.texts)], key=len
        )

    queue.read_through(look_at)
    if not items:
        raise InputError(
            f"{queue.table.name} has no row with text in {', '.join(queue.table.columns)}"
        )
    return items, longest
