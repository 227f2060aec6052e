"""The report's main table: each setup at its best load."""

from collections.abc import Iterator

from evalkit.analysis.decide.model import RacedSetup
from evalkit.analysis.model import Analysis
from evalkit.report.columns import (
    Column,
    condition_columns,
    number,
    share,
    span,
    verdict_table,
    with_notes,
)
from evalkit.report.document import Section, Tone
from evalkit.report.speed import decode_section, recommended, speed_section
from evalkit.report.words.terms import shapes_explained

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
    elif len({judged.condition.setup for judged in report.setups}) > 1:
        yield _best_load_section(report, brief)
    elif report.setups and brief:
        yield speed_section(report, brief=True)


def _best_load_section(report: Analysis, brief: bool) -> Section:
    best = recommended(report)

    def verdict(judged: RacedSetup) -> tuple[str, Tone]:
        is_baseline = judged.condition == report.baseline
        if judged.violations:
            why = judged.violations[0].verdict
            return f"baseline; {why}" if is_baseline else why, "bad"
        if judged.figures is best and report.decision:
            is_open = report.decision.is_provisional
            return ("not yet confirmed", "unsure") if is_open else ("use this", "good")
        if is_baseline:
            return "baseline", "plain"
        lead = judged.behind
        return _LEADS[lead.verdict] if lead and lead.interval else "", "plain"

    live = report.under_arrivals
    columns: list[Column] = [
        ("items/s", lambda s: None if live else number(s.valid_per_s)),
        ("95% interval", lambda s: None if live or brief else span(s.valid_per_s_ci)),
        ("speed-up", lambda s: number(s.speedup)),
        ("on time", lambda s: share(s.figures.on_time_share)),
        ("p95, s", lambda s: None if brief and not live else number(s.figures.latency_p95_s)),
        ("same labels", lambda s: s.figures.agreement and share(s.figures.agreement.share)),
        ("accuracy", lambda s: share(s.figures.accuracy)),
        ("valid", lambda s: None if brief else share(s.figures.valid_share)),
        ("cost/1,000", lambda s: number(s.cost_per_1000)),
    ]
    naming = condition_columns(lambda judged: judged.condition, () if brief else report.setups)
    chosen = next((judged for judged in report.setups if judged.figures is best), None)
    notes = {
        "speed-up": "Speed-up is over the baseline.",
        "same labels": "Same labels are the baseline's.",
        "accuracy": "Accuracy is by the panel's reference labels.",
        "p95, s": "95% of answers came within p95.",
        "valid": "Valid answers are well-formed, right or not.",
    }
    shapes = shapes_explained(judged.condition for judged in report.setups)
    blocks = with_notes(
        verdict_table(report.setups, naming, verdict, columns, chosen), notes, shapes
    )
    title = f"Each setup at its best {'arrival rate' if live else 'concurrency'}"
    return Section(title, blocks, folded=False)
