"""Check each label separately, since a rare one can vanish while the overall change is small."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import msgspec

from evalkit.analysis.answers import valid_part
from evalkit.analysis.betting import (
    is_share_under,
    observations_needed,
)
from evalkit.analysis.statistics import Row, labels_in
from evalkit.task.answers import Field

MIN_LOST_ROWS = 3
_EXTRA_LOST_ROWS_IF_VARYING = 2
RARE_SHARE = 0.01  # a label with at least this share of the rows must not be lost
_MAJORITY = 0.5
# The chances of wrongly taking a label to be kept, and to be under 1%. They need 5 rows that keep
# it, and 321 rows without it. Simulated, the two together are wrong in under 10% of jobs.
_KEPT_ALPHA = 0.1
_RARE_ALPHA = 0.1
# From this many rows on, only a label that has lost a quarter of its rows is in doubt.
_ROWS_FOR_LENIENT_CHECK = 1200
MAX_ROWS_FOR_RARE_LABELS = 3000  # that are drawn while a label is in doubt
_UNSEEN_LABEL = "(any label not seen)"


ROWS_TO_SHOW_RARE = observations_needed([], RARE_SHARE, _RARE_ALPHA) or 0


class LostLabel(msgspec.Struct, frozen=True, kw_only=True):
    """A label, with how many of its rows the candidate takes from it. Field names are JSON keys."""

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
    varying: set[str] = field(default_factory=set)  # see `_chance_losses`

    def lost(self, tolerance: float, min_lost: int) -> list[LostLabel]:
        """Return the labels that lose at least `min_lost` rows and over half, commonest first.

        A tolerance of more than a half takes the place of the half.
        """
        share = max(_MAJORITY, tolerance)
        return [
            LostLabel(label=label, field=self.path, items=rows, lost=loss)
            for label, rows in sorted(self.rows.items(), key=lambda pair: (-pair[1], pair[0]))
            if (loss := self.losses[label]) > share * rows
            and loss >= min_lost + _EXTRA_LOST_ROWS_IF_VARYING * (label in self.varying)
        ]

    def unchecked(self) -> list[str]:
        """Return the labels with too few rows for a loss to show."""
        labels = dict.fromkeys([*(self.of_field.choices or []), *sorted(self.rows)])
        return [label for label in labels if self.rows[label] < MIN_LOST_ROWS]


def tally_changes(of_field: Field, path: str, pairs: Iterable[tuple[Row, Row]]) -> LabelTally:
    """Count the rows that the reference gives each label in most passes, and those that lose it.

    A row loses a label whose share of its answers falls by over a half. Rows on which the
    reference's passes disagree count only if the label also becomes half as common, which noise
    alone does not do.
    """
    tally = LabelTally(of_field, path)
    unsteady_losses = Counter[str]()
    drop_below_half: defaultdict[str, float] = defaultdict(float)
    pair_counts = Counter(pairs)
    for (reference, candidate), count in pair_counts.items():
        answers = {*reference, *candidate}
        given = (labels_in(answer, is_set=of_field.is_set) for answer in answers)
        for label in set().union(*given):
            before, after = (_label_share(label, of_field, row) for row in (reference, candidate))
            drop_below_half[label] += count * (_MAJORITY * before - after)
            if before > _MAJORITY:
                tally.rows[label] += count
            if before - after > _MAJORITY:
                if before == 1:
                    tally.losses[label] += count
                else:
                    unsteady_losses[label] += count
    tally.losses.update(
        {label: rows for label, rows in unsteady_losses.items() if drop_below_half[label] > 0}
    )
    by_chance = _chance_losses(of_field, pair_counts)
    tally.losses -= by_chance
    tally.varying = set(by_chance)
    return tally


def _chance_losses(of_field: Field, pair_counts: Counter[tuple[Row, Row]]) -> Counter[str]:
    """Estimate each label's losses by noise, among rows that the reference has answered twice.

    Noise makes the candidate's one answer the odd one of three as often as the reference's first.
    Each label on which the reference is seen to vary has an entry.
    """
    losses = Counter[str]()
    for (reference, candidate), count in pair_counts.items():
        if len(reference) == 2 and len(candidate) == 1 and None not in reference:
            first, second, given = (
                set(labels_in(answer, is_set=of_field.is_set)) for answer in reference + candidate
            )
            losses.update({label: count * (label in given - first) for label in first ^ second})
    return losses


def labels_in_doubt(
    of_field: Field, path: str, pairs: Collection[tuple[Row, Row]]
) -> list[LostLabel]:
    """Return the labels that betting tests show neither to keep half their rows nor to be rare.

    Rare is under 1% of the rows, which must be random ones. Where the reference varies on a row,
    its loss is offset by a row to which only the candidate gave the label.
    """
    unlisted = [_UNSEEN_LABEL] if of_field.choices is None else []
    rows = Counter(dict.fromkeys(of_field.choices or unlisted, 0))
    losses = Counter[str]()
    unsteady_losses = Counter[str]()
    gains = Counter[str]()
    pair_counts = Counter(pairs)
    for (reference, candidate), count in pair_counts.items():
        before = labels_in(reference[0], is_set=of_field.is_set)
        after = labels_in(candidate[0], is_set=of_field.is_set)
        rows.update(dict.fromkeys(before, count))
        gains.update({label: count for label in after if label not in before})
        for label in before:
            if label in after:
                continue
            if _label_share(label, of_field, reference) == 1:
                losses[label] += count
            else:
                unsteady_losses[label] += count
    losses -= _chance_losses(of_field, pair_counts)
    losses += unsteady_losses - gains
    return [
        LostLabel(label=label, field=path, items=count, lost=losses[label])
        for label, count in rows.items()
        if len(pairs) < _ROWS_FOR_LENIENT_CHECK or losses[label] >= max(2, count / 4)
        if not is_share_under(losses[label], count, _MAJORITY, _KEPT_ALPHA)
        and not is_share_under(count, len(pairs), RARE_SHARE, _RARE_ALPHA)
    ]


def tally_errors(of_field: Field, path: str, triples: Iterable[tuple[str, Row, Row]]) -> LabelTally:
    """Count each true label's rows that the reference gets right, and the candidate's net loss."""
    tally = LabelTally(of_field, path)
    for (truth, reference, candidate), count in Counter(triples).items():
        for label in labels_in(truth, is_set=of_field.is_set):
            before, after = (_label_share(label, of_field, row) for row in (reference, candidate))
            tally.rows[label] += count if before > _MAJORITY else 0
            if before - after > _MAJORITY:
                tally.losses[label] += count
            elif after - before > _MAJORITY:
                tally.losses[label] -= count
    return tally


def _label_share(label: str, of_field: Field, row: Row) -> float:
    """Return the share of a row's valid answers that have `label`."""
    answers = valid_part(row)
    count = sum(label in labels_in(answer, is_set=of_field.is_set) for answer in answers)
    return count / len(answers)
