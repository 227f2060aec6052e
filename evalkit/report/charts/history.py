"""Charts of a history: changed labels, speed and validity, run by run."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evalkit.analysis.history import History, HistoryEntry
from evalkit.report.charts.chart import BLUE, INK, ORANGE, SOFT, VERMILION, Chart, Spec, layer
from evalkit.report.charts.scales import Scale, amount_scale, span_layers
from evalkit.text import figure, one_line, percent, shorten_middle

_MARKS = {
    "first run": (SOFT, "square"),
    "pass": (BLUE, "circle"),
    "inconclusive": (ORANGE, "diamond"),
    "fail": (VERMILION, "triangle-down"),
}
_WIDE = 680
_NARROW = 290
_HEIGHT = 130
_NAME_CHARS = 14
_PIXELS_A_NAME = 96


class _Value(NamedTuple):
    """A run's value on one chart. `text` describes it in the tooltip."""

    y: float
    span: tuple[float, float] | None
    text: str


def history_charts(history: History) -> Iterator[Chart]:
    """Yield a chart for each figure that the runs have. All share the runs as their x axis."""
    entries = history.entries
    tolerance = history.rules.tolerance
    changed = [_changed(entry) for entry in entries]
    top = max([tolerance, *(value.span[1] for value in changed if value and value.span)])
    note = "Each bar reaches the 95% upper bound. A run passes if that is under the dashed line."
    note += " Dotted lines mark a change in the server or the task." if _events(entries) else ""
    scale = Scale(0, 1.08 * top, format=".0%" if top > 0.04 else ".1%")
    yield from _chart(history, "changed", "Labels changed", changed, scale, note, tolerance)
    rates = [_rate(entry) for entry in entries]
    if known := [value for value in rates if value]:
        scale = amount_scale([v.y for v in known], (v.span[1] for v in known if v.span))
        note = "Bars are 95% intervals; an arrowhead marks one that is cut off."
        yield from _chart(history, "speed", "Items a second", rates, scale, note)
    valid = [_validity(entry) for entry in entries]
    lowest = min((value.y for value in valid if value), default=1)
    scale = Scale(max(min(lowest - 0.02, 0.9), 0), 1, format=".0%")
    yield from _chart(history, "validity", "Valid answers", valid, scale, "")


def _changed(entry: HistoryEntry) -> _Value | None:
    found = entry.labels
    if found is None or found.share is None or found.at_most is None:
        return None
    text = f"{percent(found.share)} changed, at most {percent(found.at_most)}"
    return _Value(found.share, (found.share, found.at_most), text)


def _rate(entry: HistoryEntry) -> _Value | None:
    if entry.valid_per_s is None:
        return None
    text = f"{figure(entry.valid_per_s)} items a second"
    return _Value(entry.valid_per_s, entry.valid_per_s_ci, text)


def _validity(entry: HistoryEntry) -> _Value | None:
    if entry.valid_share is None:
        return None
    return _Value(entry.valid_share, None, f"{percent(entry.valid_share)} valid")


def _events(entries: Sequence[HistoryEntry]) -> list[Spec]:
    return [{"x": number} for number, entry in enumerate(entries) if entry.differences]


def _chart(
    history: History,
    name: str,
    title: str,
    values: list[_Value | None],
    y: Scale,
    note: str,
    limit: float | None = None,
) -> Iterator[Chart]:
    """Yield the chart of one figure, if any run has it."""
    if any(values):
        narrow, wide = (_plot(history, values, y, limit, width) for width in (_NARROW, _WIDE))
        origin = "SIMULATED" if history.simulated else None
        yield Chart(f"history-{name}", title, [narrow], origin, note, wide=wide)


def _plot(
    history: History, values: list[_Value | None], y: Scale, limit: float | None, width: int
) -> Spec:
    """Return the Vega-Lite spec of one figure over the runs."""
    entries = history.entries
    rows = [
        {
            "x": number,
            "y": value.y,
            **y.span(value.span),
            "verdict": entry.gate.verdict if entry.gate else "first run",
            "about": f"{one_line(entry.run)}, {entry.created[:10]}: {value.text}",
        }
        for number, (entry, value) in enumerate(zip(entries, values, strict=True))
        if value
    ]
    at = {"x": _runs_axis(entries, width), "y": y.channel("y")}
    verdicts = [key for key in _MARKS if any(row["verdict"] == key for row in rows)]
    colour, shape = (
        {
            "field": "verdict",
            "scale": {"domain": verdicts, "range": [_MARKS[v][n] for v in verdicts]},
        }
        for n in (0, 1)
    )
    room = width / len(entries)
    rule: Spec = {"type": "rule", "aria": False}
    point = {"type": "point", "filled": True, "opacity": 1, "size": min(max(room, 4), 9) ** 2}
    layers = [
        layer(_events(entries), rule | {"color": SOFT, "strokeDash": [2, 3]}, {"x": at["x"]}),
        *span_layers(rows, "y", at | {"color": colour}, min(room / 2, 3)),
        layer(
            rows, point, at | {"color": colour, "shape": shape, "description": {"field": "about"}}
        ),
        *_first_move(history, at["x"]),
    ]
    if limit is not None:
        dashed = rule | {"color": VERMILION, "strokeDash": [5, 4]}
        layers.insert(0, layer([{"y": limit}], dashed, {"y": at["y"]}))
    return {"width": width, "height": _HEIGHT, "layer": layers}


def _runs_axis(entries: Sequence[HistoryEntry], width: int) -> Spec:
    """Return the x encoding: the runs in order, with as many of their names as fit."""
    names = [shorten_middle(entry.run, _NAME_CHARS) for entry in entries]
    room = min(_PIXELS_A_NAME, 7 * max(map(len, names)) + 14)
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


def _first_move(history: History, x: Spec) -> list[Spec]:
    """Return the layers that mark and name the first run at which something moved."""
    if not (moved := history.first_moved):
        return []
    number = history.entries.index(moved)
    rows = [{"x": number, "name": f"first change: {shorten_middle(moved.run, _NAME_CHARS)}"}]
    third = 3 * number // len(history.entries)
    text = {"type": "text", "align": ("left", "center", "right")[third], "y": -10, "aria": False}
    rule = {"type": "rule", "color": INK, "y": -3, "y2": _HEIGHT, "opacity": 0.6, "aria": False}
    return [layer(rows, rule, {"x": x}), layer(rows, text, {"x": x, "text": {"field": "name"}})]
