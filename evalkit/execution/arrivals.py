"""When requests are due under an arrival rate. The schedule is made beforehand, from a seed."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from evalkit.store.race import MAX_CONCURRENCY

_LEAD_IN_SHARE, _LEAD_IN_LATENCIES = 0.25, 5
# Beyond this many in flight nothing is on time any more, and the backlog is no passing burst.
_BACKLOG_SPARE, _BACKLOG_DEADLINES, _BACKLOG_LATENCIES = 20, 3, 10


@dataclass(frozen=True)
class Arrivals:
    rate: float
    latency_s: float  # of one request alone
    deadline_s: float | None
    seed: str

    def lead_ins(self, requests: int) -> int:
        """They let the server's queue fill as it would have by then."""
        for_the_server = min(_LEAD_IN_LATENCIES * self.latency_s * self.rate, self.backlog_limit)
        return math.ceil(max(_LEAD_IN_SHARE * requests, for_the_server))

    @property
    def backlog_limit(self) -> int:
        usual_s = _BACKLOG_LATENCIES * self.latency_s
        longest_s = max(_BACKLOG_DEADLINES * (self.deadline_s or usual_s), usual_s)
        return min(_BACKLOG_SPARE + math.ceil(self.rate * longest_s), MAX_CONCURRENCY)

    def share(self, part: float, worker: int) -> "Arrivals":
        """Poisson streams that are laid together are one Poisson stream."""
        return Arrivals(self.rate * part, self.latency_s, self.deadline_s, f"{self.seed}/{worker}")

    def gaps_s(self, requests: int) -> Iterator[float]:
        """Poisson gaps, of which the first `requests` offer exactly the rate."""
        draw = random.Random(self.seed).expovariate
        gaps = [draw(1) for _ in range(requests)]
        scale = requests / sum(gaps) / self.rate
        yield from (gap * scale for gap in gaps)
        yield from (draw(self.rate) for _ in count())
