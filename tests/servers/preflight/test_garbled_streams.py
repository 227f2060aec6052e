"""Servers whose deltas do not join into the answer."""

from itertools import accumulate

import pytest

from tests.label.conftest import LabelJobs
from tests.servers.preflight.test_refusals import by_the_prompt, form_of
from tests.servers.preflight.test_without_streams import says_so
from tests.support.mock import DONE, delta
from tests.support.shaped import text_for


@pytest.fixture
def jobs(harness):
    return LabelJobs(harness)


def streaming(garble, size=5, finish="stop", has_schemas=True):
    async def script(call):
        if has_schemas:
            text = text_for(call.body)
        elif form_of(call.body) == "prompt":
            text = by_the_prompt(call.body)
        else:
            return call.refuse(400, "Bad request")
        if not call.body["stream"]:
            return await call.answer(text)
        pieces = garble([text[at : at + size] for at in range(0, len(text), size)])
        return await call.send(*(delta(content=piece) for piece in pieces), delta(finish), DONE)

    return script


@pytest.mark.parametrize(
    "script",
    [
        streaming(accumulate),
        streaming(accumulate, size=16),
        streaming(accumulate, has_schemas=False),
        streaming(lambda pieces: [*pieces, "".join(pieces)]),
        streaming(lambda pieces: pieces[1:]),
        streaming(list, finish=None),
    ],
    ids=["cumulative", "long deltas", "no schema", "repeated", "lost start", "no finish"],
)
def test_whole_replies_are_asked_for(harness, jobs, script):
    result = jobs.label(harness.mock(script))
    assert says_so(result)
    assert jobs.is_right()
    assert not any("one answer only" in warning for warning in result.to_dict()["warnings"])


def test_one_broken_answer_costs_no_streams(harness, jobs):
    async def script(call):
        if call.canary and sum(earlier.canary for earlier in server.calls) == 1:
            return await call.answer("{broken")
        return await streaming(list)(call)

    server = harness.mock(script)
    assert not says_so(jobs.label(server))
    assert server.calls[-1].body["stream"]
