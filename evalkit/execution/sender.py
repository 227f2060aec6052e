"""Send one request and record its response.

`Sender.send` waits for the `RateLimiter`, reserves the cost, and has the `BackendClient` encode
the request and exchange it over HTTP. It then gives the response to the `Sink`. `ClientMonitor`
measures the client's own load meanwhile. `Requester` sends single requests outside any load.
"""

import asyncio
import math
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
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
from evalkit.execution.failures import MIN_PATIENCE_S, is_throttled, own_wait_s, stall_limit_s
from evalkit.execution.rate_limit import RateLimiter
from evalkit.execution.spending import Hold, Meter, RemoteMeter, RequestSize
from evalkit.execution.token_limits import TokenLimits
from evalkit.store.costs import Usage
from evalkit.store.facts import ClientFacts, Response, Role
from evalkit.store.manifest import Dialect
from evalkit.task.request import Request, unique_mark
from evalkit.task.variant import TaskVariant
from evalkit.text import duration, listed

_REPORT_EVERY_S = 60
_ANSWERED_KEPT = 3
_SERVING_GAP_S = 3  # between two answers, beyond the slowest, of a server that is only busy
_PROOFS_OF_OWN_LIMIT = 2  # a timed request is given up after so many; one may be luck

_TICK_S = 0.02  # between measurements of the event loop's lag
_TIMER_RESOLUTION_S = 0.001
# Any other field of a request may shape its body, so a change in one makes a new template.
_PER_REQUEST_FIELDS = ("prompt", "items")
_template_key = attrgetter(*(f.name for f in fields(Request) if f.name not in _PER_REQUEST_FIELDS))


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
    """Where the results go: a pass file, or a job's journal. Only a job has the last three."""

    record: Callable[[Response], None]  # takes every response
    say: Callable[[str], None]  # takes messages for the user
    store: Callable[[list[Prediction]], Awaitable[None]] | None = None  # takes final outcomes
    # Starts or identifies a replica again. It returns its endpoint, or why it cannot be used.
    reconnect: Callable[[int], Awaitable[Endpoint | str]] | None = None
    next_level: Callable[[int], Awaitable[int]] | None = None  # waits for another concurrency


def client_for(endpoint: Endpoint) -> HttpClient:
    """Create the HTTP client that an endpoint needs."""
    if endpoint.transport == "openai":
        from evalkit.client.sdk import SdkClient  # slow to load

        return SdkClient(endpoint)
    if endpoint.transport == "lean":
        return LeanClient(endpoint)
    return AiohttpClient(endpoint)


class BackendClient:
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
        request: Request,
        before_resending: Callable[[Response], Awaitable[None]] | None = None,
    ) -> None:
        """Send a body and fill in the response, even if the task is cancelled.

        It is sent again only if it hit a reused connection that the server had already closed.
        """
        task = asyncio.current_task()
        assert task
        while True:
            self.in_flight[reply := Reply(self.endpoint, response, request)] = task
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
        for http in self._clients:
            await http.aclose()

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


class KnownRequests:
    """What is known of a backend's requests. It outlasts each sender, and can go to a worker."""

    def __init__(self, probes: Sequence[Request], *, is_resumed: bool = False) -> None:
        self.is_resumed = is_resumed  # an earlier call has sent them
        self.probes = probes  # any of the task's requests, drawn from all of its rows
        self.answered: deque[Request] = deque(maxlen=_ANSWERED_KEPT)  # the latest
        self.token_limits: TokenLimits | None = None  # in a job whose task evalkit wrote


class Sender:
    """Sends requests within the rate limit and the spending cap, and records every response."""

    def __init__(
        self,
        client: BackendClient,
        limiter: RateLimiter,
        sink: Sink,
        slowest_s: float = 0.0,
        *,
        worker: int = 0,
        records_lateness: bool = False,
        meter: Meter | RemoteMeter | None = None,
        known: KnownRequests,
    ) -> None:
        self.known = known
        # A priced request is reserved and then settled. Any other is only added to the usage.
        self._meter: Meter | RemoteMeter | None = None
        self._unpriced_usage: Usage | None = None
        if isinstance(meter, Meter) and not meter.is_priced:
            self._unpriced_usage = meter.usage
        else:
            self._meter = meter
        self.is_timed = False  # then a request waits for no budget, and keeps its slot if throttled
        self.requeues = False  # then a request that alone is throttled is returned at once
        self.waits_alone = False  # then a busy server holds up only the request that meets it
        self._probing = asyncio.Lock()
        self.client = client
        self.slowest_s = slowest_s  # of the requests that were answered
        self.began = self._answered_at = clock.now()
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
        *,
        waits: bool = True,
        earlier_s: float = 0.0,
    ) -> Response:
        """Send a request, and again while it is throttled if it `waits`. Return the last response.

        `due` is when its turn began, so that the client's own work counts towards its slot time.
        A `body` replaces the usual encoding, and marks the request as a trial of a dialect.
        An answer that was ended too early is asked for in full, with the time `earlier_s` added.
        """
        is_dialect_trial = body is not None
        early_end = None if is_dialect_trial else request.early_end
        body = body or self.client.body(request)
        limiter = self._limiter
        meter = self._meter
        size = RequestSize.of(body, is_dialect_trial=is_dialect_trial) if meter else None
        if due is None:
            due = clock.now()
        attempts = own_limit_proofs = 0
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
                response.late_s = max(now - due - held_s - earlier_s, 0)
            self.monitor.count(+1, now)
            wait_s = 0.0
            try:
                await self.client.send(body, response, request, before_resending)
                if response.failure and (wait_s := self._own_wait_s(response, attempts)):
                    response.role = "throttled"
                elif response.failure and is_throttled(response):
                    is_last = (
                        own_limit_proofs == _PROOFS_OF_OWN_LIMIT or attempts >= limiter.max_tries
                    )
                    response.role = role if is_last else "throttled"
                elif early_end and not response.failure and not early_end.is_enough(response):
                    response.role = "cut-short"
                elif earlier_s:
                    response.start_earlier(earlier_s)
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
            if not response.failure:
                self.known.answered.append(request)
                self._answered_at = now
                if response.latency_s > self.slowest_s:
                    self.slowest_s = response.latency_s
            if response.role == "cut-short":
                earlier_s = response.latency_s
                return await self.send(request.in_full(), role, replica, due, earlier_s=earlier_s)
            if response.role != "throttled" or not waits:
                if limiter.is_active and not is_throttled(response):
                    limiter.note_accepted(had_waited=attempts > 1)
                return response
            held_s += response.latency_s
            if wait_s:
                held_s += wait_s
                self._report_rate_limit(response, wait_s)
                await asyncio.sleep(wait_s)
            elif await self._is_throttled_alone(response, attempts, held_s):
                own_limit_proofs += 1
                if self.requeues and role != "check":
                    return response

    async def send_within_limits(
        self, request: Request, role: Role, replica: int, due: float | None = None
    ) -> tuple[Response, Request]:
        """Send a request, and again with higher token limits while evalkit's own are too low.

        Return the last response, and the request as it was last sent.
        """
        if (limits := self.known.token_limits) is None:
            return await self.send(request, role, replica, due), request
        sent = limits.applied_to(request)
        response = await self.send(sent, role, replica, due)
        is_raised = False
        while raised := limits.raised(sent, response, self.client.endpoint):
            is_raised = True
            sent = raised
            response = await self.send(sent, role, replica)
        if is_raised and response.finish_reason == "stop":
            limits.keep(request, sent)
        return response, sent

    def _own_wait_s(self, response: Response, tries: int) -> float:
        """Return how long a failed request waits alone: 0 unless others are being answered."""
        is_serving = clock.now() - self._answered_at < self.slowest_s + _SERVING_GAP_S
        if self.waits_alone and is_serving and response.role == "scored":
            return own_wait_s(response, tries)
        return 0.0

    async def _is_throttled_alone(self, response: Response, tries: int, held_s: float) -> bool:
        """Return whether another request gets in where this one is throttled.

        If that is not shown, all of the backend's requests are held back.
        """
        limiter = self._limiter
        others = self.known.answered or self.known.probes
        async with self._probing:
            if others and limiter.is_worth_probing(response, tries, held_s, requeues=self.requeues):
                probe = min(others, key=lambda request: len(request.prompt)).marked()
                reply = await self.send(probe, "check", response.replica, waits=False)
                limiter.note_probe(got_in=not reply.failure)
                if not reply.failure:
                    return True
                if is_throttled(reply):
                    response = reply
            limiter.hold(response)
        self._report_rate_limit(response, limiter.wait_left_s)
        return False

    async def _reserve(self, size: RequestSize, request: Request, replica: int) -> Hold:
        """Reserve a request's cost. If the meter asks, first test that a cap limits reasoning."""
        assert self._meter
        while (hold := await self._meter.reserve(size, not self.is_timed)).test_cap:
            response = Response(role="check", worker=self._worker, replica=replica)
            try:
                body = self.client.body(request.marked().capped(hold.test_cap))
                await self.client.send(body, response, request)
            finally:
                self._meter.settle(hold, response)
        return hold

    async def watch_for_stalls(self, on_stall: Callable[[Response], bool]) -> None:
        """Report each request that stalls, and end those for which `on_stall` returns true."""
        seen: WeakSet[Reply] = WeakSet()
        while True:
            limit_s = stall_limit_s(self.slowest_s)
            now = clock.now()
            waiting = [reply for reply in self.client.in_flight if reply not in seen]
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
                    self.client.time_out(reply)
            oldest = min((reply.sent for reply in waiting[len(stalled) :]), default=now)
            wait_s = oldest + limit_s - now
            if math.isinf(wait_s):
                wait_s = MIN_PATIENCE_S
            await asyncio.sleep(max(wait_s, 1))

    def _report_rate_limit(self, response: Response, wait_s: float) -> None:
        """Tell the user about a rate limit, at most once a minute."""
        if is_throttled(response) and clock.now() - self._reported_at > _REPORT_EVERY_S:
            self._reported_at = clock.now()
            wait = duration(wait_s)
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
