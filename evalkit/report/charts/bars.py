"""Horizontal bar charts, with one bar for each setup below its full name."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from evalkit.report.charts.chart import INK, Spec, layer
from evalkit.report.charts.scales import Scale, span_layers
from evalkit.text import one_line

_WIDTH = 320
_NAME_CHARS = 52
_LINE = 14
_BAR = 9
_GAP = 9
_MOST_IN_A_PART = 17


class Segment(NamedTuple):
    """A segment of a stacked bar. `kind` selects its colour, and `about` is its tooltip."""

    kind: str
    low: float
    high: float
    about: str


class Bar(NamedTuple):
    """A named bar, with an optional confidence interval."""

    name: str
    segments: list[Segment]
    interval: tuple[float, float] | None = None


def bar_parts(
    bars: Sequence[Bar], scale: Scale, unit: str, colours: Mapping[str, str]
) -> list[Spec]:
    """Return the bars as one or more specifications of about equal height."""
    size = math.ceil(len(bars) / math.ceil(len(bars) / _MOST_IN_A_PART))
    seen = {segment.kind for bar in bars for segment in bar.segments}
    used = {kind: colour for kind, colour in colours.items() if kind in seen}
    return [_part(bars[n : n + size], scale, unit, used) for n in range(0, len(bars), size)]


def _part(bars: Sequence[Bar], scale: Scale, unit: str, colours: Mapping[str, str]) -> Spec:
    """Return the Vega-Lite spec of one plot of bars, with their names and intervals."""
    names = []
    segments = list[Spec]()
    intervals = []
    y = 0.0
    for bar in bars:
        lines = textwrap.wrap(one_line(bar.name), _NAME_CHARS)
        names.append({"lines": lines, "y": y})
        y += _LINE * len(lines) + _BAR / 2
        segments += [
            segment._asdict() | {"low": scale.clamp(segment.low), "y": y}
            for segment in bar.segments
        ]
        if bar.interval:
            intervals.append(scale.span(bar.interval) | {"y": y})
        y += _BAR / 2 + _GAP
    span = {"x": scale.channel("low", unit), "x2": {"field": "high"}}
    span["x"]["axis"]["grid"] = False
    colour = {
        "field": "kind",
        "scale": {"domain": list(colours), "range": list(colours.values())},
        "legend": {"columns": 3, "symbolType": "square", "symbolStrokeWidth": 6}
        if len(colours) > 1
        else None,
    }
    rule: Spec = {"type": "rule", "y": {"expr": "datum.y"}}
    text = {
        "type": "text",
        "align": "left",
        "baseline": "top",
        "x": 0,
        "y": rule["y"],
        "lineHeight": _LINE,
    }
    layers = [
        layer(names, text | {"aria": False}, {"text": {"field": "lines"}}),
        layer(
            segments,
            rule | {"strokeWidth": _BAR},
            span | {"color": colour, "description": {"field": "about"}},
        ),
        *span_layers(
            intervals,
            "x",
            {"x": span["x"], "y": {"value": rule["y"]}, "color": {"value": INK}},
            1.5,
        ),
    ]
    return {"width": _WIDTH, "height": y, "layer": layers}
