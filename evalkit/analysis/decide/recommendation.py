"""A race's recommendation: the fastest condition that keeps the labels, within the limits."""

import math
from collections.abc import Iterator, Mapping, Sequence

from evalkit.analysis.decide.caveats import doubts_the_rate
from evalkit.analysis.decide.decision import Decision, Limits
from evalkit.analysis.decide.model import (
    Forecast,
    Judged,
    Leaders,
    Recommendation,
    RunnerUp,
    Violation,
)
from evalkit.analysis.decide.reference import RaceLabels
from evalkit.analysis.decide.scaling import sheds_load
from evalkit.analysis.figures.model import ClassificationFigures, DecodeFigures, Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.provenance import Replayed
from evalkit.analysis.findings.rates import CountDisagrees
from evalkit.analysis.stats.intervals import MARGIN, Ratio, ratio_of, typical
from evalkit.store.conditions import Condition, Load, Setup


def violations_of(
    figures: ClassificationFigures, limits: Limits, findings: Sequence[Finding]
) -> Iterator[Violation]:
    """Yield each limit that the figures break. What was not measured cannot meet a limit."""
    found = {type(one) for one in findings if figures.condition in one.conditions}
    if Replayed in found:
        yield Violation("replayed", None, 0)
    if figures.backlog_grew:
        yield Violation("backlog", None, 0)
        return
    if figures.on_time_target and (figures.on_time_share or 0) < figures.on_time_target:
        yield Violation("late", figures.on_time_share, figures.on_time_target)
    valid = figures.valid_share
    if valid is not None and (valid < limits.min_valid or not valid):
        yield Violation("validity", valid, limits.min_valid)
    elif sheds_load(figures):
        yield Violation("unanswered", figures.unanswered, 0)
    agreements = [figures.agreement, *(one.agreement for one in figures.fields.values())]
    agreed = min((one.share for one in agreements if one), default=None)
    if (least := limits.min_agreement) is not None and (agreed is None or agreed < least):
        yield Violation("agreement", agreed, least)
    if (least := limits.min_accuracy) is not None:
        measured = {
            k: one.accuracy for k, one in figures.fields.items() if one.accuracy is not None
        }
        if not measured:
            yield Violation("accuracy", None, least)
        for field, accuracy in measured.items():
            if accuracy < least:
                yield Violation("accuracy", accuracy, least, field if len(measured) > 1 else None)
    p95_s = None if CountDisagrees in found else figures.latency_p95_s  # of favoured items only
    if limits.max_p95 and _over(p95_s, limits.max_p95):
        yield Violation("p95", p95_s, limits.max_p95)
    if limits.max_gpu_gib and _over(figures.gpu_gib, limits.max_gpu_gib):
        yield Violation("gpu_memory", figures.gpu_gib, limits.max_gpu_gib)


def _over(value: float | None, limit: float) -> bool:
    return value is None or value > limit


class NoneWithinLimits(Finding, frozen=True, kw_only=True):
    code: str = "no_recommendation"
    ruled_out: list[Judged]  # fastest first

    @property
    def setups(self) -> list[Judged]:
        fastest: dict[Setup, Judged] = {}
        for one in self.ruled_out:
            fastest.setdefault(one.figures.condition.setup, one)
        return list(fastest.values())


class NoDecodeRate(Finding, frozen=True, kw_only=True):
    code: str = "no_recommendation"


def _for_one_user(fastest_first: Sequence[Figures]) -> Figures | None:
    return next((one for one in fastest_first if one.condition.load == Load(1)), None)


def recommend(
    conditions: Sequence[ClassificationFigures],
    limits: Limits,
    findings: Sequence[Finding],
    forecasts: Mapping[Condition, Forecast],
    labels: RaceLabels,
) -> Recommendation | Finding:
    """Choose the fastest condition that is confirmed or provisional, or say why there is none."""
    against = {one.condition: list(violations_of(one, limits, findings)) for one in conditions}
    results = labels.judge([condition for condition, broken in against.items() if not broken])
    against |= {condition: result.violations for condition, result in results.items()}
    evidence = {condition: result.evidence for condition, result in results.items()}
    in_the_running = [found for key, found in forecasts.items() if not against[key]]
    by_forecast = bool(forecasts) and not any(one.withheld for one in in_the_running)

    def rates(one: Figures) -> dict[int, float]:
        return (by_forecast and forecasts[one.condition].pass_rates) or one.pass_rates

    def lead(a: Figures, b: Figures) -> Ratio:
        return ratio_of(rates(a), rates(b), interleaved=a.run == b.run)

    def rank(one: ClassificationFigures) -> tuple[float, ...]:
        """Under arrivals, all that keep up have one rate, and the quicker answer decides."""
        if offered := one.condition.load.rate:
            return -offered, one.latency_p95_s or math.inf
        return (-typical(list(rates(one).values())),)

    def judged(figures: Figures, lead_over_it: Ratio | None = None) -> Judged:
        condition = figures.condition
        return Judged(figures, against[condition], evidence.get(condition), lead_over_it)

    def is_confirmed(figures: Figures) -> bool:
        return bool((found := evidence[figures.condition]) and found.confirmed_by)

    ranked = sorted(conditions, key=rank)
    if not (eligible := [one for one in ranked if not against[one.condition]]):
        ruled_out = list(map(judged, ranked))
        return NoneWithinLimits(conditions=[one.condition for one in ranked], ruled_out=ruled_out)

    def lightest(fastest_first: Sequence[ClassificationFigures]) -> ClassificationFigures:
        """Of those that are as good as the first."""
        behind = ((one, lead(one, fastest_first[0])) for one in fastest_first)
        tied = [
            one
            for one, ratio in behind
            if not one.condition.load.rate
            if ratio.verdict != "slower" and (ratio.value or 0) >= 1 - MARGIN
        ]
        return min(
            tied or fastest_first[:1],
            key=lambda c: (c.condition.load, not is_confirmed(c), -(c.accuracy or 0)),
        )

    def at_its_best(setup: Setup) -> Judged:
        if setup == best.condition.setup:
            return judged(best)
        if own := [one for one in eligible if one.condition.setup == setup]:
            ratio = None if best.condition.load.rate else lead(best, own[0])
            return judged(lightest(own), ratio)
        return judged(next(one for one in ranked if one.condition.setup == setup))

    best, place = lightest(eligible), {one.condition: n for n, one in enumerate(ranked)}
    setups = [at_its_best(one) for one in dict.fromkeys(c.condition.setup for c in ranked)]
    others = [
        RunnerUp(one, lead(best, one))
        for one in eligible
        if one is not best and not one.condition.load.rate
    ]
    # A rival that may be as fast matters most, and the same setup under another load least.
    rivals_first = sorted(
        others,
        key=lambda one: (
            one.figures.condition.setup == best.condition.setup,
            one.ratio.verdict == "faster",
        ),
    )
    close = {
        one.figures.condition.setup
        for one in others
        if one.ratio.interval and one.ratio.interval[0] <= 1
    }
    confirmed = [best] if is_confirmed(best) else list(filter(is_confirmed, eligible))
    fastest_confirmed = lightest(confirmed) if confirmed else None
    return Recommendation(
        best=best,
        decision=Decision(
            condition=best.condition,
            labels=evidence[best.condition],
            limits=limits,
            fastest_confirmed=fastest_confirmed.condition if fastest_confirmed else None,
        ),
        fastest_confirmed=fastest_confirmed,
        setups=sorted(setups, key=lambda one: place[one.figures.condition]),
        baseline=conditions[0],
        ruled_out=[
            judged(one) for one in ranked[: place[best.condition]] if against[one.condition]
        ],
        runner_up=next(iter(rivals_first), None),
        single_user=_for_one_user(eligible),
        doubts=list(dict.fromkeys(f.code for f in findings if doubts_the_rate(f, best.condition))),
        close_rivals=len(close - {best.condition.setup}),
        forecast=forecasts.get(best.condition),
        by_forecast=by_forecast,
        surely_holding=next((one for one in eligible if one.holds), None),
    )


def recommend_decode(conditions: Sequence[DecodeFigures]) -> Recommendation | Finding:
    """The choice is for the first variant with a contest."""
    by_variant: dict[str, list[Figures]] = {one.condition.variant: [] for one in conditions}
    for one in sorted(conditions, key=lambda one: -(one.rate or 0)):
        if one.rate and not sheds_load(one):
            by_variant[one.condition.variant].append(one)
    if not (rankings := [ranked for ranked in by_variant.values() if ranked]):
        return NoDecodeRate()
    contests = (ranked for ranked in rankings if len({one.backend for one in ranked}) > 1)
    deciding = next(contests, rankings[0])
    return Recommendation(
        best=deciding[0],
        decision=Decision(condition=deciding[0].condition),
        single_user=_for_one_user(deciding),
        leaders=[Leaders(ranked[0], _for_one_user(ranked)) for ranked in rankings],
    )
