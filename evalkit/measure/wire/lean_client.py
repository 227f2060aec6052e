"""Carrying requests on bare connections, for a fraction of what an HTTP library costs."""

import asyncio
from base64 import b64encode

from yarl import URL

from evalkit import clock
from evalkit.engines.probe import KEPT_IDLE_S, PLAIN_HEADERS, describe, tls_context
from evalkit.measure.wire.connection import Connection
from evalkit.measure.wire.endpoint import Endpoint
from evalkit.measure.wire.reply import Reply

_ADDRESS_KEPT_S = 10


class _Pool:
    """The connections to one replica."""

    def __init__(self, url: URL, endpoint: Endpoint) -> None:
        self.head = _head_of(url, endpoint)
        self.idle: list[Connection] = []
        self._url = url
        self._found = ("", -float("inf"))  # the address that its name gave, and when

    def take(self) -> Connection | None:
        while self.idle:
            connection = self.idle.pop()
            if connection.is_reusable and clock.now() - connection.idle_since < KEPT_IDLE_S:
                return connection
            connection.close()
        return None

    async def connect(self) -> Connection:
        """A server that keeps no connection would otherwise cost a look-up for each request."""
        url, (address, found_at) = self._url, self._found
        is_known, is_secure = clock.now() - found_at < _ADDRESS_KEPT_S, url.scheme == "https"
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
            connection = pool.take() or await pool.connect()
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
    """Up to the body's length."""
    own = {"Host": url.host_port_subcomponent, "Accept": "*/*"} | PLAIN_HEADERS
    if url.user is not None or url.password is not None:
        credentials = f"{url.user or ''}:{url.password or ''}".encode("latin-1", "replace")
        own["Authorization"] = f"Basic {b64encode(credentials).decode()}"
    if not endpoint.engine.keeps_connections:
        own["Connection"] = "close"
    lines = {
        name.lower(): f"{name}: {value}\r\n"
        for name, value in (*own.items(), *endpoint.headers.items())
        if name.lower() not in ("content-length", "transfer-encoding")
    }
    return f"POST {url.raw_path_qs} HTTP/1.1\r\n{''.join(lines.values())}Content-Length: ".encode()
