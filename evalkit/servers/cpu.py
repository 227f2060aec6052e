"""Measuring how much CPU time other processes took during a pass."""

from contextlib import suppress
from typing import NamedTuple

import psutil

from evalkit.store.facts import CpuUse

_SHORTEST_S = 0.5  # the system counts in hundredths of a second
# The server behind one of these would look like other work.
_PROXIES = ("docker", "com.docker", "rootless", "podman", "conmon", "pasta", "slirp", "nginx")


class CpuTimes(NamedTuple):
    """Running totals of seconds, over the cores that evalkit may use."""

    cores: int
    total_s: float
    idle_s: float
    ours_s: dict[int, float]  # evalkit's and the server's, by process


def read(serving: list[psutil.Process]) -> CpuTimes | None:
    """Return the CPU times so far, or None if the server's work cannot be told from the rest."""
    with suppress(psutil.Error, IndexError):
        if not serving or any(process.name().lower().startswith(_PROXIES) for process in serving):
            return None
        client = psutil.Process()
        times = psutil.cpu_times(percpu=True)
        cores = (
            [times[n] for n in client.cpu_affinity()] if hasattr(client, "cpu_affinity") else times
        )
        processes = {
            process
            for root in (client, *serving)
            for process in (root, *root.children(recursive=True))
        }
        return CpuTimes(
            cores=len(cores),
            total_s=sum(sum(core) - getattr(core, "guest", 0) for core in cores),
            idle_s=sum(core.idle + getattr(core, "iowait", 0) for core in cores),
            ours_s={process.pid: sum(process.cpu_times()[:4]) for process in processes},
        )
    return None


def use_between(before: CpuTimes | None, after: CpuTimes | None) -> CpuUse | None:
    """Return the shares of idle time and other work between two readings, if far enough apart."""
    if (
        not before
        or not after
        or (total_s := after.total_s - before.total_s) < _SHORTEST_S * after.cores
    ):
        return None
    ours_s = sum(spent - before.ours_s.get(pid, 0) for pid, spent in after.ours_s.items())
    idle = (after.idle_s - before.idle_s) / total_s
    return CpuUse(idle=idle, other_work=max(1 - idle - ours_s / total_s, 0))
