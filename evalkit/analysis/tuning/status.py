"""The status of a finalist on fresh rows, its rate, and the rows that would still decide it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from evalkit.analysis.comparison.compare import ALPHA, Comparison
from evalkit.analysis.comparison.lost_labels import LostLabel
from evalkit.analysis.stats import betting
from evalkit.analysis.stats.intervals import Interval, log_t_interval, mean_rate
from evalkit.analysis.tuning.evidence import Evidence, Trial, ViolationKind, p95_s, timed
from evalkit.store.conditions import Condition
from evalkit.store.tuning import Stage, TuneFacts

Status = ViolationKind | Literal["confirmed", "slower", "undecided"]

FRESH_STAGES: tuple[Stage, ...] = ("confirm", "timing")  # whose rows did not choose the setup
MIN_SPEEDUP = 1.05
MIN_TIMED_BLOCKS = 3
_FIRST_SHARE_OF_THE_RISK = 0.7
_SMALLEST_ALPHA = 1e-9
_LONG_ROWS_MATTER = 0.1  # of the queue's time


class Rate(NamedTuple):
    """Valid rows a second in the queue's mix, and the trials that give it."""

    value: float
    interval: Interval | None
    trials: list[Trial]


def next_alpha(alphas: Sequence[float]) -> float | None:
    """Return the next finalist's share of the risk, or None if the earlier ones took it all.

    The first gets 70%, and the kth a kth of what is left, so any number of them stay under ALPHA.
    """
    alpha = (ALPHA - sum(alphas)) * (1 / (len(alphas) + 1) if alphas else _FIRST_SHARE_OF_THE_RISK)
    return alpha if alpha > _SMALLEST_ALPHA else None


def fresh_trials(evidence: Evidence, condition: Condition) -> list[Trial]:
    """Return a condition's timed trials outside the search, whose choice would flatter them."""
    return timed(evidence.of(condition, *FRESH_STAGES))


def baseline_trials(evidence: Evidence, facts: TuneFacts) -> list[Trial]:
    """Return the trials of one load that give the baseline's rate: the planned one, if timed."""
    conditions = dict.fromkeys(
        t.condition for t in evidence.trials if evidence.is_reference(t.condition)
    )
    for by_load in (
        {condition: fresh_trials(evidence, condition) for condition in conditions},
        {condition: timed(evidence.of(condition, "search")) for condition in conditions},
    ):
        if facts.baseline and (planned := by_load.get(facts.baseline)):
            return planned
        if measured := [trials for trials in by_load.values() if trials]:
            return max(measured, key=lambda trials: trials[0].rate or 0)
    return []


def rate_of(evidence: Evidence, facts: TuneFacts, trials: list[Trial]) -> Rate:
    """Return the rate of one condition's timed trials, with the queue's long rows added.

    There is no interval where long rows were not timed, or take much of the time: they are few.
    """
    rates = [trial.rate or 0.0 for trial in trials]
    usual = mean_rate(rates)
    interval = log_t_interval(usual, rates)
    if not (share := facts.long_share) or not usual:
        return Rate(usual, interval, trials)
    long = evidence.of(trials[0].condition, "long")
    if not long or not long[0].rate:
        return Rate(usual, None, trials)
    long_s = share / long[0].rate

    def mixed(rate: float) -> float:
        return 1 / ((1 - share) / rate + long_s)

    if not interval or long_s * mixed(usual) > _LONG_ROWS_MATTER:
        return Rate(mixed(usual), None, trials)
    return Rate(mixed(usual), (mixed(interval[0]), mixed(interval[1])), trials)


def checked_for_lost_labels(evidence: Evidence, finalist: Condition) -> list[Trial]:
    """Return a finalist's trials on fresh rows and on the panel, which a search may have used."""
    searched = evidence.alike(finalist, "search") if not evidence.weights else []
    labelled = evidence.references.get(evidence.fields[0].path, {})
    on_the_panel = [t for t in searched if not labelled.keys().isdisjoint(t.answers)]
    return on_the_panel + evidence.of(finalist, "panel", "confirm")


def lost_labels(evidence: Evidence, finalist: Condition) -> list[LostLabel]:
    """Return the labels that a finalist loses, on the panel's items and its fresh rows together."""
    trials = checked_for_lost_labels(evidence, finalist)
    return evidence.compare(trials).lost_labels if trials else []


def on_fresh_rows(evidence: Evidence, facts: TuneFacts, finalist: Condition) -> Comparison:
    """Compare a finalist with the baseline on its fresh rows, at its share of the risk."""
    alpha = facts.alphas[facts.finalists.index(finalist)]
    return evidence.compare(evidence.of(finalist, "confirm"), alpha)


def label_status(evidence: Evidence, facts: TuneFacts, finalist: Condition) -> Status:
    """Return whether fresh rows confirm a finalist's labels, or show it to break a limit."""
    trials = evidence.of(finalist, "confirm")
    alpha = facts.alphas[facts.finalists.index(finalist)]
    if lost_labels(evidence, finalist):
        return "labels"
    if not evidence.rows_compared(trials):
        return "undecided"
    if violation := evidence.violation(trials, alpha):
        return violation
    is_kept = on_fresh_rows(evidence, facts, finalist).verdict == "pass"
    return "confirmed" if is_kept and evidence.is_valid_enough(trials) else "undecided"


def status_of(evidence: Evidence, facts: TuneFacts, finalist: Condition) -> Status:
    """Return whether a finalist is confirmed on fresh rows, is slower, or breaks a limit."""
    status = label_status(evidence, facts, finalist)
    if status not in ("confirmed", "undecided"):
        return status
    trials = fresh_trials(evidence, finalist)
    of_baseline = baseline_trials(evidence, facts)
    if not trials or not of_baseline or of_baseline[0].stage == "search":
        return "undecided"
    if evidence.aim.max_p95 and (p95_s(trials) or 0) > evidence.aim.max_p95:
        return "p95"
    rate, baseline_rate = (rate_of(evidence, facts, side).value for side in (trials, of_baseline))
    if not all(evidence.of(side[0].condition, "long") for side in (trials, of_baseline)):
        rate, baseline_rate = (
            mean_rate([t.rate or 0 for t in side]) for side in (trials, of_baseline)
        )
    if rate < MIN_SPEEDUP * baseline_rate:
        return "slower" if len(trials) >= MIN_TIMED_BLOCKS else "undecided"
    return status


def requests_to_decide(evidence: Evidence, facts: TuneFacts, finalist: Condition) -> int | None:
    """Return how many more requests like its last would confirm a finalist, if any number would."""
    found = on_fresh_rows(evidence, facts, finalist)
    if not found.rows:
        alpha = facts.alphas[facts.finalists.index(finalist)]
        return betting.still_needed([], facts.aim.tolerance, alpha)
    return found.rows_needed and found.rows_needed - found.requests


def request_s(trial: Trial) -> float:
    """Return the seconds that a timed trial's server spent on each request, under its load."""
    rows = len(trial.answers) / max(len(trial.packs), 1)
    return rows / trial.rate if trial.rate else 0.0
