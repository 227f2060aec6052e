"""Load patterns: when each request is sent. A closed loop has slots, and an open one arrivals.

Both can pad a pass with lead-ins before its requests and filler after them, so that every timed
request meets a server under the full load.
"""

import asyncio
import math
import random
from collections import Counter, deque
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle, islice, pairwise
from typing import ClassVar

from evalkit import clock
from evalkit.execution.scheduler import Pacer, PendingRequest, Scheduler
from evalkit.store.facts import Response, Role
from evalkit.store.race import MAX_CONCURRENCY, replica_of
from evalkit.task.request import Request

_MIN_PADDING_RETRY_S = 0.05  # the pause after a lead-in or filler request that failed
_LEAD_IN_SHARE = 0.25
_LEAD_IN_LATENCIES = 5
# These set the backlog at which no request can be on time, and which is too long for a burst.
_BACKLOG_SPARE_REQUESTS = 20
_BACKLOG_DEADLINES = 3
_BACKLOG_LATENCIES = 10
_MIN_REQUESTS_SENT = 20  # of a pass's requests, so that an overloaded server still has figures


@dataclass(frozen=True)
class ClosedLoop:
    """A fixed concurrency: each slot sends its next request when its last one ends."""

    concurrency: int
    lead_in_s: float | None = None  # over which lead-ins are spread; without it, no padding
    worker: int = 0
    workers: int = 1
    pads: bool = True  # False only spreads the first requests over `lead_in_s`
    has_slots: ClassVar[bool] = True

    @property
    def slots(self) -> range:
        """The numbers of the slots that this worker runs."""
        first, end = (self.concurrency * n // self.workers for n in (self.worker, self.worker + 1))
        return range(first, end)

    @property
    def max_in_flight(self) -> int:
        """The number of connections that this worker needs."""
        return len(self.slots)

    def split(self, requests: int, workers: int) -> list[tuple["ClosedLoop", slice]]:
        """Divide the slots among workers, and the requests in proportion to their slots."""
        busy = min(workers, requests or workers, self.concurrency)
        parts = _split_requests(requests, busy, self.concurrency)
        return [(replace(self, worker=n, workers=busy), part) for n, part in enumerate(parts)]

    def pacers(self, scheduler: Scheduler) -> list[Pacer]:
        """Return one coroutine for each slot."""
        replicas = {slot: replica_of(slot, scheduler.replicas) for slot in self.slots}
        if self.lead_in_s is None:
            return [scheduler.run_slot(replica) for replica in replicas.values()]
        scheduler.dispatcher.reserve(list(replicas.values()))
        # Padding continues the requests as a cycle, so that each waits behind a fair sample.
        slots = Counter(replicas.values())
        lead_ins = {replica: _cycle_from(scheduler.requests, -slots[replica]) for replica in slots}
        filler = {replica: _cycle_from(scheduler.requests, 0) for replica in slots}
        spacing_s = self.lead_in_s / self.concurrency
        all_started = scheduler.sender.began + (self.concurrency - 1) * spacing_s

        async def pad(request: Request, role: Role, replica: int) -> None:
            response = await scheduler.sender.send(request.marked(), role, replica)
            if response.failure and not scheduler.stop.is_set():
                await asyncio.sleep(max(self.lead_in_s or 0, _MIN_PADDING_RETRY_S))

        async def padded_slot(slot: int, replica: int) -> None:
            await asyncio.sleep(slot * spacing_s)
            if not self.pads:
                await scheduler.run_slot(replica)
                return
            await pad(next(lead_ins[replica]), "lead-in", replica)
            while clock.now() < all_started:
                await pad(next(lead_ins[replica]), "lead-in", replica)
            await scheduler.run_slot(replica)
            while scheduler.claim_filler():
                await pad(next(filler[replica]), "filler", replica)

        return [padded_slot(slot, replica) for slot, replica in replicas.items()]


@dataclass(frozen=True)
class AdaptiveLoop(ClosedLoop):
    """A closed loop of up to `concurrency` slots, whose number the sink sets while it runs."""

    def pacers(self, scheduler: Scheduler) -> list[Pacer]:
        """Return the one coroutine that starts and ends the slots."""
        return [self._follow(scheduler)]

    async def _follow(self, scheduler: Scheduler) -> None:
        """Keep this worker's share of the sink's level, until the work is done."""
        running = set[int]()

        async def run_slot(number: int) -> None:
            home = replica_of(number + self.worker, scheduler.replicas)
            await scheduler.run_slot(home, number)
            running.remove(number)

        async def resize() -> None:
            assert scheduler.sink.next_level
            level = 0
            while True:
                level = await scheduler.sink.next_level(level)
                slots = max(len(replace(self, concurrency=level).slots), 1)
                scheduler.dispatcher.resize(slots)
                for number in sorted(set(range(slots)) - running):
                    running.add(number)
                    scheduler.start(run_slot(number))

        scheduler.start(resize())
        await scheduler.stop.wait()


def _split_requests(requests: int, workers: int, slots: int) -> list[slice]:
    """Give each worker one request, and the rest in proportion to its share of the slots."""
    spare = requests - workers
    edges = [n + spare * (slots * n // workers) // slots for n in range(workers + 1)]
    return [slice(first, end) for first, end in pairwise(edges)]


def _cycle_from(requests: Sequence[Request], start: int) -> Iterator[Request]:
    """Cycle through the requests forever, from index `start`."""
    return islice(cycle(requests), start % len(requests), None)


@dataclass(frozen=True)
class OpenLoop:
    """Poisson arrivals at a fixed rate: each request is sent when due, whatever is in flight."""

    rate: float
    latency_s: float  # of one request alone
    deadline_s: float | None
    seed: str
    has_slots: ClassVar[bool] = False

    @property
    def max_in_flight(self) -> int:
        """The backlog at which a pass is ended."""
        usual_s = _BACKLOG_LATENCIES * self.latency_s
        longest_s = max(_BACKLOG_DEADLINES * (self.deadline_s or usual_s), usual_s)
        return min(_BACKLOG_SPARE_REQUESTS + math.ceil(self.rate * longest_s), MAX_CONCURRENCY)

    def lead_ins(self, requests: int) -> int:
        """Return how many lead-ins it takes to bring the server's queue to its steady state."""
        to_fill_queue = min(_LEAD_IN_LATENCIES * self.latency_s * self.rate, self.max_in_flight)
        return math.ceil(max(_LEAD_IN_SHARE * requests, to_fill_queue))

    def split(self, requests: int, workers: int) -> list[tuple["OpenLoop", slice]]:
        """Divide the arrivals among workers. Poisson streams add up to one Poisson stream."""
        busy = min(workers, requests)
        shares = []
        for worker, part in enumerate(_split_requests(requests, busy, busy)):
            rate = self.rate * ((part.stop - part.start) / requests)
            shares.append((replace(self, rate=rate, seed=f"{self.seed}/{worker}"), part))
        return shares

    def gaps_s(self, requests: int) -> Iterator[float]:
        """Yield seeded gaps between arrivals. The first `requests` offer exactly the rate."""
        draw = random.Random(self.seed).expovariate
        gaps = [draw(1) for _ in range(requests)]
        scale = requests / sum(gaps) / self.rate
        yield from (gap * scale for gap in gaps)
        yield from (draw(self.rate) for _ in count())

    def pacers(self, scheduler: Scheduler) -> list[Pacer]:
        """Return the one coroutine that starts every request."""
        return [self._arrive(scheduler)]

    async def _arrive(self, scheduler: Scheduler) -> None:
        """Send the lead-ins, requests and filler when each is due. Stop early on overload."""
        unsent = scheduler.dispatcher.ready
        send = scheduler.sender.send
        padding = cycle(scheduler.requests[::-1])
        in_flight = [0] * scheduler.replicas
        turns = deque(range(scheduler.replicas))
        lead_ins = self.lead_ins(len(unsent))
        gaps_s = self.gaps_s(lead_ins + len(unsent))
        due = clock.now()
        is_overrun = False
        stopped = asyncio.ensure_future(scheduler.stop.wait())

        async def counting(sending: Coroutine[None, None, object], replica: int) -> None:
            try:
                await sending
            finally:
                in_flight[replica] -= 1

        try:
            async with asyncio.TaskGroup() as tasks:
                while not scheduler.stop.is_set():
                    due += next(gaps_s)
                    if (early_s := due - clock.now()) > 0:
                        await asyncio.wait([stopped], timeout=early_s)
                    is_overrun |= sum(in_flight) >= self.max_in_flight
                    has_enough = (
                        not unsent or len(scheduler.requests) - len(unsent) >= _MIN_REQUESTS_SENT
                    )
                    if scheduler.stop.is_set() or (is_overrun and has_enough):
                        break
                    turns.rotate(-1)  # to the replica with the fewest out; among equals, in turn
                    replica = min(turns, key=in_flight.__getitem__)
                    since = min(due, clock.now())  # a timer may fire a little early
                    if lead_ins > 0 and not is_overrun:
                        lead_ins -= 1
                        sending = send(next(padding).marked(), "lead-in", replica, since)
                    elif unsent:
                        sending = scheduler.policy.attempt(unsent.popleft(), replica, since)
                    elif scheduler.claim_filler():
                        sending = send(next(padding).marked(), "filler", replica, since)
                    else:
                        break
                    in_flight[replica] += 1
                    tasks.create_task(counting(sending, replica))
                while unsent:
                    _record_unsent(scheduler, unsent.popleft())
        finally:
            stopped.cancel()


def _record_unsent(scheduler: Scheduler, pending: PendingRequest) -> None:
    """Record that a growing backlog ended the pass before this request's turn."""
    scheduler.sink.record(
        Response(
            role=scheduler.workload.role,
            items=pending.request.items,
            worker=scheduler.workload.worker,
            sent_s=scheduler.sender.elapsed_s,
            failure="unsent",
            error="the backlog kept growing, so the pass was ended",
        )
    )
    scheduler.settle(1)
