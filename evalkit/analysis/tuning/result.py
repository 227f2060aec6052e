"""The result of a tune, computed from its run folder."""

import msgspec

from evalkit.analysis.decide.caveats import finding_caveats, interval_caveats
from evalkit.analysis.decide.decision import Caveat, Decision, Limits
from evalkit.analysis.figures.costs import cost_per_1000
from evalkit.analysis.findings.delivery import stalls, throttling
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.provenance import Replayed, provenance_findings
from evalkit.analysis.findings.rates import Drift, rate_findings
from evalkit.analysis.findings.run import Simulated, Skipped, reported
from evalkit.analysis.measured_request import measured_request
from evalkit.analysis.scoring.backends import score
from evalkit.analysis.tuning.stored import evidence_in
from evalkit.analysis.tuning.verdict import TuneOutcome, label_evidence, outcome_of
from evalkit.store.race import Backend, Setting
from evalkit.store.reader import StoredRun
from evalkit.store.tuning import TuneFacts
from evalkit.task.variant import TaskVariant


class Tuning(msgspec.Struct, kw_only=True):
    """The result of a tune."""

    outcome: TuneOutcome
    decision: Decision | None = None  # None where the baseline was not measured
    facts: TuneFacts
    run: str
    simulated: bool
    findings: list[Finding]
    settings: dict[str, Setting]
    unusable: list[str]
    backend: Backend | None = None  # the winner's
    queue_name: str | None = None

    @property
    def verdict(self) -> str:
        """Confirmed, baseline or unconfirmed."""
        return self.outcome.verdict


def tuning_of(run: StoredRun) -> Tuning:
    """Analyse a stored tune: its outcome, findings, costs and recommendation."""
    manifest, panel, backends = run.manifest, run.panel, score([run])
    assert manifest.tune and panel
    evidence = evidence_in(manifest, panel, run.variants, run.passes)
    outcome = outcome_of(evidence, manifest.tune, len(panel.items) - manifest.tune.search_rows)
    findings: list[Finding] = [
        Skipped(variant=name, reason=why) for name, why in manifest.skipped.items()
    ]
    if simulated := [scored.name for scored in backends if scored.simulated]:
        findings.append(Simulated(backends=simulated))
    chosen = {setup.condition for setup in (outcome.winner, outcome.baseline) if setup}
    for scored in backends:
        findings += [*reported(scored.name, scored.facts.problems), *provenance_findings(scored)]
        findings += [*throttling(scored), *stalls(scored)]
        # Each pass has other rows, so that its rate may differ for their sake.
        about_rates = (found for found in rate_findings(scored) if not isinstance(found, Drift))
        findings += [found for found in about_rates if chosen.intersection(found.conditions)]
    if any(
        isinstance(found, Replayed) and chosen.intersection(found.conditions) for found in findings
    ):
        outcome.verdict, outcome.winner = "unconfirmed", outcome.baseline
    by_name = {scored.name: scored for scored in backends}
    for tried in outcome.tried:
        backend = by_name[tried.condition.backend]
        stage = "confirm" if tried.confirming else "search"
        passes = [p for p in backend.conditions[tried.condition] if p.facts.start.stage == stage]
        tried.cost_per_1000 = cost_per_1000(backend.config, passes, tried.valid_per_s)
    result = Tuning(
        outcome=outcome,
        facts=manifest.tune,
        run=str(run.folder),
        simulated=bool(simulated),
        findings=findings,
        settings=manifest.settings,
        queue_name=panel.origin.source if manifest.tune.queue_rows else None,
        unusable=[
            scored.name
            for scored in backends
            if scored.facts.problems and not scored.passes and not scored.facts.ready
        ],
    )
    if (winner := outcome.winner) and outcome.baseline:
        condition, aim = winner.condition, manifest.tune.aim
        variant = run.variants[condition.variant]
        assert isinstance(variant, TaskVariant)
        result.backend = manifest.race.backends[condition.backend]
        result.decision = Decision(
            condition=condition,
            labels=label_evidence(evidence, winner, outcome.baseline),
            limits=Limits(tolerance=aim.tolerance, max_p95=aim.max_p95),
            fastest_confirmed=condition,
            valid_per_s=winner.valid_per_s if winner.confirming else None,
            caveats=[
                *([Caveat("nothing_confirmed")] if outcome.verdict == "unconfirmed" else []),
                *interval_caveats(winner.valid_per_s_ci),
                *finding_caveats(findings, chosen),
            ],
            no_longer_given=variant.paths_missing_from(panel.variant),
            request=measured_request(by_name[condition.backend], condition),
            launched=result.backend if result.backend.start else None,
        )
    return result
