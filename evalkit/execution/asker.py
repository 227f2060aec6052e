"""Single requests outside any load: checks and warm-ups."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace

from evalkit.client.endpoint import Endpoint
from evalkit.client.transport import Transport
from evalkit.store.facts import Response, Role
from evalkit.store.manifest import Dialect
from evalkit.task.request import Request, unique_mark

Emit = Callable[[Response], None]


@dataclass(frozen=True)
class Asker:
    endpoint: Endpoint
    transport: Transport
    role: Role
    emit: Emit

    @property
    def replicas(self) -> range:
        return range(len(self.endpoint.urls))

    def speaking(self, dialect: Dialect) -> "Asker":
        return replace(self, endpoint=self.endpoint.speaking(dialect))

    async def ask(self, request: Request, replica: int = 0, mark: str | None = None) -> Response:
        """Send one request. It is marked, so that it warms no cache for a scored request."""
        body, throttle = (
            self.endpoint.encode(request.marked(mark), unique_mark()),
            self.endpoint.throttle,
        )
        tries = 0
        while True:
            response = Response(role=self.role, items=request.items, replica=replica)
            response.held_s = await throttle.admit(tries)
            await self.transport.send(body, response)
            tries += 1
            if is_again := throttle.sends_again(response, tries):
                response.role = "throttled"
            self.emit(response)
            if not is_again:
                return response


@asynccontextmanager
async def asking(endpoint: Endpoint, role: Role, emit: Emit) -> AsyncIterator[Asker]:
    async with aclosing(Transport(endpoint)) as transport:
        yield Asker(endpoint, transport, role, emit)
