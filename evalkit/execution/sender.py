"""Between a pacer and the transport: every request is sent, counted and recorded in one place."""

import asyncio

import msgspec

from evalkit import clock
from evalkit.client.bodies import Bodies
from evalkit.client.transport import Transport
from evalkit.execution.asker import Emit
from evalkit.execution.client_monitor import ClientMonitor
from evalkit.execution.job import Job
from evalkit.store.facts import ClientFacts, Response, Role
from evalkit.task.request import Request


class Sender:
    def __init__(self, job: Job, transport: Transport, emit: Emit, finished: asyncio.Event) -> None:
        """`finished` is set once the job's own requests are all back."""
        self.began = clock.now()
        self.longest_s = 0.0
        self._job = job
        self._transport = transport
        self._bodies = Bodies(job.endpoint, job.salt)
        self._emit = emit
        self._finished = finished
        self._waiting = len(job.requests)
        self._stalled = 0
        self._watch = ClientMonitor()
        self._facts: ClientFacts | None = None

    async def send(self, request: Request, role: Role, replica: int, due: float) -> Response:
        """`due` is when its turn began, so that the client's own work is counted."""
        job = self._job
        own = role == job.role
        if own:
            self._watch.open()
        body, throttle = self._bodies.of(request), job.endpoint.throttle
        tries, held_s = 0, 0.0
        while True:
            held_s += await throttle.admit(tries)
            tries += 1
            response = Response(
                role=role,
                items=request.items,
                phase=request.phase,
                worker=job.worker,
                replica=replica,
                held_s=held_s,
            )
            if await self._went_through(body, response, due, tries):
                break
            held_s += response.latency_s
        if own:
            self._count_back(response)
        return response

    def leave_unsent(self, request: Request) -> None:
        response = Response(
            role=self._job.role,
            items=request.items,
            worker=self._job.worker,
            sent_s=clock.now() - self.began,
            failure="unsent",
            error="the backlog kept growing, so the pass was ended",
        )
        self._emit(response)
        self._count_back(response)

    def close(self) -> None:
        self._watch.stop()

    def facts(self) -> ClientFacts:
        assert self._facts is not None
        return msgspec.structs.replace(
            self._facts,
            worker=self._job.worker,
            transport=self._job.endpoint.transport,
            stalled_slots=self._stalled,
        )

    async def _went_through(self, body: bytes, response: Response, due: float, tries: int) -> bool:
        response.sent_s = (now := clock.now()) - self.began
        if self._job.arrivals:
            response.late_s = max(now - due - response.held_s, 0)
        self._watch.count(+1)
        try:
            await self._transport.send(body, response)
            if self._job.endpoint.throttle.sends_again(response, tries):
                response.role = "throttled"
        finally:
            self._watch.count(-1)
            response.slot_s = clock.now() - due
            if response.failure == "abandoned" and not self._job.arrivals:
                self._stalled += response.role == "lead-in"
            self._emit(response)
        return response.role != "throttled"

    def _count_back(self, response: Response) -> None:
        self.longest_s = max(self.longest_s, response.latency_s)
        self._waiting -= 1
        if not self._waiting:
            self._facts = self._watch.facts(len(self._job.slots))
            self._finished.set()
