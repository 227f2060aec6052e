"""A run holds every request that its server saw, each with its role."""

import json
from collections import Counter

import pytest

from evalkit.store.reader import read_run
from tests.support.helpers import number_of


def responses_in(folder):
    lines = (
        json.loads(line) for path in folder.iterdir() for line in path.read_text().splitlines()
    )
    return [line for line in lines if line["type"] == "response"]


def test_a_steady_pass_holds_every_request_that_the_server_saw(harness):
    server = harness.mock()
    run = harness.run(server, concurrency=4, warmup=2).path
    stored = responses_in(run / "passes")
    assert Counter(response["items"][0] for response in stored) == Counter(
        f"i{number_of(call):03}" for call in server.calls
    )
    roles = Counter(response["role"] for response in stored)
    assert roles.keys() == {"warm-up", "lead-in", "scored", "filler"}
    assert roles["scored"] == len(server.scored) == 12
    assert roles["warm-up"] == 2
    assert all(response["output_tokens"] == 20 for response in stored)


def test_a_request_that_was_given_up_is_recorded_and_is_no_failure_of_the_server(harness):
    async def script(call):
        await call.answer(wait=1000 if call is server.calls[0] else 0.1)

    server = harness.mock(script)
    run = harness.run(server, concurrency=4)
    (stored,) = read_run(run.path).passes
    assert len(stored.scored + stored.unscored) == len(server.calls)
    assert [response.failure for response in stored.unscored if response.failure] == ["abandoned"]
    assert run.conditions["rate_basis"][0] == "steady"


@pytest.mark.parametrize(("concurrency", "role"), [(2, "check"), ("auto", "search")])
def test_what_is_sent_before_the_passes_is_recorded_too(harness, concurrency, role):
    server = harness.mock()
    run = harness.run(
        server, concurrency=concurrency, auto_seconds=5, preflight=True, warmup=1
    ).path
    before = responses_in(run / "preparation")
    assert role in {response["role"] for response in before}
    assert len(before) + len(responses_in(run / "passes")) == len(server.calls)
