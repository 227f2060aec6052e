"""The gate's three checks on one pair of conditions: labels, validity and speed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Annotated

import msgspec
from msgspec import Meta

from evalkit.analysis.comparison.answers import AnswerTable
from evalkit.analysis.comparison.compare import ALPHA, Comparison, Verdict, compare
from evalkit.analysis.comparison.fixed_sample import FixedSample
from evalkit.analysis.stats.agreement import Row
from evalkit.analysis.stats.intervals import Interval, ratio_of
from evalkit.analysis.stats.permutation import validity_drop_p

_VALIDITY_ALPHA = 0.025  # one side of a 5% test
_VALIDITY_DROP = 0.01


class Rules(msgspec.Struct, frozen=True, kw_only=True):
    """The limits that a candidate must stay within to pass the gate."""

    tolerance: Annotated[float, Meta(ge=1e-12, lt=1)] = 0.05
    exact: bool = False
    max_slowdown: Annotated[float, Meta(ge=0, lt=1)] | None = None


class ValidityCheck(msgspec.Struct, kw_only=True):
    """A comparison of the two sides' shares of valid answers."""

    verdict: Verdict
    baseline: float
    candidate: float
    p_value: float


class SpeedCheck(msgspec.Struct, kw_only=True):
    """The candidate's rate relative to the baseline's."""

    verdict: Verdict
    ratio: float | None
    ratio_ci: Interval | None
    comparable: bool = True


Check = Comparison | ValidityCheck | SpeedCheck


def check_labels(
    baseline: AnswerTable,
    candidate: AnswerTable,
    sample: FixedSample,
    fields: Collection[str] | None = None,
    checks: int = 1,
    *,
    exact: bool = False,
) -> Comparison:
    """Compare the labels of some fields, or of all. With `exact`, any difference fails.

    The chance of a false alarm is divided among the gate's `checks` of labels.
    """
    # A baseline with invalid answers can fail the check of validity by chance too.
    has_invalid = any(None in row for row in set(baseline.columns[0].rows.values()))
    alpha = ALPHA - _VALIDITY_ALPHA if has_invalid else ALPHA
    found = compare(baseline, candidate, replace(sample, alpha=alpha / checks), fields=fields)
    if exact and found.rows:
        return replace(found, verdict="fail" if found.differing else "pass")
    return found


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
