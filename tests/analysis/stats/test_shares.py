"""Intervals for accuracy, and for a paired difference in it."""

import json

import numpy as np
import pytest

from evalkit.analysis.statistics import tango_interval, wilson
from tests.support.helpers import shared_data


def test_wilsons_interval_matches_the_published_examples():
    for case in json.loads(shared_data("reference-statistics.json").read_text())["wilson_95"]:
        assert wilson(case["successes"] / case["n"], case["n"]) == pytest.approx(case["computed"])


@pytest.mark.parametrize("items", [48, 200])
def test_intervals_of_accuracy_cover_the_truth(items):
    generator = np.random.default_rng(1)
    truths = generator.uniform(0.3, 0.97, 4000)
    intervals = (wilson(right / items, items) for right in generator.binomial(items, truths))
    covered = [low <= truth <= high for truth, (low, high) in zip(truths, intervals, strict=True)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize(("gain", "loss"), [(0.01, 0.06), (0.1, 0.1), (0, 0.05), (0.2, 0.05)])
def test_intervals_of_a_paired_difference_cover_the_truth(gain, loss):
    draws = np.random.default_rng(2).multinomial(100, [gain, loss, 1 - gain - loss], 1500)
    intervals = (tango_interval(int(gains), int(losses), 100) for gains, losses, _ in draws)
    assert 0.935 <= np.mean([low <= gain - loss <= high for low, high in intervals]) <= 0.985
