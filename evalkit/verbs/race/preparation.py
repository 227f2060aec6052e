"""Before a backend's first pass: its preflight, and the search for `-c auto` or `--rate auto`."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import cycle, islice

import msgspec

from evalkit import clock
from evalkit.analysis.rates import backlog_grew, from_due, steady_rate
from evalkit.analysis.scoring import (
    expected_model,
    failed_if_other_model,
)
from evalkit.client.engines.generic import Engine
from evalkit.client.probe import Unusable
from evalkit.errors import InputError
from evalkit.execution.failures import MIN_PATIENCE_S
from evalkit.execution.recovery import CountFailures
from evalkit.execution.scheduler import Executor, Workload, no_more_work
from evalkit.execution.sender import Sink
from evalkit.servers.preflight import require_a_variant_with_confidence, reuses_items
from evalkit.servers.session import ServerSession
from evalkit.store.facts import PADDING, ClientFacts, Response, SearchStart
from evalkit.store.manifest import BackendFacts, RateStep, SearchFacts, SearchStep
from evalkit.store.race import (
    FAILING_SHARE,
    KNEE_SHARE,
    MAX_FLAT_SLOPE,
    Condition,
    Load,
    Race,
    Setup,
)
from evalkit.task.variant import TaskVariant, Variant
from evalkit.verbs.race.plan import Plan

# The search for a concurrency.
DOUBLING = [2**power for power in range(11)]  # the levels that are searched, up to 1,024
_FLAT_STEPS = 2  # without a gain, after which it ends
_TOLERATED_FAILURES = 2  # in a step, however short it is
_TRIMMED_SHARE = 0.1  # of a step's answers, the longest
_MIN_STEP_REQUESTS = 8

# The search for an arrival rate.
_CEILING_TIME_SHARE = 0.25  # of the budget, for finding the closed loop's rate
_FIRST_RATE_SHARE = 0.75  # of the closed loop's rate
_MIN_RATE_SHARE = 0.1  # of the closed loop's rate
_RATE_PRECISION = 1.05
_LIKELY_STEPS = 5
_MIN_ARRIVALS = 60  # it takes 59 to show that 95% are on time
_MAX_ARRIVALS = 3000
# Lower rates are raced too, as the one that was found holds only about half of the time.
_RACED_RATE_SHARES = (0.8, 0.92, 1.0)

# Without warm-ups nothing says how long a request takes. These still keep the slots out of step.
_DEFAULT_SPACING_S = 0.002
_DEFAULT_LATENCY_S = 1.0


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
        return not self.clients or self.lost > max(
            _TOLERATED_FAILURES, FAILING_SHARE * len(self.timed)
        )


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
        if rate >= to_beat * 2**MAX_FLAT_SLOPE:
            to_beat = rate
            flat = 0
        else:
            flat += 1
        if flat >= flat_steps():
            return ClimbEnd.FLAT
        if level != levels[-1] and is_out_of_time():
            return ClimbEnd.OUT_OF_TIME
    return ClimbEnd.HIGHEST


async def search_levels(budget_s: float, attempt: Attempt) -> tuple[SearchFacts, list[int]]:
    """Double the concurrency while the rate grows. Return the steps, and the levels to race."""
    began = step_began = clock.now()
    steps: list[SearchStep] = []
    last = LoadResult()

    async def rate_at(level: int) -> float | None:
        nonlocal last, step_began
        step_began = clock.now()
        requests = max(2 * level, _MIN_STEP_REQUESTS)
        last = await attempt(Load(level), requests)
        if last.failing and last.clients:  # a bad moment passes, and overload does not
            last = await attempt(Load(level), requests)
        steps.append(_summarize_step(level, last))
        if last.failing:
            return None
        return steps[-1].answers_per_s

    # The next step takes at least as long as the last one.
    end = await climb(
        DOUBLING, rate_at, is_out_of_time=lambda: 2 * clock.now() - step_began - began > budget_s
    )
    reason = end.value if last.clients else "that concurrency could not be tried"
    healthy = steps[:-1] if end is ClimbEnd.FAILED else steps
    return SearchFacts(steps=steps, stopped_by=reason), _levels_around_knee(healthy)


def _summarize_step(level: int, result: LoadResult) -> SearchStep:
    """Summarize a trial at one concurrency as its answer rate and its share of failures."""
    answers = sorted(
        (reply for reply in result.timed if not reply.failure), key=lambda reply: reply.slot_s
    )
    if not answers or not result.clients:
        return SearchStep(concurrency=level, answers_per_s=0.0, failed_share=1.0)
    # A step is short, so that a few long answers would decide it. They count as the next longest.
    trimmed = max(1, int(_TRIMMED_SHARE * len(answers)))
    longest_s = answers[-min(trimmed + 1, len(answers))].slot_s
    capped = [
        msgspec.structs.replace(reply, slot_s=min(reply.slot_s, longest_s)) for reply in answers
    ]
    rate = steady_rate(capped, result.padding, result.clients, result.replicas)
    return SearchStep(
        concurrency=level, answers_per_s=rate.value, failed_share=result.lost / len(result.timed)
    )


def _levels_around_knee(healthy: list[SearchStep]) -> list[int]:
    """Choose the levels to measure: 1, and three around the knee of the throughput curve."""
    best = max((step.answers_per_s for step in healthy), default=0)
    near = (n for n, step in enumerate(healthy) if step.answers_per_s >= KNEE_SHARE * best)
    return sorted({1, *(step.concurrency for step in healthy[: next(near, 0) + 2][-3:])})


async def search_rates(
    race: Race, variant: Variant, attempt: Attempt
) -> tuple[SearchFacts, list[float]]:
    """Find the peak throughput, then bisect for the highest arrival rate that is on time."""
    ends_at = clock.now() + race.auto_seconds
    closed, _ = await search_levels(_CEILING_TIME_SHARE * race.auto_seconds, attempt)
    if not (ceiling := max(step.answers_per_s for step in closed.steps)):
        return closed, [1.0]  # its passes will show why nothing is answered
    low = 0.0
    high = _RATE_PRECISION * ceiling
    rate = _round_to_three_digits(_FIRST_RATE_SHARE * ceiling)
    steps: list[RateStep] = []
    stopped_by = None
    while not stopped_by:
        affordable = rate * (ends_at - clock.now()) / max(_LIKELY_STEPS - len(steps), 1) / 1.25
        requests = int(min(max(affordable, _MIN_ARRIVALS), _MAX_ARRIVALS))
        result = await attempt(Load(0, rate), requests)
        share = _count_on_time(result, variant, race) / requests
        steps.append(RateStep(arrival_rate=rate, requests=requests, on_time_share=share))
        holds = share >= race.on_time and not backlog_grew(
            [*map(from_due, result.timed)], result.padding
        )
        if holds:
            low = rate
        else:
            high = rate
        rate = _round_to_three_digits((low + high) / 2)
        if high <= _RATE_PRECISION * low:
            stopped_by = "it was found to within 5%"
        elif rate < _MIN_RATE_SHARE * ceiling and not low:
            stopped_by = "no rate holds"
        elif clock.now() >= ends_at:
            stopped_by = "the time budget was spent"
    rates = [rate]
    if low:
        rates = sorted({_round_to_three_digits(share * rate) for share in _RACED_RATE_SHARES})
    return SearchFacts(steps=closed.steps, rate_steps=steps, stopped_by=stopped_by), rates


def _count_on_time(result: LoadResult, variant: Variant, race: Race) -> int:
    """Count the valid answers that came within the deadline, timed from when they were due."""
    return sum(
        from_due(reply).latency_s <= (race.deadline or 0)
        and variant.read(reply)[0].outcome == "valid"
        for reply in result.timed
    )


def _round_to_three_digits(rate: float) -> float:
    return float(f"{rate:.3g}")


async def warmed_up(
    plan: Plan, session: ServerSession, condition: Condition, sink: Sink
) -> tuple[Workload, float | None]:
    """Warm a server up. Return a workload for it, and the latency to pad a steady load by.

    One slot needs no padding.
    """
    load = condition.load
    ends_stalls = bool(plan.search_rows)  # a tune does, and a race awaits their timeout
    checked_s = session.facts.setups[condition.variant].latency_s or 0.0
    requests = plan.unscored_requests(plan.variant_on(session.facts, condition.variant))
    warm_s = await session.warm_up(condition, requests, sink, checked_s if ends_stalls else 0)
    workload = await session.workload(
        load, partial(CountFailures, ends_stalls=ends_stalls), warm_s or checked_s
    )
    if load == Load(1):
        return workload, None
    if load.rate:
        return workload, workload.slowest_s or _DEFAULT_LATENCY_S
    return workload, workload.slowest_s or _DEFAULT_SPACING_S * load.concurrency


@dataclass
class Preparation:
    """Checks one backend, and searches for its loads where none are given."""

    plan: Plan
    session: ServerSession
    record: Callable[[Response | SearchStart], None]
    say: Callable[[str], None]
    execute: Executor | None  # without one, no load is searched for
    _model: str | None = None  # as the replies to a search name it

    async def run(self) -> list[Condition]:
        """Return the conditions to measure, if any. What is learned goes into the session."""
        session = self.session
        name = session.settings.name
        action = "Starting" if session.settings.launcher.backend.managed else "Checking"
        self.say(f"{action} {name}")
        session.facts = BackendFacts(startups_s=session.facts.startups_s)
        try:
            conditions = await self._check_and_choose_conditions(name)
        except Unusable as error:
            finding = session.note(error)
            if len(self.plan.race.backends) > 1:
                self.say(f"Cannot use {name}: {finding.message}")
            return []
        finally:
            await session.aclose()
        session.learn(ready=True)
        return conditions

    @property
    def _sink(self) -> Sink:
        """Where the responses and the messages of this preparation go."""
        return Sink(self.record, self.say)

    async def _check_and_choose_conditions(self, name: str) -> list[Condition]:
        """Run the preflight, and return the conditions: at listed loads, or searched ones."""
        plan = self.plan
        listed = plan.loads_of(name)
        loads = listed or [plan.arrivals_on(name, 1) if plan.race.rate else Load(1)]
        is_searched = self.execute is not None and not listed
        try:
            try:
                await self._preflight(loads[0])
            except Unusable:
                if not self.session.has_answered or not await self._wait_if_away(loads[0]):
                    raise
                await self._preflight(loads[0])
            setups = [Setup(name, variant) for variant in self.session.facts.setups]
            if is_searched:
                return [setup.under(load) for setup in setups for load in await self._search(setup)]
            every = (setup.under(load) for load in loads for setup in setups)
            return [condition for condition in every if condition in plan.only or not plan.only]
        finally:
            # Otherwise no request has loaded a model.
            if self.session.settings.strict or is_searched or plan.panel is None:
                await self.session.empty_cache()

    async def _wait_if_away(self, load: Load) -> bool:
        """Wait for the server if it was away, and return whether it was."""
        if not await self.session.had_outage(load, self._sink):
            return False
        await self.session.await_return(load, self._sink, MIN_PATIENCE_S)
        message = "it stopped answering for a while before its first pass"
        self.session.note(Unusable(message, "outage"))
        return True

    async def _preflight(self, load: Load) -> None:
        """Check the backend, and record its setups, dialect and problems in the session."""
        session = self.session
        variants = self.plan.variants_for(session.settings.name)
        server = await session.server_for(load)
        check = session.settings.strict
        async with session.requester(load, "check", session.watching(self._sink)) as requester:
            learned = await self.plan.preflight(requester, variants, server, check=check)
            tasks = [variant for variant in variants if isinstance(variant, TaskVariant)]
            if self.plan.measures_confidence:
                require_a_variant_with_confidence(tasks, learned)
            requester = requester.with_dialect(learned.dialect)
            # The embedded server is started with no cache beyond each slot's last prompt.
            is_embedded = session.settings.launcher.gguf is not None
            endpoint = requester.endpoint
            asked = BackendFacts(setups=learned.setups).as_asked(self.plan.variants).values()
            probes = [
                variant for variant in asked if variant.decides and not endpoint.salts_decisions
            ]
            if endpoint.may_reuse_items:
                probes = [*islice(asked, 1), *probes]
            if probes and check and not is_embedded:
                # An engine's own cache may miss a test's few repeats, and fresh rows cost little.
                reuses: bool | None = (
                    self.plan.has_fresh_rows and server.identity.engine != Engine.name
                )
                for probe in {variant.decides: variant for variant in probes}.values():
                    reuses = reuses or await reuses_items(requester, probe.for_probes())
                session.learn(reuses_items=reuses)
        session.learn(
            setups=learned.setups,
            problems=session.facts.problems + learned.problems,
            cache_control=requester.endpoint.cache_control,
            **learned.dialect._asdict(),
        )

    async def _search(self, setup: Setup) -> list[Load]:
        """Search for the loads worth measuring for a setup, and record the search's steps."""
        plan = self.plan
        race = self.plan.race
        self._model = None

        async def attempt(load: Load, requests: int) -> LoadResult:
            # A search for a rate keeps one server throughout.
            start = plan.arrivals_on(setup.backend, 1) if race.rate else load
            result = LoadResult()
            with suppress(Unusable, InputError):  # too high for the server, or for this machine
                await self._try_load(setup.under(start), load, requests, result)
            with suppress(Unusable):
                await self._wait_if_away(start)
            return result

        if race.rate:
            variant = plan.variant_on(self.session.facts, setup.variant)
            found, rates = await search_rates(race, variant, attempt)
            loads = [plan.arrivals_on(setup.backend, rate) for rate in rates]
        else:
            found, levels = await search_levels(race.auto_seconds, attempt)
            loads = [Load(level) for level in levels]
        setups = self.session.facts.setups
        searched = msgspec.structs.replace(setups[setup.variant], search=found)
        self.session.learn(setups=setups | {setup.variant: searched})
        return loads

    async def _try_load(self, start: Condition, load: Load, count: int, result: LoadResult) -> None:
        """Send `count` marked requests under a load, and collect what comes of it in `result`."""
        plan = self.plan
        session = self.session
        self.say(f"Searching {start.setup.under(load)}")
        self.record(SearchStart(start.setup.under(load)))

        def record(response: Response) -> None:
            self.record(response)
            self._model = self._model or expected_model(None, [response])
            response = failed_if_other_model(response, self._model)
            if response.role == "search":
                result.timed.append(response)
            elif response.role in PADDING:
                result.padding.append(response)

        sink = session.watching(Sink(record, self.say))
        workload, latency_s = await warmed_up(plan, session, start, sink)
        pattern = plan.load_pattern(load, latency_s, "search")
        items = plan.unscored_requests(plan.variant_on(session.facts, start.variant))
        requests = [request.marked() for request in islice(cycle(items), count)]
        assert self.execute
        searching = dataclasses.replace(workload, load=pattern, role="search", requests=requests)
        result.clients = await self.execute(searching, sink, no_more_work)
        result.replicas = len(workload.endpoint.urls)
