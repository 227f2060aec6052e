"""The one scheduler of `run`, `decode`, `tune` and `label`.

It takes requests from a source, sends them in a load pattern, treats their failures by a policy,
and gives the results to a sink. A race differs from a labelling job only in those four.
"""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from evalkit import clock
from evalkit.client.endpoint import Endpoint
from evalkit.client.labeller import Labeller
from evalkit.execution.backlog import Backlog, Work
from evalkit.execution.failures import filler_limit
from evalkit.execution.health import HealthCheck
from evalkit.execution.loads import LoadPattern
from evalkit.execution.rate_limit import RateLimiter
from evalkit.execution.sender import Sender, Sink
from evalkit.execution.spending import Metering
from evalkit.open_files import allow_connections
from evalkit.store.facts import ClientFacts, Response, Role
from evalkit.task.request import Request, unique_mark
from evalkit.task.variant import TaskVariant

# Returns the next requests, beyond those that the workload began with, and none at the end.
Source = Callable[[], Awaitable[list[Work]]]

_ROOM_FOR_EACH_SLOT = 4  # for work that waits for a slot or for its next attempt
_SPARE_ROOM = 256


async def no_more_work() -> list[Work]:
    """The source of a pass, all of whose requests are in its workload."""
    return []


class Policy(Protocol):
    """How a verb treats its responses. See `policies.py`."""

    ends_stalls: bool  # a stalled request is given up, not awaited until its timeout
    is_timed: bool  # so no slot may wait: for a request to send again, or for room under a cap

    async def attempt(self, work: Work, replica: int, due: float) -> Response:
        """Send a request, and settle it or hand it back to the backlog."""


PolicyFactory = Callable[["Scheduler"], Policy]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Where requests go, and under which load and policy. It can be sent to a worker."""

    endpoint: Endpoint
    limiter: RateLimiter
    meter: Metering | None
    load: LoadPattern
    policy: PolicyFactory
    probes: Sequence[Request]  # any of the task's requests, to check the server with
    requests: Sequence[Request] = ()  # that are known at the start, and may pad the load
    role: Role = "scored"
    cache_salt: str = field(default_factory=unique_mark)
    slowest_s: float = 0.0  # of the requests so far, by which a stall is judged
    worker: int = 0
    variant: TaskVariant | None = None  # to read answers with, as they come
    known_good: Sequence[Request] = ()  # requests that got a valid answer before


# Runs a workload in this process, as `schedule` does, or in workers.
Executor = Callable[[Workload, Sink, Source], Awaitable[list[ClientFacts]]]


async def schedule(
    workload: Workload,
    sink: Sink,
    source: Source,
    keep_loaded: Callable[[], Awaitable[None]] | None = None,
) -> list[ClientFacts]:
    """Send a workload's requests and all that the source has. Return the client's own figures.

    A worker passes `keep_loaded`, which is awaited once its own requests are back: padding goes on
    until it returns.
    """
    allow_connections(workload.load.most_in_flight)
    gc.freeze()  # a full collection over a large panel would stall every stream
    labeller = Labeller(workload.endpoint, workload.variant, workload.cache_salt)
    try:
        async with aclosing(labeller), asyncio.TaskGroup() as tasks:
            return await Scheduler(workload, sink, labeller, tasks).run(source, keep_loaded)
    except ExceptionGroup as errors:
        first: BaseException = errors
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first from None
    finally:
        gc.unfreeze()


class Scheduler:
    """The state of one workload while it runs. Its load pattern and its policy call it."""

    def __init__(
        self, workload: Workload, sink: Sink, labeller: Labeller, tasks: asyncio.TaskGroup
    ) -> None:
        self.workload = workload
        self.sink = sink
        self.requests = workload.requests
        self.replicas = len(workload.endpoint.urls)
        self.backlog = Backlog(self.replicas, workload.load.most_in_flight)
        self.backlog.add(map(Work, self.requests))
        self.stop = asyncio.Event()  # ends the padding
        self.sender = Sender(
            labeller,
            workload.limiter,
            sink,
            workload.slowest_s,
            worker=workload.worker,
            records_lateness=not workload.load.has_slots,
            meter=workload.meter,
        )
        self.health = HealthCheck(workload.probes, workload.known_good)
        self.policy = workload.policy(self)
        self.sender.waits_for_room = not self.policy.is_timed
        self._tasks = tasks
        self._helpers: set[asyncio.Task[None]] = set()
        self._finished = asyncio.Event()
        self._has_room = asyncio.Event()
        self._room = _ROOM_FOR_EACH_SLOT * workload.load.most_in_flight + _SPARE_ROOM
        self._has_all_work = False
        self._filler_left = filler_limit(len(self.requests), workload.load.most_in_flight)
        self._is_filler_stopped = False
        self._is_alone = True  # no other worker needs its load kept up
        self._stalled: set[tuple[str, ...]] = set()

    async def run(
        self, source: Source, keep_loaded: Callable[[], Awaitable[None]] | None
    ) -> list[ClientFacts]:
        """Keep the load on until every request is settled."""
        self._is_alone = keep_loaded is None
        load = self.workload.load
        pacers = [self._tasks.create_task(pacer) for pacer in load.pacers(self)]
        self.start(self.sender.watch_for_stalls(self._on_stall))
        self.start(self._feed(source))
        try:
            await self._finished.wait()
            if keep_loaded:
                await keep_loaded()
            self.stop.set()
            # Filler that is left running in the server would slow the next pass.
            await asyncio.wait(pacers, timeout=2 * self.sender.slowest_s + 1)
        finally:
            self.sender.monitor.stop()
            for task in (*pacers, *self._helpers):
                task.cancel()
        await asyncio.wait(pacers)
        return [
            msgspec.structs.replace(
                self._facts,
                worker=self.workload.worker,
                transport=self.workload.endpoint.transport,
                stalled_slots=self.sender.monitor.stalled_slots if load.has_slots else 0,
                filler_stopped=self._is_filler_stopped,
            )
        ]

    async def run_slot(self, home: int) -> None:
        """Send work, one request after another, until none is left for a slot of replica `home`."""
        backlog = self.backlog
        due = clock.now()
        while not self._finished.is_set():
            if taken := backlog.take(home):
                due += (await self.policy.attempt(*taken, due)).slot_s
                backlog.release(*taken, home)
            elif self.policy.is_timed:
                return
            else:
                await backlog.changed()
                due = clock.now()

    def takes_filler(self) -> bool:
        """Count one more filler request, unless the pass is over, stalled or has had enough."""
        if self.stop.is_set():
            return False
        self._filler_left -= 1
        self._is_filler_stopped |= self._filler_left < 0
        return not self._is_filler_stopped

    def start(self, helper: Coroutine[None, None, None]) -> None:
        """Run a task that ends with the workload."""
        self._helpers.add(task := self._tasks.create_task(helper))
        task.add_done_callback(self._helpers.discard)

    async def _feed(self, source: Source) -> None:
        """Take work from the source, only as fast as it is settled."""
        while works := await source():
            self.backlog.add(works)
            if self.backlog.unsettled >= self._room:
                self._has_room.clear()
                await self._has_room.wait()
            else:
                await asyncio.sleep(0)  # replies come first
        self._has_all_work = True
        self.settle(0)

    def settle(self, count: int) -> None:
        """Note that so many requests need no further attempt."""
        self.backlog.unsettled = unsettled = self.backlog.unsettled - count
        if not self._has_all_work:
            if unsettled <= self._room // 2:
                self._has_room.set()
        elif not unsettled and not self._finished.is_set():
            load = self.workload.load
            self._facts = self.sender.monitor.facts(load.most_in_flight if load.has_slots else 1)
            self._finished.set()
            self.backlog.wake()
            if self._is_alone:
                self.stop.set()

    def _on_stall(self, response: Response) -> bool:
        """Return whether to end a stalled request. A row that stalls again may just be slow."""
        if response.role != self.workload.role:
            return response.role == "check" or self.policy.ends_stalls
        self._is_filler_stopped = True
        is_first_time = response.items not in self._stalled
        self._stalled.add(response.items)
        return is_first_time and self.policy.ends_stalls
