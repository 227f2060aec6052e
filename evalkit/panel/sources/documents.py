"""Finding the rows in one JSON document: a list, a wrapped list, splits or columns."""

from typing import Any

from evalkit.errors import InputError
from evalkit.panel.sources.pairs import is_pair
from evalkit.panel.sources.splits import choose_split, refuse_split
from evalkit.panel.sources.table import Wanted, name_key


def find_rows(document: Any, name: str, split: str | None, wanted: Wanted) -> tuple[str, list[Any]]:
    """The table's name, which tells the split if one was chosen, and its rows."""
    splits = _splits(document, wanted) if isinstance(document, dict) else []
    if split is None and splits:
        wrapped = [key for key in splits if _holds_objects(document[key])]
        if _is_table(document, wanted):
            splits = []
        elif len(wrapped) == 1 and (
            splits == wrapped or _may_have_columns(document[wrapped[0]][0], wanted)
        ):
            return name, document[wrapped[0]]
        elif any("." in column for column in wanted.names) and not wrapped:
            splits = []  # one record, whose dotted columns no pair can have
    if not splits:
        refuse_split(split, name)
        return name, _listed(document, wanted)
    split = choose_split(splits, split, name)
    return f"{name} (split {split})", _listed(document[split], wanted)


def _splits(document: dict[str, Any], wanted: Wanted) -> list[str]:
    if _is_pandas_split(document):
        return []
    return [
        key
        for key, part in document.items()
        if (isinstance(part, list) and part and is_pair(part[0]))
        or _holds_objects(part)
        or (_is_table(part, wanted) and all(isinstance(each, list) for each in part.values()))
    ]


def _holds_objects(part: Any) -> bool:
    return isinstance(part, list) and bool(part) and isinstance(part[0], dict)


def _is_table(part: Any, wanted: Wanted) -> bool:
    return isinstance(part, dict) and bool(wanted.names & set(map(name_key, part)))


def _may_have_columns(record: dict[str, Any], wanted: Wanted) -> bool:
    """Whether the record has a wanted column, or may have, as for a position or a nested one."""
    tops = {column.partition(".")[0] for column in wanted.names} | wanted.names
    return not tops or bool(tops & set(map(name_key, record)))


def _is_pandas_split(document: dict[str, Any]) -> bool:
    """What pandas writes for orient="split": the names of the columns apart from the rows."""
    columns, data = document.get("columns"), document.get("data")
    return (
        isinstance(columns, list)
        and isinstance(data, list)
        and all(isinstance(row, list) and len(row) == len(columns) for row in data)
    )


def _listed(document: Any, wanted: Wanted) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if _is_pandas_split(document):
        names = list(map(str, document["columns"]))
        if len(set(names)) < len(names):
            raise InputError("the JSON document has several columns of one name: rename them")
        return [dict(zip(names, row, strict=True)) for row in document["data"]]
    parts = list(document.values())
    if not _is_table(document, wanted) or not all(isinstance(part, list | dict) for part in parts):
        return [document]
    columns = [dict(enumerate(part)) if isinstance(part, list) else part for part in parts]
    if any(column.keys() != columns[0].keys() for column in columns):
        raise InputError("the JSON document's columns do not all have the same rows")
    return [
        {name: column[row] for name, column in zip(document, columns, strict=True)}
        for row in columns[0]
    ]
