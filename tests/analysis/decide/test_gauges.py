"""Why a rate stopped growing, by what the server says of itself."""

import asyncio

import pytest
from pytest import approx

from tests.support.helpers import codes

NAMES = {
    "vllm": ("num_requests_waiting", "kv_cache_usage_perc", "num_preemptions_total"),
    "sglang": ("num_queue_reqs", "token_usage", "num_retracted_requests_total"),
    "llamacpp": ("requests_deferred",),
}


def server_of(harness, engine, *, slots, cache_a_request=0.1, preempts=False):
    seats, state = asyncio.Semaphore(slots), {"in": 0, "preempted": 0}

    async def script(call):
        state["in"] += 1
        state["preempted"] += preempts and state["in"] > slots
        async with seats:
            await call.answer(wait=0.01, write=0.2 * min(state["in"], slots))
        state["in"] -= 1

    def metrics():
        running = min(state["in"], slots)
        values = state["in"] - running, running * cache_a_request, state["preempted"]
        lines = zip(NAMES[engine], values, strict=False)
        return "".join(f'{engine}:{name}{{model="m"}} {value}\n' for name, value in lines)

    listing = {"data": [{"id": "m", "owned_by": engine}]}
    return harness.mock(script, routes={"/v1/models": listing, "/metrics": metrics})


@pytest.mark.parametrize(
    ("engine", "options", "limit", "waiting"),
    [
        ("llamacpp", {"slots": 2}, "slots", 6),
        ("vllm", {"slots": 2}, "slots", 6),
        ("vllm", {"slots": 8}, "compute", 0),
        ("vllm", {"slots": 2, "cache_a_request": 0.48}, "kv_cache", 6),
        ("sglang", {"slots": 2, "preempts": True}, "kv_cache", 6),
    ],
)
def test_the_servers_gauges_say_what_limits_it(harness, engine, options, limit, waiting):
    report = harness.report(
        server_of(harness, engine, **options), concurrency=[2, 8], panel=harness.panel(24)
    )
    top = report["conditions"][1]
    assert report["scaling"][0]["limited_by"] == limit
    assert top["server_waiting"] == approx(waiting, abs=0.3)
    assert (top["kv_cache_peak"] is None) == (engine == "llamacpp")
    assert ("kv_cache_full" in codes(report)) == (limit == "kv_cache")
    assert ("queueing" in codes(report)) == (limit == "slots")


def test_a_server_that_says_nothing_has_no_such_figures(harness):
    report = harness.report(harness.mock(), concurrency=[1, 2])
    top = report["conditions"][1]
    assert top["server_waiting"] is top["kv_cache_peak"] is top["preemptions"] is None
    assert report["scaling"][0]["limited_by"] is None
