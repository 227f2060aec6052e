"""Agreement between sets of labels, and accuracy against references."""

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
    same: int
    different: int
    missing: int
    kappa: float | None = None

    @property
    def share(self) -> float:
        return self.same / (self.same + self.different + self.missing)


class Accuracy(msgspec.Struct, kw_only=True):
    accuracy: float
    macro_f1: float | None  # None where every reference is an empty set


class LabelScore(msgspec.Struct, kw_only=True):
    precision: float | None
    recall: float | None
    f1: float
    references: int  # counted over all passes, as are the answers
    answers: int


def most_frequent(labels: Labels) -> str | None:
    """Of the valid labels; the earliest wins a tie."""
    return max((one for one in labels if one is not None), key=labels.count, default=None)


def between(first: Labels, second: Labels) -> Agreement:
    """Cohen's kappa is undefined where both sides only ever give one label."""
    items = len(first)
    if None in first or None in second:
        kept = [a is not None and b is not None for a, b in zip(first, second, strict=True)]
        first, second = list(compress(first, kept)), list(compress(second, kept))
    compared, same = len(first), sum(map(eq, first, second))
    ours, theirs = Counter(first), Counter(second)
    by_chance = sum(map(mul, ours.values(), map(theirs.get, ours, repeat(0))))
    beyond_chance = compared**2 - by_chance
    return Agreement(
        same=same,
        different=compared - same,
        missing=items - compared,
        kappa=(same * compared - by_chance) / beyond_chance if beyond_chance else None,
    )


def among(repeats: Sequence[Labels]) -> Agreement | None:
    """Items that got one label every time. An invalid answer is never agreement."""
    if len(repeats) < 2:
        return None
    rows = [set(row) for row in zip(*repeats, strict=True)]
    different = sum(len(row - {None}) > 1 for row in rows)
    same = sum(len(row) == 1 and None not in row for row in rows)
    return Agreement(same=same, different=different, missing=len(rows) - same - different)


def by_label(
    table: Mapping[tuple[str, str | None], int], *, sets: bool = False
) -> dict[str, LabelScore]:
    """From counts of (reference, answer). A set counts for each of its members."""
    wanted, given, right = Counter[str](), Counter[str](), Counter[str]()
    for pair, count in table.items():
        truth, said = (
            set(() if one is None else members_of(one) if sets else [one]) for one in pair
        )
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
    """Every attempt counts, the invalid ones as wrong."""
    right = sum(count for (reference, answer), count in table.items() if reference == answer)
    scores = [one.f1 for one in by_label(table, sets=sets).values() if one.references]
    return Accuracy(
        accuracy=right / sum(table.values()), macro_f1=fmean(scores) if scores else None
    )
