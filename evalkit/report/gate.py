"""A gate's result as a document."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from evalkit.analysis.comparison.compare import Comparison, worst_verdict
from evalkit.analysis.findings.finding import by_urgency
from evalkit.analysis.gate.checks import Check, Rules
from evalkit.analysis.gate.model import Gate, Pair
from evalkit.report.changed_rows import gate_keys
from evalkit.report.columns import (
    GATE_TONES,
    Column,
    TextColumn,
    condition_columns,
    number,
    share,
    verdict_table,
    with_notes,
)
from evalkit.report.document import SIMULATED, Bullets, Document, Section, Tone
from evalkit.report.findings import finding_sections
from evalkit.report.items import change_sections
from evalkit.report.views import Keys, fields_except, load_keys, noise_keys, view
from evalkit.report.words import gate as words
from evalkit.report.words.gate import gate_opening


class _Row(NamedTuple):
    """A row of the table of conditions: the check of one field in one pair."""

    pair: Pair
    field: str
    check: Comparison


def gate_document(gate: Gate, *, brief: bool) -> Document:
    """Build the report of a gate's result; with `brief`, one that fits a screen."""
    opening = gate_opening(gate)
    return Document(
        title=f"evalkit gate: {gate.candidate_name} against {gate.baseline_name}",
        banners=[SIMULATED] if gate.simulated else [],
        opening=opening,
        sections=[
            *finding_sections(gate.findings, brief=brief),
            *gate_sections(gate, brief),
            *opening.detail_sections(),
        ],
    )


def gate_sections(gate: Gate, brief: bool) -> Iterator[Section]:
    """Yield a gate's table of conditions, its changed items and how the runs differ."""
    if gate.pairs:
        yield _conditions(gate)
    yield from change_sections(gate, brief=brief)
    if gate.against in ("race", "tune") and not brief:
        differences = list(map(str, gate.differences))
        shown = differences or ["Nothing that the servers or the tasks report."]
        yield Section("What differs between the runs", [Bullets(shown)])


def _before_and_after(before: float | None, after: float | None) -> str | None:
    """Format two shares with an arrow between them, or return None if both are unknown."""
    sides = [share(before), share(after)]
    return " → ".join(side or "unknown" for side in sides) if any(sides) else None


def _conditions(gate: Gate) -> Section:
    """Return the table of label, validity and speed checks for each pair of conditions."""
    rows = [_Row(pair, *field) for pair in gate.pairs for field in pair.label_checks.items()]
    is_weighted = any(
        share(r.check.share) not in (None, share(r.check.unweighted_share)) for r in rows
    )
    naming = condition_columns(lambda r: r.pair.candidate)
    columns: list[Column] = [
        TextColumn("field", lambda r: r.field if len(rows) > len(gate.pairs) else None),
        ("changed", lambda r: share(r.check.unweighted_share)),
        ("at most", lambda r: share(r.check.at_most)),
        ("weighted", lambda r: share(r.check.share) if is_weighted else None),
        ("raw", lambda r: share(r.check.disagreement) if r.check.reference_noise else None),
        ("varying", lambda r: _before_and_after(r.check.reference_noise, r.check.candidate_noise)),
        ("valid", lambda r: _before_and_after(r.pair.validity.baseline, r.pair.validity.candidate)),
        ("speed ratio", lambda r: r.pair.speed and number(r.pair.speed.ratio)),
    ]
    shown = verdict_table(rows, naming, _verdict, columns)
    notes = {
        "valid": "Arrows go from before to after.",
        "at most": "At most is the 95% upper bound on changed labels.",
        "raw": "Raw is the share that differs before any allowance for varying labels.",
        "varying": "Varying labels differ when a run repeats itself. As many as vary in the "
        "earlier run are not counted as changed, unless the labels' shares move.",
        "weighted": "Weighted is the change in your file's own mix of labels.",
    }
    return Section("Checks", with_notes(shown, notes), folded=False)


def _verdict(row: _Row) -> tuple[str, Tone]:
    """Return a row's worst verdict, naming the check if it is not that of the labels."""
    checks: dict[str, Check | None] = {
        "": row.check,
        " (validity)": row.pair.validity,
        " (speed)": row.pair.speed,
    }
    verdict = worst_verdict([check.verdict for check in checks.values() if check])
    name = next(name for name, check in checks.items() if check and check.verdict == verdict)
    return verdict + name, GATE_TONES[verdict]


def gate_json(result: Gate) -> Any:
    """Return a gate as the data that `--json` prints."""
    keys = {
        "verdict": result.verdict,
        "reason": words.reason(result),
        **fields_except(
            result,
            "settings",
            "against",
            "candidate_items",
            "backends",
            "without_long_rows",
            "doubts",
            "not_compared",
            "noise_known",
            "servers_restarted",
        ),
        "changes": list(map(gate_keys, result.changes)),
        "pairs": [_pair_keys(pair, result.rules) for pair in result.pairs],
        "unmeasured": [str(condition) for condition in result.unmeasured],
        "differences": [str(difference) for difference in result.differences],
        "notes": list(words.notes(result)),
        "findings": by_urgency(result.findings),
    }
    return view(keys, result.settings)


def _pair_keys(pair: Pair, rules: Rules) -> Keys:
    def checked(check: Check) -> Keys:
        opening = {"verdict": check.verdict, "reason": words.check_reason(check, rules)}
        if not isinstance(check, Comparison):
            return opening | fields_except(check, "comparable")
        return opening | {
            "items": check.rows,
            "effect": check.unweighted_share,
            "upper_bound": check.at_most,
            "effect_in_source": check.share if check.is_weighted else None,
            "effective_rows": check.effective_rows,
            **noise_keys(check),
            "candidate_noise": check.candidate_noise,
            "p_value": check.p_value,
            "noisier_p_value": check.noisier_p_value,
            "baseline_failed": check.reference_failed,
            "mended": check.mended,
            "lost_labels": check.lost_labels,
            "unchecked_labels": check.unchecked_labels,
        }

    return {
        "baseline": pair.baseline.backend,
        "candidate": pair.candidate.backend,
        **load_keys(pair.candidate),
        "variant": pair.candidate.variant,
        "fields": {name: checked(check) for name, check in pair.fields.items()},
        "any_field": pair.any_field and checked(pair.any_field),
        "validity": checked(pair.validity),
        "speed": pair.speed and checked(pair.speed),
        "accuracy": pair.accuracy,
    }
