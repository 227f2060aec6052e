"""A queue of the user's unlabelled rows, and the task and small panel that are made for it.

Such a task is called a given task. This module also wraps any source as a queue, and makes the
small panel of its rows that the preflight needs.
"""

import hashlib
import heapq
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from evalkit.data.labels import LabelList, Labels, read_fields
from evalkit.data.panel import Item, LoadedPanel, Origin, fields_by_id, items_digest
from evalkit.data.sources.opening import (
    BODY,
    first_request,
    is_arrow_stream,
    open_table,
    with_request_texts,
)
from evalkit.data.sources.table import (
    BATCH_BYTES,
    NotText,
    NumberedRow,
    Table,
    Wanted,
    cell_text,
    ignore_notice,
    is_position,
)
from evalkit.errors import InputError
from evalkit.stderr import tell
from evalkit.task.answers import field_of, label_text
from evalkit.task.rubric import ANSWER_FORMAT_OPENING
from evalkit.task.schema import Schema, properties_of
from evalkit.task.shapes.config import closed_object
from evalkit.task.task import Task, placeholder, tokens_needed
from evalkit.task.variant import TaskVariant
from evalkit.task.written import Body, task_from_body
from evalkit.text import one_line, printable

_MAX_BATCH_ROWS = 256
T = TypeVar("T")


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
                open_table(
                    self.source,
                    Wanted([BODY, *self.columns[1:]], whole=True),
                    encoding=self.encoding,
                )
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

    `scan` comes first: it counts the rows and computes their digest. Each later pass opens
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

    def scan(self, look_at: Callable[[Batch], None]) -> None:
        """Make the first pass, calling `look_at` on each batch. Raises InputError for a bad row."""
        for batch in self.first_pass():
            look_at(batch)

    def first_pass(self) -> Iterator[Batch]:
        """Yield each batch for the first time, while counting the rows and taking their digest."""
        digest = hashlib.sha256()
        for batch in self._batches_within_limit(self.table):
            self.rows += len(batch.texts)
            self.rows_with_text += sum(map(any, batch.texts))
            digest.update(_digest_input(batch))
            yield batch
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


def named_cells(table: Table, batch: Batch, index: int) -> Iterable[tuple[str, Any]]:
    """Return all the cells of a batch's row, each with its column's name."""
    if table.arrow_schema is not None:
        from evalkit.data.sources.parquet import python_values

        row = batch.whole.slice(index, 1)
        values = (python_values(column, ignore_notice)[0] for column in row.columns)
        return zip(row.schema.names, values, strict=True)
    if table.header is None:
        return list(batch.whole[index].items())
    return zip(table.header, batch.whole[index], strict=False)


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


DEFAULT_INSTRUCTION = "Classify the user's text."
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
# A server may reserve the context for each slot, so one huge row must not set it.
_MAX_CONTEXT_TOKENS = 8192
_TEXT_PLACEHOLDER = re.compile(r"\{\{.*\}\}|\{\s*(text|input|row|item)?\s*\}")

_MAX_ITEMS = 12  # for the preflight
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
        clauses = [
            f'whose "{name}" is exactly one of these:\n{_bullet_list(listed)}'
            for name, listed in labels.items()
        ]
        instruction = as_instruction(prompt or "")
        rubric = f"{instruction}{ANSWER_FORMAT_OPENING} {'and '.join(clauses)}"
        task = Task(
            rubric=rubric, template=template_for(fields), label=label_path or next(iter(labels))
        )
        longest = {name: max(map(label_text, listed), key=len) for name, listed in labels.items()}
        if (needed := tokens_needed("", [str(longest)], 0)) > task.max_tokens:
            task = msgspec.structs.replace(task, max_tokens=needed)
        return cls(task, label_schema(labels))

    @classmethod
    def of_request(
        cls, body: Body, where: str, schema: Schema | None = None, label_path: str | None = None
    ) -> "GivenTask":
        """Make the task that sends a request as it is written.

        `schema` is for a request that has none of its own. By default the label is the property
        `label`, or else the first whose type suits a label.
        """
        task, document = task_from_body(body, where)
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


def as_instruction(prompt: str) -> str:
    """Return a `--prompt` as the opening of a rubric. Raises InputError if it is a template."""
    if slot := _TEXT_PLACEHOLDER.search(prompt):
        raise InputError(
            f"--prompt is the instruction, and each row follows it as a message of its own: "
            f"leave out {slot[0]}"
        )
    return prompt.strip() or DEFAULT_INSTRUCTION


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


def as_queue_source(source: Any, **reading: Any) -> QueueSource:
    """Wrap any source as a QueueSource. A Series or a list becomes a DataFrame."""
    queue = QueueSource(source=source, **reading)
    if isinstance(source, str | os.PathLike):
        is_batch = not queue.columns and first_request(source, queue.encoding) is not None
        return replace(queue, has_requests=is_batch)
    if is_arrow_stream(source):
        from evalkit.data.sources.parquet import as_arrow_table

        table = as_arrow_table(source)
        if table.num_columns == 1 and not queue.columns:
            return replace(queue, source=table, text=0)
        return replace(queue, source=table)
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
    """Make a panel of a few of the queue's rows, with a task from `labels` or the queue's requests.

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
    items, longest = _sample_items_and_longest_texts(Queue(queue, fields))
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


def require_matching_requests(queue: QueueSource, panel: LoadedPanel) -> None:
    """Raise InputError if a batch file's requests differ from those that the panel would send."""
    if queue.has_requests and (request := first_request(queue.source, queue.encoding)):
        own = panel.variant
        task, schema = task_from_body(*request)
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


def spread_rows(rows: Iterable[T]) -> list[T]:
    """Return up to 12 rows, evenly spaced from first to last, holding few at a time."""
    kept: list[T] = []
    stride = 1
    for position, row in enumerate(rows):
        if position % stride == 0:
            kept.append(row)
            if len(kept) == 2 * _MAX_ITEMS:
                del kept[1::2]
                stride *= 2
    count = min(len(kept), _MAX_ITEMS)
    return [kept[place * len(kept) // count] for place in range(count)]


def _sample_items_and_longest_texts(queue: Queue) -> tuple[list[Item], list[str]]:
    """Read the whole queue, and return a few rows from all over it as items, and its longest texts.

    The first rows alone might all be of a kind that a server refuses.
    """
    longest: list[str] = []

    def rows_with_text() -> Iterator[tuple[int, list[str]]]:
        for batch in queue.first_pass():
            candidates = [*longest, *map("".join, batch.texts)]
            longest[:] = heapq.nlargest(_LONGEST_TEXTS_KEPT, candidates, key=len)
            yield from (row for row in zip(batch.numbers, batch.texts, strict=True) if any(row[1]))

    items = []
    for number, texts in spread_rows(rows_with_text()):
        cut = (text[:_MAX_FIELD_CHARS] for text in texts)
        items.append(
            Item(f"{queue.table.unit}-{number}", dict(zip(queue.fields, cut, strict=True)))
        )
    if not items:
        raise InputError(
            f"{queue.table.name} has no row with text in {', '.join(queue.table.columns)}"
        )
    return items, longest
