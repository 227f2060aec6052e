"""The decision: the fastest condition that meets the user's limits."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

from evalkit.analysis.decide.model import (
    Forecast,
    Leaders,
    Limits,
    Objection,
    Recommendation,
    RuledOut,
    RunnerUp,
)
from evalkit.analysis.decide.scaling import sheds_load
from evalkit.analysis.figures.model import ClassificationFigures, DecodeFigures, Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.provenance import Replayed
from evalkit.analysis.findings.rates import CountDisagrees
from evalkit.analysis.stats.intervals import ratio_of, typical
from evalkit.record.conditions import Condition, Load

_DOUBTS = ("client_bound", "cache_reuse", "prompt_truncated", "shorter_answers", "incomplete_run")
_DOUBTS_OF_ONE_CONDITION = ("unsteady_rate", "drift", "machine_busy")


class NoneWithinLimits(Finding, frozen=True, kw_only=True):
    code: str = "no_recommendation"
    ruled_out: list[RuledOut]  # fastest first


class NoDecodeRate(Finding, frozen=True, kw_only=True):
    code: str = "no_recommendation"


def _objections(
    figures: ClassificationFigures, limits: Limits, findings: Sequence[Finding]
) -> Iterator[Objection]:
    """What was not measured cannot be shown to meet a limit."""
    found = {type(one) for one in findings if figures.condition in one.conditions}
    if Replayed in found:
        yield Objection("replayed", None, 0)
    valid = figures.valid_share
    if valid is not None and (valid < limits.min_valid or not valid):
        yield Objection("validity", valid, limits.min_valid)
    elif sheds_load(figures):
        yield Objection("unanswered", figures.unanswered, 0)
    agreed = figures.agreement.share if figures.agreement else None
    if (least := limits.min_agreement) is not None and (agreed is None or agreed < least):
        yield Objection("agreement", agreed, least)
    p95_s = None if CountDisagrees in found else figures.latency_p95_s  # of favoured items only
    if limits.max_p95 and _over(p95_s, limits.max_p95):
        yield Objection("p95", p95_s, limits.max_p95)
    if limits.max_gpu_gib and _over(figures.gpu_gib, limits.max_gpu_gib):
        yield Objection("gpu_memory", figures.gpu_gib, limits.max_gpu_gib)


def _over(value: float | None, limit: float) -> bool:
    return value is None or value > limit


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
) -> Recommendation | Finding:
    """Where nothing qualifies, a finding says why."""
    against = {one.condition: list(_objections(one, limits, findings)) for one in conditions}
    in_the_running = [found for key, found in forecasts.items() if not against[key]]
    by_forecast = bool(forecasts) and not any(one.withheld for one in in_the_running)

    def rates(one: Figures) -> dict[int, float]:
        return (by_forecast and forecasts[one.condition].pass_rates) or one.pass_rates

    ranked = sorted(conditions, key=lambda one: -typical(list(rates(one).values())))
    faster = [
        RuledOut(one, against[one.condition])
        for one in takewhile(lambda one: against[one.condition], ranked)
    ]
    if not (eligible := [one for one in ranked if not against[one.condition]]):
        return NoneWithinLimits(
            conditions=[one.figures.condition for one in faster], ruled_out=faster
        )
    best, *others = eligible
    choice = Recommendation(
        best=best,
        baseline=conditions[0],
        ruled_out=faster,
        single_user=_for_one_user(eligible),
        doubts=list(dict.fromkeys(one.code for one in findings if _doubts(one, best))),
        forecast=forecasts.get(best.condition),
        by_forecast=by_forecast,
    )
    if others:
        lead = ratio_of(rates(best), rates(others[0]), interleaved=best.run == others[0].run)
        choice.runner_up = RunnerUp(others[0], lead)
    return choice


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
