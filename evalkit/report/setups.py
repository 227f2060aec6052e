"""The table that a decision rests on: each setup at its best load."""

from collections.abc import Iterator

from evalkit.analysis.decide.model import Judged
from evalkit.analysis.model import Analysis
from evalkit.report.columns import (
    Column,
    Words,
    column_notes,
    condition_columns,
    number,
    share,
    span,
    table,
)
from evalkit.report.document import Section
from evalkit.report.speed import decode_section, recommended, speed_section

_RULED_OUT = {
    "validity": "invalid answers",
    "unanswered": "no answers",
    "agreement": "changes labels",
    "changed": "changes labels",
    "lost_label": "loses a label",
    "not_compared": "not compared",
    "p95": "answers too late",
    "late": "answers too late",
    "gpu_memory": "too much memory",
    "replayed": "cached answers",
    "accuracy": "not accurate",
    "less_accurate": "less accurate",
    "lacks": "lacks a field",
    "backlog": "backlog grew",
}
_LEADS = {
    "faster": "slower",
    "slower": "faster",
    "tie": "as fast",
    "inconclusive": "may be as fast",
}


def setup_sections(report: Analysis, *, brief: bool) -> Iterator[Section]:
    """In brief, a lone setup shows all its loads."""
    if report.kind == "decode" and report.conditions and brief:
        fastest_last = sorted(report.decoded, key=lambda one: one.rate or 0)
        best = {one.condition.setup: one for one in fastest_last}
        kept = [one for one in report.decoded if one is best[one.condition.setup]]
        yield decode_section(kept if len(best) > 1 else report.decoded, brief=True)
    elif len(report.setups) > 1:
        yield _each_at_its_best(report, brief)
    elif report.setups and brief:
        yield speed_section(report, brief=True)


def _each_at_its_best(report: Analysis, brief: bool) -> Section:
    best = recommended(report)

    def verdict(one: Judged) -> str | None:
        if one.violations:
            return _RULED_OUT[one.violations[0].kind]
        if lead := one.lead_over_it:
            return _LEADS[lead.verdict] if lead.interval else None
        if one.figures is not best or not report.decision:
            return None
        return "not yet confirmed" if report.decision.is_provisional else "use this"

    live = report.under_arrivals
    columns: list[Column] = [
        ("items/s", lambda s: None if live else number(s.figures.valid_per_s)),
        ("95% interval", lambda s: None if live else span(s.figures.valid_per_s_ci)),
        ("on time", lambda s: share(s.figures.on_time_share)),
        ("p95, s", lambda s: None if brief and not live else number(s.figures.latency_p95_s)),
        ("kept", lambda s: s.figures.agreement and share(s.figures.agreement.share)),
        ("right", lambda s: share(s.figures.accuracy)),
        ("valid", lambda s: None if brief else share(s.figures.valid_share)),
        ("cost/1,000", lambda s: number(s.figures.cost_per_1000)),
        Words("verdict", verdict),
    ]
    naming = condition_columns(lambda one: one.figures.condition, () if brief else report.setups)
    chosen = next((one for one in report.setups if one.figures is best), None)
    rows = table(report.setups, naming, columns, chosen)
    notes = {
        "p95, s": "95% of answers came within p95.",
        "kept": "Kept labels are the baseline's.",
        "right": "Right ones are the panel's reference labels.",
        "valid": "Valid answers are well-formed, right or not.",
    }
    return Section("Each setup at its best load", [rows, column_notes(rows, notes)], folded=False)
