"""Render a history of runs as a document with charts, and as JSON."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import msgspec

from evalkit.analysis.compare import Comparison, Verdict
from evalkit.analysis.statistics import group_by_key
from evalkit.render.charts import (
    BLUE,
    INK,
    ORANGE,
    SOFT,
    VERMILION,
    Chart,
    Scale,
    Spec,
    amount_scale,
    layer,
    span_layers,
)
from evalkit.render.document import (
    GATE_TONES,
    Document,
    Entry,
    Opening,
    Paragraph,
    Section,
    TableColumn,
    TextColumn,
    Tone,
    number,
    points,
    share,
    verdict_table,
    with_notes,
)
from evalkit.render.json import noise_keys, view
from evalkit.text import counted, figure, listed, one_line, percent, shorten_middle
from evalkit.verbs.gate.history import SPEED_MARGIN, History, HistoryEntry, Move
from evalkit.verbs.gate.report import (
    WITHOUT_LONG_ROWS,
    banners_of,
    change_sections,
    differences_in_brief,
    gate_reason,
    label_sentences,
)
from evalkit.verbs.race.report import chart_section

_MOVE_WORDS: dict[Move, str] = {
    "labels": "labels changed",
    "validity": "fewer answers were valid",
    "slower": "it became slower",
    "faster": "it became faster",
    "server": "the server changed",
    "task": "the requests changed",
}
_VERDICT_WORDS: dict[Verdict, str] = {
    "pass": "passed",
    "fail": "failed",
    "inconclusive": "undecided",
}
_SAME_SERVER = "It reported the same software, weights and settings in every run."
_MAX_CHANGES_SHOWN = 3
# The colour and the shape of a run's point, by its verdict.
_MARKS = {
    "first run": (SOFT, "square"),
    "pass": (BLUE, "circle"),
    "inconclusive": (ORANGE, "diamond"),
    "fail": (VERMILION, "triangle-down"),
}
_MOVES_BY_CHART: dict[str, list[Move]] = {
    "changed": ["labels"],
    "speed": ["slower", "faster"],
    "validity": ["validity"],
}
_WIDE_PX = 680
_NARROW_PX = 290
_HEIGHT_PX = 130
_MAX_NAME_CHARS = 14
_MAX_NAME_PX = 96
_MAX_ROWS_IN_BRIEF = 12


def _opening(history: History) -> Opening:
    """Build the opening of a history: the first run at which something moved, and the latest."""
    first, *later = history.entries
    tally = Counter(entry.gate.verdict for entry in later if entry.gate)
    if moved := history.first_moved:
        moves = listed([_MOVE_WORDS[move] for move in moved.moved])
        headline = f"First change at {moved.run}: {moves}"
        if (changed := history.first_with("labels")) and changed is not moved:
            headline += f". Labels changed at {changed.run}"
    elif tally["inconclusive"]:
        headline = f"No change is shown since {first.run}, but not every run rules one out"
    elif not history.has_steady_speed:
        headline = f"The labels have not changed since {first.run}, but the speed may have"
    else:
        headline = f"Nothing has changed since {first.run}"
    is_steady_or_faster = history.has_steady_speed or history.first_with("faster")
    tone: Tone = "unsure"
    if tally["fail"]:
        tone = "bad"
    elif tally["pass"] == len(later) and is_steady_or_faster and not history.first_with("slower"):
        tone = "good"
    counts = [f"{tally[key]} {word}" for key, word in _VERDICT_WORDS.items() if tally[key]]
    latest = later[-1]
    dates = " to ".join(dict.fromkeys(entry.created[:10] for entry in (first, latest)))
    runs = counted(len(later), "run")
    compared = f"{runs} compared with {first.run}: {listed(counts)} ({dates})."
    assert latest.gate
    outcome = _VERDICT_WORDS[latest.gate.verdict].replace("undecided", "is undecided")
    return Opening(
        headline,
        tone,
        points(
            ("Runs", [compared, f"The latest, {latest.run}, {outcome}."]),
            ("Labels", [*_label_sentences(history)]),
            ("Speed", [*_speed_sentences(history)]),
            ("Server", [*_difference_sentences(history, "server")] or [_SAME_SERVER]),
            ("Requests", [*_difference_sentences(history, "task")]),
        ),
    )


def _label_sentences(history: History) -> Iterator[str]:
    """Yield sentences on the first run whose labels or validity failed, or on the worst bound."""
    if (failed := history.first_with("labels", "validity")) and failed.gate:
        yield f"The first to fail is {failed.run}."
        yield from label_sentences(failed.gate)
        return
    gates = (entry.gate for entry in history.entries if entry.gate)
    if undecided := next((found for found in gates if found.verdict != "pass"), None):
        yield f"The first that is undecided is {undecided.candidate_name}."
        yield gate_reason(undecided)
    else:
        bound = max(entry.labels.at_most or 0 for entry in history.entries if entry.labels)
        yield f"In every run, at most {percent(bound)} of labels changed (95% confidence)."


def _speed_sentences(history: History) -> Iterator[str]:
    """Yield sentences on the latest rate against the first, and on when the speed first moved."""
    by_name = {entry.run: entry for entry in history.entries}
    timed = [entry for entry in history.entries if entry.speed_since not in (None, entry.run)]
    first = by_name[timed[-1].speed_since or ""] if timed else None
    if not first or first.valid_per_s is None or not first.condition:
        yield "The runs have no rates that can be compared."
        return
    latest = timed[-1]
    yield (
        f"{figure(latest.valid_per_s or 0)} items a second in {latest.run}, against "
        f"{figure(first.valid_per_s)} in {first.run}, for {first.condition.setup}."
    )
    if first is not history.entries[0]:
        yield f"The rate of {history.entries[0].run} cannot be compared: it has another --method."
    if latest.gate and latest.gate.without_long_rows:
        yield WITHOUT_LONG_ROWS
    moved = history.first_with("slower", "faster")
    if moved and (pair := moved.speed_change) and pair.rates:
        ratio = figure(pair.rates[1] / pair.rates[0])
        yield f"The first change is at {moved.run}: {pair.candidate} has {ratio} times its rate."
    elif history.has_steady_speed:
        yield f"Every run is within {percent(SPEED_MARGIN)} of {first.run}."
    else:
        yield "The rates are too uncertain to tell a change from chance."


def _difference_sentences(history: History, kind: str) -> Iterator[str]:
    """Yield a sentence for each of the first runs at which the server or the task changed."""
    changed = group_by_key(
        (entry.run, change)
        for entry in history.entries
        for change in entry.differences
        if change.kind == kind
    )
    for run, changes in islice(changed.items(), _MAX_CHANGES_SHOWN):
        yield f"At {run}, {differences_in_brief(changes)}."
    if (more := len(changed) - _MAX_CHANGES_SHOWN) > 0:
        yield f"It changed again at {counted(more, 'later run')}."


class _ChartValue(NamedTuple):
    """A run's value on one chart. `text` describes it in the tooltip."""

    y: float
    span: tuple[float, float] | None
    text: str


def _charts(history: History) -> Iterator[Chart]:
    """Yield a chart for each figure that the runs have. All share the runs as their x axis."""
    entries = history.entries
    tolerance = history.rules.tolerance
    changed = [_changed_value(entry) for entry in entries]
    top = max([tolerance, *(value.span[1] for value in changed if value and value.span)])
    note = "Each bar reaches the 95% upper bound. A run passes if that is under the dashed line."
    if _difference_marks(entries):
        note += " Dotted lines mark a change in the server or the requests."
    scale = Scale(0, 1.08 * top, format=".0%" if top > 0.04 else ".1%")
    yield from _chart(history, "changed", "Labels changed", changed, scale, note, tolerance)
    # Rates by different methods do not belong on one chart, so it has those of the latest.
    since = next((entry.speed_since for entry in reversed(entries) if entry.speed_since), None)
    rates = [_rate_value(entry) if entry.speed_since == since else None for entry in entries]
    if known := [value for value in rates if value]:
        scale = amount_scale([v.y for v in known], (v.span[1] for v in known if v.span))
        note = "Bars are 95% intervals; an arrowhead marks one that is cut off."
        yield from _chart(history, "speed", "Items a second", rates, scale, note)
    valid = [_validity_value(entry) for entry in entries]
    if (lowest := min((value.y for value in valid if value), default=1)) < 1:
        scale = Scale(max(min(lowest - 0.02, 0.9), 0), 1, format=".0%")
        yield from _chart(history, "validity", "Valid answers", valid, scale, "")


def _changed_value(entry: HistoryEntry) -> _ChartValue | None:
    """Return a run's share of changed labels, with a bar up to its upper bound."""
    found = entry.labels
    if found is None or found.share is None or found.at_most is None:
        return None
    text = f"{percent(found.share)} changed, at most {percent(found.at_most)}"
    return _ChartValue(found.share, (found.share, found.at_most), text)


def _rate_value(entry: HistoryEntry) -> _ChartValue | None:
    if entry.valid_per_s is None:
        return None
    text = f"{figure(entry.valid_per_s)} items a second"
    return _ChartValue(entry.valid_per_s, entry.valid_per_s_ci, text)


def _validity_value(entry: HistoryEntry) -> _ChartValue | None:
    if entry.valid_share is None:
        return None
    return _ChartValue(entry.valid_share, None, f"{percent(entry.valid_share)} valid")


def _difference_marks(entries: Sequence[HistoryEntry]) -> list[Spec]:
    """Return the x positions of the runs at which a server or the task changed."""
    return [
        {"x": number} for number, entry in enumerate(entries) if {"server", "task"} & {*entry.moved}
    ]


def _chart(
    history: History,
    name: str,
    title: str,
    values: list[_ChartValue | None],
    y: Scale,
    note: str,
    limit: float | None = None,
) -> Iterator[Chart]:
    """Yield the chart of one figure, if any run has it."""
    if any(values):
        first = history.first_with(*_MOVES_BY_CHART[name])
        narrow, wide = (
            _plot(history, values, y, limit, width, first) for width in (_NARROW_PX, _WIDE_PX)
        )
        origin = "SIMULATED" if history.simulated else None
        yield Chart(f"history-{name}", title, [narrow], origin, note, wide=wide)


def _plot(
    history: History,
    values: list[_ChartValue | None],
    y: Scale,
    limit: float | None,
    width: int,
    first: HistoryEntry | None,
) -> Spec:
    """Return the Vega-Lite spec of one figure over the runs. It moved `first` at that run."""
    entries = history.entries
    rows = [
        {
            "x": number,
            "y": value.y,
            **y.span(value.span),
            "verdict": _verdict(entry) or "first run",
            "about": f"{one_line(entry.run)}, {entry.created[:10]}: {value.text}",
        }
        for number, (entry, value) in enumerate(zip(entries, values, strict=True))
        if value
    ]
    at = {"x": _runs_axis(entries, width), "y": y.channel("y")}
    verdicts = [key for key in _MARKS if any(row["verdict"] == key for row in rows)]
    colour, shape = (
        {"field": "verdict", "scale": {"domain": verdicts, "range": list(styles)}}
        for styles in zip(*(_MARKS[verdict] for verdict in verdicts), strict=True)
    )
    room = width / len(entries)
    rule: Spec = {"type": "rule", "aria": False}
    point = {"type": "point", "filled": True, "opacity": 1, "size": min(max(room, 4), 9) ** 2}
    layers = [
        layer(
            _difference_marks(entries), rule | {"color": SOFT, "strokeDash": [2, 3]}, {"x": at["x"]}
        ),
        *span_layers(rows, "y", at | {"color": colour}, min(room / 2, 3)),
        layer(
            rows, point, at | {"color": colour, "shape": shape, "description": {"field": "about"}}
        ),
        *_first_move_layers(history, first, at["x"]),
    ]
    if limit is not None:
        dashed = rule | {"color": VERMILION, "strokeDash": [5, 4]}
        layers.insert(0, layer([{"y": limit}], dashed, {"y": at["y"]}))
    return {"width": width, "height": _HEIGHT_PX, "layer": layers}


def _runs_axis(entries: Sequence[HistoryEntry], width: int) -> Spec:
    """Return the x encoding: the runs in order, with as many of their names as fit."""
    names = [shorten_middle(entry.run, _MAX_NAME_CHARS) for entry in entries]
    room = min(_MAX_NAME_PX, 7 * max(map(len, names)) + 14)
    step = math.ceil(len(entries) / (width // room))
    return {
        "field": "x",
        "type": "quantitative",
        "title": None,
        "scale": {"domain": [-0.5, len(entries) - 0.5], "nice": False, "zero": False},
        "axis": {
            "values": list(range(0, len(entries), step)),
            "labelExpr": f"{json.dumps(names)}[datum.value]",
            "grid": False,
            "labelFlush": False,
            "labelOverlap": False,
        },
    }


def _first_move_layers(history: History, moved: HistoryEntry | None, x: Spec) -> list[Spec]:
    """Return the layers that mark and name the first run at which a figure moved."""
    if not moved:
        return []
    number = history.entries.index(moved)
    rows = [{"x": number, "name": f"first change: {shorten_middle(moved.run, _MAX_NAME_CHARS)}"}]
    third = 3 * number // len(history.entries)
    text = {"type": "text", "align": ("left", "center", "right")[third], "y": -10, "aria": False}
    rule = {"type": "rule", "color": INK, "y": -3, "y2": _HEIGHT_PX, "opacity": 0.6, "aria": False}
    return [layer(rows, rule, {"x": x}), layer(rows, text, {"x": x, "text": {"field": "name"}})]


def history_document(history: History, *, brief: bool) -> Document:
    """Build the report of a history; with `brief`, one that fits a screen."""
    return Document(
        title=f"evalkit history: {history.entries[0].run} to {history.entries[-1].run}",
        banners=banners_of([entry.gate for entry in history.entries if entry.gate]),
        opening=_opening(history),
        sections=list(_sections(history, brief)),
    )


def _sections(history: History, brief: bool) -> Iterator[Section]:
    """Yield the table of runs and, unless `brief`, the charts and what changed."""
    if brief:
        yield _runs_section(history, brief)
        return
    yield from chart_section("Run by run", _charts(history), folded=False)
    yield _runs_section(history, brief)
    changes = [
        Entry(entry.run, [str(change) for change in entry.differences])
        for entry in history.entries
        if entry.differences
    ]
    if changes:
        yield Section(
            "What changed in the server, the requests or the timing", changes, folded=False
        )
    if (failed := history.first_with("labels")) and failed.gate:
        for section in change_sections(failed.gate, brief=False):
            yield Section(f"{section.title} in {failed.run}", section.blocks)


def _runs_section(history: History, brief: bool) -> Section:
    """Return the table of runs. In brief, a long one keeps its ends and where things changed."""
    entries = history.entries
    if brief and len(entries) > _MAX_ROWS_IN_BRIEF:
        turns = [
            now
            for before, now in pairwise(entries[1:])
            if now.differences
            or (_verdict(now), _measured_moves(now)) != (_verdict(before), _measured_moves(before))
        ]
        kept = [*entries[:2], *turns[: _MAX_ROWS_IN_BRIEF - 3], entries[-1]]
        entries = list({id(entry): entry for entry in kept}.values())
    columns: list[TableColumn] = [
        ("changed", lambda entry: entry.labels and share(entry.labels.share)),
        ("at most", lambda entry: entry.labels and share(entry.labels.at_most)),
        ("raw", lambda entry: _raw_share(entry.labels)),
        ("varying", lambda entry: entry.labels and share(entry.labels.reference_noise or None)),
        ("valid", lambda entry: share(entry.valid_share)),
        ("items/s", lambda entry: number(entry.valid_per_s)),
        TextColumn("moved", lambda entry: ", ".join(entry.moved)),
    ]
    naming = [TextColumn("run", lambda e: e.run), TextColumn("date", lambda e: e.created[:10])]
    shown = verdict_table(entries, naming, _verdict_cell, columns)
    notes = {
        "changed": "Changed is the share of labels that differ from the first run's.",
        "raw": "Raw is that share before allowing for the labels that vary in the first run.",
    }
    blocks = with_notes(shown, notes)
    if left_out := len(history.entries) - len(entries):
        blocks.append(Paragraph(f"{left_out:,} runs are left out; --full shows them.", aside=True))
    return Section("Runs", blocks, folded=len(entries) > 2 * _MAX_ROWS_IN_BRIEF)


def _raw_share(found: Comparison | None) -> str | None:
    """Format the share of differing labels before the allowance for noise, if there is one."""
    return share(found.disagreement) if found and found.reference_noise else None


def _verdict(entry: HistoryEntry) -> str | None:
    return entry.gate.verdict if entry.gate else None


def _verdict_cell(entry: HistoryEntry) -> tuple[str, Tone]:
    if entry.gate is None:
        return "first run", "plain"
    return entry.gate.verdict, GATE_TONES[entry.gate.verdict]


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
    """Return one run's JSON keys. Without a condition, the keys that name it are null."""
    keys = msgspec.structs.asdict(entry)
    gate = keys.pop("gate")
    del keys["speed_change"], keys["labels"]
    if entry.condition is None:
        names = ("backend", "concurrency", "arrival_rate", "variant")
        keys |= dict.fromkeys(names) | {"setting": {}}
        del keys["condition"]
    return {
        "run": entry.run,
        "verdict": _verdict(entry),
        "reason": gate and gate_reason(gate),
        **keys,
        "changed": entry.labels and entry.labels.share,
        "changed_at_most": entry.labels and entry.labels.at_most,
        **noise_keys(entry.labels),
        "changed_items": len(gate.changed) if entry.labels else None,
        "differences": [str(change) for change in entry.differences],
    }
