"""Carrying a request to a server and its reply back: from this process, or through Ray workers."""

import asyncio
from collections import Counter
from itertools import count
from typing import Protocol

from yarl import URL

from evalkit.client.bodies import Bodies
from evalkit.client.endpoint import Endpoint
from evalkit.client.transport import Transport
from evalkit.errors import EvalkitError
from evalkit.execution.actors import Crew
from evalkit.open_files import allow_connections
from evalkit.store.facts import Response
from evalkit.task.request import Request

_Letter = tuple[int, Endpoint, int, Request]


class Courier(Protocol):
    async def send(self, endpoint: Endpoint, replica: int, request: Request) -> Response: ...

    async def aclose(self) -> None: ...


class Here:
    def __init__(self, salt: str) -> None:
        self._salt = salt
        self._routes: dict[URL, tuple[Transport, Bodies]] = {}

    async def send(self, endpoint: Endpoint, replica: int, request: Request) -> Response:
        if (url := endpoint.urls[0]) not in self._routes:
            self._routes[url] = Transport(endpoint), Bodies(endpoint, self._salt)
        transport, bodies = self._routes[url]
        response = Response(role="scored", items=request.items, replica=replica)
        await transport.send(bodies.of(request), response)
        return response

    async def aclose(self) -> None:
        for transport, _ in self._routes.values():
            await transport.aclose()


class Carrier:
    """Runs in an actor."""

    def __init__(self) -> None:
        self._replies: list[tuple[int, Response | BaseException]] = []
        self._has_replies = asyncio.Event()
        self._sending: set[asyncio.Task[None]] = set()
        self._here: Here | None = None

    async def ready(self) -> None:
        pass

    async def post(self, salt: str, concurrency: int, letters: list[_Letter]) -> None:
        if self._here is None:
            allow_connections(concurrency)
            self._here = Here(salt)
        for letter in letters:
            self._sending.add(task := asyncio.create_task(self._carry(self._here, *letter)))
            task.add_done_callback(self._sending.discard)

    async def take(self) -> list[tuple[int, Response | BaseException]]:
        await self._has_replies.wait()
        self._has_replies.clear()
        replies, self._replies = self._replies, []
        return replies

    async def _carry(
        self, here: Here, number: int, endpoint: Endpoint, replica: int, request: Request
    ) -> None:
        (reply,) = await asyncio.gather(
            here.send(endpoint, replica, request), return_exceptions=True
        )
        self._replies.append((number, reply))
        self._has_replies.set()


class ThroughWorkers:
    """Workers only send and read. Retries and the journal stay in one place, which is here."""

    def __init__(self, crew: Crew, salt: str, concurrency: int, tasks: asyncio.TaskGroup) -> None:
        self._crew, self._salt, self._concurrency, self._tasks = crew, salt, concurrency, tasks
        self._numbers = count()
        self._awaited: dict[int, asyncio.Future[Response]] = {}
        self._carrying = Counter(dict.fromkeys(range(len(crew.actors)), 0))
        self._outboxes: dict[int, list[_Letter]] = {}
        self._collectors = [tasks.create_task(self._collect(one)) for one in self._carrying]

    async def send(self, endpoint: Endpoint, replica: int, request: Request) -> Response:
        worker, number = min(self._carrying, key=self._carrying.__getitem__), next(self._numbers)
        if worker not in self._outboxes:  # all that is sent in one turn of the loop goes together
            self._crew.require_reach(endpoint)
            self._outboxes[worker] = []
            self._tasks.create_task(self._post(worker))
        self._outboxes[worker].append((number, endpoint, replica, request))
        self._carrying[worker] += 1
        self._awaited[number] = asyncio.get_running_loop().create_future()
        return await self._awaited[number]

    async def aclose(self) -> None:
        for task in self._collectors:
            task.cancel()

    async def _post(self, worker: int) -> None:
        post, letters = self._crew.actors[worker].post, self._outboxes.pop(worker)
        try:
            await post.remote(self._salt, self._concurrency, letters)
        except self._crew.lost as error:
            raise _lost(error) from None

    async def _collect(self, worker: int) -> None:
        while True:
            try:
                replies = await self._crew.actors[worker].take.remote()
            except self._crew.lost as error:
                raise _lost(error) from None
            self._carrying[worker] -= len(replies)
            for number, reply in replies:
                if isinstance(reply, BaseException):
                    raise _lost(reply)
                if not (awaited := self._awaited.pop(number)).done():
                    awaited.set_result(reply)


def _lost(error: BaseException) -> EvalkitError:
    return EvalkitError(f"a worker was lost ({type(error).__name__})")
