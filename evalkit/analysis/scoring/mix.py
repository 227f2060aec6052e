"""Weight a panel's items to represent the rows of its source."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from evalkit.data.panel import LoadedPanel


class Mix(NamedTuple):
    """The weight of each item of a panel, and how much of the source no item represents."""

    weights: list[float]  # how many of the source's rows each item stands for, in order of id
    left_out: float  # the share of rows that no item is like
    largest_absent: int  # the rows of the largest label and stratum that has no item

    @property
    def distance(self) -> float:
        """The share of the panel that would have to change for it to have the source's mix."""
        total = sum(self.weights)
        items = len(self.weights)
        return sum(abs(weight / total - 1 / items) for weight in self.weights) / 2


def source_mix(panel: LoadedPanel | None) -> Mix | None:
    """Return the weight of each item, or None if the panel does not record its source's counts."""
    assert panel
    source = {(cell.label, cell.stratum): cell.rows for cell in panel.origin.source_cells}
    cells = [panel.origin.cell_of(item) for item in sorted(panel.items, key=lambda item: item.id)]
    drawn = Counter(cells)
    if not drawn.keys() <= source.keys():
        return None
    absent = [rows for cell, rows in source.items() if cell not in drawn]
    weights = [source[cell] / drawn[cell] for cell in cells]
    return Mix(weights, sum(absent) / sum(source.values()), max(absent, default=0))


def effective_rows(weights: Sequence[float], largest_absent: float = 0) -> float:
    """Return how many random rows of the source some weighted items are worth.

    With n_k items of a group that is a share w_k of the source, that is min(n_k / w_k). A group
    without an item counts as having one, so that a large one prevents a bound.
    """
    return max(round(math.fsum(weights) / max(largest_absent, *weights), 6), 1.0)
