"""A gate's result as a document."""

from collections.abc import Iterator
from typing import NamedTuple

from evalkit.analysis.gate.checks import LabelCheck
from evalkit.analysis.gate.model import Gate, Pair
from evalkit.report.columns import (
    Column,
    TextColumn,
    column_notes,
    condition_columns,
    number,
    share,
    table,
)
from evalkit.report.document import SIMULATED, Bullets, Document, Section
from evalkit.report.findings import finding_sections
from evalkit.report.items import change_sections
from evalkit.report.words.gate import difference, gate_opening


class _Row(NamedTuple):
    """A row of the table of conditions: the check of one field in one pair."""

    pair: Pair
    field: str
    check: LabelCheck


def gate_document(gate: Gate, *, brief: bool) -> Document:
    """Build the report of a gate's result; with `brief`, one that fits a screen."""
    return Document(
        title=f"evalkit gate: {gate.candidate_name} against {gate.baseline_name}",
        banners=[SIMULATED] if gate.simulated else [],
        opening=gate_opening(gate),
        sections=[*finding_sections(gate.findings, brief=brief), *gate_sections(gate, brief)],
    )


def gate_sections(gate: Gate, brief: bool) -> Iterator[Section]:
    """Yield a gate's table of conditions, its changed items and how the runs differ."""
    if gate.pairs:
        yield _conditions(gate, brief)
    yield from change_sections(gate, brief=brief)
    if gate.against in ("race", "tune") and not brief:
        differences = list(map(difference, gate.differences))
        shown = differences or ["Nothing that the servers or the tasks report."]
        yield Section("What differs between the runs", [Bullets(shown)])


def _before_and_after(before: float | None, after: float | None) -> str | None:
    """Format two shares with an arrow between them, or return None if both are unknown."""
    sides = [share(before), share(after)]
    return " → ".join(side or "?" for side in sides) if any(sides) else None


def _conditions(gate: Gate, brief: bool) -> Section:
    """Return the table of label, validity and speed checks for each pair of conditions."""
    rows = [_Row(pair, *field) for pair in gate.pairs for field in pair.label_checks.items()]
    naming = condition_columns(lambda r: r.pair.candidate)
    columns: list[Column] = [
        TextColumn("field", lambda r: r.field if len(rows) > len(gate.pairs) else None),
        TextColumn("labels", lambda r: r.check.verdict),
        ("changed", lambda r: share(r.check.effect)),
        ("at most", lambda r: share(r.check.upper_bound)),
        ("in the source", lambda r: None if brief else share(r.check.effect_in_source)),
        ("varying", lambda r: _before_and_after(r.check.baseline_noise, r.check.candidate_noise)),
        ("valid", lambda r: _before_and_after(r.pair.validity.baseline, r.pair.validity.candidate)),
        (
            "speed",
            lambda r: (
                r.pair.speed and f"{number(r.pair.speed.ratio) or '?'} {r.pair.speed.verdict}"
            ),
        ),
    ]
    shown = table(rows, naming, columns)
    notes = {
        "varying": "Varying labels differ between one run's own passes, and are no change.",
        "in the source": "In the source is the change, weighted to the mix of the panel's source.",
        "valid": "Arrows go from the baseline to the candidate.",
    }
    return Section("Conditions", [shown, column_notes(shown, notes)], folded=False)
