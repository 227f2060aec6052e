"""One field's labels in one condition, item by item in order of id."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.stats.agreement import Agreement, Row, among, between, most_frequent
from evalkit.data.panel import LoadedPanel
from evalkit.task.fields import Field
from evalkit.task.variant import TaskVariant


@dataclass(frozen=True)
class Column:
    field: Field
    passes: list[list[str | None]]
    references: list[str | None]
    unasked: frozenset[tuple[int, int]] = frozenset()  # by pass and item: no model saw it

    @cached_property
    def never_asked(self) -> set[int]:
        times = Counter(item for _, item in self.unasked)
        return {item for item, count in times.items() if count == len(self.passes)}

    @cached_property
    def _judged(self) -> list[str | None]:
        """The references of the items that a model saw."""
        return [None if n in self.never_asked else one for n, one in enumerate(self.references)]

    @cached_property
    def rows(self) -> list[Row]:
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
        return (
            self.passes[0] if len(self.passes) == 1 else [most_frequent(row) for row in self.rows]
        )

    @cached_property
    def referenced(self) -> int:
        return len(self._judged) - self._judged.count(None)

    @cached_property
    def table(self) -> Counter[tuple[str, str | None]]:
        """How often each reference met each answer."""
        pairs = (
            pair
            for number, labels in enumerate(self.passes)
            for item, pair in enumerate(zip(self.references, labels, strict=True))
            if not self.unasked or (number, item) not in self.unasked
        )
        return Counter((truth, label) for truth, label in pairs if truth is not None)

    @cached_property
    def accuracy(self) -> float:
        return (
            sum(n for (truth, label), n in self.table.items() if truth == label)
            / self.table.total()
        )

    def gains_and_losses(self, other: "Column") -> tuple[int, int]:
        """The items that only this one gets right, and those that only the other does."""
        verdicts = Counter(
            (ours == truth, theirs == their_truth)
            for n, (ours, truth, theirs, their_truth) in enumerate(
                zip(self.usual, self._judged, other.usual, other._judged, strict=True)
            )
            if truth is not None and n not in other.never_asked
        )
        return verdicts[True, False], verdicts[False, True]

    def agreement_with(self, other: "Column") -> Agreement | None:
        """On the items that a model saw on both sides."""
        if not (left_out := self.never_asked | other.never_asked):
            return between(self.usual, other.usual)
        kept = [n for n in range(len(self.usual)) if n not in left_out]
        ours, theirs = ([one.usual[n] for n in kept] for one in (self, other))
        return between(ours, theirs) if kept else None

    @property
    def repeat_agreement(self) -> Agreement | None:
        """On the items that a model saw every time."""
        left_out = {item for _, item in self.unasked}
        kept = [[one for n, one in enumerate(own) if n not in left_out] for own in self.passes]
        return among(kept) if kept[0] else None


def columns_of(panel: LoadedPanel, passes: Sequence[ScoredPass]) -> list[Column]:
    variant = passes[0].variant
    assert isinstance(variant, TaskVariant)
    references = panel.references_for(variant.fields)
    unasked = frozenset(
        (number, item)
        for number, one in enumerate(passes)
        for item, result in enumerate(one.results)
        if result.response.reached_no_model
    )
    return [
        Column(
            field,
            [[result.parsed.labels.get(field.path) for result in one.results] for one in passes],
            [references.get(field.path, {}).get(result.id) for result in passes[0].results],
            unasked,
        )
        for field in variant.fields
    ]


def matching_fields(
    ours: Sequence[Column], theirs: Sequence[Column]
) -> Iterator[tuple[Column, Column]]:
    """The fields that both have. A task's own label that was renamed is still the same field."""
    by_path = {one.field.path: one for one in theirs}
    if all(one.field.path != theirs[0].field.path for one in ours):
        by_path.setdefault(ours[0].field.path, theirs[0])
    yield from ((one, by_path[one.field.path]) for one in ours if one.field.path in by_path)


def lacking(ours: Sequence[Column], theirs: Sequence[Column]) -> list[Column]:
    """Their fields that we do not have."""
    shared = {twin.field.path for _, twin in matching_fields(ours, theirs)}
    return [one for one in theirs if one.field.path not in shared]
