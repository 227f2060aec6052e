"""Servers as bare queues on the virtual clock, with no HTTP, so that hundreds can be raced."""

import asyncio
import json
import math
import random
from dataclasses import dataclass
from itertools import count

from evalkit import clock
from evalkit.execution.sender import BackendClient
from evalkit.servers.simulator import Slots
from tests.support.mock import GOOD

TEMPLATE = "Here is a text to label: {{ text }}"


@dataclass
class Model:
    costs_s: list[float]  # by the item's number
    slots: int
    prefix_first: bool = False
    batch_s: float = 0.0  # work starts only at multiples of this
    paces: tuple[float, ...] = (1.0,)  # how many times as long each replica takes
    noise: float = 0.0
    failing_share: float = 0.0


class Running:
    def __init__(self, model, seed=0):
        self.model, self._random = model, random.Random(seed)
        self._slots = [Slots(model.slots, prefix_first=model.prefix_first) for _ in model.paces]

    async def serve(self, prompt, replica):
        """Returns when its work began, or None if it failed."""
        model, number = self.model, int(prompt.partition("item ")[2].split()[0])
        if self._random.random() < model.failing_share:
            return await asyncio.sleep(0.002)
        async with self._slots[replica].taken(prompt):
            if model.batch_s:
                await asyncio.sleep(
                    math.ceil(clock.now() / model.batch_s - 1e-6) * model.batch_s - clock.now()
                )
            began = clock.now()
            luck = self._random.lognormvariate(-(model.noise**2) / 2, model.noise)
            await asyncio.sleep(model.costs_s[number] * model.paces[replica] * luck)
        return began

    async def send(self, body, response):
        sent = clock.now()
        try:
            prompt = json.loads(body)["messages"][-1]["content"]
            began = await self.serve(prompt, response.replica)
        except asyncio.CancelledError:
            response.failure = "abandoned"
            raise
        finally:
            response.latency_s = clock.now() - sent
        if began is None:
            response.failure, response.status = "server", 503
        else:
            response.first_token_s = response.last_token_s = response.latency_s
            response.text, response.finish_reason, response.status = GOOD, "stop", 200


def race(harness, monkeypatch, model, seed=0, **settings):
    """A run by evalkit's own pacer and records. Only the transport is replaced."""
    running = Running(model, seed)
    monkeypatch.setattr(
        BackendClient, "send", lambda _, body, response, *_more: running.send(body, response)
    )
    monkeypatch.setattr("evalkit.execution.sender._TICK_S", 1e6)
    monkeypatch.setattr("tests.support.virtual._DELIVERY_S", 0)
    backends = {"a": {"url": [harness.mock().url] * len(model.paces)}}
    panel = settings.pop("panel", None) or harness.panel(len(model.costs_s), template=TEMPLATE)
    return harness.run(backends=backends, panel=panel, **{"warmup": 3, "seed": seed} | settings)


def long_queue_rate(model, concurrency, requests=4000):
    """The truth: a plain client that keeps the server busy, and counts."""
    running, numbers, ends = Running(model), count(), []
    order, shuffle = [], random.Random(0).shuffle

    async def slot(replica):
        while (number := next(numbers)) < requests:
            if not order:
                order.extend(range(len(model.costs_s)))
                shuffle(order)
            prompt = TEMPLATE.replace("{{ text }}", f"{number} item {order.pop()}")
            if await running.serve(prompt, replica) is not None:
                ends.append(clock.now())

    async def every_slot():
        await asyncio.gather(*(slot(n % len(model.paces)) for n in range(concurrency)))

    clock.run(every_slot())
    # Away from the ramps at both ends, and over whole batches.
    first, last = ends[2 * concurrency], ends[-2 * concurrency]
    return sum(first + 1e-9 < end <= last + 1e-9 for end in ends) / (last - first)
