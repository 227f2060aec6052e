"""Intervals for shares of items. Items, not answers, are the unit: repeats add no evidence."""

import math
from collections.abc import Sequence
from statistics import NormalDist, stdev

from evalkit.analysis.stats.intervals import Interval, t_quantile

Z_95 = NormalDist().inv_cdf(0.975)
_HALVINGS = 40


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
    return _beta_quantile(count, items - count + 1, alpha) if count > 1e-9 else 0.0


def clopper_pearson_upper(count: float, items: float, alpha: float) -> float:
    """Return the upper bound that corresponds to `clopper_pearson_lower`."""
    return _beta_quantile(count + 1, items - count, 1 - alpha) if count < items else 1.0


def share_over_passes(counts: Sequence[int], size: int) -> Interval:
    """Return an interval for a share of requests, from its count in each pass of `size` requests.

    Requests wait behind each other, so passes may differ by more than chance. Each end is therefore
    the wider of two one-sided 95% bounds: Clopper-Pearson, and Student's t over passes.
    """
    good = sum(counts)
    total = size * len(counts)
    passes = len(counts)
    low = clopper_pearson_lower(good, total, 0.05)
    high = clopper_pearson_upper(good, total, 0.05)
    margin = t_quantile(passes - 1, 0.95) * stdev(counts) / size / passes**0.5 if passes > 1 else 0
    return max(min(low, good / total - margin), 0.0), min(max(high, good / total + margin), 1.0)


def tango(gains: float, losses: float, items: float, z: float = Z_95) -> Interval:
    """Return Tango's (1998) score interval for a paired difference in shares."""
    return -_upper(losses, gains, items, z), _upper(gains, losses, items, z)


def _upper(gains: float, losses: float, items: float, z: float) -> float:
    """Find the upper end of Tango's interval by bisection."""
    low = (gains - losses) / items
    high = 1.0
    for _ in range(_HALVINGS):
        gap = (low + high) / 2
        b = (2 * items - gains + losses) * gap - gains - losses
        root = math.sqrt(max(b**2 + 8 * items * losses * gap * (1 - gap), 0))
        spread = math.sqrt(max(items * ((root - b) / (2 * items) + gap * (1 - gap)), 0))
        low, high = (gap, high) if items * gap - gains + losses < z * spread else (low, gap)
    return high


def _beta_quantile(a: float, b: float, share: float) -> float:
    from scipy.special import betaincinv  # slow to load

    return float(betaincinv(a, b, share))
