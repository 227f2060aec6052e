"""Trying one load for a search, with marked requests that are never scored."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice

from evalkit.analysis.scoring.models import expected_model, failed_if_foreign
from evalkit.client.engines.probe import Unusable
from evalkit.errors import InputError
from evalkit.execution.job import Drive, Job
from evalkit.execution.progress import Progress
from evalkit.open_files import allow_connections
from evalkit.servers.outage import Presence
from evalkit.servers.session import ServerSession
from evalkit.store.conditions import Load, Setup
from evalkit.store.facts import PADDING, Response, SearchStart
from evalkit.workflows.plan.plan import Plan
from evalkit.workflows.race.load_search import LoadResult
from evalkit.workflows.race.passes import unscored_items, warm_up

Record = Callable[[Response | SearchStart], None]


@dataclass
class Scout:
    plan: Plan
    turn: ServerSession
    record: Record
    progress: Progress
    presence: Presence
    setup: Setup
    drive: Drive
    model: str | None = None  # as replies to the search name it

    def started_for(self, load: Load) -> Load:
        """A search for a rate keeps one server throughout."""
        return self.plan.arrivals_on(self.setup.backend, 1) if self.plan.race.rate else load

    async def try_load(self, load: Load, count: int) -> LoadResult:
        plan, scouted, start = self.plan, LoadResult(), self.started_for(load)
        self.progress.say(f"Searching {self.setup.under(load)}")
        self.record(SearchStart(self.setup.under(load)))
        record = self.presence.watching(self.record)

        def emit(response: Response) -> None:
            record(response)
            self.model = self.model or expected_model(None, [response])
            response = failed_if_foreign(response, self.model)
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
            arrivals = plan.arrivals(load, latency_s, "search")
            job = Job(server.endpoint, requests, load, "search", latency_s, arrivals)
            scouted.replicas, scouted.clients = (
                len(server.endpoint.urls),
                await self.drive(job, emit),
            )
        return scouted
