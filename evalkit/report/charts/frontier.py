"""Every setup by its speed against what it keeps, with the frontier of the best trades."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from rich.cells import cell_len

from evalkit.report.charts.chart import BLUE, FONT_SIZE, GREEN, SOFT, VERMILION, Chart, Spec, layer
from evalkit.report.charts.scales import of_amounts, of_shares
from evalkit.text import figure, one_line, percent

_POINT_SIZE, _GAP = 14, 2
_DISTANCES = (2, 14, 28, 44, 62, 82, 104, 130, 160)
_TURNS = [n / 16 for n in (12, 0, 8, 4, 14, 10, 2, 6, 13, 11, 3, 5, 15, 9, 1, 7)]  # above first


class Box(NamedTuple):
    x: float  # of its centre
    y: float
    width: float
    height: float

    def covers(self, other: "Box") -> bool:
        return (
            abs(self.x - other.x) < (self.width + other.width) / 2
            and abs(self.y - other.y) < (self.height + other.height) / 2
        )

    def nearest_to(self, x: float, y: float) -> tuple[float, float]:
        return (
            min(max(x, self.x - self.width / 2), self.x + self.width / 2),
            min(max(y, self.y - self.height / 2), self.y + self.height / 2),
        )


def placed(names: Sequence[str], at: Sequence[tuple[float, float]], plot: Box) -> list[Box]:
    """In pixels. The earlier names get the nearer places."""
    taken = [Box(x, y, _POINT_SIZE, _POINT_SIZE) for x, y in at]
    for name, point in zip(names, at, strict=True):
        places = list(_places(name, *point, plot))
        free = (box for box in places if not any(map(box.covers, taken)))
        taken.append(next(free, None) or min(places, key=lambda box: sum(map(box.covers, taken))))
    return taken[len(at) :]


def _places(name: str, x: float, y: float, plot: Box) -> Iterator[Box]:
    width, height = 0.58 * FONT_SIZE * cell_len(name) + 2 * _GAP, FONT_SIZE + _GAP
    room = Box(plot.x, plot.y, plot.width - width, plot.height - height)
    for distance in _DISTANCES:
        for turn in _TURNS:
            across = math.cos(turn * math.tau) * (distance + (width + _POINT_SIZE) / 2)
            down = math.sin(turn * math.tau) * (distance + (height + _POINT_SIZE) / 2)
            yield Box(*room.nearest_to(x + across, y + down), width, height)


Role = Literal["chosen", "baseline", "ruled out", "other"]

# In order of importance: the earlier roles are drawn on top, and labelled first.
ROLE_COLOURS = {"chosen": GREEN, "baseline": SOFT, "ruled out": VERMILION, "other": BLUE}
_SHAPES = {
    "chosen": "diamond",
    "baseline": "square",
    "ruled out": "triangle-down",
    "other": "circle",
}
_MOST_NAMED, _LONGEST_NAME, _HIDDEN_WITHIN = 10, 26, 4
_Pixel = tuple[float, float]


class Trade(NamedTuple):
    number: int  # its row in the table of setups
    name: str
    load: str
    rate: float
    kept: float
    role: Role
    is_fair: bool = True  # it is not ruled out for something that the chart does not show


class Axes(NamedTuple):
    speed: str
    kept: str
    floor: float | None = None  # the least that may be kept


def frontier_chart(trades: Sequence[Trade], axes: Axes, origin: str | None) -> Chart:
    are_named = len(trades) <= _MOST_NAMED and all(len(t.name) <= _LONGEST_NAME for t in trades)
    note = "Up and to the right is better. Nothing beats a setup on the solid line in both."
    if axes.floor is not None:
        note += " The dashed line is the tolerance."
    if not are_named:
        note += " Numbers are those of the list of setups."
    height = 260 + 4 * len(trades)
    return Chart(
        "frontier",
        f"Speed against {axes.kept}",
        [_plot(trades, axes, Box(145, height / 2, 290, height), are_named)],
        origin,
        note,
        wide=_plot(trades, axes, Box(340, height / 2, 680, height), are_named),
        key=[] if are_named else [f"{one.number}. {one_line(one.name)}" for one in trades],
    )


def _plot(trades: Sequence[Trade], axes: Axes, plot: Box, are_named: bool) -> Spec:
    x = of_amounts([one.rate for one in trades])
    y = of_shares([*(one.kept for one in trades), *filter(None, [axes.floor])])
    position = {"x": x.channel("rate", axes.speed), "y": y.channel("kept", axes.kept)}
    first = sorted(trades, key=lambda one: list(ROLE_COLOURS).index(one.role))
    names = [one_line(one.name) if are_named else str(one.number) for one in first]
    at = [(x.place(one.rate) * plot.width, (1 - y.place(one.kept)) * plot.height) for one in first]
    line = {"type": "line", "interpolate": "step-before", "color": SOFT, "strokeWidth": 1.5}
    layers = [
        layer(_frontier(trades), line | {"aria": False}, position),
        *_names(_by_spot(names, at), plot),
        _points(first[::-1], axes, position),
    ]
    if axes.floor is not None:
        rule = {"type": "rule", "strokeDash": [5, 4], "color": VERMILION, "aria": False}
        layers.insert(0, layer([{"kept": axes.floor}], rule, {"y": position["y"]}))
    return {"width": plot.width, "height": plot.height, "layer": layers}


def _frontier(trades: Sequence[Trade]) -> list[Spec]:
    best: list[Spec] = []
    for one in sorted(trades, key=lambda one: (-one.rate, -one.kept)):
        if one.is_fair and (not best or one.kept > best[-1]["kept"]):
            best.append({"rate": one.rate, "kept": one.kept})
    return [*best, best[-1] | {"rate": min(one.rate for one in trades)}][::-1] if best else []


def _points(trades: Sequence[Trade], axes: Axes, position: Spec) -> Spec:
    roles = [role for role in ROLE_COLOURS if any(one.role == role for one in trades)]
    rows = [
        {
            "rate": one.rate,
            "kept": one.kept,
            "role": one.role,
            "about": f"{one_line(one.name)} at {one.load}: {figure(one.rate)} {axes.speed}, "
            f"{percent(one.kept)} {axes.kept} ({one.role})",
        }
        for one in trades
    ]
    by_role = {
        channel: {"field": "role", "scale": {"domain": roles, "range": [marks[r] for r in roles]}}
        for channel, marks in (("color", ROLE_COLOURS), ("shape", _SHAPES))
    }
    size = {"expr": "datum.role == 'chosen' ? 230 : 80"}
    mark = {"type": "point", "filled": True, "opacity": 0.9, "size": size}
    return layer(rows, mark, position | by_role | {"description": {"field": "about"}})


def _by_spot(names: list[str], at: list[_Pixel]) -> list[tuple[_Pixel, list[str]]]:
    """The names of points that hide each other are written together."""
    spots: list[tuple[_Pixel, list[str]]] = []
    for name, point in zip(names, at, strict=True):
        near = (own for spot, own in spots if math.dist(spot, point) < _HIDDEN_WITHIN)
        roomy = (own for own in near if len(", ".join([*own, name])) <= _LONGEST_NAME)
        if own := next(roomy, None):
            own.append(name)
        else:
            spots.append((point, [name]))
    return spots


def _names(spots: list[tuple[_Pixel, list[str]]], plot: Box) -> list[Spec]:
    at, names = [spot for spot, _ in spots], [", ".join(own) for _, own in spots]
    texts, leaders = [], []
    for name, (x, y), box in zip(names, at, placed(names, at, plot), strict=True):
        texts.append({"name": name, "x": box.x, "y": box.y})
        is_crowded = sum(math.dist((x, y), other) < box.width / 2 + 24 for other in at) > 1
        if math.dist(end := box.nearest_to(x, y), (x, y)) > 12 or is_crowded:
            leaders.append({"x": x, "y": y, "x2": end[0], "y2": end[1]})

    def pixels(*keys: str) -> Spec:
        return {key: {"expr": f"datum.{key}"} for key in keys} | {"aria": False}

    rule = {"type": "rule", "color": SOFT, "strokeWidth": 0.6} | pixels("x", "y", "x2", "y2")
    text = {"type": "text", "baseline": "middle"} | pixels("x", "y")
    return [layer(leaders, rule, {}), layer(texts, text, {"text": {"field": "name"}})]
