"""Hosted reasoning models, their caches and counts, and the templates of newer open models."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from pytest import approx

import evalkit
from evalkit.client.stream import retry_after_s
from tests.support.helpers import codes, findings
from tests.support.mock import DONE, GOOD, delta, event, ndjson
from tests.support.shaped import answer_correctly, text_for

PRICES = {"input": 1, "output": 10, "cached": 0.1, "cache_write": 1.25}
AT_THE_CAP = "Could not finish the message because max_tokens or model output limit was reached."


def with_counts(call, **counts):
    counts = {"prompt_tokens": 100, "completion_tokens": 10} | counts
    end = delta("stop") + event(choices=[], usage=counts) + DONE
    return call.send(0.1, delta(content=text_for(call.body)), end)


def priced(harness, script):
    server = harness.mock(script)
    server.backend["price_per_million"] = PRICES
    return server


def with_rubric(harness, words):
    task = (panel := harness.panel()) / "task.toml"
    task.write_text(task.read_text().replace("Label it.", "Label it well. " * (words // 3)))
    return panel


@pytest.mark.parametrize(
    "counts",
    [
        {"total_tokens": 310},
        {"completion_tokens_details": {"reasoning_tokens": 200}},
        {"completion_tokens_details": {"reasoning_tokens": 200}, "total_tokens": 110},
        {"completion_tokens_details": {"reasoning_tokens": 200}, "total_tokens": 310},
        {"completion_tokens_details": {"reasoning_tokens": 200}, "completion_tokens": 210},
    ],
)
def test_reasoning_is_counted_once_and_priced_wherever_it_shows(harness, counts):
    report = harness.report(priced(harness, lambda call: with_counts(call, **counts)))
    assert report["conditions"][0]["cost_per_1000"] == approx((100 + 210 * 10) / 1000)
    assert "thinking_on" in codes(report)


@pytest.mark.parametrize(
    "counts",
    [
        {"prompt_tokens_details": {"cached_tokens": 20, "cache_write_tokens": 60}},
        {"prompt_tokens_details": {"cached_tokens": 20}, "cache_creation_input_tokens": 60},
    ],
)
def test_a_cache_write_has_its_own_price(harness, counts):
    condition = harness.condition(priced(harness, lambda call: with_counts(call, **counts)))
    assert condition["cost_per_1000"] == approx((20 + 2 + 75 + 100) / 1000)


async def reasoning_by_default(call):
    body = call.body
    is_off = body.get("reasoning_effort") == "none"
    if "max_tokens" in body or ("temperature" in body and not is_off):
        return call.refuse(400, "Unsupported value: 'temperature' does not support 0")
    if body["max_completion_tokens"] < (16 if is_off else 100):
        return call.refuse(400, AT_THE_CAP)
    return await with_counts(call, **{} if is_off else {"total_tokens": 200})


@pytest.mark.parametrize("omit", [[], ["temperature"]])
def test_a_model_that_reasons_by_default_is_told_not_to(harness, omit):
    server = harness.mock(reasoning_by_default)
    server.backend["omit"] = omit
    run = harness.run(server, preflight=True)
    report = run.report().to_dict()
    assert (report["conditions"][0]["valid"], codes(report)) == (12, set())
    assert report["recommendation"]["request"]["body"]["reasoning_effort"] == "none"
    assert min(call.body.get("max_completion_tokens", 16) for call in server.calls) == 16
    done = evalkit.label(["item 1 waits"], use=run.path, backends={"a": server.backend}, quiet=True)
    assert (done.exit_code, done.to_dict()["warnings"]) == (0, [])


def test_one_that_its_user_has_told_to_reason_is_left_to(harness):
    server = harness.mock(reasoning_by_default)
    server.backend |= {"omit": ["temperature"], "extra_body": {"reasoning": {"effort": "high"}}}
    harness.run(server, preflight=True)
    assert not any("reasoning_effort" in call.body for call in server.calls)


def test_cached_tokens_that_only_the_total_includes_are_no_reasoning(harness):
    counts = {"prompt_tokens_details": {"cached_tokens": 2000}, "total_tokens": 2110}
    report = harness.report(priced(harness, lambda call: with_counts(call, **counts)))
    assert report["conditions"][0]["cost_per_1000"] == approx((100 + 200 + 100) / 1000)


def test_one_that_cannot_stop_gets_the_advice_to_omit_the_temperature(harness):
    async def script(call):
        if call.body.get("reasoning_effort") == "none":
            return call.refuse(400, "'reasoning_effort' does not support 'none' with this model")
        return await reasoning_by_default(call)

    server = harness.mock(script)
    with pytest.raises(evalkit.EvalkitError, match='add "temperature" to the backend'):
        harness.run(server, preflight=True)
    server.backend["omit"] = ["temperature"]
    report = harness.report(server, preflight=True)
    assert (report["conditions"][0]["valid"], codes(report)) == (12, {"thinking_on"})


def test_a_refusal_for_lack_of_room_is_a_truncated_answer(harness):
    server, panel = harness.mock(reasoning_by_default), harness.panel(task="max_tokens = 8")
    server.backend["extra_body"] = {"reasoning_effort": "none"}
    assert harness.condition(server, panel=panel)["outcomes"] == {"truncated": 12}


def test_a_cap_that_is_ignored_is_found_though_the_answers_are_short(harness):
    async def script(call):
        text = text_for(call.body)
        cap = call.body.get("max_tokens", 1000)
        await call.answer(text, completion=min(len(text) // 4, cap))

    panel = harness.panel(task='shape = "label-only"')
    harness.run(server := harness.mock(script), panel=panel, preflight=True)
    assert all("max_tokens" in call.body for call in server.scored)


@pytest.mark.parametrize("stream", [True, False])
def test_a_rate_limit_under_status_200_is_waited_for(harness, stream):
    error = {"code": 429, "message": "Rate limit exceeded"}

    async def script(call):
        if len(server.calls) % 4:
            return await answer_correctly(call)
        chunk = {"error": error, "choices": [{"delta": {"content": ""}, "finish_reason": "error"}]}
        return await call.send(event(**chunk) if stream else json.dumps({"error": error}).encode())

    (server := harness.mock(script)).backend["stream"] = stream
    assert harness.condition(server)["accuracy"] == 1


class PromptCache:
    """It writes each prompt whole, so never reads one, unless the rubric has its marker."""

    def __init__(self, marker):
        self.marker, self.written = marker, set()

    async def __call__(self, call):
        system = call.body["messages"][0]["content"]
        marks = set(system[0]) - {"type", "text"} if isinstance(system, list) else set()
        if marks - {self.marker} or ("prompt_cache_options" in call.body and self.marker is None):
            return call.refuse(400, "prompt_cache_options is not supported on this model")
        details = {"cached_tokens": 0, "cache_write_tokens": 1500}
        if marks:
            key = json.dumps(system)
            details = {"cached_tokens" if key in self.written else "cache_write_tokens": 1480}
            self.written.add(key)
        return await with_counts(call, prompt_tokens=1500, prompt_tokens_details=details)


@pytest.mark.parametrize("marker", ["prompt_cache_breakpoint", "cache_control", None])
def test_the_rubric_alone_is_cached_where_a_marker_is_seen_to_work(harness, marker):
    server = priced(harness, PromptCache(marker))
    run = harness.run(server, panel=with_rubric(harness, 1200), preflight=True)
    (condition,) = run.report().to_dict()["conditions"]
    by_token = 20 + 148 if marker else 1500 * 1.25
    assert (condition["valid"], condition["cost_per_1000"]) == (12, approx((by_token + 100) / 1000))
    assert ("prompt_cache_options" in server.scored[-1].body) == (
        marker == "prompt_cache_breakpoint"
    )
    assert (marker or "") in run.report().render("python")


@pytest.mark.parametrize(("cached", "settings"), [(1024, {}), (0, {"cache": "off"})])
def test_no_marker_is_tried_where_the_cache_works_or_is_to_be_off(harness, cached, settings):
    server = harness.mock(lambda call: call.answer(prompt=1500, cached=cached))
    harness.run(server, panel=with_rubric(harness, 1200), preflight=True, **settings)
    assert all(isinstance(call.body["messages"][0]["content"], str) for call in server.calls)


@pytest.mark.parametrize(
    ("words", "cached", "cache", "is_found"),
    [
        (300, 0, "shared", True),
        (300, 256, "shared", False),
        (300, 0, "off", False),
        (9, 0, "shared", False),
    ],
)
def test_a_rubric_that_vllm_never_caches_is_named(harness, words, cached, cache, is_found):
    server = harness.mock(lambda call: call.answer(prompt=420, cached=cached), engine="vllm")
    report = harness.report(server, panel=with_rubric(harness, words), cache=cache)
    remedies = [found["remedy"] for found in findings(report, "rubric_not_cached")]
    assert ["--prefix-match-unit" in remedy for remedy in remedies] == [True] * is_found


@pytest.mark.parametrize("level", ["minimal", "xhigh", "max"])
def test_newer_levels_of_thinking_are_sent(harness, level):
    server = harness.mock(engine="vllm")
    harness.run(server, panel=harness.panel(1, task=f'thinking = "{level}"'))
    body = server.calls[0].body
    assert body["reasoning_effort"] == body["chat_template_kwargs"]["reasoning_effort"] == level


def test_a_level_that_ollama_would_replace_by_its_default_is_refused(harness):
    shown = {"/api/show": {"thinking": {"values": [False, "low", "xhigh"]}}}
    server = harness.mock(engine="ollama", routes=shown)
    with pytest.raises(evalkit.EvalkitError, match="takes thinking = low, xhigh, not high"):
        harness.run(server, panel=harness.panel(task='thinking = "high"'), preflight=True)
    report = harness.report(server, variants={"deep": {"thinking": "high"}}, preflight=True)
    assert (len(report["conditions"]), "variant_skipped" in codes(report)) == (1, True)


@pytest.mark.parametrize("first_token", ["<|channel|>", ""])
def test_a_letter_is_asked_in_an_object_where_one_token_is_no_answer(harness, first_token):
    async def script(call):
        if call.body["max_tokens"] == 1:
            return await call.answer(first_token, finish="length")
        return await answer_correctly(call)

    report = harness.report(
        harness.mock(script, engine="vllm"), variants=["letter"], preflight=True
    )
    assert [condition["accuracy"] for condition in report["conditions"]] == [1, 1]


@pytest.mark.parametrize("shows_its_prompt", [True, False])
@pytest.mark.parametrize("keeps_the_block", [True, False])
def test_prefilled_is_skipped_where_it_changes_ollamas_prompt(
    harness, shows_its_prompt, keeps_the_block
):
    async def script(call):
        last = call.body["messages"][-1]
        opening = last["content"] if last["role"] == "assistant" else ""
        block = "<think> . </think> . " if keeps_the_block or not opening else ""
        prompt = f"user assistant {block}{opening}"
        if shows_its_prompt and call.body.get("_debug_render_only"):
            return await call.send(ndjson(_debug_info={"rendered_template": prompt}))
        return await call.answer(text_for(call.body), prompt=50 + len(prompt.split()))

    server = harness.mock(script, engine="ollama")
    report = harness.report(server, variants=["prefilled"], preflight=True)
    assert len(report["conditions"]) == (2 if keeps_the_block else 1)
    assert (
        keeps_the_block or "changes the prompt" in findings(report, "variant_skipped")[0]["message"]
    )


@pytest.mark.parametrize("words", [30, 300])
@pytest.mark.parametrize("is_dropped", [True, False])
def test_a_template_that_drops_the_system_message_is_named(harness, words, is_dropped):
    async def script(call):
        read = [
            m["content"] for m in call.body["messages"] if m["role"] == "user" or not is_dropped
        ]
        await call.answer(prompt=8 + len(" ".join(read).split()))

    server = harness.mock(script, engine="vllm")
    report = harness.report(server, panel=with_rubric(harness, words), preflight=True)
    assert codes(report) == ({"rubric_dropped"} if is_dropped else set())
    assert ("drops the rubric" in str(report["opening"])) == is_dropped


@pytest.mark.parametrize(("counted", "expected"), [(14, None), (164, 164)])
def test_ollamas_counts_are_absent_where_they_leave_out_the_thinking(harness, counted, expected):
    async def script(call):
        await call.send(0.1, *[ndjson(message={"thinking": "hmm "})] * 150)
        end = ndjson(done=True, prompt_eval_count=264 - counted, eval_count=counted)
        await call.send(0.1, ndjson(message={"content": GOOD}), end)

    panel = harness.panel(2, task="thinking = true")
    condition = harness.condition(harness.mock(script, engine="ollama"), panel=panel)
    assert condition["mean_output_tokens"] == expected
    assert (condition["prompt_tokens_per_s"] is None) == (expected is None)


def test_an_error_in_a_list_is_given_by_its_message(harness):
    from aiohttp import web

    async def script(call):
        call.reply = web.json_response([{"error": {"message": "No such thing"}}], status=404)

    assert set(harness.run(harness.mock(script)).responses["error"]) == {"HTTP 404: No such thing"}


@pytest.mark.parametrize(
    "form", ["%a, %d %b %Y %H:%M:%S GMT", "%A, %d-%b-%y %H:%M:%S GMT", "%a %b %e %H:%M:%S %Y"]
)
def test_retry_after_is_read_in_each_form_of_a_date(form):
    until = datetime.now(UTC) + timedelta(seconds=600)
    assert retry_after_s({"retry-after": until.strftime(form)}) == approx(600, abs=60)
