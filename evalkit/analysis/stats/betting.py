"""A bound on a mean that holds whenever one looks: bet against its being the tolerance or more.

Each value is at most 1. Wealth of 1/alpha is reached by luck with a chance of at most alpha.
"""

import math
from collections.abc import Iterator, Sequence

_STAKES = (0.25, 0.5, 0.75, 0.95)
_HALVINGS = 20
_RICHEST = 700.0  # in logs


def _wealth(values: Sequence[float], tolerance: float) -> Iterator[float]:
    """After each value."""
    logs = [0.0] * len(_STAKES)
    for value in values:
        odds = (tolerance - value) / (1 - tolerance)
        logs = [log + math.log1p(stake * odds) for log, stake in zip(logs, _STAKES, strict=True)]
        yield sum(math.exp(min(log, _RICHEST)) for log in logs) / len(logs)


def confirmed_after(values: Sequence[float], tolerance: float, alpha: float) -> int | None:
    """How many values it took to show that their mean is under the tolerance."""
    rich = (n for n, wealth in enumerate(_wealth(values, tolerance), 1) if wealth >= 1 / alpha)
    return next(rich, None)


def at_most(values: Sequence[float], alpha: float) -> float:
    """The least tolerance that the values confirm."""
    low, high = 0.0, 1.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if confirmed_after(values, middle, alpha) else (middle, high)
    return high


def still_needed(values: Sequence[float], tolerance: float, alpha: float) -> int | None:
    """How many more values like these would confirm it, if any number would."""
    sample = list(values) or [0.0]
    total = confirmed_after(sample * (20_000 // len(sample) + 2), tolerance, alpha)
    return total and max(total - len(values), 0)
