"""Run a race: prepare each backend once, then measure the rounds. Only this writes the manifest."""

from collections import Counter
from contextlib import aclosing
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from evalkit import clock
from evalkit.client.engines.probe import Unreachable, Unusable
from evalkit.execution.failures import patience_s
from evalkit.execution.sender import Sink
from evalkit.servers.model_check import KnownAnswers, ModelEvidence, answers_in, ask_again
from evalkit.servers.process import KeptServer
from evalkit.servers.session import ServerSession
from evalkit.store.conditions import Condition, Load
from evalkit.store.manifest import UNUSABLE_CODES, BackendFacts, Manifest
from evalkit.store.passes import finished_passes
from evalkit.task.decode import DecodeVariant
from evalkit.text import duration, duration_range
from evalkit.workflows.race.passes import PassResult, RunContext, measure_pass
from evalkit.workflows.race.preparation import Preparation
from evalkit.workflows.race.schedule import (
    PassTimes,
    PlannedPass,
    likely_duration,
    schedule,
    scored_items,
)

_REDONE_AT_MOST = 2  # for each condition: a load that brings its server down does so every time


class RaceRunner:
    """Measures passes into an open run folder, and redoes those that an outage spoils."""

    def __init__(
        self, context: RunContext, manifest: Manifest, kept: KeptServer, *, preflight: bool
    ) -> None:
        self.context = context
        self.manifest = manifest
        self._plan = context.plan
        self._writer = context.writer
        self._say = context.progress.say
        self._began = clock.now()
        self._outages: Counter[Condition] = Counter()
        self._doubts: dict[str, tuple[KnownAnswers, ModelEvidence]] = {}  # by backend
        # The backends whose models must show that they are those of their finished passes.
        self._to_verify = {start.condition.backend for start in self._writer.finished}
        options = {"strict": preflight, "may_linger": manifest.resumed}
        self.sessions = {
            name: self._plan.session(
                name,
                facts,
                kept,
                context.ledger.meter(name, self._plan.race.backends[name]),
                log=self._writer.log_path(name),
                **options,
            )
            for name, facts in manifest.backends.items()
        }

    async def prepare_backends(self) -> None:
        """Prepare every backend, and list its conditions in the manifest."""
        names = list(self.sessions)
        # Backwards, so that the first round begins on the server that is already up.
        for name in names[::-1] if self._plan.settings else names:
            conditions = await self.prepare(name, searches_loads=True)
            self.save(conditions=self.manifest.conditions + conditions)

    async def prepare(self, name: str, *, searches_loads: bool) -> list[Condition]:
        """Check a backend unless that is done, and return any new conditions. It saves nothing."""
        session = self.sessions[name]
        if session.facts.ready:  # what stopped it before a resume may be mended now
            session.learn(
                problems=[p for p in session.facts.problems if p.code not in UNUSABLE_CODES]
            )
            return []
        execute = self.context.execute if searches_loads else None
        with self._writer.preparation(name) as lines:
            conditions = await Preparation(self._plan, session, lines.add, self._say, execute).run()
        facts: BackendFacts = session.facts
        for finding in facts.problems if facts.ready else []:
            about = f"{name} with {finding.variant}" if finding.variant else name
            self._say(f"Warning: {about}: {finding.message}")
        return conditions

    async def run_rounds(self) -> None:
        """Measure every pass that is not finished yet, in the order of the schedule."""
        everything = schedule(self.manifest)
        finished = {PlannedPass(start.condition, start.round) for start in self._writer.finished}
        if not finished and (span := likely_duration(self._plan, self.manifest)):
            estimate = duration_range(*span)
            folder = self._writer.folder
            self._say(f"This should take {estimate}; writing to {folder}")
        waiting = [planned for planned in everything if planned not in finished]
        times = PassTimes(self._plan, self.manifest)
        for (name, _), passes in groupby(list(waiting), lambda p: (p.condition.backend, p.round)):
            given_up: set[Load | None] = set()
            async with aclosing(self.sessions[name]) as session:
                for planned in passes:
                    waiting.remove(planned)
                    condition = planned.condition
                    began = clock.now()
                    if (start := session.start_for(condition.load)) in given_up:
                        continue
                    title = f"Pass {len(everything) - len(waiting)}/{len(everything)}"
                    if await self.measure(
                        planned, title, times.pass_s(condition), times.total_s(waiting)
                    ):
                        given_up.add(start)
                    else:
                        times.learn(condition, clock.now() - began)

    async def measure(
        self,
        planned: PlannedPass,
        title: str,
        pass_s: float | None = None,
        after_s: float | None = None,
    ) -> Unusable | None:
        """Measure a pass. If its backend cannot be used, record why and return that error.

        `pass_s` and `after_s` estimate this pass and all that follows it.
        """
        condition = planned.condition
        variant = self._plan.variants[condition.variant]
        session = self.sessions[condition.backend]
        length = f", {variant.prompt_tokens:,} tokens" if isinstance(variant, DecodeVariant) else ""
        title += f": {condition}{length}"
        items = len(planned.rows) or scored_items(self._plan, condition)
        try:
            while True:
                sent = items * (2 if planned.times_copies(session.facts) else 1)
                with self.context.progress.during_pass(title, sent, pass_s, after_s):
                    result = await self._attempt(session, planned, after_s)
                if not await self._is_to_be_redone(session, condition, result, after_s):
                    return None
                self._writer.set_aside_last_pass()
                planned = planned._replace(is_fresh=False)
        except Unusable as error:
            finding = session.note(error, session.start_for(condition.load))
            self._say(f"Cannot use {condition.backend}: {finding.message}")
            self.save()
            return error

    def save(self, **changes: Any) -> None:
        """Write the manifest, with these changes and all that is known of the backends."""
        backends = {name: session.facts for name, session in self.sessions.items()}
        self.manifest = replace(self.manifest, backends=backends, **changes)
        self._writer.save(self.manifest)

    async def _attempt(
        self, session: ServerSession, planned: PlannedPass, after_s: float | None
    ) -> PassResult:
        """Measure a pass, first waiting for an unreachable server if it is worth waiting for."""
        try:
            await session.server_for(planned.condition.load)
        except Unreachable:
            if not session.is_worth_waiting_for:
                raise
            await self._wait_for(session, planned.condition.load, after_s)
        self.save()
        name = session.settings.name
        if name in self._to_verify and await self._is_the_same_model(
            session, planned.condition.load
        ):
            self._to_verify.remove(name)
            self._doubts.pop(name, None)
        return await measure_pass(self.context, session, planned)

    async def _is_the_same_model(self, session: ServerSession, load: Load) -> bool:
        """Ask again about rows of the finished passes, unless a digest shows the same weights.

        Raises OtherAnswers if the model has changed. Returns false if the next pass must ask again.
        """
        name = session.settings.name
        variants = session.facts.as_asked(self._plan.variants)
        if not variants or (session.facts.identity and session.facts.identity.digest):
            return True
        every = (stored for _, stored in finished_passes(self._writer.folder))
        passes = [p for p in every if p.start.condition.backend == name and not p.end.server_away]
        if not passes:
            return True
        condition = passes[0].start.condition
        variant = variants[condition.variant]
        if name not in self._doubts:
            known = answers_in(passes, variants, condition)
            self._doubts[name] = known, ModelEvidence.before_any_check(variant, known.noise)
        known, evidence = self._doubts[name]
        evidence.require_no_change()
        with self._writer.preparation(name) as lines:
            async with session.requester(load, "check", Sink(lines.add, self._say)) as requester:
                slots = condition.concurrency or 1
                evidence.add(
                    await ask_again(requester, variant, known.draw(), slots, evidence.is_alarming)
                )
        evidence.require_no_change()
        return not evidence.doubted.rows

    async def _is_to_be_redone(
        self,
        session: ServerSession,
        condition: Condition,
        result: PassResult,
        after_s: float | None,
    ) -> bool:
        """Remove what spoiled a pass, if anything did, and return whether to measure it again."""
        if result is PassResult.FROM_CACHE:
            session.learn(reuses_items=True)
            self._say(
                f"{condition.backend} remembers rows that it has seen, so new copies of them are "
                "timed"
            )
        elif result is PassResult.SERVER_AWAY:
            if not session.is_worth_waiting_for:
                raise Unreachable("it is still not answering")
            self._outages[condition] += 1
            await self._wait_for(session, condition.load, after_s)
            return self._outages[condition] <= _REDONE_AT_MOST
        return result is not PassResult.MEASURED

    async def _wait_for(self, session: ServerSession, load: Load, after_s: float | None) -> None:
        """Wait for a server that is away, for as long as the whole race takes."""
        name = session.settings.name
        race_s = clock.now() - self._began + (after_s or 0)
        longest_s = patience_s(race_s, session.settings.start_timeout_s)
        self._say(f"{name} is not answering; waiting for up to {duration(longest_s)}")
        with self._writer.preparation(name) as lines:
            await session.await_return(load, Sink(lines.add, self._say), longest_s)
        self._to_verify.add(name)
        self.save()
