"""Rates against servers whose true capacity is known, on a virtual clock."""

import asyncio
from statistics import median

import pytest
from pytest import approx

from tests.support.helpers import LABELS, codes, labelled, number_of


@pytest.mark.parametrize("slots", [8, 1])
def test_the_steady_rate_is_the_true_capacity(lab, slots):
    server = lab.simulator(slots=slots)
    condition = lab.condition(server, panel=lab.panel(60), concurrency=8, warmup=3)
    assert condition["valid_per_s"] == approx(slots / 0.4, rel=0.001)
    assert condition["client"]["achieved_concurrency"] == approx(8)
    recorded = median(timing["first_token_s"] for timing in server.timings)
    assert condition["ttft_p50_s"] == approx(recorded)


@pytest.mark.parametrize("slots", [8, 1])
def test_answers_of_uneven_length_do_not_bias_the_steady_rate(lab, slots):
    seats = asyncio.Semaphore(slots)

    async def script(call):
        async with seats:
            await call.answer(wait=0.05, write=0.05 + number_of(call) % 6 * 0.02)

    condition = lab.condition(lab.mock(script), panel=lab.panel(60), concurrency=8, warmup=3)
    assert condition["valid_per_s"] == approx(slots / 0.15, rel=0.03)


def test_the_batch_method_sends_the_panel_alone_and_counts_the_ramp_down(lab):
    server = lab.mock()
    condition = lab.condition(server, panel=lab.panel(60), concurrency=8, method="batch")
    assert len(server.calls) == 60
    assert condition["valid_per_s"] == approx(60 / (8 * 0.2))


def test_more_slots_than_items_still_gives_the_queues_rate(lab):
    condition = lab.condition(lab.simulator(slots=16), concurrency=32, warmup=1)
    assert condition["valid_per_s"] == approx(16 / 0.4, rel=0.03)


def test_a_slot_stuck_on_its_lead_in_is_not_credited(lab):
    async def script(call):
        await call.answer(wait=1000 if call is server.calls[0] else 0.1)

    server = lab.mock(script)
    assert lab.condition(server, concurrency=4)["valid_per_s"] == approx(3 / 0.2)


def test_failing_filler_waits_and_withdraws_the_steady_formula(lab):
    async def script(call):
        await call.answer() if call.scored else call.refuse(400)

    server = lab.mock(script)
    report = lab.report(server, concurrency=8)
    assert len(server.calls) < 60
    assert report["conditions"][0]["rate_basis"] == "wall"
    assert "failures" in codes(report)


def test_rounds_alternate_and_share_an_order_and_unscored_prompts_are_unique(lab):
    arrivals = []

    def server(name):
        async def script(call):
            arrivals.append((name, call))
            await call.answer()

        return lab.mock(script)

    lab.run(server("a"), server("b"), repeats=3, warmup=3)
    scored = [(name, call.prompt) for name, call in arrivals if call.scored]
    passes = [scored[start : start + 12] for start in range(0, 72, 12)]
    assert [one[0][0] for one in passes] == list("abbaab")
    orders = [tuple(prompt for _, prompt in one) for one in passes]
    assert orders[0::2] == orders[1::2]
    assert len(set(orders)) == 3
    unscored = [call.prompt for _, call in arrivals if not call.scored]
    assert len(set(unscored)) == len(unscored) == 6 * 3


def test_accuracy_counts_every_attempt_and_is_given_by_stratum(lab):
    async def script(call):
        number = number_of(call)
        await call.answer(
            "no" if number == 0 else labelled(LABELS[number % 3 if number < 9 else 0])
        )

    condition = lab.condition(lab.mock(script))
    assert condition["accuracy"] == 9 / 12
    assert condition["macro_f1"] == approx((6 / 9 + 6 / 7 + 6 / 7) / 3)
    assert [one["accuracy"] for one in condition["strata"].values()] == approx([4 / 6, 5 / 6])
    assert condition["confusion"]["positive"] == {"(no valid answer)": 1, "positive": 3}


def test_the_search_stops_where_the_rate_does_and_measures_afresh(lab):
    report = lab.report(lab.simulator(slots=8), concurrency="auto", warmup=1)
    assert [step["concurrency"] for step in report["backends"][0]["search"]] == [1, 2, 4, 8, 16]
    assert [one["concurrency"] for one in report["conditions"]] == [1, 4, 8, 16]
    assert report["scaling"][0]["knee"] == report["recommendation"]["concurrency"] == 8


def test_the_search_stops_at_failures_and_at_its_budget(lab):
    seats = asyncio.Semaphore(4)

    async def script(call):
        if seats.locked():
            return call.refuse(503)
        async with seats:
            return await call.answer()

    report = lab.report(lab.mock(script), concurrency="auto", warmup=1)
    assert report["backends"][0]["search_stopped_by"] == "failures began"
    assert [one["concurrency"] for one in report["conditions"]] == [1, 2, 4]
    hurried = lab.report(lab.simulator(slots=64), concurrency="auto", auto_seconds=7)
    assert hurried["backends"][0]["search_stopped_by"] == "the time budget was spent"


def test_decode_hits_the_length_and_gives_the_published_rates_beside_the_honest_one(lab):
    server = lab.simulator(slots=1, tokens=11, gap_s=0.1, first_token_s=0.5)
    alone, queued = lab.report(server, prompt_tokens=[2000], concurrency=[1, 4])["conditions"]
    assert alone["measured_prompt_tokens"] == approx(2000, rel=0.03)
    assert (alone["ttft_p50_s"], alone["median_gap_tokens_per_s"]) == approx((0.5, 10))
    assert queued["decode_tokens_per_s_per_user"] == approx(11)
    assert queued["decode_tokens_per_s_total"] == approx(44)
    assert queued["output_tokens_per_s"] == approx(11 / 1.5)


def test_decode_repeats_each_fresh_prompt_once_and_withholds_gaps_between_chunks(lab):
    server = lab.mock(lambda call: call.answer(prompt=len(call.prompt.split())), engine="vllm")
    condition = lab.condition(server, prompt_tokens=[300], concurrency=3, repeats=2)
    sent = [(c.prompt, c.body["cache_salt"]) for c in server.calls if c.body["max_tokens"] == 256]
    assert (len(sent), len(set(sent))) == (12, 6)
    assert condition["median_gap_tokens_per_s"] is None


def test_decode_refuses_a_server_that_cuts_prompts(lab):
    cutting = lab.mock(lambda call: call.answer(prompt=min(len(call.prompt.split()), 1024)))
    report = lab.report(lab.simulator(), cutting, prompt_tokens=[4000])
    assert "prompt_truncated" in codes(report)
    assert {one["backend"] for one in report["conditions"]} == {"a"}


def test_decode_keeps_the_lengths_that_fit(lab):
    cutting = lab.mock(lambda call: call.answer(prompt=min(len(call.prompt.split()), 1024)))
    report = lab.report(cutting, prompt_tokens=[500, 4000])
    assert [one["prompt_tokens"] for one in report["conditions"]] == [500]
    assert codes(report) == {"prompt_truncated"}


def test_an_answer_delivered_all_at_once_has_no_decode_rate(lab):
    def buffered(call):
        return call.answer(wait=5, write=0.001, prompt=len(call.prompt.split()), completion=256)

    condition = lab.condition(lab.mock(buffered), prompt_tokens=[200])
    assert condition["decode_tokens_per_s_total"] is None
    assert condition["output_tokens_per_s"] == approx(256 / 5.001)
