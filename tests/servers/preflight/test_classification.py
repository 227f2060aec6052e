"""What the preflight finds before a race."""

import pytest
from pytest import approx

import evalkit
from tests.support.helpers import codes, findings, number_of
from tests.support.mock import DONE, GOOD, delta, ndjson, usage


@pytest.mark.parametrize("works", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("other_is_rejected", [True, False])
def test_the_name_of_the_output_cap_is_found_by_trying(harness, works, other_is_rejected):
    async def script(call):
        if works not in call.body and other_is_rejected:
            return call.refuse(400, "unsupported parameter")
        return await call.answer(completion=min(call.body.get(works, 99), 20))

    server = harness.mock(script)
    harness.run(server, preflight=True)
    assert [call.body.get(works) for call in server.scored] == [256] * 12


def test_the_preflight_catches_good_json_that_only_imitates_the_prompt(harness):
    report = harness.report(harness.mock(lambda call: call.answer(GOOD)), preflight=True)
    assert report["conditions"][0]["valid"] == 12
    assert "schema_not_enforced" in codes(report)
    assert not codes(harness.report(harness.mock(), preflight=True))


@pytest.mark.parametrize(
    ("thought", "finish", "outcome", "code"),
    [
        ("hmm " * 256, "length", "truncated", "thinking_on"),
        (GOOD, "stop", "empty", "answer_in_reasoning"),
    ],
)
def test_thinking_that_takes_the_answers_place_is_diagnosed(
    harness, cli, thought, finish, outcome, code
):
    async def script(call):
        if call.body.get("chat_template_kwargs") == {"enable_thinking": False, "thinking": False}:
            return await call.answer()
        return await call.send(0.1, delta(finish, reasoning=thought), usage(), DONE)

    server = harness.mock(script)
    report = harness.report(server)
    assert report["conditions"][0]["outcomes"] == {outcome: 12}
    assert "thinking" in report["examples"][0]["cause"]
    checked = cli("check", "--panel", harness.panel(), "--backend", f"a={server.url}", "--json")
    assert code in codes(report)
    assert (checked.code, codes(checked.json())) == (4, {code, "empty_answers"})
    assert harness.condition(harness.mock(script, engine="vllm"))["valid"] == 12


def test_ollama_is_asked_to_refuse_a_long_prompt_instead_of_cutting_it(harness):
    async def script(call):
        refuses = call.body["truncate"] is False and call.body["shift"] is False
        if refuses and number_of(call) == 11:
            return call.refuse(400, "the input length exceeds the context length")
        return await call.answer()

    report = harness.report(harness.mock(script, engine="ollama"), preflight=True)
    assert report["conditions"][0]["outcomes"] == {"valid": 11, "server_error": 1}
    assert "exceeds the context" in findings(report, "prompt_truncated")[0]["message"]


def test_a_prompt_that_leaves_no_room_for_the_answer_is_caught_before_the_race(harness):
    server = harness.mock(lambda call: call.answer(prompt=900), engine="vllm")
    (finding,) = findings(harness.report(server, preflight=True), "prompt_truncated")
    assert "context of 1024" in finding["message"]


def test_a_check_that_could_not_be_made_is_not_a_clean_one(harness, cli):
    async def script(call):
        call.refuse(500, "the runner crashed") if call.canary else await call.answer()

    result = cli(
        "check", "--panel", harness.panel(), f"--backend=a={harness.mock(script).url}", "--json"
    )
    assert result.json()["ok"] is False
    assert codes(result.json()) == {"failures"}


@pytest.mark.parametrize("looping", [{6}, {6, 7, 8}, set(range(12))], ids=len)
def test_check_gives_an_estimate_although_ollama_gives_up_on_looping_answers(harness, looping):
    async def script(call):
        if number_of(call) in looping and not call.canary:
            return await call.send(0.2, ndjson(message={"content": "so so so"}, done=False))
        return await call.answer()

    backend = harness.mock(script, engine="ollama").backend
    result = evalkit.check(panel=harness.panel(), backends={"a": backend}, concurrency=1).to_dict()
    assert result["estimated_s"] == approx([9, 9])
    assert result["ok"] == (len(looping) == 1)


@pytest.mark.parametrize("load", ["-c auto", "--rate auto --deadline 2"])
def test_check_says_why_it_has_no_estimate_and_counts_no_passes(harness, cli, load):
    check = [
        "check",
        "--panel",
        harness.panel(),
        f"--backend=a={harness.mock().url}",
        *load.split(),
    ]
    assert "No estimate of the race's duration: it depends" in cli(*check).out
    result = cli(*check, "--json").json()
    assert (result["conditions"], result["passes"]) == (None, None)
