"""`-c auto`: a short search for the levels worth measuring. Its own rates are never reported."""

import math
from collections.abc import Awaitable, Callable

from evalkit import clock
from evalkit.record.facts import Response
from evalkit.record.manifest import Search, SearchStep
from evalkit.record.rules import FAILING_SHARE, FLAT_BELOW

HIGHEST_LEVEL = 1024
_LEVELS_KEPT = 3


async def search(budget_s: float, try_level: Callable[[int], Awaitable[list[Response]]]) -> Search:
    """Double the concurrency while it pays."""
    began = clock.now()
    steps: list[SearchStep] = []
    while True:
        step_began, level = clock.now(), 2 ** len(steps)
        steps.append(_step(level, await try_level(level)))
        # The next step takes at least as long as this one.
        spent_s = 2 * clock.now() - step_began - began
        if reason := _reason_to_stop(steps, spent_s > budget_s):
            return Search(steps=steps, stopped_by=reason)


def levels_worth_measuring(found: Search) -> list[int]:
    healthy = [step.concurrency for step in found.steps if step.failed_share <= FAILING_SHARE]
    return sorted({1, *healthy[-_LEVELS_KEPT:]})


def _step(level: int, responses: list[Response]) -> SearchStep:
    if not responses:
        return SearchStep(concurrency=level, answers_per_s=0.0, failed_share=1.0)
    answers = sum(not response.failure for response in responses)
    return SearchStep(
        concurrency=level,
        answers_per_s=level * answers / sum(response.slot_s for response in responses),
        failed_share=1 - answers / len(responses),
    )


def _reason_to_stop(steps: list[SearchStep], out_of_time: bool) -> str | None:
    last = steps[-1]
    if last.failed_share > FAILING_SHARE:
        return "failures began"
    if len(steps) > 1 and math.log2(last.answers_per_s / steps[-2].answers_per_s) < FLAT_BELOW:
        return "the rate stopped growing"
    if last.concurrency >= HIGHEST_LEVEL:
        return "the highest level was reached"
    return "the time budget was spent" if out_of_time else None
