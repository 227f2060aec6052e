"""A mock server with so many slots, and perhaps a limit on its rate or on its queue."""

import asyncio
import math
import random
from collections import deque

from evalkit import clock
from tests.support.shaped import text_for


class TokenBucket:
    def __init__(self, per_s, burst):
        self.per_s, self.burst, self.tokens, self.at = per_s, burst, burst, None

    def admits(self):
        now = clock.now()
        self.tokens = min(self.tokens + self.per_s * (now - (self.at or now)), self.burst)
        self.at = now
        self.tokens -= (is_in := self.tokens >= 1)
        return is_in


class FixedWindow:
    def __init__(self, requests, seconds):
        self.requests, self.seconds, self.window, self.used = requests, seconds, None, 0

    def admits(self):
        if (window := math.floor(clock.now() / self.seconds)) != self.window:
            self.window, self.used = window, 0
        self.used += 1
        return self.used <= self.requests


class Limited:
    """The script of a `Mock`. `slots` may be changed while it serves."""

    def __init__(self, slots, seconds=0.25, *, spread=0.0, limit=None, queue=math.inf, flaky=None):
        self.slots, self.seconds, self.spread = slots, seconds, spread
        self.limit, self.queue, self.flaky = limit, queue, flaky
        self.serving = self.in_flight = self.answered = self.refused = 0
        self.loads = []  # in flight, as each request came
        self.after_each = lambda: None
        self._waiting, self._random = deque(), random.Random(0)

    async def __call__(self, call):
        if self.limit and not self.limit.admits():
            self.refused += 1
            return call.refuse(429, "slow down", **{"Retry-After": "1"})
        if self.in_flight >= self.slots + self.queue:
            self.refused += 1
            return call.refuse(503)
        if self.flaky and call.scored and self._random.random() < self.flaky[1]:
            return call.refuse(self.flaky[0])
        self.in_flight += 1
        self.loads.append(self.in_flight)
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._admit()
        try:
            await turn
            seconds = self.seconds * self._random.uniform(1 - self.spread, 1 + self.spread)
            await call.answer(text_for(call.body), wait=seconds, write=0)
            self.answered += 1
            self.after_each()
        finally:
            self.in_flight -= 1
            self.serving -= not turn.cancelled()
            self._admit()

    def _admit(self):
        while self._waiting and self.serving < self.slots:
            if not (turn := self._waiting.popleft()).cancelled():
                self.serving += 1
                turn.set_result(None)
