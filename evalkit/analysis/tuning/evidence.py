"""A tune's passes, and what they show of a setup's labels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev, quantiles
from typing import Literal

from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.record.conditions import Condition, Setup
from evalkit.record.tuning import Aim, Stage

Labels = Mapping[str, str | None]  # by field; the task's own label comes first
Fault = Literal["invalid", "p95", "fields", "labels"]

_FEWEST_CHANGES = 3
_MIN_VALID = 0.99


@dataclass(frozen=True)
class Trial:
    condition: Condition
    stage: Stage
    round: int
    rate: float
    answers: dict[str, Labels | None]  # by row; None where it is not valid
    packs: list[tuple[str, ...]]  # the rows of each request, in the order they were sent
    latencies_s: list[float]

    @classmethod
    def of(cls, one: ScoredPass) -> "Trial":
        assert one.facts.start.stage
        return cls(
            condition=one.condition,
            stage=one.facts.start.stage,
            round=one.round,
            rate=one.valid / one.seconds,
            answers={
                r.id: r.reading.labels if r.reading.outcome == "valid" else None
                for r in one.results
            },
            packs=[
                r.items
                for r in sorted(one.responses, key=lambda response: response.sent_s)
                if not r.reached_no_model
            ],
            latencies_s=[response.latency_s for response in one.answered],
        )


def _agree(ours: Labels | None, theirs: Labels) -> bool:
    """In each of their fields. A task's own label that was renamed is still the same field."""
    if ours is None:
        return False
    (_, first), *others = theirs.items()
    return next(iter(ours.values())) == first and all(ours.get(k) == label for k, label in others)


def p95_s(trials: Iterable[Trial]) -> float | None:
    times = [seconds for one in trials for seconds in one.latencies_s]
    return (
        quantiles(times, n=20, method="inclusive")[-1]
        if len(times) > 1
        else max(times, default=None)
    )


def invalid_share(trials: Sequence[Trial]) -> float:
    return fmean(labels is None for one in trials for labels in one.answers.values())


@dataclass
class Evidence:
    aim: Aim
    baseline: Setup
    references: Mapping[str, Labels]
    trials: list[Trial] = field(default_factory=list)
    _first: dict[str, Labels | None] = field(default_factory=dict)
    _second: dict[str, Labels | None] = field(default_factory=dict)

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        if trial.condition.setup == self.baseline:
            known = self._second if trial.stage == "repeat" else self._first
            known |= {row: labels for row, labels in trial.answers.items() if row not in known}

    def of(self, condition: Condition, stage: Stage) -> list[Trial]:
        return [one for one in self.trials if one.stage == stage and one.condition == condition]

    @property
    def repeated_rows(self) -> int:
        return len(self._second)

    @property
    def baseline_is_noisy(self) -> bool:
        pairs = ((again, self._first.get(row)) for row, again in self._second.items())
        return any(first and again and not _agree(again, first) for again, first in pairs)

    def rows_compared(self, trials: Iterable[Trial]) -> int:
        return len({row for one in trials for row in one.answers} & self._first.keys())

    def losses(self, trials: Iterable[Trial]) -> list[float]:
        """One for each request, from -1 to 1. The items of a pack stand or fall together."""
        losses, seen = [], set[str]()
        for trial in trials:
            for pack in trial.packs:
                own = (self._loss(row, trial.answers[row]) for row in pack if row not in seen)
                if known := [loss for loss in own if loss is not None]:
                    losses.append(fmean(known))
                seen.update(pack)
        return losses

    def fault(self, trials: Sequence[Trial]) -> Fault | None:
        """What is clearly wrong. Rejecting early risks only speed, so the bar is low."""
        rows, invalid = sum(len(one.answers) for one in trials), invalid_share(trials)
        if invalid * rows > max(1.5, 2 * (1 - _MIN_VALID) * rows) or invalid == 1:
            return "invalid"
        if self.aim.max_p95 and (p95_s(trials) or 0) > self.aim.max_p95:
            return "p95"
        if self._lacks_a_field(trials):
            return "fields"
        if not (losses := self.losses(trials)):
            return None
        mean, error = fmean(losses), pstdev(losses) / math.sqrt(len(losses))
        size = max(len(pack) for one in trials for pack in one.packs)
        # A short trial is held to a wider margin, since the search has no second look.
        margin = error * (1.3 if trials[0].stage == "search" else 0.5)
        clear = sum(losses) * size >= _FEWEST_CHANGES and mean - margin > 0.9 * self.aim.tolerance
        return "labels" if clear else None

    def is_valid_enough(self, trials: Sequence[Trial]) -> bool:
        return invalid_share(trials) <= 1 - _MIN_VALID + 1e-9

    def _lacks_a_field(self, trials: Sequence[Trial]) -> bool:
        ours = next((labels for one in trials for labels in one.answers.values() if labels), None)
        theirs = next(filter(None, self._first.values()), {})
        return ours is not None and any(path not in ours for path in list(theirs)[1:])

    def _loss(self, row: str, labels: Labels | None) -> float | None:
        """None for a row that cannot tell."""
        first = self._first.get(row)
        if self.aim.keep == "accuracy":
            if row not in self._first or not (truth := self.references.get(row)):
                return None
            return _agree(first, truth) - _agree(labels, truth)
        if not first:
            return None
        again = self._second.get(row)
        return (not _agree(labels, first)) - bool(again and not _agree(again, first))
