"""Samples of the machine."""

from types import SimpleNamespace

import psutil
import pynvml
import pytest
from pytest import approx

import evalkit
from evalkit.servers import machine
from evalkit.store.facts import Sample
from tests.support.helpers import simulator_process

GIB = 2**30


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def two_gpus(monkeypatch):
    """NVML's answers for two cards: process 1 is on the first, and process 2 on the second."""
    answers = {
        "nvmlDeviceGetName": lambda device: "Card",
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlSystemGetCudaDriverVersion": lambda: 13020,
        "nvmlDeviceGetMemoryInfo": lambda device: SimpleNamespace(used=10 * device * GIB),
        "nvmlDeviceGetUtilizationRates": lambda device: SimpleNamespace(gpu=40 * device),
        "nvmlDeviceGetPowerUsage": lambda device: 100_000 * device,
        "nvmlDeviceGetComputeRunningProcesses": lambda device: [
            SimpleNamespace(pid=device, usedGpuMemory=7 * device * GIB)
        ],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.setattr(machine, "gpu_devices", lambda: [1, 2])


def reading(*pids):
    machine.add_gpu_readings(sample := Sample(at_s=0), set(pids))
    return sample.gpu_bytes and sample.gpu_bytes / GIB, sample.gpu_memory_of, sample.gpu_watts


def test_only_the_servers_own_gpu_counts_where_its_processes_are_seen(two_gpus):
    assert reading(2) == (14, "server", 200)
    assert reading(99) == (30, "device", 300)


def test_unified_memory_is_read_by_process_and_unsupported_is_not_zero(two_gpus, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", unsupported)
    assert reading(1) == (7, "server", 100)
    assert reading(99) == (21, "all processes", 300)
    for name in ("nvmlDeviceGetPowerUsage", "nvmlDeviceGetComputeRunningProcesses"):
        monkeypatch.setattr(pynvml, name, unsupported)
    assert reading(1) == (None, None, None)


def test_samples_reach_the_report_and_never_a_remote_backend(two_gpus, tmp_path, monkeypatch):
    def race(name, backends):
        settings = {"concurrency": 1, "repeats": 1, "quiet": True, "output": tmp_path / name}
        return evalkit.run(panel="demo", backends=backends, **settings).report().to_dict()

    monkeypatch.setattr(machine, "_SAMPLE_EVERY_S", 0.02)
    with simulator_process() as url:
        report = race("run", {"here": url, "remote": {"url": url, "local": False}})
        monkeypatch.setattr(psutil.Process, "name", lambda _: "ssh")
        tunnelled = race("tunnelled", {"a": url})["conditions"][0]
    here, remote = report["conditions"]
    assert here["gpu_gib"] == approx(30)
    assert here["gpu_busy"] == approx(0.6)
    assert here["valid_per_wh"] == approx(here["valid_per_s"] * 3600 / 300)
    assert remote["gpu_gib"] is None
    assert remote["valid_per_wh"] is None
    assert tunnelled["gpu_gib"] is None
    host = report["runs"][0]["host"]
    assert host["gpus"] == ["Card", "Card"]
    assert host["gpu_driver"] == "580.1"
    assert host["cuda"] == "13.2"


@pytest.mark.parametrize("denied", ["nvmlDeviceGetHandleByIndex", "nvmlDeviceGetMemoryInfo"])
def test_a_gpu_that_denies_access_hides_no_other(monkeypatch, denied):
    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetMemoryInfo": lambda device: SimpleNamespace(used=10 * GIB),
        "nvmlDeviceGetUtilizationRates": lambda device: SimpleNamespace(gpu=40),
        "nvmlDeviceGetPowerUsage": lambda device: 100_000,
        "nvmlDeviceGetComputeRunningProcesses": lambda device: [],
    }

    def denying(device):
        if device == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return answers[denied](device)

    for name, answer in (answers | {denied: denying}).items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.setattr(machine, "gpu_devices", machine.gpu_devices.__wrapped__)
    machine.add_gpu_readings(sample := Sample(at_s=0), set())
    assert (sample.gpu_bytes, sample.gpu_watts) == (10 * GIB, 100)
