"""The rule's error rates, in a few of the simulations that `benchmarks/label_rule.py` runs."""

import pytest

from benchmarks.label_rule import EVEN, MANY_LABELS, SKEWED, World, simulate

sizes = pytest.mark.parametrize("items", [60, 200])
sources = pytest.mark.parametrize("source", [EVEN, SKEWED], ids=["even", "skewed"])


@sizes
@sources
@pytest.mark.parametrize("in_commonest", [False, True])
def test_a_change_of_6_percent_is_seldom_confirmed_or_passed(items, source, in_commonest):
    rates = simulate(World(items, source, changed=0.06, in_commonest=in_commonest), 300)
    assert max(rates.confirmed, rates.gate_passes) < 0.05


@sizes
@sources
def test_a_setup_that_is_10_points_less_accurate_is_seldom_confirmed(items, source):
    assert simulate(World(items, source, accuracies=(0.9, 0.8)), 200).confirmed < 0.05


@pytest.mark.parametrize("passes", [1, 3])
def test_many_rare_labels_seldom_raise_a_false_alarm(passes):
    assert simulate(World(231, MANY_LABELS, noise=0.02, passes=passes), 100).gate_fails < 0.05


def test_200_items_confirm_a_small_change_and_catch_a_large_one():
    assert simulate(World(200, changed=0.01), 100).confirmed > 0.9
    assert simulate(World(200, changed=0.1, noise=0.01, passes=3), 50).gate_fails > 0.9


def test_the_default_panel_of_a_skewed_source_can_confirm_what_a_balanced_one_cannot():
    assert simulate(World(200, SKEWED, "default", changed=0.01), 100).confirmed > 0.6
    assert simulate(World(200, SKEWED, "balanced"), 1).confirmed == 0
