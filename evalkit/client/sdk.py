"""Send requests with the openai SDK, as a user's own code might.

The SDK does all its usual work, so that its cost is measured. The response is still parsed from
the raw bytes, as with the other clients.
"""

from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any

import httpx2
import msgspec
import openai
from yarl import URL

from evalkit.client.endpoint import Endpoint
from evalkit.client.http import Reply
from evalkit.client.probe import KEEP_ALIVE_S, describe_error, tls_context, with_scheme
from evalkit.task.request import sdk_arguments, sdk_base_url

_CURRENT_REPLY: ContextVar[Reply] = ContextVar("reply")
_PROTOCOL_HEADER_PREFIXES = (
    "host",
    "accept",
    "connection",
    "user-agent",
    "content-",
    "x-stainless-",
)


class _TeeStream(httpx2.AsyncByteStream):
    """A response body that also feeds its bytes to a `Reply`."""

    def __init__(self, incoming: httpx2.Response, reply: Reply) -> None:
        self._incoming = incoming
        self._reply = reply

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for data in self._incoming.aiter_bytes():
                wants_more = self._reply.feed(data)
                yield data
                if not wants_more:
                    return
        except httpx2.HTTPError as error:
            self._reply.record_break("connection", describe_error(error))

    async def aclose(self) -> None:
        await self._incoming.aclose()


class EndpointTransport(httpx2.AsyncHTTPTransport):
    """A transport for the SDK that has an endpoint's headers, and none from the environment."""

    def __init__(self, endpoint: Endpoint) -> None:
        kept = None if endpoint.engine.keeps_alive else 0
        limits = httpx2.Limits(
            max_connections=None, max_keepalive_connections=kept, keepalive_expiry=KEEP_ALIVE_S
        )
        proxy = endpoint.proxy and with_scheme(endpoint.proxy)
        super().__init__(verify=tls_context(), trust_env=False, limits=limits, proxy=proxy)
        self._headers = {"Accept-Encoding": "identity"} | endpoint.headers

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        for name in list(request.headers):
            is_from_the_url = name == "authorization" and request.url.userinfo
            if not name.startswith(_PROTOCOL_HEADER_PREFIXES) and not is_from_the_url:
                del request.headers[name]
        request.headers.update(self._headers)
        return await super().handle_async_request(request)


class _TeeTransport(EndpointTransport):
    """A transport that also gives each response to the current reply."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        reply = _CURRENT_REPLY.get()
        reply.reused_connection = True

        async def trace(event: str, info: object) -> None:
            if event == "connection.connect_tcp.started":
                reply.reused_connection = False

        request.extensions["trace"] = trace
        incoming = await super().handle_async_request(request)
        incoming.request = request
        reply.begin(incoming.status_code, incoming.reason_phrase, incoming.headers)
        kind = {"content-type": incoming.headers.get("content-type", "")}
        return httpx2.Response(
            incoming.status_code, headers=kind, stream=_TeeStream(incoming, reply)
        )


class SdkClient:
    """The HTTP client for a backend with `client = "openai"`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._http = httpx2.AsyncClient(
            transport=_TeeTransport(endpoint), trust_env=False, timeout=None
        )
        self._replicas = [sdk_for(url, self._http) for url in endpoint.urls]

    async def aclose(self) -> None:
        await self._http.aclose()

    async def exchange(self, body: bytes, reply: Reply) -> None:
        """Send the body as an SDK call, and consume the result as a user's code would."""
        _CURRENT_REPLY.set(reply)
        sdk = self._replicas[reply.response.replica]
        fields = msgspec.json.decode(body)
        try:
            if reply.questions:
                await sdk.post(f"/{reply.questions.route}", body=fields, cast_to=object)
                return
            arguments: dict[str, Any] = {"model": openai.omit} | sdk_arguments(fields)
            answer = await sdk.chat.completions.create(**arguments)
            if isinstance(answer, openai.AsyncStream):
                async with answer:
                    async for _ in answer:
                        pass
        except (openai.APIError, ValueError) as error:  # it raises what its JSON parser raises
            cause = error.__cause__ or error
            unreachable = isinstance(cause, httpx2.ConnectError)
            reply.record_break("connection", describe_error(cause), unreachable=unreachable)


def sdk_for(chat_url: URL, http: httpx2.AsyncClient) -> openai.AsyncOpenAI:
    """Return the SDK's client for a server. It never sends a request again by itself."""
    return openai.AsyncOpenAI(
        base_url=sdk_base_url(str(chat_url)),
        default_query=dict(chat_url.query),
        api_key="unused",
        max_retries=0,
        timeout=http.timeout,
        http_client=http,
    )
