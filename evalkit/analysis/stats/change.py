"""The gate's statistics: did labels change by more than a backend's own noise?

Each side is a list with a row for each item, holding its label in each pass.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean, stdev

from scipy.special import betaincinv, stdtrit

from evalkit.analysis.stats.permutation import Row, noisier_p, shift_p

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class LabelChange:
    items: int  # those that the baseline gave a valid answer
    effect: float
    lower: float
    upper: float
    in_source: float | None = None  # the effect, in the source's mix
    baseline_noise: float | None = None
    candidate_noise: float | None = None
    p_value: float | None = None  # None with one pass a side, where the noise is unknown
    noisier_p_value: float | None = None


def items_needed(tolerance: float) -> int:
    """The fewest items with which no change at all can rule out `tolerance`."""
    return math.floor(math.log(1 - _CONFIDENCE) / math.log1p(-tolerance)) + 1


def valid_part(row: Row) -> Row:
    """An invalid answer among valid ones is a matter of validity, and says nothing of the label."""
    return tuple(label for label in row if label is not None) or row


def label_change(
    baseline: Sequence[Row],
    candidate: Sequence[Row],
    alpha: float,
    weights: Sequence[float] | None = None,
) -> LabelChange:
    """`alpha` is for the lower bound, which can fail the gate and so is shared between pairs."""
    both = [(valid_part(a), valid_part(b)) for a, b in zip(baseline, candidate, strict=True)]
    kept = [number for number, (before, _) in enumerate(both) if before[0] is not None]
    if not (rows := [both[number] for number in kept]):
        return LabelChange(0, 0.0, 0.0, 1.0)
    passes = len(baseline[0]), len(candidate[0])
    noises = [
        [_noise(pair[side]) for pair in rows] if passes[side] > 1 else None for side in (0, 1)
    ]
    known = [noise for noise in noises if noise]
    nothing = [0.0] * len(rows)
    between = [_between(*pair) for pair in rows]
    over_both = _less(between, [fmean(own) for own in zip(*known, strict=True)] or nothing)
    # Less the mean of both sides' noise, a candidate that has become noisy hides its own change.
    over_baseline = _less(between, noises[0] or nothing)
    excess, items = max(sum(over_both), sum(over_baseline), 0.0), len(rows)
    own_weights = weights and [weights[number] for number in kept]
    return LabelChange(
        items=items,
        effect=excess / items,
        lower=float(betaincinv(excess, items - excess + 1, alpha)) if excess > 1e-9 else 0.0,
        upper=max(exact_bound(excess, items), _t_bound(over_baseline)),
        in_source=max(0, *(fmean(one, own_weights) for one in (over_both, over_baseline)))
        if own_weights
        else None,
        baseline_noise=fmean(noises[0]) if noises[0] else None,
        candidate_noise=fmean(noises[1]) if noises[1] else None,
        p_value=shift_p(Counter(rows)) if known else None,
        noisier_p_value=noisier_p(Counter(rows)) if known else None,
    )


def _less(values: list[float], noise: list[float]) -> list[float]:
    return [value - own for value, own in zip(values, noise, strict=True)]


@lru_cache(maxsize=65_536)
def _between(a: Row, b: Row) -> float:
    return sum(x != y for x in a for y in b) / (len(a) * len(b))


def _noise(row: Row) -> float:
    return _between(row, row) * len(row) / max(len(row) - 1, 1)


def exact_bound(count: float, items: int) -> float:
    """Clopper and Pearson's, from above."""
    return float(betaincinv(count + 1, items - count, _CONFIDENCE)) if count < items else 1.0


def _t_bound(values: list[float]) -> float:
    if (items := len(values)) < 2:
        return 1.0
    margin = float(stdtrit(items - 1, _CONFIDENCE)) * stdev(values) / math.sqrt(items)
    return min(fmean(values) + margin, 1.0)
