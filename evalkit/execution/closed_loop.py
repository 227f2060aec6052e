"""The pacer of a concurrency: slots that each send their next request when their last one ends.

With padding, each slot starts with a lead-in and sends filler once the job's requests have run
out, so that every one of them meets a full server.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Coroutine, Iterator
from itertools import cycle, islice

from evalkit import clock
from evalkit.execution.job import Job
from evalkit.execution.sender import Sender
from evalkit.store.facts import Role
from evalkit.store.rules import replica_of
from evalkit.task.request import Request

_SHORTEST_WAIT_S = 0.05


class _Unsent:
    """The job's own requests, each taken once."""

    def __init__(self, requests: list[Request], kept_for: list[int]) -> None:
        """Some are kept for each replica, or quick ones would take all, and slow ones none."""
        self._requests = deque(requests)
        self._kept = Counter(kept_for[: len(requests)])

    def take(self, replica: int) -> Request | None:
        if self._kept[replica]:
            self._kept[replica] -= 1
        elif len(self._requests) <= self._kept.total():
            return None
        return self._requests.popleft()


def _circling(requests: list[Request], start: int) -> Iterator[Request]:
    return islice(cycle(requests), start % len(requests), None)


def closed_loop(job: Job, sender: Sender, stop: asyncio.Event) -> list[Coroutine[None, None, None]]:
    """One coroutine for each slot. Filler goes on until `stop`."""
    replicas = {slot: replica_of(slot, len(job.endpoint.urls)) for slot in job.slots}
    padded = job.lead_in_s is not None
    unsent = _Unsent(job.requests, list(replicas.values()) if padded else [])
    # As if the requests went round in a circle, so that each waits behind a fair sample of them.
    slots = Counter(replicas.values())
    lead_ins = {replica: _circling(job.requests, -count) for replica, count in slots.items()}
    filler = {replica: _circling(job.requests, 0) for replica in slots}
    spacing_s = (job.lead_in_s or 0) / job.load.concurrency
    all_started = sender.began + (job.load.concurrency - 1) * spacing_s

    async def pad(request: Request, role: Role, replica: int) -> None:
        response = await sender.send(request.marked(), role, replica, clock.now())
        if response.failure and not stop.is_set():
            await asyncio.sleep(max(job.lead_in_s or 0, _SHORTEST_WAIT_S))

    async def run_slot(slot: int, replica: int) -> None:
        if padded:
            await asyncio.sleep(slot * spacing_s)
            await pad(next(lead_ins[replica]), "lead-in", replica)
            while clock.now() < all_started:
                await pad(next(lead_ins[replica]), "lead-in", replica)
        due = clock.now()
        while request := unsent.take(replica):
            due += (await sender.send(request, job.role, replica, due)).slot_s
        while padded and not stop.is_set():
            await pad(next(filler[replica]), "filler", replica)

    return [run_slot(slot, replica) for slot, replica in replicas.items()]
