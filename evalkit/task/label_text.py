"""Converting labels to text, so that they compare equal whatever type they were stored as."""

import json
from collections.abc import Iterable
from contextlib import suppress


def label_text(value: object) -> str:
    """Return a value's canonical text: 1 and 1.0 are "1", and True is "true"."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, sort_keys=True)


def label_key(label: str) -> str:
    """Return a key that is equal for labels that differ only in case or spacing."""
    return " ".join(label.split()).casefold()


def set_text(members: Iterable[str]) -> str:
    """Return the canonical text of a set of labels: a sorted JSON array."""
    return json.dumps(sorted(set(members)), ensure_ascii=False)


def members_of(label: str) -> list[str]:
    """Return the members of a set of labels. A plain label is a set of one."""
    with suppress(ValueError, RecursionError):
        if isinstance(members := json.loads(label), list):
            return [label_text(member) for member in members]
    return [label]
