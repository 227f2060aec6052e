"""Gateways that answer from another model, or from a store of old answers."""

import asyncio

import pytest
from pytest import approx

from tests.support.helpers import codes, findings
from tests.support.stored import answer


def falling_back(names):
    seats = asyncio.Semaphore(4)

    async def script(call):
        if seats.locked():
            return await call.answer(wait=0.01, write=0.01, says={"model": "tiny"})
        async with seats:
            return await call.answer(says={"model": names})

    return script


@pytest.mark.parametrize("model", ["m", "what-the-alias-stands-for"])
def test_another_models_answers_are_named_and_not_credited(harness, model):
    server = harness.mock(falling_back(model))
    report = harness.report(server, concurrency=[4, 16], warmup=1, panel=harness.panel(60))
    assert max(condition["valid_per_s"] for condition in report["conditions"]) == approx(
        20, rel=0.02
    )
    assert "tiny gave" in findings(report, "other_model")[0]["message"]
    assert report["recommendation"]["concurrency"] == 4


def test_the_search_ends_where_another_model_takes_over(harness):
    report = harness.report(harness.mock(falling_back("m")), concurrency="auto", warmup=1)
    assert [condition["concurrency"] for condition in report["conditions"]] == [1, 2, 4]


def test_deployments_of_one_model_are_not_another(fake_runs):
    names = ["m", "azure/M", "m-2026-08-06", "m:latest", ""]
    report = fake_runs.report(lambda asked: answer(model=names[asked.number % 5]))
    assert report["conditions"][0]["valid"] == 12


def replaying(sign):
    stored = {}

    async def script(call):
        hit = call.prompt in stored
        first_id = stored.setdefault(call.prompt, f"reply-{len(stored)}")
        if hit and sign == "headers":
            call.headers = {"X-Cache": "Hit from gateway"}
        times = {"wait": 0.002, "write": 0} if hit and sign == "fast" else {}
        await call.answer(says={"id": first_id if sign == "ids" else "same"}, **times)

    return script


@pytest.mark.parametrize("sign", ["headers", "ids", "fast"])
def test_replayed_answers_are_found_and_never_recommended(harness, sign):
    report = harness.report(harness.mock(replaying(sign)), concurrency=[1, 4], warmup=3)
    (found,) = findings(report, "replayed_answers")
    assert sign in found["message"]
    assert [condition["concurrency"] for condition in found["conditions"]] == [4]
    assert report["recommendation"]["concurrency"] == 1


def test_a_prefix_cache_is_no_replay(harness):
    seen = set()

    async def script(call):
        await call.answer(wait=0.01 if call.prompt in seen else 2)
        seen.add(call.prompt)

    assert "replayed_answers" not in codes(
        harness.report(harness.mock(script), repeats=2, warmup=3)
    )
