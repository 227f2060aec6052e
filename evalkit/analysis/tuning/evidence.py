"""A tune's trials, and the comparison of each setup's labels with the baseline's."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, quantiles
from typing import Literal

from evalkit.analysis.comparison.answers import AnswerTable, Labels
from evalkit.analysis.comparison.compare import ALPHA, Comparison, compare
from evalkit.analysis.comparison.growing_sample import GrowingSample
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.scoring.steady import INSTANT_S
from evalkit.store.conditions import Condition, Load, Setup
from evalkit.store.tuning import Stage, TuneGoal
from evalkit.task.fields import Field

ViolationKind = Literal["invalid", "p95", "fields", "labels"]

_MIN_VALID = 0.99
_SEARCH_MARGIN = 1.3  # standard errors; the search never looks again at what it rejects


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

    @classmethod
    def of(cls, scored: ScoredPass, long_rows: Collection[str]) -> "Trial":
        """Build a trial from a scored pass. Long rows count only in the rate of their own stage."""
        start = scored.facts.start
        assert start.stage
        rate = None if start.timing == "none" else scored.valid_rate_without(long_rows)
        if start.stage == "long":
            rate = _rate_of_long_rows(scored)
        return cls(
            condition=scored.condition,
            stage=start.stage,
            round=scored.round,
            rate=rate,
            answers={
                record.id: record.parsed.labels if record.parsed.outcome == "valid" else None
                for record in scored.results
            },
            packs=[
                record.items
                for record in sorted(scored.scored, key=lambda response: response.sent_s)
                if not record.reached_no_model
            ],
            latencies_s=[response.latency_s for response in scored.answered],
            refused=frozenset(
                r.items[0] for r in scored.scored if r.is_refused and not r.items[1:]
            ),
        )


def _rate_of_long_rows(scored: ScoredPass) -> float:
    """Return how many long rows a second a full server would finish, from a few sent together.

    Each takes a slot for its own time, unless they are seen to wait for each other.
    """
    responses = scored.responses
    in_slots_s = fmean(response.slot_s for response in responses) / scored.condition.concurrency
    # Those that are sent together start together, so their ends show any waiting.
    together = sorted(responses, key=lambda response: response.sent_s)[
        : scored.condition.concurrency
    ]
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
    return (
        quantiles(times, n=20, method="inclusive")[-1]
        if len(times) > 1
        else max(times, default=None)
    )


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
    _first: dict[str, Labels | None] = field(default_factory=dict)
    _second: dict[str, Labels | None] = field(default_factory=dict)
    _comparisons: dict[tuple[float, ...], tuple[set[str], Comparison]] = field(default_factory=dict)

    def add(self, trial: Trial) -> None:
        """Record a trial, and its answers if they are the reference's."""
        self.trials.append(trial)
        if self.is_reference(trial.condition):
            self._comparisons = {
                key: (rows, found)
                for key, (rows, found) in self._comparisons.items()
                if rows.isdisjoint(trial.answers)
            }
            known = self._second if trial.stage == "repeat" else self._first
            known |= {row: labels for row, labels in trial.answers.items() if not known.get(row)}

    def trust_only(self, load: Load) -> None:
        """Take the reference labels from the baseline at this load alone."""
        trials = self.trials
        self.trials = []
        self.reference_load = load
        self._first = {}
        self._second = {}
        self._comparisons = {}
        for trial in trials:
            self.add(trial)

    def is_reference(self, condition: Condition) -> bool:
        """Return whether a condition's answers are the labels to keep."""
        return condition.setup == self.baseline and self.reference_load in (None, condition.load)

    def labels_alike(self, first: Condition, second: Condition) -> bool:
        """Return whether what is seen of one condition's labels also holds for the other."""
        return first == second if self.reference_load else first.setup == second.setup

    def of(self, condition: Condition, *stages: Stage) -> list[Trial]:
        """Return a condition's trials in some stages."""
        return [t for t in self.trials if t.stage in stages and t.condition == condition]

    def alike(self, condition: Condition, *stages: Stage) -> list[Trial]:
        """Return the trials in some stages that bear on a condition's labels."""
        in_stages = (trial for trial in self.trials if trial.stage in stages)
        return [trial for trial in in_stages if self.labels_alike(trial.condition, condition)]

    def has_reference(self, row: str) -> bool:
        """Return whether the reference was asked about a row."""
        return row in self._first

    def other_answers(self, condition: Condition) -> Mapping[str, Labels | None]:
        """Return further answers by row that show how much a confirmed condition's labels vary.

        They are the baseline's. There are none unless that was seen to vary itself.
        """
        if self.aim.keep != "labels" or not self.baseline_is_noisy:
            return {}
        return self._second if self.is_reference(condition) else self._first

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
        return len(self._second)

    @property
    def baseline_is_noisy(self) -> bool:
        """Whether the baseline has given any row two different valid answers."""
        pairs = ((again, self._first.get(row)) for row, again in self._second.items())
        return any(first and again and again != first for again, first in pairs)

    def rows_compared(self, trials: Iterable[Trial]) -> int:
        """Count the rows of `trials` that were also sent to the baseline."""
        return len({row for trial in trials for row in trial.answers} & self._first.keys())

    def compare(self, trials: Sequence[Trial], alpha: float = ALPHA) -> Comparison:
        """Compare the trials' labels with the baseline's, or their accuracy in the worst field."""
        if (key := (alpha, *map(id, trials))) not in self._comparisons:
            self._comparisons[key] = set(rows_of(trials)), self._compare(trials, alpha)
        return self._comparisons[key][1]

    def tables(self, trials: Sequence[Trial]) -> tuple[AnswerTable, AnswerTable]:
        """Return the reference's answers and the trials' first, on the rows that both have."""
        first = {row: [labels] for row, labels in self._first_answers(trials).items()}
        reference = {
            row: [known[row] for known in (self._first, self._second) if row in known]
            for row in first
        }
        baseline = self.baseline.under(self.reference_load or Load(0))
        paths = next((labels for (labels,) in first.values() if labels), None)
        return (
            AnswerTable(baseline, self.fields, reference, self.references, planned_repeats=1),
            AnswerTable(
                trials[0].condition if trials else baseline,
                [Field(path) for path in paths] if paths else self.fields,
                first,
            ),
        )

    def _compare(self, trials: Sequence[Trial], alpha: float) -> Comparison:
        reference, candidate = self.tables(trials)
        left = set(candidate.answers)
        packs = []
        for pack in (pack for trial in trials for pack in trial.packs):
            packs.append([row for row in pack if row in left])
            left.difference_update(pack)
        sample = GrowingSample(self.aim.tolerance, alpha, packs, self.weights)
        if trials and trials[0].stage == "search":
            sample = replace(sample, margin=_SEARCH_MARGIN)
        return compare(reference, candidate, sample, self.aim.keep)

    def violation(self, trials: Sequence[Trial], alpha: float = ALPHA) -> ViolationKind | None:
        """Return what is clearly wrong. Rejecting early risks only speed, so the bar is low."""
        invalid = self._invalid_answers(trials)
        is_often = invalid.count(True) > max(1.5, 2 * (1 - _MIN_VALID) * len(invalid))
        if is_often or invalid_share(trials) == 1:
            return "invalid"
        if self.aim.max_p95 and (p95_s(trials) or 0) > self.aim.max_p95:
            return "p95"
        if self.compare(trials, alpha).missing_fields:
            return "fields"
        return "labels" if self.compare(trials, alpha).verdict == "fail" else None

    def is_valid_enough(self, trials: Sequence[Trial]) -> bool:
        """Return whether 99% of the answers are valid, apart from rows that the baseline fails."""
        invalid = self._invalid_answers(trials)
        return invalid.count(True) <= (1 - _MIN_VALID + 1e-9) * len(invalid)

    def _invalid_answers(self, trials: Sequence[Trial]) -> list[bool]:
        """Say of each answer whether it is invalid, leaving out rows that the baseline may fail."""
        answers = [
            (row, labels)
            for trial in trials
            for row, labels in trial.answers.items()
            if row not in trial.refused or self._first.get(row)
        ]
        if not self.is_reference(trials[0].condition) and None in self._first.values():
            answers = [(row, labels) for row, labels in answers if self._first.get(row)]
        return [labels is None for _, labels in answers]

    def _first_answers(self, trials: Sequence[Trial]) -> dict[str, Labels | None]:
        """Return the trials' first answer to each row that the reference has, as they were sent."""
        answers: dict[str, Labels | None] = {}
        for trial in trials:
            for row in rows_of([trial]):
                if row in self._first:
                    answers.setdefault(row, trial.answers[row])
        return answers
