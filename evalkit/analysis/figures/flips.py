"""The items that got more than one valid label, anywhere in a race."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from evalkit.analysis.model import Flip, GivenLabel
from evalkit.analysis.scoring.backends import ScoredBackend, columns_by_condition, items_by_id
from evalkit.analysis.scoring.columns import Column, matching_fields
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.store.conditions import Condition


def flips_by_field(backends: Sequence[ScoredBackend]) -> list[list[Flip]]:
    """Return the items with more than one label, for each field of the first condition."""
    columns = columns_by_condition(backends)
    passes = {key: scored for backend in backends for key, scored in backend.conditions.items()}
    first = next(iter(columns.values()), [])
    fields: dict[str, dict[Condition, Column]] = {column.field.path: {} for column in first}
    for condition, of_condition in columns.items():
        for column, first_column in matching_fields(of_condition, first):
            fields[first_column.field.path][condition] = column
    return [list(_flips(backends[0], by_condition, passes)) for by_condition in fields.values()]


def _flips(
    backend: ScoredBackend,
    columns: Mapping[Condition, Column],
    passes: Mapping[Condition, Sequence[ScoredPass]],
) -> Iterator[Flip]:
    """Yield each item that got more than one valid label in a field, and who gave which."""
    first = next(iter(columns.values()))
    rows = zip(*(column.rows for column in columns.values()), strict=True)
    for index, (item, row) in enumerate(zip(items_by_id(backend.run), rows, strict=False)):
        label_sets = {frozenset(labels) - {None} for labels in set(row)} - {frozenset()}
        if len(frozenset().union(*label_sets)) < 2:
            continue
        answers: dict[str, GivenLabel] = {}
        is_private = item.id in backend.run.private_ids
        for condition, labels in zip(columns, row, strict=True):
            given = [label for label in dict.fromkeys(labels) if label is not None]
            for label in given:
                if (answer := answers.get(label)) is None:
                    answer = answers[label] = GivenLabel(label=label, rationale="", conditions=[])
                answer.conditions.append(condition)
                if len(given) > 1:
                    answer.only_sometimes.append(condition)
                if not answer.rationale and not is_private:
                    answer.rationale = passes[condition][labels.index(label)].rationale(index) or ""
                    answer.rationale_from = condition if answer.rationale else None
        yield Flip(
            id=item.id,
            field=first.field.path,
            steady=any(a.isdisjoint(b) for a, b in combinations(label_sets, 2)),
            text=None if is_private else item.text,
            reference=first.references[index],
            answers=list(answers.values()),
            unanswered=[
                condition
                for condition, labels in zip(columns, row, strict=True)
                if all(label is None for label in labels)
            ],
        )
