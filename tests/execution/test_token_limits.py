"""evalkit raises the output cap and the context of a task that it wrote itself."""

import json

import pytest

import evalkit
from tests.support.helpers import LABELS, number_of
from tests.support.mock import DONE, delta, usage
from tests.support.shaped import answer_correctly


def cap_of(call):
    return call.body.get("max_tokens") or call.body["options"]["num_predict"]


def thinking_for(tokens, *, is_shown=True):
    async def script(call):
        if cap_of(call) > tokens(number_of(call)):
            return await answer_correctly(call)
        thoughts = [delta(reasoning="hm " * cap_of(call))] * is_shown
        return await call.send(0.1, *thoughts, delta("length"), usage(100, cap_of(call)), DONE)

    return script


def label(harness, server, texts=60, **settings):
    if isinstance(texts, int):
        texts = [f"item {n} waits" for n in range(texts)]
    (queue := harness.folder / "queue.csv").write_text("text\n" + "\n".join(texts))
    usual = {"backends": {"a": server.backend}, "output": harness.folder / "out.csv"}
    if "panel" not in settings:
        usual["labels"] = LABELS
    return evalkit.label(queue, concurrency=2, resume=True, **usual | settings).to_dict()


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_model_that_always_thinks_gets_room_for_it(harness, is_shown):
    server = harness.mock(thinking_for(lambda _: 400, is_shown=is_shown), engine="vllm")
    first = label(harness, server, limit=55)
    assert first["outcomes"] == {"valid": 55}
    assert first["requests"] <= 55 + 2
    assert not [warning for warning in first["warnings"] if "could not be asked" in warning]
    assert label(harness, server)["outcomes"] == {"valid": 60}


def test_thinking_that_never_ends_names_the_flag_and_the_flag_works(harness):
    server = harness.mock(thinking_for(lambda n: 9000 if n == 7 else 0), engine="vllm")
    found = label(harness, server)
    assert (found["outcomes"], found["worth_retrying"]) == ({"valid": 59, "truncated": 1}, 0)
    assert "--max-tokens" in found["examples"][0]["remedy"]
    assert {cap_of(call) for call in server.scored if number_of(call) != 7} == {256}
    again = label(harness, server, max_tokens=10_000)
    assert (again["outcomes"], again["this_call"]["requests"]) == ({"valid": 60}, 1)


@pytest.mark.parametrize("chosen_by", ["flag", "panel"])
def test_a_cap_that_the_user_chose_is_not_raised(harness, chosen_by):
    server = harness.mock(thinking_for(lambda n: 400 if n == 7 else 0), engine="vllm")
    settings = {"max_tokens": 300} if chosen_by == "flag" else {"panel": harness.panel()}
    assert label(harness, server, **settings)["outcomes"] == {"valid": 59, "truncated": 1}
    assert max(map(cap_of, server.calls)) <= 300


def test_an_answer_of_endless_blanks_gets_no_more_room(harness):
    async def script(call):
        if number_of(call) == 7:
            return await call.answer("{" + " " * cap_of(call), finish="length")
        return await answer_correctly(call)

    server = harness.mock(script, engine="vllm")
    assert label(harness, server)["outcomes"] == {"valid": 59, "truncated": 1}
    assert max(map(cap_of, server.calls)) == 256


def ollama(harness, model_context, *, cuts_silently=False):
    """An Ollama on which a word is a token."""

    async def script(call):
        context = min(call.body["options"]["num_ctx"], model_context)
        tokens = len(call.prompt.split()) + 50
        if tokens > context and not cuts_silently:
            return call.refuse(400, "the input length exceeds the context length")
        answer = None if call.canary else json.dumps({"label": LABELS[number_of(call) % 3]})
        return await call.answer(answer, prompt=min(tokens, context))

    info = {"general.architecture": "llama", "llama.context_length": model_context}
    return harness.mock(script, engine="ollama", routes={"/api/show": {"model_info": info}})


def documents(words):
    return [f"item {n} waits" + " on" * words for n in range(20)]


@pytest.mark.parametrize("cuts_silently", [False, True])
def test_documents_that_fit_the_model_are_labelled(harness, cuts_silently):
    server = ollama(harness, 131_072, cuts_silently=cuts_silently)
    found = label(harness, server, documents(10_000))
    assert found["outcomes"] == {"valid": 20}
    assert found["requests"] <= 20 + 2
    assert server.scored[-1].body["options"]["num_ctx"] <= 32_768


@pytest.mark.parametrize("cuts_silently", [False, True])
@pytest.mark.parametrize("model_context", [4096, 9900])
def test_a_document_that_the_model_cannot_hold_gets_no_label(harness, model_context, cuts_silently):
    server = ollama(harness, model_context, cuts_silently=cuts_silently)
    found = label(harness, server, ["item 0 waits", *documents(model_context + 10)[1:3]])
    assert (found["outcomes"], found["worth_retrying"]) == ({"too_long": 2, "valid": 1}, 0)


def test_a_context_that_the_user_chose_is_kept(harness):
    server = ollama(harness, 131_072)
    assert label(harness, server, documents(10_000), context=9000)["outcomes"] == {"too_long": 20}
    assert label(harness, server, documents(10_000), context=12_000)["outcomes"] == {"valid": 20}
    assert {call.body["options"]["num_ctx"] for call in server.calls} == {9000, 12_000}


def test_a_race_stores_the_limits_that_it_was_given(harness):
    server = harness.mock(thinking_for(lambda _: 400), engine="vllm")
    run = harness.run(server, max_tokens=500)
    assert run.report().to_dict()["conditions"][0]["valid"] == 12
    assert label(harness, server, use=run, labels=None)["outcomes"] == {"valid": 60}


def test_the_cap_holds_the_longest_answer_of_many_fields(harness):
    server = harness.mock(engine="vllm")
    fields = {f"question_number_{n}": ["strongly agree", "disagree"] for n in range(40)}
    label(harness, server, 1, labels=fields)
    assert cap_of(server.scored[0]) > 40 * 10
