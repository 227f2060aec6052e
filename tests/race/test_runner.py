"""The order of passes, and backends that lose their turn."""

import asyncio

from tests.support.helpers import findings


def test_a_hung_server_gives_up_its_turn(harness, monkeypatch):
    monkeypatch.setattr("evalkit.execution.sender._TICK_S", 600)
    hung = harness.mock(lambda call: asyncio.sleep(1e6))
    report = harness.report(hung, harness.mock())
    assert len(hung.calls) == 4
    assert [row["backend"] for row in report["conditions"]] == ["b"]
    assert "hung" in findings(report, "unusable")[0]["message"]


def test_rounds_alternate_and_share_an_order_and_unscored_prompts_are_unique(harness):
    arrivals = []

    def server(name):
        async def script(call):
            arrivals.append((name, call))
            await call.answer()

        return harness.mock(script)

    harness.run(server("a"), server("b"), repeats=3, warmup=3)
    scored = [(name, call.prompt) for name, call in arrivals if call.scored]
    passes = [scored[start : start + 12] for start in range(0, 72, 12)]
    assert [calls[0][0] for calls in passes] == list("abbaab")
    orders = [tuple(prompt for _, prompt in calls) for calls in passes]
    assert orders[0::2] == orders[1::2]
    assert len(set(orders)) == 3
    unscored = [call.prompt for _, call in arrivals if not call.scored]
    assert len(set(unscored)) == len(unscored) == 6 * 3
