"""Confidence intervals for rates and their ratios.

Requests within a pass are correlated, so intervals are computed over passes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, variance
from typing import Literal

Interval = tuple[float, float]
SpeedVerdict = Literal["faster", "slower", "tie", "inconclusive"]

MARGIN = 0.05
_MOST_REPEATS = 50
_WIDEST_LOG = 50.0


def _t_quantile(degrees: float, confidence: float) -> float:
    """Return the two-sided critical value of Student's t distribution."""
    return t_quantile(degrees, (1 + confidence) / 2)


def _log_interval(centre: float, half_width: float) -> Interval:
    """Return the interval around `centre` that has this half-width on the log scale."""
    factor = math.exp(min(half_width, _WIDEST_LOG))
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
    return _log_interval(
        centre, _t_quantile(len(logs) - 1, 0.95) * math.sqrt(variance(logs) / len(logs))
    )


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
        return _verdict(self.interval)


def _verdict(interval: Interval | None) -> SpeedVerdict:
    """Classify the interval of a speed ratio as faster, slower, a tie or inconclusive."""
    if interval is None:
        return "inconclusive"
    low, high = interval
    # The margin is a factor, so that swapping the two sides mirrors the verdict.
    if low > 1 + MARGIN:
        return "faster"
    if high < 1 / (1 + MARGIN):
        return "slower"
    return "tie" if low > 1 / (1 + MARGIN) and high < 1 + MARGIN else "inconclusive"


def ratio_of(
    a: Mapping[int, float], b: Mapping[int, float], *, interleaved: bool, confidence: float = 0.95
) -> Ratio:
    """Return the ratio of `a` to `b`, which are rates by round, with a t interval on their logs.

    The interval is paired where the rounds were interleaved, and Welch's (1947) otherwise.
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
        return _log_interval(value, _t_quantile(degrees, confidence) * math.sqrt(total))

    interval = interval_with([len(side) for side in sides])
    needed = None
    if _verdict(interval) == "inconclusive":
        more = range(min(map(len, sides)) + 1, _MOST_REPEATS + 1)
        settled = (n for n in more if _verdict(interval_with([n] * len(sides))) != "inconclusive")
        needed = next(settled, None)
    return Ratio(value, interval, paired, needed)


def t_quantile(degrees: float, share: float) -> float:
    """Return a quantile of Student's t distribution."""
    from scipy.special import stdtrit  # slow to load

    return float(stdtrit(degrees, share))
