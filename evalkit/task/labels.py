"""Labels are compared as text, whatever type they had in a source or an answer."""

import json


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
