"""A backend's rate limit: the pace that the user set, and the waits that the server asks for."""

import asyncio
from dataclasses import dataclass

from evalkit import clock
from evalkit.client.engines.probe import Unusable
from evalkit.execution.failures import FailureKind, kind_of
from evalkit.store.facts import Response
from evalkit.text import duration

_MARGIN = 1.01  # or jitter would put one request too many into the server's window
_FIRST_WAIT_S = 0.25
_LONGEST_OWN_WAIT_S = 16
_LONGEST_ASKED_WAIT_S = 900
# Limits are counted by the minute, so one that outlasts a minute is a spent quota.
_PATIENCE_S = 65
_FEWEST_WAITS = 3
_TRIES = 12
_PLACE_IN_LINE_S = 0.002


@dataclass
class RateLimiter:
    """Holds back all of a backend's requests, to keep a pace or to wait after HTTP 429."""

    per_minute: float | None = None
    _next_at: float = 0.0
    _held_until: float = 0.0
    _refused_since: float = 0.0
    _first_refused: tuple[str, ...] = ()  # the items of the request that began these waits
    _waits: int = 0  # since a request was last let in
    _waiting: int = 0
    _most_waiting: int = 0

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
        """Wait for a request's turn, and return how long it took. The most refused go first."""
        began = now = clock.now()
        while True:
            held_until = self._held_until
            place_s = _PLACE_IN_LINE_S * max(_TRIES - tries, 1)
            at = max(now, self._next_at, held_until + place_s if held_until > now else 0)
            if self.per_minute:
                self._next_at = at + _MARGIN * 60 / self.per_minute
            if at > now:
                await self._wait(at - now)
                now = clock.now()
            if held_until == self._held_until:
                return now - began

    def sends_again(self, response: Response, tries: int) -> bool:
        """Take note of a reply, and return whether it met the rate limit and is to be sent again.

        Raises Unusable once waiting has proved to be of no use.
        """
        if not response.failure or kind_of(response) is not FailureKind.RATE_LIMIT:
            self._waits = 0
            return False
        now = clock.now()
        asked_s = response.retry_after_s
        if (asked_s or 0) > _LONGEST_ASKED_WAIT_S:
            raise _gave_up(f"it asks for a wait of {duration(asked_s or 0)}", response)
        if now - response.latency_s >= self._held_until:  # or it was out before the last wait
            if not self._waits:
                self._refused_since = now
                self._first_refused = response.items
            if self._waits >= _FEWEST_WAITS and now - self._refused_since > _PATIENCE_S:
                if response.items == self._first_refused and tries > _FEWEST_WAITS:
                    return False  # it alone may be over the limit; the next request will tell
                raise _gave_up(
                    f"it accepted no request for {duration(now - self._refused_since)}", response
                )
            self._waits += 1
        backoff_s = min(_FIRST_WAIT_S * 2.0 ** (min(self._waits, _TRIES) - 1), _LONGEST_OWN_WAIT_S)
        self._held_until = max(self._held_until, now + (backoff_s if asked_s is None else asked_s))
        return tries < _TRIES + self._most_waiting

    async def _wait(self, seconds: float) -> None:
        self._waiting += 1
        self._most_waiting = max(self._most_waiting, self._waiting)
        try:
            await asyncio.sleep(seconds)
        finally:
            self._waiting -= 1


def _gave_up(cause: str, response: Response) -> Unusable:
    return Unusable(f"{cause} ({response.error})", "rate_limited")
