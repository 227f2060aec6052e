"""Hold back a backend's requests, to keep a pace or while the server throttles them."""

import asyncio
import math
from dataclasses import dataclass

from evalkit import clock
from evalkit.client.probe import Unusable
from evalkit.execution.failures import RATE_WINDOW_S
from evalkit.store.facts import Response
from evalkit.text import duration

_PACE_MARGIN = 1.01  # without it, jitter would put one request too many into the server's window
_FIRST_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 16
_MAX_RETRY_AFTER_S = 900
_MIN_WAITS = 3  # before a backend is given up
_TRIES_BEFORE_PROBE = 3
_MAX_UNPROBED_WAIT_S = 10  # in a job, for which one row may hold up the others
_MAX_TRIES = 12
_PRIORITY_STEP_S = 0.002  # after a wait, each earlier try moves a request this far ahead


@dataclass
class RateLimiter:
    """Holds back all of a backend's requests, to keep a pace or to wait as the server asks."""

    per_minute: float | None = None
    _next_at: float = 0.0
    _held_until: float = 0.0
    _throttled_since: float = 0.0
    _helped_at: float = -math.inf  # when a request last got in after it was throttled
    _last_probe_got_in: bool | None = None  # None once a failed probe is out of date
    _waits: int = 0  # since the server last accepted a request
    _waiting: int = 0
    _peak_waiting: int = 0

    def share(self, parts: int) -> "RateLimiter":
        """Return the limiter of one of several workers, each of which has its own clock."""
        return RateLimiter(self.per_minute and self.per_minute / parts)

    @property
    def is_active(self) -> bool:
        """Whether it may hold a request back."""
        return bool(self.per_minute or self._held_until)

    @property
    def wait_left_s(self) -> float:
        """How much longer requests are held after the last HTTP 429."""
        return max(self._held_until - clock.now(), 0.0)

    async def admit(self, tries: int = 0) -> float:
        """Wait for a request's turn, and return the wait. Those with more `tries` go first."""
        began = now = clock.now()
        while True:
            held_until = self._held_until
            at = max(now, self._next_at)
            if held_until > now:
                at = max(at, held_until + _PRIORITY_STEP_S * max(_MAX_TRIES - tries, 1))
            if self.per_minute:
                self._next_at = at + _PACE_MARGIN * 60 / self.per_minute
            if at > now:
                await self._wait(at - now)
                now = clock.now()
            if held_until == self._held_until:
                return now - began

    @property
    def max_tries(self) -> int:
        """How often a throttled request is sent. Where many wait, each needs more turns."""
        return _MAX_TRIES + self._peak_waiting

    @property
    def waiting_helps(self) -> bool:
        """Whether a throttled request has lately got in by waiting."""
        return clock.now() - self._helped_at < RATE_WINDOW_S

    def note_accepted(self, *, had_waited: bool) -> None:
        """Note that the server did not throttle a request."""
        self._waits = 0
        self._last_probe_got_in = self._last_probe_got_in or None
        if had_waited:
            self._helped_at = clock.now()

    def note_probe(self, *, got_in: bool) -> None:
        """Note whether a request that was sent right after a throttled one got in."""
        self._last_probe_got_in = got_in

    def is_worth_probing(
        self, response: Response, tries: int, held_s: float, *, requeues: bool
    ) -> bool:
        """Return whether a throttled request may be over the limit by itself, by its size.

        A large request that fits the limit gets in only while the others wait. So one that cannot
        be sent again later is given that chance first.
        """
        if self.wait_left_s or self._last_probe_got_in is False:
            return False
        asked_s = response.retry_after_s or 0
        if asked_s > RATE_WINDOW_S:
            return True
        if requeues and (self._last_probe_got_in or held_s + asked_s > _MAX_UNPROBED_WAIT_S):
            return True
        is_patient = self.waiting_helps and held_s < RATE_WINDOW_S and not requeues
        return tries >= _TRIES_BEFORE_PROBE and not is_patient

    def hold(self, response: Response) -> None:
        """Hold every request back as a throttled one asks. Raises Unusable if that is no use."""
        now = clock.now()
        wait_s = response.retry_after_s
        if wait_s and wait_s > _MAX_RETRY_AFTER_S:
            raise _rate_limit_error(f"it asks for a wait of {duration(wait_s)}", response)
        if now - response.latency_s >= self._held_until:  # it was sent after the last wait
            if not self._waits:
                self._throttled_since = now
            throttled_s = now - self._throttled_since
            if self._waits >= _MIN_WAITS and throttled_s > RATE_WINDOW_S:
                cause = f"it accepted no request for {duration(throttled_s)}"
                raise _rate_limit_error(cause, response)
            self._waits += 1
        if wait_s is None:
            doublings = min(self._waits, _MAX_TRIES) - 1
            wait_s = min(_FIRST_BACKOFF_S * 2.0**doublings, _MAX_BACKOFF_S)
        self._held_until = max(self._held_until, now + wait_s)

    async def _wait(self, seconds: float) -> None:
        """Sleep, and count the requests that are waiting at once."""
        self._waiting += 1
        self._peak_waiting = max(self._peak_waiting, self._waiting)
        try:
            await asyncio.sleep(seconds)
        finally:
            self._waiting -= 1


def _rate_limit_error(cause: str, response: Response) -> Unusable:
    return Unusable(f"{cause} ({response.error})", "rate_limited")
