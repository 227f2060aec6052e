"""Parse a server's address, and send it untimed requests for its identity, models and metrics.

This module also holds what the HTTP clients share: the default headers, the TLS context, the
wording of connection errors, and the errors for a backend that cannot be used.
"""

import asyncio
import ipaddress
import math
import os
import re
import ssl
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from evalkit import __version__
from evalkit.client.stream import DECODE_ERRORS, retry_after_s
from evalkit.errors import EvalkitError, InputError

_VERSIONED_PATH = re.compile(r"/v\d+[a-z\d]*(/|$)")
_AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)$")

SIMULATED_HEADER = "X-Evalkit-Simulated"
PLAIN_HEADERS = {
    "User-Agent": f"evalkit/{__version__}",
    "Content-Type": "application/json",
    "Accept-Encoding": "identity",
}
KEEP_ALIVE_S = 2  # servers close idle connections after 5 s; dropping ours sooner avoids a race
_TIMEOUT_S = 30
_MAX_REPLY_BYTES = 16 * 2**20
_MAX_THROTTLED_TRIES = 3
_MAX_RETRY_AFTER_S = 60


def with_scheme(address: str) -> str:
    """Return an address with http:// in front, unless it has a scheme."""
    return address if "://" in address else f"http://{address}"


@dataclass(frozen=True)
class Address:
    """A server's root URL, and the prefix of its OpenAI-style routes."""

    root: URL
    api_prefix: str  # from the root to the OpenAI-style routes
    prefix_is_guessed: bool = False  # the typed URL does not settle the prefix

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parse a URL or HOST:PORT, or raise `InputError`."""
        text = text.strip()
        try:
            url = URL(with_scheme(text))
        except ValueError:
            url = URL()
        # Without a scheme only HOST:PORT is taken for an address; a bare word is a typo.
        typed_in_full = "://" in text or url.explicit_port is not None
        if url.scheme not in ("http", "https") or not url.host or not typed_in_full:
            raise InputError(f"{text!r} is not an address like http://127.0.0.1:8000, or embedded")
        path = url.path.rstrip("/")
        api = re.sub(r"/chat/completions$|(?<=/v1)/(systemone|decisions)$", "", path)
        root = api.removesuffix("/v1").removesuffix("/api/chat").removesuffix("/api")
        if api.endswith("/api/v1"):
            root = api.removesuffix("/v1")
        if api.endswith("/v1"):
            return cls(url.with_path(root, keep_query=True), "/v1")
        if api != path or _AZURE_DEPLOYMENT.search(api):
            return cls(url.with_path(api, keep_query=True), "")
        if _VERSIONED_PATH.search(api):
            return cls(url.with_path(api, keep_query=True), "", prefix_is_guessed=True)
        return cls(url.with_path(root, keep_query=True), "/v1", prefix_is_guessed=True)

    @property
    def with_other_prefix(self) -> "Address":
        """The same address with the other possible prefix: /v1, or none."""
        return Address(self.root, "" if self.api_prefix else "/v1")

    @property
    def deployment(self) -> str | None:
        """The Azure deployment in the address, which names the model; or None."""
        found = _AZURE_DEPLOYMENT.search(self.root.path)
        return found[1] if found else None

    def at(self, route: str) -> URL:
        """Return a route's URL. A route without a leading slash is an OpenAI-style one."""
        route, _, query = route.partition("?")
        if not route.startswith("/"):
            route = f"{self.api_prefix}/{route}"
        url = self.root.with_path(self.root.path.rstrip("/") + route, keep_query=True)
        if query:
            url = url.extend_query(URL(f"?{query}").query)
        return url

    @property
    def host(self) -> str:
        """The host name or IP address."""
        return self.root.host or ""

    @property
    def port(self) -> int:
        """The port, or the scheme's default."""
        return self.root.port or 80

    @property
    def is_local(self) -> bool:
        """Whether the host is localhost, a loopback address or the unspecified address."""
        try:
            number = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return number.is_loopback or number.is_unspecified

    def __str__(self) -> str:
        return str(self.root.with_user(None).with_query(None))


class Unusable(EvalkitError):
    """A backend cannot be measured. The race continues with the others."""

    def __init__(self, message: str, code: str = "unusable", log_tail: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.log_tail = log_tail

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep the code and the log when a worker pickles the error."""
        return Unusable, (str(self), self.code, self.log_tail)


class Unreachable(Unusable):
    """No server answers at the address, though one may later."""


def tls_context() -> ssl.SSLContext:
    """Return the shared TLS context for the current certificate settings."""
    return _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _tls_context(*settings: str | None) -> ssl.SSLContext:
    """Create a context, which is slow. `settings` is only the cache's key."""
    return ssl.create_default_context()


def open_aiohttp_session(headers: dict[str, str], proxy: str | None) -> aiohttp.ClientSession:
    """Open a session with no pool limit, no timeout, and no proxy from the environment."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S, ssl=tls_context()),
        timeout=aiohttp.ClientTimeout(total=None),
        headers=PLAIN_HEADERS | headers,
        cookie_jar=aiohttp.DummyCookieJar(),
        proxy=proxy,
    )


def describe_error(error: BaseException) -> str:
    """Return the cause of a connection error, worded for the user."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        cause = getattr(error, "certificate_error", error)
        return (
            f"its certificate is not trusted ({getattr(cause, 'verify_message', cause)}): if a "
            "private authority signed it, set SSL_CERT_FILE to that authority's PEM file"
        )
    if isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return str(error) or type(error).__name__


@dataclass
class Probe:
    """A client for one server's untimed requests. It notes whether the server is simulated."""

    session: aiohttp.ClientSession
    address: Address
    simulated: bool = False
    _json_by_route: dict[str, dict[str, Any]] = field(default_factory=dict)

    def fresh(self) -> "Probe":
        """Return a probe of the same server that has cached no replies."""
        return Probe(self.session, self.address)

    async def fetch(self, route: str, body: object = None) -> tuple[int, bytes]:
        """GET a route, or POST `body` to it, and return the status and content. Retry on 429."""
        for tries in range(1, _MAX_THROTTLED_TRIES + 1):
            status, content, wait_s = await self._fetch_once(route, body)
            if status != 429 or tries == _MAX_THROTTLED_TRIES or (wait_s or 0) > _MAX_RETRY_AFTER_S:
                break
            await asyncio.sleep(wait_s or tries)
        return status, content

    async def _fetch_once(self, route: str, body: object) -> tuple[int, bytes, float | None]:
        """GET a route, or POST a body to it. Return the status, content and Retry-After."""
        method = "GET"
        payload = None
        if body is not None:
            method = "POST"
            payload = msgspec.json.encode(body)
        try:
            async with self.session.request(
                method,
                self.address.at(route),
                data=payload,
                allow_redirects=False,
                # llama.cpp closes some connections without saying so.
                headers={"Connection": "close"},
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
            ) as reply:
                self.simulated |= SIMULATED_HEADER in reply.headers
                content = bytearray()
                async for data in reply.content.iter_any():
                    if len(content) > _MAX_REPLY_BYTES:
                        break
                    content += data
                return reply.status, bytes(content), retry_after_s(reply.headers)
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, TimeoutError):
                cause = f"no reply in {_TIMEOUT_S} s"
            else:
                cause = describe_error(error)
            raise Unreachable(f"cannot reach {self.address}: {cause}") from None

    async def json(self, route: str, body: object = None) -> dict[str, Any]:
        """Return the JSON object at a route, or an empty one. Each route is fetched only once."""
        if route not in self._json_by_route:
            found = None
            with suppress(Unusable, *DECODE_ERRORS):
                status, content = await self.fetch(route, body)
                if status == 200:
                    found = msgspec.json.decode(content)
            self._json_by_route[route] = found if isinstance(found, dict) else {}
        return self._json_by_route[route]

    async def metrics(self, names: dict[str, str], query: str = "") -> dict[str, list[float]]:
        """Fetch the Prometheus metrics in `names`, renamed by it, with a value per label set."""
        values = defaultdict(list)
        try:
            status, content = await self.fetch(f"/metrics{query}")
            if status != 200:
                return {}
            lines = content.decode(errors="replace").splitlines()
            # Parsing all of them would stall the streams that are being timed.
            wanted = "\n".join(line for line in lines if line.startswith(tuple(names)))
            for family in text_string_to_metric_families(wanted):
                for sample in family.samples:
                    if sample.name in names and 0 <= sample.value < math.inf:
                        values[names[sample.name]].append(sample.value)
        except (Unusable, ValueError):
            return {}
        return dict(values)
