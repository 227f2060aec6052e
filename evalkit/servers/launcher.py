"""How a backend's server is started, where evalkit starts it."""

import hashlib
import socket
from dataclasses import dataclass
from pathlib import Path

from evalkit.servers.embedded import server as embedded_server
from evalkit.servers.embedded.models import DEFAULT_MODEL, model_file
from evalkit.store.conditions import Load
from evalkit.store.race import EMBEDDED, LEVEL_PLACEHOLDER, Backend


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
    def of(cls, backend: Backend, base: Path, context: int) -> "Launcher":
        """Return a backend's launcher. An embedded model is fetched now, before any timing."""
        if backend.url != EMBEDDED:
            return cls(backend, context)
        gguf = model_file(backend.model or DEFAULT_MODEL, base)
        with gguf.open("rb") as file:
            return cls(backend, context, gguf, hashlib.file_digest(file, "sha256").hexdigest())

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
        command = embedded_server.command(self.gguf, model, port, slots, self.context)
        return Launch([f"http://127.0.0.1:{port}"], model, command, env)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return int(reserved.getsockname()[1])
