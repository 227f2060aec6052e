"""Send one request and record its response.

`Sender.send` waits for the `RateLimiter`, reserves the cost, and has the `Labeller` encode the
request and exchange it over HTTP. It then gives the response to the `Sink`. `ClientMonitor`
measures the client's own load meanwhile. `Requester` sends single requests outside any load.
"""

import asyncio
import math
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakSet

from msgspec.json import encode

from evalkit import clock
from evalkit.analysis.scoring import (
    Prediction,
    expected_model,
    failed_if_other_model,
    predictions_in,
)
from evalkit.client.endpoint import Endpoint
from evalkit.client.http import AiohttpClient, HttpClient, LeanClient, Reply
from evalkit.client.probe import Unusable
from evalkit.execution.failures import MIN_PATIENCE_S, FailureKind, failure_kind, stall_limit_s
from evalkit.execution.spending import Hold, Meter, RemoteMeter, RequestSize
from evalkit.store.costs import Usage
from evalkit.store.facts import ClientFacts, Response, Role
from evalkit.store.manifest import Dialect
from evalkit.task.confidence import ConfidenceReader
from evalkit.task.request import Request, unique_mark
from evalkit.task.variant import TaskVariant
from evalkit.text import duration, listed

# The rate limiter's settings.
_PACE_MARGIN = 1.01  # without it, jitter would put one request too many into the server's window
_FIRST_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 16
_MAX_RETRY_AFTER_S = 900
# Limits are counted by the minute, so one that outlasts a minute is a spent quota.
_MAX_THROTTLED_S = 65
_MIN_WAITS = 3
_MAX_TRIES = 12
_PRIORITY_STEP_S = 0.002  # after a wait, each earlier try moves a request this far ahead
_REPORT_EVERY_S = 60

_TICK_S = 0.02  # between measurements of the event loop's lag
_TIMER_RESOLUTION_S = 0.001
# Any other field of a request may shape its body, so a change in one makes a new template.
_PER_REQUEST_FIELDS = ("prompt", "items")
_template_key = attrgetter(*(f.name for f in fields(Request) if f.name not in _PER_REQUEST_FIELDS))


@dataclass
class RateLimiter:
    """Holds back all of a backend's requests, to keep a pace or to wait after HTTP 429."""

    per_minute: float | None = None
    _next_at: float = 0.0
    _held_until: float = 0.0
    _throttled_since: float = 0.0
    _first_throttled: tuple[str, ...] = ()  # the items of the request that began these waits
    _waits: int = 0  # since the server last accepted a request
    _waiting: int = 0
    _peak_waiting: int = 0

    def share(self, parts: int) -> "RateLimiter":
        """Return the limiter of one of several workers, each of which has its own clock."""
        return RateLimiter(self.per_minute and self.per_minute / parts)

    @property
    def is_active(self) -> bool:
        """Whether it may hold a request back."""
        return bool(self.per_minute or self._held_until)

    @property
    def wait_left_s(self) -> float:
        """How much longer requests are held after the last HTTP 429."""
        return max(self._held_until - clock.now(), 0.0)

    async def admit(self, tries: int = 0) -> float:
        """Wait for a request's turn, and return the wait. Those with more `tries` go first."""
        began = now = clock.now()
        while True:
            held_until = self._held_until
            at = max(now, self._next_at)
            if held_until > now:
                at = max(at, held_until + _PRIORITY_STEP_S * max(_MAX_TRIES - tries, 1))
            if self.per_minute:
                self._next_at = at + _PACE_MARGIN * 60 / self.per_minute
            if at > now:
                await self._wait(at - now)
                now = clock.now()
            if held_until == self._held_until:
                return now - began

    def should_resend(self, response: Response, tries: int) -> bool:
        """Note a response, and return whether it met the rate limit and should be sent again.

        Raises Unusable once waiting has proved useless.
        """
        if not response.failure or failure_kind(response) is not FailureKind.RATE_LIMIT:
            self._waits = 0
            return False
        now = clock.now()
        wait_s = response.retry_after_s
        if wait_s and wait_s > _MAX_RETRY_AFTER_S:
            raise _rate_limit_error(f"it asks for a wait of {duration(wait_s)}", response)
        if now - response.latency_s >= self._held_until:  # it was sent after the last wait
            if not self._waits:
                self._throttled_since = now
                self._first_throttled = response.items
            if self._waits >= _MIN_WAITS and now - self._throttled_since > _MAX_THROTTLED_S:
                if response.items == self._first_throttled and tries > _MIN_WAITS:
                    return False  # it alone may be over the limit; the next request will tell
                raise _rate_limit_error(
                    f"it accepted no request for {duration(now - self._throttled_since)}", response
                )
            self._waits += 1
        if wait_s is None:
            doublings = min(self._waits, _MAX_TRIES) - 1
            wait_s = min(_FIRST_BACKOFF_S * 2.0**doublings, _MAX_BACKOFF_S)
        self._held_until = max(self._held_until, now + wait_s)
        return tries < _MAX_TRIES + self._peak_waiting

    async def _wait(self, seconds: float) -> None:
        """Sleep, and count the requests that are waiting at once."""
        self._waiting += 1
        self._peak_waiting = max(self._peak_waiting, self._waiting)
        try:
            await asyncio.sleep(seconds)
        finally:
            self._waiting -= 1


def _rate_limit_error(cause: str, response: Response) -> Unusable:
    return Unusable(f"{cause} ({response.error})", "rate_limited")


class ClientMonitor:
    """Measures requests in flight, CPU time and event-loop lag during the scored requests."""

    def __init__(self) -> None:
        self._in_flight = self._peak = self._returned = self._ticks = 0
        self._in_flight_s = self._lag_s = self._lag_squares = self._worst_lag_s = 0.0
        self._changed_at = self._started_at = self._cpu_at_start = 0.0
        self.stalled_slots = 0  # whose lead-in request never returned
        self._ticker: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Begin to measure, unless it has begun."""
        if self._ticker is None:
            self._started_at = self._changed_at = clock.now()
            self._cpu_at_start = clock.cpu_time()
            self._in_flight_s = 0.0
            self._returned = 0
            self._peak = self._in_flight
            self._ticker = asyncio.create_task(self._measure_lag())

    def count(self, change: int, now: float) -> None:
        """Note that a request was sent (+1) or came back (-1)."""
        self._in_flight_s += self._in_flight * (now - self._changed_at)
        self._changed_at = now
        self._in_flight += change
        if change < 0:
            self._returned += 1
        elif self._in_flight > self._peak:
            self._peak = self._in_flight

    def stop(self) -> None:
        """Stop measuring the loop's lag."""
        if self._ticker:
            self._ticker.cancel()

    def facts(self, slots: int) -> ClientFacts:
        """Return the figures so far."""
        self.count(0, clock.now())
        span_s = max(clock.now() - self._started_at, 1e-9)
        cpu_s = clock.cpu_time() - self._cpu_at_start
        # A stall of length L holds up events for L / 2 on average, for a share L / span of the
        # time. The plain mean over ticks would count it once, however long it was.
        stalls_s = self._lag_squares / (2 * span_s)
        return ClientFacts(
            slots=slots,
            peak_in_flight=self._peak,
            mean_in_flight=self._in_flight_s / span_s,
            cpu_share=cpu_s / span_s,
            cpu_per_request_s=cpu_s / max(self._returned, 1),
            loop_lag_s=max(self._lag_s / max(self._ticks, 1), stalls_s),
            loop_lag_max_s=self._worst_lag_s,
        )

    async def _measure_lag(self) -> None:
        """Sleep in short ticks, and record how late each one ends."""
        before = self._started_at
        while True:
            await asyncio.sleep(_TICK_S)
            now = clock.now()
            lag_s = max(now - before - _TICK_S, 0.0)
            before = now
            self._ticks += 1
            self._lag_s += lag_s
            self._lag_squares += lag_s**2
            self._worst_lag_s = max(self._worst_lag_s, lag_s)


class Sink(NamedTuple):
    """Where the results go: a pass file, or a job's journal. Only a job has the last two."""

    record: Callable[[Response], None]  # takes every response
    say: Callable[[str], None]  # takes messages for the user
    store: Callable[[list[Prediction]], Awaitable[None]] | None = None  # takes final outcomes
    # Starts or identifies a replica again. It returns its endpoint, or why it cannot be used.
    reconnect: Callable[[int], Awaitable[Endpoint | str]] | None = None


def client_for(endpoint: Endpoint) -> HttpClient:
    """Create the HTTP client that an endpoint needs."""
    if endpoint.transport == "openai":
        from evalkit.client.sdk import SdkClient  # slow to load

        return SdkClient(endpoint)
    if endpoint.transport == "lean":
        return LeanClient(endpoint)
    return AiohttpClient(endpoint)


class Labeller:
    """Encodes requests for one backend, sends them within the timeout, and reads the answers.

    Reading is a separate step, because a race leaves it until after the timing.
    """

    def __init__(
        self, endpoint: Endpoint, variant: TaskVariant | None = None, cache_salt: str = ""
    ) -> None:
        self.endpoint = endpoint
        self.in_flight: dict[Reply, asyncio.Task[object]] = {}  # the oldest first
        self._variant = variant
        self._cache_salt = cache_salt
        self._clients = [client_for(endpoint)]
        self._timer: asyncio.TimerHandle | None = None  # for the oldest request's time limit
        self._salts_each_request = endpoint.salts_each_request
        self._template: tuple[object, list[bytes]] = None, []
        self._model = endpoint.reply_model

    def body(self, request: Request) -> bytes:
        """Encode a request, by inserting its prompt into a cached encoding of the rest."""
        if self._salts_each_request:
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
        """Send a body and fill in the response, even if the task is cancelled.

        It is sent again only if it hit a reused connection that the server had already closed.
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
            if response.failure != "connection" or not reply.hit_stale_connection:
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
        assert self._variant
        self._model = self._model or expected_model(self.endpoint.engine.model, [response])
        if (checked := failed_if_other_model(response, self._model)) is not response:
            response.failure = checked.failure
            response.error = checked.error
        return predictions_in(response, self._variant)

    def move_to(self, endpoint: Endpoint) -> None:
        """Send further requests to a restarted server, which may be on another port."""
        if endpoint.urls != self.endpoint.urls:
            self.endpoint = endpoint
            self._clients.append(client_for(endpoint))

    async def aclose(self) -> None:
        """Close every connection."""
        if self._timer:
            self._timer.cancel()
        for client in self._clients:
            await client.aclose()

    def _end_overdue_requests(self) -> None:
        """Time out the overdue requests, and set one timer for the oldest of the rest."""
        is_timer_callback = self._timer is not None
        self._timer = None
        for reply in list(self.in_flight):
            left_s = reply.sent + self.endpoint.timeout_s - clock.now()
            if left_s > _TIMER_RESOLUTION_S or not is_timer_callback:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(left_s, self._end_overdue_requests)
                return
            self.time_out(reply)


class Sender:
    """Sends requests within the rate limit and the spending cap, and records every response."""

    def __init__(
        self,
        labeller: Labeller,
        limiter: RateLimiter,
        sink: Sink,
        slowest_s: float = 0.0,
        *,
        worker: int = 0,
        records_lateness: bool = False,
        meter: Meter | RemoteMeter | None = None,
    ) -> None:
        # A priced request is reserved and then settled. Any other is only added to the usage.
        self._meter: Meter | RemoteMeter | None = None
        self._unpriced_usage: Usage | None = None
        if isinstance(meter, Meter) and not meter.is_priced:
            self._unpriced_usage = meter.usage
        else:
            self._meter = meter
        self.may_wait_for_budget = True
        self.labeller = labeller
        self.slowest_s = slowest_s  # of the requests that were answered
        self.began = clock.now()
        self.monitor = ClientMonitor()
        self._worker = worker
        self._records_lateness = records_lateness
        self._limiter = limiter
        self._sink = sink
        self._reported_at = -math.inf

    @property
    def elapsed_s(self) -> float:
        """The time since this sender was made, on the same scale as a response's `sent_s`."""
        return clock.now() - self.began

    async def send(
        self,
        request: Request,
        role: Role,
        replica: int,
        due: float | None = None,
        body: bytes | None = None,
    ) -> Response:
        """Send a request, repeat it while it is rate-limited, and return the last response.

        `due` is when its turn began, so that the client's own work counts towards its slot time.
        A `body` replaces the usual encoding, and marks the request as a trial of a dialect.
        """
        is_dialect_trial = body is not None
        body = body or self.labeller.body(request)
        limiter = self._limiter
        meter = self._meter
        size = RequestSize.of(body, is_dialect_trial=is_dialect_trial) if meter else None
        if due is None:
            due = clock.now()
        attempts = 0
        held_s = 0.0
        hold: Hold | None = None

        async def reserve_again(broken: Response) -> None:
            """Count a request whose kept connection broke, since the server may have read it."""
            nonlocal hold
            assert meter and size and hold
            settled = hold
            hold = None
            meter.settle(settled, broken)
            hold = await self._reserve(size, request, replica)

        before_resending = reserve_again if size else None
        while True:
            if limiter.is_active:
                held_s += await limiter.admit(attempts)
            if size:
                hold = await self._reserve(size, request, replica)
            attempts += 1
            now = clock.now()
            response = Response(
                role=role,
                items=request.items,
                phase=request.phase,
                worker=self._worker,
                replica=replica,
                held_s=held_s,
                sent_s=now - self.began,
            )
            if self._records_lateness:
                response.late_s = max(now - due - held_s, 0)
            self.monitor.count(+1, now)
            try:
                await self.labeller.send(body, response, request.confidence, before_resending)
                if limiter.should_resend(response, attempts):
                    response.role = "throttled"
            finally:
                now = clock.now()
                self.monitor.count(-1, now)
                response.slot_s = now - due
                if response.failure == "abandoned" and role == "lead-in":
                    self.monitor.stalled_slots += 1
                if self._unpriced_usage:
                    self._unpriced_usage.add(response)
                elif meter and hold:
                    meter.settle(hold, response)
                if response.error:
                    response.error = request.masked_in(response.error)
                self._sink.record(response)
            if response.role != "throttled":
                if response.latency_s > self.slowest_s and not response.failure:
                    self.slowest_s = response.latency_s
                return response
            held_s += response.latency_s
            self._report_rate_limit(response)

    async def _reserve(self, size: RequestSize, request: Request, replica: int) -> Hold:
        """Reserve a request's cost. If the meter asks, first test that a cap limits reasoning."""
        assert self._meter
        while (hold := await self._meter.reserve(size, self.may_wait_for_budget)).test_cap:
            response = Response(role="check", worker=self._worker, replica=replica)
            try:
                body = self.labeller.body(request.marked().capped(hold.test_cap))
                await self.labeller.send(body, response)
            finally:
                self._meter.settle(hold, response)
        return hold

    async def watch_for_stalls(self, on_stall: Callable[[Response], bool]) -> None:
        """Report each request that stalls, and end those for which `on_stall` returns true."""
        seen: WeakSet[Reply] = WeakSet()
        while True:
            limit_s = stall_limit_s(self.slowest_s)
            now = clock.now()
            waiting = [reply for reply in self.labeller.in_flight if reply not in seen]
            stalled = [reply for reply in waiting if now - reply.sent >= limit_s]
            if items := [item for reply in stalled for item in reply.response.items]:
                self._sink.say(
                    f"No answer in {duration(now - stalled[0].sent)} for item {listed(items)}; "
                    f"the slowest before took {duration(self.slowest_s)}"
                )
            for reply in stalled:
                seen.add(reply)
                reply.response.stalled = True
                if on_stall(reply.response):
                    self.labeller.time_out(reply)
            oldest = min((reply.sent for reply in waiting[len(stalled) :]), default=now)
            wait_s = oldest + limit_s - now
            if math.isinf(wait_s):
                wait_s = MIN_PATIENCE_S
            await asyncio.sleep(max(wait_s, 1))

    def _report_rate_limit(self, response: Response) -> None:
        """Tell the user about the rate limit, at most once a minute."""
        if clock.now() - self._reported_at > _REPORT_EVERY_S:
            self._reported_at = clock.now()
            wait = duration(self._limiter.wait_left_s)
            self._sink.say(f"Waiting {wait} for the server's rate limit: {response.error}")


@dataclass(frozen=True)
class Requester:
    """Sends single requests outside any load, for checks and warm-ups."""

    endpoint: Endpoint
    sender: Sender
    role: Role
    replicas: list[int]  # those that can be asked

    def with_dialect(self, dialect: Dialect) -> "Requester":
        """Return a requester whose bodies are written in `dialect`."""
        return replace(self, endpoint=self.endpoint.with_dialect(dialect))

    async def ask(
        self, request: Request, replica: int | None = None, mark: str | None = None
    ) -> Response:
        """Send one request, by default to the first replica. It is marked, so it warms no cache."""
        if replica is None:
            replica = self.replicas[0]
        body = self.endpoint.encode(request.marked(mark), unique_mark())
        return await self.sender.send(request, self.role, replica, body=body)
