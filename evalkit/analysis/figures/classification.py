"""The figures of one backend under one load, on a panel."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, geometric_mean

from evalkit.analysis.figures.accuracy import by_stratum, confusion_of, field_figures
from evalkit.analysis.figures.costs import cost_per_1000
from evalkit.analysis.figures.model import ClassificationFigures
from evalkit.analysis.figures.shared import (
    cached_share_or_counted,
    mean,
    quantile,
    quantile_over,
    shared_figures,
    total,
)
from evalkit.analysis.scoring.arrivals import backlog_grew, was_cut
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.stats.intervals import Interval, log_t_interval
from evalkit.analysis.stats.shares import share_over_passes
from evalkit.store.facts import Response
from evalkit.store.race import Race


def add_arrivals(figures: ClassificationFigures, passes: Sequence[ScoredPass], race: Race) -> None:
    """Add the figures of a load with an arrival rate: backlog, lateness and the share on time."""
    figures.rate_basis = "arrivals"
    grew = sum(backlog_grew(scored.responses, scored.padding) for scored in passes)
    figures.backlog_grew = 2 * grew > len(passes) or any(
        was_cut(scored.responses) for scored in passes
    )
    lateness = [r.late_s for scored in passes for r in scored.responses if r.failure != "unsent"]
    figures.lateness_p95_s = quantile(lateness, 0.95)
    figures.lateness_max_s = max(lateness)
    if deadline_s := race.deadline:
        on_time = [
            sum(
                result.parsed.outcome == "valid" and result.timed.latency_s <= deadline_s
                for result in scored.results
            )
            for scored in passes
        ]
        due = len(passes[0].results)
        figures.deadline_s = deadline_s
        figures.on_time_target = race.on_time
        figures.on_time_share = sum(on_time) / (due * len(passes))
        low, high = figures.on_time_share_ci = share_over_passes(on_time, due)
        # One pass says nothing of how much the next would differ.
        is_shown = low >= race.on_time and (len(passes) > 1 or figures.on_time_share == 1)
        figures.holds = False if high < race.on_time else is_shown or None
    if figures.backlog_grew:
        figures.holds = False


def valid_rates(passes: Sequence[ScoredPass]) -> dict[int, float]:
    """Return the valid answers per second of each pass, by round."""
    return {scored.round: scored.valid / scored.seconds for scored in passes}


def classification_figures(
    backend: ScoredBackend, passes: list[ScoredPass]
) -> ClassificationFigures:
    """Compute the figures of one condition from its passes."""
    answered = [scored.answered for scored in passes]
    answers = [response for group in answered for response in group]
    all_have_valid = all(scored.valid for scored in passes)

    def per_second(counts: Sequence[int | None]) -> tuple[float | None, Interval | None]:
        if None in counts:
            return None, None
        rates = [
            (count or 0) / scored.seconds for count, scored in zip(counts, passes, strict=True)
        ]
        # One kind of mean for all of a condition's rates, so that valid never exceeds answered.
        centre = geometric_mean(rates) if all_have_valid and min(rates) else fmean(rates)
        return centre, log_t_interval(centre, rates)

    def tokens(field: str) -> list[int | None]:
        # A pass with no answers produced no tokens, provided that the others show it is counted.
        counts = [
            total(getattr(response, field) for response in group) if group else 0
            for group in answered
        ]
        return counts if answers else [None]

    valid_per_s, valid_per_s_ci = per_second([scored.valid for scored in passes])
    requests_per_s, requests_per_s_ci = per_second([len(group) for group in answered])
    figures = ClassificationFigures(
        **shared_figures(backend, passes),
        pass_rates=valid_rates(passes),
        valid=sum(scored.valid for scored in passes),
        valid_per_s=valid_per_s or 0.0,
        valid_per_s_ci=valid_per_s_ci,
        rate_basis="steady" if all(scored.steady for scored in passes) else "wall",
        requests_per_s=requests_per_s or 0.0,
        requests_per_s_ci=requests_per_s_ci,
        first_answer_p50_s=quantile((response.first_answer_s for response in answers), 0.5),
        answers_overlap=_overlap(answered),
        output_tokens=total(tokens("output_tokens")),
        cached_share=cached_share_or_counted(answers, passes),
    )
    if not backend.counts_only_fresh_tokens:
        prompt_rates = per_second(tokens("prompt_tokens"))
        figures.prompt_tokens_per_s, figures.prompt_tokens_per_s_ci = prompt_rates
    figures.output_tokens_per_s, figures.output_tokens_per_s_ci = per_second(
        tokens("output_tokens")
    )
    figures.latency_p50_s, figures.latency_p50_s_ci = quantile_over(answered, "latency_s", 0.5)
    figures.latency_p95_s, figures.latency_p95_s_ci = quantile_over(answered, "latency_s", 0.95)
    figures.latency_mean_s = mean(response.latency_s for response in answers)
    if figures.condition.load.rate:
        add_arrivals(figures, passes, backend.run.manifest.race)
    figures.ttft_p50_s, figures.ttft_p50_s_ci = quantile_over(answered, "first_token_s", 0.5)
    if figures.gpu_watts:
        figures.valid_per_wh = figures.valid_per_s * 3600 / figures.gpu_watts
    figures.cost_per_1000 = cost_per_1000(backend.config, passes, figures.valid_per_s)
    columns = backend.tables[figures.condition].columns
    figures.fields = {column.field.path: field_figures(column) for column in columns}
    first = figures.fields[columns[0].field.path]
    figures.accuracy = first.accuracy
    figures.accuracy_ci = first.accuracy_ci
    figures.macro_f1 = first.macro_f1
    figures.repeat_agreement = first.repeat_agreement
    figures.strata = by_stratum(backend.run, columns[0])
    figures.confusion = confusion_of(columns[0])
    return figures


def _overlap(passes: list[list[Response]]) -> bool | None:
    """Return whether two answers were ever generated at once, or None if that cannot be told."""
    known = False
    for answers in passes:
        # The middle half of each answer, so that a last token read late is not taken for overlap.
        spans = sorted(
            (response.sent_s + (3 * first + last) / 4, response.sent_s + (first + 3 * last) / 4)
            for response in answers
            if (first := response.first_token_s or 0) < (last := response.last_token_s or 0)
        )
        if any(later[0] < earlier[1] for earlier, later in pairwise(spans)):
            return True
        known |= len(spans) > 1
    return False if known else None
