"""The verdict of a reproduction, against a study or against someone's run."""

from pathlib import Path
from typing import Literal

import msgspec

from evalkit import shipped
from evalkit.analysis.decide.recommendation import Limits
from evalkit.analysis.gate.checks import GateVerdict, Rules, worst
from evalkit.analysis.gate.verdict import Gate, gate
from evalkit.analysis.model import Analysis, Finding, StudySummary
from evalkit.analysis.runs import analyse_runs
from evalkit.analysis.studies.claims import Claim, Claims
from evalkit.analysis.studies.published import analyse_study
from evalkit.record.reader import StoredRun
from evalkit.record.study import PROTOCOL_KEYS, Study
from evalkit.text import counted

ReproductionVerdict = Literal["reproduced", "not_reproduced", "inconclusive"]

_VERDICTS: dict[GateVerdict, ReproductionVerdict] = {
    "pass": "reproduced",
    "fail": "not_reproduced",
    "inconclusive": "inconclusive",
}
_LABEL_KINDS = ("validity", "agreement")


class Part(msgspec.Struct, kw_only=True):
    verdict: ReproductionVerdict
    reason: str


class Reproduction(msgspec.Struct, kw_only=True):
    verdict: ReproductionVerdict
    reason: str
    simulated: bool
    original: str
    run: str
    labels: Part | None
    speed: Part | None
    claims: list[Claim]
    notes: list[str]
    findings: list[Finding]
    study: StudySummary | None = None
    gate: Gate | None = None


def reproduction_of(
    original: Study | StoredRun, rerun: StoredRun, *, tolerance: float, same_hardware: bool
) -> Reproduction:
    measured = analyse_runs([rerun], Limits())
    stated, labels_gate = _stated(original), None
    claims = Claims(stated, measured, tolerance).all(same_hardware=same_hardware)
    labels = _judge([claim for claim in claims if claim.kind in _LABEL_KINDS])
    speed_claims = [claim for claim in claims if claim.kind not in _LABEL_KINDS]
    speed = _judge(speed_claims)
    if isinstance(original, StoredRun) and original.panel:
        claims, labels_gate = speed_claims, gate(original, rerun, Rules())
        labels = labels_gate.verdict, labels_gate.reason
        if labels[0] == "pass" and len(labels_gate.pairs) < len(stated.conditions):
            labels = "inconclusive", "Labels hold where measured, but some conditions were not."
    parts = {name: part for name, part in (("Labels", labels), ("Speed", speed)) if part}
    return Reproduction(
        verdict=_VERDICTS[worst(v for v, _ in parts.values()) if parts else "inconclusive"],
        reason=" ".join(f"{name}: {reason}" for name, (_, reason) in parts.items())
        or "There is no claim to check.",
        simulated=measured.simulated or stated.simulated,
        original=original.name,
        run=str(rerun.folder),
        labels=labels and Part(verdict=_VERDICTS[labels[0]], reason=labels[1]),
        speed=speed and Part(verdict=_VERDICTS[speed[0]], reason=speed[1]),
        claims=claims,
        notes=_notes(original, rerun, same_hardware, has_speed=speed is not None),
        findings=measured.findings,
        study=stated.study,
        gate=labels_gate,
    )


def _stated(original: Study | StoredRun) -> Analysis:
    if isinstance(original, Study):
        return analyse_study(original, Limits(), original.rerun_rows)
    return analyse_runs([original], Limits())


def _judge(claims: list[Claim]) -> tuple[GateVerdict, str] | None:
    if not claims:
        return None
    verdicts = [claim.verdict for claim in claims]
    failed, unmeasured = verdicts.count("fails"), verdicts.count("not_measured")
    reason = f"{verdicts.count('holds')} of {counted(len(claims), 'claim')} held"
    reason += f", {failed} failed" if failed else ""
    reason += f", {unmeasured} could not be measured" if unmeasured else ""
    return "fail" if failed else "inconclusive" if unmeasured else "pass", reason + "."


def _notes(
    original: Study | StoredRun, rerun: StoredRun, same_hardware: bool, *, has_speed: bool
) -> list[str]:
    race = rerun.manifest.race
    notes = []
    if isinstance(original, Study):
        protocol = original.protocol()
        if race.panel in shipped.panels():
            notes.append(
                f"The study's items are not public: the shipped panel {race.panel} stands in for "
                "the original."
            )
        if others := {row.model for row in original.rows if row not in original.rerun_rows}:
            notes.append(f"Figures for {', '.join(sorted(map(str, others)))} are not rerun.")
        if "panel" in protocol:
            protocol["panel"] = Path(protocol["panel"]).name
    else:
        protocol = {key: getattr(original.manifest.race, key) for key in PROTOCOL_KEYS}
        del protocol["panel"]
        notes.append("The original's digests match its panel, and its answers were scored again.")
    notes += [
        f"Unlike the original, {key} was {getattr(race, key)}, not {value}."
        for key, value in protocol.items()
        if getattr(race, key) != value
    ]
    if not same_hardware:
        compared = (
            "Only ratios were" if has_speed else "One condition has no ratio, so speed was not"
        )
        notes.append(f"{compared} compared; --same-hardware also compares absolute rates.")
    return notes
