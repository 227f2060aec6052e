"""Intervals over passes. Requests in one pass share the machine's mood, so they are not samples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, variance
from typing import Literal

from scipy.special import stdtrit

Interval = tuple[float, float]
SpeedVerdict = Literal["faster", "slower", "tie", "inconclusive"]

MARGIN = 0.05
_MOST_REPEATS = 50
_WIDEST_LOG = 50.0


def _t(degrees: float, confidence: float) -> float:
    return float(stdtrit(degrees, (1 + confidence) / 2))


def _spread(centre: float, half_width: float) -> Interval:
    factor = math.exp(min(half_width, _WIDEST_LOG))
    return centre / factor, centre * factor


def typical(rates: Sequence[float]) -> float:
    """The centre of the interval: the geometric mean, where there is one."""
    return geometric_mean(rates) if min(rates) > 0 else fmean(rates)


def around(centre: float | None, per_pass: Sequence[float | None]) -> Interval | None:
    """A 95% t interval on the logs of the passes' values. One pass, or a zero, gives none."""
    logs = [math.log(value) for value in per_pass if value]
    if not centre or len(logs) < max(2, len(per_pass)):
        return None
    return _spread(centre, _t(len(logs) - 1, 0.95) * math.sqrt(variance(logs) / len(logs)))


@dataclass(frozen=True)
class Ratio:
    value: float | None
    interval: Interval | None = None
    paired: bool = False
    repeats_needed: int | None = None

    @property
    def verdict(self) -> SpeedVerdict:
        return _verdict(self.interval)


def _verdict(interval: Interval | None) -> SpeedVerdict:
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
    """Rates by round, a over b: paired where the rounds were shared, and by Welch otherwise."""
    below = typical(list(b.values()))
    if not below:
        return Ratio(None)
    value = typical(list(a.values())) / below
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
        return _spread(value, _t(degrees, confidence) * math.sqrt(total))

    interval = interval_with([len(side) for side in sides])
    needed = None
    if _verdict(interval) == "inconclusive":
        more = range(min(map(len, sides)) + 1, _MOST_REPEATS + 1)
        settled = (n for n in more if _verdict(interval_with([n] * len(sides))) != "inconclusive")
        needed = next(settled, None)
    return Ratio(value, interval, paired, needed)
