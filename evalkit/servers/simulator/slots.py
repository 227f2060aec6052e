"""The simulator's slots, and the order in which waiting requests get them."""

import asyncio
import heapq
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import accumulate, count

_OPENINGS_KEPT = 1_000_000


class Slots:
    def __init__(self, slots: int, *, prefix_first: bool) -> None:
        """With `prefix_first`, the prompt with the longest opening seen before goes first."""
        self.serving = 0
        self._slots = slots
        self._prefix_first = prefix_first
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()
        self._seen: set[int] = set()

    @asynccontextmanager
    async def taken(self, prompt: str) -> AsyncIterator[bool]:
        """Gives whether the request had to wait."""
        cached = self._cached_words(prompt) if self._prefix_first else 0
        if waited := self.serving >= self._slots:
            await self._wait(cached)
        else:
            self.serving += 1
        try:
            yield waited
        finally:
            self._hand_over()

    async def _wait(self, cached: int) -> None:
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (-cached, next(self._arrivals), turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # the slot was already its own
                self._hand_over()
            raise

    def _hand_over(self) -> None:
        while self._waiting:
            *_, turn = heapq.heappop(self._waiting)
            if not turn.done():
                turn.set_result(None)
                return
        self.serving -= 1

    def _cached_words(self, prompt: str) -> int:
        if len(self._seen) > _OPENINGS_KEPT:
            self._seen.clear()
        openings = list(accumulate(prompt.split(), lambda a, word: hash((a, word)), initial=0))
        cached = sum(opening in self._seen for opening in openings[1:])
        self._seen.update(openings)
        return cached
