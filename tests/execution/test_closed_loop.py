"""Rates against servers whose true capacity is known, on a virtual clock."""

import asyncio
from statistics import median

import pytest
from pytest import approx

from tests.support.helpers import codes, number_of
from tests.support.mock import Call


def test_replicas_share_the_slots_and_are_one_fleet(harness):
    quick, slow = harness.mock(), harness.mock(lambda call: Call.answer(call, wait=0.3))
    fleet = {"fleet": {"url": [quick.url, slow.url]}}
    (condition,) = harness.report(backends=fleet, concurrency=4, panel=harness.panel(120))[
        "conditions"
    ]
    assert len(quick.scored) == approx(80, abs=2)
    assert len(slow.scored) == approx(40, abs=2)
    assert condition["valid_per_s"] == approx(2 / 0.2 + 2 / 0.4, rel=0.02)


@pytest.mark.parametrize("slots", [8, 1])
def test_the_steady_rate_is_the_true_capacity(harness, slots):
    server = harness.simulator(slots=slots)
    condition = harness.condition(server, panel=harness.panel(60), concurrency=8, warmup=3)
    assert condition["valid_per_s"] == approx(slots / 0.4, rel=0.001)
    assert condition["client"]["achieved_concurrency"] == approx(8)
    recorded = median(timing["first_token_s"] for timing in server.timings)
    assert condition["ttft_p50_s"] == approx(recorded)


@pytest.mark.parametrize("slots", [8, 1])
def test_answers_of_uneven_length_do_not_bias_the_steady_rate(harness, slots):
    seats = asyncio.Semaphore(slots)

    async def script(call):
        async with seats:
            await call.answer(wait=0.05, write=0.05 + number_of(call) % 6 * 0.02)

    condition = harness.condition(
        harness.mock(script), panel=harness.panel(60), concurrency=8, warmup=3
    )
    assert condition["valid_per_s"] == approx(slots / 0.15, rel=0.03)


def test_the_batch_method_sends_the_panel_alone_and_counts_the_ramp_down(harness):
    server = harness.mock()
    condition = harness.condition(server, panel=harness.panel(60), concurrency=8, method="batch")
    assert len(server.calls) == 60
    assert condition["valid_per_s"] == approx(60 / (8 * 0.2))


def test_more_slots_than_items_still_gives_the_queues_rate(harness):
    condition = harness.condition(harness.simulator(slots=16), concurrency=32, warmup=1)
    assert condition["valid_per_s"] == approx(16 / 0.4, rel=0.03)


def test_a_slot_stuck_on_its_lead_in_is_not_credited(harness):
    async def script(call):
        await call.answer(wait=1000 if call is server.calls[0] else 0.1)

    server = harness.mock(script)
    assert harness.condition(server, concurrency=4)["valid_per_s"] == approx(3 / 0.2)


def test_failing_filler_waits_and_withdraws_the_steady_formula(harness):
    async def script(call):
        await call.answer() if call.scored else call.refuse(400)

    server = harness.mock(script)
    report = harness.report(server, concurrency=8)
    assert len(server.calls) < 60
    assert report["conditions"][0]["rate_basis"] == "wall"
    assert "failures" in codes(report)
