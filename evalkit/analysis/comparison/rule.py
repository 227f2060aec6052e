"""Decide whether a candidate keeps a reference's labels, or its accuracy.

`run`, `gate` and `tune` all decide here. They differ only in the sample that they pass: a
`FixedSample` for a panel, or a `GrowingSample` for rows that are drawn until there is a verdict.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

from evalkit.analysis.comparison.disagreement import is_answered, valid_part
from evalkit.analysis.comparison.lost_labels import (
    LabelTally,
    LostLabel,
    tally_changes,
    tally_errors,
)
from evalkit.analysis.stats.agreement import Row
from evalkit.task.fields import Field

LabelVerdict = Literal["kept", "changed", "undecided"]

ALPHA = 0.05  # the risk that a bound is wrong


class Estimate(Protocol):
    """A sample's estimate of the share of the source's rows that change, or that turn wrong."""

    @property
    def share(self) -> float:
        """The observed share, in the source's mix."""

    @property
    def at_most(self) -> float:
        """The upper confidence bound of the share."""

    @property
    def verdict(self) -> LabelVerdict:
        """Where the share stands against the tolerance."""


EstimateT_co = TypeVar("EstimateT_co", bound=Estimate, covariant=True)


class _Sample(Protocol):
    """How the rows were drawn, which determines the bound. Rows are keyed by their position."""

    @property
    def tolerance(self) -> float:
        """The share of rows that may change."""


class LabelSample(_Sample, Protocol[EstimateT_co]):
    """A sample that can bound a change of labels."""

    def label_change(self, pairs: Mapping[int, tuple[Row, Row]]) -> EstimateT_co:
        """Estimate the change from each row's answers by the reference and the candidate."""


class AccuracySample(_Sample, Protocol[EstimateT_co]):
    """A sample that can bound a loss of accuracy."""

    def accuracy_loss(self, losses: Mapping[int, float]) -> EstimateT_co:
        """Estimate the loss from each row's own, which is between -1 and 1."""


@dataclass(frozen=True)
class PairedField:
    """Both sides' answers in one field, for the same rows in the same order."""

    field: Field
    reference: Sequence[Row]
    candidate: Sequence[Row]
    truth: Sequence[str | None] = ()  # the panel's reference labels, where it has any


@dataclass(frozen=True)
class LabelComparison(Generic[EstimateT_co]):
    """The result of comparing a candidate with a reference."""

    overall: EstimateT_co | None  # None where no row could be compared
    rows: int
    reference_failed: int  # rows that are left out, as the reference has no valid answer
    lost_labels: list[LostLabel]
    unchecked_labels: list[str]  # they have too few rows for a loss to show

    @property
    def share(self) -> float:
        """The observed share, for ranking: 0 where no row could be compared."""
        return self.overall.share if self.overall else 0.0

    @property
    def verdict(self) -> LabelVerdict:
        """Kept only if the overall bound is under the tolerance and no label is lost."""
        if self.lost_labels:
            return "changed"
        return self.overall.verdict if self.overall else "undecided"


def compare_labels(
    fields: Sequence[PairedField], sample: LabelSample[EstimateT_co]
) -> LabelComparison[EstimateT_co]:
    """Compare the candidate's labels with the reference's, overall and for each label.

    A row has changed if any of `fields` has, or if only the reference answers it validly. A row
    that the reference fails counts for neither side.
    """
    pairs = dict(enumerate(_joined(fields)))
    compared = {row: pair for row, pair in pairs.items() if is_answered(pair[0])}
    tallies = [
        tally_changes(paired.field, zip(paired.reference, paired.candidate, strict=True))
        for paired in fields
    ]
    overall = sample.label_change(compared) if compared else None
    return _comparison(overall, len(compared), len(pairs) - len(compared), tallies, sample)


def compare_accuracy(
    paired: PairedField, sample: AccuracySample[EstimateT_co]
) -> LabelComparison[EstimateT_co]:
    """Compare the candidate's accuracy with the reference's, overall and for each true label.

    Every valid answer counts. A row that one side fails is wrong for it, and a row that both fail
    is left out.
    """
    labelled = {
        row: (truth, valid_part(paired.reference[row]), valid_part(paired.candidate[row]))
        for row, truth in enumerate(paired.truth)
        if truth is not None
    }
    compared = {
        row: triple for row, triple in labelled.items() if is_answered(triple[1] + triple[2])
    }
    losses = {
        row: reference.count(truth) / len(reference) - candidate.count(truth) / len(candidate)
        for row, (truth, reference, candidate) in compared.items()
    }
    tally = tally_errors(paired.field, compared.values())
    overall = sample.accuracy_loss(losses) if losses else None
    return _comparison(overall, len(compared), len(labelled) - len(compared), [tally], sample)


def _comparison(
    overall: EstimateT_co | None,
    rows: int,
    reference_failed: int,
    tallies: Sequence[LabelTally],
    sample: _Sample,
) -> LabelComparison[EstimateT_co]:
    return LabelComparison(
        overall=overall,
        rows=rows,
        reference_failed=reference_failed,
        lost_labels=[label for tally in tallies for label in tally.lost(sample.tolerance)],
        unchecked_labels=[
            f"{tally.of_field.path}: {label}" if len(tallies) > 1 else label
            for tally in tallies
            for label in tally.unchecked()
        ],
    )


def _joined(fields: Sequence[PairedField]) -> list[tuple[Row, Row]]:
    """Pair each row's answers, with the labels of all its fields joined into one."""
    by_field = [list(zip(paired.reference, paired.candidate, strict=True)) for paired in fields]
    if len(by_field) == 1:
        return by_field[0]
    joined = []
    for row in zip(*by_field, strict=True):
        references, candidates = zip(*([p for p in row if is_answered(p[0])] or row), strict=True)
        joined.append((_join(references), _join(candidates)))
    return joined


def _join(rows: Sequence[Row]) -> Row:
    answers = zip(*rows, strict=True)
    return tuple(repr(labels) if is_answered(labels) else None for labels in answers)
