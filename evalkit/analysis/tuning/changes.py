"""The rows to which a tune's setups gave other labels than the baseline did."""

from collections.abc import Iterator

import msgspec

from evalkit.analysis.figures.accuracy import NO_LABEL
from evalkit.analysis.tuning.evidence import Evidence, Labels
from evalkit.analysis.tuning.verdict import TriedSetup
from evalkit.store.conditions import Condition
from evalkit.store.reader import StoredRun


class ChangedRow(msgspec.Struct, kw_only=True):
    """One row's labels from the baseline and from another setup. Field names are JSON keys."""

    condition: Condition
    id: str
    text: str | None  # None for a row of a private queue
    reference: str | None
    before: str
    after: str
    baseline_varies: bool  # it gave the row another label when it was asked again


def changed_rows(run: StoredRun, evidence: Evidence, setup: TriedSetup) -> Iterator[ChangedRow]:
    """Yield the rows that differ in the trials behind a setup's share of changed labels."""
    assert run.panel
    items, condition = {item.id: item for item in run.panel.items}, setup.condition
    fresh = evidence.of(condition, "confirm")
    trials = [*(fresh or evidence.alike(condition, "search")), *evidence.of(condition, "panel")]
    for row, before, again, after in evidence.differences(trials):
        yield ChangedRow(
            condition=condition,
            id=row,
            text=None if row in run.private_ids else items[row].text,
            reference=run.panel.references.get(row),
            before=_as_text(before),
            after=_as_text(after),
            baseline_varies=again is not None and again != before,
        )


def _as_text(labels: Labels | None) -> str:
    """Return an answer's label, or its labels by field where it has several."""
    if not labels or len(labels) == 1:
        return next(iter((labels or {}).values()), None) or NO_LABEL
    return ", ".join(f"{field}: {label or NO_LABEL}" for field, label in labels.items())
