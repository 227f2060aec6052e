"""Measure the client's own load, since a client that is slower than the server limits the rate."""

import asyncio

from evalkit import clock
from evalkit.store.facts import ClientFacts

_TICK_S = 0.02


class ClientMonitor:
    """Requests in flight, CPU and loop lag, from the first scored send to the last return."""

    def __init__(self) -> None:
        self._in_flight = self._peak = self._returned = self._ticks = 0
        self._in_flight_s = self._lag_s = self._lag_squares = self._worst_lag_s = 0.0
        self._changed_at = self._opened_at = self._cpu_at_opening = 0.0
        self.stalled_slots = 0  # whose lead-in request never returned
        self._ticker: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Begin to measure, unless it has begun."""
        if self._ticker is None:
            self._opened_at = self._changed_at = clock.now()
            self._cpu_at_opening = clock.cpu_time()
            self._in_flight_s = 0.0
            self._returned = 0
            self._peak = self._in_flight
            self._ticker = asyncio.create_task(self._tick())

    def count(self, change: int, now: float) -> None:
        """Note that a request was sent (+1) or came back (-1)."""
        self._in_flight_s += self._in_flight * (now - self._changed_at)
        self._changed_at = now
        self._in_flight += change
        if change < 0:
            self._returned += 1
        elif self._in_flight > self._peak:
            self._peak = self._in_flight

    def stop(self) -> None:
        """Stop measuring the loop's lag."""
        if self._ticker:
            self._ticker.cancel()

    def facts(self, slots: int) -> ClientFacts:
        """Return the figures so far."""
        self.count(0, clock.now())
        span_s = max(clock.now() - self._opened_at, 1e-9)
        cpu_s = clock.cpu_time() - self._cpu_at_opening
        # A stall of length L holds up events for L / 2 on average, for a share L / span of the
        # time. The plain mean over ticks would count it once, however long it was.
        stalls_s = self._lag_squares / (2 * span_s)
        return ClientFacts(
            slots=slots,
            peak_in_flight=self._peak,
            mean_in_flight=self._in_flight_s / span_s,
            cpu_share=cpu_s / span_s,
            cpu_per_request_s=cpu_s / max(self._returned, 1),
            loop_lag_s=max(self._lag_s / max(self._ticks, 1), stalls_s),
            loop_lag_max_s=self._worst_lag_s,
        )

    async def _tick(self) -> None:
        before = self._opened_at
        while True:
            await asyncio.sleep(_TICK_S)
            now = clock.now()
            lag_s = max(now - before - _TICK_S, 0.0)
            before = now
            self._ticks += 1
            self._lag_s += lag_s
            self._lag_squares += lag_s**2
            self._worst_lag_s = max(self._worst_lag_s, lag_s)
