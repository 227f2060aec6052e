"""Other work on the machine of a local backend."""

import psutil
import pytest
from pytest import approx

from evalkit.servers import machine as cpu
from tests.support.helpers import codes, findings


def race_with(harness, monkeypatch, idle_s, server_s):
    """A pass of ten seconds on two cores."""
    readings = [
        cpu.CpuTimes(2, 100, 50, {1: 5}),
        cpu.CpuTimes(2, 120, 50 + idle_s, {1: 5 + server_s}),
    ]
    monkeypatch.setattr("evalkit.verbs.race.runner.read_cpu_times", lambda _: readings.pop(0))
    return harness.report(harness.mock())


def test_a_crowded_machine_is_a_finding_and_a_doubt(harness, monkeypatch):
    report = race_with(harness, monkeypatch, idle_s=1, server_s=10)
    assert "45% of this machine's cores" in findings(report, "machine_busy")[0]["message"]
    assert "machine_busy" in report["recommendation"]["caveats"][0]


@pytest.mark.parametrize(("idle_s", "server_s"), [(0, 19), (10, 2)])
def test_the_servers_own_work_and_work_beside_idle_cores_are_not(
    harness, monkeypatch, idle_s, server_s
):
    assert "machine_busy" not in codes(race_with(harness, monkeypatch, idle_s, server_s))


def test_the_machine_is_read_only_where_the_servers_own_work_can_be_seen(monkeypatch):
    here = psutil.Process()
    assert cpu.read_cpu_times([here]).ours_s[here.pid] == approx(sum(here.cpu_times()[:4]), rel=0.5)
    assert cpu.read_cpu_times([]) is None
    monkeypatch.setattr(psutil.Process, "name", lambda _: "docker-proxy")
    assert cpu.read_cpu_times([here]) is None
