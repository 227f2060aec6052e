"""A line for each setup: together where they are few, and otherwise in a small panel each."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from evalkit.report.charts.chart import BLUE, GREEN, VERMILION, Spec
from evalkit.report.charts.scales import Scale, of_amounts, of_loads
from evalkit.text import one_line

_COLOURS = [BLUE, VERMILION, GREEN]
_PANELS_IN_A_PART = 6
_SPLIT = "split(datum.{}, '\\n')"
_APART = 0.03  # of the width, between setups at one load


class Dot(NamedTuple):
    setup: str
    load: float
    x: float
    y: float
    interval: tuple[float, float] | None
    about: str


def series_parts(dots: Sequence[Dot], x_title: str, y_title: str) -> list[Spec]:
    setups = list(dict.fromkeys(one.setup for one in dots))
    are_few, by_load = len(setups) <= len(_COLOURS), all(one.x == one.load for one in dots)
    xs = [one.x for one in dots]
    x = of_loads(xs, 8 if are_few else 4) if by_load else of_amounts(xs)
    if not are_few and not by_load and x.ticks:
        x = replace(x, ticks=x.ticks[:: 1 + len(x.ticks) // 4])
    y = of_amounts([one.y for one in dots], (one.interval[1] for one in dots if one.interval))
    position = {"x": x.channel("x", x_title), "y": y.channel("y", y_title)}
    names = {one: "\n".join(textwrap.wrap(one_line(one), 48 if are_few else 22)) for one in setups}
    rows = [_row(one, names[one.setup], y) for one in dots]
    if are_few:
        for row, one in zip(rows, dots, strict=True) if by_load else ():
            row["x"] *= (x.high / x.low) ** (
                _APART * (setups.index(one.setup) - (len(setups) - 1) / 2)
            )
        return [_together(rows, list(names.values()), position)]
    every = list(names.values())
    groups = (every[n : n + _PANELS_IN_A_PART] for n in range(0, len(every), _PANELS_IN_A_PART))
    return [_panels([r for r in rows if r["setup"] in own], own, position) for own in groups]


def _row(dot: Dot, name: str, y: Scale) -> Spec:
    low, high = map(y.within, dot.interval) if dot.interval else (None, None)
    return dot._asdict() | {"setup": name, "low": low, "high": high, "interval": None}


def _layers(position: Spec, colour: Spec, shape: Spec, size: int) -> list[Spec]:
    bar = position | {"y": position["y"] | {"field": "low"}, "y2": {"field": "high"}}
    quiet: Spec = {"aria": False}
    layers = [
        (
            quiet | {"type": "line", "strokeWidth": 1.5},
            position | colour | {"order": {"field": "load"}},
        ),
        (quiet | {"type": "rule", "strokeWidth": 3, "opacity": 0.35}, bar | colour),
        (
            {"type": "point", "filled": True, "size": size, "opacity": 1},
            position | colour | shape | {"description": {"field": "about"}},
        ),
    ]
    return [{"mark": mark, "encoding": encoding} for mark, encoding in layers]


def _together(rows: list[Spec], names: list[str], position: Spec) -> Spec:
    legend = {"direction": "vertical", "labelExpr": _SPLIT.format("label")}
    colour = {"field": "setup", "scale": {"domain": names, "range": _COLOURS}, "legend": legend}
    shape = {"field": "setup", "scale": {"domain": names}, "legend": legend}
    layers = _layers(position, {"color": colour}, {"shape": shape}, 60)
    return {"data": {"values": rows}, "width": 290, "height": 210, "layer": layers}


def _panels(rows: list[Spec], names: list[str], position: Spec) -> Spec:
    header = {"title": None, "labelExpr": _SPLIT.format("value"), "labelPadding": 4}
    layers = _layers(position, {"color": {"value": BLUE}}, {}, 30)
    return {
        "data": {"values": rows},
        "facet": {"field": "setup", "sort": names, "header": header},
        "columns": 2,
        "spacing": 14,
        "spec": {"width": 138, "height": 90, "layer": layers},
    }
