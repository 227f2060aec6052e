"""The reported rate, held to that of a plain client with a long queue."""

import random

import pytest
from pytest import approx

from tests.support.helpers import codes, findings
from tests.support.modelled import TEMPLATE, Model, long_queue_rate, race
from tests.support.stored import answer, failure


def drawn_server(seed, *, even=False):
    draw = random.Random(seed)
    lengths = [
        lambda: 1,
        lambda: draw.uniform(0.5, 1.5),
        lambda: min(draw.paretovariate(1.5), 30),
        lambda: 15 if draw.random() < 0.05 else 1,
    ]
    length = lengths[0] if even else draw.choice(lengths)
    model = Model(
        costs_s=[0.4 * length() for _ in range(draw.choice([12, 24, 60, 200]))],
        slots=draw.choice([1, 2, 4, 8, 32, 64]),
        prefix_first=not even and draw.random() < 0.4,
        batch_s=draw.choice([0, 0, 0.5]),
        paces=draw.choice([(1,), (1, 1)] if even else [(1,), (1,), (1, 1), (1, 4), (1, 2, 10)]),
    )
    return model, draw.choice([2, 4, 8, 16, 32, 128])


@pytest.mark.parametrize("seed", range(40))
def test_a_rate_is_near_the_truth_or_covers_it_or_is_flagged(harness, monkeypatch, seed):
    model, concurrency = drawn_server(seed)
    report = race(harness, monkeypatch, model, seed, concurrency=concurrency, repeats=3).report()
    truth, report = long_queue_rate(model, concurrency), report.to_dict()
    (condition,) = report["conditions"]
    low, high = condition["valid_per_s_ci"]
    near = condition["valid_per_s"] == approx(truth, rel=0.05)
    assert near or low <= truth <= high or "unsteady_rate" in codes(report)
    assert condition["valid_per_s"] == approx(truth, rel=0.25)


@pytest.mark.parametrize("seed", range(12))
def test_on_even_servers_it_is_within_one_percent_and_not_flagged(harness, monkeypatch, seed):
    model, concurrency = drawn_server(seed, even=True)
    report = race(harness, monkeypatch, model, seed, concurrency=concurrency).report().to_dict()
    truth = long_queue_rate(model, concurrency)
    assert report["conditions"][0]["valid_per_s"] == approx(truth, rel=0.01)
    assert "unsteady_rate" not in codes(report)


def test_a_scheduler_that_favours_cached_openings_gains_nothing(harness):
    server, panel = (
        harness.simulator(slots=4, prefix_first=True),
        harness.panel(60, template=TEMPLATE),
    )
    run = harness.run(server, panel=panel, concurrency=16, warmup=3, repeats=2)
    assert run.report(max_p95=1).to_dict()["recommendation"] is None
    report = run.report().to_dict()
    assert report["conditions"][0]["valid_per_s"] == approx(10, rel=0.02)
    assert "plain count" in findings(report, "unsteady_rate")[0]["message"]
    assert "unsteady_rate" in report["recommendation"]["caveats"][0]


def test_filler_shares_the_templates_cached_opening(harness):
    server, panel = (
        harness.simulator(slots=4, prefix_first=True),
        harness.panel(60, template=TEMPLATE, text="{}"),
    )
    report = harness.report(server, panel=panel, concurrency=16, warmup=3)
    assert report["conditions"][0]["latency_p50_s"] == approx(1.6, rel=0.05)
    assert "unsteady_rate" not in codes(report)


def test_a_slow_replica_counts_although_quick_ones_could_take_every_item(harness, monkeypatch):
    model = Model([1.0] * 60, slots=64, paces=(1, 4))
    report = race(harness, monkeypatch, model, concurrency=128).report().to_dict()
    assert report["conditions"][0]["valid_per_s"] == approx(64 / 1 + 64 / 4)


def test_one_wave_of_uneven_items_is_flagged(harness, monkeypatch):
    model = Model([6.0] * 3 + [0.4] * 57, slots=64)
    report = race(harness, monkeypatch, model, concurrency=128).report().to_dict()
    assert "unsteady_rate" in codes(report)


def test_a_replica_that_no_item_reached_is_left_out_and_flagged(harness, monkeypatch):
    report = race(harness, monkeypatch, Model([1.0], slots=8, paces=(1, 4)), concurrency=8).report()
    assert report.to_dict()["conditions"][0]["valid_per_s"] == approx(4)
    assert "no timed item" in findings(report.to_dict(), "unsteady_rate")[0]["message"]


def test_one_failure_does_not_end_the_steady_state(fake_runs):
    condition = fake_runs.condition(
        lambda asked: answer() if asked.number else failure(), concurrency=8
    )
    assert condition["rate_basis"] == "steady"
