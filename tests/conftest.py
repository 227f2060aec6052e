import gc
import json
from contextlib import AsyncExitStack
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import settings

import evalkit
from evalkit import clock
from evalkit.cli.main import exit_code_of
from evalkit.client.endpoint import Endpoint
from evalkit.servers import machine
from evalkit.servers.model_check import RecheckCounts
from evalkit.servers.simulator import Behaviour, Simulator
from tests.support.helpers import write_panel
from tests.support.mock import Mock
from tests.support.stored import FakeRuns
from tests.support.virtual import VirtualLoop

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


class Harness:
    """Servers and races on real sockets, with a virtual clock."""

    def __init__(self, folder, loop, servers):
        self.folder, self._loop, self._servers = folder, loop, servers
        self._names = count(1)

    def panel(self, size=12, **options):
        return write_panel(self.folder / f"panel{next(self._names)}", size, **options)

    def stall(self, seconds):
        """Time passes while the loop cannot run."""
        self._loop.jumping.now += seconds

    def serve(self, server):
        return self._loop.run_until_complete(self._servers.enter_async_context(server.listening(0)))

    def mock(self, *script, **options):
        self.serve(mock := Mock(*script, **options))
        return mock

    def simulator(self, **behaviour):
        simulator = Simulator(Behaviour(**{"tokens": 3, "gap_s": 0.1} | behaviour))
        simulator.backend = {"url": self.serve(simulator)}
        return simulator

    def run(self, *servers, **settings):
        """By default one bare pass of 12 items, one at a time, on backends a, b, c..."""
        bare = {"concurrency": 1, "repeats": 1, "warmup": 0, "preflight": False, "quiet": True}
        bare["backends"] = {name: one.backend for name, one in zip("abcde", servers, strict=False)}
        bare["output"] = self.folder / f"run{next(self._names)}"
        if "prompt_tokens" in settings:
            return evalkit.decode(**bare | settings)
        return evalkit.run(**bare | {"panel": settings.get("panel") or self.panel()} | settings)

    def report(self, *servers, **settings):
        return self.run(*servers, **settings).report().to_dict()

    def condition(self, *servers, **settings):
        return self.report(*servers, **settings)["conditions"][0]


@pytest.fixture
def harness(tmp_path, monkeypatch):
    loop, servers = VirtualLoop(), AsyncExitStack()
    monkeypatch.setattr(clock, "now", loop.time)
    monkeypatch.setattr(clock, "cpu_time", lambda: 0.0)
    monkeypatch.setattr(clock, "run", loop.run_until_complete)
    monkeypatch.setattr(machine, "gpu_devices", list)
    monkeypatch.setattr(machine, "listeners", lambda _: [])
    yield Harness(tmp_path, loop, servers)
    loop.run_until_complete(servers.aclose())
    loop.close()


@pytest.fixture(params=["lean", "aiohttp"])
def each_transport(request, monkeypatch):
    if request.param == "aiohttp":
        monkeypatch.setattr(Endpoint, "transport", "aiohttp")
    return request.param


@pytest.fixture
def trusted_model(monkeypatch):
    """The model is not asked again about its old answers, so that a test can count the others."""

    async def agree(requester, variant, known, *_):
        return RecheckCounts(len(known))

    for module in ("label.model_watch", "race.runner"):
        monkeypatch.setattr(f"evalkit.verbs.{module}.ask_again", agree)


@pytest.fixture
def fake_runs(tmp_path):
    return FakeRuns(tmp_path)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        capsys.readouterr()
        code = exit_code_of([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, json=lambda: json.loads(out))

    return invoke


@pytest.fixture
def one_thread(monkeypatch):
    """llama.cpp's threads spin while they wait for each other, which crawls on a busy machine."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """The collector would otherwise go through every imported library again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)
