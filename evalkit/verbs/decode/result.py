"""The result of a decode run: each condition's figures, the fastest backend, and the document."""

from collections.abc import Iterator, Sequence

from evalkit.analysis.backends import ScoredBackend
from evalkit.analysis.decision import Analysis, Decision, Limits, Recommendation
from evalkit.analysis.figures import DecodeFigures, Figures
from evalkit.analysis.finding import Finding
from evalkit.analysis.metrics import (
    cached_share,
    mean,
    quantile,
    quantile_over_passes,
    shared_figures,
    total,
)
from evalkit.analysis.rates import wall_s
from evalkit.analysis.scaling import sheds_load
from evalkit.analysis.scoring import MAX_TOKENS_PER_CHUNK, ScoredPass, generation_s
from evalkit.analysis.statistics import log_t_interval, mean_rate
from evalkit.errors import InputError
from evalkit.render.charts import Chart
from evalkit.render.document import (
    WORKLOAD,
    Document,
    Opening,
    Section,
    TableColumn,
    TextColumn,
    number,
    points,
    span,
    table,
    with_notes,
)
from evalkit.render.sections import finding_sections
from evalkit.store.facts import Response
from evalkit.store.reader import StoredRun
from evalkit.task.decode import DecodeVariant
from evalkit.text import counted, figure, one_line
from evalkit.verbs.race.charts import line_chart
from evalkit.verbs.race.opening import notes_on, race_opening, speed_with_doubts, tested_on, tone_of
from evalkit.verbs.race.recommendation import best_for_one_user
from evalkit.verbs.race.report import chart_section, closing_sections, titled_document
from evalkit.verbs.race.result import (
    analyse_runs,
    compare_conditions,
    measure_runs,
    with_recommendation,
)
from evalkit.verbs.race.tables import recommended, speed_comparison_sections, without

# The end-of-text token, and the bytes of a rare character, make no chunk of their own.
_MAX_CHUNKLESS_TOKEN_SHARE = 0.03


_TOKEN_COLUMNS: list[TableColumn] = [
    ("prompt", lambda c: number(c.measured_prompt_tokens)),
    ("server's tokens/s", lambda c: number(c.server_tokens_per_s_per_user)),
]


def analyse_any(runs: Sequence[StoredRun], limits: Limits) -> Analysis:
    """Analyse races on a panel, or else decode runs."""
    if runs[0].panel:
        return analyse_runs(runs, limits)
    report, scored = measure_runs(runs, decode_figures)
    return assess_decode(report, limits, scored)


def assess_decode(report: Analysis, limits: Limits, scored: dict[str, ScoredBackend]) -> Analysis:
    """Add the comparisons and the recommendation to a decode report that has its figures."""
    if limits != Limits():
        raise InputError("--queue and the limits are for classification runs, not decode ones")
    compare_conditions(report, scored)
    return with_recommendation(report, _recommend(report.conditions))


def length_name(prompt_tokens: int) -> str:
    """Return the name of a prompt length, as tables show it."""
    return f"{prompt_tokens:,} tokens"


def decode_figures(backend: ScoredBackend, passes: list[ScoredPass]) -> DecodeFigures:
    """Compute one decode condition's figures, with t intervals on the logs of its pass rates."""
    fresh = [[r for r in scored.answered if r.phase == "fresh"] for scored in passes]
    cached = [[r for r in scored.answered if r.phase == "cached"] for scored in passes]
    decoded = [response for group in cached for response in group]
    variant = passes[0].variant
    assert isinstance(variant, DecodeVariant)
    length = variant.prompt_tokens
    figures = DecodeFigures(
        **shared_figures(backend, passes),
        workload=length_name(length),
        prompt_tokens=length,
        measured_prompt_tokens=quantile((r.prompt_tokens for group in fresh for r in group), 0.5),
        cached_share=cached_share(decoded),
        server_tokens_per_s_per_user=mean(
            r.output_tokens / r.server_decode_s
            for r in decoded
            if r.output_tokens and r.server_decode_s
        ),
    )
    figures.ttft_p50_s, figures.ttft_p50_s_ci = quantile_over_passes(fresh, "first_token_s", 0.5)
    per_user = [mean(map(_decode_rate, group)) for group in cached]
    if all(per_user):
        rates = [rate or 0.0 for rate in per_user]
        # A user whose request failed decoded nothing, so it is not multiplied in.
        totals = [rate * len(group) for rate, group in zip(rates, cached, strict=True)]
        figures.pass_rates = {
            scored.round: rate for scored, rate in zip(passes, totals, strict=True)
        }
        figures.decode_tokens_per_s_per_user = mean_rate(rates)
        figures.decode_tokens_per_s_total = mean_rate(totals)
        figures.decode_tokens_per_s_total_ci = log_t_interval(mean_rate(totals), totals)
    gap_s = quantile((response.median_gap_s for response in decoded), 0.5)
    if gap_s and all(map(_has_one_token_per_chunk, decoded)):
        figures.median_gap_tokens_per_s = 1 / gap_s
    written = [total(response.output_tokens for response in group) for group in fresh]
    if all(written):
        end_to_end = [
            (tokens or 0) / wall_s([r for r in scored.responses if r.phase == "fresh"])
            for tokens, scored in zip(written, passes, strict=True)
        ]
        figures.output_tokens_per_s = mean_rate(end_to_end)
        figures.output_tokens_per_s_ci = log_t_interval(mean_rate(end_to_end), end_to_end)
    return figures


def _decode_rate(response: Response) -> float | None:
    """Return output tokens over the time from first to last token, or None if unreliable."""
    span_s = generation_s(response)
    tokens = response.output_tokens
    if not tokens or span_s <= 0:
        return None
    # An answer that a proxy held back, and then delivered at once, times the proxy.
    few_chunks = tokens > MAX_TOKENS_PER_CHUNK * response.chunks
    few_reads = response.median_gap_s == 0 and span_s < 0.1 * response.latency_s
    if few_chunks or few_reads:
        return None
    return tokens / span_s


def _has_one_token_per_chunk(response: Response) -> bool:
    """Return whether the numbers of tokens and of chunks are about equal."""
    tokens = response.output_tokens or 0
    return abs(tokens - response.chunks) <= 1 + _MAX_CHUNKLESS_TOKEN_SHARE * tokens


def _recommend(conditions: Sequence[Figures]) -> Recommendation | Finding:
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
        single_user=best_for_one_user(deciding),
        reason=" ".join(map(_describe_fastest, rankings)),
    )


def _describe_fastest(ranked: Sequence[Figures]) -> str:
    """Return a sentence that names a workload's fastest backend, in total and for one user."""
    best = ranked[0]
    alone = best_for_one_user(ranked)
    text = f"{best.backend} has the highest decode total, {figure(best.rate or 0)} tokens/s "
    text += f"at {counted(best.concurrency, 'user')}"
    if alone and alone is not best:
        text += f"; for one user {alone.backend} is fastest, at {figure(alone.rate or 0)}"
    if best.workload:
        text = f"With {best.workload}, {text}"
    return f"{text}."


def decode_document(report: Analysis, *, brief: bool) -> Document:
    """Build the document of a decode run or study. `brief` keeps it to about one screen."""
    opening = _opening(report)
    return titled_document(report, opening, _sections(report, opening, brief), brief=brief)


def _opening(report: Analysis) -> Opening:
    """Name the fastest backend, or say why there is none."""
    if (choice := report.recommendation) is None:
        return race_opening(report)
    best = choice.best
    rate = f"{figure(best.rate or 0)} tokens a second"
    speed = speed_with_doubts(rate, choice.decision, report.published)
    return Opening(
        f"Fastest decoding: {best.backend} at {counted(best.concurrency, 'user')}",
        tone_of(choice.decision, report.published),
        points(("Fastest", [choice.reason]), ("Speed", [*speed])),
        points(("Tested on", [*tested_on(report)]), ("Notes", [*notes_on(choice)])),
    )


def _sections(report: Analysis, opening: Opening, brief: bool) -> Iterator[Section]:
    """Yield the sections under the opening. In brief, several setups show their best load alone."""
    if brief and (shown := report.conditions):
        fastest_last = sorted(shown, key=lambda figures: figures.rate or 0)
        fastest = {figures.condition.setup: figures for figures in fastest_last}
        if len(fastest) > 1:
            shown = [figures for figures in shown if figures is fastest[figures.condition.setup]]
        yield _speed_section(shown, brief=True)
    best = recommended(report)
    yield from finding_sections(report.findings, [best.backend] if best else None, brief=brief)
    yield from opening.detail_sections()
    if brief:
        return
    yield from chart_section("Charts", _charts(report), folded=False)
    if report.conditions:
        yield _speed_section(report.conditions)
    yield from speed_comparison_sections(report)
    yield from closing_sections(report, _TOKEN_COLUMNS)


def _speed_section(conditions: Sequence[Figures], *, brief: bool = False) -> Section:
    """Return the table of token rates for decode conditions."""
    naming = [
        WORKLOAD,
        TextColumn("backend", lambda c: c.backend),
        ("users", lambda c: str(c.concurrency)),
    ]
    columns: list[TableColumn] = [
        ("first token, s", lambda c: number(c.ttft_p50_s)),
        ("per user", lambda c: number(c.decode_tokens_per_s_per_user)),
        ("total", lambda c: number(c.decode_tokens_per_s_total)),
        ("95% interval", lambda c: span(c.decode_tokens_per_s_total_ci)),
        ("by gap", lambda c: number(c.median_gap_tokens_per_s)),
        ("end to end", lambda c: number(c.output_tokens_per_s)),
    ]
    if brief:
        columns = without(columns, "by gap")
    notes = {
        "first token, s": "The time to the first token is for fresh prompts.",
        "total": "The total is the rate per user times the users, which holds only while all "
        "decode at once.",
        "end to end": "End to end is output over wall time, on fresh prompts.",
        "by gap": "By gap is one over the median gap between tokens.",
    }
    blocks = with_notes(table(conditions, naming, columns), notes)
    return Section("Decode speed, in tokens a second", blocks, folded=False)


def _charts(report: Analysis) -> Iterator[Chart]:
    """Yield the line charts of each workload of a decode run."""
    workloads = dict.fromkeys(figures.workload for figures in report.conditions)
    for place, workload in enumerate(workloads, 1):
        conditions = [figures for figures in report.conditions if figures.workload == workload]
        for name, title, unit, field in (
            ("decode", "Total decode rate", "tokens a second", "decode_tokens_per_s_total"),
            ("ttft", "Median time to the first token", "seconds", "ttft_p50_s"),
            ("end-to-end", "End-to-end output", "tokens a second", "output_tokens_per_s"),
        ):
            if workload:
                title += f": {one_line(workload)}"
            names = f"{name}-{place}", title
            yield from line_chart(
                report, conditions, names, ("users", "concurrency"), (unit, field)
            )
