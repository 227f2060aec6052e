"""Compute the figures of one condition: rates, latencies, resource use, accuracy and costs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

from evalkit.analysis.answers import Column
from evalkit.analysis.backends import ScoredBackend
from evalkit.analysis.figures import ClassificationFigures, ClientFigures, FieldFigures
from evalkit.analysis.finding import Finding
from evalkit.analysis.rates import backlog_grew, was_cut
from evalkit.analysis.scoring import ScoredPass
from evalkit.analysis.stability import pass_counts
from evalkit.analysis.statistics import (
    Accuracy,
    Interval,
    accuracy,
    label_scores,
    log_t_interval,
    mean_rate,
    quotient,
    share_over_passes,
    tango_interval,
    wilson,
)
from evalkit.store.costs import Accounts, Usage, read_accounts
from evalkit.store.facts import ClientFacts, Gauges, Response, Sample
from evalkit.store.race import Backend, Race
from evalkit.store.reader import StoredRun

Sampled = TypeVar("Sampled", Sample, Gauges)

_BUSY_CPU_SHARE = 0.85
# A first token waits on the loop about three times: to be sent, for its headers, and to be read.
_WAITS_PER_TOKEN = 3
_HARMLESS_DELAY_S = 0.01
_HARMLESS_DELAY_SHARE = 0.02
_HARMLESS_CPU_SHARE = 0.1

NO_LABEL = "(no valid answer)"


def total(counts: Iterable[int | None]) -> int | None:
    """Sum the counts. Return None if there are none or one is unknown, as the sum would be low."""
    listed = list(counts)
    if not listed or None in listed:
        return None
    return sum(filter(None, listed))


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the known values, or None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def quantile(values: Iterable[float | None], share: float) -> float | None:
    """Return a quantile of the known values, or None if there are none."""
    known = [value for value in values if value is not None]
    return float(np.quantile(known, share)) if known else None


def quantile_over_passes(
    groups: Sequence[Sequence[Response]], field: str, share: float
) -> tuple[float | None, Interval | None]:
    """Return a quantile pooled over all passes, with a t interval on the logs of each pass's."""
    values = [[getattr(response, field) for response in group] for group in groups]
    pooled = quantile((value for group in values for value in group), share)
    return pooled, log_t_interval(pooled, [quantile(group, share) for group in values])


def shared_figures(backend: ScoredBackend, passes: list[ScoredPass]) -> dict[str, Any]:
    """Return the fields of `Figures` for one condition, as keyword arguments."""
    answers = [response for scored in passes for response in scored.answered]
    failed = [response for scored in passes for response in scored.scored if response.failure]
    output_tokens = total(response.output_tokens for response in answers)
    mean_output_tokens = None if output_tokens is None else output_tokens / len(answers)
    return {
        "condition": passes[0].condition,
        "run": backend.run_index,
        "simulated": backend.simulated,
        "recorded": bool(backend.recording),
        "passes": len(passes),
        "attempted": sum(len(scored.results) for scored in passes),
        "unanswered": sum(len(response.items) for response in failed),
        "outcomes": dict(sum((scored.outcomes for scored in passes), Counter())),
        "mean_output_tokens": mean_output_tokens,
        "draft_acceptance": _draft_acceptance(passes, answers),
        "held_share": _held_share(passes),
        "client": None if backend.recording else _client_figures(passes),
        **_machine_figures(passes),
        **_server_figures(passes),
    }


def cached_share(answers: Sequence[Response]) -> float | None:
    """Return the share of prompt tokens that the answers report as cached."""
    cached = total(response.cached_tokens for response in answers)
    prompt = total(response.prompt_tokens for response in answers)
    if cached is None:
        return None
    return quotient(cached, prompt)


def cached_share_or_counted(answers: Sequence[Response], passes: list[ScoredPass]) -> float | None:
    """Return the share of prompt tokens that were cached, by the answers or the counters."""
    share = cached_share(answers)
    if share is None:
        return _counter_share(passes, "cached", "prompt")
    return share


def _counter_share(passes: list[ScoredPass], part: str, whole: str) -> float | None:
    """Return the ratio of two of the server's counters, if every pass recorded both."""
    counters = [scored.facts.end.counters for scored in passes]
    if not all(part in counter and whole in counter for counter in counters):
        return None
    whole_count = sum(counter[whole] for counter in counters)
    return quotient(sum(counter[part] for counter in counters), whole_count)


def _draft_acceptance(passes: list[ScoredPass], answers: list[Response]) -> float | None:
    """Return the share of drafted tokens that were accepted, by the replies or the counters."""
    if drafted := sum(response.drafted_tokens or 0 for response in answers):
        return sum(response.accepted_tokens or 0 for response in answers) / drafted
    return _counter_share(passes, "accepted", "drafted")


def _held_share(passes: list[ScoredPass]) -> float | None:
    """Return the time spent waiting for a rate limit as a share of slot time, or None if none."""
    responses = [response for scored in passes for response in scored.responses]
    held_s = sum(response.held_s for response in responses)
    if not held_s:
        return None
    return held_s / sum(response.slot_s for response in responses)


def _server_figures(passes: list[ScoredPass]) -> dict[str, Any]:
    """Return the server's mean queue length, peak KV cache use and number of preemptions."""
    gauges = [
        gauge for scored in passes for gauge in _samples_under_load(scored, scored.facts.gauges)
    ]
    preempted = [scored.facts.end.counters.get("preempted") for scored in passes]
    preemptions = [None if count is None else round(count) for count in preempted]
    cache_use = [gauge.kv_cache for gauge in gauges if gauge.kv_cache is not None]
    return {
        "server_waiting": mean(gauge.waiting for gauge in gauges),
        "kv_cache_peak": max(cache_use, default=None),
        "preemptions": total(preemptions),
    }


def _samples_under_load(scored: ScoredPass, samples: list[Sampled]) -> list[Sampled]:
    """Select the samples taken while scored requests were in flight, without the ramps."""
    if not samples or scored.responses[0].phase:
        return samples
    first = min(response.sent_s for response in scored.responses)
    last = max(response.sent_s + response.latency_s for response in scored.responses)
    return [sample for sample in samples if first <= sample.at_s <= last]


def _machine_figures(passes: list[ScoredPass]) -> dict[str, Any]:
    """Return the GPU's memory, utilization and power, and the server's memory and CPU use."""
    loaded = [_samples_under_load(scored, scored.facts.samples) for scored in passes]
    every = [sample for scored in passes for sample in scored.facts.samples]

    def mean_of(field: str) -> float | None:
        return mean(getattr(sample, field) for samples in loaded for sample in samples)

    fullest = max(every, key=lambda sample: sample.gpu_bytes or 0, default=Sample(at_s=0))
    server_bytes = max((sample.server_bytes or 0 for sample in every), default=0)
    return {
        "gpu_gib": (fullest.gpu_bytes or 0) / 2**30 or None,
        "gpu_memory_of": fullest.gpu_memory_of,
        "gpu_busy": mean_of("gpu_busy"),
        "gpu_watts": mean_of("gpu_watts"),
        "server_gib": server_bytes / 2**30 or None,
        "server_cpu_cores": mean(map(_server_cpu_cores, loaded)),
    }


def _server_cpu_cores(samples: list[Sample]) -> float | None:
    """Return the mean number of cores that the server used from the first sample to the last."""
    used = [(each.at_s, each.server_cpu_s) for each in samples if each.server_cpu_s is not None]
    if len(used) < 2:
        return None
    first_s, first_cpu_s = used[0]
    last_s, last_cpu_s = used[-1]
    if last_cpu_s < first_cpu_s:
        return None
    return (last_cpu_s - first_cpu_s) / (last_s - first_s)


def _client_figures(passes: list[ScoredPass]) -> ClientFigures:
    """Return the client's worst CPU use, event loop lag and concurrency over the passes."""
    loops = [client for scored in passes for client in scored.facts.end.clients]

    def summed(scored: ScoredPass, field: str) -> Any:
        by_worker = {client.worker: getattr(client, field) for client in scored.facts.end.clients}
        return sum(by_worker.values())

    return ClientFigures(
        transport=" and ".join(sorted({client.transport for client in loops})),
        bound=any(_is_client_bound(scored) for scored in passes),
        cpu_share=max(client.cpu_share for client in loops),
        loop_lag_s=max(client.loop_lag_s for client in loops),
        achieved_concurrency=min(summed(scored, "mean_in_flight") for scored in passes),
        peak_concurrency=min(summed(scored, "peak_in_flight") for scored in passes),
    )


def _is_client_bound(scored: ScoredPass) -> bool:
    """Return whether the client was busy or late enough to distort a pass's timings."""
    latency_s = quantile((response.latency_s for response in scored.answered), 0.5)
    if latency_s is None or (scored.failing and not scored.condition.load.rate):
        return False
    first_token_s = quantile((response.first_token_s for response in scored.answered), 0.5)
    noticeable_s = max(_HARMLESS_DELAY_S, _HARMLESS_DELAY_SHARE * (first_token_s or latency_s))

    def is_overloaded(client: ClientFacts) -> bool:
        return (
            client.cpu_share > _BUSY_CPU_SHARE
            or _WAITS_PER_TOKEN * client.loop_lag_s > noticeable_s
            or client.cpu_per_request_s > _HARMLESS_CPU_SHARE * latency_s
        )

    late_s = quantile((response.late_s for response in scored.answered), 0.95) or 0
    return late_s > noticeable_s or any(map(is_overloaded, scored.facts.end.clients))


def _field_figures(column: Column) -> FieldFigures:
    """Compute a field's agreement between repeats and its accuracy, with Wilson's interval.

    There is an accuracy only where rows have reference labels.
    """
    figures = FieldFigures(repeat_agreement=column.repeat_agreement)
    if column.referenced:
        sets = column.field.is_set
        overall = accuracy(column.confusion, sets=sets)
        figures.accuracy = overall.accuracy
        figures.macro_f1 = overall.macro_f1
        figures.accuracy_ci = wilson(overall.accuracy, column.referenced)
        figures.per_label = label_scores(column.confusion, sets=sets)
    return figures


def add_baseline_comparison(figures: FieldFigures, column: Column, baseline: Column) -> None:
    """Add the agreement with the baseline, and the change in accuracy with Tango's interval."""
    figures.agreement = baseline.agreement_with(column)
    truth = baseline.truth
    rows = [row for row in baseline.shared_rows(column) if row in truth]
    verdicts = Counter(
        (now == truth[row], before == truth[row])
        for row, now, before in zip(
            rows, column.usual_on(rows), baseline.usual_on(rows), strict=True
        )
    )
    if rows and column is not baseline:
        gains = figures.fixed = verdicts[True, False]
        losses = figures.broke = verdicts[False, True]
        figures.accuracy_change = (gains - losses) / len(rows)
        figures.accuracy_change_ci = tango_interval(gains, losses, len(rows))


def _accuracy_by_stratum(run: StoredRun, column: Column) -> dict[str, Accuracy]:
    """Return the accuracy within each stratum of the panel."""
    if not run.panel:
        return {}
    strata: defaultdict[str, Counter[tuple[str, str | None]]] = defaultdict(Counter)
    for item in run.panel.items:
        if item.id in column.truth and item.stratum is not None:
            for label in column.rows.get(item.id, ()):
                strata[item.stratum][column.truth[item.id], label] += 1
    return {
        name: accuracy(table, sets=column.field.is_set) for name, table in sorted(strata.items())
    }


def confusion_of(column: Column) -> dict[str, dict[str, int]]:
    """Return the confusion matrix's non-zero counts, by reference and then by answer.

    It only regroups the column's counts, which does not justify importing `sklearn.metrics`.
    """
    confusion: defaultdict[str, dict[str, int]] = defaultdict(dict)
    named = []
    for (truth, label), count in column.confusion.items():
        answer = NO_LABEL if label is None else label
        named.append((truth, answer, count))
    for reference, answer, count in sorted(named):
        confusion[reference][answer] = count
    return dict(confusion)


def cost_per_1000(
    backend: Backend,
    passes: Sequence[ScoredPass],
    valid_per_s: float,
    weights: Sequence[float] | None = None,
) -> float | None:
    """Return the cost of 1,000 valid answers, including the invalid ones paid for on the way.

    `weights` are the items', in order of id.
    """
    if not backend.priced or not valid_per_s:
        return None
    usage = Usage()
    valid = 0.0
    for scored in passes:
        for result, weight in zip(
            scored.results, weights or [1] * len(scored.results), strict=True
        ):
            usage.add(result.timed, weight / len(result.timed.items))
            if result.parsed.outcome == "valid":
                valid += weight
        cut_short = {r.items: r for r in scored.facts.unscored if r.role == "cut-short"}
        for response in cut_short.values():
            usage.add(response, fmean(weights or [1]))
    cost = usage.cost(backend, valid / valid_per_s)
    return None if cost is None else 1000 * cost / valid


def accounts_of(run: StoredRun) -> Accounts:
    """Return the accounts of a run's priced backends.

    A run of version 1 that sent padding has none, since it recorded only the scored requests.
    """
    if any(stored.unrecorded[0] for stored in run.passes):
        return {}
    return read_accounts(run.folder, run.manifest.race.backends)


def cost_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if missing token counts leave a priced backend's cost unknown."""
    if backend.config.price_per_million and backend.run.panel:
        uncounted = [
            condition
            for condition, passes in backend.conditions.items()
            if any(
                not response.prompt_tokens or response.output_tokens is None
                for scored in passes
                for response in scored.answered
            )
        ]
        if uncounted:
            clause = "answers came without token counts, so their cost is unknown"
            yield Finding.at(uncounted, "cost_unknown", clause)


def _add_arrival_figures(
    figures: ClassificationFigures, passes: Sequence[ScoredPass], race: Race
) -> None:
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
        if high < race.on_time:
            figures.holds = False
        # One pass says nothing of how much the next would differ.
        elif low >= race.on_time and (len(passes) > 1 or figures.on_time_share == 1):
            figures.holds = True
    if figures.backlog_grew:
        figures.holds = False


def classification_figures(
    backend: ScoredBackend, passes: list[ScoredPass]
) -> ClassificationFigures:
    """Compute the figures of one condition from its passes."""
    if backend.recording:
        figures = ClassificationFigures(**shared_figures(backend, passes), rate_basis=None)
    else:
        figures = _speed_figures(backend, passes)
    figures.valid = sum(scored.valid for scored in passes)
    _add_label_figures(figures, backend)
    if len(passes) > 1 or backend.recording:
        figures.by_pass, figures.by_pass_and_stratum = pass_counts(backend, figures.condition)
    return figures


def _speed_figures(backend: ScoredBackend, passes: list[ScoredPass]) -> ClassificationFigures:
    """Compute a condition's rates, latencies and cost."""
    answered = [scored.answered for scored in passes]
    answers = [response for group in answered for response in group]
    all_have_valid = all(scored.valid for scored in passes)

    def per_second(counts: Sequence[int | None]) -> tuple[float | None, Interval | None]:
        """Return the mean rate of a count by pass, with a t interval on the rates' logs."""
        if None in counts:
            return None, None
        rates = [
            (count or 0) / scored.seconds for count, scored in zip(counts, passes, strict=True)
        ]
        # One kind of mean for all of a condition's rates, so that valid never exceeds answered.
        centre = mean_rate(rates) if all_have_valid else fmean(rates)
        return centre, log_t_interval(centre, rates)

    def tokens(field: str) -> list[int | None]:
        """Return each pass's tokens. One with no answers has 0, unless no pass has any."""
        if not answers:
            return [None]
        by_pass = ([getattr(response, field) for response in group] for group in answered)
        return [total(counts or [0]) for counts in by_pass]

    valid_per_s, valid_per_s_ci = per_second([scored.valid for scored in passes])
    requests_per_s, requests_per_s_ci = per_second([len(group) for group in answered])
    figures = ClassificationFigures(
        **shared_figures(backend, passes),
        pass_rates={scored.round: scored.valid / scored.seconds for scored in passes},
        valid_per_s=valid_per_s or 0.0,
        valid_per_s_ci=valid_per_s_ci,
        requests_per_s=requests_per_s or 0.0,
        requests_per_s_ci=requests_per_s_ci,
        first_answer_p50_s=quantile((response.first_answer_s for response in answers), 0.5),
        answers_overlap=_answers_overlap(answered),
        output_tokens=total(tokens("output_tokens")),
        cached_share=cached_share_or_counted(answers, passes),
    )
    if all(scored.steady for scored in passes):
        figures.rate_basis = "steady"
    if not backend.counts_only_fresh_tokens:
        prompt_rates = per_second(tokens("prompt_tokens"))
        figures.prompt_tokens_per_s, figures.prompt_tokens_per_s_ci = prompt_rates
    output_rates = per_second(tokens("output_tokens"))
    figures.output_tokens_per_s, figures.output_tokens_per_s_ci = output_rates
    figures.latency_p50_s, figures.latency_p50_s_ci = quantile_over_passes(
        answered, "latency_s", 0.5
    )
    figures.latency_p95_s, figures.latency_p95_s_ci = quantile_over_passes(
        answered, "latency_s", 0.95
    )
    figures.latency_mean_s = mean(response.latency_s for response in answers)
    if figures.condition.load.rate:
        _add_arrival_figures(figures, passes, backend.run.manifest.race)
    figures.ttft_p50_s, figures.ttft_p50_s_ci = quantile_over_passes(answered, "first_token_s", 0.5)
    if figures.gpu_watts:
        figures.valid_per_wh = figures.rate * 3600 / figures.gpu_watts
    figures.cost_per_1000 = cost_per_1000(backend.config, passes, figures.rate)
    return figures


def _add_label_figures(figures: ClassificationFigures, backend: ScoredBackend) -> None:
    """Add each field's figures. Those of the first field also stand for the whole condition."""
    columns = backend.tables[figures.condition].columns
    figures.fields = {column.field.path: _field_figures(column) for column in columns}
    first = figures.fields[columns[0].field.path]
    figures.accuracy = first.accuracy
    figures.accuracy_ci = first.accuracy_ci
    figures.macro_f1 = first.macro_f1
    figures.repeat_agreement = first.repeat_agreement
    figures.strata = _accuracy_by_stratum(backend.run, columns[0])
    figures.confusion = confusion_of(columns[0])


def _answers_overlap(passes: list[list[Response]]) -> bool | None:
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
