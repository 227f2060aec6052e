"""The check of a model's identity: its false alarms, its power and its cost, by simulation.

Each job is checked twice, as a resumed one is. No control on its latest answers is counted, which
could only spare a false alarm.
"""

import asyncio
import random
import sys
from types import SimpleNamespace

from evalkit.servers.model_check import KnownAnswer, KnownAnswers, ModelEvidence, ask_again


class _Server:
    """Stands in for a `Requester` and a variant."""

    replicas = (0,)

    def __init__(self, noise: float, draw: random.Random) -> None:
        self._noise, self._draw = noise, draw
        self.changed, self.requests = 0.0, 0
        self.sender = self
        self.task = SimpleNamespace(temperature=0)

    def labels(self, row: str) -> dict[str, str]:
        step = self._draw.choice((1, 2)) if self._draw.random() < self._noise else 0
        return {"label": "abc"[(int(1e6 * float(row)) + step + (float(row) < self.changed)) % 3]}

    async def send_within_limits(self, request: str, role: str, replica: int) -> tuple[str, str]:
        self.requests += 1
        return request, request

    def read(self, row: str) -> list[SimpleNamespace]:
        return [SimpleNamespace(labels=self.labels(row))]


async def _job(noise: float, changed: float, checks: int, draw: random.Random) -> tuple[bool, int]:
    server = _Server(noise, draw)
    variant = SimpleNamespace(
        task=server.task,
        read=server.read,
        shape=SimpleNamespace(requests=lambda rows, _: list(rows)),
    )
    rows = [str(draw.random()) for _ in range(200)]
    known = KnownAnswers(KnownAnswer(row, server.labels(row), {row: row}) for row in rows)
    server.changed, evidence, most = changed, ModelEvidence.before_any_check(variant), 0
    for _ in range(checks):
        server.requests = 0
        evidence.add(await ask_again(server, variant, known.draw(), 8))
        most = max(most, server.requests)
        if evidence.has_changed:
            return True, most
    return False, most


def alarms(noise: float, changed: float, jobs: int, checks: int = 2) -> tuple[float, int]:
    """Return the share of jobs that are stopped, and the most requests of any check."""

    async def every_job() -> list[tuple[bool, int]]:
        random.seed(0)
        return [await _job(noise, changed, checks, random.Random(seed)) for seed in range(jobs)]

    stopped, requests = zip(*asyncio.run(every_job()), strict=True)
    return sum(stopped) / jobs, max(requests)


def main(jobs: int = 4000) -> None:
    print("| noise | labels changed | stopped by one check | by two | by ten | most requests |")
    for noise, changed in (
        (0, 0),
        (0.05, 0),
        (0.15, 0),
        (0, 0.1),
        (0, 0.2),
        (0, 0.335),
        (0.05, 0.335),
        (0, 0.5),
    ):
        stopped, most = zip(*(alarms(noise, changed, jobs, n) for n in (1, 2, 10)), strict=True)
        cells = " | ".join(f"{share:.1%}" for share in (noise, changed, *stopped))
        print(f"| {cells} | {max(most)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
