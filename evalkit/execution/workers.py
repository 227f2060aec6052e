"""`--workers`: a job shared among Ray actors, each with its part of the load and the requests."""

import asyncio
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from evalkit import clock
from evalkit.client.engines.probe import Unusable
from evalkit.errors import EvalkitError
from evalkit.execution.actors import crew_of
from evalkit.execution.asker import Emit
from evalkit.execution.drive import send_job
from evalkit.execution.job import Drive, Job
from evalkit.store.facts import ClientFacts, Response

_POLL_S = 0.1


class Worker:
    """Runs in an actor. The loop has a thread of its own, so that calls never wait on it."""

    def __init__(self) -> None:
        self._loop = clock.new_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def ready(self) -> None:
        pass

    def prepare(self, job: Job) -> None:
        self._job = job
        self._stop = asyncio.Event()
        # Its own queue, so that what an abandoned job leaves behind reaches no later pass.
        self._responses: queue.SimpleQueue[Response] = queue.SimpleQueue()

    def go(self) -> None:
        work = send_job(self._job, self._responses.put, keep_on_until=self._stop)
        self._result: Future[ClientFacts] = asyncio.run_coroutine_threadsafe(work, self._loop)

    def take(self) -> list[Response]:
        if self._result.done():
            self._result.result()  # raises what the loop raised
        return [self._responses.get() for _ in range(self._responses.qsize())]

    def abandon(self) -> None:
        self._result.cancel()

    def stop(self) -> ClientFacts:
        self._loop.call_soon_threadsafe(self._stop.set)
        return self._result.result()


async def _drive(actors: list[Any], job: Job, emit: Emit) -> list[ClientFacts]:
    shares = job.shares(len(actors))
    busy = actors[: len(shares)]

    async def collect() -> int:
        """Passes on what has come back, and counts the job's own requests in it."""
        taken = await asyncio.gather(*(actor.take.remote() for actor in busy))
        responses = [response for some in taken for response in some]
        for response in responses:
            emit(response)
        return sum(response.role == job.role for response in responses)

    await asyncio.gather(*(actor.prepare.remote(shares[n]) for n, actor in enumerate(busy)))
    await asyncio.gather(*(actor.go.remote() for actor in busy))
    waiting = len(job.requests)
    try:
        while waiting:
            await asyncio.sleep(_POLL_S)
            waiting -= await collect()
    except Unusable:
        await asyncio.gather(*(actor.abandon.remote() for actor in busy))
        raise
    clients = await asyncio.gather(*(actor.stop.remote() for actor in busy))
    await collect()  # the last filler
    return list(clients)


@contextmanager
def ray_workers(count: int | None, address: str | None) -> Iterator[tuple[Drive, int]]:
    """How to send a job, and how many workers share it."""

    async def drive(job: Job, emit: Emit) -> list[ClientFacts]:
        crew.require_reach(job.endpoint)
        try:
            return await _drive(crew.actors, job, emit)
        except Unusable as error:  # Ray wraps a worker's error in a class that is both
            raise getattr(error, "cause", error) from None
        except crew.lost as error:
            raise EvalkitError(
                f"a worker was lost ({type(error).__name__}), which voids this pass; "
                "finished passes are kept, and --resume redoes it"
            ) from None

    with crew_of(Worker, count, address) as crew:
        yield drive, len(crew.actors)
