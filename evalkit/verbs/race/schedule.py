"""The order of a race's passes, and how long they will take and what they will cost."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from evalkit.analysis.statistics import Interval
from evalkit.execution.loads import OpenLoop
from evalkit.store.facts import Response, Timing
from evalkit.store.manifest import BackendFacts, Manifest, SetupFacts, Stage
from evalkit.store.race import Condition, Prices
from evalkit.task.variant import TaskVariant, Variant
from evalkit.verbs.race.plan import Plan

_LEAD_IN_FACTOR = 1.25  # by which lead-ins lengthen a pass of arrivals
_ANSWER_LENGTH_SPREAD = 1.5  # the factor by which answers may differ from those of the preflight


class PlannedPass(NamedTuple):
    """A pass that is yet to run."""

    condition: Condition
    round: int
    stage: Stage | None = None  # in a tune, with the rows to send
    rows: tuple[str, ...] = ()
    timing: Timing = "padded"
    is_fresh: bool = False  # the server has never seen its rows

    def times_copies(self, facts: BackendFacts) -> bool:
        """Return whether marked copies are timed in place of rows that a cache may hold."""
        return bool(facts.reuses_items) and self.timing != "none" and not self.is_fresh


def schedule(manifest: Manifest) -> list[PlannedPass]:
    """List a race's passes in order.

    Backends take turns, in reverse order every other round, so that drift favours none.
    """
    names = list(manifest.backends)
    return [
        PlannedPass(condition, number)
        for number in range(1, manifest.race.repeats + 1)
        for name in (names if number % 2 else reversed(names))
        for condition in manifest.conditions_of(name)
    ]


def scored_items(plan: Plan, condition: Condition) -> int:
    """Return the number of items that a pass of the condition scores."""
    return plan.variants[condition.variant].items_in_pass(condition.concurrency)


def scored_requests(plan: Plan, condition: Condition) -> int:
    """Return the number of requests that carry a pass's scored items."""
    size = plan.variants[condition.variant].items_per_request
    return math.ceil(scored_items(plan, condition) / size)


def checked_latency_s(manifest: Manifest, condition: Condition) -> float | None:
    """Return the latency that the preflight measured for the condition's setup, if any."""
    return manifest.backends[condition.backend].setups[condition.variant].latency_s


class PassTimes:
    """Estimates of how long passes take, each from the most similar one so far."""

    def __init__(self, plan: Plan, manifest: Manifest) -> None:
        self._plan = plan
        self._manifest = manifest
        self._took_s: dict[Condition, float] = {}

    def learn(self, condition: Condition, took_s: float) -> None:
        """Record how long a pass took."""
        self._took_s[condition] = took_s

    def pass_s(self, condition: Condition) -> float | None:
        """Estimate the seconds of a pass, or return None if there is nothing to go by."""
        if rate := condition.load.rate:
            return _LEAD_IN_FACTOR * scored_requests(self._plan, condition) / rate
        if seen := [other for other in self._took_s if other.setup == condition.setup]:
            nearest = min(seen, key=lambda other: abs(other.concurrency - condition.concurrency))
            return self._took_s[nearest]
        if latency_s := checked_latency_s(self._manifest, condition):
            sends_per_item = self._manifest.backends[condition.backend].sends_per_item
            return latency_s * scored_requests(self._plan, condition) * sends_per_item
        return max(self._took_s.values(), default=None)

    def total_s(self, passes: list[PlannedPass]) -> float | None:
        """Estimate the seconds of all the passes, or return None if any is unknown."""
        guesses = [self.pass_s(planned.condition) for planned in passes]
        if None in guesses:
            return None
        return sum(filter(None, guesses))


@dataclass(frozen=True)
class Estimate:
    """The range of a race's likely duration and costs."""

    seconds: Interval
    costs: dict[str, Interval | None]  # by priced backend; None where it counts no tokens


def likely_duration(plan: Plan, manifest: Manifest, backend: str | None = None) -> Interval | None:
    """Estimate a race's seconds: the least if servers batch perfectly, the most if they queue."""
    race = manifest.race
    shortest = 0.0
    longest = 0.0
    warm_ups_s = {}
    for condition in manifest.conditions:
        if backend not in (None, condition.backend):
            continue
        if (latency_s := checked_latency_s(manifest, condition)) is None:
            return None
        requests = fmean(_requests_in_pass(plan, manifest, condition))
        slots = condition.concurrency
        paced_s = 60 * requests / (race.backends[condition.backend].max_per_minute or math.inf)
        if rate := condition.load.rate:
            shortest += max(requests / rate, paced_s)
            longest += max(requests / rate, latency_s * requests, paced_s)
        else:
            shortest += max(latency_s * max(requests / slots, 1), paced_s)
            longest += max(latency_s * requests, paced_s)
        warm_ups_s[condition.setup] = race.warmup * latency_s
    starts = (
        manifest.backends[name].startups_s for name in {setup.backend for setup in warm_ups_s}
    )
    untimed_s = sum(warm_ups_s.values()) + sum(max(times, default=0) for times in starts)
    return race.repeats * (shortest + untimed_s), race.repeats * (longest + untimed_s)


def estimate(
    plan: Plan, manifest: Manifest, checks: Mapping[str, Sequence[Response]]
) -> Estimate | None:
    """Estimate a race's duration and costs, or return None if a setup has no checked latency."""
    if (seconds := likely_duration(plan, manifest)) is None:
        return None
    costs: dict[str, Interval | None] = {}
    for name, backend in plan.race.backends.items():
        if backend.priced and manifest.backends[name].ready:
            costs[name] = _backend_cost(plan, manifest, name, checks[name])
    return Estimate(seconds, costs)


def _backend_cost(
    plan: Plan, manifest: Manifest, name: str, checks: Sequence[Response]
) -> Interval | None:
    """Estimate the least and most that a backend costs, in tokens and in time."""
    backend = plan.race.backends[name]
    tokens: Interval | None = (0, 0)
    if backend.price_per_million:
        tokens = _tokens_cost(plan, manifest, name, backend.price_per_million, checks)
    seconds = likely_duration(plan, manifest, name)
    if not tokens or not seconds:
        return None
    per_second = (backend.price_per_hour or 0) / 3600
    return tokens[0] + per_second * seconds[0], tokens[1] + per_second * seconds[1]


def _requests_in_pass(plan: Plan, manifest: Manifest, condition: Condition) -> Interval:
    """Return the fewest and the most requests of one pass, with its lead-ins and filler."""
    requests = scored_requests(plan, condition)
    slots = condition.concurrency
    every = requests * manifest.backends[condition.backend].sends_per_item
    load = plan.load_pattern(condition.load, checked_latency_s(manifest, condition), 0)
    if isinstance(load, OpenLoop):
        least = every + load.lead_ins(requests)
        return least, least + 2 * load.rate * (load.deadline_s or load.latency_s)
    if manifest.race.method == "batch" or slots == 1:
        return every, every
    return every + slots, every + 3 * slots


def _tokens_cost(
    plan: Plan, manifest: Manifest, name: str, prices: Prices, checks: Sequence[Response]
) -> Interval | None:
    """Estimate the least and most that a backend's tokens will cost, or None if unknown."""
    race = plan.race
    facts = manifest.backends[name]
    low = high = sum(
        prices.of(
            reply.prompt_tokens or 0,
            reply.output_tokens or 0,
            reply.cached_tokens or 0,
            reply.cache_write_tokens or 0,
        )
        for reply in checks
    )
    warm_ups = race.warmup * len(race.backends[name].urls)
    sent: defaultdict[str, list[Interval]] = defaultdict(lambda: [(warm_ups, warm_ups)])
    for condition in manifest.conditions_of(name):
        sent[condition.variant].append(_requests_in_pass(plan, manifest, condition))
    for key, spans in sent.items():
        setup = facts.setups[key]
        per_request = _variant_cost(plan.variants[key].constrained(setup.form), setup, prices)
        if not per_request:
            return None
        low += race.repeats * per_request[0] * sum(least for least, _ in spans)
        high += race.repeats * per_request[1] * sum(most for _, most in spans)
    return low, high


def _variant_cost(variant: Variant, setup: SetupFacts, prices: Prices) -> Interval | None:
    """Estimate the least and most that a variant's request costs, or None without token counts."""
    if not isinstance(variant, TaskVariant):
        output = variant.short_request().decoding.max_tokens
        return prices.of(variant.prompt_tokens, 0), prices.of(variant.prompt_tokens, output)
    if not setup.counted:
        return None
    size = fmean(request.size for request in variant.requests(variant.prompts))
    least, _, most = request_costs(setup, size, prices)
    return least, most


def request_costs(setup: SetupFacts, size: float, prices: Prices) -> tuple[float, float, float]:
    """Estimate the least, likely and highest cost of a request whose messages have `size` bytes.

    It goes by the tokens that the preflight counted.
    """
    prompt = setup.prompt_tokens(size)
    outputs = [counts.output for counts in setup.counted]
    cached = min(max(counts.cached for counts in setup.counted), prompt)
    return (
        prices.of(prompt, min(outputs) / _ANSWER_LENGTH_SPREAD, cached),
        prices.of(prompt, fmean(outputs), cached),
        prices.of(prompt, max(outputs) * _ANSWER_LENGTH_SPREAD),
    )
