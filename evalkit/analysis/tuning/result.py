"""The result of a tune, computed from its run folder."""

from dataclasses import replace
from itertools import islice

import msgspec

from evalkit.analysis.comparison.changed_rows import ChangedRow, changed_rows
from evalkit.analysis.comparison.compare import ALPHA, compare
from evalkit.analysis.comparison.growing_sample import GrowingSample
from evalkit.analysis.decide.caveats import (
    accuracy_caveats,
    caveat,
    finding_caveats,
    interval_caveats,
)
from evalkit.analysis.decide.decision import Decision, Limits
from evalkit.analysis.figures.costs import accounts_of, cost_per_1000
from evalkit.analysis.findings.answers import faulty_answers
from evalkit.analysis.findings.cache import uncached_rubric
from evalkit.analysis.findings.delivery import stalls, throttling
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.given_labels import one_label
from evalkit.analysis.findings.provenance import provenance_findings
from evalkit.analysis.findings.rates import rate_findings
from evalkit.analysis.findings.run import reported, simulated, skipped
from evalkit.analysis.measured_request import measured_request
from evalkit.analysis.scoring.backends import score
from evalkit.analysis.tuning.evidence import Evidence
from evalkit.analysis.tuning.status import FRESH_STAGES
from evalkit.analysis.tuning.stored import evidence_in
from evalkit.analysis.tuning.verdict import (
    ON_THE_PANEL,
    TriedSetup,
    TuneOutcome,
    outcome_of,
)
from evalkit.store.conditions import Setup
from evalkit.store.costs import Spent
from evalkit.store.race import Backend, Setting
from evalkit.store.reader import StoredRun
from evalkit.store.tuning import TuneFacts
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant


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


def tuning_of(run: StoredRun) -> Tuning:
    """Analyse a stored tune: its outcome, findings, costs and recommendation."""
    manifest = run.manifest
    panel = run.panel
    backends = score([run])
    assert manifest.tune and panel
    evidence = evidence_in(manifest, panel, run.variants, run.passes)
    outcome = outcome_of(evidence, manifest.tune)
    findings = [*skipped(manifest.skipped), *simulated(backends)]
    chosen = {setup.condition for setup in (outcome.winner, outcome.baseline) if setup}
    for scored in backends:
        findings += [*reported(scored.name, scored.problems), *provenance_findings(scored)]
        findings += [*throttling(scored), *stalls(scored)]
        findings += [*faulty_answers(scored), *uncached_rubric(scored)]
        # Each pass has other rows, so that its rate may differ for their sake.
        about_rates = (found for found in rate_findings(scored) if found.code != "drift")
        findings += [found for found in about_rates if chosen.intersection(found.conditions)]
    if any(
        found.code == "replayed_answers" and chosen.intersection(found.conditions)
        for found in findings
    ):
        outcome.verdict = "unconfirmed"
        outcome.winner = outcome.baseline
    shown = [setup for setup in (outcome.baseline, outcome.winner) if setup]
    findings += islice(filter(None, (_one_label(evidence, setup) for setup in shown)), 1)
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
        not_tried=[] if manifest.tune.searched_all else _not_tried(run, outcome),
        changes=[row for tried in outcome.tried[1:] for row in _changed_rows(run, evidence, tried)],
        stored_rows=run.rows_with_text,
        has_references=bool(panel.references),
        unusable=[
            scored.name
            for scored in backends
            if scored.facts.problems and not scored.passes and not scored.facts.ready
        ],
    )
    if (winner := outcome.winner) and outcome.baseline:
        condition = winner.condition
        aim = manifest.tune.aim
        variant = run.variants[condition.variant]
        assert isinstance(variant, TaskVariant)
        has_long_rows = manifest.tune.long_rows and not winner.valid_per_s_ci
        result.backend = manifest.race.backends[condition.backend]
        result.decision = Decision(
            condition=condition,
            baseline=outcome.baseline.condition,
            reference=outcome.baseline.condition,
            confirmed_by=aim.keep if winner.labels else "reference",
            labels=winner.labels if aim.keep == "labels" else None,
            accuracy=winner.labels if aim.keep == "accuracy" else None,
            limits=Limits(tolerance=aim.tolerance, max_p95=aim.max_p95),
            fastest_confirmed=condition,
            valid_per_s=winner.valid_per_s if winner.confirming else None,
            caveats=[
                *([caveat("nothing_confirmed")] if outcome.verdict == "unconfirmed" else []),
                *accuracy_caveats(winner.accuracy),
                *(found for found in findings if found.code == "one_label"),
                *(
                    [caveat("long_rows")]
                    if has_long_rows
                    else interval_caveats(winner.valid_per_s_ci)
                ),
                *finding_caveats(findings, chosen),
            ],
            no_longer_given=variant.paths_missing_from(panel.variant),
            request=measured_request(by_name[condition.backend], condition),
            launched=result.backend if result.backend.start else None,
        )
    return result


def _changed_rows(run: StoredRun, evidence: Evidence, setup: TriedSetup) -> list[ChangedRow]:
    """List the rows that differ in the trials behind a setup's share of changed labels."""
    condition = setup.condition
    trials = evidence.of(condition, "confirm") or evidence.alike(condition, "search")
    reference, candidate = evidence.tables([*trials, *evidence.of(condition, "panel")])
    candidate = replace(candidate, condition=condition)
    differing = compare(
        reference, candidate, GrowingSample(evidence.aim.tolerance, ALPHA)
    ).differing
    return changed_rows(run, (reference.columns[0], candidate.columns[0]), differing)


def _one_label(evidence: Evidence, setup: TriedSetup) -> Finding | None:
    """Look for a setup that gives one label only: on the panel, or else on the queue's rows."""
    trials = evidence.alike(setup.condition, *ON_THE_PANEL)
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
    tried = {setup.condition.setup for setup in outcome.tried}
    backends = run.manifest.backends
    usable = [
        name
        for name, facts in backends.items()
        if facts.ready or not any(problem.code == "start_failed" for problem in facts.problems)
    ]
    first = next(iter(backends))
    lead = outcome.winner.condition.variant if outcome.winner else DEFAULT_VARIANT
    shapes = [Setup(first, variant) for variant in backends[first].setups or run.variants]
    others = [
        Setup(name, lead)
        for name in usable
        if name != first and all(s.backend != name for s in tried)
    ]
    return [setup for setup in [*shapes, *others] if setup not in tried]
