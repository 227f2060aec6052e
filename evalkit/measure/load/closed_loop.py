"""The pacer of a concurrency: slots that each send their next request when their last one ends.

With padding, each slot starts with a lead-in and sends filler once the job's requests have run
out, so that every one of them meets a full server.
"""

import asyncio
from collections.abc import Coroutine
from itertools import cycle

from evalkit import clock
from evalkit.measure.load.job import Job
from evalkit.measure.load.sender import Sender
from evalkit.record.facts import Role

_SHORTEST_WAIT_S = 0.05


def closed_loop(job: Job, sender: Sender, stop: asyncio.Event) -> list[Coroutine[None, None, None]]:
    """One coroutine for each slot. Filler goes on until `stop`."""
    requests, padding = iter(job.requests), cycle(reversed(job.requests))
    spacing_s = (job.lead_in_s or 0) / job.load.concurrency
    all_started = sender.began + (job.load.concurrency - 1) * spacing_s

    async def pad(role: Role, replica: int) -> None:
        response = await sender.send(next(padding).marked(), role, replica, clock.now())
        if response.failure and not stop.is_set():
            await asyncio.sleep(max(job.lead_in_s or 0, _SHORTEST_WAIT_S))

    async def run_slot(slot: int) -> None:
        replica = slot % len(job.endpoint.urls)
        padded = job.lead_in_s is not None
        if padded:
            await asyncio.sleep(slot * spacing_s)
            await pad("lead-in", replica)
            while clock.now() < all_started:
                await pad("lead-in", replica)
        due = clock.now()
        for request in requests:
            due += (await sender.send(request, job.role, replica, due)).slot_s
        while padded and not stop.is_set():
            await pad("filler", replica)

    return [run_slot(slot) for slot in job.slots]
