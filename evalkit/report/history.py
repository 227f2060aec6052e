"""A history of runs as a document, and as the JSON that `--json` prints."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec

from evalkit.analysis.comparison.compare import Comparison
from evalkit.analysis.history import History, HistoryEntry, Move
from evalkit.report.charts.history import history_charts
from evalkit.report.columns import (
    GATE_TONES,
    Column,
    TextColumn,
    number,
    share,
    verdict_table,
    with_notes,
)
from evalkit.report.document import SIMULATED, Document, Entry, Paragraph, Section
from evalkit.report.items import change_sections
from evalkit.report.race import chart_section
from evalkit.report.views import noise_keys, view
from evalkit.report.words import gate
from evalkit.report.words.history import history_opening

_ROWS_IN_BRIEF = 12


def history_document(history: History, *, brief: bool) -> Document:
    """Build the report of a history; with `brief`, one that fits a screen."""
    return Document(
        title=f"evalkit history: {history.entries[0].run} to {history.entries[-1].run}",
        banners=[SIMULATED] if history.simulated else [],
        opening=history_opening(history),
        sections=list(_sections(history, brief)),
    )


def _sections(history: History, brief: bool) -> Iterator[Section]:
    if not brief:
        yield from chart_section("Run by run", history_charts(history), folded=False)
    yield _runs(history, brief)
    changes = [
        Entry(entry.run, [str(change) for change in entry.differences])
        for entry in history.entries
        if entry.differences
    ]
    if changes and not brief:
        yield Section("What changed in the server or the task", changes, folded=False)
    if not brief and (failed := history.first_with("labels")) and failed.gate:
        for section in change_sections(failed.gate, brief=False):
            yield Section(f"{section.title} in {failed.run}", section.blocks)


def _runs(history: History, brief: bool) -> Section:
    """Return the table of runs. In brief, a long one keeps its ends and where things changed."""
    entries = history.entries
    if brief and len(entries) > _ROWS_IN_BRIEF:
        turns = [
            now
            for before, now in pairwise(entries[1:])
            if now.differences
            or (_verdict(now), _measured_moves(now)) != (_verdict(before), _measured_moves(before))
        ]
        kept = [*entries[:2], *turns[: _ROWS_IN_BRIEF - 3], entries[-1]]
        entries = list({id(entry): entry for entry in kept}.values())
    columns: list[Column] = [
        ("changed", lambda entry: entry.labels and share(entry.labels.share)),
        ("at most", lambda entry: entry.labels and share(entry.labels.at_most)),
        ("raw", lambda entry: _raw(entry.labels)),
        ("varying", lambda entry: entry.labels and share(entry.labels.reference_noise or None)),
        ("valid", lambda entry: share(entry.valid_share)),
        ("items/s", lambda entry: number(entry.valid_per_s)),
        TextColumn("moved", lambda entry: ", ".join(entry.moved)),
    ]
    naming = [TextColumn("run", lambda e: e.run), TextColumn("date", lambda e: e.created[:10])]
    shown = verdict_table(
        entries,
        naming,
        lambda e: (
            (e.gate.verdict, GATE_TONES[e.gate.verdict]) if e.gate else ("first run", "plain")
        ),
        columns,
    )
    notes = {
        "changed": "Changed is the share of labels that differ from the first run's.",
        "raw": "Raw is that share before allowing for the labels that vary in the first run.",
    }
    blocks = with_notes(shown, notes)
    if left_out := len(history.entries) - len(entries):
        blocks.append(Paragraph(f"{left_out:,} runs are left out; --full shows them.", aside=True))
    return Section("Runs", blocks, folded=len(entries) > 2 * _ROWS_IN_BRIEF)


def _raw(found: Comparison | None) -> str | None:
    return share(found.disagreement) if found and found.reference_noise else None


def _verdict(entry: HistoryEntry) -> str | None:
    return entry.gate.verdict if entry.gate else None


def _measured_moves(entry: HistoryEntry) -> set[Move]:
    return set(entry.moved) - {"server", "task"}


def history_json(history: History) -> Any:
    """Return a history as the data that `--json` prints."""
    moved = history.first_moved
    keys = {
        "simulated": history.simulated,
        "first_moved": moved and moved.run,
        "rules": history.rules,
        "history": [_entry_keys(entry) for entry in history.entries],
    }
    return view(keys, history.settings)


def _entry_keys(entry: HistoryEntry) -> dict[str, Any]:
    keys = msgspec.structs.asdict(entry)
    found = keys.pop("gate")
    del keys["speed_change"], keys["labels"]
    if entry.condition is None:
        names = ("backend", "concurrency", "arrival_rate", "variant")
        keys |= dict.fromkeys(names) | {"setting": {}}
        del keys["condition"]
    return {
        "run": entry.run,
        "verdict": _verdict(entry),
        "reason": found and gate.reason(found),
        **keys,
        "changed": entry.labels and entry.labels.share,
        "changed_at_most": entry.labels and entry.labels.at_most,
        **noise_keys(entry.labels),
        "changed_items": len(found.changed) if entry.labels else None,
        "differences": [str(change) for change in entry.differences],
    }
