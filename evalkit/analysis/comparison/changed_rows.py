"""The rows to which two or more conditions give different labels, as reports list them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from evalkit.analysis.comparison.answers import AnswerTable, Column
from evalkit.analysis.stats.agreement import Row, most_frequent
from evalkit.store.conditions import Condition
from evalkit.store.reader import StoredRun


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
        """Whether two sides never gave it the same label, so that repeats do not explain it."""
        valid = {frozenset(labels) - {None} for labels in self.labels}
        if len(frozenset().union(*valid)) < 2:  # it differs by invalid answers alone
            return frozenset() in valid
        return any(one.isdisjoint(other) for one, other in combinations(valid - {frozenset()}, 2))

    def rationale(self, column: Column, label: str | None) -> str | None:
        """Return one side's rationale for a label, unless the row is private."""
        return None if self.text is None else column.rationale(self.id, label)


def changed_rows(run: StoredRun, columns: Sequence[Column], ids: Iterable[str]) -> list[ChangedRow]:
    """Return these rows of a run, with their labels in one column of each side."""
    return [ChangedRow(row, run.public_texts.get(row), columns) for row in ids]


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
        yield from changed_rows(run, columns, sorted(row for row in counts if counts[row] > 1))
