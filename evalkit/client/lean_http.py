"""An HTTP/1.1 client on bare connections, which costs a fraction of an HTTP library."""

import asyncio
import zlib
from base64 import b64encode
from typing import cast

import httptools
from yarl import URL

from evalkit import clock
from evalkit.client.endpoint import Endpoint
from evalkit.client.engines.probe import KEPT_IDLE_S, PLAIN_HEADERS, describe, tls_context
from evalkit.client.reply import LAST_BYTES_S, Reply

_MOST_FRAMING_BYTES = 2**17  # in a row, with none of the body: headers, trailers and chunk lines
_INFLATED_BYTES = 2**16  # at a time, so that the size limit stops a bomb
_INFORMATIONAL = range(100, 200)
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Connection(asyncio.Protocol):
    """One connection. It hands a reply its bytes in the very callback that reads them.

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
        self._is_whole = self._ends_with_the_connection = False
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
        self.is_reusable = self._is_whole = self._ends_with_the_connection = False
        self._reason.clear()
        if self._transport.is_closing():  # as soon as it was opened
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
        if self._reply and (error or not self._ends_with_the_connection):
            cause = describe(error) if error else "the server closed the connection"
            self._reply.break_off("connection", cause)
        self.close()

    def data_received(self, data: bytes) -> None:
        if self._ended.done():  # nothing was asked
            return self.close()
        try:
            self._parser.feed_data(data)
            self._framing_bytes = 0 if self._parts else self._framing_bytes + len(data)
            if self._framing_bytes > _MOST_FRAMING_BYTES:
                raise httptools.HttpParserError("its headers are too long")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if self._reply and not self._head:  # what came before the fault still counts
                self._pass_on(self._reply)
            return self._give_up(error) if not self._is_whole or self._head else self.close()
        if self._reply:
            self._pass_on(self._reply)
        self._parts.clear()
        if self._is_whole:
            self._reply = None
            self._end()
        return None

    def on_header(self, name: bytes, value: bytes) -> None:
        if 0 in value:
            raise httptools.HttpParserError("a null byte in a header")
        self._headers.setdefault(name.decode("latin-1").lower(), value.decode("latin-1").strip())

    def on_headers_complete(self) -> None:
        headers = self._headers
        self._headers = {}
        if self._is_whole:
            raise httptools.HttpParserError("a second reply")
        if (status := self._parser.get_status_code()) not in _INFORMATIONAL:
            self._head = status, headers
        else:
            self._reason.clear()

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() not in _INFORMATIONAL:
            self._is_whole = True
            self._headers = {}
            self._framing_bytes = 0
            self.is_reusable = self._parser.should_keep_alive()

    def _pass_on(self, reply: Reply) -> None:
        """Give the reply the headers and body parsed so far, decompressing the body if needed."""
        if self._head:
            (status, headers) = self._head
            self._head = None
            reply.begin(status, b"".join(self._reason).decode("latin-1"), headers)
            is_chunked = "chunked" in headers.get("transfer-encoding", "").lower()
            self._ends_with_the_connection = not is_chunked and "content-length" not in headers
            # Unasked: a gateway may compress its longer replies alone, which nothing foretells.
            is_packed = headers.get("content-encoding", "").lower() in ("gzip", "deflate")
            self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if is_packed else None
        if not self._parts:
            return
        data = b"".join(self._parts)
        if not (self._inflate(self._inflater, data, reply) if self._inflater else reply.feed(data)):
            self._reply = None
            if not self._is_whole:
                self._loop.call_later(LAST_BYTES_S, self._stop_waiting, self._ended)

    def _inflate(self, inflater: "zlib._Decompress", data: bytes, reply: Reply) -> bool:
        """Decompress data into the reply, and return False if the reply wants no more."""
        try:
            while plain := inflater.decompress(data, _INFLATED_BYTES):
                if not reply.feed(plain):
                    return False
                data = inflater.unconsumed_tail
        except zlib.error as error:
            self._give_up(error)
        return True

    def _give_up(self, error: Exception) -> None:
        """Fail the reply as malformed HTTP, and close the connection."""
        if self._reply:
            self._reply.break_off("server", f"not an HTTP reply: {error}")
        self.close()

    def _stop_waiting(self, ended: asyncio.Future[None]) -> None:
        """Close the connection if the reply's last bytes have still not come."""
        if not ended.done():
            self.close()

    def _end(self) -> None:
        """Complete the future that `send` returned, unless it is done already."""
        if not self._ended.done():
            self._ended.set_result(None)


_ADDRESS_KEPT_S = 10


class _Pool:
    """The connections to one replica."""

    def __init__(self, url: URL, endpoint: Endpoint) -> None:
        self.head = _head_of(url, endpoint)
        self.idle: list[Connection] = []
        self._url = url
        self._found = ("", -float("inf"))  # the address that its name gave, and when

    def take(self) -> Connection | None:
        """Return an idle connection that is recent enough to use again."""
        while self.idle:
            connection = self.idle.pop()
            if connection.is_reusable and clock.now() - connection.idle_since < KEPT_IDLE_S:
                return connection
            connection.close()
        return None

    async def connect(self) -> Connection:
        """Open a connection. The host's address is remembered, to spare a look-up for each."""
        url = self._url
        (address, found_at) = self._found
        is_known = clock.now() - found_at < _ADDRESS_KEPT_S
        is_secure = url.scheme == "https"
        transport, connection = await asyncio.get_running_loop().create_connection(
            Connection,
            address if is_known else url.raw_host or "",
            url.port or 80,
            ssl=tls_context() if is_secure else None,
            server_hostname=(url.raw_host or "").rstrip(".") if is_secure else None,
        )
        if not is_known and (peer := transport.get_extra_info("peername")):
            self._found = peer[0], clock.now()
        return connection


class LeanClient:
    """The default HTTP client, with a pool of connections for each replica."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._pools = [_Pool(url, endpoint) for url in endpoint.urls]
        self._keeps_connections = endpoint.engine.keeps_connections

    async def aclose(self) -> None:
        for pool in self._pools:
            for connection in pool.idle:
                connection.close()
        await asyncio.sleep(0)  # sockets are closed on the loop's next turn

    async def exchange(self, body: bytes, reply: Reply) -> None:
        pool = self._pools[reply.response.replica]
        try:
            kept = pool.take()
            connection = kept or await pool.connect()
            reply.is_on_a_kept_connection = bool(kept)
        except OSError as error:
            reply.break_off("connection", describe(error), unreachable=True)
            return
        try:
            await connection.send(b"%b%d\r\n\r\n%b" % (pool.head, len(body), body), reply)
        finally:
            if connection.is_reusable and self._keeps_connections:
                connection.idle_since = clock.now()
                pool.idle.append(connection)
            else:
                connection.close()


def _head_of(url: URL, endpoint: Endpoint) -> bytes:
    """Encode the request line and the headers, up to the value of Content-Length."""
    defaults = {"Host": url.host_port_subcomponent, "Accept": "*/*"} | PLAIN_HEADERS
    if url.user is not None or url.password is not None:
        credentials = f"{url.user or ''}:{url.password or ''}".encode("latin-1", "replace")
        defaults["Authorization"] = f"Basic {b64encode(credentials).decode()}"
    if not endpoint.engine.keeps_connections:
        defaults["Connection"] = "close"
    lines = {
        name.lower(): f"{name}: {value}\r\n"
        for name, value in (*defaults.items(), *endpoint.headers.items())
        if name.lower() not in ("content-length", "transfer-encoding")
    }
    return f"POST {url.raw_path_qs} HTTP/1.1\r\n{''.join(lines.values())}Content-Length: ".encode()
