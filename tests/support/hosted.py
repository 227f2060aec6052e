"""A hosted API: ten requests in any second, 90% right, and a bill."""

from collections import deque

from evalkit import clock
from tests.support.helpers import LABELS, labelled, number_of

PRICES = {"input": 0.4, "output": 1.6, "cached": 0.1}


def usual_answer(call):
    number = number_of(call)
    return None if call.canary else labelled(LABELS[(number + (number % 10 == 9)) % 3])


class Hosted:
    def __init__(self, per_second=10, **headers):
        self.per_second, self.headers = per_second, headers
        self.admitted, self.refusals, self.bill, self.scored_bill = deque(), [], 0.0, 0.0

    async def __call__(self, call):
        now = clock.now()
        while self.admitted and self.admitted[0] <= now - 1:
            self.admitted.popleft()
        if len(self.admitted) >= self.per_second:
            self.refusals.append(now)
            return call.refuse(429, "Rate limit reached", **self.headers)
        self.admitted.append(now)
        prompt = 100 + number_of(call)
        cost = ((prompt - 64) * 0.4 + 64 * 0.1 + 20 * 1.6) / 1e6
        self.bill += cost
        self.scored_bill += cost * call.scored
        return await call.answer(usual_answer(call), prompt=prompt, cached=64)
