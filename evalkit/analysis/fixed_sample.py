"""Bounds and permutation tests for a sample whose size was fixed beforehand, such as a panel."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from statistics import NormalDist, fmean

import numpy as np

from evalkit.analysis.answers import disagreement, noise, valid_part
from evalkit.analysis.backends import effective_rows, source_mix
from evalkit.analysis.compare import (
    ALPHA,
    Comparison,
    Moves,
    Verdict,
    shift_by_row,
    sum_moves,
    total_variation,
)
from evalkit.analysis.statistics import (
    Interval,
    Row,
    clopper_pearson_lower,
    clopper_pearson_upper,
    t_quantile,
    tango_interval,
)
from evalkit.data.panel import LoadedPanel

Counts = tuple[int, ...]
# Of one item: its label counts in the baseline, its counts in all, and the baseline's passes.
Statistic = Callable[[Counts, Counts, int], int]

_PERMUTATION_DRAWS = 20_000
_MAX_EXACT_SPLITS = 5000

_NOISE_TEST_ALPHA_SHARE = 0.1  # of alpha; the rest is for the test of a shift in labels
_MAX_PANEL_ROWS = 100_000


def validity_drop_p(baseline: Sequence[Row], candidate: Sequence[Row]) -> float:
    """Return the p-value of a one-sided permutation test for fewer valid candidate answers."""
    counts: Counter[tuple[Counts, Counts]] = Counter()
    for a, b in zip(baseline, candidate, strict=True):
        invalid = a.count(None)
        all_invalid = (a + b).count(None)
        counts[(len(a) - invalid, invalid), (len(a + b) - all_invalid, all_invalid)] += 1
    return _permutation_p(counts, _valid_in_baseline)


def _count_patterns(rows: Counter[tuple[Row, Row]]) -> Counter[tuple[Counts, Counts]]:
    """Group items by their label counts, in the baseline and in both sides together.

    The labels' names are ignored, so that the permutation test handles each pattern once.
    """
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
    """Return the values and probabilities of an item's statistic when its passes are permuted.

    This is the multivariate hypergeometric distribution: exact, or sampled if there are many
    splits.
    """
    weights: Counter[int] = Counter()
    if math.prod(n + 1 for n in pooled) <= _MAX_EXACT_SPLITS:
        for split in product(*(range(n + 1) for n in pooled)):
            if sum(split) == passes:
                weights[statistic(split, pooled, passes)] += math.prod(
                    map(math.comb, pooled, split)
                )
    else:
        splits = np.random.default_rng(0).multivariate_hypergeometric(
            pooled, passes, _MAX_EXACT_SPLITS
        )
        weights.update(statistic(tuple(split), pooled, passes) for split in splits.tolist())
    return list(weights), [weight / weights.total() for weight in weights.values()]


def _permutation_p(counts: Counter[tuple[Counts, Counts]], statistic: Statistic) -> float:
    """Return the p-value of a Monte Carlo permutation test, with a fixed seed.

    Passes are permuted within each item, and the statistic is summed over the items.
    """
    observed = sum(
        n * statistic(baseline, pooled, sum(baseline)) for (baseline, pooled), n in counts.items()
    )
    alike: Counter[tuple[Counts, int]] = Counter()
    for (baseline, pooled), items in counts.items():
        alike[pooled, sum(baseline)] += items
    generator = np.random.default_rng(0)
    totals = np.zeros(_PERMUTATION_DRAWS, dtype=np.int64)
    for (pooled, passes), items in sorted(alike.items()):
        values, chances = _null_distribution(pooled, passes, statistic)
        if len(values) == 1:
            totals += items * values[0]
        else:
            totals += generator.multinomial(items, chances, _PERMUTATION_DRAWS) @ np.array(values)
    return (1 + int((totals >= observed).sum())) / (1 + _PERMUTATION_DRAWS)


@dataclass(frozen=True)
class FixedSample:
    """A panel, with the number of the source's rows that each of its items stands for.

    A weighted share is bounded as if it came from the panel's `effective_rows` of the source.
    """

    tolerance: float
    weights: Mapping[str, float] | None = None  # by id; None where the items weigh the same
    largest_absent: float = 0.0  # the source's rows in the largest group that has no item
    alpha: float = ALPHA  # the chance of a false "fail"; a pass always takes 95% confidence
    is_census = False

    @classmethod
    def of(cls, panel: LoadedPanel | None, tolerance: float) -> "FixedSample":
        """Describe a panel by its source's mix. Without that, its items count as random rows."""
        if panel is None or (mix := source_mix(panel)) is None:
            return cls(tolerance)
        ids = sorted(item.id for item in panel.items)
        return cls(tolerance, dict(zip(ids, mix.weights, strict=True)), mix.largest_absent)

    def bound_change(self, found: Comparison, moves: Sequence[Mapping[str, Moves]]) -> Comparison:
        """Estimate the share of rows whose labels differ, beyond the reference's noise.

        The upper bound is the largest of three one-sided 95% bounds: Clopper and Pearson's (1934)
        on the excess count, Student's t over items, and that of the shift in label shares. Where
        it is not under the tolerance, the labels have changed if a permutation test of the passes
        says so or, with one pass a side, if the lower bound is over the tolerance.
        """
        weights = self._weights_of(found.pairs)
        rows = [(valid_part(before), valid_part(after)) for before, after in found.pairs.values()]
        between = [disagreement(*pair) for pair in rows]
        noises = []  # by row, of each side that has repeats
        if found.reference_noise is not None:
            noises.append([noise(before) for before, _ in rows])
        over_reference = _minus_noise(between, noises)
        if found.candidate_noise is not None:
            noises.append([noise(after) for _, after in rows])
        # Subtracting only the mean of both sides' noise would hide a candidate that became noisy.
        excesses = over_reference, _minus_noise(between, noises)
        parts = map(shift_by_row, moves)
        shifts = [[of_field.get(row, 0.0) for row in found.pairs] for of_field in parts]
        share = max(0.0, *(fmean(values, weights) for values in [*excesses, *shifts]))
        size = effective_rows(weights, self.largest_absent)
        by_id = dict(zip(found.pairs, weights, strict=True))
        shift_bounds = [_shift_bound(of_field, by_id) for of_field in moves]
        t_bound = max([_t_bound(over_reference, weights), *shift_bounds])

        def bounds(at_size: float) -> Interval:
            count = share * at_size
            shrunk = share + (t_bound - share) * math.sqrt(size / at_size)
            return (
                clopper_pearson_lower(count, at_size, self.alpha),
                max(clopper_pearson_upper(count, at_size, ALPHA), shrunk),
            )

        found = replace(
            found,
            share=share,
            unweighted_share=max(0.0, *map(fmean, [*excesses, *shifts])),
        )
        if shifts:
            found = replace(found, shift=max(0.0, *(fmean(values, weights) for values in shifts)))
        found = self._with_bounds(found, size, bounds)
        if not noises:
            return found
        return self._with_tests(found, Counter(rows))

    def bound_loss(self, found: Comparison, losses: Mapping[str, float]) -> Comparison:
        """Estimate the loss in accuracy, with Tango's (1998) interval for a paired difference."""
        weights = self._weights_of(losses)
        z = NormalDist().inv_cdf(1 - self.alpha / 2)
        lost = fmean([max(loss, 0) for loss in losses.values()], weights)
        gained = fmean([max(-loss, 0) for loss in losses.values()], weights)
        return self._with_bounds(
            replace(found, share=lost - gained, unweighted_share=fmean(losses.values())),
            effective_rows(weights, self.largest_absent),
            lambda size: tango_interval(lost * size, gained * size, size, z),
        )

    def _weights_of(self, rows: Collection[str]) -> list[float]:
        if not self.weights:
            return [1.0] * len(rows)
        return [self.weights[row] for row in rows]

    def _with_bounds(
        self, found: Comparison, size: float, bounds: Callable[[float], Interval]
    ) -> Comparison:
        """Add the verdict of `bounds`, which gives the interval for a sample of any size."""
        at_least, at_most = bounds(size)
        return replace(
            found,
            verdict=self._verdict(at_least, at_most),
            at_least=at_least,
            effective_rows=size,
            is_weighted=bool(self.weights),
            find_bound=lambda: at_most,
            find_rows_needed=lambda: self._rows_needed(size, bounds),
        )

    def _with_tests(self, found: Comparison, rows: Counter[tuple[Row, Row]]) -> Comparison:
        """Add two permutation tests of the passes, which decide between a change and chance.

        One tests whether the two sides give labels in different shares. The other tests whether the
        candidate's labels vary more between passes, which the first cannot detect.
        """
        patterns = _count_patterns(rows)
        shift = _permutation_p(patterns, _squared_gap)
        noisier = _permutation_p(patterns, _steadier_in_baseline)
        found = replace(found, p_value=shift, noisier_p_value=noisier)
        if found.verdict == "pass":
            return found
        if shift <= (1 - _NOISE_TEST_ALPHA_SHARE) * self.alpha:
            return replace(found, verdict="fail", beyond_chance="shift")
        if noisier <= _NOISE_TEST_ALPHA_SHARE * self.alpha:
            return replace(found, verdict="fail", beyond_chance="noise")
        return replace(found, verdict="inconclusive")

    def _verdict(self, at_least: float, at_most: float) -> Verdict:
        """Pass if the whole interval is under the tolerance, and fail if it is all over it."""
        if at_most < self.tolerance or self.tolerance >= 1:
            return "pass"
        if at_least > self.tolerance:
            return "fail"
        return "inconclusive"

    def _rows_needed(self, size: float, bounds: Callable[[float], Interval]) -> int | None:
        """Return the size at which the same result would decide, trying steps of about 10%."""
        if self._verdict(*bounds(size)) != "inconclusive":
            return None
        needed = math.ceil(size)
        while (needed := max(needed // 10, 10) + needed - needed % 10) <= _MAX_PANEL_ROWS:
            if self._verdict(*bounds(needed)) != "inconclusive":
                return math.ceil(needed / 10) * 10
        return None


def fewest_rows(tolerance: float) -> int:
    """Return the fewest unchanged rows whose Clopper-Pearson upper bound is under `tolerance`."""
    return math.floor(math.log(ALPHA) / math.log1p(-max(tolerance, 1e-12))) + 1


def _minus_noise(values: list[float], noises: Sequence[list[float]]) -> list[float]:
    """Subtract from each row's value the mean of its `noises`, if there are any."""
    if not noises:
        return values
    return [value - fmean(row) for value, *row in zip(values, *noises, strict=True)]


def _t_bound(values: Sequence[float], weights: Sequence[float]) -> float:
    """Return the one-sided 95% Student's t upper bound of a weighted mean."""
    mean = fmean(values, weights)
    squares = math.fsum((w * (value - mean)) ** 2 for value, w in zip(values, weights, strict=True))
    return _add_t_margin(mean, squares, weights)


def _shift_bound(moves: Mapping[str, Moves], weights: Mapping[str, float]) -> float:
    """Return a one-sided 95% t bound on the total variation between the sides' label shares.

    The total variation is the net move out of some set of labels. The observed one is at least that
    set's, and no row moves further out of a set than its own total variation. As in a score
    interval, the variance is that at the bound, which has more moves than were seen.
    """
    if not moves:
        return 0.0
    observed = total_variation(sum_moves((weights[row], of_row) for row, of_row in moves.items()))
    sizes = [weights[row] * total_variation(of_row) for row, of_row in moves.items()]
    squares = math.fsum(size**2 for size in sizes)
    further = NormalDist().inv_cdf(ALPHA) ** 2 * squares / math.fsum(sizes) / 2
    mean = (observed + further) / math.fsum(weights.values())
    return _add_t_margin(mean, squares, weights.values())


def _add_t_margin(mean: float, squares: float, weights: Collection[float]) -> float:
    """Add a one-sided Student's t margin to a mean, with Kish's (1965) effective sample size.

    `squares` is the sum of the squared weighted deviations.
    """
    total = math.fsum(weights)
    size = total**2 / math.fsum(weight**2 for weight in weights)
    if round(size, 6) < 2:
        return 1.0
    error = math.sqrt(squares * size / (size - 1)) / total
    return min(mean + t_quantile(size - 1, 1 - ALPHA) * error, 1.0)
