"""Measure one pass: a condition's requests, sent once, with samples of the machine."""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, auto
from functools import partial

from evalkit import clock
from evalkit.analysis.scoring.item_reuse import is_item_reuse, reused_answers
from evalkit.client.engines.probe import Unusable
from evalkit.execution.loads import ClosedLoop, OpenLoop
from evalkit.execution.policies import CountFailures
from evalkit.execution.progress import Progress
from evalkit.execution.scheduler import Executor, Workload, no_more_work
from evalkit.execution.sender import Sink
from evalkit.execution.spending import Ledger
from evalkit.servers import cpu
from evalkit.servers.server import Server
from evalkit.servers.session import ServerSession
from evalkit.store.conditions import Condition, Load
from evalkit.store.facts import PassEnd, PassStart, Response
from evalkit.store.passes import PassWriter
from evalkit.store.writer import RunWriter
from evalkit.task.decode import DecodeVariant
from evalkit.task.request import Request, unique_mark
from evalkit.text import duration
from evalkit.workflows.plan.plan import Plan
from evalkit.workflows.race.schedule import PlannedPass

_HUNG_AFTER_S = 3600  # one dead server must not take the whole night from the others
# Without warm-ups nothing says how long a request takes; this still keeps slots out of step.
_BLIND_SPACING_S = 0.002
_BLIND_LATENCY_S = 1.0


@dataclass(frozen=True)
class RunContext:
    """What every pass of a run is measured with."""

    plan: Plan
    writer: RunWriter
    execute: Executor
    progress: Progress
    ledger: Ledger


class PassResult(Enum):
    """How a pass ended. All but a measured one are to be redone."""

    MEASURED = auto()
    SERVER_AWAY = auto()
    FROM_CACHE = auto()  # its token counts show that the server reused the items' own text


def timestamp() -> str:
    """Return the present time, as runs store it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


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
    blind_s = _BLIND_LATENCY_S if load.rate else _BLIND_SPACING_S * load.concurrency
    return workload, None if load == Load(1) else workload.slowest_s or blind_s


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
        waves = _waves(plan, session, planned)
        if times_copies:
            # With one mark for the pass, the mark is cached with the rubric and costs no time.
            mark = unique_mark()
            copies = [request.marked(mark) for request in waves[0]]
            end = await _timed(
                context, server, replace(workload, role="copy"), [copies], sink, output
            )
            workload = replace(workload, load=_unpadded(workload, end), requests=waves[0])
            await context.execute(workload, sink, no_more_work)
        else:
            end = await _timed(context, server, workload, waves, sink, output)
        end.server_away = await session.was_away(condition.load, Sink(output.add_response, say))
        await server.require_unchanged()
        reused = reused_answers(waves[0], cached) if plan.panel else 0
        is_timed = planned.timing != "none" and not times_copies
        is_from_cache = is_timed and is_item_reuse(reused, len(waves[0]))
        if not is_from_cache:
            output.finish(end)
    await session.empty_cache()
    if is_from_cache:
        return PassResult.FROM_CACHE
    return PassResult.SERVER_AWAY if end.server_away else PassResult.MEASURED


def _waves(plan: Plan, session: ServerSession, planned: PlannedPass) -> list[list[Request]]:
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


def _unpadded(workload: Workload, timed: PassEnd) -> ClosedLoop:
    """Return a load that keeps as many requests in flight as the timed one did."""
    if isinstance(workload.load, OpenLoop):
        return ClosedLoop(max(math.ceil(sum(c.mean_in_flight for c in timed.clients)), 1))
    return ClosedLoop(workload.load.concurrency)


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


async def _timed(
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
    cpu_before = cpu.read(sampler.serving)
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
    cpu_use = cpu.use_between(cpu_before, cpu.read(sampler.serving))
    after = await server.counters()
    growth = {name: after[name] - before[name] for name in before.keys() & after.keys()}
    restarted = any(value < 0 for value in growth.values())
    return PassEnd(clients=clients, counters={} if restarted else growth, cpu=cpu_use)
