"""An optional part of a reply never makes a good answer invalid. An impossible count is absent."""

import pytest
from pytest import approx

from tests.support.mock import DONE, GOOD, delta, event, ndjson, usage


def condition_of(harness, *parts, **options):
    return harness.condition(harness.mock(lambda call: call.send(0.1, *parts), **options))


pytestmark = pytest.mark.usefixtures("each_transport")
ANSWER = delta("stop", content=GOOD)


@pytest.mark.parametrize(
    "parts",
    [
        [delta("stop", content=[{"type": "text", "text": GOOD[:5]}, {"text": GOOD[5:]}])],
        [delta("stop", content=[{"type": "image_url"}, {"type": "output_text", "text": GOOD}])],
        [delta("stop", content=GOOD, reasoning={"effort": "low"}, refusal=False)],
        [ANSWER, event(usage="none", timings=[1], sglext=3, object=1)],
        [ANSWER, event(usage={"prompt_tokens": "12", "prompt_tokens_details": []})],
        [event(choices=[{"delta": {"content": GOOD}, "finish_reason": "stop"}], x=float("nan"))],
        [ANSWER, b"data: [USAGE] 12\n\n"],
    ],
)
def test_an_odd_optional_part_leaves_the_answer_valid(harness, parts):
    assert condition_of(harness, *parts, DONE)["valid"] == 12


def test_a_thinking_part_is_reasoning_and_not_the_answer(harness):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "hmm"}]}
    chunk = delta("stop", content=[thought, {"type": "text", "text": GOOD}])
    run = harness.run(
        harness.mock(lambda call: call.send(0.1, chunk, DONE)), panel=harness.panel(1)
    )
    assert run.responses[["text", "reasoning"]].to_numpy().tolist() == [[GOOD, "hmm"]]


@pytest.mark.parametrize(
    ("counts", "absent"),
    [
        (usage(100, -1), "mean_output_tokens"),
        (usage(100, 2**63), "mean_output_tokens"),
        (usage(100, 1.5), "mean_output_tokens"),
        (usage(-100, 20), "prompt_tokens_per_s"),
        (usage(100, 20, cached=-3), "cached_share"),
        (usage(100, 20, cached=101), "cached_share"),
        (event(timings={"draft_n": 2, "draft_n_accepted": 3}), "draft_acceptance"),
    ],
)
def test_a_count_that_cannot_be_true_is_absent(harness, counts, absent):
    condition = condition_of(harness, ANSWER, counts, DONE)
    assert (condition["valid"], condition[absent]) == (12, None)


def test_reasoning_that_is_counted_apart_is_still_output(harness):
    counts = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 150}
    counts["completion_tokens_details"] = {"reasoning_tokens": 30}
    assert condition_of(harness, ANSWER, event(usage=counts), DONE)["mean_output_tokens"] == 50


def test_ollama_says_how_much_of_a_prompt_was_cached(harness):
    counts = {"prompt_eval_count": 100, "prompt_eval_cached_count": 40, "eval_count": -2}
    line = ndjson(message={"content": GOOD}, done=True, **counts)
    condition = condition_of(harness, line, engine="ollama")
    assert (condition["cached_share"], condition["mean_output_tokens"]) == (approx(0.4), None)


def test_sglang_is_asked_for_its_draft_acceptance(harness):
    async def script(call):
        drafts = {"spec_num_proposed_drafts": 30, "spec_num_correct_drafts": 21}
        extra = event(choices=[], sglext={"spec_tokens_details": drafts})
        await call.send(0.1, ANSWER, call.body["return_spec_tokens_details"] and extra, DONE)

    routes = {
        "/v1/models": {"data": [{"id": "m", "owned_by": "sglang"}]},
        "/server_info": {"speculative_algorithm": "NEXTN"},
    }
    assert harness.condition(harness.mock(script, routes=routes))["draft_acceptance"] == approx(0.7)
