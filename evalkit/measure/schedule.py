"""The order of a race's passes, and how long they will take."""

from typing import NamedTuple

from evalkit.measure.workload import Workload
from evalkit.record.facts import PassStart
from evalkit.record.manifest import Manifest


class Step(NamedTuple):
    backend: str
    concurrency: int
    prompt_tokens: int | None
    round: int

    @classmethod
    def of(cls, start: PassStart) -> "Step":
        return cls(start.backend, start.concurrency, start.prompt_tokens, start.round)


def schedule(manifest: Manifest) -> list[Step]:
    """Backends take turns, in reverse order every other round, so that drift favours none."""
    ready = [name for name, server in manifest.servers.items() if server.ready]
    return [
        Step(name, level, length, number)
        for number in range(1, manifest.race.repeats + 1)
        for name in (ready if number % 2 else reversed(ready))
        for level in manifest.servers[name].levels
        for length in manifest.servers[name].prompt_lengths
    ]


def likely_duration(manifest: Manifest, workload: Workload) -> tuple[float, float] | None:
    """Seconds for the race, if every server batches perfectly and if every one queues."""
    race, shortest, longest = manifest.race, 0.0, 0.0
    steps = schedule(manifest)
    for step in steps:
        latency_s = manifest.servers[step.backend].latency_s
        if latency_s is None:
            return None
        requests = workload.requests_in_pass(step.concurrency)
        if race.method == "steady" and step.concurrency > 1:
            requests += 2 * step.concurrency
        shortest += latency_s * max(requests / step.concurrency, 1)
        longest += latency_s * requests
    for name in {step.backend for step in steps}:
        server = manifest.servers[name]
        each_round_s = race.warmup * (server.latency_s or 0) + max(server.startups_s, default=0)
        shortest += race.repeats * each_round_s
        longest += race.repeats * each_round_s
    return shortest, longest


class PassTimes:
    """Expects a pass to take as long as the most similar one so far."""

    def __init__(self, manifest: Manifest, workload: Workload) -> None:
        self._manifest = manifest
        self._workload = workload
        self._took_s: dict[Step, float] = {}

    def learn(self, step: Step, took_s: float) -> None:
        self._took_s[step._replace(round=0)] = took_s

    def pass_s(self, step: Step) -> float | None:
        if seen := [one for one in self._took_s if one.backend == step.backend]:
            nearest = min(
                seen,
                key=lambda one: (
                    one.prompt_tokens != step.prompt_tokens,
                    abs(one.concurrency - step.concurrency),
                ),
            )
            return self._took_s[nearest]
        if latency_s := self._manifest.servers[step.backend].latency_s:
            return latency_s * self._workload.requests_in_pass(step.concurrency)
        return max(self._took_s.values(), default=None)

    def total_s(self, steps: list[Step]) -> float | None:
        guesses = [self.pass_s(step) for step in steps]
        return None if None in guesses else sum(filter(None, guesses))
