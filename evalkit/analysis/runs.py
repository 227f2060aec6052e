"""The report on one run, or on several runs of one panel."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean, median
from typing import Any

import msgspec

from evalkit.analysis.assess import assess
from evalkit.analysis.decide.recommendation import Limits
from evalkit.analysis.figures import labels as agreement
from evalkit.analysis.figures.classification import classification_figures
from evalkit.analysis.figures.decode import decode_figures
from evalkit.analysis.figures.shared import total
from evalkit.analysis.findings import health
from evalkit.analysis.findings.finding import finding
from evalkit.analysis.model import (
    Analysis,
    BackendSummary,
    PairAgreement,
    PanelSummary,
    PromptTokens,
    RunSummary,
)
from evalkit.analysis.scoring.backends import ScoredBackend, require_same_items, score
from evalkit.errors import InputError
from evalkit.record.reader import StoredRun


def score_together(runs: Sequence[StoredRun]) -> list[ScoredBackend]:
    if len({run.folder.resolve() for run in runs}) < len(runs):
        raise InputError("a run is named twice")
    require_same_items(runs)
    return score(runs)


def analyse_runs(runs: Sequence[StoredRun], limits: Limits) -> Analysis:
    entrants = score_together(runs)
    panel = runs[0].panel
    measure = classification_figures if panel else decode_figures
    report = Analysis(
        kind="classification" if panel else "decode",
        simulated=any(entrant.simulated for entrant in entrants),
        conditions=[measure(e, passes) for e in entrants for passes in e.conditions.values()],
        backends=[_backend_summary(entrant) for entrant in entrants],
        runs=[_run_summary(run) for run in runs],
    )
    for entrant in entrants:
        report.findings += health.health_findings(entrant, report.conditions, entrants)
        report.examples += health.examples(entrant)
    if simulated := [entrant.name for entrant in entrants if entrant.simulated]:
        message = f"No model ran behind {', '.join(simulated)}: its timings and labels are made up."
        report.findings.append(finding("simulated", None, message))
    if panel:
        origin = panel.origin
        report.panel = PanelSummary(
            name=runs[0].manifest.race.panel or origin.source,
            digest=origin.digest,
            items=len(panel.items),
            labels=origin.labels,
            strata=origin.strata,
            credit=origin.credit,
        )
        _compare_labels(report, entrants)
        if unreachable := panel.unreachable_labels:
            message = f"No valid answer can be {', '.join(unreachable[:10])}."
            report.findings.append(finding("unreachable_labels", None, message))
    return assess(report, limits, {entrant.name: entrant for entrant in entrants})


def _compare_labels(report: Analysis, entrants: list[ScoredBackend]) -> None:
    labels = [agreement.labels_of(passes) for e in entrants for passes in e.conditions.values()]
    labelled = list(zip(report.classified, labels, strict=True))
    for condition, own in labelled if report.baseline_condition else ():
        condition.agreement = agreement.between(labels[0], own)
    report.agreement = [
        PairAgreement(
            a=a.backend,
            a_concurrency=a.concurrency,
            b=b.backend,
            b_concurrency=b.concurrency,
            **msgspec.structs.asdict(agreement.between(a_labels, b_labels)),
        )
        for (a, a_labels), (b, b_labels) in combinations(labelled, 2)
    ]
    for backend in report.backends:
        levels = [own for condition, own in labelled if condition.backend == backend.name]
        backend.level_agreement = agreement.among(levels)
    report.flips = agreement.flips(entrants)


def _backend_summary(entrant: ScoredBackend) -> BackendSummary:
    server, backend = entrant.server, entrant.backend
    lengths = [response.output_tokens for response in entrant.answers()]
    written = total(lengths)
    summary = BackendSummary(
        name=entrant.name,
        run=entrant.run_index,
        identity=server.identity,
        weights=backend.weights,
        replicas=len(backend.urls),
        managed=backend.managed,
        startup_s=median(server.startups_s) if server.startups_s else None,
        price_per_hour=backend.price_per_hour,
        mean_output_tokens=None if written is None else written / len(lengths),
        search=server.search,
        search_stopped_by=server.search_stopped_by,
    )
    if entrant.run.panel and (counts := list(health.prompt_counts(entrant).values())):
        summary.prompt_tokens = PromptTokens(
            mean=fmean(counts), median=median(counts), min=min(counts), max=max(counts)
        )
    return summary


def _run_summary(run: StoredRun) -> RunSummary:
    manifest, race = run.manifest, run.manifest.race
    return RunSummary(
        name=run.name,
        created=manifest.created,
        evalkit=manifest.evalkit,
        host=manifest.host,
        method=race.method,
        cache=race.cache,
        repeats=race.repeats,
        warmup=race.warmup,
        workers=manifest.workers,
        timeout_s=race.timeout,
        requests_digest=manifest.requests_digest,
        label_path=manifest.label_path,
        resumed=manifest.resumed,
    )


def response_rows(runs: Sequence[StoredRun]) -> Iterator[dict[str, Any]]:
    """One row for each scored request."""
    for entrant in score_together(runs):
        references = entrant.run.panel.references if entrant.run.panel else {}
        for one in entrant.passes:
            start = one.facts.start
            for response, outcome, label in zip(
                one.responses, one.outcomes, one.labels, strict=True
            ):
                row = {
                    "backend": entrant.name,
                    "concurrency": start.concurrency,
                    "pass": start.round,
                }
                decode = {"target_prompt_tokens": start.prompt_tokens, "phase": response.phase}
                yield row | {
                    **(decode if response.phase else {}),
                    "id": response.id,
                    "outcome": outcome,
                    "label": label,
                    "reference": references.get(response.id),
                    "text": response.text,
                    "reasoning": response.reasoning,
                    "error": response.error,
                    "status": response.status,
                    "finish_reason": response.finish_reason,
                    "sent_s": response.sent_s,
                    "ttft_s": response.first_token_s,
                    "first_answer_s": response.first_answer_s,
                    "latency_s": response.latency_s,
                    "prompt_tokens": response.prompt_tokens,
                    "output_tokens": response.output_tokens,
                    "cached_tokens": response.cached_tokens,
                    "simulated": entrant.simulated,
                }
