"""Running a race: each backend prepared once, then the rounds. Only this writes the manifest."""

from collections import Counter
from contextlib import aclosing
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from evalkit import clock
from evalkit.client.engines.probe import Unreachable, Unusable
from evalkit.execution.job import Drive
from evalkit.servers.outage import SHORTEST_PATIENCE_S
from evalkit.servers.server import Access
from evalkit.servers.session import ServerSession
from evalkit.store.conditions import Condition, Load
from evalkit.store.manifest import UNUSABLE_CODES, BackendFacts, Manifest
from evalkit.task.decode import DecodeVariant
from evalkit.text import duration, duration_range
from evalkit.workflows.race.passes import Means, PassResult, measure_pass, new_presence
from evalkit.workflows.race.preparation import prepare
from evalkit.workflows.race.schedule import (
    PassTimes,
    PlannedPass,
    likely_duration,
    schedule,
    scored_items,
)

_REDONE_AT_MOST = 2  # for each condition: a load that brings its server down does so every time


class Runner:
    def __init__(self, means: Means, manifest: Manifest, *, preflight: bool) -> None:
        self.manifest = manifest
        self._means = means
        self._plan, self._writer, self._progress = means.plan, means.writer, means.progress
        self._preflight = preflight
        self._began = clock.now()
        self._presence = {
            name: new_presence(means.plan, has_answered=facts.ready)
            for name, facts in manifest.backends.items()
        }
        self._outages: Counter[Condition] = Counter()
        self._may_linger = set(manifest.backends) if manifest.resumed else set()

    async def prepare_backends(self) -> None:
        backends = list(self.manifest.backends.items())
        # Backwards, so that the first round begins on the server that is already up.
        for name, facts in backends[::-1] if self._plan.settings else backends:
            if facts.ready:
                self.give_another_chance(name)
                continue
            conditions = await self.prepare_backend(name, self._means.drive)
            self.save(conditions=self.manifest.conditions + conditions)

    def give_another_chance(self, name: str) -> None:
        """What stopped it before a resume may be mended now."""
        facts = self.manifest.backends[name]
        lasting = [one for one in facts.problems if one.code not in UNUSABLE_CODES]
        self.save_facts(name, replace(facts, problems=lasting))

    async def prepare_backend(self, name: str, drive: Drive | None) -> list[Condition]:
        """Its facts are saved with the next change to the manifest."""
        access, before = self.access(name), self.manifest.backends[name]
        with self._writer.preparation(name) as lines:
            facts, conditions = await prepare(
                access, before, lines.add, self._progress, self._presence[name], drive=drive
            )
        self.manifest = replace(self.manifest, backends=self.manifest.backends | {name: facts})
        for problem in facts.problems if facts.ready else ():
            about = f"{name} with {problem.variant}" if problem.variant else name
            self._progress.say(f"Warning: {about}: {problem.message}")
        return conditions

    async def run_rounds(self) -> None:
        everything = schedule(self.manifest)
        finished = {PlannedPass(one.condition, one.round) for one in self._writer.finished}
        if not finished and (span := likely_duration(self._plan, self.manifest)):
            estimate, folder = duration_range(*span), self._writer.folder
            self._progress.say(f"The race should take {estimate}; writing to {folder}")
        waiting = [one for one in everything if one not in finished]
        times = PassTimes(self._plan, self.manifest)
        for (name, _), own in groupby(
            list(waiting), lambda one: (one.condition.backend, one.round)
        ):
            given_up: set[Load | None] = set()
            async with aclosing(
                ServerSession(self.access(name), self.manifest.backends[name])
            ) as turn:
                for planned in own:
                    waiting.remove(planned)
                    condition = planned.condition
                    if (start := turn.start_for(condition.load)) in given_up:
                        continue
                    title = f"Pass {len(everything) - len(waiting)}/{len(everything)}"
                    guesses = times.pass_s(condition), times.total_s(waiting)
                    began = clock.now()
                    try:
                        await self.measure(turn, planned, title, guesses)
                    except Unusable as error:
                        given_up.add(start)
                        self._progress.say(f"Cannot use {name}: {turn.note(error, start).message}")
                        self.save_facts(name, turn.facts)
                    else:
                        times.learn(condition, clock.now() - began)

    async def measure(
        self,
        turn: ServerSession,
        planned: PlannedPass,
        title: str,
        guesses: tuple[float | None, float | None],
    ) -> None:
        plan, condition = self._plan, planned.condition
        variant = plan.variants[condition.variant]
        length = f", {variant.prompt_tokens:,} tokens" if isinstance(variant, DecodeVariant) else ""
        title += f": {condition}{length}" + ("" if planned.stage else f", round {planned.round}")
        name = condition.backend
        presence = self._presence[name]
        while True:
            items = len(planned.rows) or scored_items(plan, condition)
            with self._progress.during_pass(title, items * turn.facts.sendings, *guesses):
                try:
                    await turn.server_for(condition.load)
                except Unreachable:
                    if not presence.worth_waiting:
                        raise
                    await self._outlast(turn, condition, guesses[1])
                self.save_facts(name, turn.facts)
                result = await measure_pass(self._means, turn, planned, presence)
            if result is PassResult.MEASURED:
                return
            if result is PassResult.FROM_CACHE:
                self._writer.set_aside_last_pass()
                turn.learn(reuses_items=True)
                self._progress.say(f"{name} served items from its cache; timing marked copies")
                continue
            if not presence.worth_waiting:
                raise Unreachable("it is still away")
            self._outages[condition] += 1
            await self._outlast(turn, condition, guesses[1])
            if self._outages[condition] > _REDONE_AT_MOST:
                return
            self._writer.set_aside_last_pass()

    async def _outlast(
        self, turn: ServerSession, condition: Condition, left_s: float | None
    ) -> None:
        """The longer the race, the more there is to lose, and the longer the wait."""
        name, race_s = condition.backend, clock.now() - self._began + (left_s or 0)
        longest_s = self._plan.race.backends[name].start_timeout
        patience_s = min(max(race_s, SHORTEST_PATIENCE_S), longest_s)
        self._progress.say(f"{name} is away; waiting for up to {duration(patience_s)}")
        with self._writer.preparation(name) as lines:
            presence = self._presence[name]
            away_s = await presence.await_return(turn, condition.load, lines.add, patience_s)
        message = f"it went away, and was back after a wait of {duration(away_s)}"
        turn.note(Unusable(message, "outage"), condition.load)
        self.save_facts(name, turn.facts)

    def access(self, name: str) -> Access:
        lingering = name in self._may_linger
        self._may_linger.discard(name)
        return Access(
            plan=self._plan,
            backend=name,
            kept=self._means.kept,
            log=self._writer.log_path(name),
            strict=self._preflight,
            may_linger=lingering,
        )

    def save_facts(self, name: str, facts: BackendFacts) -> None:
        self.save(backends=self.manifest.backends | {name: facts})

    def save(self, **changes: Any) -> None:
        self.manifest = replace(self.manifest, **changes)
        self._writer.save(self.manifest)
