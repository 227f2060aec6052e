"""Which charts a race's report has."""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter

from evalkit.analysis.decide.model import Judged
from evalkit.analysis.figures.model import ClassificationFigures, Figures
from evalkit.analysis.model import Analysis
from evalkit.report.charts.bars import Bar, Piece, bar_parts
from evalkit.report.charts.chart import BLUE, GREEN, ORANGE, PINK, SKY, SOFT, VERMILION, Chart
from evalkit.report.charts.frontier import ROLE_COLOURS, Axes, Role, Trade, frontier_chart
from evalkit.report.charts.scales import Scale, of_amounts
from evalkit.report.charts.series import Dot, series_parts
from evalkit.report.words.names import interval
from evalkit.task.answers import OUTCOMES
from evalkit.text import figure, one_line, percent

_SPEED = "items a second"
_FAULTS = ["#999999", SOFT, "#8c564b", VERMILION, PINK, "#7b4fb0", ORANGE, "#c9c144", SKY, BLUE]
_OUTCOMES = dict(zip(OUTCOMES, [*_FAULTS, GREEN], strict=True))
_SHARES = Scale(0, 1, format=".0%")
_FOR_ITS_LABELS = ("changed", "lost_label", "less_accurate", "accuracy", "agreement")


def _origin(report: Analysis) -> str | None:
    return "SIMULATED" if report.simulated else "Published figures" if report.published else None


def _role(one: Judged, report: Analysis) -> Role:
    if report.recommendation and one.figures is report.recommendation.best:
        return "chosen"
    is_baseline = report.baseline and one.figures.condition.setup == report.baseline.setup
    return "ruled out" if one.violations else "baseline" if is_baseline else "other"


def frontier_of(report: Analysis) -> Iterator[Chart]:
    """By accuracy where there are reference labels, as the recommendation is."""
    by_accuracy = any(one.accuracy is not None for one in report.classified)
    trades = []
    for number, one in enumerate(report.setups, 1):
        figures, condition = one.figures, one.figures.condition
        assert isinstance(figures, ClassificationFigures)
        agreeing = figures.agreement.share if figures.agreement else None
        kept = figures.accuracy if by_accuracy else agreeing
        if kept is not None and figures.rate:
            is_fair = all(each.kind in _FOR_ITS_LABELS for each in one.violations)
            name, load, role = str(condition.setup), str(condition.load), _role(one, report)
            trades.append(Trade(number, name, load, figures.rate, kept, role, is_fair))
    if trades:
        axes = Axes(_SPEED, "accuracy" if by_accuracy else "labels kept")
        yield frontier_chart(trades, axes, _origin(report))


def further_charts(report: Analysis) -> Iterator[Chart]:
    if report.kind == "decode":
        yield from _decode(report)
        return
    conditions, load = (
        report.conditions,
        "arrivals a second" if report.under_arrivals else "concurrency",
    )
    yield from _best_rates(report)
    for name, title, unit, field in (
        ("on-time", "Requests on time, by load", "share", "on_time_share"),
        ("throughput", "Speed by load", _SPEED, "valid_per_s"),
        ("latency", "Median time to a whole answer", "seconds", "latency_p50_s"),
        ("ttft", "Median time to the first token", "seconds", "ttft_p50_s"),
    ):
        yield from _lines(
            report, conditions, (name, title), (load, "condition.load.size"), (unit, field)
        )
    names = ("trade-off", "Speed against waiting, from the lowest load to the highest")
    waiting = ("seconds for 95% of answers", "latency_p95_s")
    yield from _lines(report, conditions, names, waiting, (_SPEED, "valid_per_s"))
    yield from _outcomes(report)
    yield from _agreement(report)


def _decode(report: Analysis) -> Iterator[Chart]:
    for number, workload in enumerate(dict.fromkeys(c.workload for c in report.conditions), 1):
        own = [one for one in report.conditions if one.workload == workload]
        for name, title, unit, field in (
            ("decode", "Total decode rate", "tokens a second", "decode_tokens_per_s_total"),
            ("ttft", "Median time to the first token", "seconds", "ttft_p50_s"),
            ("end-to-end", "End-to-end output", "tokens a second", "output_tokens_per_s"),
        ):
            names = f"{name}-{number}", f"{title}: {one_line(workload)}" if workload else title
            yield from _lines(report, own, names, ("users", "concurrency"), (unit, field))


def _lines(
    report: Analysis,
    conditions: Sequence[Figures],
    names: tuple[str, str],
    x: tuple[str, str],
    y: tuple[str, str],
) -> Iterator[Chart]:
    """Each axis is its title and the figure that it shows."""
    dots = []
    for one in conditions:
        across, up = attrgetter(x[1], y[1])(one)
        if across is not None and up is not None:
            bounds, condition = getattr(one, f"{y[1]}_ci"), one.condition
            about = f"{one_line(str(condition))}: {figure(up)} {y[0]}{interval(bounds)}"
            if across != condition.load.size:
                about += f"; {figure(across)} {x[0]}"
            dots.append(Dot(str(condition.setup), condition.load.size, across, up, bounds, about))
    if dots:
        note = ""
        if any(dot.interval for dot in dots):
            note = "Pale bars are 95% intervals; one that reaches the edge goes on."
        yield Chart(*names, series_parts(dots, x[0], y[0]), _origin(report), note)


def _numbered(report: Analysis) -> Iterator[tuple[str, Judged, ClassificationFigures]]:
    for number, one in enumerate(report.setups, 1):
        assert isinstance(one.figures, ClassificationFigures)
        yield f"{number}. {one.figures.condition.setup}", one, one.figures


def _best_rates(report: Analysis) -> Iterator[Chart]:
    bars = []
    for name, one, figures in _numbered(report):
        rate, bounds = f"{figure(figures.rate)} {_SPEED}", figures.valid_per_s_ci
        about = f"{one_line(str(figures.condition))}: {rate}{interval(bounds)}"
        piece = Piece(_role(one, report), 0, figures.rate, about)
        bars.append(Bar(f"{name}: {figure(figures.rate)}", [piece], bounds))
    if len(bars) > 1:
        highest = max(bar.pieces[0].high for bar in bars)
        scale = of_amounts([0, highest], (bar.interval[1] for bar in bars if bar.interval))
        note = "Thin lines are 95% intervals." if any(bar.interval for bar in bars) else ""
        parts = bar_parts(bars, scale, _SPEED, ROLE_COLOURS)
        yield Chart("best", "Speed at each setup's best load", parts, _origin(report), note)


def _outcomes(report: Analysis) -> Iterator[Chart]:
    bars = []
    for name, _, best in _numbered(report):
        own = [c for c in report.classified if c.condition.setup == best.condition.setup]
        counts = sum((Counter(c.outcomes or {"valid": c.valid or 0}) for c in own), Counter[str]())
        attempted, pieces = sum(one.attempted or 0 for one in own), list[Piece]()
        for outcome in (one for one in reversed(OUTCOMES) if counts[one] and attempted):
            low, share = pieces[-1].high if pieces else 0, counts[outcome] / attempted
            pieces.append(Piece(outcome, low, low + share, f"{percent(share)} {outcome}"))
        if pieces:
            bars.append(Bar(f"{name}: {percent(counts['valid'] / attempted)} valid", pieces))
    if bars:
        parts = bar_parts(bars, _SHARES, "share of requests", _OUTCOMES)
        yield Chart("outcomes", "Outcomes, over all loads", parts, _origin(report))


def _agreement(report: Analysis) -> Iterator[Chart]:
    bars = [
        Bar(
            f"{name}: {percent(same.share)}",
            [Piece(_role(one, report), 0, same.share, percent(same.share))],
        )
        for name, one, figures in _numbered(report)
        if (same := figures.agreement)
    ]
    if bars:
        parts = bar_parts(bars, _SHARES, "share of items", ROLE_COLOURS)
        yield Chart("agreement", "Items with the baseline's label", parts, _origin(report))
