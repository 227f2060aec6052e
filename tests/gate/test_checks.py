"""Seeded simulations of the gate's rules in docs/method.md."""

import numpy as np
import pytest

from evalkit.analysis.fixed_sample import FixedSample, fewest_rows
from evalkit.verbs.gate.result import check_labels, check_speed, check_validity
from tests.support.tables import table


def label_check(before, after, checks=1, exact=False):
    return check_labels(table(before), table(after), FixedSample(0.05), None, checks, exact=exact)


def side(generator, truth, noise, passes=3, invalid=0.0):
    flips = generator.random((len(truth), passes)) < noise
    labels = (truth[:, None] + flips * generator.integers(1, 3, flips.shape)) % 3
    lost = generator.random(flips.shape) < invalid
    return [tuple(row) for row in np.where(lost, None, labels.astype(str)).tolist()]


def gate_fails(generator, items, noise, *, changed=0, pairs=1, invalid=0.0):
    truth = generator.integers(0, 3, items)
    after = (truth + (np.arange(items) < changed)) % 3
    sides = [side(generator, labels, noise, invalid=invalid) for labels in (truth, after)]
    checks = label_check(*sides, pairs), check_validity(*sides, pairs)
    return any(check.verdict == "fail" for check in checks)


@pytest.mark.parametrize("items", [60, 200])
@pytest.mark.parametrize(("noise", "invalid"), [(0.01, 0), (0.02, 0), (0.01, 0.01), (0.1, 0.03)])
def test_the_gate_seldom_raises_a_false_alarm(items, noise, invalid):
    generator = np.random.default_rng(3)
    assert sum(gate_fails(generator, items, noise, invalid=invalid) for _ in range(200)) <= 10


def test_many_conditions_do_not_multiply_false_alarms():
    generator = np.random.default_rng(4)
    gates = ([gate_fails(generator, 60, 0.02, pairs=6) for _ in range(6)] for _ in range(100))
    assert sum(map(any, gates)) <= 5


def test_the_gate_catches_a_change_in_5_percent_of_200_items():
    generator = np.random.default_rng(5)
    assert sum(gate_fails(generator, 200, 0.02, changed=10) for _ in range(200)) >= 190


def test_items_needed_for_each_tolerance():
    assert [fewest_rows(tolerance) for tolerance in (0.05, 0.02, 0.01)] == [59, 149, 299]
    for items, verdict in ((58, "inconclusive"), (59, "pass")):
        rows = [("a",) * 3] * items
        assert label_check(rows, rows).verdict == verdict


@pytest.mark.parametrize(("flips", "verdict"), [(0, "pass"), (4, "inconclusive"), (12, "fail")])
def test_with_one_pass_a_side_only_a_large_change_fails(flips, verdict):
    after = [("b",)] * flips + [("a",)] * (60 - flips)
    assert label_check([("a",)] * 60, after).verdict == verdict


@pytest.mark.parametrize("exact", [True, False])
def test_two_runs_of_invalid_answers_do_not_pass_as_agreement(exact):
    rows = [(None,) * 3] * 200
    assert label_check(rows, rows, exact=exact).verdict == "inconclusive"


def test_scattered_invalid_answers_fail_and_a_rise_in_validity_does_not():
    generator, truth = np.random.default_rng(6), np.zeros(200, int)
    clean, lossy = side(generator, truth, 0), side(generator, truth, 0, invalid=0.05)
    assert check_validity(clean, lossy, 1).verdict == "fail"
    assert check_validity(lossy, clean, 1).verdict == "pass"


@pytest.mark.parametrize(
    ("rates", "verdict"),
    [([0.7, 0.71, 0.69], "fail"), ([1, 1.01, 0.99], "pass"), ([0.8, 1, 0.9], "inconclusive")],
)
def test_speed_is_judged_by_its_interval(rates, verdict):
    assert check_speed({1: 1, 2: 1.01, 3: 0.99}, dict(enumerate(rates)), 0.1, 1).verdict == verdict


@pytest.mark.parametrize(
    ("items", "before", "after", "passing"),
    [
        (60, 0, 0, 1),
        (60, 0.01, 0.01, 0.4),
        (200, 0.02, 0.02, 1),
        (200, 0.05, 0.05, 0.95),
        (200, 0.05, 0, 0),  # all of the noise was a shift away from the one true label
        (200, 0, 0.05, 0),
        (200, 0.02, 0.08, 0.01),
    ],
)
def test_a_candidate_that_has_become_noisy_does_not_pass(items, before, after, passing):
    generator, truth = np.random.default_rng(7), np.zeros(items, int)
    sides = ([side(generator, truth, noise) for noise in (before, after)] for _ in range(200))
    passed = sum(label_check(*both).verdict == "pass" for both in sides)
    assert passed / 200 == pytest.approx(passing, abs=0.11 if 0.1 < passing < 0.9 else 0.03)


@pytest.mark.parametrize("passes", [1, 3])
def test_labels_that_flip_at_random_fail(passes):
    generator, truth = np.random.default_rng(8), np.zeros(200, int)
    for _ in range(20):
        sides = side(generator, truth, 0, passes), side(generator, truth, 0.12)
        check = label_check(*sides)
        assert check.verdict == "fail"
        assert check.share == pytest.approx(0.12, abs=0.05)
