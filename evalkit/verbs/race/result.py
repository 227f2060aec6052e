"""Analyse one run, or several runs of one panel: figures, findings and a recommendation.

`measure_runs` computes the figures of stored runs. `assess` compares those figures and makes the
recommendation, for a published study too.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, islice
from statistics import fmean, median

import msgspec

from evalkit.analysis.answers import AnswerTable, rows_with_several_labels
from evalkit.analysis.backends import (
    ScoredBackend,
    require_distinct,
    require_same_items,
    score,
    source_mix,
    tables_by_condition,
)
from evalkit.analysis.compare import compare
from evalkit.analysis.decision import (
    Analysis,
    BackendSummary,
    Limits,
    PairAgreement,
    PanelSummary,
    PromptTokens,
    Recommendation,
    RunSummary,
    WrongItems,
    measured_request,
)
from evalkit.analysis.errors import WrongRow, by_commonest_confusion
from evalkit.analysis.figures import (
    ClassificationFigures,
    Figures,
    OrderEffect,
)
from evalkit.analysis.finding import Finding
from evalkit.analysis.findings.answers import examples, findings_on_choice, one_label_findings
from evalkit.analysis.findings.caveats import caveats_about, makes_rate_unreliable
from evalkit.analysis.findings.measurement import (
    comparability_findings,
    disagreeing_rates,
    shorter_answer_findings,
    simulated_findings,
    skipped_findings,
)
from evalkit.analysis.findings.servers import health_findings
from evalkit.analysis.fixed_sample import FixedSample
from evalkit.analysis.metrics import (
    accounts_of,
    add_baseline_comparison,
    classification_figures,
    total,
)
from evalkit.analysis.scaling import (
    compare_speeds,
    queueing_findings,
    ranking_findings,
    ratio_between,
    scaling_of,
)
from evalkit.analysis.scoring import ScoredPass
from evalkit.analysis.statistics import agreement_among, group_by_key
from evalkit.errors import InputError
from evalkit.store.costs import Account, Spent
from evalkit.store.manifest import SetupFacts
from evalkit.store.race import Condition, Setup
from evalkit.store.reader import StoredRun
from evalkit.task.shuffling import in_another_order
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant, exact_variants, example_items
from evalkit.text import listed
from evalkit.verbs.race.confidence import add_confidence, best_cascade, confidence_twin
from evalkit.verbs.race.forecast import forecast
from evalkit.verbs.race.recommendation import A_TEST, RaceLabels, Ranking, violations_of

_MAX_WEIGHT_RATIO = 1.25  # to the mean, of an item of a panel that has its source's mix
_MAX_SETUPS_WITH_WRONG_ITEMS = 6


def score_together(runs: Sequence[StoredRun]) -> list[ScoredBackend]:
    """Score the backends of several runs, which must be distinct and have the same items."""
    require_distinct(runs)
    require_same_items(runs)
    return score(runs)


def analyse_runs(runs: Sequence[StoredRun], limits: Limits) -> Analysis:
    """Compute the figures, findings and recommendation of one or more races on a panel."""
    report, scored = measure_runs(runs, classification_figures)
    return assess(report, limits, scored)


def measure_runs(
    runs: Sequence[StoredRun], measure: Callable[[ScoredBackend, list[ScoredPass]], Figures]
) -> tuple[Analysis, dict[str, ScoredBackend]]:
    """Return a report with each condition's figures and findings, and the backends by name."""
    backends = score_together(runs)
    races = (run.manifest.race for run in runs if run.manifest.backends)
    if len({(bool(race.rate), race.deadline) for race in races}) > 1:
        raise InputError(
            "the runs differ in their deadline, or only some have an arrival rate: report each "
            "alone"
        )
    panel = runs[0].panel
    accounts = [accounts_of(run) for run in runs]
    report = Analysis(
        spent=Spent.of(account for of_a_run in accounts for account in of_a_run.values()),
        kind="classification" if panel else "decode",
        simulated=any(backend.simulated for backend in backends),
        recorded=any(backend.recording for backend in backends),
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
        _add_order_effects(report.classified, backend)
        add_confidence(report.classified, backend)
    report.findings += skipped_findings(
        dict(pair for run in runs for pair in run.manifest.skipped.items())
    )
    report.findings += simulated_findings(backends)
    if panel:
        origin = panel.origin
        mix = source_mix(panel)
        report.panel = PanelSummary(
            name=runs[0].manifest.race.panel or origin.source,
            digest=origin.digest,
            items=len(panel.items),
            labels=origin.labels,
            strata=origin.strata,
            credit=origin.credit,
            has_another_mix=bool(mix and max(mix.weights) > _MAX_WEIGHT_RATIO * fmean(mix.weights)),
        )
        _compare_labels(report, backends)
        if unreachable := panel.unreachable_labels:
            message = f"No valid answer can be {listed([*map(repr, unreachable)], 10)}."
            report.findings.append(Finding("unreachable_labels", message))
        if shown := example_items(v for run in runs for v in run.variants.values()):
            message = f"Left out of the accuracy, as a prompt shows it: item {listed(shown, 10)}."
            report.findings.append(Finding("example_in_panel", message))
    return report, {backend.name: backend for backend in backends}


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
            first = next(iter(figures.fields.values()))
            for key in ("agreement", "accuracy_change", "accuracy_change_ci", "fixed", "broke"):
                setattr(figures, key, getattr(first, key))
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
            if column.ids == ids
        ]
        summary.level_agreement = agreement_among(levels)
    report.flips = list(rows_with_several_labels(backends[0].run, list(tables.values())))
    texts = backends[0].run.public_texts
    by_setup = group_by_key((figures.condition.setup, column) for figures, column in labelled)
    for column, *_ in islice(by_setup.values(), _MAX_SETUPS_WITH_WRONG_ITEMS):
        wrong = (
            WrongRow(row, texts.get(row), column.truth[row], label)
            for row, label in zip(column.ids, column.usual, strict=True)
            if column.truth.get(row, label) != label
        )
        if column.referenced:
            report.wrong.append(WrongItems(column.table.condition, by_commonest_confusion(wrong)))


def _add_order_effects(conditions: Sequence[ClassificationFigures], backend: ScoredBackend) -> None:
    """Compare each of a backend's shuffled conditions with the panel's own task at that load."""
    for figures in conditions:
        condition = figures.condition
        usual = Condition(backend.name, DEFAULT_VARIANT, condition.load)
        if not {condition, usual} <= backend.tables.keys():
            continue
        variant = backend.conditions[condition][0].variant
        if not isinstance(variant, TaskVariant) or not variant.is_a_test:
            continue
        sample = FixedSample.of(backend.run.panel, Limits().tolerance)
        found = compare(backend.tables[usual], backend.tables[condition], sample)
        if found.share is not None:
            rubric, _ = in_another_order(variant.task, variant.schema, 0, 1)
            figures.order = OrderEffect(
                changed=found.share,
                changed_at_most=found.at_most,
                disagreement=found.disagreement,
                baseline_noise=found.reference_noise,
                is_in_the_rubric=variant.decides or rubric != variant.task.rubric,
            )


def _backend_summary(backend: ScoredBackend, account: Account | None) -> BackendSummary:
    """Summarise a backend's identity, configuration, search, cost and prompt lengths."""
    facts = backend.facts
    config = backend.config
    summary = BackendSummary(
        name=backend.name,
        run=backend.run_index,
        identity=facts.identity,
        recording=backend.recording,
        setting=backend.setting,
        weights=config.weights,
        replicas=len(config.urls),
        managed=config.managed,
        timed_on_copies=any(scored.facts.copies for scored in backend.passes),
        stream=config.stream,
        client=config.client,
        price_per_hour=config.price_per_hour,
        price_per_million=config.price_per_million,
    )
    if facts.startups_s:
        summary.startup_s = median(facts.startups_s)
    lengths = [response.output_tokens for response in backend.answers()]
    if (written := total(lengths)) is not None:
        summary.mean_output_tokens = written / len(lengths)
    if search := facts.setups.get(DEFAULT_VARIANT, SetupFacts()).search:
        summary.search = search.steps
        summary.rate_search = search.rate_steps
        summary.search_stopped_by = search.stopped_by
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
    race = manifest.race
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


def assess(
    report: Analysis,
    limits: Limits,
    scored: dict[str, ScoredBackend],
    published_labels: Mapping[Condition, AnswerTable] | None = None,
) -> Analysis:
    """Add the comparisons, findings and recommendation to a report that has its figures.

    A published study has no `scored` backend.
    """
    if report.under_arrivals and limits.queue:
        raise InputError("--queue needs a race at a concurrency, and this one has an arrival rate")
    compare_conditions(report, scored)
    if report.recorded and all(backend.recording for backend in report.backends):
        report.findings += one_label_findings(tables_by_condition(scored.values()))
        return report
    with_recommendation(report, _recommend(report, limits, scored, published_labels))
    report.cascade = best_cascade(report, scored, limits.tolerance)
    return report


def compare_conditions(report: Analysis, scored: dict[str, ScoredBackend]) -> None:
    """Add the comparisons of speed to a report, and the findings that come from them."""
    _add_speed_comparisons(report)
    _add_comparison_findings(report, scored)


def with_recommendation(report: Analysis, choice: Recommendation | Finding) -> Analysis:
    """Add to a report its recommendation and caveats, or the finding that says why it has none."""
    if isinstance(choice, Recommendation):
        report.recommendation = choice
        choice.decision.caveats = list(caveats_about(choice, report.findings))
    else:
        report.findings.append(choice)
    return report


def _add_speed_comparisons(report: Analysis) -> None:
    """Add the baseline, each speed-up over it, the pairwise ratios and each setup's scaling."""
    # Under arrivals the rate is the one that was offered, so it says nothing of speed.
    at_full_speed = [figures for figures in report.timed if not figures.condition.load.rate]
    if baseline := report.baseline_figures:
        report.baseline = baseline.condition
    if baseline and not baseline.recorded and not report.under_arrivals:
        for figures in report.classified:
            # A published speed-up stands, as the rates were rounded.
            if figures.speedup is None and not figures.recorded:
                ratio = ratio_between(figures, baseline)
                figures.speedup = ratio.value
                figures.speedup_ci = None if figures is baseline else ratio.interval
    report.comparisons = compare_speeds(at_full_speed)
    report.scaling = scaling_of(at_full_speed)


def _add_comparison_findings(report: Analysis, scored: dict[str, ScoredBackend]) -> None:
    """Add the findings that come from comparing backends or levels of concurrency."""
    measured = {figures.backend for figures in report.timed}
    backends = [backend for backend in report.backends if backend.name in measured]
    family = {backend.name: backend.family for backend in backends}
    # Other variants would only repeat the findings on their backend.
    of_default_task = [
        series
        for series in report.scaling
        if not report.classified or series.setup.variant == DEFAULT_VARIANT
    ]
    setups = {series.setup for series in of_default_task}
    across_families = [
        comparison
        for comparison in report.comparisons
        if comparison.a.setup in setups
        and family[comparison.a.backend] != family[comparison.b.backend]
    ]
    report.findings += [
        *ranking_findings(across_families),
        *queueing_findings(of_default_task, report.classified),
        *comparability_findings(backends, report.runs),
        *shorter_answer_findings(backends, scored),
    ]


def _recommend(
    report: Analysis,
    limits: Limits,
    scored: dict[str, ScoredBackend],
    published_labels: Mapping[Condition, AnswerTable] | None,
) -> Recommendation | Finding:
    """Choose a classification condition, adding the ranked setups and findings to the report."""
    classified = [figures for figures in report.classified if not figures.recorded]
    forecasts = {
        figures.condition: forecast(figures, scored.get(figures.backend), limits.queue)
        for figures in classified
        if limits.queue
    }
    tables = tables_by_condition(scored.values())
    panel = next((backend.run.panel for backend in scored.values()), None)
    sample = FixedSample.of(panel, limits.tolerance)
    items = len(panel.items) if panel else 0
    runs = [backend.run for backend in scored.values()]
    exact = [
        name
        for name in dict.fromkeys(name for run in runs for name in run.variants)
        if all(name in exact_variants(run.variants) for run in runs if name in run.variants)
    ]
    labels = RaceLabels(published_labels or tables, report.baseline, sample, items, exact)
    report.findings += one_label_findings(tables)
    unsettled = {
        condition
        for backend in scored.values()
        for condition, passes in backend.conditions.items()
        if limits.max_p95 and disagreeing_rates(passes)
    }
    violations = {
        one.condition: list(
            violations_of(one, limits, report.findings, has_settled=one.condition not in unsettled)
        )
        for one in classified
    }
    for one in scored.values():
        for condition in one.conditions.keys() - one.ways_to_label:
            violations[condition] = [A_TEST]
    ranking = Ranking(classified, violations, forecasts, labels)
    choice = ranking.recommend(limits)
    report.setups = ranking.at_best_loads()
    if isinstance(choice, Recommendation):
        doubts = (f for f in report.findings if makes_rate_unreliable(f, choice.best.condition))
        choice.doubts = list(dict.fromkeys(finding.code for finding in doubts))
        choice.about_labels = [*findings_on_choice(choice.decision, report.baseline, tables)]
        report.findings += choice.about_labels
        backend = scored.get(choice.best.backend)
        if backend:
            _add_how_to_use(choice, backend)
        choice.still_growing = _might_grow(report, choice.best.condition, backend)
    return choice


def _add_how_to_use(choice: Recommendation, backend: ScoredBackend) -> None:
    """Add to the decision its request, its server's command and its rate on the user's file."""
    decision = choice.decision
    decision.request = measured_request(backend, decision.condition)
    choice.with_confidence = confidence_twin(backend, decision.condition)
    if backend.config.start:
        decision.launched = backend.config
    if decision.request and (panel := backend.run.panel):
        decision.no_longer_given = decision.request.variant.paths_missing_from(panel.variant)
    if not decision.condition.load.rate:
        queue = choice.forecast or forecast(choice.best, backend, 1)
        if queue.hours:
            decision.valid_per_s = queue.items / queue.hours / 3600


def _might_grow(report: Analysis, best: Condition, backend: ScoredBackend | None) -> bool:
    """Return whether the winner has the highest load tried, and a higher one might be faster."""
    if best.load.rate:
        loads = (
            figures.condition.load
            for figures in report.conditions
            if figures.condition.setup == best.setup
        )
        return best.load == max(loads) and not (backend and backend.searched(best))
    series = next(series for series in report.scaling if series.setup == best.setup)
    at_the_top = bool(series.steps) and series.steps[-1].high == best.concurrency
    return at_the_top and not series.knee and series.steps[-1].grows
