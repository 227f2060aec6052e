"""The one scheduler of `run`, `decode`, `tune` and `label`.

It takes requests from a source, sends them in a load pattern, treats their failures by a policy,
and gives the results to a sink. A race differs from a labelling job only in those four.
"""

import asyncio
import gc
import sys
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import msgspec

from evalkit import clock
from evalkit.client.endpoint import Endpoint
from evalkit.errors import InputError
from evalkit.execution.failures import filler_limit
from evalkit.execution.sender import Labeller, RateLimiter, Sender, Sink
from evalkit.execution.spending import Meter, RemoteMeter
from evalkit.store.facts import ClientFacts, Response, Role
from evalkit.task.request import Request, unique_mark
from evalkit.task.variant import TaskVariant


@dataclass(slots=True, eq=False)
class Work:
    """One request, with the history of its attempts."""

    request: Request
    prompts: Mapping[str, str] | None = None  # of a pack's rows, to ask for them one by one
    attempts: int = 0
    spare_attempts: int = 0  # that it got after failing on a sick server
    failed_on: int | None = None  # the replica of its last attempt
    invalid_text: str | None = None  # the answer to its last attempt
    may_crash_a_server: bool = False  # no two such requests are in flight together


class Backlog:
    """Hands out work to slots. A slot sends to its own replica, unless that is out of use."""

    def __init__(self, replicas: int, slots: int) -> None:
        self.ready: deque[Work] = deque()
        self.unsettled = 0  # in flight, waiting, or waiting to be sent again
        self.in_use = [True] * replicas
        self._retries: list[Work] = []
        self._in_flight = [0] * replicas
        self._most_in_flight = -(-slots // replicas)  # on one replica, whatever the others do
        self._reserved: Counter[int] = Counter()
        self._isolated: Work | None = None
        self._changed = asyncio.Event()

    def add(self, works: Iterable[Work]) -> None:
        """Add new work."""
        before = len(self.ready)
        self.ready.extend(works)
        self.unsettled += len(self.ready) - before
        self.wake()

    def retry(self, work: Work, after_s: float = 0) -> None:
        """Hand out unsettled work again, before any that is new."""
        if after_s:
            asyncio.get_running_loop().call_later(after_s, self.retry, work)
        else:
            self._retries.append(work)
            self.wake()

    def reserve(self, replicas: list[int]) -> None:
        """Keep one request for each of `replicas`, or quick ones would leave slow ones none."""
        self._reserved = Counter(replicas[: len(self.ready)])

    def take(self, home: int) -> tuple[Work, int] | None:
        """Return the next work for a slot of replica `home`, and the replica to send it to."""
        for work in self._retries:
            if work.may_crash_a_server and self._isolated:
                continue
            if (replica := self._replica_for(home, work.failed_on)) is not None:
                self._retries.remove(work)
                self._isolated = work if work.may_crash_a_server else self._isolated
                self._in_flight[replica] += 1
                return work, replica
        if home in self._reserved:
            self._reserved -= Counter([home])
        elif not self.ready or (self._reserved and len(self.ready) <= self._reserved.total()):
            return None
        if (replica := self._replica_for(home, None)) is None:
            return None
        self._in_flight[replica] += 1
        return self.ready.popleft(), replica

    def release(self, work: Work, replica: int, home: int) -> None:
        """Note that the work which a slot of replica `home` took is back."""
        if work is self._isolated:
            self._isolated = None
        self._in_flight[replica] -= 1
        if replica != home or self._retries:
            self.wake()

    def wake(self) -> None:
        """Let the slots that have nothing to send look again."""
        self._changed.set()
        self._changed.clear()

    async def changed(self) -> None:
        """Wait until there may be work to take."""
        await self._changed.wait()

    def _replica_for(self, home: int, avoided: int | None) -> int | None:
        if self.in_use[home] and home != avoided and self._in_flight[home] < self._most_in_flight:
            return home
        usable = [replica for replica, is_used in enumerate(self.in_use) if is_used]
        wanted = [replica for replica in usable if replica != avoided] or usable
        free = (replica for replica in wanted if self._in_flight[replica] < self._most_in_flight)
        return min(free, key=self._in_flight.__getitem__, default=None)


_SPARE_FILES = 128


def allow_connections(count: int) -> None:
    """Raise the open-file limit to fit `count` connections, or raise `InputError`."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + _SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError):
        raise InputError(
            f"{count} requests at once need {needed} open files, and the open-file limit is "
            f"{hard}: raise it (ulimit -n {needed}), or lower the concurrency"
        ) from None


# Returns the next requests, beyond those that the workload began with, and none at the end.
Source = Callable[[], Awaitable[list[Work]]]

_ROOM_FOR_EACH_SLOT = 4  # for work that waits for a slot or for its next attempt
_SPARE_ROOM = 256


async def no_more_work() -> list[Work]:
    """The source of a pass, all of whose requests are in its workload."""
    return []


Pacer = Coroutine[None, None, None]


class LoadPattern(Protocol):
    """When requests are sent: at a concurrency, or at an arrival rate. See `loads.py`."""

    has_slots: ClassVar[bool]

    @property
    def most_in_flight(self) -> int:
        """How many connections it needs."""

    def pacers(self, scheduler: "Scheduler") -> list[Pacer]:
        """Return the coroutines that send the requests."""

    def split(self, requests: int, workers: int) -> Sequence[tuple["LoadPattern", slice]]:
        """Return each busy worker's share of the load, and of the requests."""


class Policy(Protocol):
    """How a verb treats its responses. See `recovery.py`."""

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
    meter: Meter | RemoteMeter | None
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
        self.backlog.unsettled -= count
        if not self._has_all_work:
            if self.backlog.unsettled <= self._room // 2:
                self._has_room.set()
        elif not self.backlog.unsettled and not self._finished.is_set():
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
