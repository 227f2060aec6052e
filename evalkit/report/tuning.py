"""A tune as a document, and as the JSON that `--json` prints."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from evalkit.analysis.findings.finding import by_urgency
from evalkit.analysis.tuning.result import Tuning
from evalkit.analysis.tuning.verdict import TriedSetup, why_not_chosen
from evalkit.report.changed_rows import tune_keys
from evalkit.report.charts.chart import Chart
from evalkit.report.charts.frontier import Axes, frontier_chart, setup_points
from evalkit.report.columns import (
    Column,
    condition_columns,
    count,
    number,
    share,
    verdict_table,
    with_notes,
)
from evalkit.report.document import SIMULATED, Document, Opening, Section, Tone
from evalkit.report.findings import finding_sections
from evalkit.report.items import tune_change_sections
from evalkit.report.race import chart_section, launch_sections, program_sections
from evalkit.report.views import Keys, backend_keys, decision_keys, fields_except, noise_keys, view
from evalkit.report.words import tuning as words
from evalkit.report.words.terms import shapes_explained

_OTHER_VERDICTS: dict[str, tuple[str, Tone]] = {
    "baseline": ("baseline", "plain"),
    "confirmed": ("confirmed, but slower", "plain"),
    "slower": ("slower", "plain"),
    "undecided": ("undecided", "unsure"),
    "untried": ("labels not tested", "unsure"),
}


def tuning_document(result: Tuning, *, brief: bool) -> Document:
    """Build the document of a tune."""
    opening = words.tuning_opening(result)
    return Document(
        title=f"evalkit tune: {Path(result.run).name}",
        banners=[SIMULATED] if result.simulated else [],
        opening=opening,
        sections=list(_sections(result, opening, brief)),
        last_line=f"evalkit report {shlex.quote(result.run)} -o tune.html lists the changed rows."
        if brief and result.changes
        else None,
    )


def _sections(result: Tuning, opening: Opening, brief: bool) -> Iterator[Section]:
    winner = result.outcome.winner
    tried = sorted(result.outcome.tried, key=lambda setup: -setup.valid_per_s)
    if tried:
        yield _every_setup(result, tried, brief)
    if not brief:
        yield from chart_section("At a glance", _charts(result, tried), folded=False)
    yield from finding_sections(
        result.findings, [winner.condition.backend] if winner else None, brief=brief
    )
    yield from opening.detail_sections()
    if not brief:
        yield from tune_change_sections(result.changes, winner.condition if winner else None)
    yield from launch_sections(result.decision)
    yield from program_sections(result.decision)


def _every_setup(result: Tuning, tried: list[TriedSetup], brief: bool) -> Section:
    outcome = result.outcome

    def verdict(setup: TriedSetup) -> tuple[str, Tone]:
        if setup is outcome.winner and result.verdict != "unconfirmed":
            return "baseline; use this" if setup is outcome.baseline else "use this", "good"
        if setup.violations:
            return setup.violations[0].verdict, "bad"
        return _OTHER_VERDICTS[setup.status]

    columns: list[Column] = [
        ("rows/s", lambda t: number(t.valid_per_s)),
        ("speed-up", lambda t: number(t.speedup)),
        ("changed" if result.facts.aim.keep == "labels" else "lost", lambda t: share(t.changed)),
        ("cost/1,000", lambda t: number(t.cost_per_1000)),
        ("rows", lambda t: f"{count(t.rows)}{'' if t.confirming else '*'}"),
    ]
    naming = condition_columns(lambda setup: setup.condition, () if brief else tried)
    chosen = outcome.winner if result.verdict != "unconfirmed" else None
    notes = {
        "changed": "Changed is the share of labels that differ from the baseline's"
        + (", less those that vary by themselves." if result.evidence.baseline_is_noisy else "."),
        "lost": "Lost is accuracy, against the baseline's.",
    }
    is_rough = not all(setup.confirming for setup in tried)
    blocks = with_notes(
        verdict_table(tried, naming, verdict, columns, chosen),
        notes,
        "* marks a short trial, whose figures are rough." if is_rough else "",
        shapes_explained(setup.condition for setup in tried),
    )
    return Section("Every setup tried", blocks, folded=False)


def _charts(result: Tuning, tried: list[TriedSetup]) -> Iterator[Chart]:
    aim = result.facts.aim
    kept = {setup.condition: 1 - setup.changed for setup in tried if setup.changed is not None}
    title = "same labels" if aim.keep == "labels" else "accuracy kept"
    axes = Axes("rows a second", title, 1 - aim.tolerance)
    decision = result.decision
    if decision:
        # The baseline is marked as such even where it wins.
        points = setup_points(
            tried, kept, {decision.condition: "chosen", decision.baseline: "baseline"}
        )
        yield from frontier_chart(points, axes, "SIMULATED" if result.simulated else None)


def tuning_json(result: Tuning) -> Any:
    """Return a tune's result as the data that `--json` prints."""
    outcome = result.outcome
    facts = result.facts
    winner = result.outcome.winner
    failed = [
        backend_keys(name, result.settings)
        | {"variant": None, "reason": "it could not be started or used"}
        for name in result.unusable
    ]
    decided = decision_keys(result.decision) if result.decision else {}
    at_the_top = {key: decided.pop(key, None) for key in ("launch_command", "request")}
    keys = {
        "verdict": outcome.verdict,
        "simulated": result.simulated,
        "recommendation": decided or None,
        "winner": winner and _setup_keys(winner),
        "baseline": outcome.baseline and _setup_keys(outcome.baseline),
        "rejected": [
            {"condition": setup.condition, "reason": why_not_chosen(setup, facts.aim)}
            for setup in outcome.rejected
        ]
        + failed,
        "no_longer_given": result.decision.no_longer_given if result.decision else [],
        "queue_rows": facts.queue_rows,
        "stored_rows": result.stored_rows,
        "queue_hours": facts.queue_rows / winner.valid_per_s / 3600
        if facts.queue_rows and winner and winner.valid_per_s
        else None,
        **at_the_top,
        "next_command": words.next_command(result),
        "shortfall": outcome.shortfall,
        "searched_all": facts.searched_all,
        "not_tried": result.not_tried,
        "load_changes_labels": facts.reference_load is not None,
        "aim": facts.aim,
        "budget_s": facts.budget_s,
        "spent_s": facts.spent_s,
        **msgspec.structs.asdict(result.spent),
        "tried": list(map(_setup_keys, outcome.tried)),
        "changes": list(map(tune_keys, result.changes)),
        "findings": by_urgency(result.findings),
        "run": result.run,
    }
    return view(keys, result.settings)


def _setup_keys(setup: TriedSetup) -> Keys:
    hidden = ("status", "labels", "violations", "confirmed_by", "accuracy_loss")
    return fields_except(setup, *hidden) | {
        "standing": setup.status,
        "changed": setup.changed,
        "changed_in_source": setup.changed_in_source,
        "changed_at_most": setup.changed_at_most,
        **noise_keys(setup.labels),
        "lost_labels": setup.labels.lost_labels if setup.labels else [],
    }
