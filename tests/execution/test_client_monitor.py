"""The client's watch on itself."""

from evalkit import clock
from tests.support.helpers import codes, findings


def test_a_healthy_client_is_not_flagged_and_one_on_a_full_core_is(harness, monkeypatch):
    server, settings = harness.simulator(slots=1), {"concurrency": [1, 4], "warmup": 1}
    assert codes(harness.report(server, **settings)) == {"simulated", "queueing"}
    monkeypatch.setattr(clock, "cpu_time", clock.now)
    report = harness.report(server, **settings)
    assert "--workers" in findings(report, "client_bound")[0]["remedy"]
    assert "queueing" not in codes(report)


def test_a_client_that_is_kept_waiting_for_the_cpu_is_flagged(harness):
    async def starving(call):
        harness.stall(0.08)
        await call.answer()

    assert "client_bound" in codes(harness.report(harness.mock(starving)))
