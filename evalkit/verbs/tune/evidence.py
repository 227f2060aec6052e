"""A tune's trials, and what they show of each setup's labels and rate.

`Evidence` holds the trials and compares their labels with the baseline's. The functions after it
give a finalist's share of the risk (its alpha), its rate and its status.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, quantiles
from typing import Literal, NamedTuple

from evalkit.analysis.answers import AnswerTable, Labels
from evalkit.analysis.backends import source_mix
from evalkit.analysis.betting import observations_needed
from evalkit.analysis.compare import ALPHA, Comparison, compare
from evalkit.analysis.growing_sample import GrowingSample
from evalkit.analysis.lost_labels import LostLabel
from evalkit.analysis.rates import INSTANT_S
from evalkit.analysis.scoring import ScoredPass, expected_model
from evalkit.analysis.statistics import Interval, log_t_interval, mean_rate
from evalkit.data.panel import LoadedPanel
from evalkit.store.manifest import Manifest, Stage, TuneFacts, TuneGoal
from evalkit.store.passes import Pass
from evalkit.store.race import Condition, Load, Setup
from evalkit.task.answers import Field
from evalkit.task.variant import DEFAULT_VARIANT, Variant, exact_variants

ViolationKind = Literal["invalid", "p95", "fields", "labels"]
Status = ViolationKind | Literal["confirmed", "slower", "undecided"]

_MIN_VALID_SHARE = 0.99
SEARCH_MARGIN = 1.3  # standard errors; the search never looks again at what it rejects
FRESH_STAGES: tuple[Stage, ...] = ("confirm", "timing")  # whose rows did not choose the setup
MIN_SPEEDUP = 1.05
MIN_TIMED_BLOCKS = 3
_FIRST_ALPHA_SHARE = 0.7
_MIN_ALPHA = 1e-9
_MAX_LONG_TIME_SHARE = 0.1  # if long rows take more of the time, a rate has no interval


@dataclass(frozen=True)
class Trial:
    """One pass of a tune: a condition's rate, answers and latencies on some rows."""

    condition: Condition
    stage: Stage
    round: int
    rate: float | None  # of valid rows; None where it was not timed
    answers: dict[str, Labels | None]  # by row; None where it is not valid
    packs: list[tuple[str, ...]]  # the rows of each request, in the order they were sent
    latencies_s: list[float]
    refused: frozenset[str] = frozenset()  # rows that the server turned away, as for their length


def _rate_of_long_rows(scored: ScoredPass) -> float:
    """Return how many long rows a second a full server would finish, from a few sent together.

    Each takes a slot for its own time, unless they are seen to wait for each other.
    """
    responses = scored.responses
    in_slots_s = fmean(response.slot_s for response in responses) / scored.condition.concurrency
    # Those that are sent together start together, so their ends show any waiting.
    in_sent_order = sorted(responses, key=lambda response: response.sent_s)
    together = in_sent_order[: scored.condition.concurrency]
    ends = [response.sent_s + response.latency_s for response in together]
    in_turn_s = (max(ends) - min(ends)) / len(ends)
    return len(scored.results) / len(responses) / max(in_slots_s, in_turn_s, INSTANT_S)


def timed(trials: Iterable[Trial]) -> list[Trial]:
    """Return the trials that have a rate."""
    return [trial for trial in trials if trial.rate is not None]


def rows_of(trials: Iterable[Trial]) -> dict[str, None]:
    """Return the rows that the trials asked about, in the order in which they were first sent."""
    return dict.fromkeys(row for trial in trials for pack in trial.packs for row in pack)


def p95_s(trials: Iterable[Trial]) -> float | None:
    """Return the 95th percentile of the trials' latencies, or None if there are none."""
    times = [seconds for trial in trials for seconds in trial.latencies_s]
    if len(times) < 2:
        return max(times, default=None)
    return quantiles(times, n=20, method="inclusive")[-1]


def can_sample_confirm(aim: TuneGoal) -> bool:
    """Return whether a sample of rows can show that a setup meets the goal.

    None shows that no label changes. One can show that no accuracy is lost, if some is gained.
    """
    return aim.tolerance > 0 or aim.keep == "accuracy"


def _exceeds_max_p95(aim: TuneGoal, trials: Iterable[Trial]) -> bool:
    return bool(aim.max_p95 and (p95_s(trials) or 0) > aim.max_p95)


def invalid_share(trials: Sequence[Trial]) -> float:
    """Return the share of the trials' answers that are not valid."""
    return fmean(labels is None for trial in trials for labels in trial.answers.values())


@dataclass
class Evidence:
    """The trials of a tune so far, and the baseline's answers that they are compared with."""

    aim: TuneGoal
    baseline: Setup
    fields: Sequence[Field]  # of the baseline's task
    references: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by field and row
    weights: Mapping[str, float] = field(default_factory=dict)  # by row, the heaviest being 1
    trials: list[Trial] = field(default_factory=list)
    reference_load: Load | None = None  # where the load changes labels, only its answers count
    exact_variants: Collection[str] = ()  # that give the baseline's labels by construction
    # By row: the reference's first answer, and its answer when it was asked again.
    _first_answers: dict[str, Labels | None] = field(default_factory=dict)
    _second_answers: dict[str, Labels | None] = field(default_factory=dict)
    # A cache by alpha and the trials' ids, with the rows that each comparison depends on.
    _comparisons: dict[tuple[float, ...], tuple[set[str], Comparison]] = field(default_factory=dict)

    def add(self, trial: Trial) -> None:
        """Record a trial, and its answers if they are the reference's."""
        self.trials.append(trial)
        if self.has_reference_labels(trial.condition):
            self._comparisons = {
                key: (rows, found)
                for key, (rows, found) in self._comparisons.items()
                if rows.isdisjoint(trial.answers)
            }
            known = self._second_answers if trial.stage == "repeat" else self._first_answers
            known |= {row: labels for row, labels in trial.answers.items() if not known.get(row)}

    def restrict_reference_to(self, load: Load) -> None:
        """Take the reference labels from the baseline at this load alone."""
        trials = self.trials
        self.trials = []
        self.reference_load = load
        self._first_answers = {}
        self._second_answers = {}
        self._comparisons = {}
        for trial in trials:
            self.add(trial)

    def is_reference(self, condition: Condition) -> bool:
        """Return whether a condition is the baseline, at a load that gives the labels to keep."""
        return condition.setup == self.baseline and self.reference_load in (None, condition.load)

    def is_exact(self, condition: Condition) -> bool:
        """Return whether a condition is a reference stopped early, and so needs no sample."""
        in_full = Condition(condition.backend, self.baseline.variant, condition.load)
        return condition.variant in self.exact_variants and self.is_reference(in_full)

    def has_reference_labels(self, condition: Condition) -> bool:
        """Return whether a condition's answers are the labels to keep."""
        return self.is_reference(condition) or self.is_exact(condition)

    def can_be_chosen(self, condition: Condition) -> bool:
        """Return whether a condition needs no test of its labels, or has one that it could pass."""
        return self.has_reference_labels(condition) or can_sample_confirm(self.aim)

    def of(self, condition: Condition, *stages: Stage) -> list[Trial]:
        """Return a condition's trials in some stages."""
        return [t for t in self.trials if t.stage in stages and t.condition == condition]

    def trials_for_labels(self, condition: Condition, *stages: Stage) -> list[Trial]:
        """Return the trials in some stages whose labels stand for a condition's.

        Those are its setup's at any load, unless the load is known to change labels.
        """
        if self.reference_load:
            return self.of(condition, *stages)
        return [
            t for t in self.trials if t.stage in stages and t.condition.setup == condition.setup
        ]

    def has_reference(self, row: str) -> bool:
        """Return whether the reference was asked about a row."""
        return row in self._first_answers

    def other_answers(self, condition: Condition) -> Mapping[str, Labels | None]:
        """Return further answers by row that show how much a confirmed condition's labels vary.

        They are the baseline's. There are none unless that was seen to vary itself.
        """
        if self.aim.keep != "labels" or not self.baseline_is_noisy:
            return {}
        if self.has_reference_labels(condition):
            return self._second_answers
        return self._first_answers

    def accuracy(self, trials: Iterable[Trial]) -> list[tuple[str | None, str]]:
        """Return the label that the trials first gave each panel item, with its reference label."""
        path = self.fields[0].path
        given = dict[str, str | None]()
        for trial in trials:
            for row, labels in trial.answers.items():
                given.setdefault(row, next(iter(labels.values())) if labels else None)
        truths = ((given[row], self.references.get(path, {}).get(row)) for row in given)
        return [(label, truth) for label, truth in truths if truth is not None]

    @property
    def repeated_rows(self) -> int:
        """How many rows the baseline has answered twice."""
        return len(self._second_answers)

    @property
    def baseline_is_noisy(self) -> bool:
        """Whether the baseline has given any row two different valid answers."""
        pairs = (
            (again, self._first_answers.get(row)) for row, again in self._second_answers.items()
        )
        return any(first and again and again != first for again, first in pairs)

    def rows_compared(self, trials: Iterable[Trial]) -> int:
        """Count the rows of `trials` that were also sent to the baseline."""
        return len({row for trial in trials for row in trial.answers} & self._first_answers.keys())

    def compare(self, trials: Sequence[Trial], alpha: float = ALPHA) -> Comparison:
        """Compare the trials' labels with the baseline's, or their accuracy in the worst field."""
        if (key := (alpha, *map(id, trials))) not in self._comparisons:
            self._comparisons[key] = set(rows_of(trials)), self._compare(trials, alpha)
        return self._comparisons[key][1]

    def tables(self, trials: Sequence[Trial]) -> tuple[AnswerTable, AnswerTable]:
        """Return the reference's answers and the trials' first, on the rows that both have."""
        first = {row: [labels] for row, labels in self._answers_to_compare(trials).items()}
        reference = {
            row: [
                known[row] for known in (self._first_answers, self._second_answers) if row in known
            ]
            for row in first
        }
        baseline = self.baseline.under(self.reference_load or Load(0))
        paths = next((labels for (labels,) in first.values() if labels), None)
        fields = [Field(path) for path in paths or ()] or self.fields
        condition = trials[0].condition if trials else baseline
        return (
            AnswerTable(baseline, self.fields, reference, self.references, planned_repeats=1),
            AnswerTable(condition, fields, first),
        )

    def _compare(self, trials: Sequence[Trial], alpha: float) -> Comparison:
        """Compare without the cache. Each row is counted in the first pack that held it."""
        reference, candidate = self.tables(trials)
        left = set(candidate.answers)
        packs = []
        for pack in (pack for trial in trials for pack in trial.packs):
            packs.append([row for row in pack if row in left])
            left.difference_update(pack)
        sample = GrowingSample(self.aim.tolerance, alpha, packs, self.weights)
        if trials and trials[0].stage == "search":
            sample = replace(sample, margin=SEARCH_MARGIN)
        return compare(reference, candidate, sample, self.aim.keep)

    def violation(self, trials: Sequence[Trial], alpha: float = ALPHA) -> ViolationKind | None:
        """Return the limit that the trials clearly break, if any.

        A wrong rejection costs only speed, so it needs little evidence.
        """
        invalid = self._invalid_answers(trials)
        is_often = invalid.count(True) > max(1.5, 2 * (1 - _MIN_VALID_SHARE) * len(invalid))
        if is_often or invalid_share(trials) == 1:
            return "invalid"
        if _exceeds_max_p95(self.aim, trials):
            return "p95"
        if self.is_exact(trials[0].condition):
            return None
        comparison = self.compare(trials, alpha)
        if comparison.missing_fields:
            return "fields"
        if comparison.verdict == "fail":
            return "labels"
        return None

    def is_valid_enough(self, trials: Sequence[Trial]) -> bool:
        """Return whether 99% of the answers are valid, apart from rows that the baseline fails."""
        invalid = self._invalid_answers(trials)
        return invalid.count(True) <= (1 - _MIN_VALID_SHARE + 1e-9) * len(invalid)

    def _invalid_answers(self, trials: Sequence[Trial]) -> list[bool]:
        """Say of each answer whether it is invalid, leaving out rows that the baseline may fail."""
        answers = [
            (row, labels)
            for trial in trials
            for row, labels in trial.answers.items()
            if row not in trial.refused or self._first_answers.get(row)
        ]
        if not self.is_reference(trials[0].condition) and None in self._first_answers.values():
            answers = [(row, labels) for row, labels in answers if self._first_answers.get(row)]
        return [labels is None for _, labels in answers]

    def _answers_to_compare(self, trials: Sequence[Trial]) -> dict[str, Labels | None]:
        """Return the trials' first answer to each row that the reference has, as they were sent."""
        answers: dict[str, Labels | None] = {}
        for trial in trials:
            for row in rows_of([trial]):
                if row in self._first_answers:
                    answers.setdefault(row, trial.answers[row])
        return answers


class Rate(NamedTuple):
    """Valid rows a second in the queue's mix, and the trials that give it."""

    value: float
    interval: Interval | None
    trials: list[Trial]


def next_alpha(alphas: Sequence[float]) -> float | None:
    """Return the next finalist's share of the risk, or None if the earlier ones took it all.

    The first gets 70%, and the kth a kth of what is left, so any number of them stay under ALPHA.
    """
    tested = sum(map(bool, alphas))  # one that needs no sample takes no share
    share = 1 / (tested + 1) if tested else _FIRST_ALPHA_SHARE
    alpha = (ALPHA - sum(alphas)) * share
    if alpha <= _MIN_ALPHA:
        return None
    return alpha


def _alpha_of(facts: TuneFacts, finalist: Condition) -> float:
    return facts.alphas[facts.finalists.index(finalist)] or _MIN_ALPHA


def fresh_trials(evidence: Evidence, condition: Condition) -> list[Trial]:
    """Return a condition's timed trials outside the search, which favours lucky rates."""
    return timed(evidence.of(condition, *FRESH_STAGES))


def baseline_trials(evidence: Evidence, facts: TuneFacts) -> list[Trial]:
    """Return the trials that give the baseline's rate, all at one load.

    Fresh trials are preferred to the search's, and the planned load to the fastest.
    """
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

    if not interval or long_s * mixed(usual) > _MAX_LONG_TIME_SHARE:
        return Rate(mixed(usual), None, trials)
    return Rate(mixed(usual), (mixed(interval[0]), mixed(interval[1])), trials)


def trials_for_lost_labels(evidence: Evidence, finalist: Condition) -> list[Trial]:
    """Return a finalist's trials on fresh rows and on the panel, which a search may have used."""
    trials = evidence.of(finalist, "panel", "confirm")
    if evidence.weights:
        return trials
    labelled = evidence.references.get(evidence.fields[0].path, {})
    searched = evidence.trials_for_labels(finalist, "search")
    return [trial for trial in searched if not labelled.keys().isdisjoint(trial.answers)] + trials


def lost_labels(evidence: Evidence, finalist: Condition) -> list[LostLabel]:
    """Return the labels that a finalist loses, on the panel's items and its fresh rows together."""
    trials = trials_for_lost_labels(evidence, finalist)
    return evidence.compare(trials).lost_labels if trials else []


def compare_on_fresh_rows(evidence: Evidence, facts: TuneFacts, finalist: Condition) -> Comparison:
    """Compare a finalist with the baseline on its fresh rows, at its share of the risk."""
    return evidence.compare(evidence.of(finalist, "confirm"), _alpha_of(facts, finalist))


def label_status(evidence: Evidence, facts: TuneFacts, finalist: Condition) -> Status:
    """Return whether fresh rows confirm a finalist's labels, or show it to break a limit."""
    if evidence.is_exact(finalist):
        trials = evidence.of(finalist, "search", *FRESH_STAGES)
        return "confirmed" if evidence.is_valid_enough(trials) else "invalid"
    trials = evidence.of(finalist, "confirm")
    if lost_labels(evidence, finalist):
        return "labels"
    if not evidence.rows_compared(trials):
        return "undecided"
    if violation := evidence.violation(trials, _alpha_of(facts, finalist)):
        return violation
    is_kept = compare_on_fresh_rows(evidence, facts, finalist).verdict == "pass"
    if is_kept and evidence.is_valid_enough(trials):
        return "confirmed"
    return "undecided"


def status_of(evidence: Evidence, facts: TuneFacts, finalist: Condition) -> Status:
    """Return whether a finalist is confirmed on fresh rows, is slower, or breaks a limit."""
    status = label_status(evidence, facts, finalist)
    if status not in ("confirmed", "undecided"):
        return status
    trials = fresh_trials(evidence, finalist)
    base_trials = baseline_trials(evidence, facts)
    if not trials or not base_trials or base_trials[0].stage == "search":
        return "undecided"
    if _exceeds_max_p95(evidence.aim, trials):
        return "p95"
    sides = trials, base_trials
    # Long rows count only once both sides have been timed on them.
    if all(evidence.of(side[0].condition, "long") for side in sides):
        rate, baseline_rate = (rate_of(evidence, facts, side).value for side in sides)
    else:
        rate, baseline_rate = (mean_rate([t.rate or 0 for t in side]) for side in sides)
    if rate < MIN_SPEEDUP * baseline_rate:
        return "slower" if len(trials) >= MIN_TIMED_BLOCKS else "undecided"
    return status


def requests_to_decide(evidence: Evidence, facts: TuneFacts, finalist: Condition) -> int | None:
    """Return how many more requests like its last would confirm a finalist, if any number would."""
    if evidence.is_exact(finalist):
        return 0
    found = compare_on_fresh_rows(evidence, facts, finalist)
    if not found.rows:
        return observations_needed([], facts.aim.tolerance, _alpha_of(facts, finalist))
    return found.rows_needed and found.rows_needed - found.requests


def request_s(trial: Trial) -> float:
    """Return the seconds that a timed trial's server spent on each request, under its load."""
    rows = len(trial.answers) / max(len(trial.packs), 1)
    return rows / trial.rate if trial.rate else 0.0


def trial_of(stored: Pass, manifest: Manifest, variants: Mapping[str, Variant]) -> Trial:
    """Score a stored pass as a trial. Long rows count only in the rate of their own stage."""
    condition = stored.start.condition
    backend = manifest.backends[condition.backend]
    variant = variants[condition.variant].constrained(backend.setups[condition.variant].form)
    reported_model = backend.identity.model if backend.identity else None
    model = expected_model(reported_model, stored.in_order())
    replicas = len(manifest.race.backends[condition.backend].urls)
    scored = ScoredPass(condition, variant, stored, True, replicas, model)
    assert stored.start.stage and manifest.tune
    rate = None
    if stored.start.stage == "long":
        rate = _rate_of_long_rows(scored)
    elif stored.start.timing != "none":
        rate = scored.valid_rate_without(manifest.tune.long_rows)
    in_sent_order = sorted(scored.scored, key=lambda response: response.sent_s)
    return Trial(
        condition=condition,
        stage=stored.start.stage,
        round=scored.round,
        rate=rate,
        answers={
            result.id: result.parsed.labels if result.parsed.outcome == "valid" else None
            for result in scored.results
        },
        packs=[response.items for response in in_sent_order if not response.reached_no_model],
        latencies_s=[response.latency_s for response in scored.answered],
        refused=frozenset(
            r.items[0] for r in scored.scored if r.is_bad_request and not r.items[1:]
        ),
    )


def evidence_in(
    manifest: Manifest, panel: LoadedPanel, variants: Mapping[str, Variant], passes: Iterable[Pass]
) -> Evidence:
    """Rebuild a tune's evidence from its passes, except those during a server outage."""
    assert manifest.tune
    references = panel.references_for(panel.variant.fields, variants.values())
    baseline = Setup(next(iter(manifest.backends)), DEFAULT_VARIANT)
    evidence = Evidence(manifest.tune.aim, baseline, panel.variant.fields, references)
    evidence.reference_load = manifest.tune.reference_load
    evidence.exact_variants = exact_variants(variants)
    if not manifest.tune.queue_rows and (mix := source_mix(panel)):
        rows = sorted(item.id for item in panel.items)
        heaviest = max(mix.weights)
        weights = (weight / heaviest for weight in mix.weights)
        evidence.weights = dict(zip(rows, weights, strict=True))
    for stored in passes:
        if not stored.end.server_away:
            evidence.add(trial_of(stored, manifest, variants))
    return evidence
