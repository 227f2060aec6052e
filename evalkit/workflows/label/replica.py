"""One address of the backend, and whether it takes requests just now."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from evalkit import clock
from evalkit.analysis.scoring.models import expected_model, failed_if_foreign
from evalkit.client.engines.probe import Unusable
from evalkit.servers.server import Server
from evalkit.servers.session import ServerSession
from evalkit.store.conditions import Load
from evalkit.store.facts import Response
from evalkit.task.request import Request
from evalkit.workflows.label.couriers import Courier

_TRIES = 2
_POLL_S = 1


@dataclass
class Site:
    """What is connected to as a whole: one address, or all those that one command starts."""

    turn: ServerSession
    load: Load
    addresses: int
    server: Server | None = None
    _connecting: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_starting(self) -> bool:
        """A start has a time limit of its own."""
        return self._connecting.locked() and bool(self.server and self.server.process)

    async def connect(self) -> Server:
        """Another's server may have been replaced, and our own is started again if it has died."""
        async with self._connecting:
            if self.server and not self.server.process:
                await self.turn.aclose()
            self.server = await self.turn.server_for(self.load)
            return self.server


@dataclass
class Replica:
    site: Site
    number: int  # within its site
    courier: Courier
    canary: Request  # which a sound server answers
    say: Callable[[str], None]
    failures_in_a_row: int = 0
    paused_until: float = 0.0
    away_since: float | None = None
    trouble: str = ""
    _model: str | None = None
    _checks: int = 0
    _checking: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_open(self) -> bool:
        return self.away_since is None and clock.now() >= self.paused_until

    async def ask(self, request: Request) -> Response:
        server = self.site.server
        assert server
        await server.endpoint.throttle.admit()
        response = await self.courier.send(server.endpoint, self.number, request)
        self._model = self._model or expected_model(server.identity.model, [response])
        response = failed_if_foreign(response, self._model)
        self.failures_in_a_row = self.failures_in_a_row + 1 if response.failure else 0
        if response.failure:
            self.trouble = response.error
            self.pause(response.retry_after_s or 0)
        return response

    def pause(self, seconds: float) -> None:
        self.paused_until = max(self.paused_until, clock.now() + seconds)

    async def await_open(self) -> None:
        while not self.is_open:
            await asyncio.sleep(
                max(self.paused_until - clock.now(), 0.01) if self._is_here else 0.1
            )

    async def is_away(self) -> bool:
        """Tells the server's failure from the row's. Those who ask together share one check."""
        seen = self._checks
        async with self._checking:
            if self._is_here and seen == self._checks:
                if not await self._answers():
                    self.lose()
                self._checks += 1
        return not self._is_here

    def lose(self) -> None:
        self.away_since = clock.now()
        self.say(f"A server is away, and is waited for: {self.trouble}")

    async def look_after(self) -> None:
        """For as long as the job runs: takes it back once it answers."""
        while True:
            await asyncio.sleep(_POLL_S)
            if not self._is_here:
                try:
                    await self.site.connect()
                except Unusable as error:
                    self.trouble = str(error)
                    continue
                if await self._answers():
                    self.away_since = None
                    self.say("It is back.")

    @property
    def _is_here(self) -> bool:
        return self.away_since is None

    async def _answers(self) -> bool:
        for _ in range(_TRIES):
            await asyncio.sleep(max(self.paused_until - clock.now(), 0))
            if not (await self.ask(self.canary.marked())).failure:
                return True
        return False
