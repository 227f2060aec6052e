"""The results of a review: the sheet that was drawn, and what the checked rows show."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from evalkit.analysis.errors import LabelShare, WrongRow, by_commonest_confusion, corrected_shares
from evalkit.analysis.statistics import Interval, LabelScore, accuracy, label_scores, wilson
from evalkit.task.answers import Field


class DrawnSheet(msgspec.Struct, kw_only=True):
    """The rows that were drawn for a reviewer."""

    labelled: str | None  # None for a DataFrame
    sheet: str | None
    simulated: bool
    rows: int  # with text, in the file
    random: int
    unsure: int
    checked_columns: list[str]


class SampledLabel(NamedTuple):
    """A random row's label in one field, by the reviewer and by the model."""

    position: int
    text: str
    right: str
    given: str | None


class FieldReview(msgspec.Struct, kw_only=True):
    """What the random rows show of one field. Without any, its figures are None or empty."""

    checked: int
    accuracy: float | None = None
    accuracy_ci: Interval | None = None
    shares: dict[str, LabelShare] = {}
    per_label: dict[str, LabelScore] = {}
    wrong: list[WrongRow] = []


def review_field(
    field: Field, given: Mapping[str | None, int], sample: Sequence[SampledLabel]
) -> FieldReview:
    """Compute a field's figures, from the counts of the model's labels and a random sample."""
    if not sample:
        return FieldReview(checked=0)
    confusion = Counter((row.right, row.given) for row in sample)
    right = accuracy(confusion, sets=field.is_set).accuracy
    is_census = len(sample) == sum(given.values())
    wrong = (
        WrongRow(str(row.position + 1), row.text, row.right, row.given)
        for row in sorted(sample)
        if row.right != row.given
    )
    return FieldReview(
        checked=len(sample),
        accuracy=right,
        accuracy_ci=(right, right) if is_census else wilson(right, len(sample)),
        shares=corrected_shares(given, confusion, field.choices or (), is_set=field.is_set),
        per_label=label_scores(confusion, sets=field.is_set),
        wrong=by_commonest_confusion(wrong),
    )


class ReviewResult(msgspec.Struct, kw_only=True):
    """What a checked sheet shows, and what was done with its corrections."""

    labelled: str | None  # None for a DataFrame
    simulated: bool
    rows: int  # with text, that the estimates are for
    random: int  # rows of the sheet
    unchecked: int  # of those
    others_checked: int  # unsure or added by hand, and so in no estimate
    corrected: int  # rows of the sheet whose labels have changed
    is_kept: bool  # the corrections are in the job's journal
    fields: dict[str, FieldReview]
    panel: str | None
    warnings: list[str]
    notes: list[str]
