"""Send a request's bytes over HTTP, and time its reply.

A `Reply` collects what comes back into a `Response`. An `HttpClient` feeds it: `LeanClient` by
default, which speaks HTTP/1.1 on asyncio connections to keep the client's CPU time low, or else
`AiohttpClient`, or the openai SDK in `sdk.py`.
"""

import asyncio
import zlib
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import pairwise
from statistics import median
from types import SimpleNamespace
from typing import Protocol, cast

import aiohttp
import httptools
from yarl import URL

from evalkit import clock
from evalkit.client.endpoint import Endpoint
from evalkit.client.engines.decisions import DecisionReader
from evalkit.client.probe import (
    KEEP_ALIVE_S,
    PLAIN_HEADERS,
    describe_error,
    open_aiohttp_session,
    tls_context,
)
from evalkit.client.stream import (
    StreamReader,
    error_message,
    is_cache_hit,
    parse_logprobs,
    record_error_body,
    retry_after_s,
)
from evalkit.store.facts import Failure, Response
from evalkit.task.request import Request

# How long to wait for the end of the body after the last event, so the connection can be reused.
_BODY_END_WAIT_S = 0.01

_MAX_ERROR_BODY_BYTES = 65_536
_MAX_ERROR_CHARS = 1000
_MAX_NAME_CHARS = 200
_MAX_OVERSIZED_TEXT_CHARS = 10_000
# OpenAI's reasoning models refuse an answer whose cap left no room for text. The error has no code.
_OUTPUT_CAP_ERROR = "max_tokens or model output limit was reached"
_SERVER_TEXT_FIELDS = ("text", "reasoning", "refusal", "finish_reason", "model", "reply_id")

_MAX_FRAMING_BYTES = 2**17  # of headers, trailers and chunk lines, with no body in between
_INFLATE_STEP_BYTES = 2**16  # small steps let the size limit stop a decompression bomb
_INFORMATIONAL_STATUSES = range(100, 200)
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

_DNS_CACHE_S = 10


class Reply:
    """Collects one request's status, headers and body into its response.

    Its clock starts when it is created. An HTTP client calls `begin` and then `feed`, or
    `record_break` on an error. The sender always calls `close`.
    """

    def __init__(self, endpoint: Endpoint, response: Response, request: Request) -> None:
        self.response = response
        self.questions = request.questions
        self._confidence = request.confidence
        self.reused_connection = False
        self._endpoint = endpoint
        self._reader: StreamReader
        if self.questions:
            self._reader = DecisionReader(response, self.questions)
        else:
            self._reader = endpoint.engine.reader(response)
            if endpoint.engine.omits_zero_cached_tokens:
                response.cached_tokens = 0
        self._bytes_left = endpoint.max_reply_bytes
        self._error_body: bytes | None = None
        self._reason = ""
        self._ended: float | None = None
        self.sent = clock.now()

    @property
    def hit_stale_connection(self) -> bool:
        """Whether a connection failure may only mean that a reused connection had been closed."""
        return self.reused_connection and not self.response.unreachable

    def begin(self, status: int, reason: str, headers: Mapping[str, str]) -> None:
        """Record the status line and the headers, which must be found by lower-case names."""
        response = self.response
        response.status = status
        response.cache_hit = is_cache_hit(headers)
        if status >= 300:
            response.failure = "server"
            response.retry_after_s = retry_after_s(headers)
            self._error_body = b""
            self._reason = reason

    def feed(self, data: bytes) -> bool:
        """Parse a part of the body, and return whether more is wanted."""
        if self._error_body is not None:
            self._error_body = (self._error_body + data)[:_MAX_ERROR_BODY_BYTES]
            return len(self._error_body) < _MAX_ERROR_BODY_BYTES
        arrived = clock.now()
        self._reader.feed(data, arrived - self.sent)
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            self.response.failure = "size"
            limit = self._endpoint.max_reply_bytes
            self.response.error = f"the reply is over {limit / 2**20:.4g} MiB"
        elif not self._reader.done:
            return True
        self._ended = arrived
        return False

    def record_break(self, failure: Failure, cause: str, *, unreachable: bool = False) -> None:
        """Record a broken exchange: as `failure`, or as "cut" if the reply had begun."""
        response = self.response
        if not response.failure and self._ended is None:
            response.failure = "cut" if response.status else failure
            response.error = cause
            response.unreachable = unreachable

    def time_out(self) -> None:
        """Record that the client gave up waiting."""
        if self._ended is None:
            limit_s = self._endpoint.timeout_s
            if self.response.stalled:
                limit_s = round(clock.now() - self.sent)
            self.response.failure = "timeout"
            self._error_body = None
            self.response.error = f"client timeout: no complete reply in {limit_s:g} s"

    def close(self) -> None:
        """Complete the response, with its latency, its text and any error."""
        response = self.response
        reader = self._reader
        response.latency_s = (self._ended or clock.now()) - self.sent
        if self._error_body is not None:
            cause = error_message(self._error_body).strip() or self._reason
            response.error = f"HTTP {response.status}: {cause}"
            record_error_body(response, self._error_body)
            if response.status == 400 and _OUTPUT_CAP_ERROR in cause:
                response.failure = "size"
        reader.close(response.latency_s, streamed=self._endpoint.streams)
        if response.phase == "cached" and len(reader.token_times) > 1:
            response.median_gap_s = median(b - a for a, b in pairwise(reader.token_times))
        if self._confidence and not response.failure:
            found = self._confidence.read(response.text, parse_logprobs(reader.logprobs))
            response.confidences, response.confidence_problem = found
        self._mask_and_truncate()

    def _mask_and_truncate(self) -> None:
        """Mask the secrets in the response, and shorten its over-long texts."""
        # Masked before they are shortened, so that no part of a key is left at the cut.
        response = self.response
        secrets = self._endpoint.secrets
        if secrets.can_be_in_answers:
            for name in _SERVER_TEXT_FIELDS:
                if text := getattr(response, name):
                    setattr(response, name, secrets.scrub_answer(text))
        if response.failure == "size":
            response.text = response.text[:_MAX_OVERSIZED_TEXT_CHARS]
            response.reasoning = response.reasoning[:_MAX_OVERSIZED_TEXT_CHARS]
            response.refusal = response.refusal[:_MAX_OVERSIZED_TEXT_CHARS]
        response.model = response.model[:_MAX_NAME_CHARS]
        response.reply_id = response.reply_id[:_MAX_NAME_CHARS]
        if response.error:
            response.error_code = secrets.scrub(response.error_code)[:_MAX_NAME_CHARS]
            error = secrets.scrub(response.error)[:_MAX_ERROR_CHARS]
            response.error = error.encode(errors="backslashreplace").decode()


class HttpClient(Protocol):
    """Sends a request's bytes to one of an endpoint's replicas."""

    async def exchange(self, body: bytes, reply: Reply) -> None:
        """POST the body, and feed the reply everything that comes back, including any error."""

    async def aclose(self) -> None:
        """Close every connection."""


class Connection(asyncio.Protocol):
    """One HTTP/1.1 connection. It feeds the reply inside the read callback, with no task switch.

    The `on_` methods are the callbacks of the httptools parser.
    """

    def __init__(self) -> None:
        self.is_reusable = False
        self.idle_since = 0.0
        self._loop = asyncio.get_running_loop()
        self._reply: Reply | None = None  # while it wants more
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._reason: list[bytes] = []
        self._parts: list[bytes] = []
        self._headers: dict[str, str] = {}
        self._head: tuple[int, dict[str, str]] | None = None  # read, and not yet passed on
        self._is_complete = self._body_ends_at_close = False
        self._framing_bytes = 0
        self._inflater: zlib._Decompress | None = None
        self.on_status = self._reason.append
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        # As lenient as aiohttp is with replies.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    def send(self, request: bytes, reply: Reply) -> asyncio.Future[None]:
        """Write a request, and return a future that is done when the reply wants no more."""
        self._reply = reply
        self._ended = self._loop.create_future()
        self.is_reusable = self._is_complete = self._body_ends_at_close = False
        self._reason.clear()
        if self._transport.is_closing():  # the server closed it as soon as it was opened
            self.connection_lost(None)
        else:
            self._transport.write(request)
        return self._ended

    def close(self) -> None:
        """Drop the connection at once."""
        self._reply = None
        self.is_reusable = False
        self._transport.abort()
        self._end()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        """Fail the current reply, unless a clean close is how its body ends."""
        if self._reply and (error or not self._body_ends_at_close):
            cause = describe_error(error) if error else "the server closed the connection"
            self._reply.record_break("connection", cause)
        self.close()

    def data_received(self, data: bytes) -> None:
        """Parse bytes from the socket, and deliver them to the current reply."""
        if self._ended.done():  # no request is in flight
            self.close()
            return
        try:
            self._parser.feed_data(data)
            if self._parts:
                self._framing_bytes = 0
            else:
                self._framing_bytes += len(data)
            if self._framing_bytes > _MAX_FRAMING_BYTES:
                raise httptools.HttpParserError("its headers are too long")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if self._reply and not self._head:  # what came before the fault still counts
                self._deliver(self._reply)
            if self._is_complete and not self._head:  # the fault lies after a complete reply
                self.close()
            else:
                self._fail_as_malformed(error)
            return
        if self._reply:
            self._deliver(self._reply)
        self._parts.clear()
        if self._is_complete:
            self._reply = None
            self._end()

    def on_header(self, name: bytes, value: bytes) -> None:
        if 0 in value:
            raise httptools.HttpParserError("a null byte in a header")
        self._headers.setdefault(name.decode("latin-1").lower(), value.decode("latin-1").strip())

    def on_headers_complete(self) -> None:
        """Keep the status and headers for delivery, skipping informational (1xx) replies."""
        headers = self._headers
        self._headers = {}
        if self._is_complete:
            raise httptools.HttpParserError("a second reply")
        if (status := self._parser.get_status_code()) not in _INFORMATIONAL_STATUSES:
            self._head = status, headers
        else:
            self._reason.clear()

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() not in _INFORMATIONAL_STATUSES:
            self._is_complete = True
            self._headers = {}
            self._framing_bytes = 0
            self.is_reusable = self._parser.should_keep_alive()

    def _deliver(self, reply: Reply) -> None:
        """Give the reply the headers and body parsed so far, decompressing the body if needed."""
        if self._head:
            status, headers = self._head
            self._head = None
            reply.begin(status, b"".join(self._reason).decode("latin-1"), headers)
            is_chunked = "chunked" in headers.get("transfer-encoding", "").lower()
            self._body_ends_at_close = not is_chunked and "content-length" not in headers
            # A gateway may compress its longer replies although the request did not ask for it.
            is_compressed = headers.get("content-encoding", "").lower() in ("gzip", "deflate")
            self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if is_compressed else None
        if not self._parts:
            return
        data = b"".join(self._parts)
        if self._inflater:
            wants_more = self._inflate(self._inflater, data, reply)
        else:
            wants_more = reply.feed(data)
        if not wants_more:
            self._reply = None
            if not self._is_complete:
                self._loop.call_later(_BODY_END_WAIT_S, self._close_if_unfinished, self._ended)

    def _inflate(self, inflater: "zlib._Decompress", data: bytes, reply: Reply) -> bool:
        """Decompress data into the reply, and return False if the reply wants no more."""
        try:
            while plain := inflater.decompress(data, _INFLATE_STEP_BYTES):
                if not reply.feed(plain):
                    return False
                data = inflater.unconsumed_tail
        except zlib.error as error:
            self._fail_as_malformed(error)
        return True

    def _fail_as_malformed(self, error: Exception) -> None:
        """Fail the reply as malformed HTTP, and close the connection."""
        if self._reply:
            self._reply.record_break("server", f"not an HTTP reply: {error}")
        self.close()

    def _close_if_unfinished(self, ended: asyncio.Future[None]) -> None:
        """Close the connection if the reply's last bytes have still not come."""
        if not ended.done():
            self.close()

    def _end(self) -> None:
        """Complete the future that `send` returned, unless it is done already."""
        if not self._ended.done():
            self._ended.set_result(None)


class _Pool:
    """The idle connections to one replica, and the encoded head of its requests."""

    def __init__(self, replica: int, endpoint: Endpoint) -> None:
        self.head_for = cache(
            lambda questions: _encode_request_head(endpoint.url_of(replica, questions), endpoint)
        )
        self.idle: list[Connection] = []
        self._url = endpoint.urls[replica]
        self._resolved = ("", -float("inf"))  # the host's IP address, and when it was looked up

    def take(self) -> Connection | None:
        """Return an idle connection that is recent enough to use again."""
        while self.idle:
            connection = self.idle.pop()
            if connection.is_reusable and clock.now() - connection.idle_since < KEEP_ALIVE_S:
                return connection
            connection.close()
        return None

    async def connect(self) -> Connection:
        """Open a connection. The resolved address is cached briefly, to save DNS look-ups."""
        host = self._url.raw_host or ""
        address, resolved_at = self._resolved
        is_known = clock.now() - resolved_at < _DNS_CACHE_S
        if not is_known:
            address = host
        tls = server_name = None
        if self._url.scheme == "https":
            tls = tls_context()
            server_name = host.rstrip(".")
        transport, connection = await asyncio.get_running_loop().create_connection(
            Connection, address, self._url.port or 80, ssl=tls, server_hostname=server_name
        )
        if not is_known and (peer := transport.get_extra_info("peername")):
            self._resolved = peer[0], clock.now()
        return connection


class LeanClient:
    """The default HTTP client, with a pool of connections for each replica."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._pools = [_Pool(replica, endpoint) for replica in range(len(endpoint.urls))]
        self._keeps_alive = endpoint.engine.keeps_alive

    async def aclose(self) -> None:
        for pool in self._pools:
            for connection in pool.idle:
                connection.close()
        await asyncio.sleep(0)  # sockets are closed on the loop's next turn

    async def exchange(self, body: bytes, reply: Reply) -> None:
        """POST the body on an idle or new connection, and pool it afterwards if it is reusable."""
        pool = self._pools[reply.response.replica]
        try:
            kept = pool.take()
            connection = kept or await pool.connect()
            reply.reused_connection = bool(kept)
        except OSError as error:
            reply.record_break("connection", describe_error(error), unreachable=True)
            return
        try:
            head = pool.head_for(reply.questions)
            await connection.send(b"%b%d\r\n\r\n%b" % (head, len(body), body), reply)
        finally:
            if connection.is_reusable and self._keeps_alive:
                connection.idle_since = clock.now()
                pool.idle.append(connection)
            else:
                connection.close()


def _encode_request_head(url: URL, endpoint: Endpoint) -> bytes:
    """Encode the request line and the headers, up to the value of Content-Length."""
    defaults = {"Host": url.host_port_subcomponent, "Accept": "*/*"} | PLAIN_HEADERS
    if url.user is not None or url.password is not None:
        credentials = f"{url.user or ''}:{url.password or ''}".encode("latin-1", "replace")
        defaults["Authorization"] = f"Basic {b64encode(credentials).decode()}"
    if not endpoint.engine.keeps_alive:
        defaults["Connection"] = "close"
    lines = {
        name.lower(): f"{name}: {value}\r\n"
        for name, value in (*defaults.items(), *endpoint.headers.items())
        if name.lower() not in ("content-length", "transfer-encoding")
    }
    return f"POST {url.raw_path_qs} HTTP/1.1\r\n{''.join(lines.values())}Content-Length: ".encode()


class AiohttpClient:
    """The HTTP client for requests that need a proxy or ask for compression."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._url_of = endpoint.url_of
        self._headers = None if endpoint.engine.keeps_alive else {"Connection": "close"}
        self._session = open_aiohttp_session(endpoint.headers, endpoint.proxy)
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        tracing.freeze()
        self._session.trace_configs.append(tracing)

    async def aclose(self) -> None:
        await self._session.close()

    async def exchange(self, body: bytes, reply: Reply) -> None:
        """POST the body and stream the response into `reply`, which also takes any error."""
        url = self._url_of(reply.response.replica, reply.questions)
        try:
            async with self._session.post(
                url,
                data=body,
                allow_redirects=False,
                headers=self._headers,
                trace_request_ctx={"reply": reply},
            ) as incoming:
                reply.begin(incoming.status, incoming.reason or "", incoming.headers)
                content = incoming.content
                with _failing_on_close(incoming):
                    while (data := await content.readany()) and reply.feed(data):
                        pass
                if not content.is_eof():
                    with suppress(TimeoutError):
                        await asyncio.wait_for(content.wait_eof(), _BODY_END_WAIT_S)
        except aiohttp.ClientResponseError as error:  # the reply was not HTTP
            reply.record_break("server", describe_error(error))
        except (aiohttp.ClientError, OSError) as error:
            unreachable = isinstance(error, aiohttp.ClientConnectorError)
            reply.record_break("connection", describe_error(error), unreachable=unreachable)


async def _note_reuse(session: object, context: SimpleNamespace, params: object) -> None:
    """Mark the reply as using a kept-alive connection. aiohttp calls this as a trace hook."""
    context.trace_request_ctx["reply"].reused_connection = True


@contextmanager
def _failing_on_close(incoming: aiohttp.ClientResponse) -> Iterator[None]:
    """Fail the body's reader when its connection closes. After a bad chunk, aiohttp does not."""

    def record_break(_: object = None) -> None:
        if not incoming.content.is_eof() and not incoming.content.exception():
            incoming.content.set_exception(aiohttp.ClientPayloadError("the body is malformed"))

    protocol = incoming.connection and incoming.connection.protocol
    closed = None if protocol is None else protocol.closed
    if closed:
        closed.remove_done_callback(_retrieve_error)  # of an earlier reply
        closed.add_done_callback(_retrieve_error)
        closed.add_done_callback(record_break)
    else:
        asyncio.get_running_loop().call_soon(record_break)
    try:
        yield
    finally:
        if closed:
            closed.remove_done_callback(record_break)


def _retrieve_error(closed: asyncio.Future[None]) -> None:
    """Retrieve a connection's error, or asyncio would log the reset of an idle one."""
    if not closed.cancelled():
        closed.exception()
