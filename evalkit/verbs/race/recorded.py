"""Read files of answers that were made elsewhere, and store each of their runs as a pass."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from evalkit.analysis.statistics import group_by_key
from evalkit.client.batch_results import result_lines
from evalkit.client.endpoint import Endpoint
from evalkit.client.engines.generic import Engine
from evalkit.data.labels import typed_label, without_point_zero
from evalkit.data.queue import Queue, QueueSource, named_cells
from evalkit.data.sources.opening import CUSTOM_ID
from evalkit.data.sources.table import NotText, cell_text, json_text, name_key, position_of
from evalkit.errors import InputError
from evalkit.store.facts import PassEnd, PassStart, Response
from evalkit.store.manifest import LeftOut, Recording
from evalkit.store.race import Condition, Race
from evalkit.store.secrets import Secrets
from evalkit.store.writer import RunWriter
from evalkit.task.answers import label_text, nested_under
from evalkit.task.variant import TaskVariant
from evalkit.text import listed, natural_order, one_line

# By name: a table, "FILE:COLUMN", or a table and a column. Or else the values of --answers.
AnswerSources = str | os.PathLike[str] | Sequence[str] | Mapping[str, Any]
_MAX_RUNS = 1000
_MAX_IDS_NAMED = 20
_MAX_ID_CHARS = 80


class RecordedAnswers(NamedTuple):
    """A file's description, and the responses of each of its runs."""

    recording: Recording
    passes: list[list[Response]]


class _Row(NamedTuple):
    """A row of a file that is about one of the panel's items."""

    item: str
    run: str
    cells: dict[str, Any]


def read_answers(given: AnswerSources | None, variant: TaskVariant) -> dict[str, RecordedAnswers]:
    """Read each file's answers to a variant's items, by the name that it is raced under."""
    if not isinstance(given, Mapping):
        given = _by_name([given] if isinstance(given, str | os.PathLike) else given or ())
    return {name: _read(*_source_and_column(one), variant) for name, one in given.items()}


def _by_name(texts: Sequence[str | os.PathLike[str]]) -> dict[str, str]:
    """Parse [NAME=]FILE[:COLUMN] options. The default name is the column's or the file's."""
    named: dict[str, str] = {}
    for given in texts:
        text = os.fspath(given)
        name, _, source = text.partition("=")
        if not source or Path(_source_and_column(text)[0]).exists():
            path, column = _source_and_column(source := text)
            name = column or Path(path).name.partition(".")[0]
        if name in named:
            raise InputError(f"two --answers are named {name!r}: write NAME=FILE for each")
        named[name] = source
    return named


def _source_and_column(given: Any) -> tuple[Any, str | None]:
    """Split a source from the column that is named with it, if one is."""
    if isinstance(given, tuple):
        source, column = given
        return source, None if column is None else str(column)
    if isinstance(given, str) and not Path(given).expanduser().exists():
        path, _, column = given.rpartition(":")
        if Path(path).suffix:
            return path, column
    return given, None


def _open(source: Any) -> Queue:
    """Open a table by its ids. In a batch's results, those are `custom_id` and not `id`."""
    with suppress(InputError):
        return Queue(QueueSource(source=source, text=CUSTOM_ID), ["id"])
    return Queue(QueueSource(source=source, text="id"), ["id"])


def _read(source: Any, column: str | None, variant: TaskVariant) -> RecordedAnswers:
    """Read one file. Raises InputError if it answers none of the items."""
    queue = _open(source)
    where = queue.table.name
    unknown: dict[str, None] = {}
    try:
        rows = list(_rows_of_items(queue, variant.prompts, unknown))
        if not rows:
            raise InputError(
                f"no id in {where} ({_some(unknown)}) is one of the panel's "
                f"({_some(variant.prompts)}): freeze the panel with --id COLUMN"
            )
        read, has_replies = _reader(rows, column, variant, where)
        given = group_by_key(((row.run, row.item), read(row)) for row in rows)
    except NotText as error:
        raise InputError(f"{where}: {error}") from None

    runs: defaultdict[str, list[Response]] = defaultdict(list)
    ids: dict[Any, Any] = {"missing": {}, "unknown": unknown, "repeated": {}, "conflicting": {}}
    for (run, item), responses in given.items():
        answers = [response for response in responses if response]
        answers = [response for response in answers if not response.failure] or answers[:1]
        is_clear = len({(response.text, response.failure) for response in answers}) == 1
        if len(responses) > 1 and answers:
            ids["repeated" if is_clear else "conflicting"][item] = None
        runs[run] += answers[:1] if is_clear else []
    _check_runs(runs, where)
    for answers in runs.values():
        answered = {response.items[0] for response in answers} | ids["conflicting"].keys()
        ids["missing"] |= dict.fromkeys(item for item in variant.prompts if item not in answered)

    names = sorted(runs, key=natural_order)
    passes = [sorted(runs[name], key=lambda response: response.items) for name in names]
    recording = Recording(
        source=one_line(f"{where}:{column}" if column else where),
        digest=hashlib.sha256(msgspec.json.encode(passes)).hexdigest(),
        runs=[one_line(name, _MAX_ID_CHARS) for name in names],
        has_replies=has_replies,
        ids={kind: LeftOut(len(found), _first(found)) for kind, found in ids.items() if found},
    )
    return RecordedAnswers(recording, passes)


def _first(ids: Mapping[str, object]) -> list[str]:
    return [one_line(key, _MAX_ID_CHARS) or "(empty)" for key in islice(ids, _MAX_IDS_NAMED)]


def _some(ids: Mapping[str, object]) -> str:
    return f"such as {listed(_first(ids)[:2])}"


def _check_runs(runs: Mapping[str, list[Response]], where: str) -> None:
    """Raise InputError if a run has no answer, or if the column of runs cannot be one."""
    if len(runs) > _MAX_RUNS:
        raise InputError(f"{where} has {len(runs):,} runs, over the limit of {_MAX_RUNS:,}")
    if "" in runs and len(runs) > 1:
        raise InputError(f"{where} names a run on some rows only: fill in its column `run`")
    for name, responses in runs.items():
        if not responses:
            raise InputError(
                f"{where} has no single answer to any item{f' in run {name}' * bool(name)}. If "
                "each id has several, tell them apart in a column `run`"
            )


def _rows_of_items(
    queue: Queue, items: Mapping[str, object], unknown: dict[str, None]
) -> Iterator[_Row]:
    """Yield the rows whose ids are among `items`, and add the others' ids to `unknown`."""
    for batch in queue.first_pass():
        for index, (item,) in enumerate(batch.texts):
            if item not in items:
                item = without_point_zero(item)
            if item not in items:
                unknown[item] = None
                continue
            cells = dict(named_cells(queue.table, batch, index))
            run = next((cell for name, cell in cells.items() if name_key(name) == "run"), None)
            yield _Row(item, without_point_zero(cell_text(run)), cells)


def _reader(
    rows: list[_Row], column: str | None, variant: TaskVariant, where: str
) -> tuple[Callable[[_Row], Response | None], bool]:
    """Return a function that reads a row's answer, if it has one, and whether that is a reply."""
    names = list(dict.fromkeys(name for row in rows for name in row.cells))
    keys = set(map(name_key, names))
    if not column and CUSTOM_ID in keys and not keys.isdisjoint(["response", "error"]):
        return _batch_reader(variant), True
    label = variant.fields[0]
    # In a file that evalkit labelled, a column `label` is the input's own.
    usual = ("reply", f"predicted_{label.path}", "predicted_label", "label", label.path)
    column = column or next((key for key in usual if name_key(key) in keys), None)
    if column is None:
        raise InputError(
            f"{where} has no column `reply` or `label`: name the one with the answers, as "
            f"FILE:COLUMN. Its columns are {one_line(', '.join(names), 1000)}"
        )
    name = names[position_of(column, names, where)]

    def read_reply(row: _Row) -> Response:
        cell = row.cells.get(name)
        text = label_text(cell) if isinstance(cell, str) else cell_text(cell)
        return Response(role="scored", items=(row.item,), text=text)

    def read_label(row: _Row) -> Response | None:
        value: Any = cell_text(row.cells.get(name))
        if not value and row.cells.get(name) != []:
            return None
        with suppress(ValueError):  # any other value is stored as it is, and breaks the schema
            value = label.value_of(typed_label(label, value or "[]"))
        text = label_text(json_text(nested_under(label.path.split("."), value)))
        return Response(role="scored", items=(row.item,), text=text)

    objects = sum("{" in read_reply(row).text for row in rows)
    if name_key(name) == "reply" or 2 * objects > len(rows):
        return read_reply, True
    return read_label, False


def _batch_reader(variant: TaskVariant) -> Callable[[_Row], Response | None]:
    """Return a function that reads a line of a batch's results, unless no model saw its request."""
    request = variant.for_recorded(has_replies=True).empty_request()
    endpoint = Endpoint(
        engine=Engine(""),
        urls=[],
        headers={},
        proxy=None,
        extra_body={},
        omit=[],
        timeout_s=0,
        max_reply_bytes=int(Race().max_reply_mib * 2**20),
        secrets=Secrets(Race()),
    )

    def read(row: _Row) -> Response | None:
        for line in result_lines([json_text(row.cells).encode(errors="backslashreplace")]):
            response = line.response_to(replace(request, items=(row.item,)), endpoint)
            if line.was_run and not response.reached_no_model:
                return response
        return None

    return read


def store_answers(writer: RunWriter, recorded: Mapping[str, RecordedAnswers], now: str) -> None:
    """Write each run of each file as a pass, unless it is stored already."""
    stored = {(start.condition, start.round) for start in writer.finished}
    for name, answers in recorded.items():
        condition = Condition.recorded(name)
        for number, responses in enumerate(answers.passes, 1):
            if (condition, number) in stored:
                continue
            start = PassStart(condition=condition, round=number, started=now, timing="none")
            with writer.new_pass(start) as output:
                for response in responses:
                    output.add_response(response)
                output.finish(PassEnd(clients=[]))
