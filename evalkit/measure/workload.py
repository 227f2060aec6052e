"""What a pass sends. A workload makes loads; the rounds, the loop and the record are shared."""

import hashlib
from typing import Protocol

from evalkit.engines.generic import Question
from evalkit.measure.load.closed_loop import Job
from evalkit.measure.preflight import classification as preflight
from evalkit.measure.servers.link import Link
from evalkit.measure.wire.transport import unique_mark
from evalkit.panel.panel import LoadedPanel
from evalkit.record.facts import PassStart
from evalkit.record.race import Race

# Without warm-ups nothing says how long a request takes; this still keeps slots out of step.
_BLIND_SPACING_S = 0.002


class Workload(Protocol):
    panel: LoadedPanel | None
    question: Question

    def unscored_prompts(self) -> list[str]:
        """Prompts for warm-ups and searches. Each is marked before it is sent."""

    def requests_in_pass(self, concurrency: int) -> int: ...

    async def prepare(self, link: Link, *, check: bool) -> None:
        """Learn what must be known of a backend. Raises Unusable if it cannot be measured."""

    def loads(self, link: Link, start: PassStart) -> list[Job]: ...


def steady_load(
    link: Link, question: Question, prompts: list[tuple[str, str]], concurrency: int
) -> Job:
    latency_s = link.latency_s or link.record.latency_s or _BLIND_SPACING_S * concurrency
    return Job(
        link.endpoint, question, prompts, concurrency, unique_mark(), concurrency > 1, latency_s
    )


class PanelWorkload:
    def __init__(self, panel: LoadedPanel, race: Race) -> None:
        self.panel: LoadedPanel | None = panel
        self.question = Question(
            panel.variant.task.rubric, panel.variant.schema.document, panel.variant.task, race.cache
        )
        self._race = race
        self._prompts = list(panel.variant.prompts.items())

    def unscored_prompts(self) -> list[str]:
        return [prompt for _, prompt in self._in_order(0)]

    def requests_in_pass(self, concurrency: int) -> int:
        return len(self._prompts)

    async def prepare(self, link: Link, *, check: bool) -> None:
        if check:
            await preflight.check_classification(link, self.question, self._prompts)
        link.record.request = preflight.example_request(link, self.question, self._prompts[0][1])

    def loads(self, link: Link, start: PassStart) -> list[Job]:
        prompts = self._in_order(start.round)
        if self._race.method == "steady":
            return [steady_load(link, self.question, prompts, start.concurrency)]
        return [Job(link.endpoint, self.question, prompts, start.concurrency, unique_mark())]

    def _in_order(self, round_number: int) -> list[tuple[str, str]]:
        """The same for every backend, and different in every round."""
        key = f"{self._race.seed}:{round_number}:"
        return sorted(
            self._prompts, key=lambda one: hashlib.sha256((key + one[0]).encode()).digest()
        )
