"""The one server that evalkit has running. A grid's next turn may need the very same."""

from collections.abc import Iterator
from contextlib import contextmanager

from evalkit.measure.servers.launcher import Launch
from evalkit.measure.servers.process import ServerProcess


class Stage:
    def __init__(self) -> None:
        self._kept: tuple[Launch, ServerProcess] | None = None

    def take(self, launch: Launch) -> ServerProcess | None:
        """The kept server, if it is this one. Any other is stopped, to leave the machine free."""
        if self._kept:
            kept, process = self._kept
            if (kept.command, kept.env) == (launch.command, launch.env) and process.running:
                self._kept = None
                return process
        self.close()
        return None

    @contextmanager
    def holding(self, launch: Launch, process: ServerProcess, *, keep: bool) -> Iterator[None]:
        self._kept = launch, process
        try:
            yield
        finally:
            if not keep:
                self.close()

    def close(self) -> None:
        if self._kept:
            self._kept[1].stop()
            self._kept = None
