"""Sending one request and timing its reply. There are no retries."""

import asyncio
from typing import Protocol

from evalkit.measure.wire.aiohttp_client import AiohttpClient
from evalkit.measure.wire.endpoint import Endpoint
from evalkit.measure.wire.reply import Reply
from evalkit.record.facts import Response


class Client(Protocol):
    async def exchange(self, body: bytes, reply: Reply) -> None:
        """Sends the body, and tells the reply all that comes of it."""

    async def aclose(self) -> None: ...


def _client_for(endpoint: Endpoint) -> Client:
    if endpoint.through_sdk:
        from evalkit.measure.wire.sdk_client import SdkClient  # slow to load

        return SdkClient(endpoint)
    return AiohttpClient(endpoint)


class Transport:
    """Sends bytes to an endpoint, and stamps the reply's as they arrive. It never decides when."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._client = _client_for(endpoint)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def send(self, body: bytes, response: Response) -> None:
        """Fills in the response, also when it is cancelled."""
        reply = Reply(self._endpoint, response)
        try:
            async with asyncio.timeout(self._endpoint.timeout_s):
                await self._client.exchange(body, reply)
        except TimeoutError:
            reply.time_out()
        except asyncio.CancelledError:
            response.failure = "abandoned"
            raise
        finally:
            reply.close()
