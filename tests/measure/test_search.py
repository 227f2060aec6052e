"""`-c auto`."""

import asyncio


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
