"""Sending the backlog: each free slot takes the next request, and a failed one goes round again."""

import asyncio
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from evalkit.errors import EvalkitError
from evalkit.store.facts import Response
from evalkit.store.journal import Entry
from evalkit.task.fields import Field
from evalkit.task.variant import TaskVariant
from evalkit.workflows.label.backlog import Work
from evalkit.workflows.label.replica import Replica
from evalkit.workflows.label.retries import SPARE_TRIES, too_long, tries_for, wait_s
from evalkit.workflows.label.scribe import Scribe

_ROOM_A_SLOT, _SPARE_ROOM = 4, 256  # requests that wait for a slot, or for their next try
_SUSPECT_AFTER = 3  # failures in a row
_HOPELESS_AFTER = 100  # rows given up, in a job that has no valid answer yet


class Dispatch:
    def __init__(self, variant: TaskVariant, scribe: Scribe, concurrency: int) -> None:
        self._variant, self._scribe = variant, scribe
        self._gives = [Field(path) for path in variant.gives]
        self._slots = asyncio.Semaphore(concurrency)
        self._waiting: asyncio.Queue[Work] = asyncio.Queue()
        self._room, self._open = _ROOM_A_SLOT * concurrency + _SPARE_ROOM, 0
        self._has_room, self._is_idle = asyncio.Event(), asyncio.Event()
        self._given_up = 0

    async def feed(self, backlog: Iterable[tuple[list[Work], list[Entry]]]) -> None:
        """Returns once every row has an outcome."""
        for works, unsendable in backlog:
            await self._scribe.write(unsendable)
            for work in works:
                while self._open >= self._room:
                    self._has_room.clear()
                    await self._has_room.wait()
                self._add(work)
        while self._open:
            self._is_idle.clear()
            await self._is_idle.wait()

    async def keep_busy(self, replica: Replica) -> None:
        """One of the replica's slots."""
        while True:
            await replica.await_open()
            async with self._slots:
                work = await self._waiting.get()
                if replica.is_open:
                    await self._attempt(work, replica)
                else:
                    self._waiting.put_nowait(work)

    def _add(self, work: Work, after_s: float = 0) -> None:
        self._open += 1
        if after_s:
            asyncio.get_running_loop().call_later(after_s, self._waiting.put_nowait, work)
        else:
            self._waiting.put_nowait(work)

    async def _attempt(self, work: Work, replica: Replica) -> None:
        (request,) = self._variant.shape.requests(work.prompts, 0)
        response = await replica.ask(request)
        self._scribe.count(response)
        assert replica.site.server
        context = replica.site.server.identity.context or request.decoding.context
        if cause := too_long(request, response, context):
            outcomes = ["too_long"] * len(request.items)
        else:
            outcomes = [parsed.outcome for parsed in self._variant.read(response)]
        if "valid" in outcomes:
            # The slot waits for this, so that a kill loses only what is in flight.
            await self._scribe.write(self._valid_entries(response, outcomes))
        if left := {
            row: one for row, one in zip(request.items, outcomes, strict=True) if one != "valid"
        }:
            await self._after_failure(work, left, response, replica, cause)
        self._open -= 1
        if self._open <= self._room // 2:
            self._has_room.set()
        if not self._open:
            self._is_idle.set()

    def _valid_entries(self, response: Response, outcomes: Sequence[str]) -> list[Entry]:
        answers = zip(response.items, outcomes, self._variant.shape.values(response), strict=True)
        return [
            Entry(int(row), outcome, json.dumps([_value(one, answer) for one in self._gives]))
            for row, outcome, answer in answers
            if outcome == "valid"
        ]

    async def _after_failure(
        self,
        work: Work,
        left: dict[str, str],
        response: Response,
        replica: Replica,
        cause: str | None,
    ) -> None:
        row, outcome = next(iter(left.items()))
        work.tries += not response.unreachable
        allowed, is_pack = tries_for(outcome, response), len(work.prompts) > 1
        if response.failure and not cause:
            if response.status == 429 and response.retry_after_s is None:
                replica.pause(wait_s(work.tries))
            is_suspect = response.status != 429 and replica.failures_in_a_row >= _SUSPECT_AFTER
            if (
                is_suspect or response.unreachable or work.tries >= allowed
            ) and await replica.is_away():
                allowed += SPARE_TRIES
            if work.tries < allowed:
                return self._add(work, wait_s(max(work.tries, 1)))
        elif not is_pack and work.tries < allowed:
            return self._add(work)
        if is_pack:
            for single in work.apart(list(left)):
                self._add(single)
        else:
            await self._give_up(int(row), outcome, cause or self._variant.cause(response, outcome))
        return None

    async def _give_up(self, row: int, outcome: str, cause: str) -> None:
        await self._scribe.write([Entry(row, outcome, json.dumps(cause))])
        self._given_up += outcome != "too_long"
        if self._given_up >= _HOPELESS_AFTER and not self._scribe.valid:
            raise EvalkitError(
                f"none of the first {_HOPELESS_AFTER} rows got a valid answer ({outcome}: {cause})"
            )


def _value(field: Field, answer: Any) -> Any:
    with suppress(LookupError):
        return field.value_in(answer)
    return None
