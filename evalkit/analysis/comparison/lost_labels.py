"""The check of each label: a rare one can vanish while the overall change stays small."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from evalkit.analysis.comparison.disagreement import disagreement, noise, valid_part
from evalkit.analysis.stats.agreement import Row, most_frequent
from evalkit.task.fields import Field
from evalkit.task.labels import members_of

FEWEST_LOST_ROWS = 3
_LOST_SHARE = 0.5


class LostLabel(msgspec.Struct, frozen=True, kw_only=True):
    """A label that the candidate takes from most of its rows. Field names are JSON keys."""

    label: str
    field: str
    items: int  # that have it in the reference
    lost: int


@dataclass
class LabelTally:
    """For each label of one field, its rows in the reference and how many the candidate loses."""

    of_field: Field
    rows: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    losses: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def lost(self, tolerance: float) -> list[LostLabel]:
        """Return the labels that lose at least 3 rows, and over half of them, the commonest first.

        A tolerance of more than a half takes the place of the half.
        """
        share = max(_LOST_SHARE, tolerance)
        return [
            LostLabel(label=label, field=self.of_field.path, items=round(rows), lost=round(loss))
            for label, rows in sorted(self.rows.items(), key=lambda pair: (-pair[1], pair[0]))
            if (loss := round(self.losses[label], 9)) >= FEWEST_LOST_ROWS and loss > share * rows
        ]

    def unchecked(self) -> list[str]:
        """Return the labels with too few rows for a loss to show."""
        labels = dict.fromkeys([*(self.of_field.choices or []), *sorted(self.rows)])
        return [label for label in labels if round(self.rows.get(label, 0), 9) < FEWEST_LOST_ROWS]


def tally_changes(of_field: Field, pairs: Iterable[tuple[Row, Row]]) -> LabelTally:
    """Count each label's rows that get another label, less the reference's own noise."""
    tally = LabelTally(of_field)
    for (reference, candidate), count in Counter(pairs).items():
        for label in _members(of_field, most_frequent(reference)):
            before, after = (
                _only(label, of_field, valid_part(row)) for row in (reference, candidate)
            )
            tally.rows[label] += count
            tally.losses[label] += count * (disagreement(before, after) - noise(before))
    return tally


def tally_errors(of_field: Field, triples: Iterable[tuple[str, Row, Row]]) -> LabelTally:
    """Count each true label's rows that the reference gets right, and the candidate's net loss."""
    tally = LabelTally(of_field)
    for (truth, reference, candidate), count in Counter(triples).items():
        for label in _members(of_field, truth):
            before, after = (
                _only(label, of_field, row).count(label) / len(row)
                for row in (reference, candidate)
            )
            tally.rows[label] += count * before
            tally.losses[label] += count * (before - after)
    return tally


def _members(of_field: Field, label: str | None) -> list[str]:
    if label is None:
        return []
    return members_of(label) if of_field.is_set else [label]


def _only(label: str, of_field: Field, row: Row) -> Row:
    """Reduce each answer to whether it has `label`."""
    return tuple(label if label in _members(of_field, answer) else None for answer in row)
