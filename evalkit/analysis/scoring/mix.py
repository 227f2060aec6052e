"""How a panel's items stand for the rows of its source."""

from collections import Counter
from typing import NamedTuple

from evalkit.analysis.scoring.backends import items_by_id
from evalkit.record.reader import StoredRun


class Mix(NamedTuple):
    weights: list[float]  # how many of the source's rows each item stands for, in order of id
    left_out: float  # the share of rows that no item is like

    @property
    def distance(self) -> float:
        """The share of the panel that would have to change for it to have the source's mix."""
        total, items = sum(self.weights), len(self.weights)
        return sum(abs(weight / total - 1 / items) for weight in self.weights) / 2


def source_mix(run: StoredRun) -> Mix | None:
    assert run.panel
    source = {(cell.label, cell.stratum): cell.rows for cell in run.panel.origin.source_cells}
    cells = [run.panel.origin.cell_of(item) for item in items_by_id(run)]
    drawn = Counter(cells)
    if not drawn.keys() <= source.keys():
        return None
    left_out = sum(rows for cell, rows in source.items() if cell not in drawn)
    return Mix([source[cell] / drawn[cell] for cell in cells], left_out / sum(source.values()))
