"""A tune's verdict and result, computed from its run folder.

`outcome_of` gives each setup that was tried a status, and finds the winner. `tuning_of` adds the
findings, the costs and the `Decision`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Literal

import msgspec

from evalkit.analysis.answers import ChangedRow, changed_rows
from evalkit.analysis.backends import ScoredBackend, score
from evalkit.analysis.compare import ALPHA, compare
from evalkit.analysis.decision import (
    LACKS_A_FIELD,
    Decision,
    Limits,
    SetupResult,
    Violation,
    measured_request,
)
from evalkit.analysis.finding import Finding
from evalkit.analysis.findings.answers import faulty_answers, one_label
from evalkit.analysis.findings.caveats import (
    accuracy_caveats,
    caveat,
    finding_caveats,
    interval_caveats,
)
from evalkit.analysis.findings.measurement import (
    rate_findings,
    reported_findings,
    simulated_findings,
    skipped_findings,
)
from evalkit.analysis.findings.servers import (
    provenance_findings,
    rate_limit_findings,
    stall_findings,
    uncached_rubric,
)
from evalkit.analysis.growing_sample import GrowingSample
from evalkit.analysis.metrics import accounts_of, cost_per_1000
from evalkit.analysis.statistics import MARGIN, Interval, ratio_of, wilson
from evalkit.analysis.words import IN_THE_SOURCES_MIX, lost_labels
from evalkit.store.costs import Spent
from evalkit.store.manifest import Stage, TuneFacts, TuneGoal
from evalkit.store.race import Backend, Condition, Load, Setting, Setup
from evalkit.store.reader import StoredRun
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant
from evalkit.text import counted, figure, percent
from evalkit.verbs.tune.evidence import (
    FRESH_STAGES,
    MIN_SPEEDUP,
    Evidence,
    Rate,
    Status,
    Trial,
    ViolationKind,
    baseline_trials,
    compare_on_fresh_rows,
    evidence_in,
    fresh_trials,
    invalid_share,
    p95_s,
    rate_of,
    request_s,
    requests_to_decide,
    status_of,
    timed,
    trials_for_lost_labels,
)

SetupStatus = Status | Literal["baseline", "untried"]

_PANEL_STAGES: tuple[Stage, ...] = ("panel", "confirm", "search", "timing")
_TIME_SAFETY_FACTOR = 1.5  # on the time that would decide a finalist
_REQUESTS_FOR_TIMING = 32
_VIOLATION_VERDICTS = {
    "labels": "changes labels",
    "invalid": "invalid answers",
    "p95": "answers too late",
    "fields": LACKS_A_FIELD,
}


class TriedSetup(SetupResult, kw_only=True):
    """One setup of a tune, with its figures."""

    status: SetupStatus
    confirming: bool  # its rate is from fresh rows, and not from the search
    speedup_ci: Interval | None = None
    accuracy: float | None = None  # on the panel's items that it answered
    accuracy_ci: Interval | None = None
    accuracy_items: int = 0
    rows: int  # that the baseline answered too
    invalid: float
    latency_p95_s: float | None

    @property
    def changed(self) -> float | None:
        """The share of its rows whose labels changed or, where accuracy is kept, turned wrong."""
        share = self.labels.unweighted_share if self.labels else 0.0
        return share and max(share, 0.0)

    @property
    def changed_in_source(self) -> float | None:
        """The same share in the source's mix."""
        share = self.labels.share if self.labels else None
        return share and max(share, 0.0)

    @property
    def changed_at_most(self) -> float | None:
        """The bound on that share. Only fresh rows give one, and not for a rejected setup."""
        if self.labels is None:
            return 0.0
        if self.status in ("confirmed", "undecided"):
            return self.labels.at_most
        return None


class Shortfall(msgspec.Struct, kw_only=True):
    """The further rows and time that would decide the finalist that is nearest to it."""

    of: Literal["rows", "time"]
    more_rows: int | None
    more_s: float | None


class TuneOutcome(msgspec.Struct, kw_only=True):
    """The verdict of a tune, and the status of each setup that it tried."""

    verdict: Literal["confirmed", "baseline", "unconfirmed"]
    winner: TriedSetup | None  # the baseline, unless another is confirmed
    baseline: TriedSetup | None
    rejected: list[TriedSetup]  # those that seemed faster than the winner
    tried: list[TriedSetup]
    shortfall: Shortfall | None = None
    baseline_fault: ViolationKind | None = None


def outcome_of(evidence: Evidence, facts: TuneFacts) -> TuneOutcome:
    """Find the winner: the fastest finalist that is confirmed, or else the baseline."""
    if not (of_baseline := baseline_trials(evidence, facts)):
        return TuneOutcome(verdict="unconfirmed", winner=None, baseline=None, rejected=[], tried=[])
    baseline_rate = rate_of(evidence, facts, of_baseline)
    baseline = _tried_setup(evidence, "baseline", baseline_rate)
    baseline.speedup = 1.0
    others = list(_other_setups(evidence, facts, baseline_rate))
    for setup in others:
        if setup.status in _VIOLATION_VERDICTS:
            why = why_not_chosen(setup, facts.aim)
            setup.violations = [
                Violation(_VIOLATION_VERDICTS[setup.status], why, setup.status == "labels")
            ]
    confirmed = [setup for setup in others if setup.status == "confirmed"]
    fastest = max(confirmed, key=lambda setup: setup.valid_per_s, default=baseline)
    ties = (
        setup
        for setup in confirmed
        if setup.condition.setup == fastest.condition.setup
        if setup.valid_per_s >= (1 - MARGIN) * fastest.valid_per_s
    )
    winner = min(ties, key=lambda setup: setup.condition.load, default=baseline)
    ahead = [
        setup
        for setup in sorted(others, key=lambda setup: -setup.valid_per_s)
        if setup.valid_per_s > MIN_SPEEDUP * winner.valid_per_s
        or (winner is baseline and setup.condition in facts.finalists)
    ]
    for setup in ahead:
        if setup.status == "slower" and setup.condition not in facts.finalists:
            setup.status = "untried"
    outcome = TuneOutcome(
        verdict="confirmed",
        winner=winner,
        baseline=baseline,
        rejected=ahead,
        tried=[baseline, *others],
    )
    if (violation := evidence.violation(of_baseline)) in ("invalid", "p95"):
        outcome.baseline_fault = violation
    undecided = [
        s for s in ahead if s.status in ("undecided", "untried") and s.condition in facts.finalists
    ]
    if winner is baseline:
        is_settled = facts.searched_all and not undecided and not outcome.baseline_fault
        outcome.verdict = "baseline" if is_settled else "unconfirmed"
    if undecided:
        each = [_shortfall(evidence, facts, setup.condition, of_baseline[0]) for setup in undecided]
        outcome.shortfall = min(each, key=lambda short: short.more_s or math.inf)
    return outcome


def _other_setups(evidence: Evidence, facts: TuneFacts, baseline: Rate) -> Iterator[TriedSetup]:
    """Yield each finalist, and each other setup at its fastest load in the search."""
    searched: dict[Setup, list[Trial]] = {}
    for trial in timed(evidence.trials):
        if trial.stage == "search" and not evidence.is_reference(trial.condition):
            searched.setdefault(trial.condition.setup, []).append(trial)
    for setup, trials in searched.items():
        finalists = [condition for condition in facts.finalists if condition.setup == setup]
        for finalist in finalists:
            yield _finalist(evidence, facts, finalist, baseline)
        fastest = max(trials, key=lambda trial: trial.rate or 0)
        for_labels = evidence.trials_for_labels(fastest.condition, "search")
        violation = evidence.violation([fastest]) or evidence.violation(for_labels)
        # Where the load changes labels, a higher one that does so is worth showing too.
        if not finalists or (
            facts.reference_load and violation and fastest.condition not in finalists
        ):
            rate = rate_of(evidence, facts, [fastest])
            tried = _tried_setup(evidence, violation or "slower", rate)
            _add_comparison(evidence, tried, for_labels, rate, baseline)
            yield tried


def _finalist(
    evidence: Evidence, facts: TuneFacts, finalist: Condition, baseline: Rate
) -> TriedSetup:
    """Return a finalist's figures: from fresh rows if it was tried on any."""
    fresh = evidence.of(finalist, "confirm")
    status = status_of(evidence, facts, finalist)
    rate = rate_of(
        evidence, facts, fresh_trials(evidence, finalist) or timed(evidence.of(finalist, "search"))
    )
    tried = _tried_setup(evidence, status, rate)
    if evidence.is_exact(finalist):
        _add_comparison(evidence, tried, [], rate, baseline)
        return tried
    if status == "undecided" and not fresh:
        tried.status = "untried"
    _add_comparison(
        evidence, tried, fresh or evidence.trials_for_labels(finalist, "search"), rate, baseline
    )
    assert tried.labels
    by_label = evidence.compare(trials_for_lost_labels(evidence, finalist))
    labels = tried.labels
    if fresh:
        labels = compare_on_fresh_rows(evidence, facts, finalist)
    tried.labels = replace(
        labels,
        lost_labels=by_label.lost_labels or tried.labels.lost_labels,
        unchecked_labels=by_label.unchecked_labels,
    )
    return tried


def _add_comparison(
    evidence: Evidence, tried: TriedSetup, for_labels: list[Trial], rate: Rate, baseline: Rate
) -> None:
    """Add a setup's changed labels and its speed-up, which is the ratio of the two rates shown."""
    if not evidence.is_exact(tried.condition):
        tried.rows = evidence.rows_compared(for_labels)
        tried.labels = evidence.compare(for_labels)
    if baseline.value:
        tried.speedup = rate.value / baseline.value
    if tried.speedup and rate.interval and baseline.interval:
        # Trials of the same rows are paired.
        by_rows = (
            {hash(frozenset(t.answers)): t.rate or 0 for t in side.trials}
            for side in (rate, baseline)
        )
        if (ratio := ratio_of(*by_rows, interleaved=True)).interval and ratio.value:
            low, high = (end * tried.speedup / ratio.value for end in ratio.interval)
            tried.speedup_ci = low, high


def _tried_setup(evidence: Evidence, status: SetupStatus, rate: Rate) -> TriedSetup:
    """Return a condition's own figures: its rate, validity, latency and accuracy."""
    trials = rate.trials
    condition = trials[0].condition
    tried = TriedSetup(
        condition=condition,
        status=status,
        confirming=trials[0].stage != "search",
        valid_per_s=rate.value,
        valid_per_s_ci=rate.interval,
        rows=sum(len(trial.answers) for trial in trials),
        invalid=invalid_share(trials),
        latency_p95_s=p95_s(trials),
    )
    if answers := evidence.accuracy(evidence.trials_for_labels(condition, *_PANEL_STAGES)):
        tried.accuracy = sum(label == truth for label, truth in answers) / len(answers)
        tried.accuracy_ci = wilson(tried.accuracy, len(answers))
        tried.accuracy_items = len(answers)
    return tried


def _shortfall(
    evidence: Evidence, facts: TuneFacts, finalist: Condition, baseline: Trial
) -> Shortfall:
    """Estimate the further rows and time that would decide a finalist."""
    trials = evidence.of(finalist, "confirm")
    requests = requests_to_decide(evidence, facts, finalist)
    searched = timed(evidence.of(finalist, "search"))[0]
    # With a queue, the baseline answers only one row of each pack.
    rows_each = 1 if facts.keeps_rows_apart else max(map(len, searched.packs), default=1)
    answers_each = rows_each
    if evidence.baseline_is_noisy:  # it answers each row twice
        answers_each *= 2
    if requests == 0:  # its labels are confirmed, and only its timing is missing
        requests = _REQUESTS_FOR_TIMING
    is_out_of_rows = evidence.rows_compared(trials) >= facts.drawn_rows - facts.search_rows
    return Shortfall(
        of="rows" if is_out_of_rows else "time",
        more_rows=requests and requests * rows_each,
        more_s=requests
        and _TIME_SAFETY_FACTOR
        * requests
        * (request_s(searched) + answers_each * request_s(baseline)),
    )


def why_not_chosen(setup: TriedSetup, aim: TuneGoal) -> str:
    """Say why a setup was not chosen."""
    lost = setup.labels.lost_labels if setup.labels else []
    match setup.status:
        case "labels" if lost and (setup.changed_in_source or 0) < aim.tolerance:
            return lost_labels(lost)
        case "labels" if len(lost) == 1:
            return f"it {loss_in_words(setup, aim)}, and {lost_labels(lost)}"
        case "labels" if setup.labels and setup.labels.is_a_shift:
            return f"it moved the labels' shares by {percent(setup.labels.shift or 0)}"
        case "labels":
            return f"it {loss_in_words(setup, aim)}"
        case "invalid":
            return f"{percent(setup.invalid)} of its answers were not valid"
        case "p95":
            return f"its p95 latency was {figure(setup.latency_p95_s or 0)} s, over {aim.max_p95:g}"
        case "fields":
            return "it does not give every field"
        case "slower":
            return "it was no faster"
        case "undecided" if setup.labels is None:
            return "its speed was not measured on fresh rows"
        case "undecided" if setup.changed is None:
            return "the baseline has not answered its test rows yet"
        case "undecided" if not setup.changed:
            return f"{counted(setup.rows, 'row')} without a change are too few to confirm it"
        case "undecided":
            rows = counted(setup.rows, "row")
            return f"it {loss_in_words(setup, aim)} on {rows}, which is too few to tell"
        case "untried":
            return "its labels were not tested"
    return setup.status


def loss_in_words(setup: TriedSetup, aim: TuneGoal) -> str:
    """Return a clause such as "changed 3% of labels" or "lost 3% in accuracy"."""
    share = "an unknown share" if setup.changed is None else percent(setup.changed)
    text = f"changed {share} of labels"
    if aim.keep == "accuracy":
        text = f"lost {share} in accuracy"
    if setup.changed_in_source and percent(setup.changed_in_source) != share:
        text += f" ({percent(setup.changed_in_source)} {IN_THE_SOURCES_MIX})"
    return text


class Tuning(msgspec.Struct, kw_only=True):
    """The result of a tune."""

    outcome: TuneOutcome
    evidence: Evidence
    decision: Decision | None = None  # None where the baseline was not measured
    facts: TuneFacts
    run: str
    simulated: bool
    findings: list[Finding]
    settings: dict[str, Setting]
    unusable: list[str]
    backend: Backend | None = None  # the winner's
    not_tried: list[Setup]
    has_references: bool  # its panel has reference labels
    stored_rows: int  # of the queue, whose text is in the run's folder
    spent: Spent
    changes: list[ChangedRow]

    @property
    def verdict(self) -> str:
        """Confirmed, baseline or unconfirmed."""
        return self.outcome.verdict


def analyse_tune(run: StoredRun) -> Tuning:
    """Analyse a stored tune: its outcome, findings, costs and recommendation."""
    manifest = run.manifest
    panel = run.panel
    backends = score([run])
    assert manifest.tune and panel
    evidence = evidence_in(manifest, panel, run.variants, run.passes)
    outcome = outcome_of(evidence, manifest.tune)
    chosen = {setup.condition for setup in (outcome.winner, outcome.baseline) if setup}
    findings = [*skipped_findings(manifest.skipped), *simulated_findings(backends)]
    for scored in backends:
        findings += _backend_findings(scored, chosen)
    if any(
        found.code == "replayed_answers" and chosen.intersection(found.conditions)
        for found in findings
    ):
        outcome.verdict = "unconfirmed"
        outcome.winner = outcome.baseline
    shown = [setup for setup in (outcome.baseline, outcome.winner) if setup]
    findings += islice(filter(None, (_one_label_finding(evidence, setup) for setup in shown)), 1)
    by_name = {scored.name: scored for scored in backends}
    for tried in outcome.tried:
        backend = by_name[tried.condition.backend]
        stages = FRESH_STAGES if tried.confirming else ("search",)
        passes = [p for p in backend.conditions[tried.condition] if p.facts.start.stage in stages]
        tried.cost_per_1000 = cost_per_1000(backend.config, passes, tried.valid_per_s)
    result = Tuning(
        outcome=outcome,
        evidence=evidence,
        facts=manifest.tune,
        run=str(run.folder),
        spent=Spent.of(accounts_of(run).values()),
        simulated=any(scored.simulated for scored in backends),
        findings=findings,
        settings=manifest.settings,
        not_tried=[
            setup
            for setup in _not_tried(run, outcome)
            if evidence.can_be_chosen(setup.under(manifest.tune.reference_load or Load(1)))
        ],
        changes=[row for tried in outcome.tried[1:] for row in _changed_rows(run, evidence, tried)],
        stored_rows=run.rows_with_text,
        has_references=bool(panel.references),
        unusable=[
            scored.name
            for scored in backends
            if scored.facts.problems and not scored.passes and not scored.facts.ready
        ],
    )
    if winner := outcome.winner:
        result.backend = manifest.race.backends[winner.condition.backend]
        result.decision = _decision(result, by_name[winner.condition.backend], chosen)
    return result


def _backend_findings(backend: ScoredBackend, chosen: set[Condition]) -> Iterator[Finding]:
    """Yield a backend's findings. Those on rates are only for the `chosen` conditions."""
    yield from reported_findings(backend.name, backend.problems)
    yield from provenance_findings(backend)
    yield from rate_limit_findings(backend)
    yield from stall_findings(backend)
    yield from faulty_answers(backend)
    yield from uncached_rubric(backend)
    for found in rate_findings(backend):
        # Each pass has different rows, so a change in its rate need not be drift.
        if found.code != "drift" and chosen.intersection(found.conditions):
            yield found


def _decision(result: Tuning, backend: ScoredBackend, chosen: set[Condition]) -> Decision:
    """Return the decision to use the tune's winner, which ran on `backend`."""
    winner = result.outcome.winner
    baseline = result.outcome.baseline
    panel = backend.run.panel
    assert winner and baseline and panel and result.backend
    aim = result.facts.aim
    variant = backend.run.variants[winner.condition.variant]
    assert isinstance(variant, TaskVariant)
    decision = Decision(
        condition=winner.condition,
        baseline=baseline.condition,
        reference=baseline.condition,
        confirmed_by=aim.keep if winner.labels else "reference",
        limits=Limits(tolerance=aim.tolerance, max_p95=aim.max_p95),
        fastest_confirmed=winner.condition,
        valid_per_s=winner.valid_per_s if winner.confirming else None,
        caveats=list(_caveats(result, winner, chosen)),
        no_longer_given=variant.paths_missing_from(panel.variant),
        request=measured_request(backend, winner.condition),
        launched=result.backend if result.backend.start else None,
    )
    if result.evidence.is_exact(winner.condition):
        decision.confirmed_by = "construction"
    elif aim.keep == "labels":
        decision.labels = winner.labels
    else:
        decision.accuracy = winner.labels
    return decision


def _caveats(result: Tuning, winner: TriedSetup, chosen: set[Condition]) -> Iterator[Finding]:
    """Yield the reasons to check the winner's labels or its rate before acting on them."""
    if result.verdict == "unconfirmed":
        yield caveat("nothing_confirmed")
    yield from accuracy_caveats(winner.accuracy)
    yield from (found for found in result.findings if found.code == "one_label")
    if result.facts.long_rows and not winner.valid_per_s_ci:
        yield caveat("long_rows")
    else:
        yield from interval_caveats(winner.valid_per_s_ci)
    yield from finding_caveats(result.findings, chosen)


def _changed_rows(run: StoredRun, evidence: Evidence, setup: TriedSetup) -> list[ChangedRow]:
    """List the rows that differ in the trials behind a setup's share of changed labels."""
    condition = setup.condition
    if evidence.is_exact(condition):
        return []
    trials = evidence.of(condition, "confirm") or evidence.trials_for_labels(condition, "search")
    reference, candidate = evidence.tables([*trials, *evidence.of(condition, "panel")])
    candidate = replace(candidate, condition=condition)
    differing = compare(
        reference, candidate, GrowingSample(evidence.aim.tolerance, ALPHA)
    ).differing
    return changed_rows(run, (reference.columns[0], candidate.columns[0]), differing)


def _one_label_finding(evidence: Evidence, setup: TriedSetup) -> Finding | None:
    """Look for a setup that gives one label only: on the panel, or else on the queue's rows."""
    trials = evidence.trials_for_labels(setup.condition, *_PANEL_STAGES)
    if on_the_panel := evidence.accuracy(trials):
        given, truths = zip(*on_the_panel, strict=True)
        if found := one_label(setup.condition, given, truths):
            return found
        if len(set(given)) > 1:
            return None
    answers = (labels for trial in trials for labels in trial.answers.values() if labels)
    return one_label(setup.condition, [next(iter(labels.values())) for labels in answers], ())


def _not_tried(run: StoredRun, outcome: TuneOutcome) -> list[Setup]:
    """List each shape of the first backend, and each other backend, that has no trial."""
    assert run.manifest.tune
    if run.manifest.tune.searched_all:
        return []
    tried = {setup.condition.setup for setup in outcome.tried}
    backends = run.manifest.backends
    usable = [
        name
        for name, facts in backends.items()
        if facts.ready or not any(problem.code == "start_failed" for problem in facts.problems)
    ]
    first = next(iter(backends))
    best_variant = outcome.winner.condition.variant if outcome.winner else DEFAULT_VARIANT
    shapes = [Setup(first, variant) for variant in backends[first].setups or run.variants]
    others = [
        Setup(name, best_variant)
        for name in usable
        if name != first and all(s.backend != name for s in tried)
    ]
    return [setup for setup in [*shapes, *others] if setup not in tried]
