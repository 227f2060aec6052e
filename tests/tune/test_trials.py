"""A tune of servers that it starts itself, in real time."""

import signal
import subprocess

from tests.support.helpers import EVALKIT, free_port, is_listening, wait_until
from tests.support.managed import daemons_alive, managed, race_file


def test_settings_are_searched_and_ctrl_c_loses_no_trial_and_leaves_no_server(cli, tmp_path):
    port = free_port()
    backend = managed(port, "--first-token", "{wait}") | {"settings": {"wait": [0.2, "no", 0.01]}}
    race_file(tmp_path, {"a": backend}, concurrency=[2])
    arguments = ["tune", "race.toml", "--variant", "default", "--tolerance", "0.5", "-o", "run"]
    process = subprocess.Popen(
        [*EVALKIT, *arguments],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    passes = tmp_path / "run" / "passes"
    wait_until(lambda: len(list(passes.glob("*"))) > 1)
    process.send_signal(signal.SIGINT)
    assert "--resume" in process.communicate()[1]
    assert process.returncode == 130
    assert not is_listening(port)
    assert not daemons_alive(tmp_path)
    first = min(passes.iterdir())
    before = first.read_bytes()

    found = cli(*arguments, "--resume", "--json").json()
    assert first.read_bytes() == before
    assert found["verdict"] == "confirmed"
    assert found["winner"]["setting"] == {"wait": 0.01}
    assert found["launch_command"].endswith("--first-token 0.01")
    assert [setup["setting"] for setup in found["rejected"]] == [{"wait": "no"}]
    assert not is_listening(port)
