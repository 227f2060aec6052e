"""The charts of a race's report.

The frontier chart, which a tune shows too, plots each setup's speed against the labels or the
accuracy that it keeps, and places a label beside each point. The other charts are lines and bars.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec.structs import astuple
from rich.cells import cell_len

from evalkit.analysis.decision import Analysis, SetupResult
from evalkit.analysis.figures import ClassificationFigures, Figures, Review
from evalkit.analysis.statistics import group_by_key, wilson
from evalkit.analysis.words import distinct_name, interval
from evalkit.render.charts import (
    BLUE,
    FONT_SIZE,
    GREEN,
    LINE_COLOURS,
    ORANGE,
    PINK,
    SKY,
    SOFT,
    VERMILION,
    Bar,
    Chart,
    Dot,
    Scale,
    Segment,
    Spec,
    amount_scale,
    bar_parts,
    layer,
    line_plots,
    share_scale,
    single_plots,
)
from evalkit.store.race import Condition
from evalkit.task.answers import OUTCOMES
from evalkit.text import figure, one_line, percent
from evalkit.verbs.race.tables import with_confidence

Role = Literal["chosen", "baseline", "ruled out", "other"]
_Pixel = tuple[float, float]

# In order of importance: the earlier roles are drawn on top, and labelled first.
_ROLE_COLOURS = {"chosen": GREEN, "baseline": SOFT, "ruled out": VERMILION, "other": BLUE}
_ROLE_SHAPES = {
    "chosen": "diamond",
    "baseline": "square",
    "ruled out": "triangle-down",
    "other": "circle",
}

_MAX_NAMED_POINTS = 10  # more are numbered instead
_MAX_LINES_IN_A_SMALL_CHART = 3
_MAX_LABEL_CHARS = 26
_POINT_SIZE_PX = 14
_LABEL_PADDING_PX = 2
_SAME_SPOT_PX = 4  # points nearer than this hide each other
_LABEL_DISTANCES_PX = (6, 16, 28, 44, 62, 82, 104, 130, 160)
# The directions in which a label may lie from its point, as shares of a full turn: above first.
_LABEL_TURNS = [n / 16 for n in (12, 0, 8, 4, 14, 10, 2, 6, 13, 11, 3, 5, 15, 9, 1, 7)]

_SPEED_UNIT = "items a second"
_GREY = "#999999"
_BROWN = "#8c564b"
_PURPLE = "#7b4fb0"
_OLIVE = "#c9c144"
_FAILURE_COLOURS = [_GREY, SOFT, _BROWN, VERMILION, PINK, _PURPLE, ORANGE, _OLIVE, SKY, BLUE]
_OUTCOME_COLOURS = dict(zip(OUTCOMES, [*_FAILURE_COLOURS, GREEN], strict=True))
_SHARE_SCALE = Scale(0, 1, format=".0%")
_REVIEW_SCALE = Scale(0, 1, ticks=(0, 0.2, 0.4, 0.6, 0.8, 1), format=".0%")


class Box(NamedTuple):
    """A rectangle, in pixels."""

    x: float  # of its centre
    y: float
    width: float
    height: float

    def overlaps(self, other: "Box") -> bool:
        """Return whether the two boxes overlap."""
        return (
            abs(self.x - other.x) < (self.width + other.width) / 2
            and abs(self.y - other.y) < (self.height + other.height) / 2
        )

    def nearest_to(self, x: float, y: float) -> tuple[float, float]:
        """Return the point of the box that is nearest to (x, y)."""
        return (
            min(max(x, self.x - self.width / 2), self.x + self.width / 2),
            min(max(y, self.y - self.height / 2), self.y + self.height / 2),
        )


def _place_labels(names: Sequence[str], at: Sequence[tuple[float, float]], plot: Box) -> list[Box]:
    """Place each point's label where it overlaps least. Earlier names get the nearer places."""
    taken = [Box(x, y, _POINT_SIZE_PX, _POINT_SIZE_PX) for x, y in at]
    for name, point in zip(names, at, strict=True):
        places = list(_candidate_boxes(name, *point, plot))
        free = (box for box in places if not any(map(box.overlaps, taken)))
        taken.append(next(free, None) or min(places, key=lambda box: sum(map(box.overlaps, taken))))
    return taken[len(at) :]


def _candidate_boxes(name: str, x: float, y: float, plot: Box) -> Iterator[Box]:
    """Yield the candidate boxes for a point's label, nearest first, all inside the plot."""
    width = 0.58 * FONT_SIZE * cell_len(name) + 2 * _LABEL_PADDING_PX
    height = FONT_SIZE + _LABEL_PADDING_PX
    room = Box(plot.x, plot.y, plot.width - width, plot.height - height)
    for distance in _LABEL_DISTANCES_PX:
        for turn in _LABEL_TURNS:
            across = math.cos(turn * math.tau) * (distance + (width + _POINT_SIZE_PX) / 2)
            down = math.sin(turn * math.tau) * (distance + (height + _POINT_SIZE_PX) / 2)
            yield Box(*room.nearest_to(x + across, y + down), width, height)


class SetupPoint(NamedTuple):
    """A setup as a point of the chart: its rate, and the share of labels or accuracy kept."""

    number: int  # its row in the table of setups
    name: str
    full_name: str  # with its load, for the tooltip
    rate: float
    kept: float
    role: Role
    is_eligible: bool = True  # it is not ruled out for something that the chart does not show


class Axes(NamedTuple):
    """The titles of the two axes, and the height of the tolerance line."""

    speed: str
    kept: str
    floor: float | None = None  # the least that may be kept


def _role_of(setup: SetupResult, roles: Mapping[Condition | None, Role]) -> Role:
    """Return the role that sets a setup's colour. `roles` has the chosen one and the baseline."""
    return roles.get(setup.condition, "ruled out" if setup.violations else "other")


def setup_points(
    setups: Sequence[SetupResult],
    kept: Mapping[Condition, float],
    roles: Mapping[Condition | None, Role],
) -> list[SetupPoint]:
    """Return a point for each setup that has a rate, and a share of labels or accuracy `kept`."""
    return [
        SetupPoint(
            number,
            distinct_name(setup.condition, [other.condition for other in setups]),
            str(setup.condition),
            setup.valid_per_s,
            kept[setup.condition],
            _role_of(setup, roles),
            all(violation.is_about_labels for violation in setup.violations),
        )
        for number, setup in enumerate(setups, 1)
        if setup.condition in kept and setup.valid_per_s
    ]


def frontier_chart(setups: Sequence[SetupPoint], axes: Axes, origin: str | None) -> Iterator[Chart]:
    """Yield the scatter plot, if it has points. Too many or too long names become numbers."""
    if not setups:
        return
    are_named = len(setups) <= _MAX_NAMED_POINTS and all(
        len(setup.name) <= _MAX_LABEL_CHARS for setup in setups
    )
    note = "Up and to the right is better. The solid line joins the best trade-offs."
    if axes.floor is not None:
        note += " Below the dashed line, too much changes."
    key = []
    if not are_named:
        note += " Numbers are those of the table of setups."
        key = [f"{setup.number}. {one_line(setup.name)}" for setup in setups]
    height = 260 + 4 * len(setups)
    yield Chart(
        "frontier",
        f"Speed against {axes.kept}",
        [_scatter_plot(setups, axes, Box(145, height / 2, 290, height), are_named)],
        origin,
        note,
        wide=_scatter_plot(setups, axes, Box(340, height / 2, 680, height), are_named),
        key=key,
    )


def _scatter_plot(setups: Sequence[SetupPoint], axes: Axes, plot: Box, are_named: bool) -> Spec:
    """Return the Vega-Lite spec of the scatter plot, with setups marked by name or by number."""
    x = amount_scale([setup.rate for setup in setups])
    y = share_scale([*(setup.kept for setup in setups), *filter(None, [axes.floor])])
    position = {"x": x.channel("rate", axes.speed), "y": y.channel("kept", axes.kept)}
    by_role = sorted(setups, key=lambda setup: list(_ROLE_COLOURS).index(setup.role))
    names = [one_line(setup.name) if are_named else str(setup.number) for setup in by_role]
    at = [
        (x.position(setup.rate) * plot.width, (1 - y.position(setup.kept)) * plot.height)
        for setup in by_role
    ]
    line = {"type": "line", "interpolate": "step-before", "color": SOFT, "strokeWidth": 1.5}
    layers = [
        layer(_pareto_frontier(setups), line | {"aria": False}, position),
        *_label_layers(_group_by_spot(names, at), plot),
        _point_layer(by_role[::-1], axes, position),
    ]
    if axes.floor is not None:
        rule = {"type": "rule", "strokeDash": [5, 4], "color": VERMILION, "aria": False}
        layers.insert(0, layer([{"kept": axes.floor}], rule, {"y": position["y"]}))
    return {"width": plot.width, "height": plot.height, "layer": layers}


def _pareto_frontier(setups: Sequence[SetupPoint]) -> list[Spec]:
    """Return the corners of the Pareto frontier, from the slowest to the fastest."""
    best: list[Spec] = []
    for setup in sorted(setups, key=lambda setup: (-setup.rate, -setup.kept)):
        if setup.is_eligible and (not best or setup.kept > best[-1]["kept"]):
            best.append({"rate": setup.rate, "kept": setup.kept})
    if best:
        best.append(best[-1] | {"rate": min(setup.rate for setup in setups)})
    return best[::-1]


def _point_layer(setups: Sequence[SetupPoint], axes: Axes, position: Spec) -> Spec:
    """Return the layer with a point for each setup, coloured and shaped by its role."""
    roles = [role for role in _ROLE_COLOURS if any(setup.role == role for setup in setups)]
    rows = [
        {
            "rate": setup.rate,
            "kept": setup.kept,
            "role": setup.role,
            "about": f"{one_line(setup.full_name)}: {figure(setup.rate)} {axes.speed}, "
            f"{percent(setup.kept)} {axes.kept} ({setup.role})",
        }
        for setup in setups
    ]
    by_role = {
        channel: {"field": "role", "scale": {"domain": roles, "range": [marks[r] for r in roles]}}
        for channel, marks in (("color", _ROLE_COLOURS), ("shape", _ROLE_SHAPES))
    }
    size = {"expr": "datum.role == 'chosen' ? 230 : 80"}
    mark = {"type": "point", "filled": True, "opacity": 0.9, "size": size}
    return layer(rows, mark, position | by_role | {"description": {"field": "about"}})


def _group_by_spot(names: list[str], at: list[_Pixel]) -> list[tuple[_Pixel, list[str]]]:
    """Group the names of points that hide each other, so that they share one label."""
    spots: list[tuple[_Pixel, list[str]]] = []
    for name, point in zip(names, at, strict=True):
        near = (group for spot, group in spots if math.dist(spot, point) < _SAME_SPOT_PX)
        roomy = (group for group in near if len(", ".join([*group, name])) <= _MAX_LABEL_CHARS)
        if group := next(roomy, None):
            group.append(name)
        else:
            spots.append((point, [name]))
    return spots


def _label_layers(spots: list[tuple[_Pixel, list[str]]], plot: Box) -> list[Spec]:
    """Return the layers for the labels, and for the leader lines that join them to points."""
    at = [spot for spot, _ in spots]
    names = [", ".join(group) for _, group in spots]
    texts = []
    leaders = []
    for name, (x, y), box in zip(names, at, _place_labels(names, at, plot), strict=True):
        texts.append({"name": name, "x": box.x, "y": box.y})
        end = box.nearest_to(x, y)
        leaders.append({"x": x, "y": y, "x2": end[0], "y2": end[1]})

    pixels = {key: {"value": {"expr": f"datum.{key}"}} for key in ("x", "y", "x2", "y2")}
    rule = {"type": "rule", "color": SOFT, "strokeWidth": 0.8, "aria": False}
    text = {"type": "text", "baseline": "middle", "aria": False}
    at_the_box = {"x": pixels["x"], "y": pixels["y"], "text": {"field": "name"}}
    return [layer(leaders, rule, pixels), layer(texts, text, at_the_box)]


def _origin(report: Analysis) -> str | None:
    """Return the caption for figures that were not measured on a model, if these are such."""
    if report.simulated:
        return "SIMULATED"
    return "Published figures" if report.published else None


def _roles(report: Analysis) -> dict[Condition | None, Role]:
    chosen = report.decision.condition if report.decision else None
    return {report.baseline: "baseline", chosen: "chosen"}


def frontier_charts(report: Analysis) -> Iterator[Chart]:
    """Yield the frontier chart: by accuracy if there are references, as the recommendation is."""
    kept = {f.condition: f.accuracy for f in report.classified if f.accuracy is not None}
    axes = Axes(_SPEED_UNIT, "accuracy")
    if not kept:
        kept = {f.condition: f.agreement.share for f in report.classified if f.agreement}
        axes = Axes(_SPEED_UNIT, "same labels")
    yield from frontier_chart(
        setup_points(report.setups, kept, _roles(report)), axes, _origin(report)
    )


def further_charts(report: Analysis) -> Iterator[Chart]:
    """Yield every chart but the frontier: speed, latency, outcomes, agreement and confidence."""
    conditions = report.conditions
    load = "arrivals a second" if report.under_arrivals else "concurrency"
    yield from _best_rate_chart(report)
    for name, title, unit, field in (
        ("on-time", "Requests on time", "share", "on_time_share"),
        ("throughput", "Speed", _SPEED_UNIT, "valid_per_s"),
        ("latency", "Median time to a whole answer", "seconds", "latency_p50_s"),
        ("ttft", "Median time to the first token", "seconds", "ttft_p50_s"),
    ):
        yield from line_chart(
            report, conditions, (name, title), (load, "condition.load.size"), (unit, field)
        )
    yield from _outcome_chart(report)
    yield from _agreement_chart(report)
    curves = {str(f.condition.setup): c.reviews for f, c in with_confidence(report) if c.reviews}
    if curves:
        title = "Errors found by reviewing the least sure"
        note = "The dashed line is chance."
        yield Chart("confidence", title, _review_plots(curves), _origin(report), note)
    dots = [
        Dot(
            str(figures.condition.setup),
            x,
            x,
            y,
            wilson(y, items),
            f"{percent(y)} right of {items:,} with a confidence near {percent(x)}",
        )
        for figures, confidence in with_confidence(report)
        for x, y, items in map(astuple, confidence.reliability)
    ]
    if dots:
        plots = _plots_with_diagonal(dots, "confidence", "share that is right")
        note = "On the dashed line, the confidence is the true chance. Pale bars are 95% intervals."
        yield Chart("reliability", "Confidence against accuracy", plots, _origin(report), note)


def line_chart(
    report: Analysis,
    conditions: Sequence[Figures],
    names: tuple[str, str],
    x: tuple[str, str],
    y: tuple[str, str],
) -> Iterator[Chart]:
    """Yield a line chart, if any setup has both figures at two loads.

    `names` is the chart's file name and title. `x` and `y` are each an axis title and the attribute
    of a condition's figures to plot.
    """
    dots = []
    for figures in conditions:
        across, up = attrgetter(x[1], y[1])(figures)
        if across is not None and up is not None:
            bounds = getattr(figures, f"{y[1]}_ci")
            condition = figures.condition
            about = f"{one_line(str(condition))}: {figure(up)} {y[0]}{interval(bounds)}"
            dots.append(Dot(str(condition.setup), across, across, up, bounds, about))
    lines = group_by_key((dot.setup, dot) for dot in dots)
    if all(len(line) < 2 for line in lines.values()):
        return
    notes = []
    if any(dot.interval for dot in dots):
        notes.append("Pale bars are 95% intervals; an arrowhead marks one that is cut off.")
    if len(lines) > len(LINE_COLOURS):
        by_rate = sorted(conditions, key=lambda figures: -(figures.rate or 0))
        fastest = [*dict.fromkeys(str(figures.condition.setup) for figures in by_rate)]
        dots = [dot for dot in dots if dot.setup in fastest[: len(LINE_COLOURS)]] or dots
        notes.append(f"These are the {len(LINE_COLOURS)} fastest setups.")
    narrow, wide = line_plots(dots, x[0], y[0])
    is_wide = len(lines) > _MAX_LINES_IN_A_SMALL_CHART
    yield Chart(*names, [narrow], _origin(report), " ".join(notes), wide=wide if is_wide else None)


def _numbered_setups(report: Analysis) -> Iterator[tuple[str, Role, ClassificationFigures]]:
    """Yield each setup's numbered name, its role, and its figures at its best load."""
    for number, setup in enumerate(report.setups, 1):
        name = distinct_name(setup.condition, [other.condition for other in report.setups])
        yield f"{number}. {name}", _role_of(setup, _roles(report)), setup.figures


def _best_rate_chart(report: Analysis) -> Iterator[Chart]:
    """Yield a bar for each setup's best rate, if there are several setups."""
    bars = []
    for name, role, figures in _numbered_setups(report):
        rate = f"{figure(figures.rate)} {_SPEED_UNIT}"
        bounds = figures.valid_per_s_ci
        about = f"{one_line(str(figures.condition))}: {rate}{interval(bounds)}"
        segment = Segment(role, 0, figures.rate, about)
        bars.append(Bar(f"{name}: {figure(figures.rate)}", [segment], bounds))
    if len(bars) > 1:
        highest = max(bar.segments[0].high for bar in bars)
        scale = amount_scale([0, highest], (bar.interval[1] for bar in bars if bar.interval))
        note = ""
        if any(bar.interval for bar in bars):
            note = "Thin lines are 95% intervals; an arrowhead marks one that is cut off."
        parts = bar_parts(bars, scale, _SPEED_UNIT, _ROLE_COLOURS)
        yield Chart("best", "Each setup's best speed", parts, _origin(report), note)


def _outcome_chart(report: Analysis) -> Iterator[Chart]:
    """Yield a stacked bar for each setup, with each outcome's share, if any answer is invalid."""
    bars = []
    for name in dict.fromkeys(judged.condition.setup for judged in report.setups):
        conditions = [figures for figures in report.classified if figures.condition.setup == name]
        counts = sum(
            (Counter(figures.outcomes or {"valid": figures.valid or 0}) for figures in conditions),
            Counter[str](),
        )
        attempted = sum(figures.attempted or 0 for figures in conditions)
        segments = list[Segment]()
        low: float = 0
        for outcome in (kind for kind in reversed(OUTCOMES) if counts[kind] and attempted):
            share = counts[outcome] / attempted
            segments.append(Segment(outcome, low, low + share, f"{percent(share)} {outcome}"))
            low += share
        if segments:
            bars.append(Bar(f"{name}: {percent(counts['valid'] / attempted)} valid", segments))
    if any(segment.kind != "valid" or segment.high < 1 for bar in bars for segment in bar.segments):
        parts = bar_parts(bars, _SHARE_SCALE, "share of requests", _OUTCOME_COLOURS)
        yield Chart("outcomes", "Outcomes of all requests", parts, _origin(report))


def _agreement_chart(report: Analysis) -> Iterator[Chart]:
    """Yield a bar for each setup's share of the baseline's labels, if any label differs."""
    bars = [
        Bar(f"{name}: {percent(same.share)}", [Segment(role, 0, same.share, percent(same.share))])
        for name, role, figures in _numbered_setups(report)
        if (same := figures.agreement)
    ]
    if any(bar.segments[0].high < 1 for bar in bars):
        parts = bar_parts(bars, _SHARE_SCALE, "share of items", _ROLE_COLOURS)
        yield Chart("agreement", "Items with the baseline's label", parts, _origin(report))


def _review_plots(curves: Mapping[str, Sequence[Review]]) -> list[Spec]:
    """Return plots with a line for each setup, above the diagonal that chance would give."""
    dots = [
        Dot(setup, x, x, y, None, f"{percent(y)} of the errors in the least sure {percent(x)}")
        for setup, reviews in curves.items()
        for x, y in [(0, 0), *((r.reviewed, r.share_of_errors) for r in reviews), (1, 1)]
    ]
    return _plots_with_diagonal(dots, "answers reviewed", "errors found")


def _plots_with_diagonal(dots: Sequence[Dot], x_title: str, y_title: str) -> list[Spec]:
    """Return plots of one share against another, with a dashed line where the two are equal."""
    position = {"x": _REVIEW_SCALE.channel("x", x_title), "y": _REVIEW_SCALE.channel("y", y_title)}
    dashed = {"type": "line", "color": SOFT, "strokeDash": [4, 4], "strokeWidth": 1, "aria": False}
    diagonal = layer([{"x": 0, "y": 0}, {"x": 1, "y": 1}], dashed, position)
    plots = single_plots(dots, position, _REVIEW_SCALE)
    return [plot | {"layer": [diagonal, *plot["layer"]]} for plot in plots]
