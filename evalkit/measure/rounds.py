"""Running a race: each backend prepared once, then its passes, one backend at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import cycle, groupby, islice

from evalkit import clock
from evalkit.engines.probe import Unusable
from evalkit.errors import InputError
from evalkit.measure.load.closed_loop import Emit, Job
from evalkit.measure.plan import Plan
from evalkit.measure.progress import Progress
from evalkit.measure.schedule import PassTimes, Step, schedule
from evalkit.measure.search import search
from evalkit.measure.servers.link import Link
from evalkit.measure.wire.transport import marked
from evalkit.measure.workload import Workload, steady_load
from evalkit.open_files import allow_connections
from evalkit.record.facts import ClientFacts, PassStart, Response
from evalkit.record.manifest import Manifest, Problem
from evalkit.record.writer import RunWriter
from evalkit.text import duration

Drive = Callable[[Job, Emit], Awaitable[list[ClientFacts]]]

_FEWEST_SEARCH_REQUESTS = 8
_HUNG_AFTER_S = 3600  # one dead server must not take the whole night from the others


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Racer:
    def __init__(self, plan: Plan, workload: Workload, drive: Drive, progress: Progress) -> None:
        self._plan = plan
        self._workload = workload
        self._drive = drive
        self._progress = progress
        self._unscored = workload.unscored_prompts()

    async def prepare(self, link: Link, *, check: bool, searching: bool) -> None:
        """Check a backend and choose its levels, or record why it cannot be used."""
        record, levels = link.record, self._plan.race.levels_of(link.name)
        record.identity, record.problems, record.levels = None, [], levels or [1]
        self._progress.say(f"{'Starting' if link.backend.managed else 'Checking'} {link.name}")
        try:
            await link.open(record.levels[0])
            await self._workload.prepare(link, check=check)
            if levels is None and searching:
                await search(record, self._plan.race.auto_seconds, lambda c: self._try(link, c))
            record.ready = True
        except Unusable as error:
            self._record_problem(link, error)
        finally:
            await link.unload()
            await link.close()

    async def race(self, links: dict[str, Link], manifest: Manifest, writer: RunWriter) -> None:
        everything = schedule(manifest)
        finished = set(map(Step.of, writer.finished))
        waiting = [step for step in everything if step not in finished]
        times = PassTimes(manifest, self._workload)
        for (name, _), turn in groupby(list(waiting), lambda step: (step.backend, step.round)):
            link, gave_up = links[name], set[int | None]()
            try:
                for step in turn:
                    waiting.remove(step)
                    level = step.concurrency if link.starts_for_each_level else None
                    if level in gave_up:
                        continue
                    title = (
                        f"Pass {len(everything) - len(waiting)}/{len(everything)}: {_name(step)}"
                    )
                    requests = self._workload.requests_in_pass(step.concurrency)
                    guesses = times.pass_s(step), times.total_s(waiting)
                    began = clock.now()
                    try:
                        with self._progress.during_pass(title, requests, *guesses):
                            await self._pass(link, step, writer)
                    except Unusable as error:
                        gave_up.add(level)
                        self._record_problem(link, error, level)
                        writer.save()
                    else:
                        times.learn(step, clock.now() - began)
            finally:
                await link.close()

    async def _pass(self, link: Link, step: Step, writer: RunWriter) -> None:
        await self._warm(link, step.concurrency)
        writer.save()
        start = PassStart(**step._asdict(), started=timestamp(), server_slots=link.slots)
        before = await link.counters()
        answered_at = clock.now()
        patience_s = max(_HUNG_AFTER_S, 3 * self._plan.race.timeout)
        with writer.new_pass(start) as output:

            def emit(response: Response) -> None:
                nonlocal answered_at
                if response.failure != "timeout":
                    answered_at = clock.now()
                elif clock.now() - answered_at > patience_s:
                    raise Unusable(f"it hung: nothing but timeouts for {duration(patience_s)}")
                output.add_response(response)
                self._progress.returned += 1

            sampling = asyncio.create_task(link.sampler().run(output.add_sample))
            try:
                clients = []
                for load in self._workload.loads(link, start):
                    clients += await self._drive(load, emit)
            finally:
                sampling.cancel()
                with suppress(asyncio.CancelledError):
                    await sampling
            after = await link.counters()
            growth = {name: after[name] - before[name] for name in before.keys() & after.keys()}
            restarted = any(value < 0 for value in growth.values())
            output.finish(clients, {} if restarted else growth)
        await link.unload()

    async def _warm(self, link: Link, level: int) -> None:
        await link.open(level)
        if link.latency_s is not None:
            return
        replies = [
            await link.ask(self._workload.question, marked(prompt), replica)
            for replica in range(len(link.endpoint.urls))
            for prompt in islice(cycle(self._unscored), self._plan.race.warmup)
        ]
        # The quickest, because the first may include loading the model.
        link.mark_warm(min((one.latency_s for one in replies if not one.failure), default=0.0))

    async def _try(self, link: Link, level: int) -> list[Response]:
        self._progress.say(f"Searching {link.name} at concurrency {level}")
        responses: list[Response] = []
        with suppress(Unusable, InputError):  # a level too high to try is where failures begin
            allow_connections(level)
            await self._warm(link, level)
            count = max(2 * level, _FEWEST_SEARCH_REQUESTS)
            prompts = [("", marked(prompt)) for prompt in islice(cycle(self._unscored), count)]
            load = steady_load(link, self._workload.question, prompts, level)
            await self._drive(load, responses.append)
        return responses

    def _record_problem(self, link: Link, error: Unusable, level: int | None = None) -> None:
        message = self._plan.secrets.scrub(str(error))[:1000]
        problem = Problem(
            code=error.code, message=message, concurrency=level, log_tail=error.log_tail
        )
        if problem not in link.record.problems:
            link.record.problems.append(problem)
        if len(self._plan.race.backends) > 1 or link.record.ready:
            self._progress.say(f"Cannot use {link.name}: {message}")


def _name(step: Step) -> str:
    length = f", {step.prompt_tokens:,} tokens" if step.prompt_tokens else ""
    return f"{step.backend} at concurrency {step.concurrency}{length}, round {step.round}"
