"""Check each label separately, since a rare one can vanish while the overall change is small."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from evalkit.analysis.comparison.disagreement import valid_part
from evalkit.analysis.stats.agreement import Row, labels_in
from evalkit.task.fields import Field

FEWEST_LOST_ROWS = 3
_MOST = 0.5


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
    path: str  # as the candidate names the field
    rows: Counter[str] = field(default_factory=Counter)
    losses: Counter[str] = field(default_factory=Counter)

    def lost(self, tolerance: float) -> list[LostLabel]:
        """Return the labels that lose at least 3 rows, and over half of them, the commonest first.

        A tolerance of more than a half takes the place of the half.
        """
        share = max(_MOST, tolerance)
        return [
            LostLabel(label=label, field=self.path, items=rows, lost=loss)
            for label, rows in sorted(self.rows.items(), key=lambda pair: (-pair[1], pair[0]))
            if (loss := self.losses[label]) >= FEWEST_LOST_ROWS and loss > share * rows
        ]

    def unchecked(self) -> list[str]:
        """Return the labels with too few rows for a loss to show."""
        labels = dict.fromkeys([*(self.of_field.choices or []), *sorted(self.rows)])
        return [label for label in labels if self.rows[label] < FEWEST_LOST_ROWS]


def tally_changes(of_field: Field, path: str, pairs: Iterable[tuple[Row, Row]]) -> LabelTally:
    """Count the rows that the reference gives each label in most passes, and those that lose it.

    A row loses a label whose share of its answers falls by over a half. Rows on which the
    reference's passes disagree count only if the label also becomes half as common, which noise
    alone does not do.
    """
    tally = LabelTally(of_field, path)
    unsteady_losses = Counter[str]()
    drop_below_half: defaultdict[str, float] = defaultdict(float)
    for (reference, candidate), count in Counter(pairs).items():
        answers = {*reference, *candidate}
        given = (labels_in(answer, is_set=of_field.is_set) for answer in answers)
        for label in set().union(*given):
            before, after = (_share(label, of_field, row) for row in (reference, candidate))
            drop_below_half[label] += count * (_MOST * before - after)
            if before > _MOST:
                tally.rows[label] += count
            if before - after > _MOST:
                (tally.losses if before == 1 else unsteady_losses)[label] += count
    tally.losses.update(
        {label: rows for label, rows in unsteady_losses.items() if drop_below_half[label] > 0}
    )
    return tally


def tally_errors(of_field: Field, path: str, triples: Iterable[tuple[str, Row, Row]]) -> LabelTally:
    """Count each true label's rows that the reference gets right, and the candidate's net loss."""
    tally = LabelTally(of_field, path)
    for (truth, reference, candidate), count in Counter(triples).items():
        for label in labels_in(truth, is_set=of_field.is_set):
            before, after = (_share(label, of_field, row) for row in (reference, candidate))
            tally.rows[label] += count if before > _MOST else 0
            if abs(before - after) > _MOST:
                tally.losses[label] += count if before > after else -count
    return tally


def _share(label: str, of_field: Field, row: Row) -> float:
    """Return the share of a row's valid answers that have `label`."""
    answers = valid_part(row)
    count = sum(label in labels_in(answer, is_set=of_field.is_set) for answer in answers)
    return count / len(answers)
