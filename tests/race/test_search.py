"""`-c auto`."""

import asyncio
import random
from itertools import count

import pytest
from pytest import approx

from tests.support.modelled import Model, race


def test_the_search_stops_where_the_rate_does_and_measures_afresh(harness):
    report = harness.report(harness.simulator(slots=8), concurrency="auto", warmup=1)
    assert [step["concurrency"] for step in report["backends"][0]["search"]] == [1, 2, 4, 8, 16, 32]
    assert [row["concurrency"] for row in report["conditions"]] == [1, 4, 8, 16]
    assert report["scaling"][0]["knee"] == report["recommendation"]["concurrency"] == 8


def test_the_search_stops_at_failures_and_at_its_budget(harness):
    seats = asyncio.Semaphore(4)

    async def script(call):
        if seats.locked():
            return call.refuse(503)
        async with seats:
            return await call.answer()

    report = harness.report(harness.mock(script), concurrency="auto", warmup=1)
    assert report["backends"][0]["search_stopped_by"] == "failures began"
    assert [row["concurrency"] for row in report["conditions"]] == [1, 2, 4]
    hurried = harness.report(harness.simulator(slots=64), concurrency="auto", auto_seconds=7)
    assert hurried["backends"][0]["search_stopped_by"] == "the time budget was spent"


@pytest.mark.parametrize("unlucky", [{3}, {9}, {14}, {40}, set(range(12, 20))], ids=str)
def test_a_failure_or_a_bad_moment_does_not_end_the_search(harness, unlucky):
    seats, calls = asyncio.Semaphore(32), count()

    async def script(call):
        if next(calls) in unlucky:
            return call.refuse(503)
        async with seats:
            return await call.answer()

    choice = harness.run(harness.mock(script), concurrency="auto", warmup=1).report().conditions
    assert choice["valid_per_s"].max() == approx(160, rel=0.01)
    assert 32 in choice["concurrency"].tolist()


@pytest.mark.parametrize(("seed", "times"), [(0, 15), (1, 15), (2, 15), (3, 200)])
def test_a_few_long_answers_do_not_end_the_search(harness, monkeypatch, seed, times):
    model = Model([0.2 * times] + [0.2] * 49, slots=64)
    run = race(harness, monkeypatch, model, seed, concurrency="auto", auto_seconds=3000)
    assert run.conditions["concurrency"].max() >= 64


def test_one_flat_step_does_not_end_the_search(harness):
    server = harness.simulator(slots=16, slowdown={3: 2})
    report = harness.report(server, concurrency="auto", warmup=1)
    assert [row["concurrency"] for row in report["conditions"]] == [1, 8, 16, 32]
    assert report["backends"][0]["search_stopped_by"] == "the rate stopped growing"


def noisy_server(seed):
    draw = random.Random(seed)
    costs_s = [0.3 * draw.lognormvariate(0, 0.3) for _ in range(60)]
    return Model(
        costs_s, draw.choice([1, 2, 3, 4, 6, 8, 12, 16, 24, 32]), noise=0.2, failing_share=0.01
    )


def test_on_noisy_servers_the_search_ends_near_the_best_rate(harness, monkeypatch):
    near = 0
    for seed in range(40):
        model = noisy_server(seed)
        run = race(harness, monkeypatch, model, seed, concurrency="auto")
        chosen = run.report(min_valid=0).to_dict()["recommendation"]["concurrency"]
        near += chosen >= 0.9 * model.slots  # its rate grows in step until the slots are full
    assert near >= 0.95 * 40
