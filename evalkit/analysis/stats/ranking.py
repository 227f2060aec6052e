"""How well a score ranks wrong answers below right ones."""

import math
from collections.abc import Sequence

import numpy as np

from evalkit.analysis.stats.intervals import Interval
from evalkit.analysis.stats.shares import Z_95


def area_under_roc(right: Sequence[float], wrong: Sequence[float]) -> tuple[float, Interval]:
    """Return the chance that a right answer scores above a wrong one, with a 95% interval.

    Ties count half. The interval is method 5 of Newcombe, "Confidence intervals for an effect size
    measure based on the Mann-Whitney statistic. Part 2" (2006), which holds up near 0 and 1.
    """
    from scipy.optimize import brentq

    below = np.sort(wrong)
    wins = np.searchsorted(below, right, "left") + np.searchsorted(below, right, "right")
    pairs = len(right) * len(wrong)
    others = (len(right) + len(wrong)) / 2 - 1
    area = float(wins.sum()) / 2 / pairs

    def beyond_the_margin(true: float) -> float:
        spread = 1 + others * ((1 - true) / (2 - true) + true / (1 + true))
        return abs(area - true) - Z_95 * math.sqrt(true * (1 - true) * spread / pairs)

    inner = min(max(area, 1e-12), 1 - 1e-12)
    low, high = (end if end == area else brentq(beyond_the_margin, end, inner) for end in (0, 1))
    return area, (float(low), float(high))


def errors_found(
    right: Sequence[float], wrong: Sequence[float], shares: Sequence[float]
) -> list[float]:
    """Return how many wrong answers are among each share of all answers that scores lowest.

    Equal scores are taken in a random order, so the count is an expected one.
    """
    scores, counts = np.unique([*right, *wrong], return_counts=True)
    reviewed = np.cumsum(counts)
    found = np.searchsorted(np.sort(wrong), scores, "right")
    wanted = np.multiply(shares, reviewed[-1])
    return [float(count) for count in np.interp(wanted, [0, *reviewed], [0, *found])]
