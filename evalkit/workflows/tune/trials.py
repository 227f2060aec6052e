"""Run a tune's trials: the interface that its search needs, and the runner for real servers."""

from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from evalkit import clock
from evalkit.analysis.tuning.evidence import Evidence, Trial
from evalkit.analysis.tuning.stored import evidence_in, trial_of
from evalkit.execution.failures import WorkStopped
from evalkit.store.conditions import Condition, Setup
from evalkit.store.passes import finished_passes
from evalkit.store.tuning import Stage, TuneFacts
from evalkit.task.variant import TaskVariant
from evalkit.workflows.race.runner import RaceRunner
from evalkit.workflows.race.schedule import PlannedPass

_TITLES = {"search": "Trying", "confirm": "Confirming", "repeat": "Repeating"}


class TrialRunner(Protocol):
    """What the search and the confirmation need of the servers."""

    evidence: Evidence  # every trial so far
    missed_any: bool  # some backend was away or refused us, so it was not searched

    @property
    def left_s(self) -> float:
        """How much of the budget is left."""

    async def variants_of(self, backend: str) -> list[str]:
        """Return the variants that a backend can take, starting it if need be; none if it fails."""

    async def run(
        self, condition: Condition, stage: Stage, number: int, rows: Sequence[str]
    ) -> Trial | None:
        """Measure a trial, or return it if it is stored. Return None if it cannot be measured."""

    def start_s(self, condition: Condition) -> float:
        """Estimate how long it would take to start a condition's server, given what is running."""

    def items_per_request(self, setup: Setup) -> int:
        """Return how many rows one of a setup's requests holds."""

    def can_repeat_rows(self, backend: str) -> bool:
        """Return whether rows can be sent to it again without a cache flattering their rate."""


def at_once(runner: TrialRunner, condition: Condition) -> int:
    """Return how many rows a condition has in flight."""
    return condition.concurrency * runner.items_per_request(condition.setup)


class LiveTrialRunner:
    """Runs each trial as a pass in an ordinary run folder."""

    def __init__(self, race: RaceRunner, deadline: float) -> None:
        self._race, self._plan, self._deadline = race, race.context.plan, deadline
        self._running: Condition | None = None  # the last whose server was used
        self._prepared: set[str] = set()
        self._lost: set[str] = set()  # backends that stayed away, or refused the account
        assert self._plan.panel
        passes = (stored for _, stored in finished_passes(race.context.writer.folder))
        self.evidence = evidence_in(race.manifest, self._plan.panel, self._plan.variants, passes)
        self.missed_any = False

    @property
    def left_s(self) -> float:
        return self._deadline - clock.now()

    async def variants_of(self, backend: str) -> list[str]:
        session = self._race.sessions[backend]
        if backend not in self._prepared:
            self._prepared.add(backend)
            if not session.facts.ready:
                await self.aclose()
            conditions = await self._race.prepare(backend, searches_loads=False)
            self._running = next(iter(conditions), self._running)
            self._race.save()
            if not session.facts.ready and session.facts.problems[-1].code != "start_failed":
                self.missed_any = True
        return list(session.facts.setups) if session.facts.ready else []

    async def run(
        self, condition: Condition, stage: Stage, number: int, rows: Sequence[str]
    ) -> Trial | None:
        race, writer, name = self._race, self._race.context.writer, condition.backend
        if stored := [
            trial for trial in self.evidence.of(condition, stage) if trial.round == number
        ]:
            return stored[0]
        if not await self.variants_of(name) or name in self._lost:
            return None
        if stage != "search":
            race.context.progress.best_so_far = ""  # the search's best may yet be rejected
        if self._running and self._running.backend != name:
            await self.aclose()
        self._running = condition
        race.save(conditions=list(dict.fromkeys([*race.manifest.conditions, condition])))
        try:
            error = await race.measure(
                PlannedPass(condition, number, stage, tuple(rows)), _TITLES[stage]
            )
        finally:
            self.save()
        if error and error.code != "start_failed":
            self._lost.add(name)
            self.missed_any = True
            if name == self.evidence.baseline.backend:  # nothing can be compared without it
                raise WorkStopped(f"{name}: {self._plan.secrets.scrub(str(error))}")
        if error or (finished := writer.last_pass()).end.server_away:
            writer.set_aside_last_pass()
            return None
        self.evidence.add(trial := trial_of(finished, race.manifest, self._plan.variants))
        return trial

    def start_s(self, condition: Condition) -> float:
        launcher, running = self._plan.launchers[condition.backend], self._running
        is_up = running is not None and running.backend == condition.backend
        if running and launcher.starts_for_each_load:
            is_up &= running.load == condition.load
        if is_up or not launcher.backend.managed:
            return 0.0
        backends = self._race.manifest.backends
        any_start = [seconds for facts in backends.values() for seconds in facts.startups_s]
        return max(backends[condition.backend].startups_s or any_start, default=0.0)

    def items_per_request(self, setup: Setup) -> int:
        variant = self._plan.variants[setup.variant]
        return variant.items_per_request if isinstance(variant, TaskVariant) else 1

    def can_repeat_rows(self, backend: str) -> bool:
        facts = self._race.manifest.backends[backend]
        return facts.cache_control != "none" or facts.reuses_items is not None

    def save(self, facts: TuneFacts | None = None) -> None:
        """Write the manifest, recording how much of the budget has been used."""
        facts = facts or self._race.manifest.tune
        assert facts
        self._race.save(tune=replace(facts, spent_s=facts.budget_s - self.left_s))

    async def aclose(self) -> None:
        """Let go of the server that was used last."""
        if self._running:
            await self._race.sessions[self._running.backend].aclose()
