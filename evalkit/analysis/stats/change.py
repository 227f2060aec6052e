"""The gate's statistics: did labels change by more than a backend's own noise?

Each side is a list with a row for each item, holding its label in each pass. None, an invalid
answer, is a label of its own.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np
from scipy.special import betaincinv

Row = tuple[str | None, ...]
Counts = tuple[int, ...]
# Of one item: its label counts in the baseline, its counts in all, and the baseline's passes.
Statistic = Callable[[Counts, Counts, int], int]

_DRAWS = 20_000
_MOST_SPLITS = 5000


@dataclass(frozen=True)
class LabelChange:
    items: int  # those with a valid answer on at least one side
    effect: float
    lower: float
    upper: float
    baseline_noise: float | None
    candidate_noise: float | None
    p_value: float | None  # None with one pass a side, where the noise is unknown


def items_needed(tolerance: float) -> int:
    """The fewest items with which no change at all can rule out `tolerance`."""
    return math.floor(math.log(0.05) / math.log1p(-tolerance)) + 1


def label_change(baseline: Sequence[Row], candidate: Sequence[Row], alpha: float) -> LabelChange:
    """`alpha` is for the lower bound, which can fail the gate and so is shared between pairs."""
    # Invalid on both sides says nothing about the label, so it is not counted as agreement.
    rows = Counter((a, b) for a, b in zip(baseline, candidate, strict=True) if set(a + b) != {None})
    if not (items := rows.total()):
        return LabelChange(0, 0.0, 0.0, 1.0, None, None, None)
    between = sum(count * _differing(a, b) / (len(a) * len(b)) for (a, b), count in rows.items())
    noises = [_noise(((pair[side], n) for pair, n in rows.items()), items) for side in (0, 1)]
    known = [noise for noise in noises if noise is not None]
    excess = max(between - (items * sum(known) / len(known) if known else 0), 0.0)
    return LabelChange(
        items=items,
        effect=excess / items,
        lower=float(betaincinv(excess, items - excess + 1, alpha)) if excess > 1e-9 else 0.0,
        upper=float(betaincinv(excess + 1, items - excess, 0.95)) if excess < items else 1.0,
        baseline_noise=noises[0],
        candidate_noise=noises[1],
        p_value=_permutation_p(_label_counts(rows), len(baseline[0]), _squared_gap)
        if known
        else None,
    )


def validity_drop_p(baseline: Sequence[Row], candidate: Sequence[Row]) -> float:
    """The same permutation, on valid against invalid. It is one-sided: only a drop counts."""
    counts: Counter[tuple[Counts, Counts]] = Counter()
    for a, b in zip(baseline, candidate, strict=True):
        invalid, all_invalid = a.count(None), (a + b).count(None)
        counts[(len(a) - invalid, invalid), (len(a + b) - all_invalid, all_invalid)] += 1
    return _permutation_p(counts, len(baseline[0]), _valid_in_baseline)


def _differing(a: Row, b: Row) -> int:
    return sum(x != y for x in a for y in b)


def _noise(rows: Iterable[tuple[Row, int]], items: int) -> float | None:
    disagreement = 0.0
    for row, count in rows:
        if len(row) < 2:
            return None
        disagreement += count * _differing(row, row) / (len(row) * (len(row) - 1))
    return disagreement / items


def _label_counts(rows: Counter[tuple[Row, Row]]) -> Counter[tuple[Counts, Counts]]:
    counts: Counter[tuple[Counts, Counts]] = Counter()
    for (a, b), items in rows.items():
        pooled = Counter(a + b).most_common()
        counts[tuple(a.count(label) for label, _ in pooled), tuple(n for _, n in pooled)] += items
    return counts


def _squared_gap(baseline: Counts, pooled: Counts, passes: int) -> int:
    """The squared gap in label shares, scaled to whole numbers so that ties are exact."""
    return sum(
        (own * sum(pooled) - n * passes) ** 2 for own, n in zip(baseline, pooled, strict=True)
    )


def _valid_in_baseline(baseline: Counts, pooled: Counts, passes: int) -> int:
    return baseline[0]


@lru_cache(maxsize=4096)
def _null(pooled: Counts, passes: int, statistic: Statistic) -> tuple[list[int], list[float]]:
    """An item's statistic, and how likely each value is, when any passes may be the baseline."""
    weights: Counter[int] = Counter()
    if math.prod(n + 1 for n in pooled) <= _MOST_SPLITS:
        for split in product(*(range(n + 1) for n in pooled)):
            if sum(split) == passes:
                weights[statistic(split, pooled, passes)] += math.prod(
                    map(math.comb, pooled, split)
                )
    else:
        splits = np.random.default_rng(0).multivariate_hypergeometric(pooled, passes, _MOST_SPLITS)
        weights.update(statistic(tuple(split), pooled, passes) for split in splits.tolist())
    return list(weights), [weight / weights.total() for weight in weights.values()]


def _permutation_p(
    counts: Counter[tuple[Counts, Counts]], passes: int, statistic: Statistic
) -> float:
    observed = sum(n * statistic(own, pooled, passes) for (own, pooled), n in counts.items())
    alike: Counter[Counts] = Counter()
    for (_, pooled), items in counts.items():
        alike[pooled] += items
    generator = np.random.default_rng(0)
    totals = np.zeros(_DRAWS, dtype=np.int64)
    for pooled, items in sorted(alike.items()):
        values, chances = _null(pooled, passes, statistic)
        if len(values) == 1:
            totals += items * values[0]
        else:
            totals += generator.multinomial(items, chances, _DRAWS) @ np.array(values)
    return (1 + int((totals >= observed).sum())) / (1 + _DRAWS)
