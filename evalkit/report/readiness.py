"""The result of `evalkit check` as a document."""

from collections.abc import Iterator
from typing import Any

from evalkit.analysis.findings.finding import by_urgency
from evalkit.analysis.readiness import CheckResult
from evalkit.analysis.words import IN_YOUR_CURRENCY, from_to
from evalkit.report.columns import Column, TextColumn, number, table
from evalkit.report.document import SIMULATED, Document, Opening, Section, points
from evalkit.report.findings import finding_sections
from evalkit.report.views import fields_except, settings_of, view
from evalkit.report.words.spending import spent_sentences
from evalkit.text import counted, duration_range, figure, sentence


def readiness_document(result: CheckResult, *, brief: bool) -> Document:
    """Build the document of a check: the estimates, the findings and the backends."""

    def identity_field(field: str) -> Any:
        return lambda backend: backend.identity and str(getattr(backend.identity, field) or "")

    naming = [TextColumn("backend", lambda backend: backend.name)]
    columns: list[Column] = [
        TextColumn("usable", lambda backend: "yes" if backend.usable else "no"),
        *(TextColumn(field, identity_field(field)) for field in ("engine", "version", "model")),
        *((field, identity_field(field)) for field in ("slots", "context")),
        ("start, s", lambda backend: number(backend.startup_s)),
        ("request, s", lambda backend: number(backend.latency_s)),
    ]
    usable = sum(backend.usable for backend in result.backends)
    lead = points(
        ("Time", [*_time(result)]),
        ("Cost", [*_cost(result), *spent_sentences(result.spent, "This check")]),
        *(("Warning", [sentence(warning)]) for warning in result.warnings),
    )
    headline = f"{usable} of {len(result.backends)} backends can be raced; see the findings"
    return Document(
        title="evalkit check",
        banners=[SIMULATED] if result.simulated else [],
        opening=Opening("Ready to race", "good", lead)
        if result.ok
        else Opening(headline, "unsure", lead),
        sections=[
            *finding_sections(result.findings, brief=False),
            Section("Backends", [table(result.backends, naming, columns)], folded=False),
        ],
    )


def _time(result: CheckResult) -> Iterator[str]:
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


def _cost(result: CheckResult) -> Iterator[str]:
    """Yield what the race should cost, or why that is unknown for a priced backend."""
    if cost := result.estimated_cost:
        yield f"The race should cost {from_to(*map(figure, cost))} in all, {IN_YOUR_CURRENCY}."
    elif unknown := [
        b.name for b in result.backends if b.priced and b.usable and not b.estimated_cost
    ]:
        cause = f"{unknown[0]} counted no tokens" if result.estimated_s else "it needs the duration"
        yield f"No estimate of its cost: {cause}."


def readiness_json(result: CheckResult) -> Any:
    """Return a check as the data that `--json` prints."""
    keys = fields_except(result, "spent") | fields_except(result.spent)
    return view(keys | {"findings": by_urgency(result.findings)}, settings_of(result.backends))
