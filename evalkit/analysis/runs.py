"""Analyse one run, or several runs of one panel."""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean, median

import msgspec

from evalkit.analysis.assess import assess
from evalkit.analysis.comparison.changed_rows import rows_with_several_labels
from evalkit.analysis.decide.decision import Limits
from evalkit.analysis.figures.accuracy import add_baseline_comparison
from evalkit.analysis.figures.classification import classification_figures
from evalkit.analysis.figures.confidence import add_confidence
from evalkit.analysis.figures.costs import accounts_of
from evalkit.analysis.figures.decode import decode_figures
from evalkit.analysis.figures.shared import total
from evalkit.analysis.findings.answers import examples
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.health import health_findings
from evalkit.analysis.findings.run import simulated, skipped
from evalkit.analysis.model import (
    Analysis,
    BackendSummary,
    PairAgreement,
    PanelSummary,
    PromptTokens,
    RunSummary,
)
from evalkit.analysis.scoring.backends import (
    ScoredBackend,
    require_distinct,
    require_same_items,
    score,
    tables_by_condition,
)
from evalkit.analysis.stats.agreement import among
from evalkit.errors import InputError
from evalkit.store.conditions import Setup
from evalkit.store.costs import Account, Spent
from evalkit.store.manifest import SetupFacts
from evalkit.store.reader import StoredRun
from evalkit.task.variant import DEFAULT_VARIANT


def score_together(runs: Sequence[StoredRun]) -> list[ScoredBackend]:
    """Score the backends of several runs, which must be distinct and have the same items."""
    require_distinct(runs)
    require_same_items(runs)
    return score(runs)


def analyse_runs(runs: Sequence[StoredRun], limits: Limits) -> Analysis:
    """Compute the figures, findings and recommendation of one or more runs."""
    backends = score_together(runs)
    if len({(bool(race.rate), race.deadline) for race in (run.manifest.race for run in runs)}) > 1:
        raise InputError(
            "the runs differ in their deadline, or only some have an arrival rate: report each "
            "alone"
        )
    panel = runs[0].panel
    measure = classification_figures if panel else decode_figures
    accounts = [accounts_of(run) for run in runs]
    report = Analysis(
        spent=Spent.of(account for of_a_run in accounts for account in of_a_run.values()),
        kind="classification" if panel else "decode",
        simulated=any(backend.simulated for backend in backends),
        conditions=[
            measure(backend, passes)
            for backend in backends
            for passes in backend.conditions.values()
        ],
        backends=[
            _backend_summary(backend, accounts[backend.run_index].get(backend.stored_name))
            for backend in backends
        ],
        runs=[_run_summary(run) for run in runs],
    )
    for backend in backends:
        report.findings += health_findings(backend, report.conditions, backends)
        report.examples += examples(backend)
        add_confidence(report.classified, backend)
    report.findings += skipped(dict(pair for run in runs for pair in run.manifest.skipped.items()))
    report.findings += simulated(backends)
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
        _compare_labels(report, backends)
        if unreachable := panel.unreachable_labels:
            message = f"No valid answer can be {', '.join(unreachable[:10])}."
            report.findings.append(Finding("unreachable_labels", message))
    return assess(report, limits, {backend.name: backend for backend in backends})


def _compare_labels(report: Analysis, backends: list[ScoredBackend]) -> None:
    """Add to the report the agreement between conditions, and the items whose labels differ."""
    tables = tables_by_condition(backends)
    labelled = [(figures, tables[figures.condition].columns[0]) for figures in report.classified]
    if baseline := report.baseline_figures:
        for figures in report.classified:
            for before, column in tables[baseline.condition].matched_with(
                tables[figures.condition]
            ):
                add_baseline_comparison(figures.fields[column.field.path], column, before)
            figures.agreement = next(iter(figures.fields.values())).agreement
    report.agreement = [
        PairAgreement(a=a.condition, b=b.condition, **msgspec.structs.asdict(agreement))
        for (a, column_a), (b, column_b) in combinations(labelled, 2)
        if (agreement := column_a.agreement_with(column_b))
    ]
    ids = max((column.ids for _, column in labelled), key=len, default=[])
    for summary in report.backends:
        levels = [
            column.usual_on(ids)
            for figures, column in labelled
            if figures.condition.setup == Setup(summary.name, DEFAULT_VARIANT)
            if len(column.ids) == len(ids)
        ]
        summary.level_agreement = among(levels)
    report.flips = list(rows_with_several_labels(backends[0].run, list(tables.values())))


def _backend_summary(backend: ScoredBackend, account: Account | None) -> BackendSummary:
    facts = backend.facts
    config = backend.config
    search = facts.setups.get(DEFAULT_VARIANT, SetupFacts()).search
    lengths = [response.output_tokens for response in backend.answers()]
    written = total(lengths)
    summary = BackendSummary(
        name=backend.name,
        run=backend.run_index,
        identity=facts.identity,
        setting=backend.setting,
        weights=config.weights,
        replicas=len(config.urls),
        managed=config.managed,
        timed_on_copies=any(scored.facts.copies for scored in backend.passes),
        stream=config.stream,
        client=config.client,
        startup_s=median(facts.startups_s) if facts.startups_s else None,
        price_per_hour=config.price_per_hour,
        price_per_million=config.price_per_million,
        mean_output_tokens=None if written is None else written / len(lengths),
        search=search.steps if search else [],
        rate_search=search.rate_steps if search else [],
        search_stopped_by=search.stopped_by if search else None,
    )
    if account and (usage := account.usage).answers and config.price_per_million:
        summary.race_cost = usage.priced_at(config.price_per_million)
        summary.race_requests_uncounted = account.without_counts
    counts = list(backend.prompt_counts.values())
    if backend.run.panel and counts and not backend.counts_only_fresh_tokens:
        summary.prompt_tokens = PromptTokens(
            mean=fmean(counts), median=median(counts), min=min(counts), max=max(counts)
        )
    return summary


def _run_summary(run: StoredRun) -> RunSummary:
    manifest = run.manifest
    race = run.manifest.race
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
        setup_from=manifest.used.run if manifest.used else None,
    )
