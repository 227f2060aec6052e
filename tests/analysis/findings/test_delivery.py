"""Proxies that buffer, and Ollama's account of a request."""

import asyncio

import pytest
from pytest import approx

from tests.support.helpers import codes, findings, number_of
from tests.support.mock import DONE, GOOD, delta, ndjson, usage

PIECES = [delta(content=GOOD[n : n + 4]) for n in range(0, len(GOOD), 4)]


def test_a_buffered_stream_is_named_and_blamed_for_no_queue(harness):
    running = []

    async def script(call):  # saturated: answers share the machine, and none waits
        running.append(call)
        await asyncio.sleep(0.01)
        await asyncio.sleep(0.5 * len(running))
        running.remove(call)
        await call.send(b"".join([*PIECES, delta("stop"), usage(), DONE]))

    report = harness.report(harness.mock(script), concurrency=[1, 4])
    assert [condition["ttft_p50_s"] for condition in report["conditions"]] == [None, None]
    assert report["conditions"][0]["latency_p50_s"] == approx(0.51)
    assert "buffered_stream" in codes(report)
    assert "queueing" not in codes(report)


def test_a_fast_stream_and_a_one_token_answer_are_not_buffered(harness):
    paced = [part for piece in PIECES for part in (piece, 0.002)]
    for parts in ([*paced, delta("stop"), usage()], [delta("stop", content=GOOD), usage(9, 1)]):
        server = harness.mock(lambda call, parts=parts: call.send(2, *parts, DONE))
        assert harness.condition(server)["ttft_p50_s"] == approx(2)


def ollama_saying(harness, counts):
    def script(call):
        text = '{"zq": "xyzzy"}' if call.canary else GOOD
        return call.send(0.1, ndjson(message={"content": text}, done=True, **counts(call)))

    return harness.mock(script, engine="ollama")


@pytest.mark.parametrize(("load_s", "found"), [(0.08, 0), (0.6, 1), (4, 1)])
def test_a_model_that_is_loaded_again_during_a_pass_is_a_finding(harness, load_s, found):
    def counts(call):
        return {"load_duration": int(1e9 * (load_s if number_of(call) == 5 else 0.05))}

    assert len(findings(harness.report(ollama_saying(harness, counts)), "model_reloaded")) == found


def test_a_count_that_leaves_out_cached_tokens_is_no_cut_prompt(harness):
    panel = harness.panel(template="word " * 200 + "{{ text }}")
    server = ollama_saying(harness, lambda call: {"prompt_eval_count": 9})
    report = harness.report(
        server, harness.mock(lambda call: call.answer(prompt=220)), panel=panel, preflight=True
    )
    assert "prompt_truncated" not in codes(report)
    assert report["conditions"][0]["prompt_tokens_per_s"] is None
    assert report["backends"][0]["prompt_tokens"] is None


def test_a_prompt_that_ollama_does_cut_is_still_found(harness):
    panel = harness.panel(text="item {} " + "word " * 500)
    server = ollama_saying(harness, lambda call: {"prompt_eval_count": 256})
    assert "prompt_truncated" in codes(harness.report(server, panel=panel))
