"""The result of `evalkit check`, as a record, a document and JSON."""

from collections.abc import Iterator
from typing import Any

import msgspec

from evalkit.analysis.finding import Finding, by_urgency
from evalkit.analysis.findings.measurement import reported_findings, skipped_findings
from evalkit.analysis.statistics import Interval
from evalkit.analysis.words import IN_YOUR_CURRENCY, from_to
from evalkit.render.document import (
    SIMULATED,
    Document,
    Opening,
    Section,
    TableColumn,
    TextColumn,
    number,
    points,
    table,
)
from evalkit.render.json import fields_except, view
from evalkit.render.sections import finding_sections, spent_sentences
from evalkit.store.costs import Spent
from evalkit.store.manifest import HARMLESS_CODES, Identity, Manifest, SetupFacts, StoredFinding
from evalkit.store.race import Setting
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.text import counted, duration_range, figure, sentence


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
        found
        for name, facts in backends.items()
        for found in reported_findings(name, facts.problems)
    ]
    findings += skipped_findings(manifest.skipped)
    conditions = passes = None
    if not any(map(manifest.race.is_searched, backends)):
        conditions = len(manifest.conditions)
        passes = conditions * manifest.race.repeats
    total_cost = None
    known = [cost for cost in costs.values() if cost]
    if known and len(known) == len(costs):
        total_cost = sum(low for low, _ in known), sum(high for _, high in known)
    return CheckResult(
        estimated_cost=total_cost,
        ok=all(finding.code in HARMLESS_CODES for finding in findings),
        conditions=conditions,
        passes=passes,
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


def check_document(result: CheckResult, *, brief: bool) -> Document:
    """Build the document of a check: the estimates, the findings and the backends."""

    def identity_field(field: str) -> Any:
        return lambda backend: backend.identity and str(getattr(backend.identity, field) or "")

    naming = [TextColumn("backend", lambda backend: backend.name)]
    columns: list[TableColumn] = [
        TextColumn("usable", lambda backend: "yes" if backend.usable else "no"),
        *(TextColumn(field, identity_field(field)) for field in ("engine", "version", "model")),
        *((field, identity_field(field)) for field in ("slots", "context")),
        ("start, s", lambda backend: number(backend.startup_s)),
        ("request, s", lambda backend: number(backend.latency_s)),
    ]
    usable = sum(backend.usable for backend in result.backends)
    lead = points(
        ("Time", [*_estimated_time(result)]),
        ("Cost", [*_estimated_cost(result), *spent_sentences(result.spent, "This check")]),
        *(("Warning", [sentence(warning)]) for warning in result.warnings),
    )
    if result.ok:
        opening = Opening("Ready to race", "good", lead)
    else:
        headline = f"{usable} of {len(result.backends)} backends can be raced; see the findings"
        opening = Opening(headline, "unsure", lead)
    return Document(
        title="evalkit check",
        banners=[SIMULATED] if result.simulated else [],
        opening=opening,
        sections=[
            *finding_sections(result.findings, brief=False),
            Section("Backends", [table(result.backends, naming, columns)], folded=False),
        ],
    )


def _estimated_time(result: CheckResult) -> Iterator[str]:
    """Yield how long the race should take, or why that is unknown."""
    usable = [backend for backend in result.backends if backend.usable]
    if result.estimated_s:
        size = (
            f"{counted(result.conditions or 0, 'setup')} in {counted(result.passes or 0, 'pass')}"
        )
        yield f"The race measures {size}, and should take {duration_range(*result.estimated_s)}."
    elif untimed := [backend.name for backend in usable if backend.latency_s is None]:
        yield f"No estimate of the race's duration: no item was timed on {untimed[0]}."
    elif usable:
        yield "No estimate of the race's duration: it depends on what `auto` finds."


def _estimated_cost(result: CheckResult) -> Iterator[str]:
    """Yield what the race should cost, or why that is unknown for a priced backend."""
    if cost := result.estimated_cost:
        yield f"The race should cost {from_to(*map(figure, cost))} in all, {IN_YOUR_CURRENCY}."
    elif unknown := [
        b.name for b in result.backends if b.priced and b.usable and not b.estimated_cost
    ]:
        if result.estimated_s:
            yield f"No estimate of its cost: {unknown[0]} counted no tokens."
        else:
            yield "No estimate of its cost: it needs the duration."


def check_json(result: CheckResult) -> Any:
    """Return a check as the data that `--json` prints."""
    keys = fields_except(result, "spent") | fields_except(result.spent)
    settings = {backend.name: backend.setting for backend in result.backends if backend.setting}
    return view(keys | {"findings": by_urgency(result.findings)}, settings)
