"""Send one request: within the limits on rate and cost, watched for a stall, and recorded."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakSet

from evalkit import clock
from evalkit.client.endpoint import Endpoint
from evalkit.client.labeller import Labeller, Prediction
from evalkit.client.reply import Reply
from evalkit.execution.client_monitor import ClientMonitor
from evalkit.execution.failures import SHORTEST_PATIENCE_S, stall_limit_s
from evalkit.execution.rate_limit import RateLimiter
from evalkit.execution.spending import Hold, Metering, Size
from evalkit.store.facts import Response, Role
from evalkit.store.manifest import Dialect
from evalkit.task.request import Request, unique_mark
from evalkit.text import duration, listed

Record = Callable[[Response], None]

_NOTICE_EVERY_S = 60


class Sink(NamedTuple):
    """Where the results go: a pass file, or a job's journal. Only a job has the last two."""

    record: Record  # takes every response
    say: Callable[[str], None]  # takes messages for the user
    store: Callable[[list[Prediction]], Awaitable[None]] | None = None  # takes final outcomes
    # Starts or identifies a replica again. It returns its endpoint, or why it cannot be used.
    reconnect: Callable[[int], Awaitable[Endpoint | str]] | None = None


class Sender:
    """Every request of every verb goes through one of these."""

    def __init__(
        self,
        labeller: Labeller,
        limiter: RateLimiter,
        sink: Sink,
        slowest_s: float = 0.0,
        *,
        worker: int = 0,
        records_lateness: bool = False,
        meter: Metering | None = None,
    ) -> None:
        self._meter = meter
        self.waits_for_room = True  # under the cap on spending
        self.labeller = labeller
        self.slowest_s = slowest_s  # of the requests that were answered
        self.began = clock.now()
        self.monitor = ClientMonitor()
        self._worker = worker
        self._records_lateness = records_lateness
        self._limiter = limiter
        self._sink = sink
        self._noticed_at = -math.inf

    async def send(
        self,
        request: Request,
        role: Role,
        replica: int,
        due: float | None = None,
        body: bytes | None = None,
    ) -> Response:
        """Send a request, again while it meets a rate limit, and return the last response.

        `due` is when its turn began, so that the client's own work counts towards its slot time.
        """
        is_trial = body is not None
        body = body or self.labeller.body(request)
        limiter = self._limiter
        meter = self._meter
        size = Size.of(body, is_trial=is_trial) if meter and meter.is_priced else None
        due = clock.now() if due is None else due
        attempts = 0
        held_s = 0.0
        hold: Hold | None = None

        async def reserve_again(broken: Response) -> None:
            """Count a request whose kept connection broke, since the server may have read it."""
            nonlocal hold
            assert meter and size
            settled = hold
            hold = None
            meter.settle(settled, broken)
            hold = await self._reserve(size, request, replica)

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
                late_s=max(now - due - held_s, 0) if self._records_lateness else 0.0,
            )
            self.monitor.count(+1, now)
            try:
                await self.labeller.send(
                    body, response, request.confidence, reserve_again if size else None
                )
                if limiter.sends_again(response, attempts):
                    response.role = "throttled"
            finally:
                now = clock.now()
                self.monitor.count(-1, now)
                response.slot_s = now - due
                if response.failure == "abandoned" and role == "lead-in":
                    self.monitor.stalled_slots += 1
                if meter and (hold or not size):
                    meter.settle(hold, response)
                if response.error:
                    response.error = request.masked_in(response.error)
                self._sink.record(response)
            if response.role != "throttled":
                if response.latency_s > self.slowest_s and not response.failure:
                    self.slowest_s = response.latency_s
                return response
            held_s += response.latency_s
            self._notice_the_rate_limit(response)

    async def _reserve(self, size: Size, request: Request, replica: int) -> Hold:
        """Set a request's cost aside. If asked to, first test whether a cap limits reasoning."""
        assert self._meter
        while (hold := await self._meter.reserve(size, self.waits_for_room)).test_cap:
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
            await asyncio.sleep(SHORTEST_PATIENCE_S if math.isinf(wait_s) else max(wait_s, 1))

    def _notice_the_rate_limit(self, response: Response) -> None:
        if clock.now() - self._noticed_at > _NOTICE_EVERY_S:
            self._noticed_at = clock.now()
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
        replica = self.replicas[0] if replica is None else replica
        body = self.endpoint.encode(request.marked(mark), unique_mark())
        return await self.sender.send(request, self.role, replica, body=body)
