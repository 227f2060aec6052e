"""Agreement between sets of labels, and accuracy against references.

These metrics are tested against `sklearn.metrics`, but do not use it. Importing it takes 1.5 s, and
a large report takes 4 s in all. This module is also loaded while requests are timed, so it must not
import numpy.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from operator import eq, mul
from statistics import fmean

import msgspec

from evalkit.task.label_text import members_of

Row = tuple[str | None, ...]  # an item's label in each pass; None is no valid answer
Labels = Sequence[str | None]  # one for each item; None where it has no valid label


class Agreement(msgspec.Struct, kw_only=True):
    """Counts of the items whose labels are the same, different or missing, with Cohen's kappa."""

    same: int
    different: int
    missing: int
    kappa: float | None = None

    @property
    def share(self) -> float:
        """The share of all items that have the same label."""
        return self.same / (self.same + self.different + self.missing)


class Accuracy(msgspec.Struct, kw_only=True):
    """The share of correct answers, and the mean F1 over the references' labels."""

    accuracy: float
    macro_f1: float | None  # None where every reference is an empty set


class LabelScore(msgspec.Struct, kw_only=True):
    """The precision, recall and F1 of one label."""

    precision: float | None
    recall: float | None
    f1: float
    references: int  # counted over all passes, as are the answers
    answers: int


def most_frequent(labels: Labels) -> str | None:
    """Return the most frequent valid label. The earliest wins a tie."""
    return max((label for label in labels if label is not None), key=labels.count, default=None)


def labels_in(answer: str | None, *, is_set: bool) -> list[str]:
    """Return the labels in an answer: a set's members, a single label, or none if it is invalid."""
    if answer is None:
        return []
    return members_of(answer) if is_set else [answer]


def between(first: Labels, second: Labels) -> Agreement:
    """Count the items on which two sets of labels agree, and compute Cohen's (1960) kappa.

    Kappa is None where both sides only ever give one label. A report calls this for every pair of
    conditions, and `cohen_kappa_score` takes over 50 times as long.
    """
    items = len(first)
    if None in first or None in second:
        kept = [a is not None and b is not None for a, b in zip(first, second, strict=True)]
        first = list(compress(first, kept))
        second = list(compress(second, kept))
    compared = len(first)
    same = sum(map(eq, first, second))
    first_counts = Counter(first)
    second_counts = Counter(second)
    by_chance = sum(
        map(mul, first_counts.values(), map(second_counts.get, first_counts, repeat(0)))
    )
    beyond_chance = compared**2 - by_chance
    return Agreement(
        same=same,
        different=compared - same,
        missing=items - compared,
        kappa=(same * compared - by_chance) / beyond_chance if beyond_chance else None,
    )


def among(repeats: Sequence[Labels]) -> Agreement | None:
    """Count the items that got the same label in every repeat. An invalid answer never agrees."""
    if len(repeats) < 2:
        return None
    rows = [set(row) for row in zip(*repeats, strict=True)]
    different = sum(len(row - {None}) > 1 for row in rows)
    same = sum(len(row) == 1 and None not in row for row in rows)
    return Agreement(same=same, different=different, missing=len(rows) - same - different)


def by_label(
    table: Mapping[tuple[str, str | None], int], *, sets: bool = False
) -> dict[str, LabelScore]:
    """Score each label from counts of (reference, answer). A set counts for each of its members."""
    wanted = Counter[str]()
    given = Counter[str]()
    right = Counter[str]()
    for pair, count in table.items():
        truth, said = (set(labels_in(label, is_set=sets)) for label in pair)
        for tally, labels in ((wanted, truth), (given, said), (right, truth & said)):
            tally.update(dict.fromkeys(labels, count))
    return {
        label: LabelScore(
            precision=right[label] / given[label] if given[label] else None,
            recall=right[label] / wanted[label] if wanted[label] else None,
            f1=2 * right[label] / (wanted[label] + given[label]),
            references=wanted[label],
            answers=given[label],
        )
        for label in sorted(wanted | given)
    }


def accuracy(table: Mapping[tuple[str, str | None], int], *, sets: bool = False) -> Accuracy:
    """Compute accuracy and macro F1 from counts of (reference, answer). None counts as wrong."""
    right = sum(count for (reference, answer), count in table.items() if reference == answer)
    scores = [score.f1 for score in by_label(table, sets=sets).values() if score.references]
    return Accuracy(
        accuracy=right / sum(table.values()), macro_f1=fmean(scores) if scores else None
    )
