"""Compare a candidate's answers with a reference's, by labels or by accuracy.

Every verb decides here. They differ only in the sample that they pass: a `FixedSample` for a panel,
or a `GrowingSample` for rows that are drawn until there is a verdict.

Allowing for the reference's noise can hide a change: a candidate that always gives a noisy row's
most frequent label differs from the reference no more than the reference does from itself. So the
shift in each label's overall share is bounded too. It is summed from each row's `Moves`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from statistics import fmean
from typing import Literal, Protocol

from evalkit.analysis.answers import (
    AnswerTable,
    Column,
    Pairs,
    differs,
    disagreement,
    is_answered,
    noise,
    valid_part,
)
from evalkit.analysis.lost_labels import (
    MIN_LOST_ROWS,
    RARE_SHARE,
    LabelTally,
    LostLabel,
    labels_in_doubt,
    tally_changes,
    tally_errors,
)
from evalkit.analysis.statistics import Row

# Of one row: each label's share of the reference's answers, less its share of the candidate's.
Moves = Mapping[str | None, float]

Verdict = Literal["pass", "fail", "inconclusive"]
Measure = Literal["labels", "accuracy"]

ALPHA = 0.05  # the risk that a bound is wrong
WORST_FIRST: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")


def _moves_by_row(pairs: Pairs, planned_repeats: int | None) -> dict[str, Moves]:
    """Return the moves of each row whose labels differ in one field."""
    planned = ((row, before[:planned_repeats], after) for row, (before, after) in pairs.items())
    every = (
        (row, _row_moves(before, after)) for row, before, after in planned if is_answered(before)
    )
    return {row: moves for row, moves in every if moves}


@lru_cache(maxsize=65_536)
def _row_moves(reference: Row, candidate: Row) -> Moves:
    """Return each label's share of the reference's answers, less its share of the candidate's."""
    before = valid_part(reference)
    after = valid_part(candidate)
    gaps = {
        label: before.count(label) / len(before) - after.count(label) / len(after)
        for label in dict.fromkeys(before + after)
    }
    return {label: gap for label, gap in gaps.items() if abs(gap) > 1e-12}


def sum_moves(weighted: Iterable[tuple[float, Moves]]) -> dict[str | None, float]:
    """Add up moves, each multiplied by its weight."""
    totals: defaultdict[str | None, float] = defaultdict(float)
    for weight, moves in weighted:
        for label, move in moves.items():
            totals[label] += weight * move
    return totals


def total_variation(moves: Moves) -> float:
    """Return the total variation distance: the summed loss of the labels that became rarer."""
    return sum(move for move in moves.values() if move > 0)


def shift_by_row(moves: Mapping[str, Moves]) -> dict[str, float]:
    """Return each row's term in a sequential estimate of the shift, which noise does not inflate.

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


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The share of rows whose labels change, or the accuracy that is lost, with its bound.

    It passes only if the bound is under the tolerance and no label is lost. The estimates are None
    where no row could be compared.
    """

    measure: Measure
    tolerance: float
    verdict: Verdict = "inconclusive"
    rows: int  # that were compared
    reference_failed: int  # rows that are left out, as the reference has no valid answer
    mended: int = 0  # those of them that the candidate answers validly
    repeats: int  # on the side that has fewer
    pairs: Pairs = field(default_factory=dict)  # the compared rows' labels, in all fields together
    differing: Sequence[str] = ()  # the ids of the rows whose labels differ at all
    missing_fields: Sequence[str] = ()  # the reference's that the candidate does not give
    lost_labels: list[LostLabel]
    unchecked_labels: list[str]  # they have too few rows for a loss to show

    disagreement: float | None = None  # between the two sides, before any allowance for noise
    reference_noise: float | None = None  # None where no row was answered twice
    candidate_noise: float | None = None

    # `Sample.bound_change` or `Sample.bound_loss` fills in the rest.
    share: float | None = None  # in the source's mix. A gain in accuracy is negative
    unweighted_share: float | None = None  # of the sample's own rows
    shift: float | None = None  # in label shares, where noise was allowed for
    requests: int = 0  # of a growing sample, whose packs each count once
    at_least: float | None = None
    effective_rows: float | None = None  # how many random rows of the source a panel is worth
    is_weighted: bool = False
    is_exact: bool = False  # every row of the source was compared
    p_value: float | None = None  # None without repeats
    noisier_p_value: float | None = None
    beyond_chance: Literal["shift", "noise"] | None = None  # the test that found a change
    # A tune compares after every trial and seldom needs these, so they are computed on demand.
    find_labels_in_doubt: Callable[[], list[LostLabel]] = list
    find_bound: Callable[[], float | None] = lambda: None
    find_rows_needed: Callable[[], int | None] = lambda: None

    @cached_property
    def at_most(self) -> float | None:
        """The upper confidence bound of the share."""
        return self.find_bound()

    @cached_property
    def rows_needed(self) -> int | None:
        """The size at which a sample like this one would decide, if it is undecided and any would.

        A pack of rows counts once.
        """
        return self.find_rows_needed()

    @cached_property
    def labels_in_doubt(self) -> list[LostLabel]:
        """The labels of a growing sample that may have 1% of the rows and yet be lost."""
        return [] if self.is_exact else self.find_labels_in_doubt()

    @property
    def is_a_shift(self) -> bool:
        """Whether `share` is the shift in label shares, which noise would have hidden."""
        return bool(self.shift and self.shift == self.share)

    @property
    def is_worth_fewer_rows(self) -> bool:
        """Whether weighting to the source's mix leaves under 90% of the rows as effective rows."""
        return bool(self.effective_rows and self.effective_rows < 0.9 * self.rows)


class Sample(Protocol):
    """How the rows were drawn, which determines the bound."""

    @property
    def tolerance(self) -> float:
        """The share of rows that may change."""

    @property
    def is_census(self) -> bool:
        """Whether it holds every row of its source."""

    def bound_change(self, found: Comparison, moves: Sequence[Mapping[str, Moves]]) -> Comparison:
        """Add the estimate, the bound and the verdict of a change of labels.

        They are the larger of the change beyond the noise and the shift in any field's label
        shares. `moves` has each field's by row, where there is any noise to hide a shift.
        """

    def bound_loss(self, found: Comparison, losses: Mapping[str, float]) -> Comparison:
        """Add the estimate, bound and verdict of a loss of accuracy, from row losses in [-1, 1]."""


def compare(
    reference: AnswerTable,
    candidate: AnswerTable,
    sample: Sample,
    measure: Measure = "labels",
    fields: Collection[str] | None = None,
) -> Comparison:
    """Compare two tables on the rows and fields that both have, in the order of the candidate's.

    `fields` selects some fields, by the candidate's names. For labels, a row has changed if any
    field has. For accuracy, the result is that of the worst field, with a bound for every field.
    """
    matched = reference.matched_with(candidate)
    matched = [(old, new) for old, new in matched if fields is None or new.field.path in fields]
    if measure == "labels":
        found = _compare_labels(matched, sample, reference.planned_repeats)
    else:
        found = _worst_field([_compare_accuracy(old, new, sample) for old, new in matched])
    return replace(found, missing_fields=reference.missing_from(candidate))


def _worst_field(by_field: Sequence[Comparison]) -> Comparison:
    """Return the comparison of the field that did worst, with the largest bound of any field."""
    measured = [found for found in by_field if found.rows]
    if len(measured) < 2:
        return (measured or by_field)[0]
    worst = min(measured, key=lambda found: (WORST_FIRST.index(found.verdict), -(found.share or 0)))
    return replace(worst, find_bound=lambda: max(found.at_most or 0 for found in measured))


def worst_verdict(verdicts: Collection[Verdict]) -> Verdict:
    """Return the worst of the verdicts, or "pass" if there are none."""
    return min(verdicts, key=WORST_FIRST.index, default="pass")


def _pair_rows(reference: Column, candidate: Column) -> dict[str, tuple[Row, Row]]:
    """Return both sides' labels for each row that both have, in the candidate's order."""
    before = reference.rows
    return {row: (before[row], after) for row, after in candidate.rows.items() if row in before}


def _compare_labels(
    matched: Sequence[tuple[Column, Column]], sample: Sample, planned_repeats: int | None
) -> Comparison:
    """Compare labels, overall and for each label.

    A row that only the reference answers validly has changed. One that the reference fails counts
    for neither side.
    """
    by_field = [_pair_rows(old, new) for old, new in matched]
    every = _join_fields(by_field)
    pairs = {row: pair for row, pair in every.items() if is_answered(pair[0])}
    tallies = [
        tally_changes(old.field, new.field.path, of_field.values())
        for (old, new), of_field in zip(matched, by_field, strict=True)
    ]

    def find_labels_in_doubt() -> list[LostLabel]:
        in_doubt = []
        for (old, new), of_field in zip(matched, by_field, strict=True):
            compared = [of_field[row] for row in pairs]
            in_doubt += labels_in_doubt(old.field, new.field.path, compared)
        return in_doubt

    found = replace(
        _start_comparison("labels", tallies, sample, len(pairs), len(every)),
        mended=sum(is_answered(after) for row, (_, after) in every.items() if row not in pairs),
        repeats=min((column.table.repeats for both in matched for column in both), default=0),
        pairs=pairs,
        find_labels_in_doubt=find_labels_in_doubt,
        differing=[
            row
            for row, (before, after) in pairs.items()
            if differs(before[:planned_repeats], after)
        ],
    )
    if not pairs:
        return found
    found = replace(
        found,
        disagreement=fmean(
            disagreement(valid_part(before[:planned_repeats]), valid_part(after))
            for before, after in pairs.values()
        ),
        reference_noise=_mean_noise([before for before, _ in pairs.values()]),
        candidate_noise=_mean_noise([after for _, after in pairs.values()]),
    )
    moves = [
        _moves_by_row(of_field, planned_repeats) for of_field in by_field if found.reference_noise
    ]
    return _fail_if_label_lost(sample.bound_change(found, moves))


def _compare_accuracy(reference: Column, candidate: Column, sample: Sample) -> Comparison:
    """Compare accuracy in one field, overall and for each true label.

    Every valid answer counts. A row that one side fails is wrong for it, and a row that both fail
    is left out.
    """
    truth = reference.truth
    labelled = {
        row: (truth[row], valid_part(before), valid_part(after))
        for row, (before, after) in _pair_rows(reference, candidate).items()
        if row in truth
    }
    compared = {row: each for row, each in labelled.items() if is_answered(each[1] + each[2])}
    losses = {
        row: before.count(right) / len(before) - after.count(right) / len(after)
        for row, (right, before, after) in compared.items()
    }
    tally = tally_errors(reference.field, candidate.field.path, compared.values())
    found = _start_comparison("accuracy", [tally], sample, len(compared), len(labelled))
    if not losses:
        return found
    return _fail_if_label_lost(sample.bound_loss(found, losses))


def _start_comparison(
    measure: Measure, tallies: Sequence[LabelTally], sample: Sample, compared: int, rows: int
) -> Comparison:
    """Return a comparison with its row counts and its lost and unchecked labels, but no bound."""
    min_lost = MIN_LOST_ROWS
    # In a census, two lost rows are not sampling error, and may be all the rows of a 1% label.
    if sample.is_census and compared * RARE_SHARE < MIN_LOST_ROWS:
        min_lost = 2
    lost = []
    unchecked = []
    for tally in tallies:
        lost += tally.lost(sample.tolerance, min_lost)
        prefix = f"{tally.path}: " if len(tallies) > 1 else ""
        unchecked += [prefix + label for label in tally.unchecked()]
    return Comparison(
        measure=measure,
        tolerance=sample.tolerance,
        rows=compared,
        reference_failed=rows - compared,
        repeats=0,
        lost_labels=lost,
        unchecked_labels=unchecked,
    )


def _fail_if_label_lost(found: Comparison) -> Comparison:
    """Return the comparison, changed to a failure if any label is lost."""
    if found.lost_labels:
        return replace(found, verdict="fail", find_rows_needed=lambda: None)
    return found


def _mean_noise(rows: Sequence[Row]) -> float | None:
    """Return how often one side's own answers differ, or None if it answered no row twice."""
    valid = [valid_part(row) for row in rows]
    if any(len(row) > 1 for row in valid):
        return fmean(map(noise, valid))
    return None


def _join_fields(by_field: Sequence[Pairs]) -> Pairs:
    """Join each row's labels in the fields that the reference gives it into one label."""
    if len(by_field) == 1:
        return by_field[0]
    joined = {}
    for row in next(iter(by_field), ()):
        pairs = [of_field[row] for of_field in by_field]
        answered = [pair for pair in pairs if is_answered(pair[0])] or pairs
        before, after = zip(*answered, strict=True)
        joined[row] = _join_labels(before), _join_labels(after)
    return joined


def _join_labels(rows: Sequence[Row]) -> Row:
    """Join one side's fields into one label for each repeat, or None if no field is valid."""
    answers = zip(*rows, strict=True)
    return tuple(repr(labels) if is_answered(labels) else None for labels in answers)
