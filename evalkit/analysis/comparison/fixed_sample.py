"""Bounds for a sample whose size was fixed beforehand: the panel of a race or a gate."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Literal

from scipy.special import stdtrit

from evalkit.analysis.comparison.disagreement import disagreement, noise, valid_part
from evalkit.analysis.comparison.rule import ALPHA, LabelVerdict
from evalkit.analysis.scoring.mix import Mix, effective_rows
from evalkit.analysis.stats.agreement import Row
from evalkit.analysis.stats.intervals import Interval
from evalkit.analysis.stats.permutation import noisier_p, shift_p
from evalkit.analysis.stats.shares import clopper_pearson_lower, clopper_pearson_upper, tango

_NOISIER_SHARE = 0.1  # of alpha; the rest is for the test of a shift in labels
_LARGEST_PANEL = 100_000


@dataclass(frozen=True, kw_only=True)
class FixedEstimate:
    """A share of the source's rows, estimated from a panel."""

    verdict: LabelVerdict
    share: float
    at_least: float
    at_most: float
    effective_rows: float  # how many random rows of the source the panel is worth
    rows_needed: int | None  # for the bounds to fall on one side of the tolerance, if they do not


@dataclass(frozen=True, kw_only=True)
class FixedChange(FixedEstimate):
    """An estimated change of labels, with the noise and the tests behind its verdict."""

    panel_share: float  # the share of the panel's own items, not weighted
    reference_noise: float | None  # None with one pass, as are the p-values with one a side
    candidate_noise: float | None
    shift_p: float | None
    noisier_p: float | None
    beyond_chance: Literal["shift", "noise"] | None  # the test that found the change


@dataclass(frozen=True)
class FixedSample:
    """A panel, with the number of the source's rows that each of its items stands for.

    A weighted share is bounded as if it came from the panel's `effective_rows` of the source.
    """

    tolerance: float
    weights: Sequence[float] | None = None  # None where the items weigh the same
    largest_absent: float = 0.0  # the source's rows in the largest group that has no item
    alpha: float = ALPHA  # the chance of a false "changed"; "kept" always takes 95% confidence

    @classmethod
    def of(cls, mix: Mix | None, tolerance: float) -> "FixedSample":
        """Describe a panel by its mix. Without one, its items are taken for random rows."""
        return cls(tolerance, mix.weights, mix.largest_absent) if mix else cls(tolerance)

    def label_change(self, pairs: Mapping[int, tuple[Row, Row]]) -> FixedChange:
        """Estimate the share of rows whose labels differ, beyond the reference's noise.

        The upper bound is the larger of two one-sided 95% bounds: Clopper and Pearson's (1934) on
        the excess count, and Student's t over items. Where that is not under the tolerance, the
        labels have changed if a permutation test of the passes says so or, with one pass a side, if
        the lower bound is over the tolerance.
        """
        weights = self._weights_of(pairs)
        valid = {pair: (valid_part(pair[0]), valid_part(pair[1])) for pair in set(pairs.values())}
        rows = [valid[pair] for pair in pairs.values()]
        noises = [
            [noise(pair[side]) for pair in rows] if any(len(p[side]) > 1 for p in valid) else None
            for side in (0, 1)
        ]
        known = [side for side in noises if side]
        between = [disagreement(*pair) for pair in rows]
        over_reference = _minus_noise(between, [side for side in noises[:1] if side])
        # Less the mean of both sides' noise alone, a candidate that has become noisy would hide.
        excesses = over_reference, _minus_noise(between, known)
        share = max(0.0, *(fmean(excess, weights) for excess in excesses))
        size = effective_rows(weights, self.largest_absent)
        t_bound = _t_bound(over_reference, weights)

        def bounds(at_size: float) -> Interval:
            count, shrunk = share * at_size, share + (t_bound - share) * math.sqrt(size / at_size)
            return (
                clopper_pearson_lower(count, at_size, self.alpha),
                max(clopper_pearson_upper(count, at_size, ALPHA), shrunk),
            )

        at_least, at_most = bounds(size)
        p_values = (shift_p(Counter(rows)), noisier_p(Counter(rows))) if known else None
        verdict, beyond_chance = self._verdict(at_least, at_most), None
        if p_values and verdict != "kept":
            beyond_chance = self._significant(*p_values)
            verdict = "changed" if beyond_chance else "undecided"
        return FixedChange(
            verdict=verdict,
            share=share,
            at_least=at_least,
            at_most=at_most,
            effective_rows=size,
            rows_needed=self._rows_needed(size, bounds),
            panel_share=max(0.0, *map(fmean, excesses)),
            reference_noise=fmean(noises[0]) if noises[0] else None,
            candidate_noise=fmean(noises[1]) if noises[1] else None,
            shift_p=p_values[0] if p_values else None,
            noisier_p=p_values[1] if p_values else None,
            beyond_chance=beyond_chance,
        )

    def accuracy_loss(self, losses: Mapping[int, float]) -> FixedEstimate:
        """Estimate the loss in accuracy, with Tango's (1998) interval for a paired difference."""
        weights = self._weights_of(losses)
        size = effective_rows(weights, self.largest_absent)
        z = NormalDist().inv_cdf(1 - self.alpha / 2)
        lost = fmean([max(loss, 0) for loss in losses.values()], weights)
        gained = fmean([max(-loss, 0) for loss in losses.values()], weights)

        def bounds(at_size: float) -> Interval:
            return tango(lost * at_size, gained * at_size, at_size, z)

        at_least, at_most = bounds(size)
        return FixedEstimate(
            verdict=self._verdict(at_least, at_most),
            share=lost - gained,
            at_least=at_least,
            at_most=at_most,
            effective_rows=size,
            rows_needed=self._rows_needed(size, bounds),
        )

    def _weights_of(self, rows: Collection[int]) -> list[float]:
        return [self.weights[row] for row in rows] if self.weights else [1.0] * len(rows)

    def _verdict(self, at_least: float, at_most: float) -> LabelVerdict:
        if at_most < self.tolerance or self.tolerance >= 1:
            return "kept"
        return "changed" if at_least > self.tolerance else "undecided"

    def _significant(self, shift: float, noisier: float) -> Literal["shift", "noise"] | None:
        if shift <= (1 - _NOISIER_SHARE) * self.alpha:
            return "shift"
        return "noise" if noisier <= _NOISIER_SHARE * self.alpha else None

    def _rows_needed(self, size: float, bounds: Callable[[float], Interval]) -> int | None:
        """Find the size, in steps of a tenth, at which a result like this one would decide."""
        if self._verdict(*bounds(size)) != "undecided":
            return None
        needed = math.ceil(size)
        while (needed := max(needed // 10, 10) + needed - needed % 10) <= _LARGEST_PANEL:
            if self._verdict(*bounds(needed)) != "undecided":
                return math.ceil(needed / 10) * 10
        return None


def fewest_rows(tolerance: float) -> int:
    """Return the fewest rows with which no change at all is bounded under `tolerance`."""
    return math.floor(math.log(ALPHA) / math.log1p(-tolerance)) + 1


def _minus_noise(values: list[float], noises: Sequence[list[float]]) -> list[float]:
    """Subtract from each row's value the mean of its `noises`, if there are any."""
    if not noises:
        return values
    return [value - fmean(row) for value, *row in zip(values, *noises, strict=True)]


def _t_bound(values: Sequence[float], weights: Sequence[float]) -> float:
    """Bound a weighted mean from above, with degrees of freedom from Kish's (1965) sample size."""
    total = math.fsum(weights)
    size = total**2 / math.fsum(weight**2 for weight in weights)
    if round(size, 6) < 2:
        return 1.0
    mean = fmean(values, weights)
    squares = math.fsum((w * (value - mean)) ** 2 for value, w in zip(values, weights, strict=True))
    error = math.sqrt(squares * size / (size - 1)) / total
    return min(mean + float(stdtrit(size - 1, 1 - ALPHA)) * error, 1.0)
