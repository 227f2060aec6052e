"""The one scheduler of `run`, `decode`, `tune` and `label`.

It takes requests from a source, sends them in a load pattern, treats their failures by a policy,
and gives the results to a sink. A race differs from a labelling job only in those four.
"""

import asyncio
import gc
import sys
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from evalkit import clock
from evalkit.client.endpoint import Endpoint
from evalkit.errors import InputError
from evalkit.execution.failures import filler_limit
from evalkit.execution.rate_limit import RateLimiter
from evalkit.execution.sender import BackendClient, KnownRequests, Sender, Sink
from evalkit.execution.spending import Meter, RemoteMeter
from evalkit.store.facts import ClientFacts, Response, Role
from evalkit.task.request import Request, unique_mark
from evalkit.task.variant import TaskVariant

_SPARE_FILE_DESCRIPTORS = 128

# These limit how far the source is read ahead of the slots, and of the answers.
_READY_PER_SLOT = 2
_READY_SPARE = 8
_UNSETTLED_PER_SLOT = 4
_UNSETTLED_SPARE = 256


@dataclass(slots=True, eq=False)
class PendingRequest:
    """A request that is not yet settled, with the history of its attempts."""

    request: Request
    prompts: Mapping[str, str] | None = None  # of a pack's rows, to ask for them one by one
    attempts: int = 0
    spare_attempts: int = 0  # extra ones, after it failed on an unhealthy server
    failed_on: int | None = None  # the replica of its last attempt
    invalid_text: str | None = None  # the answer to its last attempt
    may_crash_server: bool = False  # no two such requests are in flight together


class Dispatcher:
    """Hands pending requests to slots, retries first, and picks the replica for each.

    Each slot has a home replica. It sends there unless that one is out of use or full, or the
    request last failed there.
    """

    def __init__(self, replicas: int, slots: int) -> None:
        self.ready: deque[PendingRequest] = deque()
        self.unsettled = 0  # in flight, waiting, or waiting to be sent again
        self.in_use = [True] * replicas
        self._retries: list[PendingRequest] = []
        self._in_flight = [0] * replicas
        self._reserved: Counter[int] = Counter()
        self._isolated: PendingRequest | None = None  # in flight, and may crash a server
        self._changed = asyncio.Event()
        self.resize(slots)

    def resize(self, slots: int) -> None:
        """Set the number of slots, and with it the limits that follow from it."""
        self.slots = slots
        self._max_per_replica = -(-slots // len(self.in_use))  # even while others are out of use
        self._max_ready = _READY_PER_SLOT * slots + _READY_SPARE
        self._max_unsettled = _UNSETTLED_PER_SLOT * slots + _UNSETTLED_SPARE
        self.wake()

    @property
    def has_room(self) -> bool:
        """Whether more requests are to be read from the source."""
        return len(self.ready) < self._max_ready and self.unsettled < self._max_unsettled

    def add(self, requests: Iterable[PendingRequest]) -> None:
        """Queue new requests."""
        before = len(self.ready)
        self.ready.extend(requests)
        self.unsettled += len(self.ready) - before
        self.wake()

    def retry(self, pending: PendingRequest, after_s: float = 0) -> None:
        """Queue a request again after a delay, ahead of all new ones."""
        if after_s:
            asyncio.get_running_loop().call_later(after_s, self.retry, pending)
        else:
            self._retries.append(pending)
            self.wake()

    def reserve(self, replicas: list[int]) -> None:
        """Reserve a request for each entry of `replicas`, so that fast ones cannot take all."""
        self._reserved = Counter(replicas[: len(self.ready)])

    def take(self, home: int) -> tuple[PendingRequest, int] | None:
        """Return the next request for a slot of replica `home`, and the replica to send it to."""
        for pending in self._retries:
            if pending.may_crash_server and self._isolated:
                continue
            if (replica := self._replica_for(home, pending.failed_on)) is not None:
                self._retries.remove(pending)
                if pending.may_crash_server:
                    self._isolated = pending
                self._in_flight[replica] += 1
                return pending, replica
        if home in self._reserved:
            self._reserved -= Counter([home])
        elif not self.ready or (self._reserved and len(self.ready) <= self._reserved.total()):
            return None
        if (replica := self._replica_for(home, None)) is None:
            return None
        self._in_flight[replica] += 1
        return self.ready.popleft(), replica

    def release(self, pending: PendingRequest, replica: int, home: int) -> None:
        """Note that a request taken by a slot of replica `home` has returned."""
        if pending is self._isolated:
            self._isolated = None
        self._in_flight[replica] -= 1
        if replica != home or self._retries:
            self.wake()

    def wake(self) -> None:
        """Wake the idle slots, so that they look for a request again."""
        self._changed.set()
        self._changed.clear()

    async def changed(self) -> None:
        """Wait until there may be a request to take."""
        await self._changed.wait()

    def _replica_for(self, home: int, avoided: int | None) -> int | None:
        """Return `home` if possible, or else the least busy usable replica, or None."""
        if self.in_use[home] and home != avoided and self._in_flight[home] < self._max_per_replica:
            return home
        usable = [replica for replica, is_used in enumerate(self.in_use) if is_used]
        wanted = [replica for replica in usable if replica != avoided] or usable
        free = (replica for replica in wanted if self._in_flight[replica] < self._max_per_replica)
        return min(free, key=self._in_flight.__getitem__, default=None)


def allow_connections(count: int) -> None:
    """Raise the open-file limit to fit `count` connections, or raise `InputError`."""
    if (allowed := connections_allowed(count)) < count:
        needed = count + _SPARE_FILE_DESCRIPTORS
        raise InputError(
            f"{count} requests at once need {needed} open files, and the open-file limit is "
            f"{allowed + _SPARE_FILE_DESCRIPTORS}: raise it (ulimit -n {needed}), or lower the "
            "concurrency"
        )


def connections_allowed(wanted: int) -> int:
    """Raise the open-file limit as far as `wanted` connections need. Return how many it allows."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _SPARE_FILE_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    if hard != resource.RLIM_INFINITY:
        needed = min(needed, hard)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        soft = needed
    return soft - _SPARE_FILE_DESCRIPTORS


# Returns the next requests after the workload's own, or an empty list at the end.
Source = Callable[[], Awaitable[list[PendingRequest]]]


async def no_more_work() -> list[PendingRequest]:
    """Return no requests. It is the source of a pass, whose workload holds them all."""
    return []


# A coroutine that sends requests at the times that a load pattern sets.
Pacer = Coroutine[None, None, None]


class LoadPattern(Protocol):
    """When requests are sent: at a concurrency, or at an arrival rate. See `loads.py`."""

    has_slots: ClassVar[bool]

    @property
    def max_in_flight(self) -> int:
        """The number of connections that it needs."""

    def pacers(self, scheduler: "Scheduler") -> list[Pacer]:
        """Return the coroutines that send the requests."""

    def split(self, requests: int, workers: int) -> Sequence[tuple["LoadPattern", slice]]:
        """Return each busy worker's share of the load, and of the requests."""


class Policy(Protocol):
    """How a verb treats its responses. See `recovery.py`."""

    ends_stalls: bool  # a stalled request is given up, not awaited until its timeout
    is_timed: bool  # if so, no slot waits for a retry or for room under the spending cap

    async def attempt(self, pending: PendingRequest, replica: int, due: float) -> Response:
        """Send a request, and settle it or hand it back to the dispatcher."""


PolicyFactory = Callable[["Scheduler"], Policy]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Where requests go, and under which load and policy. It can be sent to a worker."""

    endpoint: Endpoint
    limiter: RateLimiter
    meter: Meter | RemoteMeter | None
    load: LoadPattern
    policy: PolicyFactory
    known: KnownRequests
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
    """Send a workload's requests and then the source's. Return the client's own load figures.

    A worker passes `keep_loaded`, which is awaited once its own requests are back: padding goes on
    until it returns.
    """
    allow_connections(workload.load.max_in_flight)
    gc.freeze()  # a full collection over a large panel would stall every stream
    client = BackendClient(workload.endpoint, workload.variant, workload.cache_salt)
    try:
        async with aclosing(client), asyncio.TaskGroup() as tasks:
            return await Scheduler(workload, sink, client, tasks).run(source, keep_loaded)
    except ExceptionGroup as errors:
        first: BaseException = errors
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first from None
    finally:
        gc.unfreeze()


class Scheduler:
    """Runs one workload.

    `run` starts the load pattern's pacers. They pass each request to the policy, which sends it
    and calls `settle` once it needs no further attempt. The run ends when all are settled.
    """

    def __init__(
        self, workload: Workload, sink: Sink, client: BackendClient, tasks: asyncio.TaskGroup
    ) -> None:
        self.workload = workload
        self.sink = sink
        self.requests = workload.requests
        self.replicas = len(workload.endpoint.urls)
        self.dispatcher = Dispatcher(self.replicas, workload.load.max_in_flight)
        self.dispatcher.add(map(PendingRequest, self.requests))
        self.stop = asyncio.Event()  # ends the padding
        self.sender = Sender(
            client,
            workload.limiter,
            sink,
            workload.slowest_s,
            worker=workload.worker,
            records_lateness=not workload.load.has_slots,
            meter=workload.meter,
            known=workload.known,
        )
        self.policy = workload.policy(self)
        self.sender.is_timed = self.policy.is_timed
        self._tasks = tasks
        self._background: set[asyncio.Task[None]] = set()
        self._finished = asyncio.Event()
        self._has_room = asyncio.Event()
        self._is_source_exhausted = False
        self._filler_left = filler_limit(len(self.requests), workload.load.max_in_flight)
        self._facts: ClientFacts  # taken when the last request is settled
        self._is_filler_stopped = False
        self._is_only_worker = True  # no other worker needs its load kept up
        self._stalled_items: set[tuple[str, ...]] = set()

    async def run(
        self, source: Source, keep_loaded: Callable[[], Awaitable[None]] | None
    ) -> list[ClientFacts]:
        """Keep the load on until every request is settled."""
        self._is_only_worker = keep_loaded is None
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
            for task in (*pacers, *self._background):
                task.cancel()
        await asyncio.wait(pacers)
        self._facts.worker = self.workload.worker
        self._facts.transport = self.workload.endpoint.transport
        self._facts.filler_stopped = self._is_filler_stopped
        if load.has_slots:
            self._facts.stalled_slots = self.sender.monitor.stalled_slots
        return [self._facts]

    async def run_slot(self, home: int, number: int = 0) -> None:
        """Send requests one after another, until none is left for a slot of replica `home`.

        The slot also ends when there are no longer enough slots to include its `number`.
        """
        dispatcher = self.dispatcher
        due = clock.now()
        while not self._finished.is_set():
            if number >= dispatcher.slots:
                dispatcher.wake()  # another may have waited for its place
                return
            if taken := dispatcher.take(home):
                if not self._is_source_exhausted and dispatcher.has_room:
                    self._has_room.set()
                due += (await self.policy.attempt(*taken, due)).slot_s
                dispatcher.release(*taken, home)
            elif self.policy.is_timed:
                return
            else:
                await dispatcher.changed()
                due = clock.now()

    def claim_filler(self) -> bool:
        """Return whether one more filler may be sent: not after the end, a stall or the limit."""
        if self.stop.is_set():
            return False
        self._filler_left -= 1
        self._is_filler_stopped |= self._filler_left < 0
        return not self._is_filler_stopped

    def start(self, coroutine: Coroutine[None, None, None]) -> None:
        """Run a background task, which is cancelled when the workload ends."""
        self._background.add(task := self._tasks.create_task(coroutine))
        task.add_done_callback(self._background.discard)

    async def _feed(self, source: Source) -> None:
        """Read requests from the source, only as fast as they are settled."""
        while batch := await source():
            self.dispatcher.add(batch)
            if not self.dispatcher.has_room:
                self._has_room.clear()
                await self._has_room.wait()
            else:
                await asyncio.sleep(0)  # replies come first
        self._is_source_exhausted = True
        self.settle(0)

    def settle(self, count: int) -> None:
        """Note that `count` requests need no further attempt, and finish if none is left."""
        self.dispatcher.unsettled -= count
        if not self._is_source_exhausted:
            if self.dispatcher.has_room:
                self._has_room.set()
        elif not self.dispatcher.unsettled and not self._finished.is_set():
            load = self.workload.load
            slots = load.max_in_flight if load.has_slots else 1
            self._facts = self.sender.monitor.facts(slots)
            self._finished.set()
            self.dispatcher.wake()
            if self._is_only_worker:
                self.stop.set()

    def _on_stall(self, response: Response) -> bool:
        """Return whether to end a stalled request. A row that stalls again may just be slow."""
        if response.role != self.workload.role:
            return response.role == "check" or self.policy.ends_stalls
        self._is_filler_stopped = True
        is_first_time = response.items not in self._stalled_items
        self._stalled_items.add(response.items)
        return is_first_time and self.policy.ends_stalls
