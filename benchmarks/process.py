"""Running a command while watching its whole process tree."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Usage:
    output: str
    wall_s: float
    cpu_s: float
    peak_mb: float  # of the largest single process
    tree_mb: list[tuple[float, float]]  # summed RSS, by perf_counter time


def watch(
    command: list[object],
    folder: Path,
    env: dict[str, str] | None = None,
    limit_s: float = 600,
    exit_codes: tuple[int, ...] = (0,),
) -> Usage:
    began, cpu_by_process, tree_mb = time.perf_counter(), {}, []
    out, err = folder / "stdout", folder / "stderr"
    with out.open("w") as stdout, err.open("w") as stderr:
        child = subprocess.Popen(
            list(map(str, command)), stdout=stdout, stderr=stderr, env=os.environ | (env or {})
        )
    root = psutil.Process(child.pid)
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        with suppress(psutil.Error):
            tree = [root, *root.children(recursive=True)]
            cpu_by_process |= {member.pid: sum(member.cpu_times()[:2]) for member in tree}
            tree_mb.append(
                (time.perf_counter(), sum(member.memory_info().rss for member in tree) / 1e6)
            )
            if time.perf_counter() - began > limit_s:
                for member in tree:
                    member.kill()
        time.sleep(min(0.005 + (time.perf_counter() - began) / 100, 0.25))
    _, status, usage = ended
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in exit_codes:
        raise RuntimeError(f"{command[0]} failed: {(out.read_text() + err.read_text())[-1500:]}")
    # The kernel's count misses children that nobody waited for; the polled one, a last moment.
    cpu_s = max(usage.ru_utime + usage.ru_stime, sum(cpu_by_process.values()))
    wall_s = time.perf_counter() - began
    return Usage(out.read_text(), wall_s, cpu_s, usage.ru_maxrss / 1e3, tree_mb)
