"""`-c auto` and `--rate auto`: short searches for the loads that are worth measuring."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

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

HIGHEST_LEVEL = 1024
_FLAT_STEPS = 2
_ACCIDENTS = 2  # failures in a step that prove nothing, however short it is
_LONG_SHARE = 0.1
_FEWEST_REQUESTS = 8


@dataclass
class LoadResult:
    """What came of one level. It has no clients if the level could not be tried."""

    own: list[Response] = field(default_factory=list)
    padding: list[Response] = field(default_factory=list)
    clients: list[ClientFacts] = field(default_factory=list)
    replicas: int = 1

    @property
    def lost(self) -> int:
        return sum(bool(one.failure) for one in self.own)

    @property
    def failing(self) -> bool:
        return not self.clients or self.lost > max(_ACCIDENTS, FAILING_SHARE * len(self.own))


Attempt = Callable[[Load, int], Awaitable[LoadResult]]  # with so many requests


async def search(budget_s: float, attempt: Attempt) -> tuple[SearchFacts, list[int]]:
    """Double the concurrency while it pays. Also returns the levels worth measuring."""
    began = clock.now()
    steps: list[SearchStep] = []
    while True:
        step_began, level = clock.now(), 2 ** len(steps)
        requests = max(2 * level, _FEWEST_REQUESTS)
        scouted = await attempt(Load(level), requests)
        if scouted.failing and scouted.clients:  # a bad moment passes, and overload does not
            scouted = await attempt(Load(level), requests)
        steps.append(_step(level, scouted))
        # The next step takes at least as long as this one.
        spent_s = 2 * clock.now() - step_began - began
        if reason := _reason_to_stop(steps, scouted, spent_s > budget_s):
            healthy = steps[:-1] if scouted.failing else steps
            return SearchFacts(steps=steps, stopped_by=reason), _around_the_knee(healthy)


def _step(level: int, scouted: LoadResult) -> SearchStep:
    answers = sorted((one for one in scouted.own if not one.failure), key=lambda one: one.slot_s)
    if not answers or not scouted.clients:
        return SearchStep(concurrency=level, answers_per_s=0.0, failed_share=1.0)
    # A step is short, so that a few long answers would decide it. They count as the next longest.
    longest_s = answers[-min(max(1, int(_LONG_SHARE * len(answers))) + 1, len(answers))].slot_s
    capped = [replace(one, slot_s=min(one.slot_s, longest_s)) for one in answers]
    rate = steady_rate(capped, scouted.padding, scouted.clients, scouted.replicas)
    return SearchStep(
        concurrency=level, answers_per_s=rate.value, failed_share=scouted.lost / len(scouted.own)
    )


def _reason_to_stop(steps: list[SearchStep], last: LoadResult, out_of_time: bool) -> str | None:
    if last.failing:
        return "failures began" if last.clients else "that level could not be tried"
    if _steps_since_a_gain(steps) >= _FLAT_STEPS:
        return "the rate stopped growing"
    if steps[-1].concurrency >= HIGHEST_LEVEL:
        return "the highest level was reached"
    return "the time budget was spent" if out_of_time else None


def _steps_since_a_gain(steps: list[SearchStep]) -> int:
    to_beat, since = 0.0, 0
    for step in steps:
        since += 1
        if step.answers_per_s >= to_beat * 2**FLAT_BELOW:
            to_beat, since = step.answers_per_s, 0
    return since


def _around_the_knee(healthy: list[SearchStep]) -> list[int]:
    """One, and three levels about the lowest that comes near the best rate."""
    best = max((step.answers_per_s for step in healthy), default=0)
    near = (n for n, step in enumerate(healthy) if step.answers_per_s >= KNEE_SHARE * best)
    return sorted({1, *(step.concurrency for step in healthy[: next(near, 0) + 2][-3:])})


_CEILING_BUDGET = 0.25
_FIRST_TRY, _LOWEST_TRY = 0.75, 0.1  # of the closed loop's rate
_WITHIN = 1.05
_LIKELY_STEPS = 5
_FEWEST_ARRIVALS, _MOST_ARRIVALS = 60, 3000  # 95% takes 59 to show
# Lower rates are raced too, as the one that was found holds only about half of the time.
_LADDER = (0.8, 0.92, 1.0)


async def search_rates(
    race: Race, variant: Variant, attempt: Attempt
) -> tuple[SearchFacts, list[float]]:
    """Also returns the rates worth measuring."""
    ends_at = clock.now() + race.auto_seconds
    closed, _ = await search(_CEILING_BUDGET * race.auto_seconds, attempt)
    if not (ceiling := max(step.answers_per_s for step in closed.steps)):
        return closed, [1.0]  # its passes will show why nothing is answered
    low, high, rate = 0.0, _WITHIN * ceiling, _rounded(_FIRST_TRY * ceiling)
    steps: list[RateStep] = []
    stopped_by = None
    while not stopped_by:
        affordable = rate * (ends_at - clock.now()) / max(_LIKELY_STEPS - len(steps), 1) / 1.25
        requests = int(min(max(affordable, _FEWEST_ARRIVALS), _MOST_ARRIVALS))
        scouted = await attempt(Load(0, rate), requests)
        share = _on_time(scouted, variant, race) / requests
        steps.append(RateStep(arrival_rate=rate, requests=requests, on_time_share=share))
        holds = share >= race.on_time and not backlog_grew(
            [*map(from_due, scouted.own)], scouted.padding
        )
        low, high = (rate, high) if holds else (low, rate)
        rate = _rounded((low + high) / 2)
        if high <= _WITHIN * low:
            stopped_by = "it was found to within 5%"
        elif rate < _LOWEST_TRY * ceiling and not low:
            stopped_by = "no rate holds"
        elif clock.now() >= ends_at:
            stopped_by = "the time budget was spent"
    rates = sorted({_rounded(share * rate) for share in _LADDER}) if low else [rate]
    return SearchFacts(steps=closed.steps, rate_steps=steps, stopped_by=stopped_by), rates


def _on_time(scouted: LoadResult, variant: Variant, race: Race) -> int:
    return sum(
        from_due(one).latency_s <= (race.deadline or 0) and variant.read(one)[0].outcome == "valid"
        for one in scouted.own
    )


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
