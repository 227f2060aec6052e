"""Interruptions and resuming, most with real processes in real time."""

import json
import os
import pty
import resource
import signal
import subprocess
from collections import Counter

import pytest

import evalkit
from tests.support.helpers import (
    EVALKIT,
    codes,
    findings,
    free_port,
    is_listening,
    simulator_process,
    wait_until,
)
from tests.support.managed import daemons_alive, managed, race_file


def start_run(folder, *more, **options):
    command = [*EVALKIT, "run", "race.toml", "-o", "run", "--json", *more]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, text=True, **pipes | options)


def passes(folder):
    return sorted((folder / "run" / "passes").glob("*.jsonl"))


def assert_complete(folder, count=4):
    rows = evalkit.load_run(folder / "run").responses
    sent = Counter(zip(rows["concurrency"], rows["pass"], rows["id"], strict=True))
    assert len(sent) == 24 * count
    assert set(sent.values()) == {1}
    assert len(passes(folder)) == count


@pytest.mark.parametrize(("how", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_leaves_no_server_and_is_reported_and_resumed(cli, tmp_path, how, code):
    port = free_port()
    race_file(tmp_path, {"a": managed(port)})
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
    process = start_run(tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: len(passes(tmp_path)) > 1)
    process.send_signal(how)
    _, errors = process.communicate()
    assert process.returncode == code
    assert "Traceback" not in errors
    wait_until(lambda: not is_listening(port) and not daemons_alive(tmp_path))
    finished = passes(tmp_path)[0].read_bytes()
    assert "incomplete_run" in codes(cli("report", "run", "--json").json())
    assert "incomplete_run" not in codes(
        cli("run", "race.toml", "-o", "run", "--resume", "--json").json()
    )
    assert passes(tmp_path)[0].read_bytes() == finished
    assert_complete(tmp_path)


@pytest.mark.parametrize("room", [300, 5000])
def test_a_full_disk_is_named_and_resumed(cli, tmp_path, room):
    with simulator_process() as url:
        race_file(tmp_path, {"a": {"url": url}})
        limit = resource.RLIMIT_FSIZE, (room, room)
        process = start_run(tmp_path, preexec_fn=lambda: resource.setrlimit(*limit))
        _, errors = process.communicate()
        assert process.returncode == 4
        assert "--resume" in errors
        assert "Traceback" not in errors
        assert cli("run", "race.toml", "-o", "run", "--resume").code == 0
    assert_complete(tmp_path)


@pytest.mark.usefixtures("trusted_model")
def test_a_pass_cut_at_any_byte_is_redone_and_the_rest_kept(harness, tmp_path):
    server, settings = harness.mock(), {"panel": harness.panel(24), "output": tmp_path / "run"}
    harness.run(server, repeats=2, **settings)
    for kept in (0, 10, 500, -400, -20, -2):
        last = passes(tmp_path)[-1]
        last.write_bytes(last.read_bytes()[:kept])
        server.calls.clear()
        harness.run(server, repeats=2, resume=True, **settings)
        assert len(server.calls) == 24
        assert_complete(tmp_path, 2)


def test_a_run_is_never_overwritten_nor_resumed_as_something_else(harness, tmp_path):
    server, output = harness.mock(engine="vllm"), tmp_path / "run"
    harness.run(server, output=output, repeats=2)
    for change, cause in [
        ({"resume": False}, "already holds a run"),
        ({"repeats": 3}, r"race has changed \(repeats\)"),
        ({"panel": harness.panel(13)}, "items have changed"),
        ({"panel": harness.panel(task="seed = 1")}, "task or schema has changed"),
        ({"output": harness.panel()}, "other files"),
    ]:
        with pytest.raises(evalkit.InputError, match=cause):
            harness.run(server, **{"output": output, "repeats": 2, "resume": True} | change)
    passes(tmp_path)[-1].unlink()
    server.routes["/version"] = {"version": "9.9"}
    report = harness.report(server, output=output, repeats=2, resume=True)
    assert "version 0.32.0 → 9.9" in findings(report, "unusable")[0]["message"]
    assert report["conditions"][0]["passes"] == 1


def test_a_backend_that_was_mended_by_an_upgrade_is_raced_on_resuming(harness, tmp_path):
    async def script(call):
        await call.answer() if "/mended" in old.routes else call.refuse(500)

    old, settings = (
        harness.mock(script, engine="vllm"),
        {"output": tmp_path / "run", "resume": True},
    )
    servers = harness.mock(), old
    assert len(harness.report(*servers, preflight=True, **settings)["conditions"]) == 1
    old.routes |= {"/mended": "", "/version": {"version": "9.9"}}
    report = harness.report(*servers, preflight=True, **settings)
    assert len(report["conditions"]) == 2
    assert findings(report, "unusable") == []


def test_two_runs_cannot_write_one_folder(cli, tmp_path):
    with simulator_process() as url:
        race_file(tmp_path, {"a": {"url": url}}, repeats=200)
        first = start_run(tmp_path)
        wait_until(lambda: passes(tmp_path))
        second = cli("run", "race.toml", "-o", "run", "--resume")
        first.kill()
        first.communicate()
    assert second.code == 2
    assert "another evalkit" in second.err


def race_with_few_files(tmp_path, hard):
    with simulator_process("--slots", 200) as url:
        race_file(tmp_path, {"a": {"url": url}}, concurrency=[200], repeats=1)
        limit = resource.RLIMIT_NOFILE, (100, hard)
        process = start_run(tmp_path, preexec_fn=lambda: resource.setrlimit(*limit))
        out, errors = process.communicate()
    return process.returncode, out, errors


def test_a_low_open_file_limit_is_raised(tmp_path):
    code, out, _ = race_with_few_files(tmp_path, hard=1024)
    assert code == 0
    assert json.loads(out)["conditions"][0]["valid"] == 24


def test_an_open_file_limit_that_cannot_be_raised_is_named(tmp_path):
    code, _, errors = race_with_few_files(tmp_path, hard=100)
    assert code == 2
    assert "ulimit -n 328" in errors


def test_a_run_finishes_after_its_pipes_close(tmp_path):
    with simulator_process() as url:
        race_file(tmp_path, {"a": {"url": url}})
        process = start_run(tmp_path)
        process.stderr.readline()
        process.stderr.close()
        process.stdout.close()
        assert process.wait() == 0
    assert_complete(tmp_path)


def test_a_run_finishes_after_its_terminal_closes(tmp_path):
    port, (screen, terminal) = free_port(), pty.openpty()
    race_file(tmp_path, {"a": managed(port)})
    streams = {"stdout": None, "stderr": None}
    process = start_run(
        tmp_path, preexec_fn=lambda: os.login_tty(terminal), close_fds=True, **streams
    )
    os.close(terminal)
    wait_until(lambda: passes(tmp_path))
    os.close(screen)
    assert process.wait() == 0
    assert_complete(tmp_path)
    assert not is_listening(port)
