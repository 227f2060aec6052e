"""Starting, identifying and stopping servers."""

import json
import sys

from tests.support.helpers import (
    findings,
    free_port,
    is_listening,
    simulator_process,
)
from tests.support.managed import daemons_alive, managed, race_file


def test_replicas_that_serve_different_things_are_refused(harness):
    mixed = [harness.mock(engine="vllm").url, harness.mock(engine="llamacpp").url]
    report = harness.report(backends={"fleet": {"url": mixed}, "one": harness.mock().url})
    assert "replicas differ" in findings(report, "unusable")[0]["message"]


def test_backends_take_turns_on_one_port_and_a_failed_start_is_a_result(cli, tmp_path):
    port = free_port()
    dying = [sys.executable, "-c", "print('loading'); exit('out of memory')"]
    backends = {
        "each-level": managed(port, "--slots", "{concurrency}"),
        "once": managed(port, "--model", "$HOME; other"),
        "dying": {"url": f"http://127.0.0.1:{port}", "start": dying},
        "absent": {"url": f"http://127.0.0.1:{port}", "start": ["no-such-program"]},
        "silent": managed(free_port()) | {"url": f"http://127.0.0.1:{port}", "start_timeout": 0.5},
    }
    race_file(tmp_path, backends, repeats=1)
    result = cli("run", "race.toml", "-o", "run", "--json")
    report = result.json()
    assert result.code == 0
    assert [row["valid"] for row in report["conditions"]] == [24] * 4
    assert report["backends"][1]["identity"]["model"] == "$HOME; other"
    assert report["conditions"][0]["server_gib"] > 0
    servers = json.loads((tmp_path / "run" / "manifest.json").read_text())["backends"]
    assert [len(servers[name]["startups_s"]) for name in ("each-level", "once")] == [3, 2]
    dead, absent, silent = findings(report, "start_failed")
    assert set(dead["detail"].splitlines()) == {"loading", "out of memory"}
    assert "cannot run no-such-program" in absent["message"]
    assert "not ready in 0.5 s" in silent["message"]
    assert not is_listening(port)
    assert daemons_alive(tmp_path) == []


def test_a_taken_port_is_never_measured(cli, tmp_path):
    with simulator_process() as url:
        race_file(tmp_path, {"a": managed(int(url.rpartition(":")[2]))})
        result = cli("run", "race.toml", "--json")
    assert result.code == 4
    assert result.json()["conditions"] == []
    assert "already taken" in findings(result.json(), "start_failed")[0]["message"]
