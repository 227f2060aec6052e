"""How often the answers to one row disagree, between two sides and within one."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

from evalkit.analysis.stats.agreement import Row

Pairs = Mapping[str, tuple[Row, Row]]  # by row id: the reference's labels, and the candidate's


@lru_cache(maxsize=65_536)
def valid_part(row: Row) -> Row:
    """Drop a row's invalid answers, unless it has no others.

    An invalid answer among valid ones is a matter of validity, and says nothing of the label.
    """
    return tuple(label for label in row if label is not None) or row


def is_answered(row: Row) -> bool:
    """Return whether any pass gave the row a valid answer."""
    return row.count(None) < len(row)


@lru_cache(maxsize=65_536)
def disagreement(first: Row, second: Row) -> float:
    """Return the share of pairs, one answer from each side, whose labels differ."""
    return sum(a != b for a in first for b in second) / (len(first) * len(second))


def noise(row: Row) -> float:
    """Return the share of pairs of one side's own answers that differ; 0 for a single answer."""
    return disagreement(row, row) * len(row) / max(len(row) - 1, 1)


@lru_cache(maxsize=65_536)
def differs(reference: Row, candidate: Row) -> bool:
    """Return whether a row's labels come in different shares on the two sides.

    Turning the reference's invalid answers into valid ones is not a difference.
    """
    valid = valid_part(reference)
    return valid[0] is not None and all(
        Counter(row * len(candidate)) != Counter(candidate * len(row)) for row in (reference, valid)
    )
