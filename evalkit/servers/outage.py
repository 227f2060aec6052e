"""Telling a server that is away from one that fails under load, and waiting for it."""

import asyncio
from itertools import cycle

from evalkit import clock
from evalkit.client.engines.probe import Unreachable
from evalkit.execution.asker import Emit, asking
from evalkit.servers.session import ServerSession
from evalkit.store.conditions import Load
from evalkit.store.facts import Response
from evalkit.task.request import Request
from evalkit.text import duration

SHORTEST_PATIENCE_S = 30
_POLL_S = 1
_TRIES = 2


def _met_no_server(response: Response) -> bool:
    broken = response.failure == "cut" and not response.finish_reason
    return broken or response.failure == "connection" or (response.status or 0) >= 500


class Presence:
    """Watches one backend's responses. A server that never answered is not away."""

    def __init__(self, requests: list[Request], *, has_answered: bool) -> None:
        """`requests` are sent alone, to see whether it answers."""
        self.has_answered = has_answered
        self.worth_waiting = False  # it has answered since it was last given up
        self._requests = cycle(requests[:8])
        self._refused = False
        self._last_sent: dict[int, Response] = {}  # by replica

    def watching(self, emit: Emit) -> Emit:
        """Starts afresh, and sees all that is emitted."""
        self._refused = False
        self._last_sent.clear()

        def see(response: Response) -> None:
            emit(response)
            if not response.failure:
                self.has_answered = self.worth_waiting = True
            self._refused |= response.unreachable
            if response.sent_s >= self._last_sent.get(response.replica, response).sent_s:
                self._last_sent[response.replica] = response

        return see

    async def was_away(self, turn: ServerSession, load: Load, emit: Emit) -> bool:
        """Its port was closed; or the last request failed, and so do some sent alone."""
        if not self.has_answered or self._refused:
            return self.has_answered
        if not any(map(_met_no_server, self._last_sent.values())):
            return False
        return not turn.server_alive or not await self._answers(turn, load, emit)

    async def await_return(
        self, turn: ServerSession, load: Load, emit: Emit, patience_s: float
    ) -> float:
        """Returns how long that took. A managed server that has died is started again."""
        began = clock.now()
        while not await self._answers(turn, load, emit):
            if clock.now() - began > patience_s:
                self.worth_waiting = False
                raise Unreachable(f"it went away, and was not back in {duration(patience_s)}")
            await asyncio.sleep(_POLL_S)
        turn.cool_down()
        return clock.now() - began

    async def _answers(self, turn: ServerSession, load: Load, emit: Emit) -> bool:
        try:
            server = await turn.server_for(load)
        except Unreachable:
            return False
        async with asking(server.endpoint, "check", emit) as asker:
            for replica in asker.replicas:
                for _ in range(_TRIES):  # one item may fail for reasons of its own
                    if not _met_no_server(await asker.ask(next(self._requests), replica)):
                        break
                else:
                    return False
        return True
