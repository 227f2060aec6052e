"""Tables of one condition's answers by row, field and repeat, and rows whose labels differ.

It also measures how much two sides' labels differ on one row, and how much one side's vary.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import combinations

from evalkit.analysis.statistics import (
    Agreement,
    Row,
    agreement_among,
    agreement_between,
    most_frequent,
)
from evalkit.store.race import Condition
from evalkit.store.reader import StoredRun
from evalkit.task.answers import Field

Labels = Mapping[str, str | None]  # one valid answer's labels, by field

Pairs = Mapping[str, tuple[Row, Row]]  # by row id: the reference's labels, and the candidate's


@dataclass(frozen=True)
class AnswerTable:
    """The answers that one condition gave. A request that reached no model is not among them."""

    condition: Condition
    fields: Sequence[Field]  # the task's own label comes first
    answers: Mapping[str, Sequence[Labels | None]]  # by row id, then repeat; None is not valid
    # The panel's reference labels, by field and row id.
    truth: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # If set, any answers beyond this many were requested because the row differed. They show noise,
    # but are not a random sample.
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
        """Return a table that has only these rows."""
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
        """Return each row's labels in one field, with None for an invalid answer."""
        return {
            row: tuple([labels.get(path) if labels else None for labels in given])
            for row, given in self.answers.items()
        }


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
        return agreement_among(list(zip(*whole, strict=True)))

    def usual_on(self, rows: Sequence[str]) -> list[str | None]:
        """Return the most frequent valid label of each of these rows."""
        if rows == self.ids:
            return self.usual
        by_id = dict(zip(self.ids, self.usual, strict=True))
        return [by_id[row] for row in rows]

    def shared_rows(self, other: "Column") -> list[str]:
        """Return the ids of the rows that both columns have."""
        if self.ids == other.ids:
            return self.ids
        return [row for row in self.ids if row in other.rows]

    def agreement_with(self, other: "Column") -> Agreement | None:
        """Return the agreement with `other` on the rows that both have, if there are any."""
        rows = self.shared_rows(other)
        if not rows:
            return None
        return agreement_between(self.usual_on(rows), other.usual_on(rows))

    def rationale(self, row: str, label: str | None) -> str | None:
        """Return the rationale of the first answer that gave a row this label."""
        if label is None:
            return None
        return self.table.rationale(row, self.rows[row].index(label))


@lru_cache(maxsize=65_536)
def valid_part(row: Row) -> Row:
    """Drop a row's invalid answers, unless it has no others.

    An invalid answer among valid ones is a matter of validity, and says nothing of the label.
    """
    return tuple(label for label in row if label is not None) or row


def is_answered(row: Row) -> bool:
    """Return whether any pass gave the row a valid answer."""
    return row.count(None) < len(row)


@lru_cache(maxsize=65_536)
def disagreement(first: Row, second: Row) -> float:
    """Return the share of pairs, one answer from each side, whose labels differ."""
    return sum(a != b for a in first for b in second) / (len(first) * len(second))


def noise(row: Row) -> float:
    """Return the share of pairs of one side's own answers that differ; 0 for a single answer."""
    return disagreement(row, row) * len(row) / max(len(row) - 1, 1)


@lru_cache(maxsize=65_536)
def differs(reference: Row, candidate: Row) -> bool:
    """Return whether a row's labels come in different shares on the two sides.

    Turning the reference's invalid answers into valid ones is not a difference.
    """
    valid = valid_part(reference)
    if valid[0] is None:
        return False
    # Repeating each side by the other's length gives counts that compare as shares.
    return all(
        Counter(row * len(candidate)) != Counter(candidate * len(row)) for row in (reference, valid)
    )


@dataclass(frozen=True)
class ChangedRow:
    """A row whose labels differ in one field."""

    id: str
    text: str | None  # None for a row of a private queue, which shows no rationale either
    columns: Sequence[Column]  # the field on each side. Of two sides, the reference is the first

    @property
    def candidate(self) -> Condition:
        """The last side's condition."""
        return self.columns[-1].table.condition

    @property
    def field(self) -> str:
        """The field's path, as the last side names it."""
        return self.columns[-1].field.path

    @property
    def reference_label(self) -> str | None:
        """The panel's label for the row, if it has one."""
        return self.columns[0].truth.get(self.id)

    @property
    def labels(self) -> list[Row]:
        """Each side's label in each repeat."""
        return [column.rows.get(self.id, ()) for column in self.columns]

    @property
    def usual_labels(self) -> tuple[str | None, str | None]:
        """The reference's most frequent valid label, and the candidate's most frequent answer."""
        before, after = self.labels
        return most_frequent(before), max(after, key=after.count)

    @property
    def is_steady(self) -> bool:
        """Whether two sides have no label in common, so that noise does not explain the change."""
        valid = {frozenset(labels) - {None} for labels in self.labels}
        if len(frozenset().union(*valid)) < 2:  # it differs by invalid answers alone
            return frozenset() in valid
        return any(one.isdisjoint(other) for one, other in combinations(valid - {frozenset()}, 2))

    def rationale(self, column: Column, label: str | None) -> str | None:
        """Return one side's rationale for a label, unless the row is private."""
        return None if self.text is None else column.rationale(self.id, label)


def changed_rows(run: StoredRun, columns: Sequence[Column], ids: Iterable[str]) -> list[ChangedRow]:
    """Return these rows of a run in order, with their labels in one column of each side."""
    ordered = sorted(ids, key=lambda row: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), row))
    return [ChangedRow(row, run.public_texts.get(row), columns) for row in ordered]


def rows_with_several_labels(run: StoredRun, tables: Sequence[AnswerTable]) -> Iterator[ChangedRow]:
    """Yield the rows that got more than one valid label, for each field of the first table."""
    fields = {column: list[Column]() for table in tables[:1] for column in table.columns}
    for table in tables:
        for first, column in tables[0].matched_with(table):
            fields[first].append(column)
    for columns in fields.values():
        distinct = {labelled for column in columns for labelled in column.rows.items()}
        given = {(row, label) for row, labels in distinct for label in labels}
        counts = Counter(row for row, label in given if label is not None)
        yield from changed_rows(run, columns, (row for row in counts if counts[row] > 1))
