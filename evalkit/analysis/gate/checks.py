"""The gate's three checks on one pair of conditions: labels, validity and speed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from evalkit.analysis.figures.model import Interval
from evalkit.analysis.stats.change import Row, items_needed, label_change, validity_drop_p
from evalkit.analysis.stats.intervals import ratio_of
from evalkit.text import counted, figure, percent

GateVerdict = Literal["pass", "fail", "inconclusive"]

_ALPHA = 0.05
_VALIDITY_ALPHA = 0.025  # one side of a 5% test
_VALIDITY_DROP = 0.01


class Rules(msgspec.Struct, frozen=True, kw_only=True):
    tolerance: Annotated[float, Meta(gt=0, lt=1)] = 0.05
    exact: bool = False
    max_slowdown: Annotated[float, Meta(ge=0, lt=1)] | None = None


class Check(msgspec.Struct, kw_only=True):
    verdict: GateVerdict
    reason: str


class LabelCheck(Check, kw_only=True):
    items: int
    effect: float | None
    upper_bound: float | None
    baseline_noise: float | None
    candidate_noise: float | None
    p_value: float | None


class ValidityCheck(Check, kw_only=True):
    baseline: float
    candidate: float
    p_value: float


class SpeedCheck(Check, kw_only=True):
    ratio: float | None
    ratio_ci: Interval | None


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
        reason="no item has a valid answer on either side",
        items=change.items,
        effect=change.effect if change.items else None,
        upper_bound=change.upper if change.items else None,
        baseline_noise=change.baseline_noise,
        candidate_noise=change.candidate_noise,
        p_value=change.p_value,
    )
    if not change.items:
        return check
    if rules.exact:
        flipped = sum(map(differs, baseline, candidate))
        check.verdict = "fail" if flipped else "pass"
        check.reason = f"{counted(flipped, 'item')} flipped, and --exact allows none"
        return check
    noise = "" if change.p_value is None else " beyond the backend's own noise"
    size = f"{percent(change.effect)} of labels changed{noise} (at most {percent(change.upper)})"
    tolerance = f"the tolerance of {percent(rules.tolerance)}"
    if change.upper < rules.tolerance:
        check.verdict, check.reason = "pass", f"{size}, under {tolerance}"
    elif change.p_value is None and change.lower > rules.tolerance:
        check.verdict, check.reason = "fail", f"{size}, over {tolerance}"
    elif change.p_value is not None and change.p_value <= alpha:
        check.verdict = "fail"
        chance = f"that is not chance (p = {change.p_value:.2g})"
        check.reason = f"{size}; {chance}, nor under {tolerance}"
    else:
        advice = _what_would_settle(change.items, min(len(baseline[0]), len(candidate[0])), rules)
        check.reason = f"{size}, which neither shows a change nor is under {tolerance}; {advice}"
    return check


def _what_would_settle(items: int, passes: int, rules: Rules) -> str:
    needed = items_needed(rules.tolerance)
    if items < needed:
        return f"passing it takes at least {needed} items with valid answers, not {items}"
    if passes < 3:
        return "3 repeats a side would tell noise from change"
    return f"a larger panel ({max(2 * items, 200):,} items) or more repeats would settle it"


def check_validity(baseline: Sequence[Row], candidate: Sequence[Row], pairs: int) -> ValidityCheck:
    before, after = (
        1 - sum(row.count(None) for row in side) / (len(side) * len(side[0]))
        for side in (baseline, candidate)
    )
    p_value = validity_drop_p(baseline, candidate)
    dropped = round(before - after, 9) > _VALIDITY_DROP and p_value <= _VALIDITY_ALPHA / pairs
    moved = "fell" if dropped else "went"
    return ValidityCheck(
        verdict="fail" if dropped else "pass",
        reason=f"validity {moved} from {percent(before)} to {percent(after)}",
        baseline=before,
        candidate=after,
        p_value=p_value,
    )


def check_speed(
    baseline: Mapping[int, float], candidate: Mapping[int, float], max_slowdown: float, pairs: int
) -> SpeedCheck:
    ratio = ratio_of(candidate, baseline, interleaved=False)
    widened = ratio_of(candidate, baseline, interleaved=False, confidence=1 - _ALPHA / pairs)
    check = SpeedCheck(
        verdict="inconclusive",
        reason="the baseline has no valid answers to compare the speed with",
        ratio=ratio.value,
        ratio_ci=ratio.interval,
    )
    if ratio.value is None:
        return check
    low, high = ratio.interval or (ratio.value, ratio.value)
    floor = 1 - max_slowdown
    spread = f"{figure(low)} to {figure(high)}" if ratio.interval else "no interval"
    check.reason = (
        f"the rate is {figure(ratio.value)} times the baseline's ({spread}), "
        f"and {figure(floor)} is allowed"
    )
    if (widened.interval or (low, high))[1] < floor:
        check.verdict = "fail"
    elif low >= floor:
        check.verdict = "pass"
    else:
        check.reason += "; more repeats would settle it"
    return check
