"""The errors that users see. Each message is one line that names the cause."""

from collections.abc import Iterable
from difflib import get_close_matches


class EvalkitError(Exception):
    """A failure that evalkit reports in one line. The command line exits with `exit_code`."""

    exit_code = 4


class InputError(EvalkitError):
    """Bad usage, or a file that cannot be used."""

    exit_code = 2


def suggest(wrong: str, known: Iterable[str]) -> str:
    """Return the end of an error message: the nearest known name, or else all of them."""
    names = {name.lower(): name for name in known}
    if nearest := get_close_matches(wrong.lower(), names, n=1):
        return f"did you mean {names[nearest[0]]!r}?"
    return f"choose from {', '.join(names.values())}"
