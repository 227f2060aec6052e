"""Agreement between sets of labels, and accuracy against references."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec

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
    macro_f1: float


def most_frequent(labels: Labels) -> str | None:
    """Of the valid labels; the earliest wins a tie."""
    return max((one for one in labels if one is not None), key=labels.count, default=None)


def kappa(table: Mapping[tuple[str, str], int]) -> float | None:
    """Cohen's kappa. It is undefined where both sides only ever give one label."""
    from sklearn.metrics import cohen_kappa_score

    if len({label for pair in table for label in pair}) < 2:
        return None
    first, second = _numbered(table)
    return float(cohen_kappa_score(first, second, sample_weight=list(table.values())))


def _numbered(pairs: Iterable[tuple[str, str]]) -> tuple[list[int], list[int]]:
    numbers: defaultdict[str, int] = defaultdict(lambda: len(numbers))
    coded = [(numbers[a], numbers[b]) for a, b in pairs]
    return [a for a, _ in coded], [b for _, b in coded]


def between(first: Labels, second: Labels) -> Agreement:
    pairs = Counter(zip(first, second, strict=True))
    table = {(a, b): count for (a, b), count in pairs.items() if a is not None and b is not None}
    same = sum(count for (a, b), count in table.items() if a == b)
    compared = sum(table.values())
    return Agreement(
        same=same, different=compared - same, missing=len(first) - compared, kappa=kappa(table)
    )


def among(repeats: Sequence[Labels]) -> Agreement | None:
    """Items that got one label every time. An invalid answer is never agreement."""
    if len(repeats) < 2:
        return None
    rows = [set(row) for row in zip(*repeats, strict=True)]
    different = sum(len(row - {None}) > 1 for row in rows)
    same = sum(len(row) == 1 and None not in row for row in rows)
    return Agreement(same=same, different=different, missing=len(rows) - same - different)


def accuracy(table: Mapping[tuple[str, str], int]) -> Accuracy:
    """From counts of (reference, answer). Every attempt counts, the invalid ones as wrong."""
    from sklearn.metrics import f1_score

    truth, answers = _numbered(table)
    counts = list(table.values())
    right = sum(count for (reference, answer), count in table.items() if reference == answer)
    macro_f1 = f1_score(
        truth,
        answers,
        labels=sorted(set(truth)),
        average="macro",
        sample_weight=counts,
        zero_division=0,
    )
    return Accuracy(accuracy=right / sum(counts), macro_f1=float(macro_f1))
