"""Streams that carry a `message`, after their deltas or in place of them."""

import pytest

from evalkit.client.stream import ChatStream
from evalkit.store.facts import Response
from tests.support.mock import DONE, delta, event

HALVES = [delta(content="ab"), delta(content="cd")]


def message(content, finish="stop", choice=None, **fields):
    whole = {"message": {"content": content, **fields}, "finish_reason": finish}
    return event(choices=[whole | (choice or {})])


def read(*events):
    reader = ChatStream(Response(role="scored"))
    for at_s, data in enumerate([*events, DONE], 1):
        reader.feed(data, at_s)
    reader.close(9)
    return reader


@pytest.mark.parametrize(
    ("events", "last_token_s"),
    [
        ([*HALVES, message("abcd")], 2),
        ([*HALVES, message("abcd", None), delta("stop")], 2),
        ([*HALVES, message([{"type": "text", "text": "abcd"}])], 2),
        ([*HALVES, message(" abcd")], 2),
        ([*HALVES, message("abcd", choice={"delta": {}})], 2),
        ([HALVES[0], message("abcd")], 2),
        ([message("abcd", choice={"delta": {}})], 1),
        ([delta(role="assistant"), message("ab", None), message("cd")], 3),
    ],
)
def test_the_answer_is_read_once(events, last_token_s):
    response = read(*events).response
    assert (response.text, response.failure, response.last_token_s) == ("abcd", None, last_token_s)


@pytest.mark.parametrize("deltas", [HALVES, []])
def test_reasoning_is_read_once(deltas):
    response = read(delta(reasoning="hm"), *deltas, message("abcd", reasoning="hm")).response
    assert (response.text, response.reasoning) == ("abcd", "hm")


def test_log_probabilities_are_read_once():
    listed = {"logprobs": {"content": [{"token": "ab", "logprob": -1}]}}
    first = event(choices=[{"delta": {"content": "ab"}} | listed])
    assert len(read(first, message("ab", choice=listed)).logprobs) == 1
    assert len(read(HALVES[0], message("ab", choice=listed)).logprobs) == 1
