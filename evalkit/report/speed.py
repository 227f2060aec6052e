"""A report's tables of speed: every condition, pairwise comparisons, and scaling with load."""

import math
from collections.abc import Iterator, Sequence

from evalkit.analysis.figures.model import ClassificationFigures, DecodeFigures, Figures
from evalkit.analysis.model import Analysis, Scaling, SpeedComparison
from evalkit.report.columns import (
    CONDITION,
    WORKLOAD,
    Column,
    TextColumn,
    number,
    share,
    share_span,
    span,
    table,
    with_notes,
)
from evalkit.report.document import Paragraph, Section
from evalkit.text import percent

_LIMITS = {
    "kv_cache": "its KV cache",
    "slots": "its slots",
    "compute": "compute, as no request waits",
}
_STEPS = {
    "scales": "grows",
    "slows": "grows a little",
    "flat": "stops growing",
    "queueing": "requests only queue",
    "saturation": "the server is full",
    "client_bound": "evalkit is the limit",
    "rate_limited": "a rate limit caps it",
    "failing": "requests fail",
}
_MOST_COMPARISONS = 200


def recommended(report: Analysis) -> Figures | None:
    """Return the figures of the recommended condition, if there is one."""
    return report.recommendation.best if report.recommendation else None


def speed_sections(report: Analysis) -> Iterator[Section]:
    """Yield the sections on speed, scaling and comparisons that have data."""
    if report.conditions:
        yield decode_section(report.decoded) if report.kind == "decode" else speed_section(report)
    if any(series.steps for series in report.scaling):
        yield _scaling(report)
    if report.comparisons:
        yield _comparisons(report)


def speed_section(report: Analysis, *, brief: bool = False) -> Section:
    """Return the table of every classification condition's rate and latency."""
    if report.under_arrivals:
        return _live_traffic(report, brief)
    columns: list[Column] = [
        ("items/s", lambda c: number(c.valid_per_s)),
        ("95% interval", lambda c: span(c.valid_per_s_ci)),
        ("speed-up", lambda c: number(c.speedup)),
        ("requests/s", lambda c: None if brief else number(c.requests_per_s)),
        ("valid", lambda c: f"{c.valid:,}/{c.attempted:,}"),
        ("median, s", lambda c: None if brief else number(c.latency_p50_s)),
        ("p95, s", lambda c: number(c.latency_p95_s)),
        ("first token, s", lambda c: None if brief else number(c.ttft_p50_s)),
        ("cost/1,000", lambda c: number(c.cost_per_1000)),
    ]
    notes = {
        "items/s": "Items/s counts valid (well-formed) answers.",
        "speed-up": f"Speed-up is over the baseline, {report.baseline}.",
        "requests/s": "Requests/s and times cover completed answers, valid or not.",
        "p95, s": "95% of answers came within p95.",
    }
    lacks_one = not report.published and not all(c.valid_per_s_ci for c in report.classified)
    why = "An interval takes at least two passes with valid answers." if lacks_one else ""
    rows = table(report.conditions, CONDITION, columns, recommended(report))
    return Section("Speed at every concurrency", with_notes(rows, notes, why), _has_rivals(report))


def _has_rivals(report: Analysis) -> bool:
    return len({figures.condition.setup for figures in report.conditions}) > 1


def _live_traffic(report: Analysis, brief: bool) -> Section:
    """Return the table of latency and the share of requests on time, at each arrival rate."""

    def holds(c: ClassificationFigures) -> str | None:
        if c.backlog_grew:
            return "no: backlog"
        return {True: "yes", False: "no", None: (c.deadline_s and "undecided") or None}[c.holds]

    columns: list[Column] = [
        ("on time", lambda c: share(c.on_time_share)),
        ("bounds", lambda c: share_span(c.on_time_share_ci)),
        TextColumn("holds", holds),
        ("items/s", lambda c: None if brief else number(c.valid_per_s)),
        ("valid", lambda c: f"{c.valid:,}/{c.attempted:,}"),
        ("median, s", lambda c: number(c.latency_p50_s)),
        ("p95, s", lambda c: number(c.latency_p95_s)),
        ("sent late, ms", lambda c: None if brief else number(1000 * c.lateness_p95_s)),
        ("cost/1,000", lambda c: number(c.cost_per_1000)),
    ]
    notes = {
        "p95, s": "Times run from when a request was due; 95% of answers came within p95.",
        "sent late, ms": "Sent late is evalkit's own delay, for 95% of requests.",
    }
    if (first := report.classified[0]).deadline_s and first.on_time_target:
        notes["on time"] = (
            f"A request is on time if it has a valid answer within {first.deadline_s:g} s. A rate "
            f"holds if {percent(first.on_time_target)} or more are shown to be on time."
        )
    rows = table(report.conditions, CONDITION, columns, recommended(report))
    return Section("Live traffic", with_notes(rows, notes), _has_rivals(report))


def decode_section(conditions: Sequence[DecodeFigures], *, brief: bool = False) -> Section:
    """Return the table of token rates for decode conditions."""
    naming = [
        WORKLOAD,
        TextColumn("backend", lambda c: c.backend),
        ("users", lambda c: str(c.concurrency)),
    ]
    columns: list[Column] = [
        ("first token, s", lambda c: number(c.ttft_p50_s)),
        ("per user", lambda c: number(c.decode_tokens_per_s_per_user)),
        ("total", lambda c: number(c.decode_tokens_per_s_total)),
        ("95% interval", lambda c: span(c.decode_tokens_per_s_total_ci)),
        ("by gap", lambda c: None if brief else number(c.median_gap_tokens_per_s)),
        ("end to end", lambda c: number(c.output_tokens_per_s)),
    ]
    notes = {
        "first token, s": "The time to the first token is for fresh prompts.",
        "total": "The total is the rate per user times the users, which holds only while all "
        "decode at once.",
        "end to end": "End to end is output over wall time, on fresh prompts.",
        "by gap": "By gap is one over the median gap between tokens.",
    }
    blocks = with_notes(table(conditions, naming, columns), notes)
    return Section("Decode speed, in tokens a second", blocks, folded=False)


def _comparisons(report: Analysis) -> Section:
    """Return the table of pairwise speed ratios, with their intervals and verdicts."""

    def verdict(comparison: SpeedComparison) -> str:
        needed = comparison.repeats_needed
        return f"{comparison.verdict}; needs {needed} repeats" if needed else comparison.verdict

    naming = [
        WORKLOAD,
        TextColumn("setup", lambda c: str(c.a.setup)),
        ("concurrency", lambda c: str(c.a.concurrency)),
    ]
    columns: list[Column] = [
        TextColumn("against", lambda c: str(c.b.setup)),
        ("times its rate", lambda c: number(c.ratio)),
        ("95% interval", lambda c: span(c.ratio_ci)),
        TextColumn("verdict", verdict),
    ]
    note = "Faster, slower and tie need the whole interval beyond, or inside, a margin of 5%."
    shown = report.comparisons
    if not any(comparison.ratio_ci for comparison in shown):
        columns.pop()
        note = "Single figures have no interval, so every verdict is inconclusive."
    if len(shown) > _MOST_COMPARISONS:
        best = (recommended(report) or report.conditions[0]).backend
        shown = [
            comparison
            for comparison in shown
            if best in (comparison.a.backend, comparison.b.backend)
        ] or shown
        note += f" These are the comparisons with {best}; the JSON has every pair."
    if len(report.runs) > 1:
        note += " Separate runs were not interleaved: drift between them counts as a difference."
    if any(run.resumed for run in report.runs):
        note += " A run was resumed, so its passes may lie far apart in time."
    return Section("Comparisons", [table(shown, naming, columns), Paragraph(note, aside=True)])


def _scaling(report: Analysis) -> Section:
    """Return the table of how each setup's rate changes as concurrency rises."""
    rates = {
        (figures.condition.setup, figures.concurrency): figures.rate
        for figures in report.conditions
    }

    def stretch(series: Scaling, kind: str, low: int, high: int) -> str:
        before = rates[series.setup, low]
        after = rates[series.setup, high]
        if not before or not after:
            return f"{low} to {high}: {_STEPS[kind]}"
        # The kind depends on this, and not on the ratio over the whole stretch.
        gain = (after / before) ** (1 / math.log2(high / low)) - 1
        return f"{low} to {high}: {_STEPS[kind]} ({gain:+.1%} for each doubling)"

    columns: list[Column] = [
        ("enough", lambda s: s.knee and str(s.knee)),
        TextColumn(
            "its rate, as concurrency rises",
            lambda s: "; ".join(stretch(s, *steps) for steps in s.stretches()),
        ),
        TextColumn("limited by", lambda s: _LIMITS.get(s.limited_by)),
    ]
    naming = [WORKLOAD, TextColumn("setup", lambda s: str(s.setup))]
    rows = table([series for series in report.scaling if series.steps], naming, columns)
    note = (
        "Enough is the lowest concurrency that gives 90% of the best rate, if a higher was tried."
    )
    return Section("What more concurrency gains", with_notes(rows, {"enough": note}))
