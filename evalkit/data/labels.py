"""Normalize the labels in a source's cells, and parse the lists that `--labels` gives."""

import ast
import csv
import json
import math
import os
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from evalkit.data.sources.opening import open_table
from evalkit.data.sources.table import (
    MAX_LABELS,
    Table,
    Wanted,
    cell_text,
    kind_of_suffix,
    name_key,
)
from evalkit.errors import InputError, suggest
from evalkit.task.answers import Field, label_key, set_text
from evalkit.text import one_line

_NO_TAGS = ("none", "-", "[]")
# What an integer becomes when a program exports it from a column that also has gaps.
INTEGER_AS_FLOAT = re.compile(r"(-?[0-9]+)\.0+")
_NUMPY_ARRAY = re.compile(r"\[ *('[^']*'|-?\d+)(\s+('[^']*'|-?\d+))+\]")

Labels = str | os.PathLike[str] | Iterable[Any] | Mapping[Any, Any]
LabelList = dict[Any, str]  # each label, as the answer has it, with a description that may be empty

_COMMA_LIST = re.compile(r"\w[\w-]*(,[\w-]+)+")
_NAMED_LIST = re.compile(r"\s*([^\W\d][\w .-]*?)\s*=(.*)", re.DOTALL)


@lru_cache(maxsize=4096)
def normalize_label(text: str) -> str:
    """Normalize a cell to one label: unwrap a one-item list, collapse spaces, read 1.0 as 1."""
    if (members := parse_list(text)) is not None:
        if len(members) > 1:
            raise ValueError(f"holds {len(members)} values where an item can have only one")
        text = cell_text(members[0]) if members else ""
    return " ".join(without_point_zero(text).split())


def without_point_zero(text: str) -> str:
    """Return "1" for "1.0", and any text that is no whole number as it is."""
    whole = INTEGER_AS_FLOAT.fullmatch(text)
    return whole[1] if whole else text


def single_spaced(value: object) -> str:
    """Return a cell's text with each run of whitespace replaced by one space."""
    return " ".join(cell_text(value).split())


def parse_list(text: str) -> list[object] | None:
    """Parse a list as JSON, Python or NumPy prints it. Return None if the text is not a list."""
    if _NUMPY_ARRAY.fullmatch(text):  # Python would join the neighbouring strings
        return [quoted or number for quoted, number in re.findall(r"'([^']*)'|(-?\d+)", text)]
    if text[:1] + text[-1:] in ("()", "{}") and "," in text and ":" not in text:
        text = f"[{text[1:-1]}]"
    if text.startswith("[") and text.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return list(parse(text))
    return None


def typed_label(field: Field, cell: str) -> str:
    """Return a typed label in the schema's spelling. Raises ValueError if it is no label."""
    members = [cell]
    if field.is_set and (parsed := parse_list(cell)) is not None:
        members = list(map(cell_text, parsed))
    elif field.is_set and label_key(cell) not in map(label_key, field.choices or ()):
        members = [] if label_key(cell) in _NO_TAGS else re.split(r"[,;|\n]", cell)
    one = Field(field.path, field.values)
    spelled = []
    for member in filter(None, map(str.strip, members)):
        forms = (member, member.removeprefix("'"), without_point_zero(member))
        allowed = (label for label in map(one.spelled, forms) if label in (one.choices or [label]))
        if (label := next(allowed, None)) is None:
            raise ValueError(
                f"{one_line(member, 60)!r} is no label; {suggest(member, one.choices or [])}"
            )
        spelled.append(label)
    return set_text(spelled) if field.is_set else spelled[0]


def canonical_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each spelling of a label to its commonest spelling. Ties go by code-point order."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in counts.items():
        groups[label_key(normalize_label(text))][normalize_label(text)] += count
    winners = {
        key: min(group, key=lambda spelling: (-group[spelling], spelling))
        for key, group in groups.items()
    }
    if winners.keys() <= {"true", "false"}:  # each format has its own case for booleans
        winners = {key: key for key in winners}
    return {text: winners[label_key(normalize_label(text))] for text in counts}


def lookalikes(labels: Iterable[str]) -> list[list[str]]:
    """Return groups of labels that look alike, but differ too much to be merged safely."""
    groups = defaultdict(list)
    for label in sorted(labels):
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".,;")
        groups[re.sub(r"(?<=[^\W\d])[ _-](?=[^\W\d])|[\u200b\ufeff]", "", key)].append(label)
    return [group for group in groups.values() if len(group) > 1]


def read_fields(given: Labels) -> dict[str, LabelList]:
    """Return each field's labels by its name. A list without a name is the field `label`."""
    if isinstance(given, str):
        return read_options([given])
    if not isinstance(given, Mapping):
        return {"label": read_labels(given)}
    values = list(given.values())
    is_list = [
        isinstance(value, Iterable | os.PathLike) and not isinstance(value, str) for value in values
    ]
    if values and all(_COMMA_LIST.fullmatch(str(value)) for value in values):
        message = "labels maps each label to its description; for several fields, give lists"
        warnings.warn(message, stacklevel=5)
    if not any(is_list):
        return {"label": read_labels(given)}
    if not all(is_list):
        raise InputError(
            "labels maps some names to lists, which are fields, and others to descriptions: "
            "give a list for each, or a description for each"
        )
    return _read_named_lists(given.items())


def read_options(options: Sequence[str]) -> dict[str, LabelList]:
    """Read the values of a repeated `--labels`, each of which may begin with `NAME=`."""
    named = [_NAMED_LIST.fullmatch(option) for option in options]
    if len(options) == 1:
        # The labels themselves may contain =, as in score=0,score=1.
        if not named[0] or "=" in named[0][2] or _is_file(options[0]):
            return {"label": read_labels(options[0])}
    elif not all(named):
        raise InputError(
            f"--labels is given {len(options)} times, so each needs a name, as in "
            "--labels topic=billing,other --labels urgency=low,high"
        )
    return _read_named_lists((found[1], found[2]) for found in named if found)


def _read_named_lists(lists: Iterable[tuple[Any, Labels]]) -> dict[str, LabelList]:
    """Read each list of labels as a field, and require the fields' names to be distinct."""
    fields: dict[str, LabelList] = {}
    for given_name, labels in lists:
        name = single_spaced(given_name).replace(".", "_")  # a dot makes a path
        if not name or name.casefold() in map(str.casefold, fields):
            raise InputError(f"each list of --labels needs a name of its own, unlike {name!r}")
        fields[name] = read_labels(labels)
    return fields


def read_labels(given: Labels) -> LabelList:
    """Read one field's labels, in order, from a text, file, DataFrame, mapping or iterable."""
    if isinstance(given, str) and not _looks_like_path(given):
        if (members := parse_list(given.strip())) is not None:  # as Python or JSON writes a list
            return read_labels(members)
        (cells,) = csv.reader([" ".join(given.replace("\n", ",").split())], skipinitialspace=True)
        return _validated_labels(("--labels", cell, "") for cell in cells)
    if isinstance(given, str | os.PathLike):  # a file's labels are text in every format
        return _validated_labels(
            (place, cell_text(label), text) for place, label, text in _label_rows(given)
        )
    if hasattr(given, "columns"):
        return _validated_labels(_label_rows(given))
    if isinstance(given, set | frozenset):  # whose order, and so the prompt, differs between runs
        given = sorted(given, key=cell_text)
    pairs = given.items() if isinstance(given, Mapping) else ((label, "") for label in given)
    return _validated_labels(
        ("labels", getattr(label, "value", label), text) for label, text in pairs
    )


def _looks_like_path(text: str) -> bool:
    """Return whether a text is a path that exists, or looks like one that was mistyped."""
    has_table_suffix = "," not in text and any(map(kind_of_suffix, Path(text).suffixes[-2:]))
    return has_table_suffix or _is_file(text)


def _is_file(text: str) -> bool:
    return os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113


def _label_rows(source: object) -> Iterator[tuple[str, Any, Any]]:
    """Yield the place, label and description of each row of a table."""
    try:
        table = open_table(source, Wanted(["label"], whole=True))
        for number, label, row in _rows_with_named_cells(table):
            descriptions = (cell for name, cell in row if name_key(name) == "description")
            yield table.place(number), label, next(descriptions, "")
    except InputError as error:
        cause, _, remedy = str(error).partition(": name its encoding")
        if remedy:
            cause += ": save it as UTF-8"
        elif "has no column" in cause:
            cause += "; it needs a header, with the column label and perhaps description"
        raise InputError(f"--labels: {cause}") from None


def _rows_with_named_cells(table: Table) -> Iterator[tuple[int, Any, Iterable[tuple[str, Any]]]]:
    """Yield each row's number, its label, and all its cells with their columns' names."""
    for number, values in table.rows:
        row: Any = values[-1]
        if table.header:
            yield number, values[0], zip(table.header, row, strict=True)
        else:
            yield number, values[0], row.items()
    for rows, batch in table.arrow_batches:
        for (number, values), record in zip(rows, batch.to_pylist(), strict=True):
            yield number, values[0], record.items()


def _validated_labels(rows: Iterable[tuple[str, Any, Any]]) -> LabelList:
    """Build a label list from each row's place, label and description.

    Empty labels and exact repeats are dropped. Raises InputError if the list is ambiguous, too
    short or too long.
    """
    by_key: dict[str, tuple[str, str]] = {}
    values: dict[str, Any] = {}
    for place, *cells in rows:
        label, description = map(single_spaced, cells)
        if not label and description:
            raise InputError(f"{place} has a description, but no label")
        if not label:
            continue
        first_label, first_description = by_key.setdefault(label_key(label), (label, description))
        if (first_label, first_description) != (label, description):
            how = "with two descriptions"
            if first_label != label:
                how = f"also as {one_line(first_label, 60)!r}"
            raise InputError(
                f"{place} gives the label {one_line(label, 60)!r} twice, {how}: keep one"
            )
        values.setdefault(label, _typed_label(cells[0], label))
        if len(by_key) > MAX_LABELS:
            raise InputError(f"{place}: there are over {MAX_LABELS:,} labels")
    if len(by_key) < 2:
        found = "none"
        if values:
            found = f"only {one_line(next(iter(values)), 80)!r}"
        raise InputError(
            f"--labels needs at least two labels, and has {found}: separate them with commas, "
            "as in spam,ok, or name a file"
        )
    typed = {values[label]: description for label, description in by_key.values()}
    if len(typed) < len(by_key):  # True and 1 are the same key, so keep the labels as text
        return dict(by_key.values())
    return typed


def _typed_label(value: Any, text: str) -> Any:
    """Return a label as a number or boolean if it was given as one, and otherwise as its text."""
    if hasattr(value, "item"):  # NumPy's scalars
        value = value.item()
    if isinstance(value, int | float) and math.isfinite(value):
        return json.loads(text)
    return text
