"""A betting confidence sequence: an upper bound on a mean that holds however often one looks.

See Waudby-Smith and Ramdas, "Estimating means of bounded random variables by betting" (2024). Each
observation is a bet that the mean is under the tolerance. If it is not, the wealth reaches 1/alpha
with a chance of at most alpha (Ville's inequality).
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from evalkit.analysis.statistics import bisect_upper

_STAKES = (0.25, 0.5, 0.75, 0.95)
_BISECTION_STEPS = 20
_MAX_LOG_WEALTH = 700.0


class Observation(NamedTuple):
    """One value of a weighted mean. The weight scales its bet."""

    value: float  # at most 1
    weight: float = 1.0  # over 0, and at most 1
    # In place of a value: moves of some categories, which sum to 0. The value is then the sum of
    # the moves of a set of categories, and the bound holds for whichever set has the largest mean.
    moves: Mapping[Any, float] | None = None


def _log_wealth(
    observations: Sequence[Observation], tolerance: float, stake: float
) -> Iterator[float]:
    """Yield the log of one stake's wealth after each observation.

    With `moves`, the value lies within ±`reach`. The log of the bet's return is concave, so it is
    above its chord over that range. The chord is linear, and so the worst set of categories is
    found by looking at each category alone.
    """
    log = 0.0
    losses: defaultdict[Any, float] = defaultdict(float)  # to the log, by category
    for value, weight, moves in observations:
        scale = stake * weight / (1 - tolerance)
        if not moves:
            log += math.log1p(scale * (tolerance - value))
        else:
            reach = sum(map(abs, moves.values())) / 2
            worst = math.log1p(scale * (tolerance - reach))
            best = math.log1p(scale * (tolerance + reach))
            log += (worst + best) / 2
            for category, move in moves.items():
                before = losses[category]
                losses[category] += move * (best - worst) / (2 * reach)
                log -= max(losses[category], 0) - max(before, 0)
        yield min(log, _MAX_LOG_WEALTH)


def _wealth(observations: Sequence[Observation], tolerance: float) -> Iterator[float]:
    """Yield the wealth after each observation, as the mean over the stakes."""
    by_stake = (map(math.exp, _log_wealth(observations, tolerance, stake)) for stake in _STAKES)
    return (sum(amounts) / len(_STAKES) for amounts in zip(*by_stake, strict=True))


def confirmed_after(
    observations: Sequence[Observation], tolerance: float, alpha: float
) -> int | None:
    """Return how many observations the betting test took to show a mean under the tolerance.

    Return None if it never did.
    """
    wealth = enumerate(_wealth(observations, tolerance), 1)
    return next((count for count, amount in wealth if amount >= 1 / alpha), None)


def is_share_under(count: int, total: int, share: float, alpha: float) -> bool:
    """Return whether the betting test shows a chance under `share`, from `count` in `total`.

    Only the final wealth counts, so the order of the events does not matter.
    """
    logs = (
        count * math.log1p(-stake) + (total - count) * math.log1p(stake * share / (1 - share))
        for stake in _STAKES
    )
    return fmean(math.exp(min(log, _MAX_LOG_WEALTH)) for log in logs) >= 1 / alpha


def betting_upper_bound(observations: Sequence[Observation], alpha: float) -> float:
    """Return the confidence sequence's upper bound: the least tolerance that it confirms."""

    def is_confirmed(tolerance: float) -> bool:
        return confirmed_after(observations, tolerance, alpha) is not None

    return bisect_upper(is_confirmed, 0.0, 1.0, _BISECTION_STEPS)


def observations_needed(
    observations: Sequence[Observation], tolerance: float, alpha: float, most: int = 20_000
) -> int | None:
    """Return how many more observations like these the betting test needs to confirm the mean.

    Return None if about `most` observations would not be enough.
    """
    sample = list(observations) or [Observation(0.0)]
    total = confirmed_after(sample * (most // len(sample) + 2), tolerance, alpha)
    return total and max(total - len(observations), 0)
