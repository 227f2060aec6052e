"""Before a backend's first pass: its preflight, and the choice of its conditions."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice

from msgspec.structs import replace

from evalkit.analysis.scoring.models import expected_model, failed_if_other_model
from evalkit.client.engines.generic import Engine
from evalkit.client.engines.probe import Unusable
from evalkit.errors import InputError
from evalkit.execution.failures import SHORTEST_PATIENCE_S
from evalkit.execution.scheduler import Executor, no_more_work
from evalkit.execution.sender import Sink
from evalkit.servers.session import ServerSession
from evalkit.store.conditions import Condition, Load, Setup
from evalkit.store.facts import PADDING, Response, SearchStart
from evalkit.store.manifest import BackendFacts
from evalkit.task.decode import DecodeVariant
from evalkit.task.variant import TaskVariant
from evalkit.workflows.plan.plan import Plan
from evalkit.workflows.preflight.classification import learn_tasks
from evalkit.workflows.preflight.confidence import require_a_variant_with_confidence
from evalkit.workflows.preflight.decode import learn_lengths
from evalkit.workflows.preflight.item_cache import reuses_items
from evalkit.workflows.race.load_search import LoadResult, search_levels, search_rates
from evalkit.workflows.race.passes import warmed_up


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
        name = self.session.settings.name
        self.say(
            f"{'Starting' if session.settings.launcher.backend.managed else 'Checking'} {name}"
        )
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
        listed = self.plan.loads_of(name)
        loads = listed or [plan.arrivals_on(name, 1) if plan.race.rate else Load(1)]
        is_searched = self.execute is not None and not listed
        try:
            try:
                await self._preflight(loads[0])
            except Unusable:
                if not self.session.has_answered or not await self._waited_for(loads[0]):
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

    async def _waited_for(self, load: Load) -> bool:
        """Wait for the server if it was away, and return whether it was."""
        if not await self.session.was_away(load, self._sink):
            return False
        await self.session.await_return(load, self._sink, SHORTEST_PATIENCE_S)
        return True

    async def _preflight(self, load: Load) -> None:
        """Check the backend, and record its setups, dialect and problems in the session."""
        session = self.session
        variants = self.plan.variants_for(self.session.settings.name)
        server = await session.server_for(load)
        check = session.settings.strict
        async with session.requester(load, "check", session.watching(self._sink)) as requester:
            if tasks := [variant for variant in variants if isinstance(variant, TaskVariant)]:
                learned = await learn_tasks(requester, tasks, server, check=check)
                if self.plan.measures_confidence:
                    require_a_variant_with_confidence(tasks, learned)
            else:
                lengths = [variant for variant in variants if isinstance(variant, DecodeVariant)]
                learned = await learn_lengths(requester, lengths, check=check)
            requester = requester.with_dialect(learned.dialect)
            # The embedded server is started with no cache beyond each slot's last prompt.
            is_embedded = session.settings.launcher.gguf is not None
            if tasks and check and requester.endpoint.may_reuse_items and not is_embedded:
                # An engine's own cache may miss a test's few repeats, and fresh rows cost little.
                is_assumed = self.plan.has_fresh_rows and server.identity.engine != Engine.name
                probe = tasks[0].for_probes()
                session.learn(reuses_items=is_assumed or await reuses_items(requester, probe))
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
                await self._waited_for(start)
            return result

        if race.rate:
            variant = plan.variant_on(self.session.facts, setup.variant)
            found, rates = await search_rates(race, variant, attempt)
            loads = [plan.arrivals_on(setup.backend, rate) for rate in rates]
        else:
            found, levels = await search_levels(race.auto_seconds, attempt)
            loads = [Load(level) for level in levels]
        setups = self.session.facts.setups
        searched = replace(setups[setup.variant], search=found)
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
