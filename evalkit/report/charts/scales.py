"""Axis scales that are chosen to suit their values."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from evalkit.report.charts.chart import Spec

_LOG_FROM = 10  # the highest value over the lowest
_MOST_TICKS = 6
_DIRECTIONS = {"x": ("left", "right"), "y": ("down", "up")}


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
        at, low, high = map(
            math.log if self.is_log else float, (self.clamp(value), self.low, self.high)
        )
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
        kind = "log" if self.is_log else "linear"
        title = f"{title} (log scale)" if title and self.is_log else title
        title = title or ("log scale" if self.is_log else None)
        ticks = {"values": list(self.ticks)} if self.ticks else {"tickCount": 4}
        return {
            "field": field,
            "type": "quantitative",
            "title": title,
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
    if low <= 0 or high < _LOG_FROM * low:
        return Scale(0, top * 1.08)
    low = low / 1.5
    top = top * 1.3
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(top)) + 1)
    for steps in ((1, 2, 5), (1, 3), (1,)):
        ticks = [tick for n in powers for step in steps if low <= (tick := step * 10.0**n) <= top]
        if len(ticks) <= _MOST_TICKS:
            break
    return Scale(low, top, is_log=True, ticks=ticks)


def load_scale(loads: Sequence[float], most_ticks: int) -> Scale:
    """Return a logarithmic scale with ticks at the measured loads."""
    levels = sorted(set(loads))
    margin = max((levels[-1] / levels[0]) ** 0.08, 1.15)
    ticks = levels[:: math.ceil(len(levels) / most_ticks)]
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
    for end, direction in zip(("low", "high"), _DIRECTIONS[axis], strict=True):
        arrow = {"type": "point", "shape": f"triangle-{direction}", "size": 70, "filled": False}
        layers.append(
            {
                "transform": [{"filter": f"datum.cut_{end}"}],
                "mark": quiet | arrow | {"opacity": 0.8, "strokeWidth": 1.2},
                "encoding": at | {axis: at[axis] | {"field": end}},
            }
        )
    return layers if rows is None else [part | {"data": {"values": rows}} for part in layers]
