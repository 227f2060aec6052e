"""Servers that reject a field, and models that think otherwise than they are told."""

import pytest

import evalkit
from tests.support.helpers import codes, findings
from tests.support.mock import delta, ndjson


def rejecting(*fields, status=400):
    async def script(call):
        roles = {message["role"] for message in call.body["messages"]}
        if any(call.body.get(field, False) is not False or field in roles for field in fields):
            return call.refuse(status, "Bad request")
        return await call.answer()

    return script


def checked(harness, server, **panel):
    return evalkit.check(panel=harness.panel(**panel), backends={"a": server.backend}, quiet=True)


@pytest.mark.parametrize(
    ("engine", "fields"),
    [
        (None, ["stream_options"]),
        ("vllm", ["seed"]),
        ("vllm", ["chat_template_kwargs"]),
        ("vllm", ["stream_options", "cache_salt", "min_p"]),
    ],
)
def test_a_field_that_changes_no_answer_is_dropped_and_recorded(harness, engine, fields):
    server = harness.mock(rejecting(*fields), engine=engine)
    report = harness.report(server, preflight=True)
    assert report["conditions"][0]["valid"] == 12
    assert f"rejects {', '.join(fields)}," in findings(report, "field_dropped")[0]["message"]
    assert not set(fields) & set(report["recommendation"]["request"]["body"])
    assert checked(harness, server).to_dict()["ok"]


def test_the_caps_name_is_still_found_behind_a_rejected_field(harness):
    server = harness.mock(rejecting("stream_options", "max_completion_tokens", status=422))
    assert harness.condition(server, preflight=True)["valid"] == 12


@pytest.mark.parametrize(
    ("fields", "task", "remedies"),
    [
        (["temperature"], "", ['add "temperature" to the backend\'s omit']),
        (["seed"], "temperature = 0.7", ['add "seed" to the backend\'s omit']),
        (["stream", "temperature"], "", ["stream = false", 'add "temperature"']),
    ],
)
def test_a_field_that_matters_is_named_with_its_remedy(harness, fields, task, remedies):
    result = checked(harness, harness.mock(rejecting(*fields)), task=task)
    message = findings(result.to_dict(), "unusable")[0]["message"]
    assert result.exit_code == 4
    assert all(remedy in message for remedy in remedies)
    assert message.count("; and ") == len(remedies) - 1


@pytest.mark.parametrize(("task", "seeded"), [("", False), ("temperature = 0.5", True)])
def test_an_unknown_engine_gets_a_seed_only_where_it_matters(harness, task, seeded):
    harness.run(server := harness.mock(), panel=harness.panel(1, task=task))
    assert ("seed" in server.calls[0].body) == seeded


def test_a_model_that_cannot_stop_thinking_fails_the_check_until_it_has_a_level(harness):
    async def script(call):
        if call.body["think"] != "low":
            return await call.answer("")
        await call.send(ndjson(message={"thinking": "hmm"}, done=False))
        return await call.answer()

    server = harness.mock(script, engine="ollama")
    result = checked(harness, server)
    assert result.exit_code == 4
    assert 'thinking = "low"' in findings(result.to_dict(), "empty_answers")[0]["remedy"]
    assert checked(harness, server, task='thinking = "low"').to_dict()["ok"]


@pytest.mark.parametrize("engine", [None, "vllm"])
def test_a_level_is_sent_as_the_reasoning_effort(harness, engine):
    harness.run(
        server := harness.mock(engine=engine), panel=harness.panel(1, task='thinking = "high"')
    )
    assert server.calls[0].body["reasoning_effort"] == "high"


@pytest.mark.parametrize("preflight", [True, False])
def test_json_that_is_forced_before_any_thought_is_named(harness, preflight):
    async def thinking(call):
        await call.send(delta(reasoning="hmm"))
        await call.answer()

    settings = {"panel": harness.panel(task="thinking = true"), "preflight": preflight}
    assert len(findings(harness.report(harness.mock(), **settings), "thinking_off")) == 1
    assert not codes(harness.report(harness.mock(thinking), **settings))
