"""A tune's verdict, from its trials alone."""

from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec.structs import replace

from evalkit.analysis.comparison.lost_labels import LostLabel
from evalkit.analysis.decide.decision import LabelEvidence
from evalkit.analysis.stats import betting
from evalkit.analysis.stats.intervals import Interval, log_t_interval, ratio_of
from evalkit.analysis.tuning.evidence import Evidence, Trial, ViolationKind, invalid_share, p95_s
from evalkit.analysis.tuning.status import (
    MIN_SPEEDUP,
    Pace,
    Status,
    alpha_of,
    block_size,
    confirming_s,
    rate_of,
    status_of,
)
from evalkit.store.conditions import Condition, Setup
from evalkit.store.tuning import TuneFacts

Standing = Status | Literal["baseline", "untried"]


class TriedSetup(msgspec.Struct, kw_only=True):
    """One setup. Field names are JSON keys."""

    condition: Condition
    standing: Standing
    confirming: bool  # its figures are from fresh rows, and not from the search
    valid_per_s: float
    valid_per_s_ci: Interval | None = None
    speedup: float | None = None
    speedup_ci: Interval | None = None
    changed: float | None = None  # or, where accuracy is kept, lost
    changed_in_source: float | None = None  # the same in the source's mix, as is the bound
    changed_at_most: float | None = None
    lost_labels: list[LostLabel] = []
    rows: int  # that the baseline answered too
    invalid: float
    latency_p95_s: float | None
    cost_per_1000: float | None = None


class Shortfall(msgspec.Struct, kw_only=True):
    """The further rows and time that would decide the fastest undecided finalist."""

    of: Literal["rows", "time"]
    more_rows: int | None
    more_s: float | None


class TuneOutcome(msgspec.Struct, kw_only=True):
    """The verdict of a tune, and where each setup that it tried stands."""

    verdict: Literal["confirmed", "baseline", "unconfirmed"]
    winner: TriedSetup | None  # the baseline, unless another is confirmed
    baseline: TriedSetup | None
    rejected: list[TriedSetup]  # those that seemed faster than the winner
    tried: list[TriedSetup]
    shortfall: Shortfall | None = None
    baseline_fault: ViolationKind | None = None


def outcome_of(evidence: Evidence, facts: TuneFacts, fresh_rows: int) -> TuneOutcome:
    """Find the winner: the first finalist that is confirmed, or else the baseline."""
    if facts.baseline is None:
        return TuneOutcome(verdict="unconfirmed", winner=None, baseline=None, rejected=[], tried=[])
    baseline, *others = tried = list(_every_setup(evidence, facts, facts.baseline))
    by_condition = {setup.condition: setup for setup in others}
    finalists = [by_condition[condition] for condition in facts.finalists]
    winner = next((setup for setup in finalists if setup.standing == "confirmed"), baseline)
    ahead = finalists if winner is baseline else finalists[: finalists.index(winner)]
    dropped = [
        setup
        for setup in others
        if setup not in finalists and setup.valid_per_s > MIN_SPEEDUP * winner.valid_per_s
    ]
    undecided = [setup for setup in ahead if setup.standing in ("undecided", "untried")]
    outcome = TuneOutcome(
        verdict="confirmed",
        winner=winner,
        baseline=baseline,
        rejected=sorted([*ahead, *dropped], key=lambda setup: -setup.valid_per_s),
        tried=tried,
    )
    if (violation := evidence.violation(_baseline_trials(evidence, facts.baseline))) in (
        "invalid",
        "p95",
    ):
        outcome.baseline_fault = violation
    if winner is baseline:
        is_settled = facts.searched_all and not undecided and not outcome.baseline_fault
        outcome.verdict = "baseline" if is_settled else "unconfirmed"
    if undecided:
        outcome.shortfall = _shortfall(evidence, facts, undecided[0], baseline, fresh_rows)
    return outcome


def label_evidence(evidence: Evidence, winner: TriedSetup, baseline: TriedSetup) -> LabelEvidence:
    """Describe what confirms the winner's labels."""
    if winner is baseline:
        return LabelEvidence(reference=baseline.condition, confirmed_by="reference")
    comparison = evidence.compare(evidence.of(winner.condition, "confirm"))
    labels = LabelEvidence(
        reference=baseline.condition,
        confirmed_by=evidence.aim.keep,
        rows=comparison.rows,
        unchecked_labels=comparison.unchecked_labels,
        reference_failed=comparison.reference_failed,
    )
    if evidence.aim.keep == "labels":
        return replace(
            labels, changed=winner.changed_in_source, changed_at_most=winner.changed_at_most
        )
    return replace(
        labels, accuracy_loss=comparison.share, accuracy_loss_at_most=winner.changed_at_most
    )


def _baseline_trials(evidence: Evidence, baseline: Condition) -> list[Trial]:
    return evidence.of(baseline, "confirm") or evidence.of(baseline, "search")


def _every_setup(evidence: Evidence, facts: TuneFacts, baseline: Condition) -> Iterator[TriedSetup]:
    searched: dict[Setup, list[Trial]] = {}
    for trial in evidence.trials:
        if trial.stage == "search" and trial.condition.setup != baseline.setup:
            searched.setdefault(trial.condition.setup, []).append(trial)
    baseline_trials = _baseline_trials(evidence, baseline)
    yield replace(
        _figures("baseline", baseline_trials), speedup=1.0, changed=0.0, changed_at_most=0.0
    )
    finalists = {condition.setup: condition for condition in facts.finalists}
    for setup, trials in searched.items():
        if (finalist := finalists.get(setup)) is None:
            fastest = max(trials, key=lambda trial: trial.rate)
            violation = evidence.violation([fastest]) or evidence.violation(trials) or "slower"
            yield _compared_with_baseline(evidence, baseline, violation, [fastest], trials)
        elif fresh := evidence.of(finalist, "confirm"):
            alpha = alpha_of(facts.finalists.index(finalist), len(finalists))
            found = status_of(evidence, baseline, finalist, alpha)
            tried = _compared_with_baseline(evidence, baseline, found, fresh, fresh)
            overall = evidence.compare(fresh, alpha).overall
            if overall and found in ("confirmed", "undecided"):
                tried.changed_at_most = overall.at_most
            yield tried
        else:
            yield _compared_with_baseline(
                evidence, baseline, "untried", evidence.of(finalist, "search"), trials
            )


def _compared_with_baseline(
    evidence: Evidence,
    baseline: Condition,
    found: Standing,
    timed: list[Trial],
    all_trials: list[Trial],
) -> TriedSetup:
    """Compare a setup's speed on `timed`, which share a load, and its labels on `all_trials`."""
    tried = _figures(found, timed)
    tried.rows = evidence.rows_compared(all_trials)
    comparison = evidence.compare(all_trials)
    if overall := comparison.overall:
        tried.changed = max(overall.unweighted_share, 0.0)
        tried.changed_in_source, tried.lost_labels = max(overall.share, 0.0), comparison.lost_labels
    if baseline_trials := evidence.of(baseline, timed[0].stage):
        rates = ({trial.round: trial.rate for trial in side} for side in (timed, baseline_trials))
        ratio = ratio_of(*rates, interleaved=True)
        tried.speedup, tried.speedup_ci = ratio.value, ratio.interval
    return tried


def _figures(found: Standing, trials: list[Trial]) -> TriedSetup:
    return TriedSetup(
        condition=trials[0].condition,
        standing=found,
        confirming=trials[0].stage == "confirm",
        valid_per_s=(rate := rate_of(trials)),
        valid_per_s_ci=log_t_interval(rate, [trial.rate for trial in trials]),
        rows=sum(len(trial.answers) for trial in trials),
        invalid=invalid_share(trials),
        latency_p95_s=p95_s(trials),
    )


def _shortfall(
    evidence: Evidence,
    facts: TuneFacts,
    finalist: TriedSetup,
    baseline: TriedSetup,
    fresh_rows: int,
) -> Shortfall:
    """Estimate the further rows and time that would decide a finalist."""
    trials = evidence.of(finalist.condition, "confirm")
    alpha = alpha_of(facts.finalists.index(finalist.condition), len(facts.finalists))
    overall = evidence.compare(trials, alpha).overall
    observations = overall.observations if overall else []
    requests = betting.still_needed(observations, facts.aim.tolerance, alpha)
    pack = max(
        len(pack) for trial in evidence.of(finalist.condition, "search") for pack in trial.packs
    )
    rows = requests * pack if requests else None
    used = sum(len(trial.answers) for trial in evidence.of(baseline.condition, "confirm"))
    sends_per_item = {trial.condition: trial.sends_per_item for trial in evidence.trials}
    finalist_pace, baseline_pace = (
        Pace(
            tried.valid_per_s or 1,
            tried.condition.concurrency * size,
            sends_per_item[tried.condition],
        )
        for tried, size in ((finalist, pack), (baseline, 1))
    )
    size, twice = block_size(finalist_pace.at_once, fresh_rows), evidence.baseline_is_noisy
    return Shortfall(
        of="rows" if used >= fresh_rows else "time",
        more_rows=rows,
        more_s=rows and confirming_s(rows, size, finalist_pace, baseline_pace, twice=twice),
    )
