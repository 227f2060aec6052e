"""Token speed on prompts of a given length."""

from pytest import approx

from tests.support.helpers import codes


def test_decode_hits_the_length_and_gives_the_published_rates_beside_the_honest_one(harness):
    server = harness.simulator(slots=1, tokens=11, gap_s=0.1, first_token_s=0.5)
    alone, queued = harness.report(server, prompt_tokens=[2000], concurrency=[1, 4])["conditions"]
    assert alone["measured_prompt_tokens"] == approx(2000, rel=0.03)
    assert alone["ttft_p50_s"] == approx(0.5)
    assert alone["median_gap_tokens_per_s"] == approx(10)
    assert queued["decode_tokens_per_s_per_user"] == approx(11)
    assert queued["decode_tokens_per_s_total"] == approx(44)
    assert queued["output_tokens_per_s"] == approx(11 / 1.5)


def test_decode_repeats_each_fresh_prompt_once_and_withholds_gaps_between_chunks(harness):
    server = harness.mock(lambda call: call.answer(prompt=len(call.prompt.split())), engine="vllm")
    condition = harness.condition(server, prompt_tokens=[300], concurrency=3, repeats=2)
    sent = [(c.prompt, c.body["cache_salt"]) for c in server.calls if c.body["max_tokens"] == 256]
    assert len(sent) == 12
    assert len(set(sent)) == 6
    assert condition["median_gap_tokens_per_s"] is None


def test_decode_refuses_a_server_that_cuts_prompts(harness):
    cutting = harness.mock(lambda call: call.answer(prompt=min(len(call.prompt.split()), 1024)))
    report = harness.report(harness.simulator(), cutting, prompt_tokens=[4000])
    assert "prompt_truncated" in codes(report)
    assert {condition["backend"] for condition in report["conditions"]} == {"a"}


def test_decode_keeps_the_lengths_that_fit(harness):
    cutting = harness.mock(lambda call: call.answer(prompt=min(len(call.prompt.split()), 1024)))
    report = harness.report(cutting, prompt_tokens=[500, 4000])
    assert [condition["prompt_tokens"] for condition in report["conditions"]] == [500]
    assert codes(report) == {"prompt_truncated"}


def test_an_answer_delivered_all_at_once_has_no_decode_rate(harness):
    def buffered(call):
        return call.answer(wait=5, write=0.001, prompt=len(call.prompt.split()), completion=256)

    condition = harness.condition(harness.mock(buffered), prompt_tokens=[200])
    assert condition["decode_tokens_per_s_total"] is None
    assert condition["output_tokens_per_s"] == approx(256 / 5.001)
