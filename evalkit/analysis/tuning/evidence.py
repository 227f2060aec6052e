"""A tune's trials, and the comparison of each setup's labels with the baseline's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, quantiles
from typing import Literal

from evalkit.analysis.comparison.growing_sample import GrowingEstimate, GrowingSample
from evalkit.analysis.comparison.rule import (
    ALPHA,
    LabelComparison,
    PairedField,
    compare_accuracy,
    compare_labels,
)
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.stats.agreement import Row
from evalkit.store.conditions import Condition, Setup
from evalkit.store.tuning import Stage, TuneGoal
from evalkit.task.fields import Field

Labels = Mapping[str, str | None]  # by field; the task's own label comes first
ViolationKind = Literal["invalid", "p95", "fields", "labels"]
Comparison = LabelComparison[GrowingEstimate]

_MIN_VALID = 0.99
_SEARCH_MARGIN = 1.3  # standard errors; the search never looks again at what it rejects
_WORST_FIRST = ("changed", "undecided", "kept")


@dataclass(frozen=True)
class Trial:
    """One pass of a tune: a condition's rate, answers and latencies on some rows."""

    condition: Condition
    stage: Stage
    round: int
    rate: float
    answers: dict[str, Labels | None]  # by row; None where it is not valid
    packs: list[tuple[str, ...]]  # the rows of each request, in the order they were sent
    latencies_s: list[float]
    sends_per_item: int = 1  # of each row; 2 where a marked copy was timed

    @classmethod
    def of(cls, scored: ScoredPass) -> "Trial":
        """Build a trial from a scored pass."""
        assert scored.facts.start.stage
        return cls(
            condition=scored.condition,
            stage=scored.facts.start.stage,
            round=scored.round,
            rate=scored.valid / scored.seconds,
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
            sends_per_item=2 if scored.facts.copies else 1,
        )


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
    references: Mapping[str, Labels] = field(default_factory=dict)  # by row
    weights: Mapping[str, float] = field(default_factory=dict)  # by row, the heaviest being 1
    trials: list[Trial] = field(default_factory=list)
    _first: dict[str, Labels | None] = field(default_factory=dict)
    _second: dict[str, Labels | None] = field(default_factory=dict)
    _comparisons: dict[tuple[float, ...], Comparison] = field(default_factory=dict)

    def add(self, trial: Trial) -> None:
        """Record a trial, and its answers if they are the baseline's."""
        self.trials.append(trial)
        if trial.condition.setup == self.baseline:
            self._comparisons.clear()
            known = self._second if trial.stage == "repeat" else self._first
            known |= {row: labels for row, labels in trial.answers.items() if row not in known}

    def of(self, condition: Condition, stage: Stage) -> list[Trial]:
        """Return a condition's trials in one stage."""
        return [t for t in self.trials if t.stage == stage and t.condition == condition]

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
            self._comparisons[key] = self._compare(trials, alpha)
        return self._comparisons[key]

    def _compare(self, trials: Sequence[Trial], alpha: float) -> Comparison:
        answers, requests = self._first_answers(trials)
        weights = [self.weights[row] for row in answers] if self.weights else None
        sample = GrowingSample(self.aim.tolerance, alpha, requests, weights)
        if trials and trials[0].stage == "search":
            sample = replace(sample, margin=_SEARCH_MARGIN)
        fields = [self._paired(of_field, answers) for of_field in self.fields]
        if self.aim.keep == "labels":
            return compare_labels(fields, sample)
        by_field = [compare_accuracy(paired, sample) for paired in fields]
        return min(
            [found for found in by_field if found.overall] or by_field,
            key=lambda found: (_WORST_FIRST.index(found.verdict), -found.share),
        )

    def any_label_differs(self, trials: Sequence[Trial]) -> bool:
        """Return whether any request of `trials` counts for or against its setup."""
        overall = self.compare(trials).overall
        return overall is not None and any(loss for loss, _ in overall.observations)

    def violation(self, trials: Sequence[Trial], alpha: float = ALPHA) -> ViolationKind | None:
        """Return what is clearly wrong. Rejecting early risks only speed, so the bar is low."""
        invalid = self._invalid_answers(trials)
        is_often = invalid.count(True) > max(1.5, 2 * (1 - _MIN_VALID) * len(invalid))
        if is_often or invalid_share(trials) == 1:
            return "invalid"
        if self.aim.max_p95 and (p95_s(trials) or 0) > self.aim.max_p95:
            return "p95"
        if self._lacks_a_field(trials):
            return "fields"
        return "labels" if self.compare(trials, alpha).verdict == "changed" else None

    def is_valid_enough(self, trials: Sequence[Trial]) -> bool:
        """Return whether 99% of the answers are valid, apart from rows that the baseline fails."""
        invalid = self._invalid_answers(trials)
        return invalid.count(True) <= (1 - _MIN_VALID + 1e-9) * len(invalid)

    def _invalid_answers(self, trials: Sequence[Trial]) -> list[bool]:
        """Say of each answer whether it is invalid, leaving out rows that the baseline may fail."""
        answers = [pair for trial in trials for pair in trial.answers.items()]
        if trials[0].condition.setup != self.baseline and None in self._first.values():
            answers = [(row, labels) for row, labels in answers if self._first.get(row)]
        return [labels is None for _, labels in answers]

    def _lacks_a_field(self, trials: Sequence[Trial]) -> bool:
        candidate = next((labels for t in trials for labels in t.answers.values() if labels), None)
        baseline = next(filter(None, self._first.values()), {})
        return candidate is not None and any(path not in candidate for path in list(baseline)[1:])

    def _first_answers(
        self, trials: Sequence[Trial]
    ) -> tuple[dict[str, Labels | None], list[range]]:
        """Return the first answer to each row that the baseline has, and each request's rows."""
        answers: dict[str, Labels | None] = {}
        requests = []
        for trial in trials:
            for pack in trial.packs:
                start = len(answers)
                for row in pack:
                    if row in self._first:
                        answers.setdefault(row, trial.answers[row])
                requests.append(range(start, len(answers)))
        return answers, requests

    def _paired(self, of_field: Field, answers: Mapping[str, Labels | None]) -> PairedField:
        def label_in(labels: Labels | None) -> str | None:
            if not labels:
                return None
            # A task's own label that was renamed is still the same field.
            is_first = of_field is self.fields[0]
            return next(iter(labels.values())) if is_first else labels.get(of_field.path)

        def baseline_answers(row: str) -> Row:
            first = label_in(self._first[row])
            return (first, label_in(self._second[row])) if row in self._second else (first,)

        return PairedField(
            of_field,
            [baseline_answers(row) for row in answers],
            [(label_in(labels),) for labels in answers.values()],
            [self.references.get(row, {}).get(of_field.path) for row in answers],
        )
