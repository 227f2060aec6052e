"""The timed loop: a closed loop of slots, each sending its next request when its last one ends.

Nothing is scored here. With padding, each slot starts with an unscored lead-in and sends unscored
filler once the items have run out, so that every item meets a full server.
"""

import asyncio
import gc
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Literal

import aiohttp
import msgspec

from evalkit import clock
from evalkit.engines.generic import Question
from evalkit.engines.probe import open_session
from evalkit.measure.load.self_watch import SelfWatch
from evalkit.measure.wire.transport import Endpoint, marked
from evalkit.record.facts import ClientFacts, Response

Emit = Callable[[Response], None]

_SHORTEST_WAIT_S = 0.05


@dataclass(frozen=True)
class Job:
    endpoint: Endpoint
    question: Question
    prompts: list[tuple[str, str]]  # id and user message, in the order they are sent
    concurrency: int
    salt: str
    padded: bool = False
    latency_s: float = 0.0  # of one request; the lead-ins are spread over this long
    phase: Literal["fresh", "cached"] | None = None


class TimedLoop:
    """Runs some or all of a load's slots."""

    def __init__(self, load: Job, emit: Emit, slots: range, worker: int = 0) -> None:
        self._load = load
        self._emit = emit
        self._slots = slots
        self._worker = worker
        self._items = iter(load.prompts)
        self._padding = cycle(prompt for _, prompt in reversed(load.prompts))
        self._items_out = len(load.prompts)
        self._watch = SelfWatch()
        self._leading_in = set(slots) if load.padded else set()
        self._padding_sent = self._padding_failed = 0
        self._longest_s = 0.0
        self._start = 0.0
        self._facts: ClientFacts | None = None
        self.items_returned = asyncio.Event()

    async def run(self, keep_on_until: asyncio.Event | None = None) -> ClientFacts:
        """Send the items. The load stays on until they are back, or until the given event."""
        stop = keep_on_until or self.items_returned
        endpoint = self._load.endpoint
        gc.freeze()  # a full collection over a large panel would stall every stream
        async with open_session(endpoint.headers, endpoint.proxy) as session:
            self._start = clock.now()
            slots = [asyncio.create_task(self._slot(session, slot, stop)) for slot in self._slots]
            stopped = asyncio.create_task(stop.wait())
            everything = asyncio.gather(*slots)
            try:
                either: list[asyncio.Future[Any]] = [everything, stopped]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                # Filler left running in the server would slow the next pass.
                await asyncio.wait([everything], timeout=2 * self._longest_s + 1)
                if everything.done():
                    everything.result()
            finally:
                gc.unfreeze()
                self._watch.stop()
                for task in (*slots, stopped):
                    task.cancel()
                await asyncio.gather(everything, *slots, return_exceptions=True)
        assert self._facts is not None
        return msgspec.structs.replace(
            self._facts,
            worker=self._worker,
            stalled_slots=len(self._leading_in),
            padding_sent=self._padding_sent,
            padding_failed=self._padding_failed,
        )

    async def _slot(self, session: aiohttp.ClientSession, slot: int, stop: asyncio.Event) -> None:
        load = self._load
        replica = slot % len(load.endpoint.urls)
        if load.padded:
            spacing_s = load.latency_s / load.concurrency
            await asyncio.sleep(slot * spacing_s)
            await self._pad(session, replica, stop)
            self._leading_in.remove(slot)
            all_started = self._start + (load.concurrency - 1) * spacing_s
            while clock.now() < all_started:
                await self._pad(session, replica, stop)
        turn_began = clock.now()
        for item_id, prompt in self._items:
            self._watch.open()
            response = Response(id=item_id, phase=load.phase, worker=self._worker, replica=replica)
            await self._send(session, prompt, response)
            now = clock.now()
            response.slot_s, turn_began = now - turn_began, now
            self._longest_s = max(self._longest_s, response.latency_s)
            self._emit(response)
            self._items_out -= 1
            if not self._items_out:
                self._facts = self._watch.facts(len(self._slots))
                self.items_returned.set()
        while load.padded and not stop.is_set():
            await self._pad(session, replica, stop)

    async def _pad(self, session: aiohttp.ClientSession, replica: int, stop: asyncio.Event) -> None:
        response = Response(replica=replica)
        await self._send(session, marked(next(self._padding)), response)
        self._padding_sent += 1
        if response.failure:
            self._padding_failed += 1
            if not stop.is_set():
                await asyncio.sleep(max(self._load.latency_s, _SHORTEST_WAIT_S))

    async def _send(self, session: aiohttp.ClientSession, prompt: str, response: Response) -> None:
        load = self._load
        body = load.endpoint.encode(load.question, prompt, load.salt)
        response.sent_s = clock.now() - self._start
        self._watch.count(+1)
        await load.endpoint.send(session, body, response)
        self._watch.count(-1)


async def drive_here(load: Job, emit: Emit) -> list[ClientFacts]:
    return [await TimedLoop(load, emit, range(load.concurrency)).run()]
