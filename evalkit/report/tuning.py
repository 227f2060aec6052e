"""A tune as a document, and as the JSON that `--json` prints."""

from typing import Any

from evalkit.analysis.tuning.result import Tuning
from evalkit.report.document import (
    SIMULATED,
    Document,
    Paragraph,
    Section,
    count,
    number,
    share,
    table,
)
from evalkit.report.launch import launch_command
from evalkit.report.program import request_view
from evalkit.report.race import launch_section, program_section
from evalkit.report.tables import Column
from evalkit.report.views import backend_keys, view
from evalkit.report.words import tuning as words
from evalkit.report.words.findings import worded

STANDINGS = {
    "labels": "changes labels",
    "invalid": "invalid answers",
    "p95": "over --max-p95",
    "fields": "lacks a field",
}


def tuning_document(result: Tuning, *, brief: bool) -> Document:
    decision = result.decision
    columns: list[Column] = [
        ("setup", lambda t: str(t.condition.setup)),
        ("c", lambda t: str(t.condition.concurrency)),
        ("rows/s", lambda t: number(t.valid_per_s)),
        ("speed-up", lambda t: number(t.speedup)),
        ("changed" if result.facts.aim.keep == "labels" else "lost", lambda t: share(t.changed)),
        ("cost/1,000", lambda t: number(t.cost_per_1000)),
        ("rows", lambda t: count(t.rows)),
        ("from", lambda t: "fresh rows" if t.confirming else "the search"),
        ("result", lambda t: STANDINGS.get(t.standing, t.standing)),
    ]
    tried = sorted(decision.tried, key=lambda one: -one.valid_per_s)
    sections = []
    if result.launched and decision.winner:
        sections.append(launch_section(result.launched, decision.winner.condition.load))
    if tried:
        rows = table(
            tried, columns, text_columns=("setup", "from", "result"), highlight=decision.winner
        )
        note = Paragraph("Figures from the search rest on short trials, and are rough.", aside=True)
        sections.append(Section("Every setup tried", [rows, note]))
    if result.request:
        sections.append(program_section(result.request))
    return Document(
        title="evalkit tune",
        headline=words.headline(result),
        tone="unsure" if result.verdict == "unconfirmed" else "good",
        banners=[SIMULATED] if result.simulated else [],
        lead=list(words.lead(result)),
        findings=result.findings,
        sections=sections,
    )


def tuning_view(result: Tuning) -> dict[str, Any]:
    decision, facts, winner = result.decision, result.facts, result.decision.winner
    failed = [
        backend_keys(name, result.settings)
        | {"variant": None, "reason": "it could not be started or used"}
        for name in result.unusable
    ]
    keys = {
        "verdict": decision.verdict,
        "simulated": result.simulated,
        "winner": winner,
        "baseline": decision.baseline,
        "rejected": [
            {"condition": one.condition, "reason": words.reason(one, facts.aim)}
            for one in decision.rejected
        ]
        + failed,
        "no_longer_given": result.no_longer_given,
        "queue_rows": facts.queue_rows,
        "queue_hours": facts.queue_rows / winner.valid_per_s / 3600
        if facts.queue_rows and winner and winner.valid_per_s
        else None,
        "launch_command": result.launched
        and winner
        and launch_command(result.launched, winner.condition.load),
        "request": result.request and request_view(result.request),
        "next_command": words.next_command(result),
        "shortfall": decision.shortfall,
        "searched_all": facts.searched_all,
        "aim": facts.aim,
        "budget_s": facts.budget_s,
        "spent_s": facts.spent_s,
        "tried": decision.tried,
        "findings": worded(result.findings),
        "run": result.run,
    }
    plain: dict[str, Any] = view(keys, result.settings)
    return plain
