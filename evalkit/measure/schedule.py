"""The order of a race's passes, and how long they will take."""

import math
from typing import NamedTuple

from evalkit.measure.plan import Plan
from evalkit.record.conditions import Condition
from evalkit.record.manifest import Manifest
from evalkit.record.tuning import Stage
from evalkit.task.decode import DecodeVariant
from evalkit.task.variant import TaskVariant


class PlannedPass(NamedTuple):
    condition: Condition
    round: int
    stage: Stage | None = None  # in a tune, with the rows to send
    rows: tuple[str, ...] = ()


def schedule(manifest: Manifest) -> list[PlannedPass]:
    """Backends take turns, in reverse order every other round, so that drift favours none."""
    names = list(manifest.backends)
    return [
        PlannedPass(condition, number)
        for number in range(1, manifest.race.repeats + 1)
        for name in (names if number % 2 else reversed(names))
        for condition in manifest.conditions_of(name)
    ]


def scored_items(plan: Plan, condition: Condition) -> int:
    variant = plan.variants[condition.variant]
    if isinstance(variant, DecodeVariant):
        return 2 * condition.concurrency
    return len(variant.prompts)


def _requests(plan: Plan, condition: Condition) -> int:
    variant = plan.variants[condition.variant]
    size = variant.items_a_request if isinstance(variant, TaskVariant) else 1
    return -(-scored_items(plan, condition) // size)


def _checked_latency_s(manifest: Manifest, condition: Condition) -> float | None:
    return manifest.backends[condition.backend].setups[condition.variant].latency_s


def likely_duration(plan: Plan, manifest: Manifest) -> tuple[float, float] | None:
    """Seconds for the race, if every server batches perfectly and if every one queues."""
    race, shortest, longest = manifest.race, 0.0, 0.0
    warm_ups_s = {}
    for condition in manifest.conditions:
        if (latency_s := _checked_latency_s(manifest, condition)) is None:
            return None
        requests, slots = _requests(plan, condition), condition.concurrency
        if race.method == "steady" and slots > 1:
            requests += 2 * slots
        paced_s = 60 * requests / (race.backends[condition.backend].max_per_minute or math.inf)
        shortest += max(latency_s * max(requests / slots, 1), paced_s)
        longest += max(latency_s * requests, paced_s)
        warm_ups_s[condition.setup] = race.warmup * latency_s
    starts = (manifest.backends[name].startups_s for name in {one.backend for one in warm_ups_s})
    untimed_s = sum(warm_ups_s.values()) + sum(max(times, default=0) for times in starts)
    return race.repeats * (shortest + untimed_s), race.repeats * (longest + untimed_s)


class PassTimes:
    """Expects a pass to take as long as the most similar one so far."""

    def __init__(self, plan: Plan, manifest: Manifest) -> None:
        self._plan = plan
        self._manifest = manifest
        self._took_s: dict[Condition, float] = {}

    def learn(self, condition: Condition, took_s: float) -> None:
        self._took_s[condition] = took_s

    def pass_s(self, condition: Condition) -> float | None:
        if seen := [one for one in self._took_s if one.setup == condition.setup]:
            nearest = min(seen, key=lambda one: abs(one.concurrency - condition.concurrency))
            return self._took_s[nearest]
        if latency_s := _checked_latency_s(self._manifest, condition):
            return latency_s * _requests(self._plan, condition)
        return max(self._took_s.values(), default=None)

    def total_s(self, passes: list[PlannedPass]) -> float | None:
        guesses = [self.pass_s(one.condition) for one in passes]
        return None if None in guesses else sum(filter(None, guesses))
