"""The decision: the fastest condition that meets the user's limits."""

import math
from collections.abc import Mapping, Sequence

from evalkit.analysis.decide.labels import LabelJudge
from evalkit.analysis.decide.limits import objections_to
from evalkit.analysis.decide.model import (
    Forecast,
    Leaders,
    Limits,
    Recommendation,
    RuledOut,
    RunnerUp,
)
from evalkit.analysis.decide.scaling import sheds_load
from evalkit.analysis.figures.model import ClassificationFigures, DecodeFigures, Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.stats.intervals import MARGIN, Ratio, ratio_of, typical
from evalkit.record.conditions import Condition, Load

_DOUBTS = ("client_bound", "cache_reuse", "prompt_truncated", "shorter_answers", "incomplete_run")
_DOUBTS_OF_ONE_CONDITION = ("unsteady_rate", "drift", "machine_busy", "model_reloaded")


class NoneWithinLimits(Finding, frozen=True, kw_only=True):
    code: str = "no_recommendation"
    ruled_out: list[RuledOut]  # fastest first


class NoDecodeRate(Finding, frozen=True, kw_only=True):
    code: str = "no_recommendation"


def _doubts(finding: Finding, figures: Figures) -> bool:
    if finding.code in _DOUBTS_OF_ONE_CONDITION:
        return figures.condition in finding.conditions
    return finding.code in _DOUBTS and finding.backend == figures.backend


def _for_one_user(fastest_first: Sequence[Figures]) -> Figures | None:
    return next((one for one in fastest_first if one.condition.load == Load(1)), None)


def recommend(
    conditions: Sequence[ClassificationFigures],
    limits: Limits,
    findings: Sequence[Finding],
    forecasts: Mapping[Condition, Forecast],
    labels: LabelJudge,
) -> Recommendation | Finding:
    """Where nothing qualifies, a finding says why."""
    against = {one.condition: list(objections_to(one, limits, findings)) for one in conditions}
    rivals = [key for key, objections in against.items() if not objections]
    against |= labels.objections(rivals)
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

    ranked = sorted(conditions, key=rank)
    if not (eligible := [one for one in ranked if not against[one.condition]]):
        ruled_out = [RuledOut(one, against[one.condition]) for one in ranked]
        return NoneWithinLimits(conditions=[one.condition for one in ranked], ruled_out=ruled_out)
    contenders = [one for one in eligible if not one.condition.load.rate]
    behind = [(one, lead(one, eligible[0])) for one in contenders]
    tied = [
        one
        for one, ratio in behind
        if ratio.verdict != "slower" and (ratio.value or 0) >= 1 - MARGIN
    ]
    best = min(tied or eligible[:1], key=lambda one: (one.condition.load, -(one.accuracy or 0)))
    others = [one for one in contenders if one is not best]
    close = {
        one.condition.setup for one, ratio in behind if ratio.interval and ratio.interval[1] >= 1
    }
    return Recommendation(
        best=best,
        baseline=conditions[0],
        ruled_out=[
            RuledOut(one, against[one.condition])
            for one in ranked[: ranked.index(best)]
            if against[one.condition]
        ],
        runner_up=RunnerUp(others[0], lead(best, others[0])) if others else None,
        single_user=_for_one_user(eligible),
        doubts=list(dict.fromkeys(one.code for one in findings if _doubts(one, best))),
        about_labels=list(labels.findings(best.condition, rivals)),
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
        single_user=_for_one_user(deciding),
        leaders=[Leaders(ranked[0], _for_one_user(ranked)) for ranked in rankings],
    )
