"""A confidence from servers that list few alternatives, or drop each token's leading space."""

import pytest

import evalkit
from evalkit.task.confidence import ConfidenceReader, Token
from tests.label.sent import rows_in
from tests.label.test_confidence import confidences, confident, expected, speculating
from tests.servers.preflight.test_refusals import filtering
from tests.support.helpers import labelled
from tests.support.logprobs import answer_with, entries_of
from tests.task.test_confidence import tokens


def capped(limit):
    async def script(call):
        if call.body.get("top_logprobs", 0) > limit:
            return call.refuse(400, "Bad request")
        return await confident(call)

    return script


def asked_for(server):
    return {call.body["top_logprobs"] for call in server.calls if rows_in(call)}


@pytest.mark.parametrize(
    ("engine", "shape", "limit"),
    [
        (None, "default", 5),
        ("vllm", "packed-3", 8),
        ("ollama", "default", 19),
        ("llamacpp", "letter", 50),
    ],
)
def test_the_most_that_a_server_takes_is_asked_for(harness, label_jobs, engine, shape, limit):
    server = harness.mock(capped(limit), engine=engine)
    queue = label_jobs.queue()
    label_jobs.label(server, queue, variants=[shape], confidence=True, limit=9)
    label_jobs.label(server, queue, variants=[shape], confidence=True, resume=True)
    assert (confidences(label_jobs), asked_for(server)) == (expected(), {limit})


@pytest.mark.parametrize("is_raced_with_it", [False, True])
def test_the_limit_is_found_for_a_runs_setup(harness, label_jobs, is_raced_with_it):
    server = harness.mock(filtering(lambda n: n < 9, capped(5)))
    run = harness.run(harness.mock(capped(5)), preflight=True, confidence=is_raced_with_it)
    label_jobs.label(server, use=run.path, confidence=True)
    assert (confidences(label_jobs), asked_for(server)) == (expected(), {5})


def test_a_fenced_answer_has_a_confidence(harness, label_jobs):
    async def script(call):
        if "response_format" in call.body:
            return call.refuse(400, "Bad request")
        return await answer_with(call, entries_of(f"```json\n{labelled('neutral')}\n```", [0.7]))

    label_jobs.label(harness.mock(script), 2, confidence=True)
    assert confidences(label_jobs) == pytest.approx([0.7, 0.7])


@pytest.mark.parametrize("engine", [None, "vllm"])
def test_speculation_is_not_blamed_where_it_cannot_be_the_cause(harness, label_jobs, engine):
    with pytest.raises(evalkit.EvalkitError, match=r"tokens have no alternatives$"):
        label_jobs.label(harness.mock(speculating, engine=engine), confidence=True)


def read(labels, text, written):
    return ConfidenceReader.in_json(labels, [["label"]]).read(text, written).values[0]


@pytest.mark.parametrize(
    ("listed", "confidence"),
    [
        ({"a": 0.5, "b": 0.15, "c": 0.1, "d": 0.05, "e": 0.05}, None),  # 0.5 to 0.59
        ({"a": 0.4, "The": 0.5}, None),  # 0.8 to 1
        ({"a": 0.6, "b": 0.3, "c": 0.05, "d": 0.03, "e": 0.015}, pytest.approx(0.6, abs=0.005)),
    ],
)
def test_it_is_absent_where_a_short_list_leaves_it_in_doubt(listed, confidence):
    written = tokens('{"label": "', listed, '"}')
    assert read(list("abcdefgh"), '{"label": "a"}', written) == confidence


CARDS = ["card lost", "card fee", "cards", "cash"]
KEY = ['{"', "label", '":']


@pytest.mark.parametrize(
    ("labels", "text", "parts", "confidence"),
    [
        (CARDS, '"cash"', ['"', {"cash": 0.7, "card": 0.3}, '"}'], 0.7),
        (CARDS, '"card lost"', ['"', "card", {"lost": 0.6, "fee": 0.3, "s": 0.1}, '"}'], 0.6),
        (CARDS, '"cards"', ['"', "card", {"s": 0.6, "lost": 0.4}, '"}'], 0.6),
        (["a 1", "ab"], '"a 1"', ['"', "a", {"": 0.8, "b": 0.2}, "1", '"}'], 0.8),
        (["a 1", "ab"], '"ab"', ['"', "a", {"b": 0.8, "": 0.2}, '"}'], 0.8),
        (["très é", "très a"], '"très é"', ['"', "très", {"é": 0.9, "a": 0.1}, '"}'], 0.9),
        ([True, False], "true", [{"true": 0.7, "false": 0.3}, "}"], 0.7),
        ([1, 2], "2", ["", {"2": 0.7, "1": 0.3}, "}"], 0.7),
        # " false" had 0.29, and the entry of "false" has replaced it.
        ([True, False], "true", [{"true": 0.7, "false": 0.01}, "}"], None),
    ],
)
def test_tokens_without_their_leading_spaces_give_the_same(labels, text, parts, confidence):
    found = read(labels, f'{{"label": {text}}}', tokens(*KEY, *parts))
    assert found == (confidence and pytest.approx(confidence))


def test_a_token_keeps_its_probability_where_a_twin_has_replaced_its_entry():
    own = Token(b"true", 0.6, [(b"true", 0.1), (b"false", 0.3)])
    written = [*tokens(*KEY), own, *tokens("}")]
    for text in ('{"label": true}', '{"label":true}'):
        assert read([True, False], text, written) == pytest.approx(0.7)
