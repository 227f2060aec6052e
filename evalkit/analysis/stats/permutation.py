"""Permutation tests that reassign each item's passes between the baseline and the candidate."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product

import numpy as np

from evalkit.analysis.stats.agreement import Row

Counts = tuple[int, ...]
# Of one item: its label counts in the baseline, its counts in all, and the baseline's passes.
Statistic = Callable[[Counts, Counts, int], int]

_DRAWS = 20_000
_MOST_SPLITS = 5000


def shift_p(rows: Counter[tuple[Row, Row]]) -> float:
    """Return the p-value for the two sides giving labels in different shares."""
    return _permutation_p(_count_patterns(rows), _squared_gap)


def noisier_p(rows: Counter[tuple[Row, Row]]) -> float:
    """Return the p-value for the candidate's labels varying more between passes.

    `shift_p` cannot detect that.
    """
    return _permutation_p(_count_patterns(rows), _steadier_in_baseline)


def validity_drop_p(baseline: Sequence[Row], candidate: Sequence[Row]) -> float:
    """Return the one-sided p-value for the candidate giving fewer valid answers."""
    counts: Counter[tuple[Counts, Counts]] = Counter()
    for a, b in zip(baseline, candidate, strict=True):
        invalid = a.count(None)
        all_invalid = (a + b).count(None)
        counts[(len(a) - invalid, invalid), (len(a + b) - all_invalid, all_invalid)] += 1
    return _permutation_p(counts, _valid_in_baseline)


def _count_patterns(rows: Counter[tuple[Row, Row]]) -> Counter[tuple[Counts, Counts]]:
    """Count items by their label counts in the baseline and in all, whichever the labels are."""
    counts: Counter[tuple[Counts, Counts]] = Counter()
    for (a, b), items in rows.items():
        pooled = Counter(a + b).most_common()
        counts[tuple(a.count(label) for label, _ in pooled), tuple(n for _, n in pooled)] += items
    return counts


def _squared_gap(baseline: Counts, pooled: Counts, passes: int) -> int:
    """Return the squared gap in label shares, scaled to whole numbers so that ties are exact."""
    return sum(
        (count * sum(pooled) - n * passes) ** 2 for count, n in zip(baseline, pooled, strict=True)
    )


def _steadier_in_baseline(baseline: Counts, pooled: Counts, passes: int) -> int:
    """Return the baseline's sum of squared label counts, minus the candidate's."""
    return sum(count**2 - (n - count) ** 2 for count, n in zip(baseline, pooled, strict=True))


def _valid_in_baseline(baseline: Counts, pooled: Counts, passes: int) -> int:
    """Return the baseline's number of valid answers, from counts of (valid, invalid)."""
    return baseline[0]


@lru_cache(maxsize=4096)
def _null_distribution(
    pooled: Counts, passes: int, statistic: Statistic
) -> tuple[list[int], list[float]]:
    """Return the null distribution of an item's statistic: its values and their probabilities."""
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


def _permutation_p(counts: Counter[tuple[Counts, Counts]], statistic: Statistic) -> float:
    """Return the Monte Carlo p-value of a statistic summed over items, with a fixed seed."""
    observed = sum(
        n * statistic(baseline, pooled, sum(baseline)) for (baseline, pooled), n in counts.items()
    )
    alike: Counter[tuple[Counts, int]] = Counter()
    for (baseline, pooled), items in counts.items():
        alike[pooled, sum(baseline)] += items
    generator = np.random.default_rng(0)
    totals = np.zeros(_DRAWS, dtype=np.int64)
    for (pooled, passes), items in sorted(alike.items()):
        values, chances = _null_distribution(pooled, passes, statistic)
        if len(values) == 1:
            totals += items * values[0]
        else:
            totals += generator.multinomial(items, chances, _DRAWS) @ np.array(values)
    return (1 + int((totals >= observed).sum())) / (1 + _DRAWS)
