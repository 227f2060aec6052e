"""The order of a race's passes, and how long each may take."""

from typing import NamedTuple

from evalkit.measure.plan import Plan
from evalkit.record.conditions import Condition
from evalkit.record.manifest import Manifest
from evalkit.record.tuning import Stage
from evalkit.task.decode import DecodeVariant
from evalkit.task.variant import TaskVariant

_WITH_LEAD_IN = 1.25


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


def scored_requests(plan: Plan, condition: Condition) -> int:
    variant = plan.variants[condition.variant]
    size = variant.items_a_request if isinstance(variant, TaskVariant) else 1
    return -(-scored_items(plan, condition) // size)


def checked_latency_s(manifest: Manifest, condition: Condition) -> float | None:
    return manifest.backends[condition.backend].setups[condition.variant].latency_s


class PassTimes:
    """Expects a pass to take as long as the most similar one so far."""

    def __init__(self, plan: Plan, manifest: Manifest) -> None:
        self._plan = plan
        self._manifest = manifest
        self._took_s: dict[Condition, float] = {}

    def learn(self, condition: Condition, took_s: float) -> None:
        self._took_s[condition] = took_s

    def pass_s(self, condition: Condition) -> float | None:
        if rate := condition.load.rate:
            return _WITH_LEAD_IN * scored_requests(self._plan, condition) / rate
        if seen := [one for one in self._took_s if one.setup == condition.setup]:
            nearest = min(seen, key=lambda one: abs(one.concurrency - condition.concurrency))
            return self._took_s[nearest]
        if latency_s := checked_latency_s(self._manifest, condition):
            sendings = self._manifest.backends[condition.backend].sendings
            return latency_s * scored_requests(self._plan, condition) * sendings
        return max(self._took_s.values(), default=None)

    def total_s(self, passes: list[PlannedPass]) -> float | None:
        guesses = [self.pass_s(one.condition) for one in passes]
        return None if None in guesses else sum(filter(None, guesses))
