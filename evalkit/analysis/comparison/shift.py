"""The shift in label shares between two sides: their total variation, paired by row.

Allowing for a reference's noise can hide it. A candidate that always gives a noisy row's commoner
label differs from the reference no more than the reference does from itself.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

from evalkit.analysis.comparison.disagreement import Pairs, is_answered, valid_part
from evalkit.analysis.stats.agreement import Row

# Of one row: each label's share of the reference's answers, less its share of the candidate's.
Moves = Mapping[str | None, float]


def moves_in(pairs: Pairs, planned_repeats: int | None) -> dict[str, Moves]:
    """Return the moves of each row whose labels differ in one field."""
    planned = ((row, before[:planned_repeats], after) for row, (before, after) in pairs.items())
    every = ((row, _moves(before, after)) for row, before, after in planned if is_answered(before))
    return {row: moves for row, moves in every if moves}


@lru_cache(maxsize=65_536)
def _moves(reference: Row, candidate: Row) -> Moves:
    before = valid_part(reference)
    after = valid_part(candidate)
    gaps = {
        label: before.count(label) / len(before) - after.count(label) / len(after)
        for label in dict.fromkeys(before + after)
    }
    return {label: gap for label, gap in gaps.items() if abs(gap) > 1e-12}


def summed(weighted: Iterable[tuple[float, Moves]]) -> dict[str | None, float]:
    """Add up moves, each multiplied by its weight."""
    totals: defaultdict[str | None, float] = defaultdict(float)
    for weight, moves in weighted:
        for label, move in moves.items():
            totals[label] += weight * move
    return totals


def total_variation(moves: Moves) -> float:
    """Return how much the labels that became rarer have lost together."""
    return sum(move for move in moves.values() if move > 0)


def shift_by_row(moves: Mapping[str, Moves]) -> dict[str, float]:
    """Return each row's part in an estimate of the shift that noise does not inflate.

    It is the row's move out of the labels that the rows before it had made rarer. The observed
    total variation would also count every label that became rarer by chance.
    """
    totals: defaultdict[str | None, float] = defaultdict(float)
    parts = {}
    for row, of_row in moves.items():
        parts[row] = sum(move for label, move in of_row.items() if totals[label] > 1e-9)
        for label, move in of_row.items():
            totals[label] += move
    return parts
