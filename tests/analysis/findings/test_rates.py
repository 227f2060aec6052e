"""Rates that change from pass to pass."""

import pytest

from tests.support.helpers import codes, findings
from tests.support.stored import answer


def passes_at(fake_runs, *rates):
    return fake_runs.report(
        lambda asked: answer(seconds=1 / rates[asked.round - 1]), repeats=len(rates)
    )


def test_a_falling_rate_is_named_and_doubts_the_recommendation(fake_runs):
    report = passes_at(fake_runs, 9.8, 7.0, 4.9)
    assert "from 9.80 to 4.90" in findings(report, "drift")[0]["message"]
    assert "drift" in report["recommendation"]["caveats"][0]


@pytest.mark.parametrize("rates", [(5, 7, 9), (9.8, 9.8, 4.9), (9, 6), (9, 9.2, 8, 7, 6, 6.1)])
def test_any_steady_rise_or_fall_is_drift(fake_runs, rates):
    assert "drift" in codes(passes_at(fake_runs, *rates))


@pytest.mark.parametrize("rates", [(10, 9.5, 9), (7, 4.9, 9.8), (9.8, 4.9, 9.8), (5,)])
def test_noise_is_left_to_the_interval(fake_runs, rates):
    assert "drift" not in codes(passes_at(fake_runs, *rates))
