"""The order in which the simulator serves."""

import asyncio

import pytest
from pytest import approx

from evalkit.servers.simulator import Slots


@pytest.mark.parametrize(
    ("prefix_first", "order"),
    [(False, ["a b c", "x", "a y", "a b z"]), (True, ["a b c", "a b z", "a y", "x"])],
)
def test_waiting_requests_go_in_order_of_arrival_or_of_cached_opening(prefix_first, order):
    slots, served = Slots(1, prefix_first=prefix_first), []

    async def ask(prompt):
        async with slots.taken(prompt):
            served.append(prompt)
            await asyncio.sleep(0)

    async def all_at_once():
        tasks = [
            asyncio.create_task(ask(prompt)) for prompt in ("a b c", "x", "gone", "a y", "a b z")
        ]
        await asyncio.sleep(0)
        tasks[2].cancel()
        await asyncio.wait(tasks)

    asyncio.run(all_at_once())
    assert served == order
    assert slots.serving == 0


def test_a_longer_item_costs_more(harness):
    server = harness.simulator(word_s=0.01)
    condition = harness.condition(server, panel=harness.panel(2, text="item {}" + " word" * 48))
    assert condition["ttft_p50_s"] == approx(0.2 + 50 * 0.01)
