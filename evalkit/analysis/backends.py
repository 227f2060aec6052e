"""Score runs by backend, check that runs are comparable, and weight a panel to its source."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from evalkit.analysis.answers import AnswerTable
from evalkit.analysis.scoring import ItemResult, ScoredPass, expected_model
from evalkit.analysis.statistics import group_by_key
from evalkit.data.panel import LoadedPanel
from evalkit.errors import InputError
from evalkit.store.facts import Response
from evalkit.store.manifest import BackendFacts, Identity, Recording, SetupFacts, StoredFinding
from evalkit.store.passes import Pass
from evalkit.store.race import Backend, Condition, Setting
from evalkit.store.reader import StoredRun
from evalkit.task.task import count_words, looks_truncated
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant

# The end of a message that quotes a server or a model.
_QUOTED_TEXT = re.compile(
    r"(HTTP 4(?:00|13|22)):.*|(answer to item \S+ was \w+):.*|(?<=answered) with “.*", re.DOTALL
)


_RECORDED = BackendFacts(ready=True, setups={DEFAULT_VARIANT: SetupFacts()})


@dataclass(frozen=True)
class ScoredBackend:
    """One backend of one run, with its scored passes."""

    name: str
    stored_name: str
    run: StoredRun
    run_index: int
    config: Backend
    facts: BackendFacts
    model: str | None  # as its own replies name it
    setting: Setting | None
    planned: list[Condition]
    passes: list[ScoredPass]  # in the order they were measured

    @property
    def simulated(self) -> bool:
        """Whether the backend is a simulator."""
        return bool(self.facts.identity and self.facts.identity.simulated)

    @property
    def recording(self) -> Recording | None:
        """The file that its answers came from, if they were made elsewhere."""
        return self.run.manifest.recordings.get(self.stored_name)

    @property
    def repeats(self) -> int:
        """How many passes each of its conditions is to have."""
        return self.run.manifest.repeats_of(self.stored_name)

    @property
    def engine(self) -> str | None:
        """The server's engine, if it was identified."""
        return self.facts.identity.engine if self.facts.identity else None

    @property
    def problems(self) -> list[StoredFinding]:
        """The problems recorded outside its passes, cut where they might quote a private row."""
        if not self.run.has_private_rows:
            return self.facts.problems
        return [
            replace(p, message=_QUOTED_TEXT.sub(r"\1\2", p.message)) for p in self.facts.problems
        ]

    @cached_property
    def conditions(self) -> dict[Condition, list[ScoredPass]]:
        """The passes of each measured condition, ordered by variant and then by load."""
        variants = list(self.run.variants)
        grouped = group_by_key((scored.condition, scored) for scored in self.passes)
        order = sorted(grouped, key=lambda key: (variants.index(key.variant), key.load))
        return {condition: grouped[condition] for condition in order}

    @property
    def ways_to_label(self) -> list[Condition]:
        """The measured conditions, without those that are only a test."""
        variants = ((key, passes[0].variant) for key, passes in self.conditions.items())
        return [
            key for key, one in variants if not (isinstance(one, TaskVariant) and one.is_a_test)
        ]

    def searched(self, condition: Condition) -> bool:
        """Return whether the load levels of the condition's setup were found by a search."""
        return self.facts.setups[condition.variant].search is not None

    def finished(self, condition: Condition) -> int:
        """Count the condition's passes during which the server was available."""
        return sum(
            not scored.facts.end.server_away for scored in self.conditions.get(condition, ())
        )

    @cached_property
    def tables(self) -> dict[Condition, AnswerTable]:
        """The answers of each condition. A decode run has none."""
        return {
            key: self.table_of(key, [result for scored in passes for result in scored.results])
            for key, passes in self.conditions.items()
            if self.run.panel
        }

    def table_of(self, condition: Condition, results: Iterable[ItemResult]) -> AnswerTable:
        """Return some of a condition's results as a table."""
        variant = self.conditions[condition][0].variant
        assert self.run.panel and isinstance(variant, TaskVariant)
        asked = [result for result in results if not result.response.reached_no_model]
        responses = cache(partial(group_by_key, ((result.id, result.response) for result in asked)))
        return AnswerTable(
            condition,
            variant.fields,
            group_by_key((result.id, result.parsed.labels or None) for result in asked),
            self.run.panel.references_for(variant.fields, self.run.variants.values()),
            rationale=lambda row, repeat: variant.rationale(responses()[row][repeat]),
        )

    @cached_property
    def plain_passes(self) -> list[ScoredPass]:
        """The passes of the default variant, whose requests are the same on every backend."""
        return [
            scored
            for scored in self.passes
            if not self.run.panel or scored.condition.variant == DEFAULT_VARIANT
        ]

    @cached_property
    def prompt_counts(self) -> dict[str, int]:
        """The tokens that the server counted for each item."""
        by_item = group_by_key(
            (response.items[0], response.prompt_tokens)
            for response in self.answers()
            if response.prompt_tokens
        )
        return {item: max(counts) for item, counts in by_item.items()}

    @cached_property
    def counts_only_fresh_tokens(self) -> bool:
        """Whether prompt token counts leave out cached tokens, as in some versions of Ollama."""
        panel = self.run.panel
        if self.engine != "ollama" or not panel:
            return False
        rubric_words = count_words(panel.variant.task.rubric)
        prompts = panel.variant.prompts
        return any(
            looks_truncated(
                response.prompt_tokens,
                rubric_words + count_words(prompts.get(response.items[0], "")),
            )
            for response in self.answers()
            if response.prompt_tokens
        )

    def answers(self) -> Iterator[Response]:
        """Yield the whole answers to the panel's own unmarked prompts."""
        for scored in self.plain_passes:
            yield from (response for response in scored.scored if not response.failure)


def tables_by_condition(backends: Iterable[ScoredBackend]) -> dict[Condition, AnswerTable]:
    """Merge the backends' tables into one mapping."""
    return {key: table for backend in backends for key, table in backend.tables.items()}


def require_a_race(run: StoredRun) -> None:
    """Raise `InputError` if the run is a tune."""
    if run.manifest.tune:
        raise InputError(f"{run.folder} is a tune: report it alone, or as the start of a --history")


def require_distinct(runs: Sequence[StoredRun]) -> None:
    """Raise `InputError` if a folder is among the runs twice."""
    if len({run.folder.resolve() for run in runs}) < len(runs):
        raise InputError("a run is named twice")


def require_same_items(runs: Sequence[StoredRun]) -> None:
    """Raise `InputError` unless the runs are races on the same items, or all decode runs."""
    if len(runs) > 1:
        for run in runs:
            require_a_race(run)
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
    """Score every backend of the runs. A name that recurs gets its run's name as a suffix."""
    stored_names = [[*run.manifest.recordings, *run.manifest.backends] for run in runs]
    uses = Counter(chain(*stored_names))
    distinct_names = len({run.name for run in runs}) == len(runs)
    backends = []
    for index, run in enumerate(runs):
        tag = run.name if distinct_names else f"run {index + 1}"
        for stored_name in stored_names[index]:
            name = stored_name
            if uses[stored_name] > 1:
                name += f" ({tag})"
            backends.append(_score_backend(run, index, stored_name, name))
    return backends


def _score_backend(run: StoredRun, run_index: int, stored_name: str, name: str) -> ScoredBackend:
    """Score the passes of the backend stored as `stored_name`, and report it as `name`."""
    manifest = run.manifest
    recording = manifest.recordings.get(stored_name)
    padded = manifest.race.method == "steady" and not manifest.race.rate and not recording
    config = manifest.race.backends.get(stored_name, Backend(url=""))
    facts = manifest.backends.get(stored_name, _RECORDED)
    planned = manifest.conditions_of(stored_name)
    setting = manifest.settings.get(stored_name)
    if setting:
        setting = Setting(setting.backend + name.removeprefix(stored_name), setting.values)
    passes = [stored for stored in run.passes if stored.start.condition.backend == stored_name]
    served = {stored.start.condition for stored in passes if not stored.end.server_away}
    # A pass that met no server is shown only where its condition has nothing better.
    passes = [
        stored
        for stored in passes
        if not stored.end.server_away or stored.start.condition not in served
    ]
    replies = (response for stored in passes for response in stored.in_order())
    asked_for = facts.identity.model if facts.identity else None
    model = expected_model(asked_for, replies)
    variants = {
        key: run.variants[key].constrained(setup.form) for key, setup in facts.setups.items()
    }

    if recording:
        assert run.panel
        planned = [Condition.recorded(name)]
        variants[DEFAULT_VARIANT] = run.panel.variant.for_recorded(
            has_replies=recording.has_replies
        )
        facts = replace(
            facts, identity=Identity(engine="recorded", model=model or recording.source)
        )

    def scored(stored: Pass) -> ScoredPass:
        condition = stored.start.condition.on(name)
        return ScoredPass(
            condition, variants[condition.variant], stored, padded, len(config.urls), model
        )

    return ScoredBackend(
        name=name,
        stored_name=stored_name,
        run=run,
        run_index=run_index,
        config=config,
        facts=facts,
        model=model,
        setting=setting,
        planned=[condition.on(name) for condition in planned],
        passes=[scored(stored) for stored in passes],
    )


class Mix(NamedTuple):
    """The weight of each item of a panel, and how much of the source no item represents."""

    weights: list[float]  # how many of the source's rows each item stands for, in order of id
    left_out: float  # the share of rows that no item is like
    largest_absent: int  # the rows of the largest label and stratum that has no item

    @property
    def distance(self) -> float:
        """The share of the panel that would have to change for it to have the source's mix."""
        total = sum(self.weights)
        items = len(self.weights)
        return sum(abs(weight / total - 1 / items) for weight in self.weights) / 2


def source_mix(panel: LoadedPanel | None) -> Mix | None:
    """Return the weight of each item, or None if the panel does not record its source's counts."""
    assert panel
    source = {(cell.label, cell.stratum): cell.rows for cell in panel.origin.source_cells}
    cells = [panel.origin.cell_of(item) for item in sorted(panel.items, key=lambda item: item.id)]
    drawn = Counter(cells)
    if not drawn.keys() <= source.keys():
        return None
    absent = [rows for cell, rows in source.items() if cell not in drawn]
    weights = [source[cell] / drawn[cell] for cell in cells]
    return Mix(weights, sum(absent) / sum(source.values()), max(absent, default=0))


def effective_rows(weights: Sequence[float], largest_absent: float = 0) -> float:
    """Return the effective sample size: how many random source rows the weighted items equal.

    With n_k items of a group that is a share w_k of the source, that is min(n_k / w_k). A group
    without an item counts as having one, so that a large one prevents a bound.
    """
    return max(round(math.fsum(weights) / max(largest_absent, *weights), 6), 1.0)
