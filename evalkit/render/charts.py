"""Bar and line charts as Vega-Lite specs, with their scales, theme and SVG or PNG output."""

import json
import math
import pickle
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from evalkit.errors import EvalkitError
from evalkit.text import one_line

Spec = dict[str, Any]

# The page's style sheet knows these three, and changes them in its dark theme.
INK = "#1c2430"
SOFT = "#5a6575"
GRID = "#e3e7ec"
# Okabe and Ito's colours, which stay apart for colour-blind readers; shapes do it in grey print.
BLUE = "#0072b2"
VERMILION = "#d55e00"
GREEN = "#009e73"
PINK = "#cc79a7"
ORANGE = "#e69f00"
SKY = "#56b4e9"
FONT_SIZE = 12

_AXIS_TEXT = {
    "labelColor": SOFT,
    "titleColor": SOFT,
    "labelFontSize": 11,
    "titleFontWeight": "normal",
}
_CONFIG = {
    "font": "Liberation Sans, Arial, sans-serif",
    "view": {"stroke": None},
    "text": {"color": INK, "fontSize": FONT_SIZE},
    "title": {"anchor": "start", "fontSize": 15, "color": INK, "subtitleFontSize": FONT_SIZE},
    "axis": _AXIS_TEXT | {"gridColor": GRID, "domainColor": SOFT, "tickColor": SOFT},
    "header": {"labelColor": INK, "labelFontSize": FONT_SIZE, "labelAnchor": "start"},
    "legend": {
        "orient": "bottom",
        "title": None,
        "labelColor": INK,
        "labelFontSize": FONT_SIZE,
        "labelLimit": 0,
        "symbolOpacity": 1,
    },
}
_DESCRIBED_MARK = re.compile(r'<(path|line) (aria-label="([^"]*)"[^>]*)/>')

_DRAWING_PROGRAM = """
import json, pickle, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import vl_convert
function, specs, options = pickle.load(sys.stdin.buffer)
images = [getattr(vl_convert, function)(spec, **options) for spec in json.loads(specs)]
pickle.dump(images, sys.stdout.buffer)
"""
_MAX_DRAWING_S = 300

_MIN_LOG_SCALE_RATIO = 10  # the highest value over the lowest
_MAX_TICKS = 6
_ARROW_DIRECTIONS = {"x": ("left", "right"), "y": ("down", "up")}

_BAR_PLOT_WIDTH_PX = 320
_BAR_NAME_CHARS = 52
_LINE_HEIGHT_PX = 14
_BAR_HEIGHT_PX = 9
_BAR_GAP_PX = 9
_MAX_BARS_PER_PART = 17

LINE_COLOURS = [BLUE, VERMILION, GREEN, PINK, ORANGE, SKY, SOFT, "#7b4fb0"]
_LEGEND_NAME_CHARS = 48
_SPLIT_LINES_EXPR = "split(datum.{}, '\\n')"
_DODGE_SHARE = 0.06  # of the width, over which the setups at one load are spread


@dataclass(frozen=True)
class Chart:
    """A chart: phone-width parts on a page, or a single titled image when it is exported."""

    name: str
    title: str
    parts: list[Spec]
    origin: str | None = None  # of the figures, where they are simulated or published
    note: str = ""
    wide: Spec | None = None  # shown in place of the parts on a wide screen
    key: list[str] = field(default_factory=list)  # for standalone images; a page has a table

    def standalone_spec(self) -> Spec:
        """Return the Vega-Lite spec of the whole chart as one image, with its title and notes."""
        below = [*filter(None, [self.origin]), *textwrap.wrap(self.note, 70), *self.key]
        parts = [self.wide] if self.wide else self.parts
        return {
            "concat": parts,
            "columns": 3,
            "resolve": {"legend": {"color": "shared"}},
            "title": {"text": self.title, "subtitle": below},
            "config": _CONFIG,
        }


def layer(rows: list[Spec], mark: Spec, encoding: Spec) -> Spec:
    """Return a Vega-Lite layer that holds its own data."""
    return {"data": {"values": rows}, "mark": mark, "encoding": encoding}


class CannotDraw(EvalkitError):
    """The chart library cannot run within this process's limit on memory."""


def draw(kind: Literal["svg", "png"], specs: list[Spec], **options: Any) -> list[Any]:
    """Render each spec as SVG text or PNG bytes. Raises CannotDraw.

    The library reserves about 64 GB of address space, and aborts its process if it cannot. So under
    a limit on memory it gets a process of its own.
    """
    if not specs:
        return []
    function = f"vegalite_to_{kind}"
    options["allowed_base_urls"] = []
    if not (limit := _memory_limit()):
        import vl_convert

        return [getattr(vl_convert, function)(spec, **options) for spec in specs]
    job = pickle.dumps((function, json.dumps(specs), options))
    command = [sys.executable, "-P", "-c", _DRAWING_PROGRAM]
    try:
        done = subprocess.run(
            command, input=job, capture_output=True, check=True, timeout=_MAX_DRAWING_S
        )
    except (OSError, subprocess.SubprocessError):
        raise CannotDraw(
            f"the chart library cannot run under this limit on memory ({limit}): "
            "lift it, or make the report on another machine"
        ) from None
    return list(pickle.loads(done.stdout))


def _memory_limit() -> str | None:
    """Return any limit on this process's memory, as the command that sets it."""
    if sys.platform != "win32":
        import resource

        for flag, kind in (("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA)):
            if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                return f"ulimit {flag} {size // 1024}"
    return None


def inline_svgs(parts: list[Spec]) -> list[str]:
    """Render charts' parts as SVG for a page, with a tooltip on each described mark."""
    svgs = draw("svg", [part | {"config": _CONFIG, "background": None} for part in parts])
    # Vega has escaped the text.
    return [_DESCRIBED_MARK.sub(r"<\1 \2><title>\3</title></\1>", svg) for svg in svgs]


@dataclass(frozen=True)
class Scale:
    """The range, ticks and number format of a linear or logarithmic axis."""

    low: float
    high: float
    is_log: bool = False
    ticks: Sequence[float] | None = None
    format: str = ",~r"

    def clamp(self, value: float) -> float:
        """Clamp a value to the axis's range."""
        return min(max(value, self.low), self.high)

    def position(self, value: float) -> float:
        """Return a value's position along the axis, from 0 to 1."""
        transform = math.log if self.is_log else float
        at, low, high = map(transform, (self.clamp(value), self.low, self.high))
        return (at - low) / (high - low)

    def span(self, interval: tuple[float, float] | None) -> Spec:
        """Return an interval as chart data: its ends on the axis, and whether either is cut off."""
        if interval is None:
            return {"low": None, "high": None, "cut_low": False, "cut_high": False}
        low, high = map(self.clamp, interval)
        return {
            "low": low,
            "high": high,
            "cut_low": low > interval[0],
            "cut_high": high < interval[1],
        }

    def channel(self, field: str, title: str | None = None) -> Spec:
        """Return the Vega-Lite encoding that plots a field on this axis."""
        kind = "linear"
        if self.is_log:
            kind = "log"
            title = f"{title} (log scale)" if title else "log scale"
        ticks = {"values": list(self.ticks)} if self.ticks else {"tickCount": 4}
        return {
            "field": field,
            "type": "quantitative",
            "title": title or None,
            "scale": {"type": kind, "domain": [self.low, self.high], "nice": False, "clamp": True},
            "axis": ticks | {"format": self.format, "labelFlush": False},
        }


def amount_scale(values: Sequence[float], bounds: Iterable[float] = ()) -> Scale:
    """Return a scale for non-negative values: logarithmic if they span a factor of ten.

    `bounds` are the upper ends of intervals. They extend the scale only so far, and are cut off
    beyond that.
    """
    low = min(values)
    high = max(values) or 1
    top = min(max([high, *bounds]), 1.5 * high)
    if low <= 0 or high < _MIN_LOG_SCALE_RATIO * low:
        return Scale(0, top * 1.08)
    low = low / 1.5
    top = top * 1.3
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(top)) + 1)
    for steps in ((1, 2, 5), (1, 3), (1,)):
        ticks = [tick for n in powers for step in steps if low <= (tick := step * 10.0**n) <= top]
        if len(ticks) <= _MAX_TICKS:
            break
    return Scale(low, top, is_log=True, ticks=ticks)


def _load_scale(loads: Sequence[float], max_ticks: int) -> Scale:
    """Return a logarithmic scale with ticks at the measured loads."""
    levels = sorted(set(loads))
    margin = max((levels[-1] / levels[0]) ** 0.08, 1.15)
    ticks = levels[:: math.ceil(len(levels) / max_ticks)]
    return Scale(levels[0] / margin, levels[-1] * margin, is_log=True, ticks=ticks)


def share_scale(values: Sequence[float]) -> Scale:
    """Return a percentage scale, with room around the values for their labels."""
    spread = max(max(values) - min(values), 0.08)
    low = max(values) - 1.15 * spread
    high = max(values) + 0.25 * spread
    step = next(step for step in (2, 5, 10, 20, 25) if high - low <= 0.06 * step)
    ticks = [n / 100 for n in range(0, 101, step) if low <= n / 100 <= high]
    return Scale(low, high, ticks=ticks, format=".0%")


def span_layers(rows: list[Spec] | None, axis: str, at: Spec, width: float) -> list[Spec]:
    """Return layers that draw the rows' intervals, with an arrowhead where one is cut off.

    `at` encodes the points, and intervals run along `axis`. Without `rows`, they take
    the plot's data.
    """
    quiet: Spec = {"aria": False, "opacity": 0.45}
    ends = {axis: at[axis] | {"field": "low"}, f"{axis}2": {"field": "high"}}
    layers: list[Spec] = [
        {"mark": quiet | {"type": "rule", "strokeWidth": width}, "encoding": at | ends}
    ]
    for end, direction in zip(("low", "high"), _ARROW_DIRECTIONS[axis], strict=True):
        arrow = {"type": "point", "shape": f"triangle-{direction}", "size": 70, "filled": False}
        layers.append(
            {
                "transform": [{"filter": f"datum.cut_{end}"}],
                "mark": quiet | arrow | {"opacity": 0.8, "strokeWidth": 1.2},
                "encoding": at | {axis: at[axis] | {"field": end}},
            }
        )
    if rows is None:
        return layers
    return [part | {"data": {"values": rows}} for part in layers]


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
    size = math.ceil(len(bars) / math.ceil(len(bars) / _MAX_BARS_PER_PART))
    seen = {segment.kind for bar in bars for segment in bar.segments}
    used = {kind: colour for kind, colour in colours.items() if kind in seen}
    return [_bar_plot(bars[n : n + size], scale, unit, used) for n in range(0, len(bars), size)]


def _bar_plot(bars: Sequence[Bar], scale: Scale, unit: str, colours: Mapping[str, str]) -> Spec:
    """Return the Vega-Lite spec of one plot of bars, with their names and intervals."""
    names = []
    segments = list[Spec]()
    intervals = []
    y = 0.0
    for bar in bars:
        lines = textwrap.wrap(one_line(bar.name), _BAR_NAME_CHARS)
        names.append({"lines": lines, "y": y})
        y += _LINE_HEIGHT_PX * len(lines) + _BAR_HEIGHT_PX / 2
        segments += [
            segment._asdict() | {"low": scale.clamp(segment.low), "y": y}
            for segment in bar.segments
        ]
        if bar.interval:
            intervals.append(scale.span(bar.interval) | {"y": y})
        y += _BAR_HEIGHT_PX / 2 + _BAR_GAP_PX
    span = {"x": scale.channel("low", unit), "x2": {"field": "high"}}
    span["x"]["axis"]["grid"] = False
    legend = None
    if len(colours) > 1:
        legend = {"columns": 3, "symbolType": "square", "symbolStrokeWidth": 6}
    colour = {
        "field": "kind",
        "scale": {"domain": list(colours), "range": list(colours.values())},
        "legend": legend,
    }
    rule: Spec = {"type": "rule", "y": {"expr": "datum.y"}}
    text = {
        "type": "text",
        "align": "left",
        "baseline": "top",
        "x": 0,
        "y": rule["y"],
        "lineHeight": _LINE_HEIGHT_PX,
    }
    layers = [
        layer(names, text | {"aria": False}, {"text": {"field": "lines"}}),
        layer(
            segments,
            rule | {"strokeWidth": _BAR_HEIGHT_PX},
            span | {"color": colour, "description": {"field": "about"}},
        ),
        *span_layers(
            intervals,
            "x",
            {"x": span["x"], "y": {"value": rule["y"]}, "color": {"value": INK}},
            1.5,
        ),
    ]
    return {"width": _BAR_PLOT_WIDTH_PX, "height": y, "layer": layers}


class Dot(NamedTuple):
    """A point on a setup's line, with the interval of `y`. `about` is its tooltip."""

    setup: str
    load: float
    x: float
    y: float
    interval: tuple[float, float] | None
    about: str


def line_plots(dots: Sequence[Dot], x_title: str, y_title: str) -> tuple[Spec, Spec]:
    """Return a narrow and a wide plot of a line for each setup, against the load."""
    setups = list(dict.fromkeys(dot.setup for dot in dots))
    x = _load_scale([dot.x for dot in dots], 8)
    y = amount_scale([dot.y for dot in dots], (dot.interval[1] for dot in dots if dot.interval))
    position = {"x": x.channel("x", x_title), "y": y.channel("y", y_title)}
    apart = []
    for dot in dots:  # so that the setups' points do not cover each other
        from_middle = (setups.index(dot.setup) + 0.5) / len(setups) - 0.5
        apart.append(dot._replace(x=dot.x * (x.high / x.low) ** (_DODGE_SHARE * from_middle)))
    narrow = single_plots(apart, position, y)[0]
    return narrow, narrow | {"width": 680, "height": 300}


def single_plots(dots: Sequence[Dot], position: Spec, y: Scale) -> list[Spec]:
    """Return plots on the given axes, each with the lines of as many setups as have a colour."""
    names = {dot.setup: _wrapped(dot.setup, _LEGEND_NAME_CHARS) for dot in dots}
    rows = [_dot_row(dot, names[dot.setup], y) for dot in dots]
    groups = _split_by_setup(rows, list(names.values()), len(LINE_COLOURS))
    return [_single_plot(group_rows, group, position) for group_rows, group in groups]


def _split_by_setup(
    rows: list[Spec], names: list[str], size: int
) -> Iterator[tuple[list[Spec], list[str]]]:
    """Yield the rows and the names of `size` setups at a time."""
    for start in range(0, len(names), size):
        group = names[start : start + size]
        yield [row for row in rows if row["setup"] in group], group


def _wrapped(name: str, width: int) -> str:
    return "\n".join(textwrap.wrap(one_line(name), width))


def _dot_row(dot: Dot, name: str, y: Scale) -> Spec:
    """Return a dot as a row of chart data, with its interval clamped to the y axis."""
    return dot._asdict() | {"setup": name, "interval": None} | y.span(dot.interval)


def _single_plot(rows: list[Spec], names: list[str], position: Spec) -> Spec:
    """Return the Vega-Lite spec that draws every setup's line on one plot."""
    legend = {"direction": "vertical", "labelExpr": _SPLIT_LINES_EXPR.format("label")}
    colour = {
        "field": "setup",
        "scale": {"domain": names, "range": LINE_COLOURS},
        "legend": legend,
    }
    shape = {"field": "setup", "scale": {"domain": names}, "legend": legend}
    at = position | {"color": colour}
    line = {"type": "line", "strokeWidth": 1.5, "aria": False}
    point = {"type": "point", "filled": True, "size": 60, "opacity": 1}
    layers = [
        {"mark": line, "encoding": at | {"order": {"field": "load"}}},
        *span_layers(None, "y", at, 3),
        {"mark": point, "encoding": at | {"shape": shape, "description": {"field": "about"}}},
    ]
    return {"data": {"values": rows}, "width": 290, "height": 210, "layer": layers}
