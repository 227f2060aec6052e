"""One side of a gate's comparison: the answers and rates of a race, a tune or a panel."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.columns import Column, columns_of
from evalkit.analysis.scoring.passes import ItemResult, ScoredPass
from evalkit.analysis.stats.agreement import Row
from evalkit.analysis.tuning.answers import first_answers
from evalkit.analysis.tuning.evidence import Labels
from evalkit.data.panel import LoadedPanel
from evalkit.store.conditions import Condition
from evalkit.task.variant import TaskVariant


@dataclass(frozen=True)
class Side:
    """The labels and rates of one condition, in the baseline or in the candidate."""

    condition: Condition
    columns: Sequence[Column]
    results: Sequence[Sequence[ItemResult]] = ()  # by pass; a panel's references have none
    passes: Sequence[ScoredPass] = ()  # that gave the results
    rates: Mapping[int, float] = field(default_factory=dict)  # of those that can be compared
    # A tune has one pass. For each item, a further answer that shows the server's noise, if any.
    others: Sequence[Labels | None] = ()

    @classmethod
    def of(cls, backend: ScoredBackend, condition: Condition) -> "Side":
        """Return the side for one of a race's conditions."""
        passes = backend.conditions[condition]
        results = [scored.results for scored in passes]
        return cls(condition, backend.columns[condition], results, passes).timed_without(())

    @classmethod
    def of_a_tune(
        cls,
        backend: ScoredBackend,
        condition: Condition,
        panel: LoadedPanel,
        others: Mapping[str, Labels | None],
    ) -> "Side":
        """Return a tune's first answers to a panel's items as one pass, with its trials' rates."""
        answers, trials = first_answers(backend, condition), backend.conditions[condition]
        results = [[answers[key] for key in sorted(item.id for item in panel.items)]]
        fresh = [
            scored
            for scored in trials
            if scored.facts.start.stage in ("confirm", "timing")
            and scored.facts.start.timing != "none"
        ]
        columns = columns_of(panel, trials[0].variant, results)
        further = [others.get(result.id) for result in results[0]] if others else []
        side = cls(condition, columns, results, fresh or trials, others=further)
        assert backend.run.manifest.tune
        return side.timed_without(backend.run.manifest.tune.long_rows) if fresh else side

    @classmethod
    def of_references(cls, panel: LoadedPanel, condition: Condition) -> "Side":
        """Return a panel's reference labels as one pass, for the fields that have them."""
        fields, ids = panel.variant.fields, sorted(item.id for item in panel.items)
        by_field = panel.references_for(fields)
        labels = {
            of_field: [by_field[of_field.path].get(key) for key in ids]
            for of_field in fields
            if of_field.path in by_field
        }
        return cls(condition, [Column(key, [values], values) for key, values in labels.items()])

    def timed_without(self, rows: Collection[str]) -> "Side":
        """Return the side with the rate of each pass, leaving out the time of some rows."""
        rates = (scored.valid_rate_without(rows) for scored in self.passes)
        return replace(self, rates=dict(enumerate(rates)))

    def on(self, panel: LoadedPanel) -> "Side":
        """Return the side for a part of its items. Its rates are for all, so they are dropped."""
        ids = {item.id for item in panel.items}
        if len(ids) == len(self.results[0]):
            return self
        results = [[result for result in of_pass if result.id in ids] for of_pass in self.results]
        columns = columns_of(panel, self.passes[0].variant, results)
        return Side(self.condition, columns, results, self.passes)

    def rows_with_others(self, column: Column, candidate: Column) -> list[Row]:
        """Return a column's rows, with the further answer where the candidate ever differs.

        On other rows, a steady difference between the tune's two setups would offset real change.
        """

        def label_in(labels: Labels) -> str | None:
            # A task's own label that was renamed is still the same field.
            is_first = column is self.columns[0]
            return next(iter(labels.values())) if is_first else labels.get(column.field.path)

        return [
            (*row, label_in(other)) if other and None not in row and set(now) != set(row) else row
            for row, now, other in zip(column.rows, candidate.rows, self.others, strict=True)
        ]

    def validity(self) -> list[Row]:
        """Return each item's answers, with None for invalid ones. References are all valid."""
        rows = self.columns[0].rows
        return rows if self.results else [("given",)] * len(rows)

    def rationale(self, index: int, row: Row, label: str | None) -> str | None:
        """Return the rationale from the first pass that gave item `index` this label."""
        if label is None or not self.results:
            return None
        variant = self.passes[0].variant
        assert isinstance(variant, TaskVariant)
        return variant.rationale(self.results[row.index(label)][index].response)
