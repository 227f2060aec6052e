"""One condition's answers, by row, field and repeat."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from evalkit.analysis.stats.agreement import Agreement, Row, among, between, most_frequent
from evalkit.store.conditions import Condition
from evalkit.task.fields import Field

Labels = Mapping[str, str | None]  # one valid answer's labels, by field
T = TypeVar("T")


@dataclass(frozen=True)
class AnswerTable:
    """The answers that one condition gave. A request that reached no model is not among them."""

    condition: Condition
    fields: Sequence[Field]  # the task's own label comes first
    answers: Mapping[str, Sequence[Labels | None]]  # by row id, then repeat; None is not valid
    # The panel's reference labels, by field and row id.
    truth: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # If set, a row's answers after so many were asked for because it differed. They show noise,
    # but are no random sample.
    planned_repeats: int | None = None
    # Takes a row's id and the number of a repeat.
    rationale: Callable[[str, int], str | None] = lambda row, repeat: None

    @cached_property
    def columns(self) -> list["Column"]:
        """A column for each field."""
        return [Column(self, of_field, self._labels_in(of_field.path)) for of_field in self.fields]

    @cached_property
    def repeats(self) -> int:
        """The most answers that any row has."""
        return max(map(len, self.answers.values()), default=0)

    def on(self, rows: Collection[str]) -> "AnswerTable":
        """Return the table of only these rows."""
        return replace(self, answers={k: given for k, given in self.answers.items() if k in rows})

    def matched_with(self, candidate: "AnswerTable") -> list[tuple["Column", "Column"]]:
        """Pair each column with the candidate's of the same name.

        The task's own label also matches the candidate's under a new name.
        """
        own = {column.field.path: column for column in self.columns}
        if all(of_field.path != self.fields[0].path for of_field in candidate.fields):
            own.setdefault(candidate.fields[0].path, self.columns[0])
        return [(own[new.field.path], new) for new in candidate.columns if new.field.path in own]

    def missing_from(self, candidate: "AnswerTable") -> list[str]:
        """Return the paths of the fields that the candidate does not give."""
        shared = {own.field.path for own, _ in self.matched_with(candidate)}
        return [of_field.path for of_field in self.fields if of_field.path not in shared]

    def _labels_in(self, path: str) -> dict[str, Row]:
        return {
            row: tuple([labels.get(path) if labels else None for labels in given])
            for row, given in self.answers.items()
        }


def by_row(answers: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    """Group answers by their row's id, keeping their order."""
    grouped = defaultdict(list)
    for row, labels in answers:
        grouped[row].append(labels)
    return dict(grouped)


@dataclass(frozen=True, eq=False)
class Column:
    """One field of an `AnswerTable`."""

    table: AnswerTable
    field: Field
    rows: Mapping[str, Row]  # by id

    @property
    def truth(self) -> Mapping[str, str]:
        """The reference labels in this field, by row id."""
        return self.table.truth.get(self.field.path, {})

    @cached_property
    def ids(self) -> list[str]:
        """The rows' ids."""
        return list(self.rows)

    @cached_property
    def usual(self) -> list[str | None]:
        """Each row's most frequent valid label, in the order of `ids`."""
        usual = {labels: most_frequent(labels) for labels in set(self.rows.values())}
        return [usual[labels] for labels in self.rows.values()]

    @cached_property
    def referenced(self) -> int:
        """The number of rows that have a reference label."""
        return len(self.rows.keys() & self.truth.keys())

    @cached_property
    def confusion(self) -> Counter[tuple[str, str | None]]:
        """The count of each pair of a reference label and an answer, over all repeats."""
        truth = self.truth
        referenced = ((truth[row], labels) for row, labels in self.rows.items() if row in truth)
        return Counter((right, label) for right, labels in referenced for label in labels)

    @property
    def repeat_agreement(self) -> Agreement | None:
        """The agreement between repeats, on the rows that have all of them."""
        whole = [labels for labels in self.rows.values() if len(labels) == self.table.repeats]
        return among(list(zip(*whole, strict=True)))

    def usual_on(self, rows: Sequence[str]) -> list[str | None]:
        """Return the most frequent valid label of each of these rows."""
        if rows == self.ids:
            return self.usual
        by_id = dict(zip(self.ids, self.usual, strict=True))
        return [by_id[row] for row in rows]

    def shared_rows(self, other: "Column") -> list[str]:
        """Return the ids of the rows that both columns have."""
        return self.ids if self.ids == other.ids else [row for row in self.ids if row in other.rows]

    def agreement_with(self, other: "Column") -> Agreement | None:
        """Return the agreement with `other` on the rows that both have, if there are any."""
        rows = self.shared_rows(other)
        return between(self.usual_on(rows), other.usual_on(rows)) if rows else None

    def rationale(self, row: str, label: str | None) -> str | None:
        """Return the rationale of the first answer that gave a row this label."""
        return None if label is None else self.table.rationale(row, self.rows[row].index(label))
