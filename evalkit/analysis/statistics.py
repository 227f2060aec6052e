"""Statistics on plain numbers and labels: rate ratios, intervals, agreement and accuracy.

Requests within a pass are correlated, so intervals of rates are computed over passes.

The label metrics are tested against `sklearn.metrics`, but do not use it. Importing it takes 1.5 s,
and a large report takes 4 s in all. This module is also loaded while requests are timed, so it
imports scipy only inside the functions that need it, and never numpy.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import eq, mul
from statistics import NormalDist, fmean, geometric_mean, stdev, variance
from typing import Literal, TypeVar

import msgspec

from evalkit.task.answers import members_of

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
Interval = tuple[float, float]
SpeedVerdict = Literal["faster", "slower", "tie", "inconclusive"]

MARGIN = 0.05  # two rates within this share of each other are a tie
_MAX_REPEATS = 50
_MAX_LOG_HALF_WIDTH = 50.0

Z_95 = NormalDist().inv_cdf(0.975)
_BISECTION_STEPS = 40

Row = tuple[str | None, ...]  # an item's label in each pass; None is no valid answer
ItemLabels = Sequence[str | None]  # one for each item; None where it has no valid label


def group_by_key(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    """Group the values of (key, value) pairs by key, keeping their order."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


def bisect_upper(holds: Callable[[float], bool], low: float, high: float, steps: int) -> float:
    """Find by bisection where `holds` turns true, and return the upper end of the last bracket.

    `scipy.optimize.brentq` does not fit. Tango's equation can have a second root at `low`, which it
    would return, and the betting bound is computed while requests are sent, without scipy.
    """
    for _ in range(steps):
        middle = (low + high) / 2
        if holds(middle):
            high = middle
        else:
            low = middle
    return high


def quotient(part: float, whole: float | None) -> float | None:
    """Return `part / whole`, or None if `whole` is zero or unknown."""
    return part / whole if whole else None


def _log_interval(centre: float, half_width: float) -> Interval:
    """Return the interval around `centre` that has this half-width on the log scale."""
    factor = math.exp(min(half_width, _MAX_LOG_HALF_WIDTH))
    return centre / factor, centre * factor


def mean_rate(rates: Sequence[float]) -> float:
    """Return the geometric mean of the rates, or their arithmetic mean if one is zero."""
    return geometric_mean(rates) if min(rates) > 0 else fmean(rates)


def log_t_interval(centre: float | None, per_pass: Sequence[float | None]) -> Interval | None:
    """Return a 95% Student's t interval around `centre`, from the logs of the passes' values.

    There is none with a single pass, or if a value is zero or missing.
    """
    logs = [math.log(value) for value in per_pass if value]
    if not centre or len(logs) < max(2, len(per_pass)):
        return None
    error = math.sqrt(variance(logs) / len(logs))
    return _log_interval(centre, t_quantile(len(logs) - 1, 0.975) * error)


@dataclass(frozen=True)
class Ratio:
    """A ratio of two rates, with its interval and the repeats that would make it conclusive."""

    value: float | None
    interval: Interval | None = None
    paired: bool = False
    repeats_needed: int | None = None

    @property
    def verdict(self) -> SpeedVerdict:
        """Where the whole interval lies, relative to a margin of 5% around 1."""
        return _speed_verdict(self.interval)


def _speed_verdict(interval: Interval | None) -> SpeedVerdict:
    """Classify the interval of a speed ratio as faster, slower, a tie or inconclusive."""
    if interval is None:
        return "inconclusive"
    low, high = interval
    # The margin is a factor, so that swapping the two sides mirrors the verdict.
    if low > 1 + MARGIN:
        return "faster"
    if high < 1 / (1 + MARGIN):
        return "slower"
    if low > 1 / (1 + MARGIN) and high < 1 + MARGIN:
        return "tie"
    return "inconclusive"


def ratio_of(
    a: Mapping[int, float], b: Mapping[int, float], *, interleaved: bool, confidence: float = 0.95
) -> Ratio:
    """Return the ratio of `a` to `b`, which are rates by round, with a t interval on their logs.

    It is Student's paired t interval where the rounds were interleaved, and Welch's (1947)
    otherwise.
    """
    below = mean_rate(list(b.values()))
    if not below:
        return Ratio(None)
    value = mean_rate(list(a.values())) / below
    if min(len(a), len(b)) < 2 or min(*a.values(), *b.values()) <= 0:
        return Ratio(value)
    paired = interleaved and a.keys() == b.keys()
    if paired:
        sides = [[math.log(a[number] / b[number]) for number in a]]
    else:
        sides = [[math.log(rate) for rate in side.values()] for side in (a, b)]
    variances = [variance(side) for side in sides]

    def interval_with(counts: Sequence[int]) -> Interval:
        parts = [spread / count for spread, count in zip(variances, counts, strict=True)]
        if (total := sum(parts)) < 1e-30:
            return value, value
        degrees = 1 / sum((p / total) ** 2 / (n - 1) for p, n in zip(parts, counts, strict=True))
        return _log_interval(value, t_quantile(degrees, (1 + confidence) / 2) * math.sqrt(total))

    interval = interval_with([len(side) for side in sides])
    needed = None
    if _speed_verdict(interval) == "inconclusive":
        more = range(min(map(len, sides)) + 1, _MAX_REPEATS + 1)
        settled = (
            n for n in more if _speed_verdict(interval_with([n] * len(sides))) != "inconclusive"
        )
        needed = next(settled, None)
    return Ratio(value, interval, paired, needed)


def t_quantile(degrees: float, share: float) -> float:
    """Return a quantile of Student's t distribution."""
    from scipy.special import stdtrit  # slow to load

    return float(stdtrit(degrees, share))


def wilson(share: float, items: int) -> Interval:
    """Return Wilson's (1927) 95% score interval for a share.

    The share is a mean over passes, so its count may be a fraction, which scipy's `binomtest`
    rejects. Importing `scipy.stats` would also add 0.9 s to every report.
    """
    pull = Z_95**2 / items
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    low = max(centre - margin, 0.0) if share else 0.0
    high = min(centre + margin, 1.0) if share < 1 else 1.0
    return low, high


def clopper_pearson_lower(count: float, items: float, alpha: float) -> float:
    """Return Clopper and Pearson's (1934) one-sided lower bound of a share.

    The counts may be fractions, as in a weighted panel, which scipy's `binomtest` rejects.
    """
    if count > 1e-9:
        return _beta_quantile(count, items - count + 1, alpha)
    return 0.0


def clopper_pearson_upper(count: float, items: float, alpha: float) -> float:
    """Return Clopper and Pearson's (1934) one-sided upper bound of a share."""
    if count < items:
        return _beta_quantile(count + 1, items - count, 1 - alpha)
    return 1.0


def share_over_passes(counts: Sequence[int], size: int) -> Interval:
    """Return a Clopper-Pearson or t interval for a share, from its count in each pass.

    A pass has `size` requests. They wait behind each other, so passes may differ by more than
    chance. Each end is therefore the wider of two one-sided 95% bounds: Clopper-Pearson, and
    Student's t over passes.
    """
    good = sum(counts)
    total = size * len(counts)
    passes = len(counts)
    low = clopper_pearson_lower(good, total, 0.05)
    high = clopper_pearson_upper(good, total, 0.05)
    margin = 0.0
    if passes > 1:
        margin = t_quantile(passes - 1, 0.95) * stdev(counts) / size / passes**0.5
    low = min(low, good / total - margin)
    high = max(high, good / total + margin)
    return max(low, 0.0), min(high, 1.0)


def tango_interval(gains: float, losses: float, items: float, z: float = Z_95) -> Interval:
    """Return Tango's (1998) score interval for a paired difference in shares."""
    return -_tango_upper(losses, gains, items, z), _tango_upper(gains, losses, items, z)


def _tango_upper(gains: float, losses: float, items: float, z: float) -> float:
    """Return the upper end of Tango's interval: the least difference that its test rejects."""

    def is_rejected(gap: float) -> bool:
        b = (2 * items - gains + losses) * gap - gains - losses
        root = math.sqrt(max(b**2 + 8 * items * losses * gap * (1 - gap), 0))
        spread = math.sqrt(max(items * ((root - b) / (2 * items) + gap * (1 - gap)), 0))
        return items * gap - gains + losses >= z * spread

    return bisect_upper(is_rejected, (gains - losses) / items, 1.0, _BISECTION_STEPS)


def _beta_quantile(a: float, b: float, share: float) -> float:
    """Return a quantile of the beta distribution."""
    from scipy.special import betaincinv  # slow to load

    return float(betaincinv(a, b, share))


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


def most_frequent(labels: ItemLabels) -> str | None:
    """Return the most frequent valid label. The earliest wins a tie."""
    return max((label for label in labels if label is not None), key=labels.count, default=None)


def labels_in(answer: str | None, *, is_set: bool) -> list[str]:
    """Return the labels in an answer: a set's members, a single label, or none if it is invalid."""
    if answer is None:
        return []
    return members_of(answer) if is_set else [answer]


def agreement_between(first: ItemLabels, second: ItemLabels) -> Agreement:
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
    return Agreement(
        same=same,
        different=compared - same,
        missing=items - compared,
        kappa=quotient(same * compared - by_chance, compared**2 - by_chance),
    )


def agreement_among(repeats: Sequence[ItemLabels]) -> Agreement | None:
    """Count the items that got the same label in every repeat. An invalid answer never agrees."""
    if len(repeats) < 2:
        return None
    rows = [set(row) for row in zip(*repeats, strict=True)]
    different = sum(len(row - {None}) > 1 for row in rows)
    same = sum(len(row) == 1 and None not in row for row in rows)
    return Agreement(same=same, different=different, missing=len(rows) - same - different)


def label_scores(
    table: Mapping[tuple[str, str | None], int], *, sets: bool = False
) -> dict[str, LabelScore]:
    """Compute each label's precision, recall and F1 from counts of (reference, answer).

    A set counts for each of its members.
    """
    wanted = Counter[str]()
    given = Counter[str]()
    right = Counter[str]()
    for pair, count in table.items():
        truth, said = (set(labels_in(label, is_set=sets)) for label in pair)
        for tally, labels in ((wanted, truth), (given, said), (right, truth & said)):
            tally.update(dict.fromkeys(labels, count))
    return {
        label: LabelScore(
            precision=quotient(right[label], given[label]),
            recall=quotient(right[label], wanted[label]),
            f1=2 * right[label] / (wanted[label] + given[label]),
            references=wanted[label],
            answers=given[label],
        )
        for label in sorted(wanted | given)
    }


def accuracy(table: Mapping[tuple[str, str | None], int], *, sets: bool = False) -> Accuracy:
    """Compute accuracy and macro F1 from counts of (reference, answer). None counts as wrong."""
    right = sum(count for (reference, answer), count in table.items() if reference == answer)
    scores = [score.f1 for score in label_scores(table, sets=sets).values() if score.references]
    macro_f1 = fmean(scores) if scores else None
    return Accuracy(accuracy=right / sum(table.values()), macro_f1=macro_f1)
