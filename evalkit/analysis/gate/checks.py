"""The gate's three checks on one pair of conditions: labels, validity and speed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from evalkit.analysis.stats.change import Row, label_change, validity_drop_p
from evalkit.analysis.stats.intervals import Interval, ratio_of

GateVerdict = Literal["pass", "fail", "inconclusive"]

_ALPHA = 0.05
_VALIDITY_ALPHA = 0.025  # one side of a 5% test
_VALIDITY_DROP = 0.01


class Rules(msgspec.Struct, frozen=True, kw_only=True):
    tolerance: Annotated[float, Meta(ge=1e-12, lt=1)] = 0.05
    exact: bool = False
    max_slowdown: Annotated[float, Meta(ge=0, lt=1)] | None = None


class Check(msgspec.Struct, kw_only=True):
    verdict: GateVerdict


class LabelCheck(Check, kw_only=True):
    items: int
    effect: float | None
    upper_bound: float | None
    baseline_noise: float | None
    candidate_noise: float | None
    p_value: float | None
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
    """Whether an item's labels come in different shares on the two sides."""
    return Counter(a * len(b)) != Counter(b * len(a))


def check_labels(
    baseline: Sequence[Row], candidate: Sequence[Row], rules: Rules, pairs: int
) -> LabelCheck:
    """The chance of a false alarm is divided among the `pairs` that are checked."""
    alpha = _ALPHA / pairs
    change = label_change(baseline, candidate, alpha)
    check = LabelCheck(
        verdict="inconclusive",
        items=change.items,
        effect=change.effect if change.items else None,
        upper_bound=change.upper if change.items else None,
        baseline_noise=change.baseline_noise,
        candidate_noise=change.candidate_noise,
        p_value=change.p_value,
        flipped=sum(map(differs, baseline, candidate)),
        passes=min(len(baseline[0]), len(candidate[0])),
    )
    if not change.items:
        return check
    if rules.exact:
        check.verdict = "fail" if check.flipped else "pass"
    elif change.upper < rules.tolerance:
        check.verdict = "pass"
    elif change.lower > rules.tolerance if change.p_value is None else change.p_value <= alpha:
        check.verdict = "fail"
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
