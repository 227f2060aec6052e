"""The verdict of a tune's reproduction: its winner against its baseline, on other servers."""

from typing import NamedTuple

from evalkit.analysis.comparison.compare import compare
from evalkit.analysis.comparison.fixed_sample import FixedSample
from evalkit.analysis.decide.decision import Limits
from evalkit.analysis.gate.baseline import Baseline
from evalkit.analysis.gate.checks import Rules
from evalkit.analysis.gate.findings import doubts_on_backend
from evalkit.analysis.gate.model import Gate
from evalkit.analysis.gate.sides import Side
from evalkit.analysis.gate.verdict import build_gate, is_unfinished, without_unasked_items
from evalkit.analysis.runs import analyse_runs
from evalkit.analysis.scoring.backends import ScoredBackend, score
from evalkit.analysis.stats.intervals import mean_rate
from evalkit.analysis.studies.claims import Claim, Subject, claim_of
from evalkit.analysis.studies.reproduction import (
    VERDICTS,
    Deviation,
    Part,
    Reproduction,
    judge,
    overall_verdict,
)
from evalkit.analysis.tuning.result import Tuning, tuning_of
from evalkit.analysis.tuning.status import baseline_trials, fresh_trials
from evalkit.analysis.tuning.verdict import TriedSetup
from evalkit.store.conditions import Condition
from evalkit.store.reader import StoredRun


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
    original = tuning_of(tune)
    measured = analyse_runs([rerun], Limits())
    winner = original.outcome.winner
    aim = original.facts.aim
    assert winner
    backends = {backend.name: backend for backend in score([rerun])}
    rules = Rules(tolerance=aim.tolerance)
    gate = _gate_within(rerun, backends, pair, rules)
    labels = Part(verdict=VERDICTS[gate.verdict], gate=gate)
    if aim.keep == "accuracy" and gate.pairs and not (gate.unmeasured or gate.doubts):
        labels = judge([_accuracy_claim(rerun, backends, pair, winner, aim.tolerance)]) or labels
    since = Baseline(tune).gate(rerun, rules, pair.winner) if gate.pairs else None
    if since and since.verdict == "fail":
        labels.verdict = "not_reproduced"
    speed = judge(_speed_claims(original, backends, pair, gate, tolerance, same_hardware))
    return Reproduction(
        verdict=overall_verdict(labels, speed),
        simulated=measured.simulated or original.simulated,
        original=tune.name,
        run=str(rerun.folder),
        labels=labels,
        speed=speed,
        measured=measured,
        study=None,
        same_hardware=same_hardware,
        sealed=tune.manifest.sealed,
        deviations=[
            Deviation(key, was, now)
            for key in ("method", "cache")
            if (was := getattr(tune.manifest.race, key))
            != (now := getattr(rerun.manifest.race, key))
        ],
        stand_in_panel=None,
        models_not_rerun=[],
        since_the_tune=since,
    )


def _gate_within(
    run: StoredRun, backends: dict[str, ScoredBackend], pair: TunedPair, rules: Rules
) -> Gate:
    """Gate one condition of a run against another."""
    assert run.panel
    unmeasured = [
        c
        for c in pair
        if is_unfinished(backends[c.backend], c) or c not in backends[c.backend].conditions
    ]
    sides = [] if unmeasured else [Side.of(backends[c.backend], c) for c in pair]
    both, unasked = without_unasked_items([(sides[0], sides[1])] if sides else [])
    doubts = [d for backend in backends.values() for d in doubts_on_backend(backend)]
    gate = build_gate(run, run.panel, both, rules, unmeasured + unasked, doubts)
    gate.baseline_name, gate.candidate_name = map(str, pair)
    gate.against = "condition"
    return gate


def _speed_claims(
    tune: Tuning,
    backends: dict[str, ScoredBackend],
    pair: TunedPair,
    gate: Gate,
    tolerance: float,
    same_hardware: bool,
) -> list[Claim]:
    """Return the claims on the speed-up and the rates. Neither side counts the tune's long rows."""
    assert tune.outcome.winner
    evidence = tune.evidence
    long_rows = tune.facts.long_rows
    trials = (
        baseline_trials(evidence, tune.facts),
        fresh_trials(evidence, tune.outcome.winner.condition),
    )
    stated = [mean_rate([trial.rate or 0 for trial in side]) for side in trials]
    rates = [
        None
        if gate.unmeasured or gate.doubts
        else mean_rate([*Side.of(backends[c.backend], c, long_rows).rates.values()])
        for c in pair
    ]
    speedup = rates[1] / rates[0] if rates[0] and rates[1] is not None else None
    claims = [_at_least("speedup", pair.winner, stated[1] / stated[0], speedup, tolerance)]
    if speedup is not None and speedup <= 1:
        claims[0].verdict = "fails"
    return claims + [
        _at_least("rate", condition, was, now, tolerance)
        for condition, was, now in zip(pair, stated, rates, strict=True)
        if same_hardware
    ]


def _at_least(
    kind: str, about: Condition, stated: float, measured: float | None, tolerance: float
) -> Claim:
    """Return a claim that holds unless the measured value is lower by over the tolerance."""
    return claim_of(
        kind, [Subject(about)], stated, measured, (measured or 0) >= (1 - tolerance) * stated
    )


def _accuracy_claim(
    run: StoredRun,
    backends: dict[str, ScoredBackend],
    pair: TunedPair,
    winner: TriedSetup,
    tolerance: float,
) -> Claim:
    """Return the claim that the winner loses less than the tolerance in accuracy, in any field."""
    assert winner.labels
    before, after = (backends[condition.backend].tables[condition] for condition in pair)
    loss = compare(before, after, FixedSample.of(run.panel, tolerance), "accuracy")
    stated, measured = (max(found.share or 0, 0) for found in (winner.labels, loss))
    claim = claim_of(
        "accuracy_loss", [Subject(pair.winner)], stated, measured, loss.verdict == "pass"
    )
    if loss.verdict == "inconclusive":
        claim.verdict = "undecided"
    return claim
