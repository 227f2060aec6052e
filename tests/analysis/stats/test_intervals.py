"""Seeded simulations of the intervals in docs/method.md."""

import numpy as np
import pytest

from evalkit.analysis.statistics import log_t_interval, mean_rate, ratio_of


def drifting(generator, count):
    """Each pass has independent 3% noise, on top of a slow random walk."""
    return generator.normal(0, 0.03, count) + np.cumsum(generator.normal(0, 0.01, count))


def test_intervals_of_rates_cover_the_truth_under_drift():
    generator, covered = np.random.default_rng(1), 0
    for _ in range(3000):
        trend = generator.normal(0, 0.02) * np.array([-1, 0, 1])
        rates = list(5 * np.exp(generator.normal(0, 0.03, 3) + trend))
        low, high = log_t_interval(mean_rate(rates), rates)
        covered += low <= 5 <= high
    assert 0.93 <= covered / 3000 <= 0.98


@pytest.mark.parametrize("interleaved", [True, False])
def test_intervals_of_ratios_cover_the_truth(interleaved):
    generator, covered = np.random.default_rng(2), 0
    for _ in range(1500):
        speed_factor = np.exp(
            drifting(generator, 6) if interleaved else generator.normal(0, 0.03, 6)
        )
        a, b = (
            dict(enumerate(side))
            for side in (1.5 * speed_factor[[0, 3, 4]], speed_factor[[1, 2, 5]])
        )
        low, high = ratio_of(a, b, interleaved=interleaved).interval
        covered += low <= 1.5 <= high
    assert 0.93 <= covered / 1500 <= 0.98


@pytest.mark.parametrize(
    ("rates", "verdict"),
    [
        ([2.0, 2.02, 1.98], "faster"),
        ([0.5, 0.51, 0.49], "slower"),
        ([1.0, 1.001, 0.999], "tie"),
        ([1.1, 1.3, 1.2], "inconclusive"),
        ([2.0], "inconclusive"),
        ([2.0, 0.0, 2.0], "inconclusive"),
    ],
)
def test_verdicts_need_the_whole_interval(rates, verdict):
    ratio = ratio_of(dict(enumerate(rates)), dict.fromkeys(range(3), 1.0), interleaved=True)
    assert ratio.verdict == verdict
    assert ratio.repeats_needed == (5 if rates == [1.1, 1.3, 1.2] else None)
