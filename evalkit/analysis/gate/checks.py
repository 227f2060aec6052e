"""The gate's three checks on one pair of conditions: labels, validity and speed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from evalkit.analysis.stats.agreement import most_frequent
from evalkit.analysis.stats.change import label_change, valid_part
from evalkit.analysis.stats.intervals import Interval, ratio_of
from evalkit.analysis.stats.permutation import Row, validity_drop_p

GateVerdict = Literal["pass", "fail", "inconclusive"]

_ALPHA = 0.05
_NOISIER_SHARE = 0.1  # of that chance; the rest is for the test of a shift in labels
_VALIDITY_ALPHA = 0.025  # one side of a 5% test
_VALIDITY_DROP = 0.01


class Rules(msgspec.Struct, frozen=True, kw_only=True):
    tolerance: Annotated[float, Meta(ge=1e-12, lt=1)] = 0.05
    exact: bool = False
    max_slowdown: Annotated[float, Meta(ge=0, lt=1)] | None = None


class Check(msgspec.Struct, kw_only=True):
    verdict: GateVerdict


class LostLabel(msgspec.Struct, kw_only=True):
    label: str
    items: int  # that had it in the baseline
    lost: int


class LabelCheck(Check, kw_only=True):
    items: int
    effect: float | None
    upper_bound: float | None
    effect_in_source: float | None
    baseline_noise: float | None
    candidate_noise: float | None
    p_value: float | None
    noisier_p_value: float | None
    mended: int  # items that had no valid answer, and now have one
    lost_labels: list[LostLabel]
    shown: Literal["shift", "noise"] | None = None  # what is not chance
    flipped: int  # items whose labels differ at all
    passes: int  # on the side that has fewer


class ValidityCheck(Check, kw_only=True):
    baseline: float
    candidate: float
    p_value: float


class SpeedCheck(Check, kw_only=True):
    ratio: float | None
    ratio_ci: Interval | None
    comparable: bool = True


def worst(verdicts: Iterable[GateVerdict]) -> GateVerdict:
    seen = set(verdicts)
    return "fail" if "fail" in seen else "inconclusive" if "inconclusive" in seen else "pass"


def differs(a: Row, b: Row) -> bool:
    """Whether an item's labels come in different shares on the two sides, and it is not mended."""
    mended = valid_part(a)
    same = (Counter(one * len(b)) == Counter(b * len(one)) for one in (a, mended))
    return mended[0] is not None and not any(same)


def _lost_labels(baseline: Sequence[Row], candidate: Sequence[Row]) -> list[LostLabel]:
    usual = [(most_frequent(a), most_frequent(b)) for a, b in zip(baseline, candidate, strict=True)]
    had = Counter(before for before, _ in usual if before is not None)
    lost = Counter(before for before, after in usual if before != after)
    return [
        LostLabel(label=label, items=items, lost=lost[label])
        for label, items in had.most_common()
        if 2 * lost[label] > items
    ]


def check_labels(
    baseline: Sequence[Row],
    candidate: Sequence[Row],
    rules: Rules,
    pairs: int,
    weights: Sequence[float] | None = None,
) -> LabelCheck:
    """The chance of a false alarm is divided among the `pairs` that are checked."""
    # A baseline with invalid answers can fail the check of validity by chance too.
    flaky = any(None in row for row in baseline)
    alpha = (_ALPHA - flaky * _VALIDITY_ALPHA) / pairs
    change = label_change(baseline, candidate, alpha, weights)
    check = LabelCheck(
        verdict="inconclusive",
        items=change.items,
        effect=change.effect if change.items else None,
        upper_bound=change.upper if change.items else None,
        baseline_noise=change.baseline_noise,
        candidate_noise=change.candidate_noise,
        p_value=change.p_value,
        noisier_p_value=change.noisier_p_value,
        effect_in_source=change.in_source,
        mended=sum(set(a) == {None} != set(b) for a, b in zip(baseline, candidate, strict=True)),
        lost_labels=_lost_labels(baseline, candidate),
        flipped=sum(map(differs, baseline, candidate)),
        passes=min(len(baseline[0]), len(candidate[0])),
    )
    if not change.items:
        return check
    if rules.exact:
        check.verdict = "fail" if check.flipped else "pass"
    elif max(change.upper, change.in_source or 0) < rules.tolerance:
        check.verdict = "pass"
    elif change.p_value is None or change.noisier_p_value is None:
        check.verdict = "fail" if change.lower > rules.tolerance else "inconclusive"
    elif change.p_value <= (1 - _NOISIER_SHARE) * alpha:
        check.verdict, check.shown = "fail", "shift"
    elif change.noisier_p_value <= _NOISIER_SHARE * alpha:
        check.verdict, check.shown = "fail", "noise"
    return check


def check_validity(baseline: Sequence[Row], candidate: Sequence[Row], pairs: int) -> ValidityCheck:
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
    ratio = ratio_of(candidate, baseline, interleaved=False)
    widened = ratio_of(candidate, baseline, interleaved=False, confidence=1 - _ALPHA / pairs)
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
