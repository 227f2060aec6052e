"""The two sides of a gate's comparison, each with its answers and rates.

A side comes from a race, a tune or a panel's reference labels. This module also chooses the rows of
a tune that a rerun sends again.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from evalkit.analysis.answers import AnswerTable, Labels
from evalkit.analysis.backends import ScoredBackend, effective_rows, source_mix
from evalkit.analysis.fixed_sample import fewest_rows
from evalkit.analysis.scoring import ItemResult, ScoredPass
from evalkit.analysis.statistics import Row
from evalkit.data.panel import LoadedPanel, items_digest
from evalkit.store.manifest import TuneGoal
from evalkit.store.race import Condition
from evalkit.store.reader import StoredRun
from evalkit.task.variant import TaskVariant
from evalkit.verbs.tune.evidence import FRESH_STAGES

# A rerun sends this multiple of the fewest rows that can pass, so one changed label still passes.
_MIN_ROWS_FACTOR = 1.6


def first_answers(backend: ScoredBackend, condition: Condition) -> dict[str, ItemResult]:
    """Return a condition's first answer to each row, preferring the answers that confirmed it."""
    answers: dict[str, ItemResult] = {}
    for scored in _confirming_first(backend.conditions[condition]):
        for result in scored.results:
            if not result.response.reached_no_model:
                answers.setdefault(result.id, result)
    return answers


def confirming_rows(backend: ScoredBackend, condition: Condition) -> LoadedPanel:
    """Return the rows that confirmed a condition as a panel, in the order of their packs.

    Where those are too few for a gate, the other random rows that it answered are added, and then
    further rows of the tune. Those cannot be compared with the tune, but can with a later run.
    """
    run = backend.run
    passes = _confirming_first(backend.conditions[condition])
    assert run.manifest.tune
    tune = run.manifest.tune
    confirming = _rows_of_full_packs(
        scored for scored in passes if scored.facts.start.stage == "confirm"
    )
    # At a tolerance of 0 the gate is exact, and needs no more rows than a usual one.
    enough = _MIN_ROWS_FACTOR * fewest_rows(tune.aim.tolerance or TuneGoal().tolerance)
    if confirming and _effective_rows(panel := _as_panel(run, confirming)) >= enough:
        return panel
    random = (
        scored
        for scored in passes
        if scored.facts.start.stage not in ("long", "repeat")
        and (not tune.queue_rows or run.private_ids.issuperset(r.id for r in scored.results))
    )
    # A tune that stopped early may have asked only about its panel's items.
    rows = dict.fromkeys(_rows_of_full_packs(random) or _rows_of_full_packs(passes))
    assert run.panel
    for item in run.panel.items:
        is_random = item.id in run.private_ids or not tune.queue_rows
        if len(rows) < enough and item.fields and is_random:
            rows[item.id] = None
    return _as_panel(run, list(rows))


def _confirming_first(passes: Iterable[ScoredPass]) -> list[ScoredPass]:
    return sorted(passes, key=lambda scored: scored.facts.start.stage != "confirm")


def _rows_of_full_packs(passes: Iterable[ScoredPass]) -> list[str]:
    """List the rows of the full packs that reached a model, leaving out packs that repeat a row."""
    packs = [
        response.items
        for scored in passes
        for response in sorted(scored.scored, key=lambda response: response.sent_s)
        if not response.reached_no_model and _has_text_for(scored, response.items)
    ]
    size = max(map(len, packs), default=0)
    rows = dict[str, None]()
    for pack in packs:
        if len(pack) == size and rows.keys().isdisjoint(pack):
            rows |= dict.fromkeys(pack)
    return list(rows)


def _has_text_for(scored: ScoredPass, rows: Iterable[str]) -> bool:
    """Return whether the run stored the prompt of each of these rows."""
    return isinstance(scored.variant, TaskVariant) and scored.variant.prompts.keys() >= set(rows)


def _effective_rows(panel: LoadedPanel) -> float:
    """Return how many random rows of its source a panel is worth."""
    mix = source_mix(panel)
    return effective_rows(mix.weights, mix.largest_absent) if mix else len(panel.items)


def _as_panel(run: StoredRun, rows: list[str]) -> LoadedPanel:
    """Return some of a tune's rows as a panel, with an origin that describes only them."""
    assert run.panel and run.manifest.tune
    by_id = {item.id: item for item in run.panel.items}
    tune = run.manifest.tune
    items = [by_id[row] for row in rows]
    origin = msgspec.structs.replace(
        run.panel.origin,
        digest=items_digest(items),
        items=len(items),
        labels=dict(Counter(item.label for item in items if item.label is not None)),
        strata=dict(Counter(item.stratum for item in items if item.stratum is not None)),
        tuned_on="queue" if run.has_private_rows else "panel",
    )
    if tune.queue_rows:  # random rows, which need no weights
        source = tune.queue.name or origin.source
        origin = msgspec.structs.replace(origin, source=source, source_cells=[], credit=None)
    return replace(run.panel, items=items, origin=origin, drawn=True)


@dataclass(frozen=True)
class Side:
    """The labels and rates of one condition, in the baseline or in the candidate."""

    table: AnswerTable
    passes: Sequence[ScoredPass] = ()  # a panel's references have none
    rates: Mapping[int, float] = field(default_factory=dict)  # of those that can be compared
    # A tune has one pass, so these further answers, by row, are what shows its server's noise.
    second_answers: Mapping[str, Labels | None] = field(default_factory=dict)
    has_unasked_items: bool = False  # some request reached no model

    @classmethod
    def of(
        cls, backend: ScoredBackend, condition: Condition, long_rows: Collection[str] = ()
    ) -> "Side":
        """Return the side for one of a race's conditions. Its rates leave out any `long_rows`."""
        passes = backend.conditions[condition]
        is_partial = any(reply.reached_no_model for scored in passes for reply in scored.scored)
        rates = {} if backend.recording else _pass_rates(passes, long_rows)
        return cls(backend.tables[condition], passes, rates, has_unasked_items=is_partial)

    @classmethod
    def of_tune(
        cls,
        backend: ScoredBackend,
        condition: Condition,
        panel: LoadedPanel,
        second_answers: Mapping[str, Labels | None],
    ) -> "Side":
        """Return a tune's first answers to a panel's items as one pass, with its trials' rates."""
        assert backend.run.manifest.tune
        answers = first_answers(backend, condition)
        trials = backend.conditions[condition]
        fresh = [
            scored
            for scored in trials
            if scored.facts.start.stage in FRESH_STAGES and scored.facts.start.timing != "none"
        ]
        table = backend.table_of(condition, [answers[item.id] for item in panel.items])
        rates = _pass_rates(fresh, backend.run.manifest.tune.long_rows)
        return cls(table, fresh or trials, rates, second_answers)

    @classmethod
    def of_references(cls, panel: LoadedPanel, condition: Condition) -> "Side":
        """Return a panel's reference labels as one pass, for the fields that have them."""
        by_field = panel.references_for(panel.variant.fields)
        fields = [of_field for of_field in panel.variant.fields if of_field.path in by_field]
        answers = {
            item.id: [{path: labels.get(item.id) for path, labels in by_field.items()}]
            for item in panel.items
        }
        return cls(AnswerTable(condition, fields, answers))

    @property
    def condition(self) -> Condition:
        """The condition that gave the answers."""
        return self.table.condition

    @property
    def is_recorded(self) -> bool:
        """Whether its answers are from a file that `run --answers` read."""
        return bool(self.passes) and self.condition.is_recorded

    def on(self, panel: LoadedPanel) -> "Side":
        """Restrict the side to a panel's items. If that drops any, its rates no longer apply."""
        if len(panel.items) == len(self.table.answers):
            return self
        return replace(self, table=self.table.on({item.id for item in panel.items}), rates={})

    def with_second_answers(self, rows: Collection[str]) -> AnswerTable:
        """Return the table, with the second answer added to each of `rows`: those that differ.

        On other rows, a steady difference between the tune's two setups would offset real change.
        """
        answers = self.table.answers
        second = self.second_answers
        longer = {row: [*answers[row], second[row]] for row in rows if second.get(row)}
        return replace(self.table, answers={**answers, **longer}, planned_repeats=1)

    def validity_rows(self) -> list[Row]:
        """Return each item's answers, with None for invalid ones. References are all valid."""
        rows = self.table.columns[0].rows
        if not self.passes:
            return [("given",)] * len(rows)
        return [rows[row] for row in sorted(rows)]


def _pass_rates(passes: Sequence[ScoredPass], long_rows: Collection[str]) -> dict[int, float]:
    return dict(enumerate(scored.valid_rate_without(long_rows) for scored in passes))
