"""Running a job in this process: its pacer decides when, and a transport sends."""

import asyncio
import gc
from contextlib import aclosing, closing
from typing import Any

from evalkit.client.transport import Transport
from evalkit.execution.asker import Emit
from evalkit.execution.closed_loop import closed_loop
from evalkit.execution.job import Job
from evalkit.execution.open_loop import open_loop
from evalkit.execution.sender import Sender
from evalkit.open_files import allow_connections
from evalkit.store.facts import ClientFacts


async def drive_here(job: Job, emit: Emit) -> list[ClientFacts]:
    return [await send_job(job, emit)]


async def send_job(job: Job, emit: Emit, keep_on_until: asyncio.Event | None = None) -> ClientFacts:
    """The load stays on until the job's requests are back, or until the given event."""
    finished = asyncio.Event()
    stop = keep_on_until or finished
    allow_connections(job.most_in_flight)
    gc.freeze()  # a full collection over a large panel would stall every stream
    try:
        async with aclosing(Transport(job.endpoint)) as transport:
            with closing(Sender(job, transport, emit, finished)) as sender:
                pacers = (
                    [open_loop(job, sender, stop)]
                    if job.arrivals
                    else closed_loop(job, sender, stop)
                )
                await _see_out([asyncio.create_task(one) for one in pacers], sender, stop)
    finally:
        gc.unfreeze()
    return sender.facts()


async def _see_out(tasks: list[asyncio.Task[None]], sender: Sender, stop: asyncio.Event) -> None:
    stopped = asyncio.create_task(stop.wait())
    everything = asyncio.gather(*tasks)
    try:
        either: list[asyncio.Future[Any]] = [everything, stopped]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        # Filler left running in the server would slow the next pass.
        await asyncio.wait([everything], timeout=2 * sender.longest_s + 1)
        if everything.done():
            everything.result()
    finally:
        for task in (*tasks, stopped):
            task.cancel()
        await asyncio.gather(everything, *tasks, return_exceptions=True)
