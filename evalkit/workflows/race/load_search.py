"""`-c auto` and `--rate auto`: short searches for the loads that are worth measuring."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from msgspec.structs import replace

from evalkit import clock
from evalkit.analysis.scoring.arrivals import backlog_grew, from_due
from evalkit.analysis.scoring.steady import steady_rate
from evalkit.store.conditions import Load
from evalkit.store.facts import ClientFacts, Response
from evalkit.store.manifest import RateStep, SearchFacts, SearchStep
from evalkit.store.race import Race
from evalkit.store.rules import FAILING_SHARE, FLAT_BELOW, KNEE_SHARE
from evalkit.task.variant import Variant

DOUBLING = [2**power for power in range(11)]  # the levels that are searched, up to 1,024
_FLAT_STEPS = 2
_ACCIDENTS = 2  # failures in a step that prove nothing, however short it is
_LONG_SHARE = 0.1
_FEWEST_REQUESTS = 8


@dataclass
class LoadResult:
    """The responses under one load of a search. It has no clients if it could not be tried."""

    timed: list[Response] = field(default_factory=list)
    padding: list[Response] = field(default_factory=list)
    clients: list[ClientFacts] = field(default_factory=list)
    replicas: int = 1

    @property
    def lost(self) -> int:
        """How many of the timed requests got no answer."""
        return sum(bool(reply.failure) for reply in self.timed)

    @property
    def failing(self) -> bool:
        """Whether the load is too much for the server."""
        return not self.clients or self.lost > max(_ACCIDENTS, FAILING_SHARE * len(self.timed))


Attempt = Callable[[Load, int], Awaitable[LoadResult]]  # with so many requests


class ClimbEnd(Enum):
    """Why a climb through the concurrency levels ended."""

    FAILED = "failures began"
    FLAT = "the rate stopped growing"
    HIGHEST = "no higher one is tried"
    OUT_OF_TIME = "the time budget was spent"


async def climb(
    levels: Sequence[int],
    rate_at: Callable[[int], Awaitable[float | None]],
    flat_steps: Callable[[], int] = lambda: _FLAT_STEPS,
    is_out_of_time: Callable[[], bool] = lambda: False,
) -> ClimbEnd:
    """Try rising levels until so many steps in a row gain nothing, or one gives no rate.

    It is the search over concurrency of both a race and a tune.
    """
    to_beat = 0.0
    flat = 0
    for level in levels:
        if (rate := await rate_at(level)) is None:
            return ClimbEnd.FAILED
        to_beat, flat = (rate, 0) if rate >= to_beat * 2**FLAT_BELOW else (to_beat, flat + 1)
        if flat >= flat_steps():
            return ClimbEnd.FLAT
        if level != levels[-1] and is_out_of_time():
            return ClimbEnd.OUT_OF_TIME
    return ClimbEnd.HIGHEST


async def search_levels(budget_s: float, attempt: Attempt) -> tuple[SearchFacts, list[int]]:
    """Double the concurrency while it pays. Return the steps, and the levels worth measuring."""
    began = step_began = clock.now()
    steps: list[SearchStep] = []
    last = LoadResult()

    async def rate_at(level: int) -> float | None:
        nonlocal last, step_began
        step_began = clock.now()
        requests = max(2 * level, _FEWEST_REQUESTS)
        last = await attempt(Load(level), requests)
        if last.failing and last.clients:  # a bad moment passes, and overload does not
            last = await attempt(Load(level), requests)
        steps.append(_step(level, last))
        return None if last.failing else steps[-1].answers_per_s

    # The next step takes at least as long as the last one.
    end = await climb(
        DOUBLING, rate_at, is_out_of_time=lambda: 2 * clock.now() - step_began - began > budget_s
    )
    reason = end.value if last.clients else "that concurrency could not be tried"
    healthy = steps[:-1] if end is ClimbEnd.FAILED else steps
    return SearchFacts(steps=steps, stopped_by=reason), _around_the_knee(healthy)


def _step(level: int, result: LoadResult) -> SearchStep:
    """Summarize a trial at one concurrency as its answer rate and its share of failures."""
    answers = sorted(
        (reply for reply in result.timed if not reply.failure), key=lambda reply: reply.slot_s
    )
    if not answers or not result.clients:
        return SearchStep(concurrency=level, answers_per_s=0.0, failed_share=1.0)
    # A step is short, so that a few long answers would decide it. They count as the next longest.
    longest_s = answers[-min(max(1, int(_LONG_SHARE * len(answers))) + 1, len(answers))].slot_s
    capped = [replace(reply, slot_s=min(reply.slot_s, longest_s)) for reply in answers]
    rate = steady_rate(capped, result.padding, result.clients, result.replicas)
    return SearchStep(
        concurrency=level, answers_per_s=rate.value, failed_share=result.lost / len(result.timed)
    )


def _around_the_knee(healthy: list[SearchStep]) -> list[int]:
    """Choose the levels to measure: 1, and three around the knee of the throughput curve."""
    best = max((step.answers_per_s for step in healthy), default=0)
    near = (n for n, step in enumerate(healthy) if step.answers_per_s >= KNEE_SHARE * best)
    return sorted({1, *(step.concurrency for step in healthy[: next(near, 0) + 2][-3:])})


_CEILING_BUDGET = 0.25
_FIRST_TRY = 0.75  # of the closed loop's rate
_LOWEST_TRY = 0.1  # of the closed loop's rate
_WITHIN = 1.05
_LIKELY_STEPS = 5
_FEWEST_ARRIVALS = 60  # 95% takes 59 to show
_MOST_ARRIVALS = 3000
# Lower rates are raced too, as the one that was found holds only about half of the time.
_LADDER = (0.8, 0.92, 1.0)


async def search_rates(
    race: Race, variant: Variant, attempt: Attempt
) -> tuple[SearchFacts, list[float]]:
    """Find the peak throughput, then bisect for the highest arrival rate that is on time."""
    ends_at = clock.now() + race.auto_seconds
    closed, _ = await search_levels(_CEILING_BUDGET * race.auto_seconds, attempt)
    if not (ceiling := max(step.answers_per_s for step in closed.steps)):
        return closed, [1.0]  # its passes will show why nothing is answered
    low = 0.0
    high = _WITHIN * ceiling
    rate = _round_to_three_digits(_FIRST_TRY * ceiling)
    steps: list[RateStep] = []
    stopped_by = None
    while not stopped_by:
        affordable = rate * (ends_at - clock.now()) / max(_LIKELY_STEPS - len(steps), 1) / 1.25
        requests = int(min(max(affordable, _FEWEST_ARRIVALS), _MOST_ARRIVALS))
        result = await attempt(Load(0, rate), requests)
        share = _on_time(result, variant, race) / requests
        steps.append(RateStep(arrival_rate=rate, requests=requests, on_time_share=share))
        holds = share >= race.on_time and not backlog_grew(
            [*map(from_due, result.timed)], result.padding
        )
        low, high = (rate, high) if holds else (low, rate)
        rate = _round_to_three_digits((low + high) / 2)
        if high <= _WITHIN * low:
            stopped_by = "it was found to within 5%"
        elif rate < _LOWEST_TRY * ceiling and not low:
            stopped_by = "no rate holds"
        elif clock.now() >= ends_at:
            stopped_by = "the time budget was spent"
    rates = sorted({_round_to_three_digits(share * rate) for share in _LADDER}) if low else [rate]
    return SearchFacts(steps=closed.steps, rate_steps=steps, stopped_by=stopped_by), rates


def _on_time(result: LoadResult, variant: Variant, race: Race) -> int:
    """Count the valid answers that came within the deadline, timed from when they were due."""
    return sum(
        from_due(reply).latency_s <= (race.deadline or 0)
        and variant.read(reply)[0].outcome == "valid"
        for reply in result.timed
    )


def _round_to_three_digits(rate: float) -> float:
    return float(f"{rate:.3g}")
