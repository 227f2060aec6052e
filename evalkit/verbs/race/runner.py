"""Run a race: prepare each backend once, then measure each pass of each round."""

import asyncio
import math
from collections import Counter
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, auto
from itertools import groupby
from typing import Any

import msgspec

from evalkit import clock
from evalkit.analysis.scoring import is_item_reuse, reused_answers
from evalkit.client.probe import Unreachable, Unusable
from evalkit.execution.failures import patience_s
from evalkit.execution.loads import ClosedLoop
from evalkit.execution.scheduler import Executor, Workload, no_more_work
from evalkit.execution.sender import Sink
from evalkit.execution.spending import Ledger
from evalkit.servers.machine import cpu_use_between, read_cpu_times
from evalkit.servers.model_check import KnownAnswers, ModelEvidence, answers_in, ask_again
from evalkit.servers.process import KeptServer
from evalkit.servers.server import Server
from evalkit.servers.session import ServerSession
from evalkit.stderr import Progress
from evalkit.store.facts import PassEnd, PassStart, Response
from evalkit.store.manifest import UNUSABLE_CODES, BackendFacts, Manifest
from evalkit.store.passes import PassWriter, finished_passes
from evalkit.store.race import Condition, Load
from evalkit.store.writer import RunWriter
from evalkit.task.decode import DecodeVariant
from evalkit.task.request import Request, unique_mark
from evalkit.text import duration, duration_range
from evalkit.verbs.race.plan import Plan
from evalkit.verbs.race.preparation import Preparation, warmed_up
from evalkit.verbs.race.schedule import (
    PassTimes,
    PlannedPass,
    likely_duration,
    schedule,
    scored_items,
)

_HUNG_AFTER_S = 3600  # one dead server must not take the whole night from the others
_MAX_REDONE_PASSES = 2  # for each condition: a load that brings its server down does so every time


@dataclass(frozen=True)
class RunContext:
    """What every pass of a run is measured with."""

    plan: Plan
    writer: RunWriter
    execute: Executor
    progress: Progress
    ledger: Ledger


class PassResult(Enum):
    """How a pass ended. It is measured again unless it is MEASURED."""

    MEASURED = auto()
    SERVER_AWAY = auto()
    FROM_CACHE = auto()  # its token counts show that the server reused the items' own text


def timestamp() -> str:
    """Return the present time, as runs store it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


async def measure_pass(
    context: RunContext, session: ServerSession, planned: PlannedPass
) -> PassResult:
    """Send a condition's requests once, and record them.

    A server that reuses items is timed on marked copies, and then asked for the labels.
    """
    plan = context.plan
    condition = planned.condition
    say = context.progress.say
    server = await session.server_for(condition.load)
    start = PassStart(
        condition=condition,
        round=planned.round,
        started=timestamp(),
        server_slots=server.identity.slots,
        stage=planned.stage,
        timing=planned.timing,
    )
    cached: list[Response] = []
    with context.writer.new_pass(start) as output:
        sink = session.watching(_pass_sink(output, context, cached))
        workload, latency_s = await warmed_up(plan, session, condition, sink)
        is_steady = plan.race.method == "steady" and planned.timing in ("padded", "own_rows")
        padded_by = latency_s if is_steady else None
        load = plan.load_pattern(condition.load, padded_by, planned.round)
        if isinstance(load, ClosedLoop) and planned.timing == "own_rows":
            load = replace(load, pads=False)
        workload = replace(workload, load=load)
        times_copies = planned.times_copies(session.facts)
        waves = _request_waves(plan, session, planned)
        if times_copies:
            # With one mark for the pass, the mark is cached with the rubric and costs no time.
            mark = unique_mark()
            copies = [request.marked(mark) for request in waves[0]]
            end = await _send_and_sample(
                context, server, replace(workload, role="copy"), [copies], sink, output
            )
            workload = replace(workload, load=_unpadded_load(workload, end), requests=waves[0])
            await context.execute(workload, sink, no_more_work)
        else:
            end = await _send_and_sample(context, server, workload, waves, sink, output)
        end.server_away = await session.had_outage(condition.load, Sink(output.add_response, say))
        await server.require_unchanged()
        if known := session.facts.identity:
            session.learn(identity=known.filled_from(server.described[-1]))
        is_from_cache = False
        if plan.panel and planned.timing != "none" and not times_copies:
            is_from_cache = is_item_reuse(reused_answers(waves[0], cached), len(waves[0]))
        if not is_from_cache:
            output.finish(end)
    await session.empty_cache()
    if is_from_cache:
        return PassResult.FROM_CACHE
    if end.server_away:
        return PassResult.SERVER_AWAY
    return PassResult.MEASURED


def _request_waves(plan: Plan, session: ServerSession, planned: PlannedPass) -> list[list[Request]]:
    """Return the pass's requests. Only decode has a second wave, which follows the first."""
    condition = planned.condition
    variant = plan.variant_on(session.facts, condition.variant)
    if isinstance(variant, DecodeVariant):
        words = session.facts.setups[variant.name].prompt_words or 0
        return variant.waves(words, condition.concurrency, planned.round)
    if planned.rows:
        return [variant.requests(planned.rows)]
    # A row's label depends on its pack, so a tune's rows are sent in the tune's own packs.
    same_packs = bool(plan.panel and plan.panel.origin.tuned_on)
    return [variant.shuffled(plan.race.seed, planned.round, same_packs=same_packs)]


def _unpadded_load(workload: Workload, timed: PassEnd) -> ClosedLoop:
    """Return a load that keeps as many requests in flight as the timed one did."""
    if workload.load.has_slots:
        return ClosedLoop(workload.load.max_in_flight)
    return ClosedLoop(max(math.ceil(sum(c.mean_in_flight for c in timed.clients)), 1))


def _pass_sink(output: PassWriter, context: RunContext, cached: list[Response]) -> Sink:
    """Return a sink that writes and counts responses, and gives up on a server that has hung.

    The scored responses with cached tokens are also collected in `cached`.
    """
    progress = context.progress
    answered_at = clock.now()
    patience_s = max(_HUNG_AFTER_S, 3 * context.plan.race.timeout)

    def record(response: Response) -> None:
        nonlocal answered_at
        output.add_response(response)
        if response.role in ("scored", "copy"):
            progress.returned += len(response.items)
            if response.cached_tokens:
                cached.append(response)
        if response.failure != "timeout":
            answered_at = clock.now()
        elif clock.now() - answered_at > patience_s:
            raise Unusable(f"it hung: nothing but timeouts for {duration(patience_s)}")

    return Sink(record, progress.say)


async def _send_and_sample(
    context: RunContext,
    server: Server,
    workload: Workload,
    waves: list[list[Request]],
    sink: Sink,
    output: PassWriter,
) -> PassEnd:
    """Send the waves while the machine and the server's own counters are sampled."""
    before = await server.counters()
    sampler = server.sampler()
    cpu_before = read_cpu_times(sampler.serving)
    sampling = asyncio.gather(
        sampler.run(output.add_sample), server.watch_gauges(output.add_sample)
    )
    clients = []
    try:
        for wave in waves:
            clients += await context.execute(replace(workload, requests=wave), sink, no_more_work)
    finally:
        sampling.cancel()
        with suppress(asyncio.CancelledError):
            await sampling
    cpu_use = cpu_use_between(cpu_before, read_cpu_times(sampler.serving))
    after = await server.counters()
    growth = {name: after[name] - before[name] for name in before.keys() & after.keys()}
    if any(value < 0 for value in growth.values()):  # the server was restarted
        growth = {}
    return PassEnd(clients=clients, counters=growth, cpu=cpu_use)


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
        self._model_checks: dict[str, tuple[KnownAnswers, ModelEvidence]] = {}  # by backend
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
        if self._plan.settings:
            names.reverse()  # so that the first round begins on the server that is already up
        for name in names:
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
        if not facts.ready:
            return conditions
        for finding in facts.problems:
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
                    if (start := session.launch_load(condition.load)) in given_up:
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
        title += f": {condition}"
        if isinstance(variant, DecodeVariant):
            title += f", {variant.prompt_tokens:,} tokens"
        items = len(planned.rows) or scored_items(self._plan, condition)
        try:
            while True:
                sent = items * (2 if planned.times_copies(session.facts) else 1)
                with self.context.progress.during_pass(title, sent, pass_s, after_s):
                    result = await self._attempt(session, planned, after_s)
                if not await self._prepare_to_redo(session, condition, result, after_s):
                    return None
                self._writer.set_aside_last_pass()
                planned = planned._replace(is_fresh=False)
        except Unusable as error:
            finding = session.note(error, session.launch_load(condition.load))
            self._say(f"Cannot use {condition.backend}: {finding.message}")
            self.save()
            return error

    def save(self, **changes: Any) -> None:
        """Write the manifest, with these changes and all that is known of the backends."""
        backends = {name: session.facts for name, session in self.sessions.items()}
        self.manifest = msgspec.structs.replace(self.manifest, backends=backends, **changes)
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
            await self._wait_for_server(session, planned.condition.load, after_s)
        self.save()
        name = session.settings.name
        if name in self._to_verify and await self._is_the_same_model(
            session, planned.condition.load
        ):
            self._to_verify.remove(name)
            self._model_checks.pop(name, None)
        return await measure_pass(self.context, session, planned)

    async def _is_the_same_model(self, session: ServerSession, load: Load) -> bool:
        """Ask again about rows of the finished passes, unless a digest shows the same weights.

        Raises ModelChanged if the model has changed. Returns false if the next pass must ask again.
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
        if name not in self._model_checks:
            known = answers_in(passes, variants, condition)
            self._model_checks[name] = known, ModelEvidence.before_any_check(variant, known.noise)
        known, evidence = self._model_checks[name]
        evidence.require_no_change()
        with self._writer.preparation(name) as lines:
            async with session.requester(load, "check", Sink(lines.add, self._say)) as requester:
                slots = condition.concurrency or 1
                evidence.add(
                    await ask_again(requester, variant, known.draw(), slots, evidence.is_alarming)
                )
        evidence.require_no_change()
        return not evidence.doubted.rows

    async def _prepare_to_redo(
        self,
        session: ServerSession,
        condition: Condition,
        result: PassResult,
        after_s: float | None,
    ) -> bool:
        """Handle an outage or a cache that spoiled a pass. Return whether to measure it again."""
        if result is PassResult.FROM_CACHE:
            session.learn(reuses_items=True)
            self._say(
                f"{condition.backend} caches prompts, so timing uses copies with a unique prefix"
            )
        elif result is PassResult.SERVER_AWAY:
            if not session.is_worth_waiting_for:
                raise Unreachable("it is still not answering")
            self._outages[condition] += 1
            await self._wait_for_server(session, condition.load, after_s)
            return self._outages[condition] <= _MAX_REDONE_PASSES
        return result is not PassResult.MEASURED

    async def _wait_for_server(
        self, session: ServerSession, load: Load, after_s: float | None
    ) -> None:
        """Wait for a server that is away, for as long as the whole race takes."""
        name = session.settings.name
        race_s = clock.now() - self._began + (after_s or 0)
        longest_s = patience_s(race_s, session.settings.start_timeout_s)
        self._say(f"{name} is not answering; waiting for up to {duration(longest_s)}")
        with self._writer.preparation(name) as lines:
            away_s = await session.await_return(load, Sink(lines.add, self._say), longest_s)
        message = f"it stopped answering, and was back after {duration(away_s)}"
        session.note(Unusable(message, "outage"), load)
        self._to_verify.add(name)
        self.save()
