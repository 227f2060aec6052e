"""A race's recommendation: the fastest condition that keeps the labels, within the limits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import msgspec
from msgspec.structs import asdict

from evalkit.analysis.decide.decision import Decision, Limits, SetupResult, Violation
from evalkit.analysis.decide.model import Forecast, Leaders, RacedSetup, Recommendation
from evalkit.analysis.decide.reference import RaceLabels
from evalkit.analysis.decide.scaling import sheds_load
from evalkit.analysis.figures.model import ClassificationFigures, DecodeFigures, Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.stats.intervals import MARGIN, Ratio, mean_rate, ratio_of
from evalkit.store.conditions import Condition, Load
from evalkit.text import counted, figure, percent

_NAMED = 4  # of the conditions, where all are ruled out


def violations_of(
    figures: ClassificationFigures,
    limits: Limits,
    findings: Sequence[Finding],
    *,
    has_settled: bool,
) -> Iterator[Violation]:
    """Yield each limit that the figures break. What was not measured cannot meet a limit.

    Unless its rate `has_settled`, the latencies are those of favoured items only.
    """
    if any(f.code == "replayed_answers" and figures.condition in f.conditions for f in findings):
        yield Violation("cached answers", "its answers came from a cache")
    if figures.backlog_grew:
        yield Violation("backlog grew", "its backlog grew")
        return
    on_time = figures.on_time_share or 0
    if (least := figures.on_time_target) and on_time < least:
        yield Violation("answers too late", f"{percent(on_time)} on time, under {percent(least)}")
    valid = figures.valid_share
    if valid is not None and (valid < limits.min_valid or not valid):
        reason = f"{percent(valid)} of answers valid, under {percent(limits.min_valid)}"
        yield Violation("invalid answers", reason)
    elif sheds_load(figures):
        yield Violation(
            "no answers", f"{counted(figures.unanswered or 0, 'request')} got no answer"
        )
    yield from _label_violations(figures, limits)
    if most := limits.max_p95:
        if figures.latency_p95_s is None or not has_settled:
            yield Violation("answers too late", "its latency was not measured")
        elif figures.latency_p95_s > most:
            reason = f"95% of answers within {figure(figures.latency_p95_s)} s, over {most:g}"
            yield Violation("answers too late", reason)
    if most := limits.max_gpu_gib:
        if figures.gpu_gib is None:
            yield Violation("too much memory", "its GPU memory was not measured")
        elif figures.gpu_gib > most:
            reason = f"GPU memory {figure(figures.gpu_gib)} GiB, over {most:g}"
            yield Violation("too much memory", reason)


def _label_violations(figures: ClassificationFigures, limits: Limits) -> Iterator[Violation]:
    """Yield the limits on agreement and on accuracy that the figures break."""
    violation = partial(Violation, is_about_labels=True)
    agreements = [figures.agreement, *(field.agreement for field in figures.fields.values())]
    agreed = min((agreement.share for agreement in agreements if agreement), default=None)
    if (least := limits.min_agreement) is not None:
        if agreed is None:
            yield violation("changes labels", "its agreement was not measured")
        elif agreed < least:
            yield violation(
                "changes labels", f"{percent(agreed)} agreement, under {percent(least)}"
            )
    if (least := limits.min_accuracy) is not None:
        measured = {k: f.accuracy for k, f in figures.fields.items() if f.accuracy is not None}
        if not measured:
            yield violation("not accurate", "its accuracy was not measured")
        for field, accuracy in measured.items():
            if accuracy < least:
                where = f" in {field}" if len(measured) > 1 else ""
                reason = f"{percent(accuracy)} accurate{where}, under {percent(least)}"
                yield violation("not accurate", reason)


def _best_for_one_user(fastest_first: Sequence[Figures]) -> Figures | None:
    return next((figures for figures in fastest_first if figures.condition.load == Load(1)), None)


def judged(figures: ClassificationFigures, result: SetupResult) -> RacedSetup:
    """Join a condition's figures with what rules it out or confirms it."""
    shared = ("valid_per_s", "valid_per_s_ci", "speedup", "cost_per_1000")
    return RacedSetup(
        figures=figures, **asdict(result) | {key: getattr(figures, key) for key in shared}
    )


class Ranking:
    """A race's conditions, fastest first, each judged by the limits and by its labels."""

    def __init__(
        self,
        conditions: Sequence[ClassificationFigures],
        violations: Mapping[Condition, list[Violation]],
        forecasts: Mapping[Condition, Forecast],
        labels: RaceLabels,
    ) -> None:
        self._forecasts = forecasts
        self._baseline = labels.baseline
        self._first = next(iter(conditions), None)
        candidates = [condition for condition, broken in violations.items() if not broken]
        self._reference, self._stands_in = labels.reference_among(candidates)
        setups = []
        for figures in conditions:
            condition = figures.condition
            result = SetupResult(condition=condition, violations=violations[condition])
            if not result.violations:
                result = labels.judge(self._reference, condition)
            if self._stands_in:  # it shows nothing of the labels that the user has today
                result.confirmed_by = None
                result.labels = result.labels and replace(
                    result.labels, find_rows_needed=lambda: None
                )
            setups.append(judged(figures, result))
        self._by_forecast = bool(forecasts) and not any(
            forecasts[setup.condition].withheld for setup in setups if not setup.violations
        )
        self._ranked = sorted(setups, key=self._rank)
        self._eligible = [setup for setup in self._ranked if not setup.violations]
        self._best = self._lowest_tied_load(self._eligible)

    def at_best_loads(self) -> list[RacedSetup]:
        """Return each setup at its best load, and the baseline; fastest first."""
        best = self._best
        shown = {self._baseline} if best else set()
        for name in {setup.condition.setup for setup in self._ranked}:
            own = [setup for setup in self._ranked if setup.condition.setup == name]
            eligible = [setup for setup in own if not setup.violations]
            chosen = self._lowest_tied_load(eligible) or own[0]
            if best and name == best.condition.setup:
                chosen = best
            elif best and eligible and not best.condition.load.rate:
                chosen.behind = self._lead(best, eligible[0])
            shown.add(chosen.condition)
        return [setup for setup in self._ranked if setup.condition in shown]

    def recommend(self, limits: Limits) -> Recommendation | Finding:
        """Choose the fastest condition that is confirmed or provisional, or say why none is."""
        if (best := self._best) is None:
            return self._no_recommendation()
        others = [
            msgspec.structs.replace(setup, behind=self._lead(best, setup))
            for setup in self._eligible
            if setup is not best and not setup.condition.load.rate
        ]
        # A rival that may be as fast matters most, and the same setup under another load least.
        others.sort(
            key=lambda rival: (
                rival.condition.setup == best.condition.setup,
                rival.behind and rival.behind.verdict == "faster",
            )
        )
        close = {
            rival.condition.setup
            for rival in others
            if rival.behind and rival.behind.interval and rival.behind.interval[0] <= 1
        }
        confirmed: RacedSetup | None = best
        if not best.confirmed_by:
            confirmed = self._lowest_tied_load([one for one in self._eligible if one.confirmed_by])
        eligible = [setup.figures for setup in self._eligible]
        return Recommendation(
            best=best.figures,
            decision=Decision(
                condition=best.condition,
                baseline=self._baseline,
                reference=self._reference,
                stands_in=self._stands_in,
                confirmed_by=best.confirmed_by,
                labels=best.labels,
                accuracy=best.accuracy_loss,
                limits=limits,
                fastest_confirmed=confirmed.condition if confirmed else None,
            ),
            fastest_confirmed=confirmed.figures if confirmed else None,
            baseline=self._first,
            ruled_out=[one for one in self._ranked[: self._ranked.index(best)] if one.violations],
            runner_up=next(iter(others), None),
            single_user=_best_for_one_user(eligible),
            close_rivals=len(close - {best.condition.setup}),
            forecast=self._forecasts.get(best.condition),
            baseline_forecast=self._forecasts.get(self._baseline) if self._baseline else None,
            by_forecast=self._by_forecast,
            surely_holding=next((figures for figures in eligible if figures.holds), None),
        )

    def _no_recommendation(self) -> Finding:
        """Say why nothing is recommended, naming the limits that the fastest conditions miss."""
        ranked = self._ranked
        sentences = ["No setup meets the limits." if ranked else "Nothing was measured."]
        sentences += [f"{setup.condition}: {setup.why_not}." for setup in ranked[:_NAMED]]
        if more := ranked[_NAMED:]:
            sentences.append(f"{len(more)} slower ones miss them too.")
        conditions = [setup.condition for setup in ranked]
        return Finding("no_recommendation", " ".join(sentences), conditions=conditions)

    def _rates(self, setup: RacedSetup) -> dict[int, float]:
        """Return a condition's rate in each pass, in the source's mix where that is known."""
        in_the_mix = self._by_forecast and self._forecasts[setup.condition].pass_rates
        return in_the_mix or setup.figures.pass_rates

    def _lead(self, a: RacedSetup, b: RacedSetup) -> Ratio:
        return ratio_of(self._rates(a), self._rates(b), interleaved=a.figures.run == b.figures.run)

    def _rank(self, setup: RacedSetup) -> tuple[float, ...]:
        """Return a sort key, fastest first. At equal arrival rates, the lower latency wins."""
        if offered := setup.condition.load.rate:
            return -offered, setup.figures.latency_p95_s or math.inf
        return (-mean_rate(list(self._rates(setup).values())),)

    def _lowest_tied_load(self, fastest_first: Sequence[RacedSetup]) -> RacedSetup | None:
        """Return the condition with the lowest load among those that tie with the first."""
        behind = ((setup, self._lead(setup, fastest_first[0])) for setup in fastest_first)
        tied = [
            setup
            for setup, ratio in behind
            if not setup.condition.load.rate
            if ratio.verdict != "slower" and (ratio.value or 0) >= 1 - MARGIN
        ]
        return min(
            tied or fastest_first[:1],
            key=lambda s: (s.condition.load, not s.confirmed_by, -(s.figures.accuracy or 0)),
            default=None,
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
        message = "No setup has a decode rate with over 95% of its requests answered."
        return Finding("no_recommendation", message)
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
