"""Converting a column's values for CSV and JSON, with a notice for each that cannot stay as it is.

The same functions run over the input before a job and when its output is written, so the notices
come before the first request, and nothing can fail later that did not fail then.
"""

import base64
import json
import math
from collections.abc import Callable, Sequence
from datetime import date, time
from decimal import Decimal
from typing import Any

from evalkit.text import unique_name

Notice = Callable[[str], None]  # takes what happens to some of a column's values

AS_TEXT = "values of a type that the format lacks are written as text"
AS_JSON = "lists and objects are written as JSON text"
_AS_BASE64 = "bytes are written as base64 text"
_AS_ESCAPES = "broken Unicode is written as escapes"
_NOT_FINITE = "NaN and infinities are written as text"
_BOTH_EMPTY = "missing values and empty texts are written alike"
_PLAIN_TYPES = {type(None), bool, int, str}


class DateText(str):
    """A date or a time in ISO 8601, from a column whose values Python's types may not hold."""

    __slots__ = ()


def unique_keys(columns: Sequence[str], warn: Notice) -> list[str]:
    """Return a unique key for each column, and warn of those that repeat another's name."""
    taken = {name.casefold() for name in columns}
    seen = set()
    keys = []
    for position, name in enumerate(columns):
        key = (
            name if name and name not in seen else unique_name(name or f"column_{position}", taken)
        )
        if key != name and any(columns):
            warn(f"the column {name!r} at position {position} is written as {key}")
        keys.append(key)
        seen.add(name)
    return keys


def json_cells(values: Sequence[Any], notice: Notice) -> Sequence[Any]:
    """Return a column's values as ones that strict JSON holds."""
    if set(map(type, values)) <= _PLAIN_TYPES:
        return values
    return [_json_value(value, notice) for value in values]


def _json_value(value: Any, notice: Notice) -> Any:
    match value:
        case DateText() | date() | time():
            notice(AS_TEXT)
            return str(value)
        case None | int() | str():
            return value
        case float():
            if not math.isfinite(value):
                notice(_NOT_FINITE)
                return json.dumps(value)
            return value
        case bytes():
            notice(_AS_BASE64)
            return base64.b64encode(value).decode()
        case list() | tuple():
            return [_json_value(member, notice) for member in value]
        case dict():
            return {str(key): _json_value(member, notice) for key, member in value.items()}
    if hasattr(value, "tolist") and (plain := value.tolist()) is not value:  # NumPy's types
        return _json_value(plain, notice)
    notice(AS_TEXT)
    return str(value)


def json_text(value: Any) -> str:
    """Return a value as JSON with every digit of its numbers, even those that no float holds."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        pass
    match value:
        case Decimal():
            return str(value)
        case list() | tuple():
            return f"[{', '.join(map(json_text, value))}]"
        case dict():
            pairs = (f"{json_text(str(key))}: {json_text(inner)}" for key, inner in value.items())
            return f"{{{', '.join(pairs)}}}"
    return json_text(_json_value(value, lambda _: None))


def text_cells(values: Sequence[Any], notice: Notice) -> Sequence[str]:
    """Return a column's values as text that UTF-8 holds. A missing value is empty."""
    if set(map(type, values)) != {str}:
        values = [value if type(value) is str else _as_text(value, notice) for value in values]
    if all(map(str.isascii, values)):
        return values
    escaped = [value.encode(errors="backslashreplace").decode() for value in values]
    if escaped != list(values):
        notice(_AS_ESCAPES)
    return escaped


def _as_text(value: Any, notice: Notice) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "true" if value else "false"
        case str() | int() | float() | Decimal() | date() | time():
            return str(value)
        case list() | tuple() | dict():
            notice(AS_JSON)
            return json_text(value)
    plain = _json_value(value, notice)
    return plain if isinstance(plain, str) else _as_text(plain, notice)


class EmptyCells:
    """Finds the columns that hold both missing values and empty texts, which CSV writes alike."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, str | None]] = set()

    def look_at(self, position: int, values: Sequence[Any], notice: Notice) -> None:
        """Take some of a column's values, and give a notice once it has shown both kinds."""
        self._seen.update((position, empty) for empty in (None, "") if empty in values)
        if {(position, None), (position, "")} <= self._seen:
            notice(_BOTH_EMPTY)
