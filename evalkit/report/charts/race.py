"""The charts of a race's report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter

from evalkit.analysis.decide.model import RacedSetup
from evalkit.analysis.figures.model import ClassificationFigures, Figures
from evalkit.analysis.model import Analysis
from evalkit.analysis.words import distinct_name, interval
from evalkit.report.charts.bars import Bar, Segment, bar_parts
from evalkit.report.charts.chart import BLUE, GREEN, ORANGE, PINK, SKY, SOFT, VERMILION, Chart
from evalkit.report.charts.frontier import (
    ROLE_COLOURS,
    Axes,
    Role,
    frontier_chart,
    role_of,
    setup_points,
)
from evalkit.report.charts.review import review_parts
from evalkit.report.charts.scales import Scale, amount_scale
from evalkit.report.charts.series import Dot, series_parts
from evalkit.report.confidence import with_confidence
from evalkit.store.conditions import Condition
from evalkit.task.answers import OUTCOMES
from evalkit.text import figure, one_line, percent

_SPEED = "items a second"
_GREY = "#999999"
_BROWN = "#8c564b"
_PURPLE = "#7b4fb0"
_OLIVE = "#c9c144"
_FAILURE_COLOURS = [_GREY, SOFT, _BROWN, VERMILION, PINK, _PURPLE, ORANGE, _OLIVE, SKY, BLUE]
_OUTCOME_COLOURS = dict(zip(OUTCOMES, [*_FAILURE_COLOURS, GREEN], strict=True))
_SHARES = Scale(0, 1, format=".0%")


def _origin(report: Analysis) -> str | None:
    """Return the caption for figures that were not measured on a model, if these are such."""
    return "SIMULATED" if report.simulated else "Published figures" if report.published else None


def _roles(report: Analysis) -> dict[Condition | None, Role]:
    chosen = report.decision.condition if report.decision else None
    return {report.baseline: "baseline", chosen: "chosen"}


def frontier_charts(report: Analysis) -> Iterator[Chart]:
    """Yield the frontier chart: by accuracy if there are references, as the recommendation is."""
    by_accuracy = any(figures.accuracy is not None for figures in report.classified)
    kept = {f.condition: f.agreement.share for f in report.classified if f.agreement}
    if by_accuracy:
        kept = {f.condition: f.accuracy for f in report.classified if f.accuracy is not None}
    axes = Axes(_SPEED, "accuracy" if by_accuracy else "same labels")
    yield from frontier_chart(
        setup_points(report.setups, kept, _roles(report)), axes, _origin(report)
    )


def further_charts(report: Analysis) -> Iterator[Chart]:
    """Yield every chart but the frontier: speed, latency, outcomes, agreement and confidence."""
    if report.kind == "decode":
        yield from _decode_charts(report)
        return
    conditions = report.conditions
    load = "arrivals a second" if report.under_arrivals else "concurrency"
    yield from _best_rate_chart(report)
    for name, title, unit, field in (
        ("on-time", "Requests on time", "share", "on_time_share"),
        ("throughput", "Speed", _SPEED, "valid_per_s"),
        ("latency", "Median time to a whole answer", "seconds", "latency_p50_s"),
        ("ttft", "Median time to the first token", "seconds", "ttft_p50_s"),
    ):
        yield from _lines(
            report, conditions, (name, title), (load, "condition.load.size"), (unit, field)
        )
    names = ("trade-off", "Speed against waiting time")
    waiting = ("seconds for 95% of answers", "latency_p95_s")
    yield from _lines(report, conditions, names, waiting, (_SPEED, "valid_per_s"))
    yield from _outcome_chart(report)
    yield from _agreement_chart(report)
    curves = {str(f.condition.setup): c.reviews for f, c in with_confidence(report) if c.reviews}
    if curves:
        title = "Errors found by reviewing the least sure"
        note = "The dashed line is chance."
        yield Chart("confidence", title, review_parts(curves), _origin(report), note)


def _decode_charts(report: Analysis) -> Iterator[Chart]:
    workloads = dict.fromkeys(figures.workload for figures in report.conditions)
    for number, workload in enumerate(workloads, 1):
        conditions = [figures for figures in report.conditions if figures.workload == workload]
        for name, title, unit, field in (
            ("decode", "Total decode rate", "tokens a second", "decode_tokens_per_s_total"),
            ("ttft", "Median time to the first token", "seconds", "ttft_p50_s"),
            ("end-to-end", "End-to-end output", "tokens a second", "output_tokens_per_s"),
        ):
            names = f"{name}-{number}", f"{title}: {one_line(workload)}" if workload else title
            yield from _lines(report, conditions, names, ("users", "concurrency"), (unit, field))


def _lines(
    report: Analysis,
    conditions: Sequence[Figures],
    names: tuple[str, str],
    x: tuple[str, str],
    y: tuple[str, str],
) -> Iterator[Chart]:
    """Yield a line chart, if any condition has both figures.

    `names` is the chart's file name and title. `x` and `y` are each an axis title and the attribute
    of a condition's figures to plot.
    """
    dots = []
    for figures in conditions:
        across, up = attrgetter(x[1], y[1])(figures)
        if across is not None and up is not None:
            bounds = getattr(figures, f"{y[1]}_ci")
            condition = figures.condition
            about = f"{one_line(str(condition))}: {figure(up)} {y[0]}{interval(bounds)}"
            if across != condition.load.size:
                about += f"; {figure(across)} {x[0]}"
            dots.append(Dot(str(condition.setup), condition.load.size, across, up, bounds, about))
    if dots:
        note = ""
        if any(dot.interval for dot in dots):
            note = "Pale bars are 95% intervals; an arrowhead marks one that is cut off."
        yield Chart(*names, series_parts(dots, x[0], y[0]), _origin(report), note)


def _numbered(report: Analysis) -> Iterator[tuple[str, RacedSetup, ClassificationFigures]]:
    """Yield each setup's numbered name, its judgement, and its figures at its best load."""
    for number, judged in enumerate(report.setups, 1):
        name = distinct_name(judged.condition, [other.condition for other in report.setups])
        yield f"{number}. {name}", judged, judged.figures


def _best_rate_chart(report: Analysis) -> Iterator[Chart]:
    bars = []
    for name, judged, figures in _numbered(report):
        rate = f"{figure(figures.rate)} {_SPEED}"
        bounds = figures.valid_per_s_ci
        about = f"{one_line(str(figures.condition))}: {rate}{interval(bounds)}"
        segment = Segment(role_of(judged, _roles(report)), 0, figures.rate, about)
        bars.append(Bar(f"{name}: {figure(figures.rate)}", [segment], bounds))
    if len(bars) > 1:
        highest = max(bar.segments[0].high for bar in bars)
        scale = amount_scale([0, highest], (bar.interval[1] for bar in bars if bar.interval))
        note = (
            "Thin lines are 95% intervals; an arrowhead marks one that is cut off."
            if any(bar.interval for bar in bars)
            else ""
        )
        parts = bar_parts(bars, scale, _SPEED, ROLE_COLOURS)
        yield Chart("best", "Each setup's best speed", parts, _origin(report), note)


def _outcome_chart(report: Analysis) -> Iterator[Chart]:
    bars = []
    for name in dict.fromkeys(judged.condition.setup for judged in report.setups):
        conditions = [figures for figures in report.classified if figures.condition.setup == name]
        counts = sum(
            (Counter(figures.outcomes or {"valid": figures.valid or 0}) for figures in conditions),
            Counter[str](),
        )
        attempted = sum(figures.attempted or 0 for figures in conditions)
        segments = list[Segment]()
        for outcome in (kind for kind in reversed(OUTCOMES) if counts[kind] and attempted):
            low = segments[-1].high if segments else 0
            share = counts[outcome] / attempted
            segments.append(Segment(outcome, low, low + share, f"{percent(share)} {outcome}"))
        if segments:
            bars.append(Bar(f"{name}: {percent(counts['valid'] / attempted)} valid", segments))
    if bars:
        parts = bar_parts(bars, _SHARES, "share of requests", _OUTCOME_COLOURS)
        yield Chart("outcomes", "Outcomes of all requests", parts, _origin(report))


def _agreement_chart(report: Analysis) -> Iterator[Chart]:
    bars = [
        Bar(
            f"{name}: {percent(same.share)}",
            [Segment(role_of(judged, _roles(report)), 0, same.share, percent(same.share))],
        )
        for name, judged, figures in _numbered(report)
        if (same := figures.agreement)
    ]
    if bars:
        parts = bar_parts(bars, _SHARES, "share of items", ROLE_COLOURS)
        yield Chart("agreement", "Items with the baseline's label", parts, _origin(report))
