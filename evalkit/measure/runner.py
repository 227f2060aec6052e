"""Running a race: each backend prepared once, then the rounds. Only this writes the manifest."""

from contextlib import aclosing
from itertools import groupby

from msgspec.structs import replace

from evalkit import clock
from evalkit.engines.probe import Unusable
from evalkit.measure.load.job import Drive
from evalkit.measure.passes import measure_pass
from evalkit.measure.plan import Plan
from evalkit.measure.preparation import prepare
from evalkit.measure.progress import Progress
from evalkit.measure.schedule import (
    PassTimes,
    PlannedPass,
    likely_duration,
    schedule,
    scored_requests,
)
from evalkit.measure.servers import keeper
from evalkit.measure.servers.server import Access
from evalkit.measure.servers.turn import Turn
from evalkit.record.conditions import Load
from evalkit.record.manifest import UNUSABLE_CODES, BackendFacts, Manifest
from evalkit.record.writer import RunWriter
from evalkit.task.decode import DecodeVariant
from evalkit.text import duration_range


class Runner:
    def __init__(
        self,
        plan: Plan,
        manifest: Manifest,
        writer: RunWriter,
        *,
        drive: Drive,
        progress: Progress,
        preflight: bool,
    ) -> None:
        self.manifest = manifest
        self._plan = plan
        self._writer = writer
        self._drive = drive
        self._progress = progress
        self._preflight = preflight
        # The server of a killed run may still be on its way out.
        self._may_linger = set(manifest.backends) if manifest.resumed else set()

    async def prepare_backends(self) -> None:
        for name, facts in self.manifest.backends.items():
            if facts.ready:  # what stopped it before may be mended now
                lasting = [one for one in facts.problems if one.code not in UNUSABLE_CODES]
                self._save(name, replace(facts, problems=lasting))
                continue
            with self._writer.preparation(name) as lines:
                facts, conditions = await prepare(
                    self._access(name), facts, lines.add, self._progress, drive=self._drive
                )
            self.manifest = replace(self.manifest, conditions=self.manifest.conditions + conditions)
            self._save(name, facts)
            for problem in facts.problems if facts.ready else ():
                self._progress.say(f"Warning: {name}: {problem.message}")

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
            async with aclosing(Turn(self._access(name), self.manifest.backends[name])) as turn:
                for planned in own:
                    waiting.remove(planned)
                    condition = planned.condition
                    if (start := turn.start_for(condition.load)) in given_up:
                        continue
                    title = f"Pass {len(everything) - len(waiting)}/{len(everything)}"
                    guesses = times.pass_s(condition), times.total_s(waiting)
                    began = clock.now()
                    try:
                        await self._pass(turn, planned, title, guesses)
                    except Unusable as error:
                        given_up.add(start)
                        self._progress.say(f"Cannot use {name}: {turn.note(error, start).message}")
                        self._save(name, turn.facts)
                    else:
                        times.learn(condition, clock.now() - began)

    async def _pass(
        self,
        turn: Turn,
        planned: PlannedPass,
        title: str,
        guesses: tuple[float | None, float | None],
    ) -> None:
        plan, condition = self._plan, planned.condition
        variant = plan.variants[condition.variant]
        length = f", {variant.prompt_tokens:,} tokens" if isinstance(variant, DecodeVariant) else ""
        title += f": {condition}{length}, round {planned.round}"
        with self._progress.during_pass(title, scored_requests(plan, condition), *guesses):
            await turn.server_for(condition.load)
            self._save(condition.backend, turn.facts)
            await measure_pass(plan, turn, planned, self._writer, self._drive, self._progress)

    def _access(self, name: str) -> Access:
        lingering = name in self._may_linger
        self._may_linger.discard(name)
        return Access(
            plan=self._plan,
            backend=name,
            log=self._writer.log_path(name),
            strict=self._preflight,
            port_patience_s=keeper.GRACE_S + 5 if lingering else 0,
        )

    def _save(self, name: str, facts: BackendFacts) -> None:
        self.manifest = replace(self.manifest, backends=self.manifest.backends | {name: facts})
        self._writer.save(self.manifest)
