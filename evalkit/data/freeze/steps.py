"""Freeze a panel: read a source, draw items from it, and write them beside a task."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalkit import files
from evalkit.data.freeze.folder import inspect_folder, inspect_folder_for_given_task
from evalkit.data.freeze.pool import Pool, Roles, read_pool
from evalkit.data.freeze.sampling import SAMPLINGS, Size, draw
from evalkit.data.labels import LabelList, Labels, read_fields
from evalkit.data.panel import ITEMS_FILE, LoadedPanel, Origin, field_for, items_digest
from evalkit.data.queue import GivenTask, label_schema
from evalkit.data.sources.opening import (
    BODY,
    CUSTOM_ID,
    first_request,
    open_table,
    with_request_texts,
)
from evalkit.data.sources.table import MAX_PANEL_ITEMS, Wanted
from evalkit.errors import InputError, suggest
from evalkit.task.answers import Field
from evalkit.task.schema import Schema
from evalkit.text import natural_order, one_line, printable

ColumnName = str | int  # a name, or a position counted from 0


@dataclass(frozen=True)
class Frozen:
    """The result of freezing: the panel, with notes and warnings for the user."""

    panel: LoadedPanel
    rows_read: int
    notes: list[str]  # what was decided, merged, left out or kept
    warnings: list[str]
    has_a_given_task: bool


def freeze_panel(
    source: object,
    output: str | os.PathLike[str],
    *,
    text: ColumnName | Sequence[ColumnName] | None = None,
    labels: Labels | None = None,
    prompt: str | None = None,
    label: ColumnName | Sequence[ColumnName] | None = None,
    id: ColumnName | None = None,
    raters: Sequence[ColumnName] | None = None,
    stratum: ColumnName | None = None,
    size: Size = None,
    seed: int = 0,
    sampling: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    split: str | None = None,
    revision: str | None = None,
    header: bool = True,
    schema: str | os.PathLike[str] | Mapping[str, Any] | type | None = None,
    label_path: str | None = None,
    credit: str | None = None,
    label_separator: str | None = None,
) -> Frozen:
    """Freeze a path, a hub name, a DataFrame or a `datasets.Dataset` into the folder `output`."""
    request = None
    if text is None or text == ():
        request = first_request(source, encoding)
    if request:
        text = BODY
        if id is None:
            id = CUSTOM_ID
    makes_task = labels is not None or prompt is not None
    if (request and prompt is not None) or (makes_task and schema is not None):
        raise InputError(
            "--labels and --prompt make a task, so they take no --schema or batch file"
        )
    label_lists = None if labels is None else read_fields(labels)
    if isinstance(raters, str):
        raters = raters.split(",")
    roles = Roles(
        text=_column_names(text),
        labels=_column_names(label),
        separator=label_separator,
        id=None if id is None else _column_name(id),
        stratum=None if stratum is None else _column_name(stratum),
        raters=[_column_name(column) for column in raters or ()],
    )
    _check_options(roles, size, seed, sampling)
    path = Path(output).expanduser()
    if isinstance(source, str | os.PathLike) and _resolved(source) == _resolved(path / ITEMS_FILE):
        raise InputError(f"freezing into {path} would overwrite the source: choose another folder")
    if request or label_lists or prompt is not None:
        folder = inspect_folder_for_given_task(path, roles.labels)
    else:
        folder = inspect_folder(path, _load_schema(schema), label_path, roles.labels)
    table = open_table(
        source,
        Wanted(roles.columns, next(iter(roles.labels), None), header),
        encoding=encoding,
        sheet=sheet,
        split=split,
        revision=revision,
    )
    if request:
        table = with_request_texts(table)
    pool = read_pool(table, roles, keep_all=size == "all")
    if not (request or label_lists or folder.user_schema):
        pool.require_no_blank_label()
    given = None
    if request:
        own_schema = label_schema(label_lists) if label_lists else _load_schema(schema)
        given = GivenTask.of_request(*request, own_schema, label_path)
    elif label_lists or prompt is not None:
        label_lists = label_lists or _source_labels(pool)
        fields = list(map(Field, label_lists))
        if pool.columns and (named := field_for(pool.columns[0].name, fields)):
            label_path = label_path or named.path
        given = GivenTask.of_labels(label_lists, prompt, pool.fields, label_path)
    items, source_cells = draw(pool, size, sampling, seed)
    if size == "all":
        sampling = "all"
    origin = Origin(
        digest=items_digest(items),
        source=one_line(table.name),
        revision=table.revision or (revision and printable(revision)),
        credit=credit and printable(credit),
        seed=seed,
        sampling=sampling or "balanced",
        items=len(items),
        labels=_count_names(pool.single_labels(item.label for item in items if item.label)),
        strata=_count_names(item.stratum for item in items),
        skipped=dict(sorted((+pool.skipped).items())),
        source_cells=source_cells,
    )
    if len(pool.columns) > 1 or pool.has_sets:
        origin.columns = pool.columns
    panel = folder.write(items, origin, given)
    notes = [one_line(note, 2000) for note in pool.notes + folder.notes]
    warnings = [one_line(warning) for warning in pool.warnings + folder.warnings]
    return Frozen(panel, pool.rows_read, notes, warnings + panel.warnings, given is not None)


def _source_labels(pool: Pool) -> dict[str, LabelList]:
    """Return the source's own labels, for a --prompt that comes without a list."""
    if len(pool.columns) != 1 or pool.has_sets or len(pool.columns[0].labels) < 2:
        raise InputError(
            "--prompt needs --labels, or one --label column with one label a row and two in all"
        )
    return {"label": dict.fromkeys(pool.columns[0].labels, "")}


def _column_name(column: ColumnName) -> str:
    """Return a column's name or position as stripped text. Raise InputError if it is empty."""
    if not (name := str(column).strip()):
        raise InputError("a column's name is empty: give an unnamed column by its position")
    return name


def _column_names(given: ColumnName | Sequence[ColumnName] | None) -> list[str]:
    """Return the names of an option's columns, of which there may be none, one or several."""
    if given is None:
        return []
    if isinstance(given, str | int):
        return [_column_name(given)]
    return [_column_name(column) for column in given]


def _resolved(path: str | os.PathLike[str]) -> Path:
    """Return a path as an absolute one, with `~` and symbolic links expanded."""
    return Path(path).expanduser().resolve()


def _check_options(roles: Roles, size: Size, seed: int, sampling: str | None) -> None:
    """Raise InputError if the options of a freeze are invalid or contradict each other."""
    if not roles.text:
        raise InputError("name at least one --text column; only an OpenAI batch file needs none")
    if roles.raters and roles.stratum is not None:
        raise InputError("give --raters or --stratum, not both: the raters make the strata")
    if roles.separator is not None and not (roles.separator and roles.labels):
        raise InputError("--label-separator needs a --label, and a text such as ','")
    if len(roles.raters) == 1:
        raise InputError("--raters needs at least two columns, as in --raters first,second")
    if size not in (None, "all") and (type(size) is not int or not 1 <= size <= MAX_PANEL_ITEMS):
        raise InputError(
            f"--size must be all, or a whole number from 1 to {MAX_PANEL_ITEMS:,}, not {size!r}"
        )
    if type(seed) is not int or not -(2**63) <= seed < 2**63:
        raise InputError(f"--seed must be a whole number that fits 64 bits, not {seed!r}")
    if sampling is not None and sampling not in SAMPLINGS:
        raise InputError(f"unknown sampling {sampling!r}; {suggest(sampling, SAMPLINGS)}")


def _load_schema(schema: object) -> Schema | None:
    """Return the user's schema, read from a file or built from an object, or None if absent."""
    if schema is None:
        return None
    if isinstance(schema, str | os.PathLike):
        return Schema(files.read_json(Path(schema).expanduser()), schema)
    return Schema.of(schema)


def _count_names(names: Iterable[str | None]) -> dict[str, int]:
    """Count each name other than None, in natural order."""
    counts = Counter(name for name in names if name is not None)
    return {name: counts[name] for name in sorted(counts, key=natural_order)}
