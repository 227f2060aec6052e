"""A report's tables of speed, tokens and resources."""

from collections.abc import Callable, Iterator
from typing import Any

from evalkit.analysis.figures.model import ClassificationFigures, Figures
from evalkit.analysis.model import Analysis, Comparison, Scaling
from evalkit.record.conditions import Condition, Load
from evalkit.report.document import (
    Entry,
    Paragraph,
    Section,
    count,
    number,
    share,
    share_span,
    span,
    table,
)
from evalkit.task.answers import OUTCOMES
from evalkit.text import one_line, percent

Column = tuple[str, Callable[[Any], str | None]]


def load_columns(condition_of: Callable[[Any], Condition]) -> list[Column]:
    """Of which the empty one is left out."""

    def load(row: Any) -> Load:
        return condition_of(row).load

    return [
        ("c", lambda row: None if load(row).rate else str(load(row).concurrency)),
        ("arrivals/s", lambda row: f"{load(row).rate:g}" if load(row).rate else None),
    ]


CONDITION: list[Column] = [
    ("backend", lambda c: str(c.condition.setup)),
    *load_columns(lambda c: c.condition),
]
_WORKLOAD: Column = ("workload", lambda c: c.workload)
_TEXT = ("backend", "workload", "against", "verdict", "steps", "knee", "limited by")
_LIMITS = {"kv_cache": "its KV cache", "slots": "its slots", "compute": "compute: none wait"}
_STEP_WORDS = {
    "queueing": "queues",
    "saturation": "saturates",
    "client_bound": "client-bound",
    "rate_limited": "held by its rate limit",
}


def recommended(report: Analysis) -> Figures | None:
    return report.recommendation.best if report.recommendation else None


def figure_sections(report: Analysis) -> Iterator[Section]:
    if not report.conditions:
        return
    if report.under_arrivals:
        yield _live_traffic(report)
    else:
        yield _speed(report) if report.kind == "classification" else _decode(report)
    yield from _tokens_and_resources(report)
    yield from _outcomes(report)
    if report.comparisons:
        yield _comparisons(report)
    if any(series.steps for series in report.scaling):
        yield _scaling(report)


def _speed(report: Analysis) -> Section:
    columns: list[Column] = [
        *CONDITION,
        ("valid/s", lambda c: number(c.valid_per_s)),
        ("95% interval", lambda c: span(c.valid_per_s_ci)),
        ("speed-up", lambda c: number(c.speedup)),
        ("requests/s", lambda c: number(c.requests_per_s)),
        ("valid", lambda c: f"{c.valid:,}/{c.attempted:,}"),
        ("p50 s", lambda c: number(c.latency_p50_s)),
        ("p95 s", lambda c: number(c.latency_p95_s)),
        ("TTFT s", lambda c: number(c.ttft_p50_s)),
        ("cost/1,000", lambda c: number(c.cost_per_1000)),
    ]
    note = (
        "c is concurrency, and TTFT the median time to first token. Requests/s and times cover "
        "completed answers. "
    )
    baseline = report.baseline_figures
    note += (
        f"Speed-up is over {baseline.condition}." if baseline else "The baseline was not measured."
    )
    if not report.published and not all(one.valid_per_s_ci for one in report.classified):
        note += " An interval takes at least two passes with valid answers."
    rows = table(report.conditions, columns, highlight=recommended(report))
    return Section("Speed", [rows, Paragraph(note, aside=True)])


def _live_traffic(report: Analysis) -> Section:
    def holds(c: ClassificationFigures) -> str | None:
        if c.backlog_grew:
            return "no: backlog"
        return {True: "yes", False: "no", None: (c.deadline_s and "undecided") or None}[c.holds]

    columns: list[Column] = [
        *CONDITION,
        ("on time", lambda c: share(c.on_time_share)),
        ("bounds", lambda c: share_span(c.on_time_share_ci)),
        ("holds", holds),
        ("valid/s", lambda c: number(c.valid_per_s)),
        ("valid", lambda c: f"{c.valid:,}/{c.attempted:,}"),
        ("p50 s", lambda c: number(c.latency_p50_s)),
        ("p95 s", lambda c: number(c.latency_p95_s)),
        ("sent late ms", lambda c: number(1000 * c.lateness_p95_s)),
        ("cost/1,000", lambda c: number(c.cost_per_1000)),
    ]
    note = "Times run from when a request was due. Sent late is evalkit's own delay, at p95."
    if (first := report.classified[0]).deadline_s and first.on_time_target:
        note += (
            f" On time is valid within {first.deadline_s:g} s, of all that were due; a rate holds "
            f"if that is shown to be {percent(first.on_time_target)} or more."
        )
    shown = recommended(report)
    rows = table(report.conditions, columns, text_columns=("backend", "holds"), highlight=shown)
    return Section("Live traffic", [rows, Paragraph(note, aside=True)])


def _decode(report: Analysis) -> Section:
    columns: list[Column] = [
        _WORKLOAD,
        ("backend", lambda c: c.backend),
        ("users", lambda c: str(c.concurrency)),
        ("TTFT s", lambda c: number(c.ttft_p50_s)),
        ("per user", lambda c: number(c.decode_tokens_per_s_per_user)),
        ("total", lambda c: number(c.decode_tokens_per_s_total)),
        ("95% interval", lambda c: span(c.decode_tokens_per_s_total_ci)),
        ("by gap", lambda c: number(c.median_gap_tokens_per_s)),
        ("end to end", lambda c: number(c.output_tokens_per_s)),
    ]
    note = (
        "Rates are tokens/s. TTFT is the median time to first token on fresh prompts. The total "
        "is the rate per user times the users, which holds only while all decode at once; end to "
        "end is output over wall time on fresh prompts. By gap is one over the median gap."
    )
    rows = table(report.conditions, columns, text_columns=_TEXT)
    return Section("Decode speed", [rows, Paragraph(note, aside=True)])


def _tokens_and_resources(report: Analysis) -> Iterator[Section]:
    tokens: list[Column] = [
        ("prompt tok/s", lambda c: number(c.prompt_tokens_per_s)),
        ("output tok/s", lambda c: number(c.output_tokens_per_s)),
        ("output tokens", lambda c: count(c.output_tokens)),
    ]
    if report.kind == "decode":
        tokens = [
            ("prompt", lambda c: number(c.measured_prompt_tokens)),
            ("server's tok/s", lambda c: number(c.server_tokens_per_s_per_user)),
        ]
    tokens += [
        ("per answer", lambda c: number(c.mean_output_tokens)),
        ("cached", lambda c: share(c.cached_share)),
        ("drafts accepted", lambda c: share(c.draft_acceptance)),
    ]
    resources: list[Column] = [
        ("GPU GiB", lambda c: number(c.gpu_gib)),
        ("used by", lambda c: c.gpu_memory_of),
        ("GPU busy", lambda c: share(c.gpu_busy)),
        ("GPU watts", lambda c: number(c.gpu_watts)),
        ("valid/Wh", lambda c: number(getattr(c, "valid_per_wh", None))),
        ("server GiB", lambda c: number(c.server_gib)),
        ("waiting", lambda c: number(c.server_waiting)),
        ("KV cache", lambda c: share(c.kv_cache_peak)),
        ("preempted", lambda c: count(c.preemptions)),
        ("server cores", lambda c: number(c.server_cpu_cores)),
    ]
    for title, columns in (("Tokens", tokens), ("Resources", resources)):
        if shown := [c for c in report.conditions if any(read(c) for _, read in columns)]:
            rows = table(shown, [_WORKLOAD, *CONDITION, *columns], text_columns=_TEXT)
            yield Section(title, [rows])


def _outcomes(report: Analysis) -> Iterator[Section]:
    if not report.examples:
        return

    def tally(condition: Figures) -> str:
        outcomes = condition.outcomes or {}
        order = ("answered", *reversed(OUTCOMES))
        return ", ".join(f"{outcomes[name]:,} {name}" for name in order if name in outcomes)

    columns = [_WORKLOAD, *CONDITION, ("outcomes", tally)]
    entries = [
        Entry(
            f"{one.outcome} from {one.condition.setup}, item {one.id}",
            [one.cause, *([f"“{one_line(one.text, 200)}”"] if one.text.strip() else [])],
        )
        for one in report.examples
    ]
    rows = table(report.conditions, columns, text_columns=(*_TEXT, "outcomes"))
    yield Section("Outcomes, with an example of each failure", [rows, *entries])


def _comparisons(report: Analysis) -> Section:
    def verdict(one: Comparison) -> str:
        return one.verdict + (f"; needs {one.repeats_needed} repeats" if one.repeats_needed else "")

    columns: list[Column] = [
        _WORKLOAD,
        ("backend", lambda c: str(c.a.setup)),
        ("against", lambda c: str(c.b.setup)),
        ("c", lambda c: str(c.a.concurrency)),
        ("ratio", lambda c: number(c.ratio)),
        ("95% interval", lambda c: span(c.ratio_ci)),
        ("verdict", verdict),
    ]
    note = "Faster, slower and tie need the whole interval beyond, or inside, a margin of 5%."
    if not any(one.ratio_ci for one in report.comparisons):
        columns.pop()
        note = "Single figures have no interval, so every verdict is inconclusive."
    if len(report.runs) > 1:
        note += " Separate runs were not interleaved: drift between them counts as a difference."
    if any(run.resumed for run in report.runs):
        note += " A run was resumed, so its passes may lie far apart in time."
    rows = table(report.comparisons, columns, text_columns=_TEXT)
    return Section("Comparisons", [rows, Paragraph(note, aside=True)])


def _scaling(report: Analysis) -> Section:
    def steps(series: Scaling) -> str:
        stretches = series.stretches()
        return "; ".join(
            f"{_STEP_WORDS.get(kind, kind)} from {a} to {b}" for kind, a, b in stretches
        )

    columns: list[Column] = [
        _WORKLOAD,
        ("backend", lambda s: str(s.setup)),
        ("knee", lambda s: str(s.knee or "not reached")),
        ("steps", steps),
        ("limited by", lambda s: _LIMITS.get(s.limited_by)),
    ]
    rows = table([one for one in report.scaling if one.steps], columns, text_columns=_TEXT)
    note = "The knee is the lowest concurrency within 90% of the backend's best rate."
    return Section("Scaling", [rows, Paragraph(note, aside=True)])
