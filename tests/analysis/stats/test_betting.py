"""The bound that may be looked at after every row."""

import random
from statistics import median

import pytest

from evalkit.analysis.betting import (
    Observation,
    betting_upper_bound,
    confirmed_after,
    observations_needed,
)

SAME, CHANGED = Observation(0.0), Observation(1.0)


def rows_needed(share, trials):
    draw = random.Random(1).random
    return [
        confirmed_after([Observation(draw() < share) for _ in range(2000)], 0.05, 0.05)
        for _ in range(trials)
    ]


@pytest.mark.parametrize(("share", "rows"), [(0, 80), (0.01, 130), (0.02, 244)])
def test_a_small_change_is_confirmed_soon(share, rows):
    assert median(rows_needed(share, 200)) == pytest.approx(rows, rel=0.2)


def test_a_change_at_the_tolerance_is_seldom_confirmed():
    assert sum(rows is not None for rows in rows_needed(0.05, 300)) <= 21  # 5%, and chance


def test_the_bound_is_the_least_tolerance_that_is_confirmed():
    values = [SAME] * 99 + [CHANGED] + [SAME] * 100
    bound = betting_upper_bound(values, 0.05)
    assert confirmed_after(values, bound, 0.05)
    assert not confirmed_after(values, bound - 0.001, 0.05)


def test_it_says_how_many_more_rows_would_do():
    assert observations_needed([SAME] * 30, 0.05, 0.05) == 50
    assert observations_needed([CHANGED] + [SAME] * 9, 0.05, 0.05) is None
