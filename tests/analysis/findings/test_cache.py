"""Items that were served from a prefix cache."""

import pytest
from pytest import approx

from tests.support.helpers import codes, findings


def caching(reports):
    seen = set()

    async def script(call):
        key = (call.body.get("cache_salt"), call.prompt)
        again = key in seen
        seen.add(key)
        cached = (99 if again else 0) if reports else None
        await call.answer(wait=0.03 if again else 0.3, cached=cached)

    return script


@pytest.mark.parametrize("reports", [True, False])
def test_a_salt_keeps_later_levels_from_being_served_from_cache(harness, reports):
    report = harness.report(
        harness.mock(caching(reports), engine="vllm"), concurrency=[1, 2], warmup=3
    )
    assert [condition["ttft_p50_s"] for condition in report["conditions"]] == approx([0.3, 0.3])
    assert "cache_reuse" not in codes(report)


def test_without_a_preflight_reuse_that_no_count_shows_is_flagged(harness):
    report = harness.report(harness.mock(caching(reports=False)), concurrency=[1, 2])
    assert "first token fell" in findings(report, "cache_reuse")[0]["message"]


def test_counts_that_show_reuse_even_of_marked_copies_are_flagged(harness):
    report = harness.report(harness.mock(lambda call: call.answer(cached=99)))
    assert "own text" in findings(report, "cache_reuse")[0]["message"]


def test_a_cached_rubric_is_reuse_only_where_the_cache_should_be_off(harness):
    server = harness.mock(lambda call: call.answer(cached=40), engine="llamacpp")
    assert "cache_reuse" not in codes(harness.report(server, repeats=2))
    assert "cache_reuse" in codes(harness.report(server, cache="off"))


def test_without_a_preflight_an_uncontrolled_silent_cache_cannot_be_ruled_out(harness):
    assert "cache_reuse" not in codes(harness.report(harness.mock()))
    assert "cache_reuse" in codes(harness.report(harness.mock(), repeats=2))


def test_counts_that_are_always_zero_do_not_hide_a_cache(harness):
    async def script(call):
        await call.answer(wait=0.3 if len(server.calls) <= 12 else 0.03, cached=0)

    server = harness.mock(script)
    assert "cache_reuse" in codes(harness.report(server, repeats=2))
