"""Finding each point's name a place in which it covers no other name, and no point."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from evalkit.report.charts.chart import FONT_SIZE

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
