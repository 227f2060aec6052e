"""Before a backend's first pass: its preflight, and the choice of its conditions."""

from contextlib import aclosing, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from evalkit.client.engines.probe import Unusable
from evalkit.execution.asker import asking
from evalkit.execution.job import Drive
from evalkit.execution.progress import Progress
from evalkit.servers.outage import SHORTEST_PATIENCE_S, Presence
from evalkit.servers.server import Access
from evalkit.servers.session import ServerSession
from evalkit.store.conditions import Condition, Load, Setup
from evalkit.store.manifest import BackendFacts
from evalkit.task.decode import DecodeVariant
from evalkit.task.variant import TaskVariant
from evalkit.workflows.plan.plan import Plan
from evalkit.workflows.preflight.classification import learn_tasks
from evalkit.workflows.preflight.decode import learn_lengths
from evalkit.workflows.preflight.item_cache import reuses_items
from evalkit.workflows.race.load_search import LoadResult, search, search_rates
from evalkit.workflows.race.scout import Record, Scout


async def prepare(
    access: Access,
    before: BackendFacts,
    record: Record,
    progress: Progress,
    presence: Presence,
    *,
    drive: Drive | None,
) -> tuple[BackendFacts, list[Condition]]:
    """What was learned, and the conditions to measure. Without `drive`, none is searched for."""
    plan, name = access.plan, access.backend
    progress.say(f"{'Starting' if access.launcher.backend.managed else 'Checking'} {name}")
    async with aclosing(ServerSession(access, BackendFacts(startups_s=before.startups_s))) as turn:
        try:
            preparation = _Preparation(plan, name, turn, record, progress, presence)
            conditions = await preparation.conditions(access.strict, drive)
        except Unusable as error:
            problem = turn.note(error)
            if len(plan.race.backends) > 1:
                progress.say(f"Cannot use {name}: {problem.message}")
            return turn.facts, []
    return replace(turn.facts, ready=True), conditions


@dataclass
class _Preparation:
    plan: Plan
    backend: str
    turn: ServerSession
    record: Record
    progress: Progress
    presence: Presence

    async def conditions(self, check: bool, drive: Drive | None) -> list[Condition]:
        listed = self.plan.loads_of(self.backend)
        first = self.plan.arrivals_on(self.backend, 1) if self.plan.race.rate else Load(1)
        loads, drive = listed or [first], None if listed else drive
        try:
            try:
                await self._preflight(loads[0], check)
            except Unusable:
                if not await self._outlasted(loads[0]):
                    raise
                await self._preflight(loads[0], check)
            setups = [Setup(self.backend, variant) for variant in self.turn.facts.setups]
            if drive:
                return [one for setup in setups for one in await self._search(setup, drive)]
            return [setup.under(load) for load in loads for setup in setups]
        finally:
            if check or drive or self.plan.panel is None:  # or else no request loaded a model
                await self.turn.empty_cache()

    async def _outlasted(self, load: Load) -> bool:
        """Whether the server was away. It is back by then."""
        if not await self.presence.was_away(self.turn, load, self.record):
            return False
        await self.presence.await_return(self.turn, load, self.record, SHORTEST_PATIENCE_S)
        self.turn.note(Unusable("it was away for a while before its first pass", "outage"))
        return True

    async def _preflight(self, load: Load, check: bool) -> None:
        server, panel = await self.turn.server_for(load), self.plan.panel
        async with asking(server.endpoint, "check", self.presence.watching(self.record)) as asker:
            if panel:
                tasks = [v for v in self.plan.variants.values() if isinstance(v, TaskVariant)]
                learned = await learn_tasks(asker, tasks, server, check=check)
                speaking = asker.speaking(learned.dialect)
                # The embedded server is started with no cache beyond each slot's last prompt.
                if check and speaking.endpoint.may_reuse_items and not server.launcher.gguf:
                    plain = tasks[0].shaped("default")
                    self.turn.learn(reuses_items=await reuses_items(speaking, plain))
            else:
                lengths = [v for v in self.plan.variants.values() if isinstance(v, DecodeVariant)]
                learned = await learn_lengths(asker, lengths, check=check)
        problems = self.turn.facts.problems + learned.problems
        self.turn.learn(
            setups=learned.setups,
            problems=problems,
            cache_control=server.endpoint.speaking(learned.dialect).cache_control,
            **learned.dialect._asdict(),
        )

    async def _search(self, setup: Setup, drive: Drive) -> list[Condition]:
        plan, race = self.plan, self.plan.race
        scout = Scout(plan, self.turn, self.record, self.progress, self.presence, setup, drive)

        async def attempt(load: Load, requests: int) -> LoadResult:
            scouted = await scout.try_load(load, requests)
            with suppress(Unusable):
                await self._outlasted(scout.started_for(load))
            return scouted

        if race.rate:
            variant = self.turn.variant(setup.variant)
            found, rates = await search_rates(race, variant, attempt)
            loads = [plan.arrivals_on(self.backend, rate) for rate in rates]
        else:
            found, levels = await search(race.auto_seconds, attempt)
            loads = [Load(level) for level in levels]
        setups = self.turn.facts.setups
        self.turn.learn(
            setups=setups | {setup.variant: replace(setups[setup.variant], search=found)}
        )
        return [setup.under(load) for load in loads]
