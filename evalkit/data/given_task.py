"""Build a task from `--labels` or from a batch file's requests, rather than from a task.toml.

Such a task is called a given task. This module also wraps any source as a queue, and makes the
small panel of its first rows that the preflight needs.
"""

import heapq
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from evalkit.data.labels import LabelList, Labels, read_fields
from evalkit.data.labels import read_options as read_options
from evalkit.data.panel import Item, LoadedPanel, Origin, fields_by_id, items_digest
from evalkit.data.queue import Batch, Queue, QueueSource
from evalkit.data.sources.opening import first_request
from evalkit.data.sources.table import is_position
from evalkit.errors import InputError
from evalkit.stderr import tell
from evalkit.task.answers import field_of, label_text
from evalkit.task.schema import Schema, properties_of
from evalkit.task.shapes.config import closed_object
from evalkit.task.task import Task, placeholder, tokens_needed
from evalkit.task.variant import TaskVariant
from evalkit.task.written import Body, task_of
from evalkit.text import one_line, printable

DEFAULT_INSTRUCTION = "Classify the user's text."
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
# A server may reserve the context for each slot, so one huge row must not set it.
_MAX_CONTEXT_TOKENS = 8192
_TEXT_PLACEHOLDER = re.compile(r"\{\{.*\}\}|\{\s*(text|input|row|item)?\s*\}")

_MAX_ITEMS = 12  # of the queue's first rows, for the preflight
_MAX_FIELD_CHARS = 2000
_LONGEST_TEXTS_KEPT = 4
_MAX_RUBRIC_LINES_SHOWN = 30


@dataclass(frozen=True)
class GivenTask:
    """A task and its schema, built from options or a request. It has no items yet."""

    task: Task
    schema: Schema

    @classmethod
    def of_labels(
        cls,
        labels: Mapping[str, LabelList],
        prompt: str | None,
        fields: list[str],
        label_path: str | None = None,
    ) -> "GivenTask":
        """Make the task that asks for one label of each list. `prompt` opens its rubric."""
        if prompt and (slot := _TEXT_PLACEHOLDER.search(prompt)):
            raise InputError(
                f"--prompt is the instruction, and each row follows it as a message of its own: "
                f"leave out {slot[0]}"
            )
        clauses = [
            f'whose "{name}" is exactly one of these:\n{_bullet_list(listed)}'
            for name, listed in labels.items()
        ]
        instruction = (prompt or "").strip() or DEFAULT_INSTRUCTION
        rubric = f"{instruction}\n\nAnswer with one JSON object {'and '.join(clauses)}"
        task = Task(
            rubric=rubric, template=template_for(fields), label=label_path or next(iter(labels))
        )
        return cls(task, label_schema(labels))

    @classmethod
    def of_request(
        cls, body: Body, where: str, schema: Schema | None = None, label_path: str | None = None
    ) -> "GivenTask":
        """Make the task that sends a request as it is written.

        `schema` is for a request that has none of its own. By default the label is the property
        `label`, or else the first whose type suits a label.
        """
        task, document = task_of(body, where)
        if document is not None:
            if schema:
                raise InputError(
                    f"{where} has a schema of its own: leave out --labels and --schema"
                )
            schema = Schema(document, where)
        if schema is None:
            raise InputError(
                f"{where} has no JSON schema in its response_format, so its answers cannot be "
                'read: if they are like {"label": "spam"}, give --labels; or else freeze it with '
                "--schema"
            )
        found = [p for p in properties_of(schema, "label") if "properties" not in p.part]
        paths = [
            p.path
            for p in sorted(found, key=lambda p: (p.path != "label", not field_of(schema, p)[1]))
        ]
        return cls(
            msgspec.structs.replace(task, label=label_path or next(iter(paths), "label")), schema
        )

    def with_context_for(self, texts: Iterable[str]) -> "GivenTask":
        """Return a copy whose context holds the longest of these texts, within a limit."""
        task = self.task
        rubric = task.rubric + (task.request or "")
        needed = context_for(rubric, texts, task.max_tokens)
        for_any_row = context_for(rubric, [""], task.max_tokens + 1024)
        context = max(task.context, for_any_row, min(needed, _MAX_CONTEXT_TOKENS))
        return replace(self, task=msgspec.structs.replace(task, context=context))

    def panel_of(self, items: list[Item]) -> LoadedPanel:
        """Return a panel in memory, of items without reference labels."""
        origin = Origin(
            digest=items_digest(items),
            source="",
            seed=0,
            sampling="all",
            items=len(items),
            labels={},
            strata={},
            skipped={},
            source_cells=[],
        )
        variant = TaskVariant.rendered(self.task, self.schema, fields_by_id(items), "the task")
        return LoadedPanel(Path("panel"), items, origin, variant, drawn=True)


def _bullet_list(labels: LabelList) -> str:
    """Return a line of the rubric for each label, with its description if it has one."""
    lines = []
    for label, description in labels.items():
        line = f"- {label_text(label)}"
        if description:
            line += f": {description}"
        lines.append(f"{line}\n")
    return "".join(lines)


def context_for(rubric: str, texts: Iterable[str], max_tokens: int) -> int:
    """Return the tokens that the longest text's request needs, rounded up to a multiple of 1024."""
    return math.ceil(tokens_needed(rubric, texts, max_tokens) / 1024) * 1024


def label_schema(labels: Mapping[str, LabelList]) -> Schema:
    """Return the schema of an answer that has one label of each list, and nothing else."""
    properties = {}
    for name, listed in labels.items():
        types = sorted({_JSON_TYPES[type(label)] for label in listed})
        properties[name] = {"type": types if len(types) > 1 else types[0], "enum": list(listed)}
    return Schema(closed_object(properties), "--labels")


def template_for(fields: list[str]) -> str:
    """Return a prompt template that shows each field, under its name if there are several."""
    if len(fields) == 1:
        return f"{placeholder(fields[0])}\n"
    # A brace in a column's name would open template syntax.
    return "\n".join(f"{re.sub('[{}]', '', name)}:\n{placeholder(name)}\n" for name in fields)


def queue_of(source: Any, **reading: Any) -> QueueSource:
    """Wrap any source as a QueueSource. A Series or a list becomes a DataFrame."""
    queue = QueueSource(source=source, **reading)
    if isinstance(source, str | os.PathLike):
        is_batch = not queue.columns and first_request(source, queue.encoding) is not None
        return replace(queue, has_requests=is_batch)
    if not isinstance(source, list | tuple) and getattr(source, "ndim", None) != 1:
        return queue
    import pandas

    if not isinstance(source, list | tuple):
        series = pandas.Series(source)
    elif source and all(isinstance(row, dict) for row in source):
        return replace(queue, source=pandas.DataFrame(source, dtype=object))
    else:
        series = pandas.Series(source, dtype=object)
    name = "text" if series.name is None else series.name
    return replace(queue, source=series.to_frame(name), text=0)


def given_panel(
    queue: QueueSource, labels: Labels | None, prompt: str | None, *, quiet: bool
) -> LoadedPanel | None:
    """Make a panel of the queue's first rows, with a task from `labels` or the queue's requests.

    A rubric built from the labels is printed unless `quiet`. Return None if there are neither
    labels nor requests.
    """
    if prompt is not None and (labels is None or queue.has_requests):
        raise InputError("--prompt goes with --labels, and a panel or a batch file has its own")
    lists = None if labels is None else read_fields(labels)
    fields = _field_names(queue)
    if queue.has_requests and (request := first_request(queue.source, queue.encoding)):
        schema = label_schema(lists) if lists else None
        given = GivenTask.of_request(*request, schema)
    elif lists:
        given = GivenTask.of_labels(lists, prompt, fields)
    else:
        return None
    items, longest = _first_items_and_longest_texts(Queue(queue, fields))
    if not quiet and not queue.has_requests:
        _show_rubric(given.task.rubric)
    return given.with_context_for(longest).panel_of(items)


def _show_rubric(rubric: str) -> None:
    """Print the rubric's first lines to standard error."""
    lines = rubric.splitlines()
    if (more := len(lines) - _MAX_RUBRIC_LINES_SHOWN) > 0:
        lines[_MAX_RUBRIC_LINES_SHOWN:] = [f"… and {more:,} more lines"]
    shown = "\n".join(f"  {line}".rstrip() for line in lines)
    tell(printable(f"Each row is sent after this system message:\n{shown}"))


def require_the_same_requests(queue: QueueSource, panel: LoadedPanel) -> None:
    """Raise InputError if a batch file's requests differ from those that the panel would send."""
    if queue.has_requests and (request := first_request(queue.source, queue.encoding)):
        own = panel.variant
        task, schema = task_of(*request)
        task = msgspec.structs.replace(task, context=own.task.context, label=own.task.label)
        if task != own.task or schema not in (None, own.schema.document):
            raise InputError(
                f"{request[1]} is not the request of the panel or the run, which would be sent in "
                "its place: leave out --panel and --use, or tune on this file"
            )


def _field_names(queue: QueueSource) -> list[str]:
    """Name a task's fields after the queue's text columns."""
    if len(queue.columns) < 2:
        return ["text"]
    return [f"column_{name}" if is_position(name) else one_line(name) for name in queue.columns]


def _first_items_and_longest_texts(queue: Queue) -> tuple[list[Item], list[str]]:
    """Read the whole queue, and return its first rows with text as items, and its longest texts."""
    items: list[Item] = []
    longest: list[str] = []

    def collect(batch: Batch) -> None:
        rows = (row for row in zip(batch.numbers, batch.texts, strict=True) if any(row[1]))
        for number, texts in islice(rows, _MAX_ITEMS - len(items)):
            cut = (text[:_MAX_FIELD_CHARS] for text in texts)
            items.append(
                Item(f"{queue.table.unit}-{number}", dict(zip(queue.fields, cut, strict=True)))
            )
        longest[:] = heapq.nlargest(
            _LONGEST_TEXTS_KEPT, [*longest, *map("".join, batch.texts)], key=len
        )

    queue.read_through(collect)
    if not items:
        raise InputError(
            f"{queue.table.name} has no row with text in {', '.join(queue.table.columns)}"
        )
    return items, longest
