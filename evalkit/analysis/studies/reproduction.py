"""The verdict of a reproduction, against a study or against someone's run."""

from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from evalkit import shipped
from evalkit.analysis.comparison.compare import Verdict
from evalkit.analysis.decide.decision import Limits
from evalkit.analysis.gate.baseline import Baseline
from evalkit.analysis.gate.checks import Rules
from evalkit.analysis.gate.model import Gate
from evalkit.analysis.model import Analysis, StudySummary
from evalkit.analysis.runs import analyse_runs
from evalkit.analysis.studies.claims import Claim, Claims
from evalkit.analysis.studies.published import analyse_study
from evalkit.store.reader import StoredRun
from evalkit.store.study import PROTOCOL_KEYS, Study

ReproductionVerdict = Literal["reproduced", "not_reproduced", "inconclusive"]

VERDICTS: dict[Verdict, ReproductionVerdict] = {
    "pass": "reproduced",
    "fail": "not_reproduced",
    "inconclusive": "inconclusive",
}
_WORST_FIRST: list[ReproductionVerdict] = ["not_reproduced", "inconclusive", "reproduced"]
_LABEL_KINDS = ("validity", "agreement")


class Part(msgspec.Struct, kw_only=True):
    """The verdict on the labels or on the speed, with its evidence."""

    verdict: ReproductionVerdict
    claims: list[Claim] = []
    gate: Gate | None = None  # where the original has labels of its own


class Deviation(NamedTuple):
    """A protocol setting in which the rerun differs from the original."""

    key: str
    original: object
    rerun: object


class Reproduction(msgspec.Struct, kw_only=True):
    """Whether a rerun reproduces a study or a run, and how the two differ."""

    verdict: ReproductionVerdict
    simulated: bool
    original: str
    run: str
    labels: Part | None
    speed: Part | None
    measured: Analysis
    study: StudySummary | None
    same_hardware: bool
    sealed: bool  # the original is a run whose passes have digests
    deviations: list[Deviation]
    stand_in_panel: str | None  # a shipped one, where a study's items are not public
    models_not_rerun: list[str]
    since_the_tune: Gate | None = None  # a tune's winner, against the labels that it gave then

    @property
    def claims(self) -> list[Claim]:
        """The claims on speed, followed by those on labels."""
        return [claim for part in (self.speed, self.labels) if part for claim in part.claims]

    @property
    def gate(self) -> Gate | None:
        """The comparison of labels item by item, where the original is a run on a panel."""
        return self.labels.gate if self.labels else None


def reproduction_of(
    original: Study | StoredRun, rerun: StoredRun, *, tolerance: float, same_hardware: bool
) -> Reproduction:
    """Judge whether `rerun` reproduces the labels and relative speeds of `original`."""
    measured = analyse_runs([rerun], Limits())
    stated = _analyse_original(original)
    claims = Claims(stated, measured, tolerance).all(same_hardware=same_hardware)
    labels = judge([claim for claim in claims if claim.kind in _LABEL_KINDS])
    speed = judge([claim for claim in claims if claim.kind not in _LABEL_KINDS])
    if isinstance(original, StoredRun) and original.panel:
        result = Baseline(original, rerun.manifest.backends).gate(rerun, Rules())
        partial = result.verdict == "pass" and len(result.pairs) < len(stated.conditions)
        labels = Part(verdict="inconclusive" if partial else VERDICTS[result.verdict], gate=result)
    study = original if isinstance(original, Study) else None
    panel = rerun.manifest.race.panel
    not_rerun = (
        {str(row.model) for row in study.rows if row not in study.rerun_rows} if study else ()
    )
    return Reproduction(
        verdict=overall_verdict(labels, speed),
        simulated=measured.simulated or stated.simulated,
        original=original.name,
        run=str(rerun.folder),
        labels=labels,
        speed=speed,
        measured=measured,
        study=stated.study,
        same_hardware=same_hardware,
        sealed=isinstance(original, StoredRun) and original.manifest.sealed,
        deviations=_deviations(original, rerun),
        stand_in_panel=panel if study and panel in shipped.panels() else None,
        models_not_rerun=sorted(not_rerun),
    )


def overall_verdict(*parts: Part | None) -> ReproductionVerdict:
    """Return the worst of the parts' verdicts, or "inconclusive" if there is no part."""
    verdicts = {part.verdict for part in parts if part}
    return next((verdict for verdict in _WORST_FIRST if verdict in verdicts), "inconclusive")


def _analyse_original(original: Study | StoredRun) -> Analysis:
    if isinstance(original, Study):
        return analyse_study(original, Limits(), original.rerun_rows)
    return analyse_runs([original], Limits())


def judge(claims: list[Claim]) -> Part | None:
    """Return the verdict on a group of claims, which is that of its worst, or None if empty."""
    verdicts = {claim.verdict for claim in claims}
    if "fails" in verdicts:
        return Part(verdict="not_reproduced", claims=claims)
    if verdicts - {"holds"}:
        return Part(verdict="inconclusive", claims=claims)
    return Part(verdict="reproduced", claims=claims) if claims else None


def _deviations(original: Study | StoredRun, rerun: StoredRun) -> list[Deviation]:
    """Return the settings of the protocol in which the rerun differs from the original."""
    if isinstance(original, Study):
        protocol = original.protocol()
        if "panel" in protocol:
            protocol["panel"] = Path(protocol["panel"]).name
    else:
        protocol = {key: getattr(original.manifest.race, key) for key in PROTOCOL_KEYS}
        del protocol["panel"]
    every = (
        Deviation(key, was, getattr(rerun.manifest.race, key)) for key, was in protocol.items()
    )
    return [deviation for deviation in every if deviation.original != deviation.rerun]
