"""Line charts with a line for each setup: on one plot if they are few, else as small multiples."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from evalkit.report.charts.chart import BLUE, GREEN, VERMILION, Spec
from evalkit.report.charts.scales import Scale, amount_scale, load_scale, span_layers
from evalkit.text import one_line

_COLOURS = [BLUE, VERMILION, GREEN]
_PANELS_IN_A_PART = 6
_NAME_CHARS = 48
_SPLIT = "split(datum.{}, '\\n')"
_DODGE = 0.03  # of the width, between setups at one load


class Dot(NamedTuple):
    """A point on a setup's line, with the interval of `y`. `about` is its tooltip."""

    setup: str
    load: float
    x: float
    y: float
    interval: tuple[float, float] | None
    about: str


def series_parts(dots: Sequence[Dot], x_title: str, y_title: str) -> list[Spec]:
    """Return the specifications of a line chart through the points."""
    setups = list(dict.fromkeys(dot.setup for dot in dots))
    are_few = len(setups) <= len(_COLOURS)
    by_load = all(dot.x == dot.load for dot in dots)
    xs = [dot.x for dot in dots]
    x = load_scale(xs, 8 if are_few else 4) if by_load else amount_scale(xs)
    if not are_few and not by_load and x.ticks:
        x = replace(x, ticks=x.ticks[:: 1 + len(x.ticks) // 4])
    y = amount_scale([dot.y for dot in dots], (dot.interval[1] for dot in dots if dot.interval))
    position = {"x": x.channel("x", x_title), "y": y.channel("y", y_title)}
    names = {setup: _wrapped(setup, _NAME_CHARS if are_few else 22) for setup in setups}
    rows = [_row(dot, names[dot.setup], y) for dot in dots]
    if are_few:
        for row, dot in zip(rows, dots, strict=True) if by_load else ():
            row["x"] *= (x.high / x.low) ** (
                _DODGE * (setups.index(dot.setup) - (len(setups) - 1) / 2)
            )
        return [_single_plot(rows, list(names.values()), position)]
    titles = list(names.values())
    groups = (titles[n : n + _PANELS_IN_A_PART] for n in range(0, len(titles), _PANELS_IN_A_PART))
    return [
        _small_multiples([r for r in rows if r["setup"] in group], group, position)
        for group in groups
    ]


def single_plots(dots: Sequence[Dot], position: Spec, y: Scale) -> list[Spec]:
    """Return plots on the given axes, each with the lines of as many setups as have a colour."""
    names = {dot.setup: _wrapped(dot.setup, _NAME_CHARS) for dot in dots}
    rows = [_row(dot, names[dot.setup], y) for dot in dots]
    titles = list(names.values())
    groups = (titles[n : n + len(_COLOURS)] for n in range(0, len(titles), len(_COLOURS)))
    return [
        _single_plot([row for row in rows if row["setup"] in group], group, position)
        for group in groups
    ]


def _wrapped(name: str, width: int) -> str:
    return "\n".join(textwrap.wrap(one_line(name), width))


def _row(dot: Dot, name: str, y: Scale) -> Spec:
    """Return a dot as a row of chart data, with its interval clamped to the y axis."""
    return dot._asdict() | {"setup": name, "interval": None} | y.span(dot.interval)


def _layers(position: Spec, colour: Spec, shape: Spec, size: int) -> list[Spec]:
    """Return the Vega-Lite layers for the lines, the interval bars and the points."""
    line = {"type": "line", "strokeWidth": 1.5, "aria": False}
    point = {"type": "point", "filled": True, "size": size, "opacity": 1}
    return [
        {"mark": line, "encoding": position | colour | {"order": {"field": "load"}}},
        *span_layers(None, "y", position | colour, 3),
        {
            "mark": point,
            "encoding": position | colour | shape | {"description": {"field": "about"}},
        },
    ]


def _single_plot(rows: list[Spec], names: list[str], position: Spec) -> Spec:
    """Return the Vega-Lite spec that draws every setup's line on one plot."""
    legend = {"direction": "vertical", "labelExpr": _SPLIT.format("label")}
    colour = {"field": "setup", "scale": {"domain": names, "range": _COLOURS}, "legend": legend}
    shape = {"field": "setup", "scale": {"domain": names}, "legend": legend}
    layers = _layers(position, {"color": colour}, {"shape": shape}, 60)
    return {"data": {"values": rows}, "width": 290, "height": 210, "layer": layers}


def _small_multiples(rows: list[Spec], names: list[str], position: Spec) -> Spec:
    """Return the Vega-Lite spec that draws each setup's line on a small plot of its own."""
    header = {"title": None, "labelExpr": _SPLIT.format("value"), "labelPadding": 4}
    # The plots are too small for "(log scale)" beside a title.
    position = {
        axis: channel | {"title": channel["title"].replace(" (", "\n(").split("\n")}
        for axis, channel in position.items()
    }
    layers = _layers(position, {"color": {"value": BLUE}}, {}, 30)
    return {
        "data": {"values": rows},
        "facet": {"field": "setup", "sort": names, "header": header},
        "columns": 2,
        "spacing": 14,
        "spec": {"width": 138, "height": 90, "layer": layers},
    }
