"""The result of `evalkit check`."""

import msgspec

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.run import reported, skipped
from evalkit.analysis.stats.intervals import Interval
from evalkit.store.costs import Spent
from evalkit.store.manifest import HARMLESS_CODES, Identity, Manifest, SetupFacts, StoredFinding
from evalkit.store.race import Setting
from evalkit.task.variant import DEFAULT_VARIANT


class CheckedBackend(msgspec.Struct, kw_only=True):
    """What the check learned about one backend."""

    name: str
    usable: bool
    setting: Setting | None
    identity: Identity | None
    latency_s: float | None
    startup_s: float | None
    priced: bool
    estimated_cost: Interval | None


class CheckResult(msgspec.Struct, kw_only=True):
    """Whether a race can run, with estimates of its time and cost."""

    ok: bool  # every backend is usable, and nothing was found
    simulated: bool
    estimated_s: Interval | None
    estimated_cost: Interval | None  # of the priced backends together
    conditions: int | None  # None where levels are yet to be searched for
    passes: int | None
    backends: list[CheckedBackend]
    findings: list[Finding]
    warnings: list[str]
    spent: Spent  # by the check itself


def _gives_no_answers(problem: StoredFinding) -> bool:
    """Return whether a finding says that a whole backend, not one variant, answers nothing."""
    return problem.code == "empty_answers" and problem.variant is None


def check_result_of(
    manifest: Manifest,
    estimate: Interval | None,
    costs: dict[str, Interval | None],
    warnings: list[str],
    spent: Spent,
) -> CheckResult:
    """Build the result of a check from the manifest that its preflight wrote."""
    backends = manifest.backends
    findings = [
        found for name, facts in backends.items() for found in reported(name, facts.problems)
    ]
    findings += skipped(manifest.skipped)
    searched = any(map(manifest.race.is_searched, backends))
    known = [cost for cost in costs.values() if cost]
    return CheckResult(
        estimated_cost=(sum(cost[0] for cost in known), sum(cost[1] for cost in known))
        if known and len(known) == len(costs)
        else None,
        ok=all(finding.code in HARMLESS_CODES for finding in findings),
        conditions=None if searched else len(manifest.conditions),
        passes=None if searched else len(manifest.conditions) * manifest.race.repeats,
        simulated=any(facts.identity and facts.identity.simulated for facts in backends.values()),
        estimated_s=estimate if any(facts.ready for facts in backends.values()) else None,
        backends=[
            CheckedBackend(
                name=name,
                usable=facts.ready and not any(map(_gives_no_answers, facts.problems)),
                setting=manifest.settings.get(name),
                identity=facts.identity,
                latency_s=facts.setups.get(DEFAULT_VARIANT, SetupFacts()).latency_s,
                priced=manifest.race.backends[name].priced,
                estimated_cost=costs.get(name),
                startup_s=max(facts.startups_s, default=None),
            )
            for name, facts in backends.items()
        ],
        findings=findings,
        warnings=warnings,
        spent=spent,
    )
