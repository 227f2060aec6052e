"""Describe this machine, and sample its CPU, memory and GPUs during a pass."""

import asyncio
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import psutil
import pynvml

from evalkit import clock
from evalkit.client.probe import Address
from evalkit.store.facts import CpuUse, Sample
from evalkit.store.manifest import Host

_MIN_CPU_INTERVAL_S = 0.5  # the system counts in hundredths of a second
# The server behind one of these would look like other work.
_PROXY_PROCESSES = (
    "docker",
    "com.docker",
    "rootless",
    "podman",
    "conmon",
    "pasta",
    "slirp",
    "nginx",
)

_SAMPLE_EVERY_S = 0.5
# A port that one of these listens on leads to another machine.
_TUNNEL_PROCESSES = (
    "ssh",
    "autossh",
    "kubectl",
    "socat",
    "cloudflared",
    "gcloud",
    "code",
    "session-manager",
)


def _nvml(call: Callable[..., Any], *arguments: object) -> Any:
    """Return an NVML call's result, or None if it fails."""
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


@cache
def gpu_devices() -> list[Any]:
    """Return the handles of the GPUs that this process may use."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    # In a container or a cluster's job, some may be denied to us.
    handles = (_nvml(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count))
    return [handle for handle in handles if handle is not None]


def describe_gpus() -> dict[str, Any]:
    """Return the GPU fields of a `Host`: the names, and the driver's and CUDA's versions."""
    if not gpu_devices():
        return {}
    cuda = _nvml(pynvml.nvmlSystemGetCudaDriverVersion)
    return {
        "gpus": [_nvml(pynvml.nvmlDeviceGetName, device) or "unnamed" for device in gpu_devices()],
        "gpu_driver": _nvml(pynvml.nvmlSystemGetDriverVersion),
        "cuda": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",
    }


def _total(readings: list[Any]) -> Any:
    """Return the sum of the readings, or None if there are none or any is missing."""
    if not readings or None in readings:
        return None
    return sum(readings)


def _is_readable(device: Any) -> bool:
    """Return whether a GPU can be queried: access is not denied, and it is not lost."""
    try:
        pynvml.nvmlDeviceGetMemoryInfo(device)
    except pynvml.NVMLError as error:
        return error.value not in (pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_GPU_IS_LOST)
    return True


def add_gpu_readings(sample: Sample, server_pids: set[int]) -> None:
    """Add GPU memory, use and power to a sample: of the server's GPUs, or else of all."""
    listed = [
        (device, _nvml(pynvml.nvmlDeviceGetComputeRunningProcesses, device) or [])
        for device in gpu_devices()
        if _is_readable(device)
    ]
    of_server = [
        (device, server_processes)
        for device, processes in listed
        if (server_processes := [process for process in processes if process.pid in server_pids])
    ]
    used = [device for device, _ in of_server or listed]
    by_process = _total(
        [process.usedGpuMemory for _, processes in of_server or listed for process in processes]
    )
    memories = [_nvml(pynvml.nvmlDeviceGetMemoryInfo, device) for device in used]
    by_device = _total([memory and memory.used for memory in memories])
    if of_server and by_process is not None:
        sample.gpu_bytes = by_process
        sample.gpu_memory_of = "server"
    elif by_device is not None:
        sample.gpu_bytes = by_device
        sample.gpu_memory_of = "device"
    elif by_process is not None:  # unified memory has no figure for the device
        sample.gpu_bytes = by_process
        sample.gpu_memory_of = "all processes"
    rates = [_nvml(pynvml.nvmlDeviceGetUtilizationRates, device) for device in used]
    if (busy := _total([rate and rate.gpu for rate in rates])) is not None:
        sample.gpu_busy = busy / 100 / len(used)
    milliwatts = _total([_nvml(pynvml.nvmlDeviceGetPowerUsage, device) for device in used])
    sample.gpu_watts = milliwatts / 1000 if milliwatts else None


class CpuTimes(NamedTuple):
    """Cumulative CPU seconds, over the cores that evalkit may use."""

    cores: int
    total_s: float
    idle_s: float
    ours_s: dict[int, float]  # evalkit's and the server's, by process


def read_cpu_times(serving: list[psutil.Process]) -> CpuTimes | None:
    """Return the CPU times so far, or None if the server's work cannot be told from the rest."""
    with suppress(psutil.Error, IndexError):
        if not serving or any(
            process.name().lower().startswith(_PROXY_PROCESSES) for process in serving
        ):
            return None
        client = psutil.Process()
        cores = psutil.cpu_times(percpu=True)
        if hasattr(client, "cpu_affinity"):
            cores = [cores[n] for n in client.cpu_affinity()]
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


def cpu_use_between(before: CpuTimes | None, after: CpuTimes | None) -> CpuUse | None:
    """Return the shares of idle time and other work between two readings, if far enough apart."""
    if not before or not after:
        return None
    total_s = after.total_s - before.total_s
    if total_s < _MIN_CPU_INTERVAL_S * after.cores:
        return None
    ours_s = sum(spent - before.ours_s.get(pid, 0) for pid, spent in after.ours_s.items())
    idle = (after.idle_s - before.idle_s) / total_s
    return CpuUse(idle=idle, other_work=max(1 - idle - ours_s / total_s, 0))


def describe_host() -> Host:
    """Return this machine's system, CPUs, memory and GPUs."""
    return Host(
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        cpus=os.cpu_count(),
        memory_gib=round(psutil.virtual_memory().total / 2**30, 1),
        **describe_gpus(),
    )


def listeners(addresses: list[Address]) -> list[psutil.Process]:
    """Return the processes that listen on the addresses' ports, as far as this user may see."""
    ports = {address.port for address in addresses}
    with suppress(psutil.Error):
        return [
            psutil.Process(socket.pid)
            for socket in psutil.net_connections("tcp")
            if socket.status == psutil.CONN_LISTEN and socket.laddr and socket.pid
            if socket.laddr.port in ports
        ]
    return []


def is_tunnel(process: psutil.Process) -> bool:
    """Return whether a listening process is a tunnel to another machine."""
    with suppress(psutil.Error):
        return process.name().lower().startswith(_TUNNEL_PROCESSES)
    return False


class Sampler:
    """Samples a backend that runs on this machine."""

    def __init__(
        self, supervisor_pid: int | None, serving: list[psutil.Process], on_gpu: bool
    ) -> None:
        self._supervisor_pid = supervisor_pid
        self.serving = serving
        self._on_gpu = on_gpu and bool(gpu_devices())

    async def run(self, emit: Callable[[Sample], None]) -> None:
        """Emit samples until cancelled. Return at once if there is nothing to sample."""
        began = clock.now()
        while self._on_gpu or self._supervisor_pid:
            emit(await asyncio.to_thread(self._take_sample, clock.now() - began))
            await asyncio.sleep(_SAMPLE_EVERY_S)

    def _take_sample(self, at_s: float) -> Sample:
        """Return a sample of the server's memory and CPU time, and of the GPU if it uses one."""
        sample = Sample(at_s=at_s)
        tree: set[psutil.Process] = set()
        with suppress(psutil.Error):  # a process that ends mid-reading voids the reading
            if self._supervisor_pid:
                tree.update(psutil.Process(self._supervisor_pid).children(recursive=True))
            # In a container the server is not our descendant, and its launcher is not the server.
            if tree and tree.issuperset(self.serving):
                times = [process.cpu_times() for process in tree]
                sample.server_bytes = sum(process.memory_info().rss for process in tree)
                sample.server_cpu_s = sum(time.user + time.system for time in times)
            for process in set(self.serving) - tree:
                tree.update([process, *process.children(recursive=True)])
        if self._on_gpu:
            add_gpu_readings(sample, {process.pid for process in tree})
        return sample
