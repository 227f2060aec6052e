"""Race files whose servers evalkit starts itself."""

import sys

import psutil
import tomli_w

from tests.support.helpers import simulator_command, write_panel

# Leaves behind a child that detaches from it, then becomes the server.
WITH_A_DAEMON = """
import os, subprocess, sys
sleeper = [sys.executable, "-c", "import time; time.sleep(200)"]
launch = f"import subprocess; print(subprocess.Popen({sleeper}, start_new_session=True).pid)"
subprocess.run([sys.executable, "-c", launch], stdout=open("daemons", "a"))
os.execv(sys.argv[1], sys.argv[1:])
"""


def race_file(folder, backends, **settings):
    write_panel(folder / "panel", 24)
    race = {"panel": "panel", "concurrency": [1, 2], "repeats": 2, "backends": backends}
    (folder / "race.toml").write_text(tomli_w.dumps(race | settings))


def managed(port, *options):
    start = [sys.executable, "-c", WITH_A_DAEMON, *simulator_command(port, *options)]
    return {"url": f"http://127.0.0.1:{port}", "start": start}


def daemons_alive(folder):
    return [
        pid for pid in map(int, (folder / "daemons").read_text().split()) if psutil.pid_exists(pid)
    ]
