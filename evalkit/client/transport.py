"""Sending one request and timing its reply. There are no retries."""

import asyncio
from typing import Protocol

from evalkit import clock
from evalkit.client.aiohttp_client import AiohttpClient
from evalkit.client.endpoint import Endpoint
from evalkit.client.lean_http import LeanClient
from evalkit.client.reply import Reply
from evalkit.store.facts import Response

_TIMERS_ROUND_S = 0.001


class Client(Protocol):
    async def exchange(self, body: bytes, reply: Reply) -> None:
        """Sends the body, and tells the reply all that comes of it."""

    async def aclose(self) -> None: ...


def _client_for(endpoint: Endpoint) -> Client:
    if endpoint.transport == "openai":
        from evalkit.client.sdk_client import SdkClient  # slow to load

        return SdkClient(endpoint)
    return LeanClient(endpoint) if endpoint.transport == "lean" else AiohttpClient(endpoint)


class Transport:
    """Sends bytes to an endpoint, and stamps the reply's as they arrive. It never decides when."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._client = _client_for(endpoint)
        # All have the same time limit, so one timer for the oldest serves them all.
        self._out: dict[Reply, asyncio.Task[object]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def aclose(self) -> None:
        if self._timer:
            self._timer.cancel()
        await self._client.aclose()

    async def send(self, body: bytes, response: Response) -> None:
        """Fills in the response, also when it is cancelled."""
        task = asyncio.current_task()
        assert task
        self._out[reply := Reply(self._endpoint, response)] = task
        if not self._timer:
            self._end_those_overdue()
        try:
            await self._client.exchange(body, reply)
        except asyncio.CancelledError:
            if reply in self._out or task.uncancel():
                response.failure = "abandoned"
                raise
            reply.time_out()
        finally:
            self._out.pop(reply, None)
            reply.close()

    def _end_those_overdue(self) -> None:
        is_on_a_timer, self._timer = self._timer is not None, None
        for reply in list(self._out):
            left_s = reply.sent + self._endpoint.timeout_s - clock.now()
            if left_s > _TIMERS_ROUND_S or not is_on_a_timer:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(left_s, self._end_those_overdue)
                return
            self._out.pop(reply).cancel()
