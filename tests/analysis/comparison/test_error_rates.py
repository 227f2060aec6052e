"""The rule's error rates, in a few of the simulations that the benchmarks run."""

from collections import Counter

import pytest

from benchmarks.file_check import changing, noisy, simulated_check, with_a_rare_label
from benchmarks.label_rule import EVEN, MANY_LABELS, SKEWED, World, simulate
from benchmarks.label_shift import gate, job, race, tune, understated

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


@pytest.mark.parametrize(("verb", "draws"), [(race, 100), (gate, 100), (tune, 30), (job, 30)])
def test_a_bound_is_seldom_under_a_shift_that_noise_hides(verb, draws):
    assert understated(verb, 0.12, draws) <= 0.05


def test_an_unchanged_server_with_5_percent_noise_seldom_fails_and_mostly_passes():
    verdicts = Counter(gate(noisy(0.05), seed)[0] for seed in range(100))
    assert (verdicts["fail"] <= 5, verdicts["pass"] > 80) == (True, True)


def passes(file, draws):
    return sum(simulated_check(file, seed)[0].verdict == "pass" for seed in range(draws)) / draws


@pytest.mark.parametrize("rows", [500, 100_000])
def test_a_files_check_seldom_passes_a_change_of_6_percent_and_none_costs_120_requests(rows):
    assert passes(changing(0.06, rows), 30) < 0.05
    found, requests = simulated_check(changing(0, rows), 0)
    assert (found.verdict, requests) == ("pass", 120)


@pytest.mark.parametrize("rows", [4000, 8000])
def test_a_files_check_seldom_passes_the_loss_of_a_label_of_1_percent(rows):
    assert passes(with_a_rare_label(rows, 0.8), 60) <= 0.1
    assert passes(with_a_rare_label(rows, 0), 10) == 1


def test_a_label_that_never_appears_costs_about_300_requests():
    assert simulated_check(with_a_rare_label(8000, 0, share=0), 0)[1] == 321
