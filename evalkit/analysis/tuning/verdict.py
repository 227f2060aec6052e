"""A tune's verdict, from its trials alone."""

from collections.abc import Iterator
from statistics import fmean
from typing import Literal

import msgspec

from evalkit.analysis.stats.betting import at_most, still_needed
from evalkit.analysis.stats.intervals import Interval, around, ratio_of
from evalkit.analysis.tuning.evidence import Evidence, Trial, invalid_share, p95_s
from evalkit.analysis.tuning.standing import WORTH_IT, Standing, alpha_of, rate_of, standing
from evalkit.record.conditions import Condition, Setup
from evalkit.record.tuning import TuneFacts


class Tried(msgspec.Struct, kw_only=True):
    """One setup. Field names are JSON keys."""

    condition: Condition
    standing: Standing | Literal["baseline", "untried"]
    confirming: bool  # its figures are from fresh rows, and not from the search
    valid_per_s: float
    valid_per_s_ci: Interval | None = None
    speedup: float | None = None
    speedup_ci: Interval | None = None
    changed: float | None = None  # or, where accuracy is kept, lost
    changed_at_most: float | None = None
    rows: int
    invalid: float
    latency_p95_s: float | None


class Shortfall(msgspec.Struct, kw_only=True):
    """What would settle the fastest finalist that is undecided."""

    of: Literal["rows", "time"]
    more_rows: int | None
    more_s: float | None


class Decision(msgspec.Struct, kw_only=True):
    verdict: Literal["confirmed", "baseline", "unconfirmed"]
    winner: Tried | None  # the baseline, unless another is confirmed
    baseline: Tried | None
    rejected: list[Tried]  # those that seemed faster than the winner
    tried: list[Tried]
    shortfall: Shortfall | None = None


def decide(evidence: Evidence, facts: TuneFacts, fresh_rows: int) -> Decision:
    if facts.baseline is None:
        return Decision(verdict="unconfirmed", winner=None, baseline=None, rejected=[], tried=[])
    baseline, *others = tried = list(_every_setup(evidence, facts, facts.baseline))
    by_condition = {one.condition: one for one in others}
    finalists = [by_condition[one] for one in facts.finalists]
    winner = next((one for one in finalists if one.standing == "confirmed"), baseline)
    ahead = finalists if winner is baseline else finalists[: finalists.index(winner)]
    dropped = [
        one
        for one in others
        if one not in finalists and one.valid_per_s > WORTH_IT * winner.valid_per_s
    ]
    undecided = [one for one in ahead if one.standing in ("undecided", "untried")]
    decision = Decision(
        verdict="confirmed",
        winner=winner,
        baseline=baseline,
        rejected=sorted([*ahead, *dropped], key=lambda one: -one.valid_per_s),
        tried=tried,
    )
    if winner is baseline:
        decision.verdict = "baseline" if facts.searched_all and not undecided else "unconfirmed"
    if undecided:
        decision.shortfall = _shortfall(evidence, facts, undecided[0], baseline, fresh_rows)
    return decision


def _every_setup(evidence: Evidence, facts: TuneFacts, baseline: Condition) -> Iterator[Tried]:
    searched: dict[Setup, list[Trial]] = {}
    for trial in evidence.trials:
        if trial.stage == "search":
            searched.setdefault(trial.condition.setup, []).append(trial)
    theirs = {True: evidence.of(baseline, "confirm"), False: evidence.of(baseline, "search")}
    own = _figures(baseline, "baseline", theirs[True] or theirs[False])
    own.speedup, own.changed, own.changed_at_most = 1.0, 0.0, 0.0
    yield own
    finalists = {one.setup: (position, one) for position, one in enumerate(facts.finalists)}
    for setup, trials in searched.items():
        if setup == baseline.setup:
            continue
        fastest = max(trials, key=lambda one: one.rate)
        position, condition = finalists.get(setup, (None, fastest.condition))
        if position is not None and (fresh := evidence.of(condition, "confirm")):
            alpha = alpha_of(position, len(finalists))
            found = _figures(
                condition, standing(evidence, baseline, condition, alpha), trials := fresh
            )
            if found.standing in ("confirmed", "undecided"):
                found.changed_at_most = at_most(evidence.losses(fresh), alpha)
        else:
            fault = evidence.fault([fastest]) or evidence.fault(trials) or "slower"
            found = _figures(
                condition,
                fault if position is None else "untried",
                evidence.of(condition, "search"),
            )
        found.rows = len({row for one in trials for row in one.answers})
        if losses := evidence.losses(trials):
            found.changed = max(fmean(losses), 0.0)
        if against := theirs[found.confirming]:
            rates = [
                {one.round: one.rate for one in side}
                for side in (evidence.of(condition, against[0].stage), against)
            ]
            ratio = ratio_of(*rates, interleaved=True)
            found.speedup, found.speedup_ci = ratio.value, ratio.interval
        yield found


def _figures(
    condition: Condition, found: Standing | Literal["baseline", "untried"], trials: list[Trial]
) -> Tried:
    return Tried(
        condition=condition,
        standing=found,
        confirming=trials[0].stage == "confirm",
        valid_per_s=(rate := rate_of(trials)),
        valid_per_s_ci=around(rate, [one.rate for one in trials]),
        rows=sum(len(one.answers) for one in trials),
        invalid=invalid_share(trials),
        latency_p95_s=p95_s(trials),
    )


def _shortfall(
    evidence: Evidence, facts: TuneFacts, finalist: Tried, baseline: Tried, fresh_rows: int
) -> Shortfall:
    own = evidence.of(finalist.condition, "confirm")
    alpha = alpha_of(facts.finalists.index(finalist.condition), len(facts.finalists))
    requests = still_needed(evidence.losses(own), facts.aim.tolerance, alpha)
    size = max(len(pack) for one in evidence.of(finalist.condition, "search") for pack in one.packs)
    rows = requests * size if requests else None
    used = sum(len(one.answers) for one in evidence.of(baseline.condition, "confirm"))
    row_s = (1 + evidence.baseline_is_noisy) / baseline.valid_per_s + 1 / (
        finalist.valid_per_s or 1
    )
    return Shortfall(
        of="rows" if used >= fresh_rows else "time", more_rows=rows, more_s=rows and rows * row_s
    )
