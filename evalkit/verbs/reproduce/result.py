"""Judge whether a rerun reproduces a study, a race or a tune.

Each kind of original has its own evidence on labels and on speed. `_build_reproduction` turns those
two parts into the verdict.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from evalkit.analysis.backends import ScoredBackend, score
from evalkit.analysis.compare import Verdict, compare
from evalkit.analysis.decision import Analysis, Limits, StudySummary
from evalkit.analysis.fixed_sample import FixedSample
from evalkit.analysis.scoring import normalised_model
from evalkit.analysis.statistics import mean_rate
from evalkit.files import shipped_panels
from evalkit.store.race import Condition
from evalkit.store.reader import StoredRun
from evalkit.store.study import PROTOCOL_KEYS, Study
from evalkit.verbs.decode.result import analyse_any
from evalkit.verbs.gate.result import Gate, Rules, doubts_on_backend
from evalkit.verbs.gate.sides import Side
from evalkit.verbs.gate.steps import Baseline, build_gate, is_unfinished
from evalkit.verbs.reproduce.claims import (
    UNNAMED_MODEL,
    Claim,
    Claims,
    Subject,
    analyse_study,
    claim_of,
    study_summary,
)
from evalkit.verbs.reproduce.counts import exact_claims, share_claims
from evalkit.verbs.tune.evidence import baseline_trials, fresh_trials
from evalkit.verbs.tune.result import TriedSetup, Tuning, analyse_tune

ReproductionVerdict = Literal["reproduced", "not_reproduced", "inconclusive"]

_GATE_VERDICTS: dict[Verdict, ReproductionVerdict] = {
    "pass": "reproduced",
    "fail": "not_reproduced",
    "inconclusive": "inconclusive",
}
_WORST_FIRST: list[ReproductionVerdict] = ["not_reproduced", "inconclusive", "reproduced"]
_LABEL_KINDS = ("validity", "agreement")
_TUNE_PROTOCOL_KEYS = ("method", "cache")  # the only ones that a tune shares with its rerun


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
    table: Part | None = None  # a study's counts, against the answers that it published
    measured: Analysis
    study: StudySummary | None = None
    same_hardware: bool
    sealed: bool  # the original is a run whose passes have digests
    deviations: list[Deviation]
    stand_in_panel: str | None = None  # a shipped one, where a study's items are not public
    other_models: list[Deviation] = []  # by backend, where the names are not the original's
    models_not_rerun: list[str] = []
    since_the_tune: Gate | None = None  # a tune's winner, against the labels that it gave then

    @property
    def claims(self) -> list[Claim]:
        """The claims on a study's table, on speed, and on labels."""
        parts = (self.table, self.speed, self.labels)
        return [claim for part in parts if part for claim in part.claims]

    @property
    def gate(self) -> Gate | None:
        """The comparison of labels item by item, where the original is a run on a panel."""
        return self.labels.gate if self.labels else None


def reproduction_of(
    original: Study | StoredRun, rerun: StoredRun, *, tolerance: float, same_hardware: bool
) -> Reproduction:
    """Judge whether `rerun` reproduces the labels and relative speeds of a study or a race."""
    measured = analyse_any([rerun], Limits())
    stated = _analyse_original(original)
    claims = Claims(stated, measured, tolerance).all(same_hardware=same_hardware)
    labels = _judge_claims([claim for claim in claims if claim.kind in _LABEL_KINDS])
    speed = _judge_claims([claim for claim in claims if claim.kind not in _LABEL_KINDS])
    if isinstance(original, StoredRun) and original.panel:
        gate = Baseline(original, rerun.manifest.backends).gate(rerun, Rules())
        labels = Part(verdict=_GATE_VERDICTS[gate.verdict], gate=gate)
        to_compare = sum(len(backend.ways_to_label) for backend in score([original]))
        if gate.verdict == "pass" and len(gate.pairs) < to_compare:
            labels.verdict = "inconclusive"
    result = _build_reproduction(original, rerun, measured, labels, speed, same_hardware)
    result.simulated |= stated.simulated
    result.other_models = list(_other_models(stated, measured))
    if isinstance(original, Study):
        result.study = stated.study
        not_rerun = {str(row.model) for row in original.rows if row not in original.rerun_rows}
        result.models_not_rerun = sorted(not_rerun)
        if rerun.manifest.race.panel in shipped_panels():
            result.stand_in_panel = rerun.manifest.race.panel
    return result


def check_published_answers(study: Study, rerun: StoredRun) -> Reproduction:
    """Judge a study's table by its own answers, and then by those of the rerun's live backends.

    The latter are compared with the first backend of the table.
    """
    measured = analyse_any([rerun], Limits())
    exact: list[Claim] = []
    shares: list[Claim] = []
    for row, figures in product(study.counts, measured.classified):
        if figures.recorded and figures.backend == row.backend:
            exact += exact_claims(row, figures)
        elif not figures.recorded and row.backend == study.counts[0].backend:
            shares += share_claims(row, figures)
    labels = _judge_claims(shares)
    is_partial = {figures.backend for figures in measured.timed} < rerun.manifest.backends.keys()
    if is_partial and not (labels and labels.verdict == "not_reproduced"):
        labels = Part(verdict="inconclusive", claims=shares)
    result = _build_reproduction(study, rerun, measured, labels, None, False, _judge_claims(exact))
    result.study = study_summary(study)
    if not measured.timed:
        result.deviations = []
    return result


def _build_reproduction(
    original: Study | StoredRun,
    rerun: StoredRun,
    measured: Analysis,
    labels: Part | None,
    speed: Part | None,
    same_hardware: bool,
    table: Part | None = None,
) -> Reproduction:
    """Combine the parts into a result, for any kind of original.

    Its verdict is the worse of the parts' verdicts, or "inconclusive" if there is no part.
    """
    verdicts = [part.verdict for part in (labels, speed, table) if part]
    return Reproduction(
        verdict=min(verdicts, key=_WORST_FIRST.index, default="inconclusive"),
        simulated=measured.simulated,
        original=original.name,
        run=str(rerun.folder),
        labels=labels,
        speed=speed,
        table=table,
        measured=measured,
        same_hardware=same_hardware,
        sealed=isinstance(original, StoredRun) and original.manifest.sealed,
        deviations=_deviations(original, rerun),
    )


def _other_models(stated: Analysis, measured: Analysis) -> Iterator[Deviation]:
    """Yield each real backend whose model has another name than in the original."""
    models = {one.name: one.identity.model for one in stated.backends if one.identity}
    for backend in measured.backends:
        was = models.get(backend.name, UNNAMED_MODEL)
        now = backend.identity
        if not now or now.simulated or was == UNNAMED_MODEL:
            continue
        if normalised_model(was) != normalised_model(now.model):
            yield Deviation(f"the model of {backend.name}", was, now.model)


def _analyse_original(original: Study | StoredRun) -> Analysis:
    if isinstance(original, Study):
        return analyse_study(original, Limits(), original.rerun_rows)
    return analyse_any([original], Limits())


def _judge_claims(claims: list[Claim]) -> Part | None:
    """Return the verdict on a group of claims, which is that of its worst, or None if empty."""
    if not claims:
        return None
    verdicts = {claim.verdict for claim in claims}
    if "fails" in verdicts:
        return Part(verdict="not_reproduced", claims=claims)
    if verdicts <= {"holds", "explained"}:
        return Part(verdict="reproduced", claims=claims)
    return Part(verdict="inconclusive", claims=claims)


def _deviations(original: Study | StoredRun, rerun: StoredRun) -> list[Deviation]:
    """Return the settings of the protocol in which the rerun differs from the original."""
    if isinstance(original, Study):
        protocol = original.protocol()
        if "panel" in protocol:
            protocol["panel"] = Path(protocol["panel"]).name
    else:
        keys = _TUNE_PROTOCOL_KEYS if original.manifest.tune else PROTOCOL_KEYS
        protocol = {key: getattr(original.manifest.race, key) for key in keys if key != "panel"}
    every = (
        Deviation(key, was, getattr(rerun.manifest.race, key)) for key, was in protocol.items()
    )
    return [deviation for deviation in every if deviation.original != deviation.rerun]


class TunedPair(NamedTuple):
    """A tune's baseline and winner, under the names that they have in the rerun."""

    baseline: Condition
    winner: Condition


def confirmation_of(
    tune: StoredRun, rerun: StoredRun, pair: TunedPair, *, tolerance: float, same_hardware: bool
) -> Reproduction:
    """Judge whether the winner is still as much faster than the baseline, and keeps its labels.

    It also fails where the winner's labels are clearly not those that it gave in the tune.
    """
    original = analyse_tune(tune)
    measured = analyse_any([rerun], Limits())
    winner = original.outcome.winner
    aim = original.facts.aim
    assert winner
    backends = {backend.name: backend for backend in score([rerun])}
    rules = Rules(tolerance=aim.tolerance)
    gate = _gate_within_run(rerun, backends, pair, rules)
    labels = Part(verdict=_GATE_VERDICTS[gate.verdict], gate=gate)
    if aim.keep == "accuracy" and gate.pairs and not (gate.unmeasured or gate.doubts):
        labels = (
            _judge_claims([_accuracy_claim(rerun, backends, pair, winner, aim.tolerance)]) or labels
        )
    since = None
    if gate.pairs:
        since = Baseline(tune).gate(rerun, rules, pair.winner)
        if since.verdict == "fail":
            labels.verdict = "not_reproduced"
    speed = _judge_claims(
        _tune_speed_claims(original, backends, pair, gate, tolerance, same_hardware)
    )
    result = _build_reproduction(tune, rerun, measured, labels, speed, same_hardware)
    result.simulated |= original.simulated
    result.since_the_tune = since
    return result


def _gate_within_run(
    run: StoredRun, backends: dict[str, ScoredBackend], pair: TunedPair, rules: Rules
) -> Gate:
    """Gate one condition of a run against another."""
    assert run.panel
    unmeasured = [
        c
        for c in pair
        if is_unfinished(backends[c.backend], c) or c not in backends[c.backend].conditions
    ]
    sides: list[tuple[Side, Side]] = []
    if not unmeasured:
        before, after = (Side.of(backends[c.backend], c) for c in pair)
        sides = [(before, after)]
    doubts = [d for backend in backends.values() for d in doubts_on_backend(backend)]
    gate = build_gate(run, run.panel, sides, rules, unmeasured, doubts)
    gate.baseline_name, gate.candidate_name = map(str, pair)
    gate.against = "condition"
    return gate


def _tune_speed_claims(
    tune: Tuning,
    backends: dict[str, ScoredBackend],
    pair: TunedPair,
    gate: Gate,
    tolerance: float,
    same_hardware: bool,
) -> list[Claim]:
    """Return the claims on the speed-up and the rates. Neither side counts the tune's long rows."""
    assert tune.outcome.winner
    trials = (
        baseline_trials(tune.evidence, tune.facts),
        fresh_trials(tune.evidence, tune.outcome.winner.condition),
    )
    # Both lists hold the baseline's rate, and then the winner's.
    stated = [mean_rate([trial.rate or 0 for trial in side]) for side in trials]
    rates: list[float | None] = [None, None]
    if not (gate.unmeasured or gate.doubts):
        sides = (Side.of(backends[c.backend], c, tune.facts.long_rows) for c in pair)
        rates = [mean_rate(list(side.rates.values())) for side in sides]
    speedup = None
    if rates[0] and rates[1] is not None:
        speedup = rates[1] / rates[0]
    claims = [_minimum_claim("speedup", pair.winner, stated[1] / stated[0], speedup, tolerance)]
    if speedup is not None and speedup <= 1:
        claims[0].verdict = "fails"
    return claims + [
        _minimum_claim("rate", condition, was, now, tolerance)
        for condition, was, now in zip(pair, stated, rates, strict=True)
        if same_hardware
    ]


def _minimum_claim(
    kind: str, about: Condition, stated: float, measured: float | None, tolerance: float
) -> Claim:
    """Return a claim that holds unless the measured value is lower by over the tolerance."""
    holds = (measured or 0) >= (1 - tolerance) * stated
    return claim_of(kind, [Subject(about)], stated, measured, holds)


def _accuracy_claim(
    run: StoredRun,
    backends: dict[str, ScoredBackend],
    pair: TunedPair,
    winner: TriedSetup,
    tolerance: float,
) -> Claim:
    """Return the claim that the winner loses less than the tolerance in accuracy, in any field."""
    before, after = (backends[condition.backend].tables[condition] for condition in pair)
    loss = compare(before, after, FixedSample.of(run.panel, tolerance), "accuracy")
    stated = max(winner.labels.share or 0, 0) if winner.labels else 0.0  # none for an exact shape
    measured = max(loss.share or 0, 0)
    claim = claim_of(
        "accuracy_loss", [Subject(pair.winner)], stated, measured, loss.verdict == "pass"
    )
    if loss.verdict == "inconclusive":
        claim.verdict = "undecided"
    return claim
