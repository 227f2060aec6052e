"""One field's labels in one condition, item by item in order of id."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from evalkit.analysis.scoring.passes import ItemResult
from evalkit.analysis.stats.agreement import Agreement, Row, among, between, most_frequent
from evalkit.data.panel import LoadedPanel
from evalkit.task.fields import Field
from evalkit.task.variant import TaskVariant, Variant


@dataclass(frozen=True)
class Column:
    """One field's labels in each pass of a condition, with the items' reference labels."""

    field: Field
    passes: list[list[str | None]]
    references: list[str | None]
    unasked: frozenset[tuple[int, int]] = frozenset()  # by pass and item: no model saw it

    @cached_property
    def never_asked(self) -> set[int]:
        """The indices of the items that reached no model in any pass."""
        times = Counter(item for _, item in self.unasked)
        return {item for item, count in times.items() if count == len(self.passes)}

    @cached_property
    def _asked_references(self) -> list[str | None]:
        """The references of the items that a model saw."""
        return [None if n in self.never_asked else truth for n, truth in enumerate(self.references)]

    @cached_property
    def rows(self) -> list[Row]:
        """Each item's labels in all passes."""
        return list(zip(*self.passes, strict=True))

    @cached_property
    def asked_rows(self) -> list[Row]:
        """Each item's labels in the passes in which a model saw it."""
        if not self.unasked:
            return self.rows
        return [
            tuple(label for number, label in enumerate(row) if (number, item) not in self.unasked)
            for item, row in enumerate(self.rows)
        ]

    @cached_property
    def usual(self) -> list[str | None]:
        """Each item's most frequent valid label."""
        return (
            self.passes[0] if len(self.passes) == 1 else [most_frequent(row) for row in self.rows]
        )

    @cached_property
    def referenced(self) -> int:
        """The number of items that have a reference label and reached a model."""
        return len(self._asked_references) - self._asked_references.count(None)

    @cached_property
    def table(self) -> Counter[tuple[str, str | None]]:
        """The count of each pair of reference and answer, over all passes."""
        pairs = (
            pair
            for number, labels in enumerate(self.passes)
            for item, pair in enumerate(zip(self.references, labels, strict=True))
            if not self.unasked or (number, item) not in self.unasked
        )
        return Counter((truth, label) for truth, label in pairs if truth is not None)

    def gains_and_losses(self, other: "Column") -> tuple[int, int, int]:
        """Count the items that only this column gets right, only `other` does, and both saw."""
        verdicts = Counter(
            (label == truth, other_label == other_truth)
            for n, (label, truth, other_label, other_truth) in enumerate(
                zip(
                    self.usual,
                    self._asked_references,
                    other.usual,
                    other._asked_references,
                    strict=True,
                )
            )
            if truth is not None and n not in other.never_asked
        )
        return verdicts[True, False], verdicts[False, True], verdicts.total()

    def agreement_with(self, other: "Column") -> Agreement | None:
        """Return the agreement with `other`, on the items that reached a model on both sides."""
        if not (left_out := self.never_asked | other.never_asked):
            return between(self.usual, other.usual)
        kept = [n for n in range(len(self.usual)) if n not in left_out]
        labels, other_labels = ([column.usual[n] for n in kept] for column in (self, other))
        return between(labels, other_labels) if kept else None

    @property
    def repeat_agreement(self) -> Agreement | None:
        """The agreement between passes, on the items that reached a model in every pass."""
        left_out = {item for _, item in self.unasked}
        kept = [
            [label for n, label in enumerate(labels) if n not in left_out] for labels in self.passes
        ]
        return among(kept) if kept[0] else None


def columns_of(
    panel: LoadedPanel, variant: Variant, passes: Sequence[Sequence[ItemResult]]
) -> list[Column]:
    """Return a column for each label field, from each pass's results for the same items."""
    assert isinstance(variant, TaskVariant)
    references = panel.references_for(variant.fields)
    unasked = frozenset(
        (number, item)
        for number, results in enumerate(passes)
        for item, result in enumerate(results)
        if result.response.reached_no_model
    )
    return [
        Column(
            field,
            [[result.parsed.labels.get(field.path) for result in results] for results in passes],
            [references.get(field.path, {}).get(result.id) for result in passes[0]],
            unasked,
        )
        for field in variant.fields
    ]


def matching_fields(
    columns: Sequence[Column], others: Sequence[Column]
) -> Iterator[tuple[Column, Column]]:
    """Yield the pairs of columns for the same field. A renamed first field still matches."""
    by_path = {column.field.path: column for column in others}
    if all(column.field.path != others[0].field.path for column in columns):
        by_path.setdefault(columns[0].field.path, others[0])
    yield from (
        (column, by_path[column.field.path]) for column in columns if column.field.path in by_path
    )


def lacking(columns: Sequence[Column], others: Sequence[Column]) -> list[Column]:
    """Return the columns of `others` whose field is not among `columns`."""
    shared = {other.field.path for _, other in matching_fields(columns, others)}
    return [other for other in others if other.field.path not in shared]
