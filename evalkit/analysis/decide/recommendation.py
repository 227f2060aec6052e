"""A race's recommendation: the fastest condition that keeps the labels, within the limits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from evalkit.analysis.decide.caveats import makes_rate_unreliable
from evalkit.analysis.decide.decision import Decision, Limits
from evalkit.analysis.decide.model import (
    AssessedCondition,
    Forecast,
    Leaders,
    Recommendation,
    RunnerUp,
    Violation,
)
from evalkit.analysis.decide.reference import Judgement, RaceLabels
from evalkit.analysis.decide.scaling import sheds_load
from evalkit.analysis.figures.model import ClassificationFigures, DecodeFigures, Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.provenance import Replayed
from evalkit.analysis.findings.rates import CountDisagrees
from evalkit.analysis.stats.intervals import MARGIN, Ratio, mean_rate, ratio_of
from evalkit.store.conditions import Condition, Load, Setup


def violations_of(
    figures: ClassificationFigures, limits: Limits, findings: Sequence[Finding]
) -> Iterator[Violation]:
    """Yield each limit that the figures break. What was not measured cannot meet a limit."""
    found = {type(finding) for finding in findings if figures.condition in finding.conditions}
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
    agreements = [figures.agreement, *(field.agreement for field in figures.fields.values())]
    agreed = min((agreement.share for agreement in agreements if agreement), default=None)
    if (least := limits.min_agreement) is not None and (agreed is None or agreed < least):
        yield Violation("agreement", agreed, least)
    if (least := limits.min_accuracy) is not None:
        measured = {
            k: field.accuracy for k, field in figures.fields.items() if field.accuracy is not None
        }
        if not measured:
            yield Violation("accuracy", None, least)
        for field, accuracy in measured.items():
            if accuracy < least:
                yield Violation("accuracy", accuracy, least, field if len(measured) > 1 else None)
    p95_s = None if CountDisagrees in found else figures.latency_p95_s  # of favoured items only
    if limits.max_p95 and _is_unknown_or_over(p95_s, limits.max_p95):
        yield Violation("p95", p95_s, limits.max_p95)
    if limits.max_gpu_gib and _is_unknown_or_over(figures.gpu_gib, limits.max_gpu_gib):
        yield Violation("gpu_memory", figures.gpu_gib, limits.max_gpu_gib)


def _is_unknown_or_over(value: float | None, limit: float) -> bool:
    return value is None or value > limit


class NoneWithinLimits(Finding, frozen=True, kw_only=True):
    """No condition can be recommended, because each breaks a limit."""

    code: str = "no_recommendation"
    ruled_out: list[AssessedCondition]  # fastest first

    @property
    def setups(self) -> list[AssessedCondition]:
        """The fastest condition of each setup."""
        fastest: dict[Setup, AssessedCondition] = {}
        for judged in self.ruled_out:
            fastest.setdefault(judged.figures.condition.setup, judged)
        return list(fastest.values())


class NoDecodeRate(Finding, frozen=True, kw_only=True):
    """No condition of a decode run has a usable rate."""

    code: str = "no_recommendation"


def _best_for_one_user(fastest_first: Sequence[Figures]) -> Figures | None:
    return next((figures for figures in fastest_first if figures.condition.load == Load(1)), None)


def recommend(
    conditions: Sequence[ClassificationFigures],
    limits: Limits,
    findings: Sequence[Finding],
    forecasts: Mapping[Condition, Forecast],
    labels: RaceLabels,
) -> Recommendation | Finding:
    """Choose the fastest condition that is confirmed or provisional, or say why there is none."""
    violations = {
        figures.condition: list(violations_of(figures, limits, findings)) for figures in conditions
    }
    candidates = [condition for condition, broken in violations.items() if not broken]
    reference, stands_in = labels.reference_among(candidates)
    judgements = {condition: Judgement(broken) for condition, broken in violations.items()}
    for condition in candidates:
        found = judgements[condition] = labels.judge(reference, condition)
        violations[condition] = found.violations
        if stands_in:  # it shows nothing of the labels that the user has today
            undecidable = found.labels and replace(found.labels, find_rows_needed=lambda: None)
            judgements[condition] = found._replace(confirmed_by=None, labels=undecidable)
    eligible_forecasts = [found for key, found in forecasts.items() if not violations[key]]
    by_forecast = bool(forecasts) and not any(forecast.withheld for forecast in eligible_forecasts)

    def rates(figures: Figures) -> dict[int, float]:
        return (by_forecast and forecasts[figures.condition].pass_rates) or figures.pass_rates

    def lead(a: Figures, b: Figures) -> Ratio:
        return ratio_of(rates(a), rates(b), interleaved=a.run == b.run)

    def rank(figures: ClassificationFigures) -> tuple[float, ...]:
        """Return a sort key, fastest first. At equal arrival rates, the lower latency wins."""
        if offered := figures.condition.load.rate:
            return -offered, figures.latency_p95_s or math.inf
        return (-mean_rate(list(rates(figures).values())),)

    def judged(figures: Figures, winner_ratio: Ratio | None = None) -> AssessedCondition:
        return AssessedCondition(figures, *judgements[figures.condition], winner_ratio)

    def is_confirmed(figures: Figures) -> bool:
        return judgements[figures.condition].confirmed_by is not None

    ranked = sorted(conditions, key=rank)
    if not (eligible := [figures for figures in ranked if not violations[figures.condition]]):
        ruled_out = list(map(judged, ranked))
        return NoneWithinLimits(
            conditions=[figures.condition for figures in ranked], ruled_out=ruled_out
        )

    def lowest_tied_load(fastest_first: Sequence[ClassificationFigures]) -> ClassificationFigures:
        """Return the condition with the lowest load among those that tie with the first."""
        behind = ((figures, lead(figures, fastest_first[0])) for figures in fastest_first)
        tied = [
            figures
            for figures, ratio in behind
            if not figures.condition.load.rate
            if ratio.verdict != "slower" and (ratio.value or 0) >= 1 - MARGIN
        ]
        return min(
            tied or fastest_first[:1],
            key=lambda c: (c.condition.load, not is_confirmed(c), -(c.accuracy or 0)),
        )

    def at_best_load(setup: Setup) -> AssessedCondition:
        if setup == best.condition.setup:
            return judged(best)
        if of_setup := [figures for figures in eligible if figures.condition.setup == setup]:
            ratio = None if best.condition.load.rate else lead(best, of_setup[0])
            return judged(lowest_tied_load(of_setup), ratio)
        return judged(next(figures for figures in ranked if figures.condition.setup == setup))

    best = lowest_tied_load(eligible)
    place = {figures.condition: n for n, figures in enumerate(ranked)}
    setups = [at_best_load(setup) for setup in dict.fromkeys(c.condition.setup for c in ranked)]
    if baseline := next((c for c in conditions if c.condition == labels.baseline), None):
        setups += [] if any(entry.figures is baseline for entry in setups) else [judged(baseline)]
    others = [
        RunnerUp(figures, lead(best, figures))
        for figures in eligible
        if figures is not best and not figures.condition.load.rate
    ]
    # A rival that may be as fast matters most, and the same setup under another load least.
    rivals_first = sorted(
        others,
        key=lambda rival: (
            rival.figures.condition.setup == best.condition.setup,
            rival.ratio.verdict == "faster",
        ),
    )
    close = {
        rival.figures.condition.setup
        for rival in others
        if rival.ratio.interval and rival.ratio.interval[0] <= 1
    }
    confirmed = [best] if is_confirmed(best) else list(filter(is_confirmed, eligible))
    fastest_confirmed = lowest_tied_load(confirmed) if confirmed else None
    return Recommendation(
        best=best,
        decision=Decision(
            condition=best.condition,
            baseline=labels.baseline,
            reference=reference,
            stands_in=stands_in,
            confirmed_by=judgements[best.condition].confirmed_by,
            labels=judgements[best.condition].labels,
            accuracy=judgements[best.condition].accuracy,
            limits=limits,
            fastest_confirmed=fastest_confirmed.condition if fastest_confirmed else None,
        ),
        fastest_confirmed=fastest_confirmed,
        setups=sorted(setups, key=lambda entry: place[entry.figures.condition]),
        baseline=conditions[0],
        ruled_out=[
            judged(figures)
            for figures in ranked[: place[best.condition]]
            if violations[figures.condition]
        ],
        runner_up=next(iter(rivals_first), None),
        single_user=_best_for_one_user(eligible),
        doubts=list(
            dict.fromkeys(f.code for f in findings if makes_rate_unreliable(f, best.condition))
        ),
        close_rivals=len(close - {best.condition.setup}),
        forecast=forecasts.get(best.condition),
        baseline_forecast=forecasts.get(labels.baseline) if labels.baseline else None,
        by_forecast=by_forecast,
        surely_holding=next((figures for figures in eligible if figures.holds), None),
    )


def recommend_decode(conditions: Sequence[DecodeFigures]) -> Recommendation | Finding:
    """Recommend the fastest condition of the first variant that has more than one backend.

    If none has, the first variant with a rate decides.
    """
    by_variant: dict[str, list[Figures]] = {figures.condition.variant: [] for figures in conditions}
    for figures in sorted(conditions, key=lambda figures: -(figures.rate or 0)):
        if figures.rate and not sheds_load(figures):
            by_variant[figures.condition.variant].append(figures)
    if not (rankings := [ranked for ranked in by_variant.values() if ranked]):
        return NoDecodeRate()
    with_rivals = (
        ranked for ranked in rankings if len({figures.backend for figures in ranked}) > 1
    )
    deciding = next(with_rivals, rankings[0])
    return Recommendation(
        best=deciding[0],
        decision=Decision(condition=deciding[0].condition),
        single_user=_best_for_one_user(deciding),
        leaders=[Leaders(ranked[0], _best_for_one_user(ranked)) for ranked in rankings],
    )
