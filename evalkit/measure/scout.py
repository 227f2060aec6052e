"""Trying one load for a search, with marked requests that are never scored."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice

from evalkit.analysis.scoring.models import disowned, own_model
from evalkit.engines.probe import Unusable
from evalkit.errors import InputError
from evalkit.measure.load.job import Drive, Job
from evalkit.measure.passes import arrivals_of, unscored_items, warm_up
from evalkit.measure.plan import Plan
from evalkit.measure.progress import Progress
from evalkit.measure.search import Scouted
from evalkit.measure.servers.outage import Presence
from evalkit.measure.servers.turn import Turn
from evalkit.open_files import allow_connections
from evalkit.record.conditions import Load, Setup
from evalkit.record.facts import PADDING, Response, SearchStart

Record = Callable[[Response | SearchStart], None]


@dataclass
class Scout:
    plan: Plan
    turn: Turn
    record: Record
    progress: Progress
    presence: Presence
    setup: Setup
    drive: Drive
    model: str | None = None  # as replies to the search name it

    def started_for(self, load: Load) -> Load:
        """A search for a rate keeps one server throughout."""
        return self.plan.arrivals_on(self.setup.backend, 1) if self.plan.race.rate else load

    async def try_load(self, load: Load, count: int) -> Scouted:
        plan, scouted, start = self.plan, Scouted(), self.started_for(load)
        self.progress.say(f"Searching {self.setup.under(load)}")
        self.record(SearchStart(self.setup.under(load)))
        record = self.presence.watching(self.record)

        def emit(response: Response) -> None:
            record(response)
            self.model = self.model or own_model(None, [response])
            response = disowned(response, self.model)
            if response.role == "search":
                scouted.own.append(response)
            elif response.role in PADDING:
                scouted.padding.append(response)

        with suppress(Unusable, InputError):  # too high for the server, or for this machine
            allow_connections(load.concurrency)
            server = await self.turn.server_for(start)
            latency_s = await warm_up(plan, self.turn, self.setup.under(start), emit)
            items = unscored_items(plan, self.turn.variant(self.setup.variant))
            requests = [request.marked() for request in islice(cycle(items), count)]
            arrivals = arrivals_of(plan, load, latency_s, "search")
            job = Job(server.endpoint, requests, load, "search", latency_s, arrivals)
            scouted.replicas, scouted.clients = (
                len(server.endpoint.urls),
                await self.drive(job, emit),
            )
        return scouted
