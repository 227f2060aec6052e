"""A model behind a server: it takes rows as a request, and gives a prediction for each."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from msgspec.json import encode

from evalkit import clock
from evalkit.analysis.scoring import expected_model, failed_if_other_model
from evalkit.client.endpoint import Endpoint
from evalkit.client.http import AiohttpClient, LeanClient, Reply
from evalkit.store.facts import Response
from evalkit.task.confidence import ConfidenceReader
from evalkit.task.request import Request
from evalkit.task.variant import TaskVariant

_TIMER_RESOLUTION_S = 0.001
# Any other field of a request may shape its body, so a change in one makes a new template.
_NOT_IN_THE_TEMPLATE = ("prompt", "items")
_template_key = attrgetter(*(f.name for f in fields(Request) if f.name not in _NOT_IN_THE_TEMPLATE))


class Prediction(NamedTuple):
    """What became of one row in one request."""

    row: str
    outcome: str
    answer: Any = None  # if it is valid, laid out as in the task's schema
    cause: str = ""  # if it is not
    confidence: float | None = None


def predictions_in(response: Response, variant: TaskVariant) -> list[Prediction]:
    """Read a response into a prediction for each of its rows."""
    outcomes = [parsed.outcome for parsed in variant.read(response)]
    answers = variant.shape.values(response) if "valid" in outcomes else [None] * len(outcomes)
    confidences = response.confidences or [None] * len(outcomes)
    return [
        Prediction(row, outcome, answer, confidence=confidence)
        if outcome == "valid"
        else Prediction(row, outcome, cause=variant.cause(response, outcome))
        for row, outcome, answer, confidence in zip(
            response.items, outcomes, answers, confidences, strict=True
        )
    ]


class HttpClient(Protocol):
    """Carries a request's bytes to one of an endpoint's replicas."""

    async def exchange(self, body: bytes, reply: Reply) -> None:
        """Send the body, and pass the reply all that comes back."""

    async def aclose(self) -> None:
        """Close every connection."""


class Labeller:
    """Sends requests to one backend and reads the answers. The scheduler decides when.

    Reading is a step of its own, since a race leaves it until after the timing.
    """

    def __init__(
        self, endpoint: Endpoint, variant: TaskVariant | None = None, cache_salt: str = ""
    ) -> None:
        self.endpoint = endpoint
        self.in_flight: dict[Reply, asyncio.Task[object]] = {}  # the oldest first
        self._variant = variant
        self._cache_salt = cache_salt
        self._clients = [_client_for(endpoint)]
        self._timer: asyncio.TimerHandle | None = None  # for the oldest request's time limit
        self._is_salted_afresh = endpoint.salts_each_request
        self._template: tuple[object, list[bytes]] = None, []
        self._model = endpoint.reply_model

    def body(self, request: Request) -> bytes:
        """Encode a request. All but its prompt is encoded once for the requests that share it."""
        if self._is_salted_afresh:
            return self.endpoint.encode(request, self._cache_salt)
        if (key := _template_key(request)) != self._template[0]:
            placeholder = secrets.token_hex(16)
            body = self.endpoint.encode(replace(request, prompt=placeholder), self._cache_salt)
            self._template = key, body.split(placeholder.encode())
        return encode(request.prompt)[1:-1].join(self._template[1])

    async def send(
        self,
        body: bytes,
        response: Response,
        confidence: ConfidenceReader | None = None,
        before_resending: Callable[[Response], Awaitable[None]] | None = None,
    ) -> None:
        """Send a body and fill in the response, also when the task is cancelled.

        It is sent again only if it met a kept connection that the server had already closed.
        """
        task = asyncio.current_task()
        assert task
        while True:
            self.in_flight[reply := Reply(self.endpoint, response, confidence)] = task
            if not self._timer:
                self._end_overdue_requests()
            try:
                await self._clients[-1].exchange(body, reply)
            except asyncio.CancelledError:
                if reply in self.in_flight or task.uncancel():
                    response.failure = "abandoned"
                    raise
                reply.time_out()
            finally:
                self.in_flight.pop(reply, None)
                reply.close()
            if response.failure != "connection" or not reply.met_a_closed_connection:
                return
            if before_resending:
                await before_resending(response)
            response.failure = None
            response.error = ""

    def time_out(self, reply: Reply) -> None:
        """End a request that is in flight, as a timeout."""
        self.in_flight.pop(reply).cancel()

    def predictions(self, response: Response) -> list[Prediction]:
        """Read a response into a prediction for each row. Another model's answer is a failure."""
        variant = self._variant
        assert variant
        self._model = self._model or expected_model(self.endpoint.engine.model, [response])
        if (checked := failed_if_other_model(response, self._model)) is not response:
            response.failure = checked.failure
            response.error = checked.error
        return predictions_in(response, variant)

    def move_to(self, endpoint: Endpoint) -> None:
        """Send further requests to a server that was started again, perhaps on another port."""
        if endpoint.urls != self.endpoint.urls:
            self.endpoint = endpoint
            self._clients.append(_client_for(endpoint))

    async def aclose(self) -> None:
        """Close every connection."""
        if self._timer:
            self._timer.cancel()
        for client in self._clients:
            await client.aclose()

    def _end_overdue_requests(self) -> None:
        """Time out what is overdue, and set one timer for the oldest request that is not."""
        is_on_a_timer = self._timer is not None
        self._timer = None
        for reply in list(self.in_flight):
            left_s = reply.sent + self.endpoint.timeout_s - clock.now()
            if left_s > _TIMER_RESOLUTION_S or not is_on_a_timer:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(left_s, self._end_overdue_requests)
                return
            self.time_out(reply)


def _client_for(endpoint: Endpoint) -> HttpClient:
    if endpoint.transport == "openai":
        from evalkit.client.sdk import SdkClient  # slow to load

        return SdkClient(endpoint)
    return LeanClient(endpoint) if endpoint.transport == "lean" else AiohttpClient(endpoint)
