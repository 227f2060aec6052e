"""Converting between Arrow's columns and Python's values, where a format is changed."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta
from itertools import pairwise
from typing import Any

import pyarrow
from pyarrow import types

from evalkit.data.values import AS_TEXT, DateText, Notice, text_cells

_MIXED = "values that have no single Parquet type are written as text"
_OUT_OF_RANGE = "times beyond any calendar are written as text, with their stored number"
_DEEPEST = 30
_SCALARS = {
    bool: pyarrow.bool_(),
    float: pyarrow.float64(),
    str: pyarrow.string(),
    date: pyarrow.date32(),
    datetime: pyarrow.timestamp("us"),
    time: pyarrow.time64("us"),
    timedelta: pyarrow.duration("us"),
}
_INTEGERS = {"small": pyarrow.int64(), "large": pyarrow.int64(), "unsigned": pyarrow.uint64()}


def python_values(array: Any, notice: Notice) -> list[Any]:
    """Return an Arrow array's values. Times become text, since Python's types cannot hold all."""
    kind = array.type
    if isinstance(kind, pyarrow.BaseExtensionType):
        return _extension_values(array, notice)
    if types.is_dictionary(kind):
        return python_values(array.dictionary_decode(), notice)
    if types.is_duration(kind):
        notice(AS_TEXT)
        counts = array.cast(pyarrow.int64()).to_pylist()
        return [None if count is None else f"{count} {kind.unit}" for count in counts]
    if types.is_temporal(kind) and not types.is_interval(kind):
        texts = array.cast(pyarrow.string()).to_pylist()
        if any(text.startswith("<") for text in texts if text):
            notice(_OUT_OF_RANGE)
        return [text and DateText(text) for text in texts]
    if types.is_struct(kind):
        columns = [python_values(child, notice) for child in map(array.field, range(len(kind)))]
        names = [field.name for field in kind]
        pairs = (
            [(n, column[row]) for n, column in zip(names, columns, strict=True)]
            for row in range(len(array))
        )
        rows = map(dict, pairs) if len(set(names)) == len(names) else pairs
        return [
            row if is_valid else None
            for row, is_valid in zip(rows, array.is_valid().to_pylist(), strict=True)
        ]
    if types.is_map(kind):
        maps = _list_values(array, notice)
        return [row and [list(entry.values()) for entry in row] for row in maps]
    if hasattr(array, "value_lengths"):  # every kind of list
        return _list_values(array, notice)
    return list(array.to_pylist())


def _list_values(array: Any, notice: Notice) -> list[Any]:
    """Return an array's lists. Its `flatten` would fail on extension types."""
    if types.is_fixed_size_list(array.type):
        edges = [(array.offset + row) * array.type.list_size for row in range(len(array) + 1)]
    else:
        edges = array.offsets.to_pylist()
    spans = list(pairwise(edges))
    if hasattr(array, "sizes"):  # a list view
        spans = [(at, at + size) for at, size in zip(edges, array.sizes.to_pylist(), strict=True)]
    first = min(spans, default=(0, 0))[0]
    last = max((end for _, end in spans), default=0)
    members = python_values(array.values[first:last], notice)
    return [
        members[start - first : end - first] if is_valid else None
        for (start, end), is_valid in zip(spans, array.is_valid().to_pylist(), strict=True)
    ]


def _extension_values(array: Any, notice: Notice) -> list[Any]:
    """Return the values of an extension type, such as a UUID, a tensor or a period of pandas."""
    name = array.type.extension_name
    if name.startswith("pandas."):
        notice(AS_TEXT)
        pairs = zip(array.to_pandas(), array.is_valid().to_pylist(), strict=True)
        return [str(value) if is_valid else None for value, is_valid in pairs]
    if name in ("arrow.uuid", "arrow.bool8"):
        return list(array.to_pylist())
    return python_values(array.storage, notice)


class TypeFinder:
    """Finds the Arrow type that holds all of a column's Python values exactly."""

    def __init__(self) -> None:
        self._kind: Any = None

    def add(self, values: Iterable[Any]) -> None:
        """Take more of the column's values."""
        for value in values:
            if (kind := _kind_of(value, _DEEPEST)) != self._kind:
                self._kind = _merged(self._kind, kind)

    def arrow_type(self, notice: Notice) -> Any:
        """Return the type. It is text, with a notice, if no other holds every value."""
        if self._kind is object:
            notice(_MIXED)
        return pyarrow.string() if self._kind in (None, object) else _arrow_type(self._kind)


def _kind_of(value: Any, depth: int) -> Any:
    """Describe a value's type: None if it is missing, and `object` if Arrow has none for it.

    A list is described by a list, an object by a dict, and an integer by its size.
    """
    match value:
        case None:
            return None
        case str():
            return str if value.isascii() or not _is_broken(value) else object
        case bool():
            return bool
        case int():
            if -(2**63) <= value < 2**63:
                return "small" if abs(value) <= 2**53 else "large"
            return "unsigned" if 0 < value < 2**64 else object
        case list() if depth:
            kind = None
            for member in value:
                kind = _merged(kind, _kind_of(member, depth - 1))
            return object if kind is object else [kind]
        case dict() if depth and value and not any(map(_is_broken, value)):
            kinds = {key: _kind_of(member, depth - 1) for key, member in value.items()}
            return object if object in kinds.values() else kinds
    return type(value) if type(value) in _SCALARS and not getattr(value, "tzinfo", None) else object


def _is_broken(text: str) -> bool:
    return len(text.encode(errors="ignore").decode()) != len(text)


def _merged(first: Any, second: Any) -> Any:
    """Return the kind that holds the values of both kinds exactly."""
    if first is None or second is None or first == second:
        return first or second
    if isinstance(first, list) and isinstance(second, list):
        return object if (kind := _merged(first[0], second[0])) is object else [kind]
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        kinds = {key: _merged(first[key], second[key]) for key in first}
        return object if object in kinds.values() else kinds
    for narrow, wide in (("small", "large"), ("small", float), (date, datetime)):
        if (first, second) in ((narrow, wide), (wide, narrow)):
            return wide
    return object


def _arrow_type(kind: Any) -> Any:
    if isinstance(kind, list):
        return pyarrow.list_(_arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pyarrow.struct([(key, _arrow_type(inner)) for key, inner in kind.items()])
    return pyarrow.string() if kind is None else (_SCALARS | _INTEGERS)[kind]


def arrow_array(values: Sequence[Any], kind: Any) -> Any:
    """Return values as an array of the type that a `TypeFinder` found for their column."""
    if kind == pyarrow.string():
        texts = zip(values, text_cells(values, lambda _: None), strict=True)
        values = [None if value is None else text for value, text in texts]
    elif kind == _SCALARS[datetime]:  # a workbook gives a midnight as its date
        values = [datetime.combine(v, time()) if type(v) is date else v for v in values]
    return pyarrow.array(values, kind)
