"""Servers that go away during a run."""

import pytest
from pytest import approx

from evalkit import clock
from tests.support.helpers import codes, findings


def assert_whole_with_an_outage(report, rates):
    assert [row["valid_per_s"] for row in report["conditions"]] == approx(rates, rel=0.01)
    assert all(row["valid"] == row["attempted"] for row in report["conditions"])
    assert "outage" in codes(report)
    assert "incomplete_run" not in codes(report)


@pytest.mark.parametrize("after_s", [0.5, 2, 4, 7, 14])
def test_a_closed_port_is_waited_for_and_its_pass_redone(harness, after_s):
    server = harness.simulator(outage=(after_s, 4))
    run = harness.run(server, concurrency=[1, 4], repeats=2, warmup=1, preflight=True)
    assert_whole_with_an_outage(run.report().to_dict(), [2.5, 10])


def away(harness, how, from_s, until_s):
    async def script(call):
        if from_s < clock.now() - began < until_s:
            return call.hang_up() if how == "hangs up" else call.refuse(502)
        return await call.answer()

    began = clock.now()
    return harness.mock(script, engine="vllm")


@pytest.mark.parametrize("how", ["hangs up", "bad gateway"])
@pytest.mark.parametrize("concurrency", [1, 4])
def test_so_is_a_server_behind_something_that_stays_up(harness, how, concurrency):
    run = harness.run(away(harness, how, 0.5, 4.5), concurrency=concurrency, repeats=2, warmup=1)
    assert_whole_with_an_outage(run.report().to_dict(), [5 * concurrency])
    (first_attempt,) = (run.path / "set-aside").iterdir()
    assert '"failure"' in first_attempt.read_text()


def test_an_outage_does_not_end_the_search(harness):
    report = harness.report(harness.simulator(outage=(5, 4)), concurrency="auto", warmup=1)
    assert_whole_with_an_outage(report, [2.5, 10, 20, 20])


def test_a_server_that_stays_away_is_given_up_and_resuming_redoes_its_pass(harness, tmp_path):
    servers, began = (away(harness, "hangs up", 1, 200), harness.mock()), clock.now()
    settings = {"output": tmp_path / "run", "panel": harness.panel(), "repeats": 3, "resume": True}
    report = harness.report(*servers, **settings)
    assert clock.now() - began < 60
    assert "was not back in 30 s" in findings(report, "unusable")[0]["message"]
    assert report["conditions"][0]["outcomes"]["connection_error"] > 0
    assert report["conditions"][1]["valid"] == 36
    harness.stall(200)
    assert [row["valid"] for row in harness.report(*servers, **settings)["conditions"]] == [36, 36]


def test_a_load_that_brings_its_server_down_is_not_tried_for_ever(harness):
    down_until = 0

    async def script(call):
        nonlocal down_until
        if call.scored and len(server.scored) % 12 == 5:
            down_until = clock.now() + 3
        return call.refuse(503) if clock.now() < down_until else await call.answer()

    server = harness.mock(script)
    report = harness.report(server)
    assert len(server.scored) == 3 * 12
    assert report["conditions"][0]["valid"] == 4
    assert {"outage", "failures"} <= codes(report)
