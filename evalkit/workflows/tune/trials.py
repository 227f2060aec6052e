"""Run a tune's trials: the interface that its search needs, and the runner for real servers."""

from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from evalkit import clock
from evalkit.analysis.tuning.evidence import Evidence, Trial
from evalkit.analysis.tuning.stored import evidence_in, trial_of
from evalkit.client.engines.probe import Unusable
from evalkit.servers.session import ServerSession
from evalkit.store.conditions import Condition, Setup
from evalkit.store.passes import finished_passes
from evalkit.store.tuning import Stage, TuneFacts
from evalkit.task.variant import TaskVariant
from evalkit.workflows.race.passes import Means
from evalkit.workflows.race.runner import Runner
from evalkit.workflows.race.schedule import PlannedPass


class TrialRunner(Protocol):
    evidence: Evidence  # every trial so far

    @property
    def left_s(self) -> float: ...

    async def variants_of(self, backend: str) -> list[str]:
        """Those that it can take, which may mean starting it. There is none if it fails."""

    async def run(
        self, condition: Condition, stage: Stage, number: int, rows: Sequence[str]
    ) -> Trial | None:
        """None if the backend cannot be used so. A trial that is already stored costs no time."""

    def start_s(self, condition: Condition) -> float:
        """How long its server would take to start, from how things stand."""

    def items_a_request(self, setup: Setup) -> int: ...

    def forgets(self, backend: str) -> bool:
        """Return whether rows can be sent to it again without a cache flattering their rate."""


def at_once(runner: TrialRunner, condition: Condition) -> int:
    """How many rows it has in flight."""
    return condition.concurrency * runner.items_a_request(condition.setup)


_DOING = {"search": "Trying", "confirm": "Confirming", "repeat": "Repeating"}


class LiveTrialRunner:
    def __init__(self, runner: Runner, means: Means, deadline: float) -> None:
        self._runner, self._means, self._deadline = runner, means, deadline
        self._turn: ServerSession | None = None
        self._at: Condition | None = None
        self._prepared: set[str] = set()
        assert means.plan.panel
        passes = (one for _, one in finished_passes(means.writer.folder))
        self.evidence = evidence_in(runner.manifest, means.plan.panel, means.plan.variants, passes)

    @property
    def left_s(self) -> float:
        return self._deadline - clock.now()

    async def variants_of(self, backend: str) -> list[str]:
        facts = self._runner.manifest.backends[backend]
        if backend not in self._prepared:
            self._prepared.add(backend)
            if facts.ready:
                self._runner.give_another_chance(backend)
            else:
                await self.aclose()
                self._at = next(iter(await self._runner.prepare_backend(backend, None)), None)
                self._runner.save()
        facts = self._runner.manifest.backends[backend]
        return list(facts.setups) if facts.ready else []

    async def run(
        self, condition: Condition, stage: Stage, number: int, rows: Sequence[str]
    ) -> Trial | None:
        if stored := [one for one in self.evidence.of(condition, stage) if one.round == number]:
            return stored[0]
        if stage != "search":
            self._means.progress.standing = ""  # the search's best may yet be rejected
        runner, name = self._runner, condition.backend
        if not self._turn or not self._at or self._at.backend != name:
            await self.aclose()
            self._turn = ServerSession(runner.access(name), runner.manifest.backends[name])
        turn, self._at = self._turn, condition
        runner.save(conditions=list(dict.fromkeys([*runner.manifest.conditions, condition])))
        try:
            planned = PlannedPass(condition, number, stage, tuple(rows))
            await runner.measure(turn, planned, _DOING[stage], (None, None))
        except Unusable as error:
            problem = turn.note(error, turn.start_for(condition.load))
            self._means.progress.say(f"Cannot use {name}: {problem.message}")
            runner.save_facts(name, turn.facts)
            return None
        finally:
            self.save()
        if (facts := self._means.writer.last_pass()).end.server_away:
            self._means.writer.set_aside_last_pass()
            return None
        self.evidence.add(trial := trial_of(facts, runner.manifest, self._means.plan.variants))
        return trial

    def start_s(self, condition: Condition) -> float:
        launchers, at, backends = (
            self._means.plan.launchers,
            self._at,
            self._runner.manifest.backends,
        )
        launcher = launchers[condition.backend]
        if (
            at
            and at.backend == condition.backend
            and (at.load == condition.load or not launcher.starts_for_each_load)
        ):
            return 0.0
        seen = backends[condition.backend].startups_s or [
            s for one in backends.values() for s in one.startups_s
        ]
        return max(seen, default=0.0) * launcher.backend.managed

    def items_a_request(self, setup: Setup) -> int:
        variant = self._means.plan.variants[setup.variant]
        return variant.items_a_request if isinstance(variant, TaskVariant) else 1

    def forgets(self, backend: str) -> bool:
        facts = self._runner.manifest.backends[backend]
        return facts.cache_control != "none" or facts.reuses_items is not None

    def save(self, facts: TuneFacts | None = None) -> None:
        """With the time that is spent by now."""
        facts = facts or self._runner.manifest.tune
        assert facts
        self._runner.save(tune=replace(facts, spent_s=facts.budget_s - self.left_s))

    async def aclose(self) -> None:
        if self._turn:
            await self._turn.aclose()
        self._turn = None
