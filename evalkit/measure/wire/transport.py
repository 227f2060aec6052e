"""Sending one request and timing its reply. There are no retries."""

import asyncio
from contextlib import suppress
from itertools import pairwise
from statistics import median

import aiohttp

from evalkit import clock
from evalkit.engines.gateways import is_cache_hit, retry_after_s
from evalkit.engines.probe import describe, open_session
from evalkit.engines.stream import StreamReader, error_message
from evalkit.measure.wire.endpoint import Endpoint
from evalkit.record.facts import Failure, Response

_ERROR_BODY_BYTES = 65_536
_ERROR_CHARS = 1000
_NAME_CHARS = 200
_OVERSIZED_CHARS = 10_000
_LAST_BYTES_S = 0.01


class Transport:
    """Sends bytes to an endpoint, and stamps the reply's as they arrive. It never decides when."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._session = open_session(endpoint.headers, endpoint.proxy)

    async def aclose(self) -> None:
        await self._session.close()

    async def send(self, body: bytes, response: Response) -> None:
        """Fills in the response, also when it is cancelled."""
        endpoint = self._endpoint
        reader = endpoint.engine.reader(response)
        sent = clock.now()
        ended = None
        try:
            async with (
                asyncio.timeout(endpoint.timeout_s) as deadline,
                self._session.post(
                    endpoint.urls[response.replica],
                    data=body,
                    allow_redirects=False,
                    headers=None if endpoint.engine.keeps_connections else {"Connection": "close"},
                ) as reply,
            ):
                response.status = reply.status
                response.cache_hit = is_cache_hit(reply.headers)
                if reply.status >= 300:
                    await _read_error(reply, response)
                else:
                    ended = await self._read_stream(reply, reader, sent)
        except (aiohttp.ClientError, OSError) as error:
            if deadline.expired():
                response.failure = "timeout"
                response.error = f"client timeout: no complete reply in {endpoint.timeout_s:g} s"
            elif not response.failure:
                response.failure = "cut" if response.status else _failure_before_reply(error)
                response.error = describe(error)
                response.unreachable = isinstance(error, aiohttp.ClientConnectorError)
        except asyncio.CancelledError:
            response.failure = "abandoned"
            raise
        finally:
            response.latency_s = (ended or clock.now()) - sent
            reader.close(response.latency_s)
            if response.phase == "cached" and len(reader.token_times) > 1:
                response.median_gap_s = median(b - a for a, b in pairwise(reader.token_times))
            self._make_storable(response)

    async def _read_stream(
        self, reply: aiohttp.ClientResponse, reader: StreamReader, sent: float
    ) -> float | None:
        """Read to the end, and return when the protocol's last line came, if one did."""
        room = limit = self._endpoint.max_reply_bytes
        read, feed, now = reply.content.readany, reader.feed, clock.now
        while data := await read():
            arrived = now()
            feed(data, arrived - sent)
            if (room := room - len(data)) < 0:
                reader.response.failure = "size"
                reader.response.error = f"the reply is over {limit / 2**20:.4g} MiB"
                break
            if reader.done:
                if not reply.content.is_eof():  # reading the body's end keeps the connection
                    with suppress(TimeoutError, aiohttp.ClientError):
                        await asyncio.wait_for(reply.content.wait_eof(), _LAST_BYTES_S)
                return arrived
        return None

    def _make_storable(self, response: Response) -> None:
        # Masked before they are shortened, so that no part of a key is left at the cut.
        scrub = self._endpoint.secrets.scrub_answer
        kept = _OVERSIZED_CHARS if response.failure == "size" else None
        response.text = scrub(response.text)[:kept]
        response.reasoning = scrub(response.reasoning)[:kept]
        response.refusal = scrub(response.refusal)[:kept]
        response.finish_reason = response.finish_reason and scrub(response.finish_reason)
        response.model = scrub(response.model)[:_NAME_CHARS]
        response.reply_id = scrub(response.reply_id)[:_NAME_CHARS]
        if response.error:
            error = self._endpoint.secrets.scrub(response.error)[:_ERROR_CHARS]
            response.error = error.encode(errors="backslashreplace").decode()


async def _read_error(reply: aiohttp.ClientResponse, response: Response) -> None:
    response.failure = "server"
    response.error = f"HTTP {reply.status}"
    response.retry_after_s = retry_after_s(reply.headers)
    try:
        body = await reply.content.readexactly(_ERROR_BODY_BYTES)
    except asyncio.IncompleteReadError as shorter:
        body = shorter.partial
    response.error += f": {error_message(body).strip() or reply.reason}"


def _failure_before_reply(error: Exception) -> Failure:
    reply_was_not_http = isinstance(error, aiohttp.ClientResponseError)
    return "server" if reply_was_not_http else "connection"
