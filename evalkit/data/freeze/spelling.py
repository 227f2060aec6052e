"""Merging the spellings of a label or a stratum, whatever the order in which they were read."""

import ast
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache

from evalkit.data.sources.cells import cell_text
from evalkit.task.label_text import label_key

# What an integer becomes when a program exports it from a column that also has gaps.
WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0+")
_NUMPY_ARRAY = re.compile(r"\[ *('[^']*'|-?\d+)(\s+('[^']*'|-?\d+))+\]")


@lru_cache(maxsize=4096)
def category(text: str) -> str:
    """Normalize a cell to one label: unwrap a one-item list, collapse spaces, read 1.0 as 1."""
    if (members := listed(text)) is not None:
        if len(members) > 1:
            raise ValueError(f"holds {len(members)} values where an item can have only one")
        text = cell_text(members[0]) if members else ""
    whole = WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else " ".join(text.split())


def listed(text: str) -> list[object] | None:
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


def merged_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each spelling to the commonest of its label. Ties go by code-point order."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in counts.items():
        groups[label_key(category(text))][category(text)] += count
    winners = {
        key: min(group, key=lambda spelling: (-group[spelling], spelling))
        for key, group in groups.items()
    }
    if winners.keys() <= {"true", "false"}:  # each format has its own case for booleans
        winners = {key: key for key in winners}
    return {text: winners[label_key(category(text))] for text in counts}


def lookalikes(labels: Iterable[str]) -> list[list[str]]:
    """Return groups of labels that look alike, but differ too much to be merged safely."""
    groups = defaultdict(list)
    for label in sorted(labels):
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".,;")
        groups[re.sub(r"(?<=[^\W\d])[ _-](?=[^\W\d])|[\u200b\ufeff]", "", key)].append(label)
    return [group for group in groups.values() if len(group) > 1]


def natural_order(name: str | None) -> tuple[float, str]:
    """Return a sort key that puts numbers first, by value."""
    is_number = re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name or "")
    return float(is_number[0] if is_number else "inf"), name or ""
