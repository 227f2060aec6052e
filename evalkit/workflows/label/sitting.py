"""One sitting of a job: every slot at work until each row has an outcome, or no server is left."""

import asyncio
import gc
import math
from contextlib import aclosing

from evalkit import clock
from evalkit.errors import EvalkitError
from evalkit.execution.actors import Crew
from evalkit.servers.outage import SHORTEST_PATIENCE_S
from evalkit.task.request import unique_mark
from evalkit.text import duration
from evalkit.workflows.label.backlog import backlog
from evalkit.workflows.label.choice import Choice
from evalkit.workflows.label.couriers import Courier, Here, ThroughWorkers
from evalkit.workflows.label.dispatch import Dispatch
from evalkit.workflows.label.queue import Queue
from evalkit.workflows.label.replica import Replica
from evalkit.workflows.label.scribe import Scribe
from evalkit.workflows.label.servers import Servers


async def send_all(
    choice: Choice, servers: Servers, queue: Queue, scribe: Scribe, crew: Crew | None
) -> None:
    concurrency, salt, variant = choice.condition.concurrency, unique_mark(), servers.variant
    dispatch = Dispatch(variant, scribe, concurrency)
    gc.freeze()  # a full collection would stall every stream
    try:
        async with asyncio.TaskGroup() as tasks:
            courier: Courier = (
                ThroughWorkers(crew, salt, concurrency, tasks) if crew else Here(salt)
            )
            async with aclosing(courier):
                replicas = _replicas(servers, courier, scribe)
                slots = range(math.ceil(concurrency / len(replicas)))
                endless = [
                    scribe.keep_saving(),
                    _stop_when_all_stay_away(replicas, choice.backend.start_timeout),
                    *(one.look_after() for one in replicas),
                    *(dispatch.keep_busy(one) for _ in slots for one in replicas),
                ]
                running = [tasks.create_task(one) for one in endless]
                await dispatch.feed(backlog(queue, scribe.journal, variant))
                for task in running:
                    task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        gc.unfreeze()


def _replicas(servers: Servers, courier: Courier, scribe: Scribe) -> list[Replica]:
    canary = servers.variant.shortest_request
    replicas = [
        Replica(site, number, courier, canary, scribe.progress.say)
        for site in servers.sites
        for number in range(site.addresses)
    ]
    for one in replicas:
        if one.site.server is None:
            one.trouble = "a replica does not answer"
            one.lose()
    return replicas


async def _stop_when_all_stay_away(replicas: list[Replica], longest_s: float) -> None:
    """The longer the job has run, the longer the wait: it is less likely to be watched."""
    began = clock.now()
    while True:
        await asyncio.sleep(1)
        now = clock.now()
        for one in replicas:
            if one.paused_until - now > longest_s:
                cause = f"the server asks for a wait of {duration(one.paused_until - now)}"
                continue
            if one.away_since is None or one.site.is_starting:
                break
            patience_s = min(max(one.away_since - began, SHORTEST_PATIENCE_S), longest_s)
            if now - one.away_since < patience_s:
                break
            cause = f"the server went away, and was not back in {duration(patience_s)}"
        else:
            raise EvalkitError(f"{cause} ({one.trouble})")
