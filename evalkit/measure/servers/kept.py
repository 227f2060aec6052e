"""The one server that evalkit has running. A grid's next turn may need the very same."""

from collections.abc import Iterator
from contextlib import contextmanager

from evalkit.measure.servers.launcher import Launch
from evalkit.measure.servers.process import ServerProcess


class KeptServer:
    def __init__(self) -> None:
        self._running: tuple[Launch, ServerProcess] | None = None

    def take(self, launch: Launch) -> ServerProcess | None:
        """The kept server, if it is this one. Any other is stopped, to leave the machine free."""
        if self._running:
            launched, process = self._running
            if (launched.command, launched.env) == (launch.command, launch.env) and process.running:
                self._running = None
                return process
        self.close()
        return None

    @contextmanager
    def holding(self, launch: Launch, process: ServerProcess, *, keep: bool) -> Iterator[None]:
        self._running = launch, process
        try:
            yield
        finally:
            if not keep:
                self.close()

    def close(self) -> None:
        if self._running:
            self._running[1].stop()
            self._running = None
