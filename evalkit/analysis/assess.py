"""From conditions to conclusions. Measured and published figures both go through here."""

from collections.abc import Mapping, Sequence

from evalkit.analysis.comparison.fixed_sample import FixedSample
from evalkit.analysis.decide.caveats import caveats_about
from evalkit.analysis.decide.decision import Limits
from evalkit.analysis.decide.forecast import forecast
from evalkit.analysis.decide.model import Recommendation
from evalkit.analysis.decide.ranking import compare, ranking_findings, ratio_between
from evalkit.analysis.decide.recommendation import NoneWithinLimits, recommend, recommend_decode
from evalkit.analysis.decide.reference import RaceLabels
from evalkit.analysis.decide.scaling import queueing_findings, scaling_of
from evalkit.analysis.findings.comparability import comparability_findings, shorter_answer_findings
from evalkit.analysis.findings.given_labels import findings_on_choice, one_label_findings
from evalkit.analysis.measured_request import measured_request
from evalkit.analysis.model import Analysis
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.columns import Column
from evalkit.analysis.scoring.mix import source_mix
from evalkit.errors import InputError
from evalkit.store.conditions import Condition
from evalkit.task.variant import DEFAULT_VARIANT


def assess(
    report: Analysis,
    limits: Limits,
    scored: dict[str, ScoredBackend],
    published_labels: Mapping[Condition, Sequence[Column]] | None = None,
) -> Analysis:
    """Complete a report that has its conditions and backends. A study has no `scored` backend."""
    classified = report.classified
    if report.under_arrivals and limits.queue:
        raise InputError("--queue needs a race at a concurrency: arrivals set their own pace")
    # Under arrivals the rate is the one that was offered, so it says nothing of speed.
    at_full_speed = [one for one in report.conditions if not one.condition.load.rate]
    if baseline := report.baseline_figures:
        report.baseline = baseline.condition
        for figures in () if report.under_arrivals else classified:
            if figures.speedup is None:  # a published one stands: the rates were rounded
                ratio = ratio_between(figures, baseline)
                figures.speedup = ratio.value
                figures.speedup_ci = None if figures is baseline else ratio.interval
    report.comparisons = compare(at_full_speed)
    report.scaling = scaling_of(at_full_speed)
    measured = {figures.backend for figures in report.conditions}
    backends = [backend for backend in report.backends if backend.name in measured]
    family = {backend.name: backend.family for backend in backends}
    # Each variant would only say the same of its backend again.
    own_task = [
        one
        for one in report.scaling
        if report.kind == "decode" or one.setup.variant == DEFAULT_VARIANT
    ]
    setups = {one.setup for one in own_task}
    rivalries = [
        one
        for one in report.comparisons
        if one.a.setup in setups and family[one.a.backend] != family[one.b.backend]
    ]
    report.findings += [
        *ranking_findings(rivalries),
        *queueing_findings(own_task, classified),
        *comparability_findings(backends, report.runs),
        *shorter_answer_findings(backends, scored),
    ]
    if report.kind == "decode" and limits != Limits():
        raise InputError("--queue and the limits are for classification runs, not decode ones")
    if report.kind == "decode":
        choice = recommend_decode(report.decoded)
    else:
        forecasts = {
            one.condition: forecast(one, scored.get(one.backend), limits.queue)
            for one in classified
            if limits.queue
        }
        columns = {key: own for backend in scored.values() for key, own in backend.columns.items()}
        mix = next((source_mix(backend.run.panel) for backend in scored.values()), None)
        sample = FixedSample.of(mix, limits.tolerance)
        labels = RaceLabels(published_labels or columns, report.baseline, sample)
        report.findings += one_label_findings(columns)
        choice = recommend(classified, limits, report.findings, forecasts, labels)
        if isinstance(choice, Recommendation):
            choice.about_labels = [*findings_on_choice(choice.decision, report.baseline, columns)]
            report.findings += choice.about_labels
    if isinstance(choice, Recommendation):
        report.recommendation = choice
        if report.kind == "classification":
            _complete(choice, report, scored.get(choice.best.backend))
        choice.decision.caveats = list(caveats_about(choice, report.findings))
    else:
        report.findings.append(choice)
    if isinstance(choice, Recommendation | NoneWithinLimits):
        report.setups = choice.setups
    return report


def _complete(choice: Recommendation, report: Analysis, backend: ScoredBackend | None) -> None:
    """Add what it takes to use the chosen setup, and whether a higher load might be faster."""
    decision, best = choice.decision, choice.best.condition
    if backend:
        decision.request = measured_request(backend, best)
        decision.launched = backend.config if backend.config.start else None
        if decision.request and backend.run.panel:
            decision.no_longer_given = decision.request.variant.lacks_of(backend.run.panel.variant)
        queue = None if best.load.rate else choice.forecast or forecast(choice.best, backend, 1)
        decision.valid_per_s = queue.items / queue.hours / 3600 if queue and queue.hours else None
    if best.load.rate:
        own = (one.condition.load for one in report.conditions if one.condition.setup == best.setup)
        choice.still_growing = best.load == max(own) and not (backend and backend.searched(best))
        return
    series = next(one for one in report.scaling if one.setup == best.setup)
    at_the_top = bool(series.steps) and series.steps[-1].high == best.concurrency
    choice.still_growing = at_the_top and not series.knee and series.steps[-1].grows
