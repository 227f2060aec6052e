"""Sending one request and timing its reply. There are no retries."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from evalkit import clock
from evalkit.engines.generic import Engine, Question
from evalkit.engines.probe import describe
from evalkit.engines.stream import StreamReader, error_message
from evalkit.record.facts import Failure, Response
from evalkit.record.secrets import Secrets

_ERROR_BODY_BYTES = 65_536
_ERROR_CHARS = 1000
_OVERSIZED_CHARS = 10_000
_LAST_BYTES_S = 0.01


def unique_mark() -> str:
    return secrets.token_hex(4)


def marked(prompt: str) -> str:
    """A prompt that costs what a fresh one costs, and warms no cache for the original."""
    return f"{unique_mark()} {prompt}"


def _merged(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    return body | {
        key: _merged(body[key], value)
        if isinstance(value, dict) and isinstance(body.get(key), dict)
        else value
        for key, value in extra.items()
    }


@dataclass(frozen=True)
class Endpoint:
    """All that it takes to send a request to a backend, here or in a worker."""

    engine: Engine
    urls: list[URL]  # one for each replica
    headers: dict[str, str]
    proxy: str | None
    extra_body: dict[str, Any]
    omit: list[str]
    timeout_s: float
    max_reply_bytes: int
    secrets: Secrets

    def body(self, question: Question, prompt: str) -> dict[str, Any]:
        body = self.engine.body(question, prompt)
        for key in self.omit:
            body.pop(key, None)
        return _merged(body, self.extra_body) if self.extra_body else body

    def encode(self, question: Question, prompt: str, pass_salt: str) -> bytes:
        body = self.body(question, prompt)
        if self.engine.cache_control == "salt" and "cache_salt" not in self.omit:
            body["cache_salt"] = pass_salt if question.cache == "shared" else secrets.token_hex(8)
        return msgspec.json.encode(body)

    async def send(
        self, session: aiohttp.ClientSession, body: bytes, response: Response
    ) -> Response:
        reader = self.engine.reader(response)
        sent = clock.now()
        ended = None
        try:
            async with (
                asyncio.timeout(self.timeout_s) as deadline,
                session.post(
                    self.urls[response.replica],
                    data=body,
                    allow_redirects=False,
                    headers=None if self.engine.keeps_connections else {"Connection": "close"},
                ) as reply,
            ):
                response.status = reply.status
                if reply.status >= 300:
                    await _read_error(reply, response)
                else:
                    ended = await self._read_stream(reply, reader, sent)
        except (aiohttp.ClientError, OSError) as error:
            if deadline.expired():
                response.failure = "timeout"
                response.error = f"client timeout: no complete reply in {self.timeout_s:g} s"
            elif not response.failure:
                response.failure = "cut" if response.status else _failure_before_reply(error)
                response.error = describe(error)
        response.latency_s = (ended or clock.now()) - sent
        reader.close(response.latency_s)
        if response.phase == "cached" and len(reader.token_times) > 1:
            response.median_gap_s = median(b - a for a, b in pairwise(reader.token_times))
        self._make_storable(response)
        return response

    async def _read_stream(
        self, reply: aiohttp.ClientResponse, reader: StreamReader, sent: float
    ) -> float | None:
        """Read to the end, and return when the protocol's last line came, if one did."""
        room = self.max_reply_bytes
        read, feed, now = reply.content.readany, reader.feed, clock.now
        while data := await read():
            arrived = now()
            feed(data, arrived - sent)
            if (room := room - len(data)) < 0:
                reader.response.failure = "size"
                reader.response.error = f"the reply is over {self.max_reply_bytes / 2**20:.4g} MiB"
                break
            if reader.done:
                if not reply.content.is_eof():  # reading the body's end keeps the connection
                    with suppress(TimeoutError, aiohttp.ClientError):
                        await asyncio.wait_for(reply.content.wait_eof(), _LAST_BYTES_S)
                return arrived
        return None

    def _make_storable(self, response: Response) -> None:
        # Masked before they are shortened, so that no part of a key is left at the cut.
        scrub = self.secrets.scrub_answer
        kept = _OVERSIZED_CHARS if response.failure == "size" else None
        response.text = scrub(response.text)[:kept]
        response.reasoning = scrub(response.reasoning)[:kept]
        response.refusal = scrub(response.refusal)[:kept]
        response.finish_reason = response.finish_reason and scrub(response.finish_reason)
        if response.error:
            error = self.secrets.scrub(response.error)[:_ERROR_CHARS]
            response.error = error.encode(errors="backslashreplace").decode()


async def _read_error(reply: aiohttp.ClientResponse, response: Response) -> None:
    response.failure = "server"
    response.error = f"HTTP {reply.status}"
    try:
        body = await reply.content.readexactly(_ERROR_BODY_BYTES)
    except asyncio.IncompleteReadError as shorter:
        body = shorter.partial
    response.error += f": {error_message(body).strip() or reply.reason}"


def _failure_before_reply(error: Exception) -> Failure:
    reply_was_not_http = isinstance(error, aiohttp.ClientResponseError)
    return "server" if reply_was_not_http else "connection"
