"""One side of a gate's comparison: the answers and rates of a race, a tune or a panel."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from evalkit.analysis.comparison.answers import AnswerTable, Labels
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.stats.agreement import Row
from evalkit.analysis.tuning.answers import first_answers
from evalkit.analysis.tuning.status import FRESH_STAGES
from evalkit.data.panel import LoadedPanel
from evalkit.store.conditions import Condition


@dataclass(frozen=True)
class Side:
    """The labels and rates of one condition, in the baseline or in the candidate."""

    table: AnswerTable
    passes: Sequence[ScoredPass] = ()  # a panel's references have none
    rates: Mapping[int, float] = field(default_factory=dict)  # of those that can be compared
    # A tune has one pass. By row, a further answer that shows the server's noise, if any.
    others: Mapping[str, Labels | None] = field(default_factory=dict)
    has_unasked_items: bool = False  # some request reached no model

    @classmethod
    def of(
        cls, backend: ScoredBackend, condition: Condition, long_rows: Collection[str] = ()
    ) -> "Side":
        """Return the side for one of a race's conditions. Its rates leave out any `long_rows`."""
        passes = backend.conditions[condition]
        is_partial = any(reply.reached_no_model for scored in passes for reply in scored.scored)
        rates = _rates(passes, long_rows)
        return cls(backend.tables[condition], passes, rates, has_unasked_items=is_partial)

    @classmethod
    def of_a_tune(
        cls,
        backend: ScoredBackend,
        condition: Condition,
        panel: LoadedPanel,
        others: Mapping[str, Labels | None],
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
        rates = _rates(fresh, backend.run.manifest.tune.long_rows)
        return cls(table, fresh or trials, rates, others)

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

    def on(self, panel: LoadedPanel) -> "Side":
        """Return the side for a part of its items. Its rates are for all, so they are dropped."""
        if len(panel.items) == len(self.table.answers):
            return self
        return replace(self, table=self.table.on({item.id for item in panel.items}), rates={})

    def with_others_on(self, rows: Collection[str]) -> AnswerTable:
        """Return the table, with the further answer to each of the rows that differ.

        On other rows, a steady difference between the tune's two setups would offset real change.
        """
        answers = self.table.answers
        longer = {row: [*answers[row], self.others[row]] for row in rows if self.others.get(row)}
        return replace(self.table, answers={**answers, **longer}, planned_repeats=1)

    def validity(self) -> list[Row]:
        """Return each item's answers, with None for invalid ones. References are all valid."""
        rows = self.table.columns[0].rows
        return [rows[row] if self.passes else ("given",) for row in sorted(rows)]


def _rates(passes: Sequence[ScoredPass], long_rows: Collection[str]) -> dict[int, float]:
    return dict(enumerate(scored.valid_rate_without(long_rows) for scored in passes))
