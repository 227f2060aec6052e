"""The gate's three checks on one pair of conditions: labels, validity and speed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from evalkit.analysis.comparison.disagreement import is_answered, valid_part
from evalkit.analysis.comparison.fixed_sample import FixedSample
from evalkit.analysis.comparison.lost_labels import LostLabel
from evalkit.analysis.comparison.rule import ALPHA, LabelVerdict, PairedField, compare_labels
from evalkit.analysis.stats.agreement import Row
from evalkit.analysis.stats.intervals import Interval, ratio_of
from evalkit.analysis.stats.permutation import validity_drop_p

GateVerdict = Literal["pass", "fail", "inconclusive"]

_VERDICTS: dict[LabelVerdict, GateVerdict] = {
    "kept": "pass",
    "changed": "fail",
    "undecided": "inconclusive",
}
_VALIDITY_ALPHA = 0.025  # one side of a 5% test
_VALIDITY_DROP = 0.01


class Rules(msgspec.Struct, frozen=True, kw_only=True):
    """The limits that a candidate must stay within to pass the gate."""

    tolerance: Annotated[float, Meta(ge=1e-12, lt=1)] = 0.05
    exact: bool = False
    max_slowdown: Annotated[float, Meta(ge=0, lt=1)] | None = None


class Check(msgspec.Struct, kw_only=True):
    """The result of one of the gate's checks."""

    verdict: GateVerdict


class LabelCheck(Check, kw_only=True):
    """A comparison of labels as the gate reports it. The estimates are None without `items`."""

    items: int  # that the baseline gave a valid answer
    effect: float | None = None  # the share of those that changed
    upper_bound: float | None = None  # in the source's mix
    effect_in_source: float | None = None
    effective_rows: float | None = None  # how many random rows of the source the items are worth
    baseline_noise: float | None = None
    candidate_noise: float | None = None
    p_value: float | None = None
    noisier_p_value: float | None = None
    baseline_failed: int  # items that are left out, as the baseline gave them no valid answer
    mended: int  # those of them that now have one
    lost_labels: list[LostLabel]
    unchecked_labels: list[str]
    shown: Literal["shift", "noise"] | None = None  # what is not chance
    flipped: int  # items whose labels differ at all
    passes: int  # on the side that has fewer


class ValidityCheck(Check, kw_only=True):
    """A comparison of the two sides' shares of valid answers."""

    baseline: float
    candidate: float
    p_value: float


class SpeedCheck(Check, kw_only=True):
    """The candidate's rate relative to the baseline's."""

    ratio: float | None
    ratio_ci: Interval | None
    comparable: bool = True


def worst(verdicts: Iterable[GateVerdict]) -> GateVerdict:
    """Return the worst of the verdicts, or "pass" if there are none."""
    seen = set(verdicts)
    return "fail" if "fail" in seen else "inconclusive" if "inconclusive" in seen else "pass"


def differs(a: Row, b: Row) -> bool:
    """Return whether an item's labels come in different shares in baseline `a` and candidate `b`.

    Turning the baseline's invalid answers into valid ones is not a difference.
    """
    valid = valid_part(a)
    same = (Counter(row * len(b)) == Counter(b * len(row)) for row in (a, valid))
    return valid[0] is not None and not any(same)


def check_labels(
    fields: Sequence[PairedField], sample: FixedSample, checks: int = 1, *, exact: bool = False
) -> LabelCheck:
    """Pass the labels of `fields` if they are kept, and fail them if they have changed.

    The chance of a false alarm is divided among the gate's `checks` of labels.
    """
    baseline, candidate = fields[0].reference, fields[0].candidate
    # A baseline with invalid answers can fail the check of validity by chance too.
    alpha = ALPHA - _VALIDITY_ALPHA if any(None in row for row in baseline) else ALPHA
    comparison = compare_labels(fields, replace(sample, alpha=alpha / checks))
    rows = list(zip(*(zip(f.reference, f.candidate, strict=True) for f in fields), strict=True))
    failed = [row for row in rows if not any(is_answered(before) for before, _ in row)]
    check = LabelCheck(
        verdict=_VERDICTS[comparison.verdict],
        items=comparison.rows,
        baseline_failed=comparison.reference_failed,
        mended=sum(any(is_answered(after) for _, after in row) for row in failed),
        lost_labels=comparison.lost_labels,
        unchecked_labels=comparison.unchecked_labels,
        flipped=sum(any(differs(*pair) for pair in row) for row in rows),
        passes=min(len(baseline[0]), len(candidate[0])),
    )
    if change := comparison.overall:
        check.effect, check.upper_bound = change.panel_share, change.at_most
        check.effect_in_source = change.share if sample.weights else None
        check.effective_rows, check.shown = change.effective_rows, change.beyond_chance
        check.baseline_noise, check.candidate_noise = change.reference_noise, change.candidate_noise
        check.p_value, check.noisier_p_value = change.shift_p, change.noisier_p
        if exact:
            check.verdict = "fail" if check.flipped else "pass"
    return check


def check_validity(baseline: Sequence[Row], candidate: Sequence[Row], pairs: int) -> ValidityCheck:
    """Fail a drop of over one point in the share of valid answers, if it is beyond chance.

    The chance of a false alarm is divided among the gate's `pairs` of conditions (Bonferroni).
    """
    before, after = (
        1 - sum(row.count(None) for row in side) / (len(side) * len(side[0]))
        for side in (baseline, candidate)
    )
    p_value = validity_drop_p(baseline, candidate)
    dropped = round(before - after, 9) > _VALIDITY_DROP and p_value <= _VALIDITY_ALPHA / pairs
    return ValidityCheck(
        verdict="fail" if dropped else "pass",
        baseline=before,
        candidate=after,
        p_value=p_value,
    )


def check_speed(
    baseline: Mapping[int, float], candidate: Mapping[int, float], max_slowdown: float, pairs: int
) -> SpeedCheck:
    """Pass or fail the candidate's rates if their interval shows which side of the limit they are.

    To fail, the interval is widened for the number of `pairs` of conditions (Bonferroni).
    """
    ratio = ratio_of(candidate, baseline, interleaved=False)
    widened = ratio_of(candidate, baseline, interleaved=False, confidence=1 - ALPHA / pairs)
    check = SpeedCheck(verdict="inconclusive", ratio=ratio.value, ratio_ci=ratio.interval)
    if ratio.value is None:
        return check
    low, high = ratio.interval or (ratio.value, ratio.value)
    floor = 1 - max_slowdown
    if (widened.interval or (low, high))[1] < floor:
        check.verdict = "fail"
    elif low >= floor:
        check.verdict = "pass"
    return check
