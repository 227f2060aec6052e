"""The gate, a reproduction and the preflight, as documents."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from evalkit.analysis.gate.checks import LabelCheck
from evalkit.analysis.gate.model import Change, Gate, Pair
from evalkit.analysis.readiness import Readiness
from evalkit.analysis.studies.reproduction import Reproduction
from evalkit.report.document import (
    SIMULATED,
    Document,
    Entry,
    Paragraph,
    Section,
    Tone,
    at_most,
    number,
    share,
    table,
)
from evalkit.report.tables import Column, load_columns
from evalkit.report.words import gate as gate_words
from evalkit.report.words import reproduction as words
from evalkit.text import counted, duration_range, figure, one_line, sentence

_TONES: dict[str, Tone] = {
    "pass": "good",
    "reproduced": "good",
    "fail": "bad",
    "not_reproduced": "bad",
    "inconclusive": "unsure",
}


class _Row(NamedTuple):
    pair: Pair
    field: str
    check: LabelCheck


def gate_document(gate: Gate, *, brief: bool) -> Document:
    return Document(
        title="evalkit gate",
        headline=f"Gate: {gate.verdict}",
        tone=_TONES[gate.verdict],
        banners=[SIMULATED] if gate.simulated else [],
        lead=[gate_words.reason(gate), *gate_words.notes(gate)],
        findings=gate.findings,
        sections=list(_gate_sections(gate, brief)),
    )


def _gate_sections(gate: Gate, brief: bool) -> Iterator[Section]:
    def noise(check: LabelCheck) -> str | None:
        sides = [share(check.baseline_noise), share(check.candidate_noise)]
        return " → ".join(side or "?" for side in sides) if any(sides) else None

    rows = [_Row(pair, *field) for pair in gate.pairs for field in pair.fields.items()]
    columns: list[Column] = [
        ("backend", lambda r: str(r.pair.candidate.setup)),
        *load_columns(lambda r: r.pair.candidate),
        ("field", lambda r: r.field if len(rows) > len(gate.pairs) else None),
        ("labels", lambda r: r.check.verdict),
        ("change", lambda r: share(r.check.effect)),
        ("at most", lambda r: share(r.check.upper_bound)),
        ("in source", lambda r: share(r.check.effect_in_source)),
        ("p", lambda r: r.check.p_value and f"{r.check.p_value:.2g}"),
        ("own noise", lambda r: noise(r.check)),
        (
            "valid",
            lambda r: f"{share(r.pair.validity.baseline)} → {share(r.pair.validity.candidate)}",
        ),
        (
            "speed",
            lambda r: (
                r.pair.speed and f"{number(r.pair.speed.ratio) or '?'} {r.pair.speed.verdict}"
            ),
        ),
    ]
    if rows:
        yield Section(
            "Conditions", [table(rows, columns, text_columns=("backend", "field", "labels"))]
        )
    differences = list(map(gate_words.difference, gate.differences))
    differences = differences or ["Nothing that the servers or the tasks report."]
    if not gate.against_references:
        yield Section("What differs", [Paragraph(one) for one in differences])
    if gate.changes:
        entries = [_change(change, 80 if brief else 400) for change in gate.changes]
        title = f"Changed items ({len(gate.changed):,})"
        yield Section(title, at_most(entries, 20 if brief else 100))


def _change(change: Change, width: int) -> Entry:
    def side(name: str, labels: list[str], rationale: str | None) -> str:
        shown = labels[0] if len(set(labels)) == 1 else ", ".join(labels)
        return f"{name}: {shown}" + (f" “{one_line(rationale, width)}”" if rationale else "")

    return Entry(
        f"{change.id}, {change.field}, {change.condition}",
        [
            one_line(change.text, width),
            side("before", change.before, change.before_rationale),
            side("after", change.after, change.after_rationale),
        ],
    )


def reproduction_document(result: Reproduction, *, brief: bool) -> Document:
    columns: list[Column] = [
        ("claim", lambda c: c.kind),
        ("about", words.subject),
        ("published" if result.study else "original", lambda c: words.shown(c, c.published)),
        ("measured", lambda c: words.shown(c, c.measured)),
        ("verdict", lambda c: c.verdict.replace("_", " ")),
    ]
    sections = []
    if result.claims:
        rows = table(result.claims, columns, text_columns=("claim", "about", "verdict"))
        sections.append(Section("Claims", [rows]))
    if result.gate:
        sections += _gate_sections(result.gate, brief)
    parts = [(name, p, words.part_reason(p)) for name, p in words.parts(result).items()]
    lead = [f"{name}: {p.verdict.replace('_', ' ')}. {reason}" for name, p, reason in parts]
    banners = [f"Published figures: {result.study.credit}"] if result.study else []
    headline = f"{result.verdict.replace('_', ' ').capitalize()}: {result.original}"
    if result.simulated:
        banners.insert(0, f"{SIMULATED} This tests the instrument and reproduces nothing.")
        outcome = {"reproduced": "matches", "not_reproduced": "does not match"}
        headline = f"The simulation {outcome.get(result.verdict, 'may match')} {result.original}"
        lead = [f"{name}: {reason}" for name, _, reason in parts]
    return Document(
        title=f"evalkit reproduce: {result.original}",
        headline=headline,
        tone=_TONES[result.verdict],
        banners=banners,
        lead=[
            *(lead or [words.reason(result)]),
            *words.notes(result),
            f"The new run is in {result.run}.",
        ],
        findings=result.findings,
        sections=sections,
    )


def readiness_document(result: Readiness, *, brief: bool) -> Document:
    def known(field: str) -> Any:
        return lambda one: one.identity and str(getattr(one.identity, field) or "")

    columns: list[Column] = [
        ("backend", lambda b: b.name),
        ("usable", lambda b: "yes" if b.usable else "no"),
        *((field, known(field)) for field in ("engine", "version", "model", "slots", "context")),
        ("start s", lambda b: number(b.startup_s)),
        ("request s", lambda b: number(b.latency_s)),
    ]
    usable = sum(one.usable for one in result.backends)
    lead = [f"Warning: {sentence(warning)}" for warning in result.warnings]
    if result.estimated_s:
        size = f"{counted(result.conditions or 0, 'condition')} in "
        size += counted(result.passes or 0, "pass")
        lead.insert(
            0, f"The race has {size}, and should take {duration_range(*result.estimated_s)}."
        )
    elif untimed := [one.name for one in result.backends if one.usable and one.latency_s is None]:
        lead.insert(0, f"No estimate of the race's duration: no item was timed on {untimed[0]}.")
    elif usable:
        lead.insert(0, "No estimate of the race's duration: its levels are yet to be searched for.")
    if cost := result.estimated_cost:
        amount = " to ".join(dict.fromkeys(map(figure, cost)))
        lead.insert(1, f"It should cost {amount}, filler included, in the currency of your prices.")
    elif unknown := [
        one.name for one in result.backends if one.priced and one.usable and not one.estimated_cost
    ]:
        cause = f"{unknown[0]} counted no tokens" if result.estimated_s else "it needs the duration"
        lead.insert(1, f"No estimate of its cost: {cause}.")
    text_columns = ("backend", "usable", "engine", "version", "model")
    return Document(
        title="evalkit check",
        headline="Ready to race"
        if result.ok
        else f"{usable} of {len(result.backends)} backends can be raced; see the findings",
        tone="good" if result.ok else "unsure",
        banners=[SIMULATED] if result.simulated else [],
        lead=lead,
        findings=result.findings,
        sections=[
            Section("Backends", [table(result.backends, columns, text_columns=text_columns)])
        ],
    )
