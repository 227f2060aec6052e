"""The report's main table: each setup at its best load."""

from collections.abc import Iterator

from evalkit.analysis.decide.model import AssessedCondition
from evalkit.analysis.model import Analysis
from evalkit.report.columns import (
    Column,
    TextColumn,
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
    """Yield the table of setups. In brief, a single setup is shown at all its loads."""
    if report.kind == "decode" and report.conditions and brief:
        fastest_last = sorted(report.decoded, key=lambda figures: figures.rate or 0)
        best = {figures.condition.setup: figures for figures in fastest_last}
        kept = [figures for figures in report.decoded if figures is best[figures.condition.setup]]
        yield decode_section(kept if len(best) > 1 else report.decoded, brief=True)
    elif len(report.setups) > 1:
        yield _best_load_section(report, brief)
    elif report.setups and brief:
        yield speed_section(report, brief=True)


def _best_load_section(report: Analysis, brief: bool) -> Section:
    best = recommended(report)

    def verdict(judged: AssessedCondition) -> str | None:
        if judged.violations:
            return _RULED_OUT[judged.violations[0].kind]
        if lead := judged.winner_ratio:
            return _LEADS[lead.verdict] if lead.interval else None
        if judged.figures is not best or not report.decision:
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
        TextColumn("verdict", verdict),
    ]
    naming = condition_columns(
        lambda judged: judged.figures.condition, () if brief else report.setups
    )
    chosen = next((judged for judged in report.setups if judged.figures is best), None)
    rows = table(report.setups, naming, columns, chosen)
    notes = {
        "p95, s": "95% of answers came within p95.",
        "kept": "Kept labels are the baseline's.",
        "right": "Right ones are the panel's reference labels.",
        "valid": "Valid answers are well-formed, right or not.",
    }
    return Section("Each setup at its best load", [rows, column_notes(rows, notes)], folded=False)
