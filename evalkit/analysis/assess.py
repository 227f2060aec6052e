"""From conditions to conclusions. Measured and published figures both go through here."""

from evalkit.analysis.decide.forecast import add_forecast
from evalkit.analysis.decide.ranking import compare, ranking_findings, ratio_between
from evalkit.analysis.decide.recommendation import Limits, recommend, recommend_decode
from evalkit.analysis.decide.request import measured_request
from evalkit.analysis.decide.scaling import queueing_findings, scaling_of
from evalkit.analysis.findings.finding import finding, in_order
from evalkit.analysis.findings.likeness import likeness_findings, shorter_answer_findings
from evalkit.analysis.model import Analysis
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.errors import InputError


def assess(report: Analysis, limits: Limits, scored: dict[str, ScoredBackend]) -> Analysis:
    """Complete a report that has its conditions and backends."""
    classified = report.classified
    if baseline := report.baseline_figures:
        report.baseline = baseline.condition
        for condition in classified:
            if condition.speedup is None:  # a published one stands: the rates were rounded
                ratio = ratio_between(condition, baseline)
                condition.speedup = ratio.value
                condition.speedup_ci = None if condition is baseline else ratio.interval
    report.comparisons = compare(report.conditions)
    report.scaling = scaling_of(report.conditions)
    measured = {condition.backend for condition in report.conditions}
    backends = [backend for backend in report.backends if backend.name in measured]
    report.findings += [
        *ranking_findings(report.comparisons),
        *queueing_findings(report.scaling, classified),
        *likeness_findings(backends, report.runs),
        *shorter_answer_findings(backends),
    ]
    if report.kind == "classification":
        _decide(report, limits, scored)
    elif limits != Limits():
        raise InputError("--queue and the limits are for classification runs, not decode ones")
    elif not (choice := recommend_decode(report.decoded)):
        message = "No condition has a decode rate with over 95% of its requests answered."
        report.findings.append(finding("no_recommendation", None, message))
    else:
        report.recommendation = choice
    report.findings = in_order(report.findings)
    return report


def _decide(report: Analysis, limits: Limits, scored: dict[str, ScoredBackend]) -> None:
    choice = report.recommendation = recommend(report.classified, limits, report.findings)
    if choice is None:
        return
    best = choice.condition
    levels = {one.condition: one for one in report.classified if one.condition.setup == best.setup}
    backend = scored.get(best.backend)
    if backend:
        choice.request = measured_request(backend, best.variant)
    if limits.queue:
        add_forecast(choice, levels[best], backend, limits.queue)
    still_growing = any(one.setup == best.setup and not one.knee for one in report.scaling)
    if still_growing and len(levels) > 1 and best.load == max(one.load for one in levels):
        choice.caveats.append(
            "Its rate was still growing at the highest level tried; -c auto looks further."
        )
