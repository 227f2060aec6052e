"""Requests to send under one load, and the parts that workers take of them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from evalkit.client.endpoint import Endpoint
from evalkit.execution.arrivals import Arrivals
from evalkit.execution.asker import Emit
from evalkit.store.conditions import Load
from evalkit.store.facts import ClientFacts, Role
from evalkit.task.request import Request, unique_mark


@dataclass(frozen=True)
class Job:
    endpoint: Endpoint
    requests: list[Request]  # in the order they are sent
    load: Load
    role: Role = "scored"
    # One request's latency, over which lead-ins are spread. Without it there is no padding.
    lead_in_s: float | None = None
    arrivals: Arrivals | None = None  # under a rate
    salt: str = field(default_factory=unique_mark)
    worker: int = 0
    workers: int = 1

    @property
    def slots(self) -> range:
        """Those of the load's slots that this worker runs."""
        total = self.workers if self.arrivals else self.load.concurrency
        return range(total * self.worker // self.workers, total * (self.worker + 1) // self.workers)

    @property
    def most_in_flight(self) -> int:
        return self.arrivals.backlog_limit if self.arrivals else len(self.slots)

    def shares(self, workers: int) -> list["Job"]:
        """Each worker's job, with requests in proportion to its slots. None is in two."""
        count = min(workers, len(self.requests))
        slots = count if self.arrivals else self.load.concurrency
        count = min(count, slots)
        spare = len(self.requests) - count  # after one for each worker
        endpoint = replace(self.endpoint, throttle=self.endpoint.throttle.share(count))
        jobs = []
        for number in range(count):
            job = replace(self, endpoint=endpoint, worker=number, workers=count)
            first = number + spare * job.slots.start // slots
            end = number + 1 + spare * job.slots.stop // slots
            part = (end - first) / len(self.requests)
            arrivals = self.arrivals and self.arrivals.share(part, number)
            jobs.append(replace(job, requests=self.requests[first:end], arrivals=arrivals))
        return jobs


# Sends a job, from this process or from workers.
Drive = Callable[[Job, Emit], Awaitable[list[ClientFacts]]]
