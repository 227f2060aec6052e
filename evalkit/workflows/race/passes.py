"""One pass: a condition's requests, sent once, with samples of the machine."""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, auto
from itertools import islice

from evalkit import clock
from evalkit.analysis.scoring.item_reuse import is_item_reuse, reused_answers
from evalkit.client.engines.probe import Unusable
from evalkit.execution.asker import Emit
from evalkit.execution.job import Drive, Job
from evalkit.execution.progress import Progress
from evalkit.servers import cpu
from evalkit.servers.outage import Presence
from evalkit.servers.process import KeptServer
from evalkit.servers.server import Server
from evalkit.servers.session import ServerSession
from evalkit.store.conditions import Condition, Load
from evalkit.store.facts import PassEnd, PassStart, Response
from evalkit.store.passes import PassWriter
from evalkit.store.writer import RunWriter
from evalkit.task.decode import DecodeVariant
from evalkit.task.request import Request, unique_mark
from evalkit.task.variant import TaskVariant, Variant
from evalkit.text import duration
from evalkit.workflows.plan.plan import Plan
from evalkit.workflows.race.schedule import PlannedPass

_HUNG_AFTER_S = 3600  # one dead server must not take the whole night from the others
# Without warm-ups nothing says how long a request takes; this still keeps slots out of step.
_BLIND_SPACING_S = 0.002
_BLIND_LATENCY_S = 1.0


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def unscored_items(plan: Plan, variant: Variant) -> list[Request]:
    """For warm-ups and searches. Each is marked before it is sent."""
    if isinstance(variant, DecodeVariant):
        return [variant.short_request()]
    if plan.search_rows:  # a tune's other rows must meet no server before they confirm
        return variant.requests(islice(variant.prompts, plan.search_rows))
    return variant.shuffled(plan.race.seed, 0)


async def warm_up(
    plan: Plan, turn: ServerSession, condition: Condition, emit: Emit
) -> float | None:
    """Returns the time to spread a steady load's lead-ins over; one slot needs none."""
    warm_s = await turn.warm_up(
        condition, unscored_items(plan, turn.variant(condition.variant)), emit
    )
    if condition.load == Load(1):
        return None
    checked_s = turn.facts.setups[condition.variant].latency_s
    blind_s = _BLIND_LATENCY_S if condition.load.rate else _BLIND_SPACING_S * condition.concurrency
    return warm_s or checked_s or blind_s


@dataclass(frozen=True)
class Means:
    """What every pass of a run is measured with."""

    plan: Plan
    writer: RunWriter
    drive: Drive
    progress: Progress
    kept: KeptServer


class PassResult(Enum):
    """How a pass ended. All but a measured one are to be redone."""

    MEASURED = auto()
    SERVER_AWAY = auto()
    FROM_CACHE = auto()  # its token counts show that the server reused the items' own text


async def measure_pass(
    means: Means, turn: ServerSession, planned: PlannedPass, presence: Presence
) -> PassResult:
    """Send a condition's requests once, and record them.

    A server that reuses items is timed on marked copies, and then asked for the labels.
    """
    plan, condition = means.plan, planned.condition
    server = await turn.server_for(condition.load)
    start = PassStart(
        condition=condition,
        round=planned.round,
        started=timestamp(),
        server_slots=server.identity.slots,
        stage=planned.stage,
    )
    with means.writer.new_pass(start) as output:
        record = presence.watching(output.add_response)
        lead_in_s = await warm_up(plan, turn, condition, record)
        if plan.race.method == "batch":
            lead_in_s = None
        salt, arrivals = unique_mark(), plan.arrivals(condition.load, lead_in_s, planned.round)
        jobs = [
            Job(server.endpoint, requests, condition.load, "scored", lead_in_s, arrivals, salt)
            for requests in _waves(plan, turn, planned)
        ]
        cached: list[Response] = []
        emit = _watching(record, plan.race.timeout, means.progress, cached)
        if turn.facts.reuses_items:
            end = await _send_copies_first(server, jobs[0], output, means.drive, emit)
        else:
            end = await _send(server, jobs, output, means.drive, emit)
        end.server_away = await presence.was_away(turn, condition.load, output.add_response)
        await server.require_unchanged()
        is_from_cache = not turn.facts.reuses_items and is_item_reuse(
            reused_answers(jobs[0].requests, cached if plan.panel else []), len(jobs[0].requests)
        )
        if not is_from_cache:
            output.finish(end)
    await turn.empty_cache()
    if is_from_cache:
        return PassResult.FROM_CACHE
    return PassResult.SERVER_AWAY if end.server_away else PassResult.MEASURED


async def _send_copies_first(
    server: Server, job: Job, output: PassWriter, drive: Drive, emit: Emit
) -> PassEnd:
    """Time marked copies of the job's requests, then send the requests under the same load."""
    # With one mark for the pass, the mark is cached with the rubric and costs no time.
    mark = unique_mark()
    copies = replace(job, requests=[request.marked(mark) for request in job.requests], role="copy")
    end = await _send(server, [copies], output, drive, emit)
    in_flight = math.ceil(sum(client.mean_in_flight for client in end.clients))
    load = Load(max(in_flight, 1)) if job.arrivals else job.load
    await drive(replace(job, load=load, lead_in_s=None, arrivals=None), emit)
    return end


def _waves(plan: Plan, turn: ServerSession, planned: PlannedPass) -> list[list[Request]]:
    condition = planned.condition
    variant = turn.variant(condition.variant)
    if isinstance(variant, DecodeVariant):
        words = turn.facts.setups[variant.name].prompt_words or 0
        return variant.waves(words, condition.concurrency, planned.round)
    if planned.rows:
        return [variant.requests(planned.rows)]
    return [variant.shuffled(plan.race.seed, planned.round)]


def _watching(record: Emit, timeout_s: float, progress: Progress, cached: list[Response]) -> Emit:
    """Record and count responses, and collect the scored ones with cached tokens in `cached`."""
    answered_at = clock.now()
    patience_s = max(_HUNG_AFTER_S, 3 * timeout_s)

    def emit(response: Response) -> None:
        nonlocal answered_at
        record(response)
        if response.role in ("scored", "copy"):
            progress.returned += len(response.items)
        if response.role == "scored" and response.cached_tokens:
            cached.append(response)
        if response.failure != "timeout":
            answered_at = clock.now()
        elif clock.now() - answered_at > patience_s:
            raise Unusable(f"it hung: nothing but timeouts for {duration(patience_s)}")

    return emit


async def _send(
    server: Server, jobs: list[Job], output: PassWriter, drive: Drive, emit: Emit
) -> PassEnd:
    before = await server.counters()
    sampler = server.sampler()
    cpu_before = cpu.read(sampler.serving)
    sampling = asyncio.gather(
        sampler.run(output.add_sample), server.watch_gauges(output.add_sample)
    )
    try:
        clients = [client for job in jobs for client in await drive(job, emit)]
    finally:
        sampling.cancel()
        with suppress(asyncio.CancelledError):
            await sampling
    cpu_use = cpu.use_between(cpu_before, cpu.read(sampler.serving))
    after = await server.counters()
    growth = {name: after[name] - before[name] for name in before.keys() & after.keys()}
    restarted = any(value < 0 for value in growth.values())
    return PassEnd(clients=clients, counters={} if restarted else growth, cpu=cpu_use)


def new_presence(plan: Plan, *, has_answered: bool = False) -> Presence:
    first = next(iter(plan.variants.values()))
    plain = first.shaped("default") if isinstance(first, TaskVariant) else first
    return Presence(unscored_items(plan, plain), has_answered=has_answered)
