"""Reading NVIDIA GPUs through NVML. What a GPU does not report is absent, never zero."""

from collections.abc import Callable
from functools import cache
from typing import Any

import pynvml

from evalkit.store.facts import Sample


def _query(call: Callable[..., Any], *arguments: object) -> Any:
    """Return an NVML call's result, or None if it fails."""
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


@cache
def devices() -> list[Any]:
    """Return the handles of the GPUs that this process may use."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    # In a container or a cluster's job, some may be denied to us.
    handles = (_query(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count))
    return [handle for handle in handles if handle is not None]


def description() -> dict[str, Any]:
    """Return the GPU fields of a `Host`: the names, and the driver's and CUDA's versions."""
    if not devices():
        return {}
    cuda = _query(pynvml.nvmlSystemGetCudaDriverVersion)
    return {
        "gpus": [_query(pynvml.nvmlDeviceGetName, device) or "unnamed" for device in devices()],
        "gpu_driver": _query(pynvml.nvmlSystemGetDriverVersion),
        "cuda": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",
    }


def _total(readings: list[Any]) -> Any:
    """Return the sum of the readings, or None if any is missing."""
    return sum(readings) if readings and None not in readings else None


def _is_readable(device: Any) -> bool:
    """Return whether a GPU can be queried: access is not denied, and it is not lost."""
    try:
        pynvml.nvmlDeviceGetMemoryInfo(device)
    except pynvml.NVMLError as error:
        return error.value not in (pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_GPU_IS_LOST)
    return True


def read_into(sample: Sample, server_pids: set[int]) -> None:
    """Add the readings of the server's GPUs to a sample; of all GPUs if those are unknown."""
    listed = [
        (device, _query(pynvml.nvmlDeviceGetComputeRunningProcesses, device) or [])
        for device in devices()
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
    memories = [_query(pynvml.nvmlDeviceGetMemoryInfo, device) for device in used]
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
    rates = [_query(pynvml.nvmlDeviceGetUtilizationRates, device) for device in used]
    if (busy := _total([rate and rate.gpu for rate in rates])) is not None:
        sample.gpu_busy = busy / 100 / len(used)
    milliwatts = _total([_query(pynvml.nvmlDeviceGetPowerUsage, device) for device in used])
    sample.gpu_watts = milliwatts / 1000 if milliwatts else None
