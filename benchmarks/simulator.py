"""Simulated servers in processes of their own, and their record of the true timings."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.request import ProxyHandler, build_opener

EVALKIT = [sys.executable, "-m", "evalkit"]


@contextmanager
def simulator(**behaviour: Any) -> Iterator[str]:
    command = [*EVALKIT, "simulate", "--port", "0"]
    for name, value in behaviour.items():
        text = ",".join(f"{k}:{v}" for k, v in value.items()) if isinstance(value, dict) else value
        command += ["--" + name.removesuffix("_s").replace("_", "-"), str(text)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


@contextmanager
def light_server(kind: str) -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.light", kind]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().decode().strip()


def true_timings(url: str) -> list[dict[str, float]]:
    """Every reply since this was last asked."""
    with build_opener(ProxyHandler({})).open(f"{url}/timings") as reply:
        return json.load(reply)
