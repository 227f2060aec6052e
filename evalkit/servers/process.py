"""Start, log and stop a server's process.

A `Launcher` turns a backend and a load into a `Launch`. A `ServerProcess` runs it, and
`KeptServer` keeps it running for the next pass or backend.
"""

import asyncio
import hashlib
import os
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from evalkit import clock
from evalkit.client.probe import Address, Probe, Unusable
from evalkit.servers import supervisor
from evalkit.servers.embedded import DEFAULT_MODEL, embedded_command, model_file
from evalkit.store.race import EMBEDDED, LEVEL_PLACEHOLDER, Backend, Load
from evalkit.store.secrets import Secrets

_LOG_TAIL_LINES = 20
_READY_POLL_S = 0.05


@dataclass(frozen=True)
class Launch:
    """The command, environment, addresses and model of one server start."""

    urls: list[str]
    model: str | None
    command: list[str]  # empty for a server that is already running
    env: dict[str, str]


@dataclass(frozen=True)
class Launcher:
    """Builds a backend's `Launch` for each load."""

    backend: Backend
    context: int
    gguf: Path | None = None  # the embedded server's model
    gguf_digest: str | None = None

    @classmethod
    def of(cls, backend: Backend, base: Path, context: int, *, decides: bool = False) -> "Launcher":
        """Return a backend's launcher. An embedded model is fetched now, before any timing."""
        if backend.url != EMBEDDED:
            return cls(backend, context)
        model = backend.model or DEFAULT_MODEL
        # The copy that can decide has the same weights, and so goes by the same digest.
        with model_file(model, base).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(backend, context, model_file(model, base, decides=decides), digest)

    @property
    def starts_for_each_load(self) -> bool:
        """Whether the launch depends on the concurrency, so that each load needs a restart."""
        backend = self.backend
        if self.gguf:
            return backend.slots is None
        return any(
            LEVEL_PLACEHOLDER in str(part) for part in [*backend.start, *backend.env.values()]
        )

    def launch(self, load: Load) -> Launch:
        """Return how to start the server for a load. The embedded server gets a free port."""
        backend = self.backend
        level = str(load.concurrency)
        env = {
            key: str(value).replace(LEVEL_PLACEHOLDER, level) for key, value in backend.env.items()
        }
        if not self.gguf:
            command = [part.replace(LEVEL_PLACEHOLDER, level) for part in backend.start]
            return Launch(backend.urls, backend.model, command, env)
        port = _free_port()
        model = Path(backend.model or DEFAULT_MODEL).name
        slots = str(backend.slots or level)
        command = embedded_command(self.gguf, model, port, slots, self.context)
        return Launch([f"http://127.0.0.1:{port}"], model, command, env)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return int(reserved.getsockname()[1])


async def require_free_port(address: Address, patience_s: float) -> None:
    """Raise Unusable if something already listens at an address where a server is to start."""
    deadline = clock.now() + patience_s
    while True:
        try:
            _, writer = await asyncio.wait_for(
                asyncio.open_connection(address.host, address.port), 5
            )
        except OSError:
            return
        writer.close()
        if clock.now() >= deadline:
            raise Unusable(
                f"port {address.port} is already taken: stop what listens there, choose another "
                "port, or remove start to race that server",
                "start_failed",
            )
        await asyncio.sleep(0.25)


class ServerProcess:
    """A server's command, run under a supervisor that ends it when evalkit ends."""

    def __init__(
        self, command: list[str], env: dict[str, str], cwd: Path, log: Path | None, secrets: Secrets
    ) -> None:
        self._tail: deque[str] = deque(maxlen=_LOG_TAIL_LINES)
        self._began = clock.now()
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", supervisor.__file__, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | env,
            cwd=cwd,
            start_new_session=True,  # Ctrl-C is for evalkit, which then stops it in order
            encoding="utf-8",
            errors="replace",
        )
        self._logger = threading.Thread(target=self._copy_log, args=(log, secrets), daemon=True)
        self._logger.start()

    @property
    def supervisor_pid(self) -> int:
        """The process whose descendants are the server."""
        return self._supervisor.pid

    @property
    def running(self) -> bool:
        """Whether the command has not yet exited."""
        return self._supervisor.poll() is None

    async def await_ready(self, probes: list[Probe], timeout_s: float) -> float:
        """Wait until every replica answers, and return how long the start took."""
        for probe in probes:
            while not await _is_ready(probe):
                if not self.running:
                    code = self._supervisor.returncode
                    raise self.failure(f"the server exited with code {code} before it was ready")
                if clock.now() - self._began > timeout_s:
                    raise self.failure(f"the server was not ready in {timeout_s:g} s")
                await asyncio.sleep(_READY_POLL_S)
        if not self.running:
            raise self.failure("the server exited, and another one answers on its port")
        return clock.now() - self._began

    def failure(self, message: str) -> Unusable:
        """Stop the server, and return the error of a failed start, with the end of its log."""
        self.stop()
        lines = [line for line in self._tail if line.strip()]
        if lines:
            message += f"; its log ends: {lines[-1].strip()}"
        return Unusable(message, "start_failed", "".join(lines))

    def stop(self) -> None:
        """Stop the server. It blocks, so that a cancelled race still leaves nothing behind."""
        assert self._supervisor.stdin
        self._supervisor.stdin.close()
        self._supervisor.wait()
        self._logger.join(timeout=5)

    def _copy_log(self, log: Path | None, secrets: Secrets) -> None:
        """Read the server's output to its end, masking secrets, into the tail and the log."""
        assert self._supervisor.stdout
        with self._supervisor.stdout as output:
            for raw in output:
                line = secrets.scrub(raw)
                self._tail.append(line[:500])
                if log:
                    # A full disk must not stop the reading, or the server would block.
                    with suppress(OSError):
                        log.parent.mkdir(exist_ok=True)
                        with log.open("a", encoding="utf-8") as file:
                            file.write(line)


async def _is_ready(probe: Probe) -> bool:
    """Return whether the server answers /health, or else its models route, with no 5xx."""
    try:
        status, _ = await probe.fetch("/health")
        if status in (404, 405):
            status, _ = await probe.fetch("models")
    except Unusable:
        return False
    return status < 500


class KeptServer:
    """Holds the one server that evalkit has running, so that the next backend can reuse it."""

    def __init__(self) -> None:
        self._running: tuple[Launch, ServerProcess] | None = None

    def take(self, launch: Launch) -> ServerProcess | None:
        """Return the kept server if it matches `launch`. Stop any other, to free the machine."""
        if self._running:
            launched, process = self._running
            if (launched.command, launched.env) == (launch.command, launch.env) and process.running:
                self._running = None
                return process
        self.close()
        return None

    @contextmanager
    def holding(self, launch: Launch, process: ServerProcess, *, keep: bool) -> Iterator[None]:
        """Hold a server while it is in use, and afterwards too if `keep` is set."""
        self._running = launch, process
        try:
            yield
        finally:
            if not keep:
                self.close()

    def close(self) -> None:
        """Stop the kept server, if there is one."""
        if self._running:
            self._running[1].stop()
            self._running = None
