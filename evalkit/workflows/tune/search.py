"""The search: short trials, one change at a time from the best so far. It only ever rejects."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from evalkit.analysis.tuning.evidence import Trial, invalid_share
from evalkit.analysis.tuning.status import WORTH_IT
from evalkit.store.conditions import Condition, Load, Setup
from evalkit.store.race import Setting
from evalkit.store.rules import KNEE_SHARE
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.workflows.race.load_search import climb
from evalkit.workflows.tune.trials import TrialRunner


@dataclass(frozen=True)
class Space:
    levels: Mapping[str, list[int]]  # by backend, rising; the first backend is the baseline's
    settings: Mapping[str, Setting]

    def families(self) -> list[list[str]]:
        """For each backend that the user named, the names of its settings."""
        families: dict[str, list[str]] = {}
        for name in self.levels:
            setting = self.settings.get(name)
            families.setdefault(setting.backend if setting else name, []).append(name)
        return list(families.values())

    def keys_of(self, backend: str) -> list[str]:
        return list(self.settings[backend].values) if backend in self.settings else []

    def neighbours(self, backend: str, key: str) -> list[str]:
        """Its settings that differ from it in that key alone."""
        own = self.settings[backend]
        return [
            name
            for name, other in self.settings.items()
            if name != backend and other.backend == own.backend
            if other.values | {key: own.values[key]} == own.values
        ]


_FEWEST_ROWS, _ROWS_FOR_LABELS = 8, 24
_CHEAP_SHARE = 0.03  # of the time left
_CLEARLY_SLOWER = 0.4
_SWEEPS = 2
_NO_WORSE = 0.2  # between the invalid shares of two short trials


class OutOfTime(Exception):
    """What is left is needed for confirming."""


@dataclass
class Search:
    runner: TrialRunner
    space: Space
    rows: Sequence[str]
    reserve_s: Callable[[Trial, Trial], float]  # for confirming the second against the first
    on_best: Callable[[Trial, Trial], None] = lambda baseline, best: None
    baseline: Trial | None = None
    _best: Trial | None = None
    _tried: dict[Condition, Trial | None] = field(default_factory=dict)
    _rows_used: Counter[Setup] = field(default_factory=Counter)

    async def run(self) -> bool:
        """Returns whether it tried all that it meant to."""
        first = next(iter(self.space.levels))
        if not await self.runner.variants_of(first):
            return True
        try:
            await self._climb(Setup(first, DEFAULT_VARIANT), self.space.levels[first][0])
            if self.baseline and self.baseline.rate:
                await self._improve(self.baseline)
                for family in self.space.families()[1:]:
                    await self._enter(family)
        except OutOfTime:
            return False
        return True

    def finalists(self) -> list[Condition]:
        """Each setup that is left, at the lightest of its best loads. The fastest comes first."""
        if self.baseline is None:
            return []
        best: dict[Setup, Trial] = {}
        fastest: dict[Setup, float] = {}
        for trial in sorted(filter(None, self._tried.values()), key=lambda one: -one.rate):
            setup = trial.condition.setup
            if self._stands(trial) and trial.rate > WORTH_IT * self.baseline.rate:
                ties = trial.rate * WORTH_IT >= fastest.setdefault(setup, trial.rate)
                if ties and trial.condition.load <= best.get(setup, trial).condition.load:
                    best[setup] = trial
        for setup in best:
            # Another batch size can change labels by itself, which a small gain is not worth.
            alike = self._tried.get(setup.under(self.baseline.condition.load))
            if alike and self._stands(alike) and alike.rate >= KNEE_SHARE * fastest[setup]:
                best[setup] = alike
        best.pop(self.baseline.condition.setup, None)
        return [trial.condition for trial in best.values()]

    async def _enter(self, family: list[str]) -> None:
        """Another backend, at its first setting that starts, and as like the best as it can be."""
        assert self._best
        lead = self._best.condition
        for backend in family:
            self._mind_the_time(self.runner.start_s(lead.on(backend)))
            if variants := await self.runner.variants_of(backend):
                break
        for variant in dict.fromkeys([lead.variant, DEFAULT_VARIANT]):
            own = (
                await self._climb(Setup(backend, variant), lead.concurrency)
                if variant in variants
                else None
            )
            if own:
                if own.rate > _CLEARLY_SLOWER * self._best.rate or variant != lead.variant:
                    await self._improve(own)
                return

    async def _improve(self, best: Trial) -> None:
        for _ in range(_SWEEPS):
            before = best
            for variant in await self.runner.variants_of(best.condition.backend):
                other = Condition(best.condition.backend, variant, best.condition.load)
                best = self._better(best, await self._try(other))
            best = self._better(
                best, await self._climb(best.condition.setup, best.condition.concurrency)
            )
            for key in self.space.keys_of(best.condition.backend):
                for backend in self.space.neighbours(best.condition.backend, key):
                    self._mind_the_time(self.runner.start_s(other := best.condition.on(backend)))
                    if other.variant in await self.runner.variants_of(backend):
                        best = self._better(best, await self._try(other))
            if best is before:
                return

    async def _climb(self, setup: Setup, start: int) -> Trial | None:
        """Up the levels while that pays; down them while a limit is broken."""
        levels = self.space.levels[setup.backend]
        at = max(sum(level <= start for level in levels) - 1, 0)
        is_baseline, began_s = setup == self.runner.evidence.baseline, 0.0
        best: Trial | None = None

        async def rate_at(level: int) -> float | None:
            nonlocal best, began_s
            began_s, trial = self.runner.left_s, await self._try(setup.under(Load(level)))
            if trial is None or not (self._stands(trial) or (is_baseline and self._serves(trial))):
                return None
            best = trial if best is None or trial.rate > best.rate * WORTH_IT else best
            if is_baseline:
                self.baseline = best
            return trial.rate

        def flat_steps() -> int:
            """Allow a second step without a gain only where steps are cheap."""
            return 2 if began_s - self.runner.left_s < _CHEAP_SHARE * began_s else 1

        await climb(levels[at:], rate_at, flat_steps)
        for level in reversed(levels[:at] if best is None else []):
            trial = await self._try(setup.under(Load(level)))
            if trial is None or self._changes_labels(setup) or self._stands(trial):
                return trial if trial and self._stands(trial) else None
        return best

    async def _try(self, condition: Condition) -> Trial | None:
        if condition not in self._tried and not self._changes_labels(condition.setup):
            rows = self._next_rows(condition)
            self._tried[condition] = trial = await self.runner.run(condition, "search", 1, rows)
            if trial:
                await self._learn_the_baselines_noise(trial)
                self._best = self._better(self._best or trial, trial)
                self.on_best(self.baseline or trial, self._best)
        return self._tried.get(condition)

    def _next_rows(self, condition: Condition) -> list[str]:
        """Each setup begins with the rows that the baseline began with, and goes on from there."""
        size, used = (
            self.runner.items_per_request(condition.setup),
            self._rows_used[condition.setup],
        )
        count = max(2 * condition.concurrency * size, _FEWEST_ROWS)
        if self._best:
            if _ROWS_FOR_LABELS / self._best.rate < _CHEAP_SHARE * self.runner.left_s:
                count = max(count, _ROWS_FOR_LABELS - used)
            if not self.runner.evidence.of(condition, "search"):
                known = max((one.rate for one in self._of(condition.setup)), default=0)
                self._mind_the_time(
                    self.runner.start_s(condition) + 2 * count / (known or self._best.rate)
                )
        count = min(count + -count % size, len(self.rows))
        self._rows_used[condition.setup] += count
        return list(islice(cycle(self.rows), used, used + count))

    async def _learn_the_baselines_noise(self, trial: Trial) -> None:
        """Once, and only if some setup's labels differ at all."""
        evidence, baseline = self.runner.evidence, self.baseline
        if baseline and evidence.aim.keep == "labels" and not evidence.repeated_rows:
            labelled = min(self._rows_used[evidence.baseline], 2 * _ROWS_FOR_LABELS)
            cost_s = self.runner.start_s(baseline.condition) + labelled / baseline.rate
            if (
                evidence.any_label_differs([trial])
                and cost_s < 3 * _CHEAP_SHARE * self.runner.left_s
            ):
                await self.runner.run(baseline.condition, "repeat", 0, self.rows[:labelled])

    def _mind_the_time(self, next_s: float) -> None:
        baseline, best = self.baseline, self._best
        is_late = baseline and best and self.runner.left_s - next_s < self.reserve_s(baseline, best)
        if is_late and self.finalists():
            raise OutOfTime

    def _of(self, setup: Setup) -> list[Trial]:
        return [one for one in self._tried.values() if one and one.condition.setup == setup]

    def _changes_labels(self, setup: Setup) -> bool:
        sound = [
            one for one in self._of(setup) if self.runner.evidence.fault([one]) in (None, "labels")
        ]
        return bool(sound) and self.runner.evidence.fault(sound) == "labels"

    def _stands(self, trial: Trial) -> bool:
        fault = self.runner.evidence.fault([trial])
        return fault in (None, "labels") and not self._changes_labels(trial.condition.setup)

    def _serves(self, trial: Trial) -> bool:
        """A baseline that misses a limit still gives the labels to keep, and the rate to beat."""
        if (best := self.baseline) is None:
            return True
        faults = {self.runner.evidence.fault([one]) for one in (best, trial)}
        return faults == {"invalid"} and invalid_share([trial]) < invalid_share([best]) + _NO_WORSE

    def _better(self, best: Trial, other: Trial | None) -> Trial:
        """Only what looks likely to be confirmed is built on."""
        if other is None or other.rate <= best.rate or not self._stands(other):
            return best
        comparison = self.runner.evidence.compare(self._of(other.condition.setup))
        return other if comparison.share <= self.runner.evidence.aim.tolerance else best
