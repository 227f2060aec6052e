"""A changed row as a race, a gate and a tune each show it. Field names and keys are JSON keys."""

from typing import Any

import msgspec

from evalkit.analysis.comparison.answers import Labels
from evalkit.analysis.comparison.changed_rows import ChangedRow
from evalkit.analysis.figures.accuracy import NO_LABEL
from evalkit.analysis.stats.agreement import Row
from evalkit.analysis.words import short_name
from evalkit.store.conditions import Condition


class GivenLabel(msgspec.Struct, kw_only=True):
    """One of the labels that an item got in a race, and the conditions that gave it."""

    label: str
    rationale: str = ""
    rationale_from: Condition | None = None
    conditions: list[Condition] = []
    only_sometimes: list[Condition] = []  # those that also gave another label


def given_labels(row: ChangedRow) -> list[GivenLabel]:
    """Group a row's sides by the valid labels that they gave."""
    by_label: dict[str, GivenLabel] = {}
    for column, labels in zip(row.columns, row.labels, strict=True):
        condition = column.table.condition
        valid = [label for label in dict.fromkeys(labels) if label is not None]
        for label in valid:
            given = by_label.setdefault(label, GivenLabel(label=label))
            given.conditions.append(condition)
            if len(valid) > 1:
                given.only_sometimes.append(condition)
            if not given.rationale and (rationale := row.rationale(column, label)):
                given.rationale = rationale
                given.rationale_from = condition
    return list(by_label.values())


def unanswered(row: ChangedRow) -> list[Condition]:
    """Return the conditions that gave a row no valid answer."""
    sides = zip(row.columns, row.labels, strict=True)
    return [column.table.condition for column, labels in sides if set(labels) <= {None}]


def spelled_out(labels: Row) -> list[str]:
    """Return a side's label in each repeat, with words for an invalid answer."""
    return [NO_LABEL if label is None else label for label in labels]


def race_keys(row: ChangedRow) -> dict[str, Any]:
    """Return a row with the labels of all of a race's conditions."""
    return _item_keys(row) | {
        "field": row.columns[0].field.path,
        "steady": row.is_steady,
        "answers": [
            {
                "label": given.label,
                "rationale": given.rationale,
                "rationale_from": given.rationale_from and short_name(given.rationale_from),
                "conditions": list(map(short_name, given.conditions)),
                "only_sometimes": list(map(short_name, given.only_sometimes)),
            }
            for given in given_labels(row)
        ],
        "unanswered": unanswered(row),
    }


def gate_keys(row: ChangedRow) -> dict[str, Any]:
    """Return a row with one field's label in each pass, before and after."""
    before, after = map(spelled_out, row.labels)
    rationales = list(map(row.rationale, row.columns, row.usual_labels))
    return _item_keys(row) | {
        "condition": row.candidate,
        "field": row.field,
        "steady": row.is_steady,
        "before": before,
        "after": after,
        "before_rationale": rationales[0],
        "after_rationale": rationales[1],
    }


def tune_keys(row: ChangedRow) -> dict[str, Any]:
    """Return a row with each side's first answer, in all of its fields."""
    (before, *again), (after,) = (column.table.answers[row.id] for column in row.columns)
    return _item_keys(row) | {
        "condition": row.candidate,
        "before": _as_text(before),
        "after": _as_text(after),
        "baseline_varies": any(labels and labels != before for labels in again),
    }


def _item_keys(row: ChangedRow) -> dict[str, Any]:
    return {"id": row.id, "text": row.text, "reference": row.reference_label}


def _as_text(labels: Labels | None) -> str:
    """Return an answer's label, or its labels by field where it has several."""
    if not labels or len(labels) == 1:
        return next(iter((labels or {}).values()), None) or NO_LABEL
    return ", ".join(f"{field}: {label or NO_LABEL}" for field, label in labels.items())
