"""Carrying requests with aiohttp."""

import asyncio
from contextlib import suppress

import aiohttp

from evalkit.engines.probe import describe, open_session
from evalkit.measure.wire.endpoint import Endpoint
from evalkit.measure.wire.reply import LAST_BYTES_S, Reply


class AiohttpClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._urls = endpoint.urls
        self._headers = None if endpoint.engine.keeps_connections else {"Connection": "close"}
        self._session = open_session(endpoint.headers, endpoint.proxy)

    async def aclose(self) -> None:
        await self._session.close()

    async def exchange(self, body: bytes, reply: Reply) -> None:
        url = self._urls[reply.response.replica]
        try:
            async with self._session.post(
                url, data=body, allow_redirects=False, headers=self._headers
            ) as incoming:
                reply.begin(incoming.status, incoming.reason or "", incoming.headers)
                content = incoming.content
                while (data := await content.readany()) and reply.feed(data):
                    pass
                if not content.is_eof():
                    with suppress(TimeoutError):
                        await asyncio.wait_for(content.wait_eof(), LAST_BYTES_S)
        except (aiohttp.ClientError, OSError) as error:
            was_not_http = isinstance(error, aiohttp.ClientResponseError)
            reply.break_off(
                "server" if was_not_http else "connection",
                describe(error),
                unreachable=isinstance(error, aiohttp.ClientConnectorError),
            )
