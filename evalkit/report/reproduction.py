"""A reproduction as a document."""

from collections.abc import Iterator
from typing import Any

from evalkit.analysis.findings.finding import by_urgency
from evalkit.analysis.studies.claims import Claim
from evalkit.analysis.studies.reproduction import Part, Reproduction
from evalkit.report.columns import Column, TextColumn, verdict_table
from evalkit.report.document import SIMULATED, Bullets, Document, Section, Tone
from evalkit.report.findings import finding_sections
from evalkit.report.gate import gate_json, gate_sections
from evalkit.report.views import Keys, fields_except, view
from evalkit.report.words import reproduction as words


def reproduction_document(result: Reproduction, *, brief: bool) -> Document:
    """Build the document of a reproduction."""
    banners = []
    if result.simulated:
        banners.append(f"{SIMULATED} This tests the instrument and reproduces nothing.")
    if result.study:
        banners.append(f"Published figures: {result.study.credit}")
    opening = words.reproduction_opening(result)
    return Document(
        title=f"evalkit reproduce: {result.original}",
        banners=banners,
        opening=opening,
        sections=[*_sections(result, brief), *opening.detail_sections()],
        last_line="--full gives every claim and finding." if brief else None,
    )


def _sections(result: Reproduction, brief: bool) -> Iterator[Section]:
    """Yield the findings, the table of claims, and the gate's sections if there is a gate."""
    yield from finding_sections(result.measured.findings, (), brief=brief)
    columns: list[Column] = [
        TextColumn("claim", lambda c: words.CLAIMS.get(c.kind, c.kind)),
        ("published" if result.study else "original", lambda c: words.shown(c, c.published)),
        ("measured", lambda c: words.shown(c, c.measured)),
    ]
    if claims := [claim for claim in result.claims if not brief or claim.verdict != "holds"]:
        rows = verdict_table(claims, [TextColumn("about", words.subject)], _verdict, columns)
        title = "Claims that failed or were not measured" if brief else "Claims"
        yield Section(title, [rows], folded=False)
    if result.gate:
        yield from gate_sections(result.gate, brief)
    if result.since_the_tune and (changes := result.since_the_tune.differences):
        yield Section("What differs from the tune", [Bullets([*map(str, changes)])], folded=False)


def _verdict(claim: Claim) -> tuple[str, Tone]:
    tones: dict[str, Tone] = {"holds": "good", "fails": "bad"}
    return claim.verdict.replace("_", " "), tones.get(claim.verdict, "unsure")


def reproduction_json(result: Reproduction) -> Any:
    """Return a reproduction as the data that `--json` prints."""

    def part_keys(part: Part | None) -> Keys | None:
        return {"verdict": part.verdict, "reason": words.part_reason(part)} if part else None

    keys = {
        "verdict": result.verdict,
        "reason": words.reason(result),
        **fields_except(
            result,
            "measured",
            "same_hardware",
            "sealed",
            "deviations",
            "stand_in_panel",
            "models_not_rerun",
        ),
        "claims": [
            {"kind": claim.kind, "subject": words.subject(claim)} | fields_except(claim, "about")
            for claim in result.claims
        ],
        "notes": list(words.notes(result)),
        "findings": by_urgency(result.measured.findings),
        "labels": part_keys(result.labels),
        "speed": part_keys(result.speed),
        "gate": result.gate and gate_json(result.gate),
        "since_the_tune": result.since_the_tune and gate_json(result.since_the_tune),
    }
    return view(keys)
