"""Forecasts for a source whose mix is not the panel's."""

import asyncio

import pytest
from pytest import approx

from tests.support.helpers import number_of
from tests.support.modelled import TEMPLATE, Model, race

# A twentieth of the source is positive, and those items are the long ones.
ROWS = {"positive": 10, "negative": 95, "neutral": 95}
COSTS_S = [0.04 if number % 3 else 0.4 for number in range(60)]


def choice_for(harness, monkeypatch, model, **settings):
    panel = harness.panel(60, rows=ROWS, template=TEMPLATE)
    run = race(harness, monkeypatch, model, panel=panel, **settings)
    return run.report(queue=500_000).to_dict()["recommendation"]


@pytest.mark.parametrize(
    ("concurrency", "repeats"), [(16, 1), (16, 3), (2, 3), ([1, 16], 3)], ids=str
)
@pytest.mark.parametrize("noise", [0, 0.05])
def test_waiting_is_not_weighted(harness, monkeypatch, concurrency, repeats, noise):
    model = Model(COSTS_S, slots=2, noise=noise)
    choice = choice_for(harness, monkeypatch, model, concurrency=concurrency, repeats=repeats)
    assert choice["queue_hours"] == approx(500_000 * 0.058 / 2 / 3600, rel=0.05)


def test_where_waiting_cannot_be_told_apart_the_forecast_is_withheld(harness, monkeypatch):
    model = Model(COSTS_S, slots=2, prefix_first=True)
    choice = choice_for(harness, monkeypatch, model, concurrency=16, repeats=3)
    assert choice["queue_hours"] is None
    assert choice["queue_withheld"] is True
    assert "Race concurrency 1 too" in " ".join(choice["caveats"])
    again = choice_for(harness, monkeypatch, model, concurrency=[1, 16], repeats=3)
    assert again["queue_hours"] == approx(500_000 * 0.058 / 2 / 3600, rel=0.1)


@pytest.mark.parametrize("concurrency", [1, 8])
def test_with_a_queue_the_choice_is_by_the_forecast(harness, concurrency):
    def server(short_s, long_s):
        seats = asyncio.Semaphore(2)

        async def script(call):
            async with seats:
                await call.answer(wait=short_s if number_of(call) % 3 else long_s, write=0)

        return harness.mock(script)

    panel = harness.panel(30, rows=ROWS)
    run = harness.run(
        server(0.1, 0.7), server(0.25, 0.3), panel=panel, concurrency=concurrency, warmup=1
    )
    assert run.report().to_dict()["recommendation"]["backend"] == "b"
    choice = run.report(queue=1000).to_dict()["recommendation"]
    assert choice["backend"] == "a"
    assert choice["runner_up"]["ratio"] == approx(0.2525 / 0.13, rel=0.05)
