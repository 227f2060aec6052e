"""Labels are compared as text, whatever type they had in a source or an answer."""

import json
from collections.abc import Iterable
from contextlib import suppress


def label_text(value: object) -> str:
    """One spelling for each value: 1 and 1.0 are "1", and True is "true"."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, sort_keys=True)


def label_key(label: str) -> str:
    """What stays the same between labels that differ only in case or spacing."""
    return " ".join(label.split()).casefold()


def set_text(members: Iterable[str]) -> str:
    """One spelling for a set of labels, in whatever order they came."""
    return json.dumps(sorted(set(members)), ensure_ascii=False)


def members_of(label: str) -> list[str]:
    """A set's members. A plain label is its own only one."""
    with suppress(ValueError, RecursionError):
        if isinstance(members := json.loads(label), list):
            return [label_text(member) for member in members]
    return [label]
