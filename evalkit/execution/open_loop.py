"""The pacer of an arrival rate: each request is sent when it is due, whatever is still out.

Lead-ins come before the job's requests and filler after them, at the same rate.
"""

import asyncio
from collections import deque
from itertools import cycle

from evalkit import clock
from evalkit.execution.job import Job
from evalkit.execution.sender import Sender
from evalkit.store.facts import Role
from evalkit.task.request import Request

_FEWEST_SENT = 20  # of the job's own, so that an overloaded server still has figures


class _Balancer:
    """Each request goes to the replica with the fewest out; among equals, in turn."""

    def __init__(self, replicas: int) -> None:
        self.out = [0] * replicas
        self._order = deque(range(replicas))

    def take(self) -> int:
        self._order.rotate(-1)
        replica = min(self._order, key=self.out.__getitem__)
        self.out[replica] += 1
        return replica


async def open_loop(job: Job, sender: Sender, stop: asyncio.Event) -> None:
    arrivals, balancer = job.arrivals, _Balancer(len(job.endpoint.urls))
    assert arrivals
    unsent, padding = deque(job.requests), cycle(job.requests[::-1])
    lead_ins, limit = arrivals.lead_ins(len(unsent)), arrivals.backlog_limit
    gaps_s, due, is_overrun = arrivals.gaps_s(lead_ins + len(unsent)), clock.now(), False
    stopped = asyncio.ensure_future(stop.wait())

    async def send(request: Request, role: Role, replica: int, due: float) -> None:
        try:
            await sender.send(request, role, replica, due)
        finally:
            balancer.out[replica] -= 1

    try:
        async with asyncio.TaskGroup() as sending:
            while not stop.is_set():
                due += next(gaps_s)
                if (early_s := due - clock.now()) > 0:
                    await asyncio.wait([stopped], timeout=early_s)
                is_overrun |= sum(balancer.out) >= limit
                has_enough = not unsent or len(job.requests) - len(unsent) >= _FEWEST_SENT
                if stop.is_set() or (is_overrun and has_enough):
                    break
                lead_ins = -1 if is_overrun else lead_ins - 1
                role: Role = "lead-in" if lead_ins >= 0 else job.role if unsent else "filler"
                request = unsent.popleft() if role == job.role else next(padding).marked()
                # A timer may fire a fraction of a millisecond early.
                sending.create_task(send(request, role, balancer.take(), min(due, clock.now())))
            for request in unsent:
                sender.leave_unsent(request)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        stopped.cancel()
