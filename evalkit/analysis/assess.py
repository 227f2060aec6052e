"""Add comparisons, findings and a recommendation to the figures of a run or a published study."""

from collections.abc import Mapping

from evalkit.analysis.comparison.answers import AnswerTable
from evalkit.analysis.comparison.fixed_sample import FixedSample
from evalkit.analysis.decide.caveats import caveats_about, makes_rate_unreliable
from evalkit.analysis.decide.decision import Limits
from evalkit.analysis.decide.forecast import forecast
from evalkit.analysis.decide.model import Recommendation
from evalkit.analysis.decide.ranking import compare_speeds, ranking_findings, ratio_between
from evalkit.analysis.decide.recommendation import Ranking, recommend_decode, violations_of
from evalkit.analysis.decide.reference import RaceLabels
from evalkit.analysis.decide.scaling import queueing_findings, scaling_of
from evalkit.analysis.findings.comparability import comparability_findings, shorter_answer_findings
from evalkit.analysis.findings.given_labels import findings_on_choice, one_label_findings
from evalkit.analysis.findings.rates import disagreeing_rates
from evalkit.analysis.measured_request import measured_request
from evalkit.analysis.model import Analysis
from evalkit.analysis.scoring.backends import ScoredBackend, tables_by_condition
from evalkit.errors import InputError
from evalkit.store.conditions import Condition
from evalkit.task.variant import DEFAULT_VARIANT


def assess(
    report: Analysis,
    limits: Limits,
    scored: dict[str, ScoredBackend],
    published_labels: Mapping[Condition, AnswerTable] | None = None,
) -> Analysis:
    """Complete a report that has its conditions and backends. A study has no `scored` backend."""
    classified = report.classified
    if report.under_arrivals and limits.queue:
        raise InputError("--queue needs a race at a concurrency, and this one has an arrival rate")
    # Under arrivals the rate is the one that was offered, so it says nothing of speed.
    at_full_speed = [figures for figures in report.conditions if not figures.condition.load.rate]
    if baseline := report.baseline_figures:
        report.baseline = baseline.condition
        for figures in () if report.under_arrivals else classified:
            if figures.speedup is None:  # a published one stands: the rates were rounded
                ratio = ratio_between(figures, baseline)
                figures.speedup = ratio.value
                figures.speedup_ci = None if figures is baseline else ratio.interval
    report.comparisons = compare_speeds(at_full_speed)
    report.scaling = scaling_of(at_full_speed)
    measured = {figures.backend for figures in report.conditions}
    backends = [backend for backend in report.backends if backend.name in measured]
    family = {backend.name: backend.family for backend in backends}
    # Each variant would only say the same of its backend again.
    of_default_task = [
        series
        for series in report.scaling
        if report.kind == "decode" or series.setup.variant == DEFAULT_VARIANT
    ]
    setups = {series.setup for series in of_default_task}
    across_families = [
        comparison
        for comparison in report.comparisons
        if comparison.a.setup in setups
        and family[comparison.a.backend] != family[comparison.b.backend]
    ]
    report.findings += [
        *ranking_findings(across_families),
        *queueing_findings(of_default_task, classified),
        *comparability_findings(backends, report.runs),
        *shorter_answer_findings(backends, scored),
    ]
    if report.kind == "decode" and limits != Limits():
        raise InputError("--queue and the limits are for classification runs, not decode ones")
    if report.kind == "decode":
        choice = recommend_decode(report.decoded)
    else:
        forecasts = {
            figures.condition: forecast(figures, scored.get(figures.backend), limits.queue)
            for figures in classified
            if limits.queue
        }
        tables = tables_by_condition(scored.values())
        panel = next((backend.run.panel for backend in scored.values()), None)
        sample = FixedSample.of(panel, limits.tolerance)
        labels = RaceLabels(
            published_labels or tables, report.baseline, sample, len(panel.items) if panel else 0
        )
        report.findings += one_label_findings(tables)
        unsettled = {
            condition
            for backend in scored.values()
            for condition, passes in backend.conditions.items()
            if limits.max_p95 and disagreeing_rates(passes)
        }
        violations = {
            one.condition: list(
                violations_of(
                    one, limits, report.findings, has_settled=one.condition not in unsettled
                )
            )
            for one in classified
        }
        ranking = Ranking(classified, violations, forecasts, labels)
        choice = ranking.recommend(limits)
        report.setups = ranking.at_best_loads()
        if isinstance(choice, Recommendation):
            doubts = (f for f in report.findings if makes_rate_unreliable(f, choice.best.condition))
            choice.doubts = list(dict.fromkeys(finding.code for finding in doubts))
            choice.about_labels = [*findings_on_choice(choice.decision, report.baseline, tables)]
            report.findings += choice.about_labels
    if isinstance(choice, Recommendation):
        report.recommendation = choice
        if report.kind == "classification":
            _complete(choice, report, scored.get(choice.best.backend))
        choice.decision.caveats = list(caveats_about(choice, report.findings))
    else:
        report.findings.append(choice)
    return report


def _complete(choice: Recommendation, report: Analysis, backend: ScoredBackend | None) -> None:
    """Add what it takes to use the chosen setup, and whether a higher load might be faster."""
    decision = choice.decision
    best = choice.best.condition
    if backend:
        decision.request = measured_request(backend, best)
        decision.launched = backend.config if backend.config.start else None
        if decision.request and backend.run.panel:
            decision.no_longer_given = decision.request.variant.paths_missing_from(
                backend.run.panel.variant
            )
        queue = None if best.load.rate else choice.forecast or forecast(choice.best, backend, 1)
        decision.valid_per_s = queue.items / queue.hours / 3600 if queue and queue.hours else None
    if best.load.rate:
        loads = (
            figures.condition.load
            for figures in report.conditions
            if figures.condition.setup == best.setup
        )
        choice.still_growing = best.load == max(loads) and not (backend and backend.searched(best))
        return
    series = next(series for series in report.scaling if series.setup == best.setup)
    at_the_top = bool(series.steps) and series.steps[-1].high == best.concurrency
    choice.still_growing = at_the_top and not series.knee and series.steps[-1].grows
