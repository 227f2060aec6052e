"""Runs, scored and grouped by backend and concurrency."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from evalkit.analysis.scoring.outcomes import FAILURE_OUTCOMES, Judge
from evalkit.errors import InputError
from evalkit.panel.items import Item
from evalkit.record.facts import Response
from evalkit.record.manifest import BackendFacts
from evalkit.record.race import Backend
from evalkit.record.reader import Pass, StoredRun
from evalkit.record.rules import FAILING_SHARE


def wall_s(responses: Sequence[Response]) -> float:
    ends = (response.sent_s + response.latency_s for response in responses)
    return max(ends) - min(response.sent_s for response in responses)


@dataclass
class ScoredPass:
    """The three lists run in step, in the order of the items' ids."""

    facts: Pass
    responses: list[Response]
    outcomes: list[str]
    labels: list[str | None]
    padded: bool

    @cached_property
    def answered(self) -> list[Response]:
        return [response for response in self.responses if not response.failure]

    @cached_property
    def valid(self) -> int:
        return self.outcomes.count("valid")

    @cached_property
    def failing(self) -> bool:
        """Fast failures use up the panel before any steady state exists."""
        clients = self.facts.end.clients
        items, lost = len(self.responses), len(self.responses) - len(self.answered)
        padding = sum(client.padding_sent for client in clients)
        padding_lost = sum(client.padding_failed for client in clients)
        return max(lost / items, (lost + padding_lost) / (items + padding)) > FAILING_SHARE

    @property
    def steady(self) -> bool:
        return self.padded and not self.failing

    @cached_property
    def seconds(self) -> float:
        """The time that this pass's items took; every rate is a count over it."""
        if not self.steady:
            return wall_s(self.responses)
        slot_s: defaultdict[int, float] = defaultdict(float)
        for response in self.responses:
            slot_s[response.worker] += response.slot_s
        items = Counter(response.worker for response in self.responses)
        # Worker by worker, since each has its own share of the items.
        return len(self.responses) / sum(
            (client.slots - client.stalled_slots) * items[client.worker] / slot_s[client.worker]
            for client in self.facts.end.clients
        )


@dataclass
class ScoredBackend:
    """One backend of one run."""

    name: str
    run: StoredRun
    run_index: int
    backend: Backend
    server: BackendFacts
    judge: Judge | None
    passes: list[ScoredPass] = field(default_factory=list)  # in the order they were measured

    @property
    def simulated(self) -> bool:
        return bool(self.server.identity and self.server.identity.simulated)

    @cached_property
    def conditions(self) -> dict[tuple[int, int], list[ScoredPass]]:
        """Passes by prompt length (0 for a panel) and concurrency, both rising."""
        grouped = defaultdict(list)
        for one in self.passes:
            grouped[one.facts.start.prompt_tokens or 0, one.facts.start.concurrency].append(one)
        return dict(sorted(grouped.items()))

    def at(self, concurrency: int) -> list[ScoredPass]:
        return self.conditions[0, concurrency]

    def answers(self) -> Iterator[Response]:
        for one in self.passes:
            yield from one.answered


def items_by_id(run: StoredRun) -> list[Item]:
    return sorted(run.panel.items, key=attrgetter("id")) if run.panel else []


def require_same_items(runs: Sequence[StoredRun]) -> None:
    first = runs[0]
    for run in runs[1:]:
        if run.folder.samefile(first.folder):
            continue
        if (run.panel is None) != (first.panel is None):
            raise InputError(f"of {first.folder} and {run.folder}, only one is a decode run")
        if run.manifest.items_digest != first.manifest.items_digest:
            raise InputError(
                f"{first.folder} and {run.folder} ran on different items, so they cannot be "
                "compared: race both on one frozen panel"
            )


def score(runs: Sequence[StoredRun]) -> list[ScoredBackend]:
    """Every backend of the runs. One whose name recurs is told apart by its run."""
    uses = Counter(name for run in runs for name in run.manifest.servers)
    distinct_names = len({run.name for run in runs}) == len(runs)
    entrants: list[ScoredBackend] = []
    for index, run in enumerate(runs):
        judge = Judge(run.panel) if run.panel else None
        tag = run.name if distinct_names else f"run {index + 1}"
        own = {
            name: ScoredBackend(
                f"{name} ({tag})" if uses[name] > 1 else name,
                run,
                index,
                run.manifest.race.backends[name],
                server,
                judge,
            )
            for name, server in run.manifest.servers.items()
        }
        for facts in run.passes:
            padded = run.manifest.race.method == "steady"
            own[facts.start.backend].passes.append(_score_pass(facts, judge, padded))
        entrants += own.values()
    return entrants


def _score_pass(facts: Pass, judge: Judge | None, padded: bool) -> ScoredPass:
    responses = sorted(facts.responses, key=attrgetter("id"))
    scored = ScoredPass(facts, responses, [], [], padded)
    for response in responses:
        outcome, label = (judge or _free_text)(response)
        scored.outcomes.append(outcome)
        scored.labels.append(label)
    return scored


def _free_text(response: Response) -> tuple[str, None]:
    if response.failure:
        return FAILURE_OUTCOMES[response.failure], None
    return "answered" if response.chunks or response.text else "empty", None
