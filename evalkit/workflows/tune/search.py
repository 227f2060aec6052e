"""The search: short trials, one change at a time from the best so far. It only ever rejects."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from evalkit.analysis.tuning.evidence import Trial, invalid_share
from evalkit.analysis.tuning.status import MIN_SPEEDUP
from evalkit.store.conditions import Condition, Load, Setup
from evalkit.store.race import Setting
from evalkit.store.rules import KNEE_SHARE
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.workflows.race.load_search import climb
from evalkit.workflows.tune.trials import TrialRunner


@dataclass(frozen=True)
class Space:
    """The backends, settings and concurrency levels that a search may try."""

    levels: Mapping[str, list[int]]  # by backend, rising; the first backend is the baseline's
    settings: Mapping[str, Setting]

    def families(self) -> list[list[str]]:
        """Return the names of the settings of each backend that the user named."""
        families: dict[str, list[str]] = {}
        for name in self.levels:
            setting = self.settings.get(name)
            families.setdefault(setting.backend if setting else name, []).append(name)
        return list(families.values())

    def keys_of(self, backend: str) -> list[str]:
        """Return the keys that a backend's settings vary."""
        return list(self.settings[backend].values) if backend in self.settings else []

    def neighbours(self, backend: str, key: str) -> list[str]:
        """Return the settings of the same backend that differ from `backend` in `key` alone."""
        setting = self.settings[backend]
        return [
            name
            for name, other in self.settings.items()
            if name != backend and other.backend == setting.backend
            if other.values | {key: setting.values[key]} == setting.values
        ]


_FEWEST_ROWS, _ROWS_FOR_LABELS = 8, 24
_CHEAP_SHARE = 0.03  # of the time left
_CLEARLY_SLOWER = 0.4
_SWEEPS = 2
_INVALID_SHARE_MARGIN = 0.2  # between the invalid shares of two short trials


class OutOfTime(Exception):
    """The search must stop, because the remaining time is needed for confirmation."""


@dataclass
class Search:
    """A coordinate search over variants, concurrency and settings, starting from the baseline."""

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
        """Run the search, and return whether it finished before its time ran out."""
        first = next(iter(self.space.levels))
        if not await self.runner.variants_of(first):
            return True
        try:
            await self._climb(Setup(first, DEFAULT_VARIANT), self.space.levels[first][0])
            if self.baseline and self.baseline.rate:
                await self._improve(self.baseline)
                for family in self.space.families()[1:]:
                    await self._search_family(family)
        except OutOfTime:
            return False
        return True

    def finalists(self) -> list[Condition]:
        """Return each remaining setup at the lightest of its best loads, fastest first."""
        if self.baseline is None:
            return []
        best: dict[Setup, Trial] = {}
        fastest: dict[Setup, float] = {}
        for trial in sorted(filter(None, self._tried.values()), key=lambda trial: -trial.rate):
            setup = trial.condition.setup
            if self._is_acceptable(trial) and trial.rate > MIN_SPEEDUP * self.baseline.rate:
                ties = trial.rate * MIN_SPEEDUP >= fastest.setdefault(setup, trial.rate)
                if ties and trial.condition.load <= best.get(setup, trial).condition.load:
                    best[setup] = trial
        for setup in best:
            # Another batch size can change labels by itself, which a small gain is not worth.
            alike = self._tried.get(setup.under(self.baseline.condition.load))
            if alike and self._is_acceptable(alike) and alike.rate >= KNEE_SHARE * fastest[setup]:
                best[setup] = alike
        best.pop(self.baseline.condition.setup, None)
        return [trial.condition for trial in best.values()]

    async def _search_family(self, family: list[str]) -> None:
        """Search another backend from its first working setting, at the best variant and load."""
        assert self._best
        lead = self._best.condition
        for backend in family:
            self._require_time_for(self.runner.start_s(lead.on(backend)))
            if variants := await self.runner.variants_of(backend):
                break
        for variant in dict.fromkeys([lead.variant, DEFAULT_VARIANT]):
            trial = (
                await self._climb(Setup(backend, variant), lead.concurrency)
                if variant in variants
                else None
            )
            if trial:
                if trial.rate > _CLEARLY_SLOWER * self._best.rate or variant != lead.variant:
                    await self._improve(trial)
                return

    async def _improve(self, best: Trial) -> None:
        """Vary the variant, the concurrency and each setting in turn, keeping what is faster."""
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
                    self._require_time_for(self.runner.start_s(other := best.condition.on(backend)))
                    if other.variant in await self.runner.variants_of(backend):
                        best = self._better(best, await self._try(other))
            if best is before:
                return

    async def _climb(self, setup: Setup, start: int) -> Trial | None:
        """Raise the concurrency while the rate grows, or lower it while a limit is broken."""
        levels = self.space.levels[setup.backend]
        at = max(sum(level <= start for level in levels) - 1, 0)
        is_baseline, began_s = setup == self.runner.evidence.baseline, 0.0
        best: Trial | None = None

        async def rate_at(level: int) -> float | None:
            nonlocal best, began_s
            began_s, trial = self.runner.left_s, await self._try(setup.under(Load(level)))
            if trial is None or not (
                self._is_acceptable(trial) or (is_baseline and self._is_usable_baseline(trial))
            ):
                return None
            best = trial if best is None or trial.rate > best.rate * MIN_SPEEDUP else best
            if is_baseline:
                self.baseline = best
            return trial.rate

        def flat_steps() -> int:
            """Allow a second step without a gain only where steps are cheap."""
            return 2 if began_s - self.runner.left_s < _CHEAP_SHARE * began_s else 1

        await climb(levels[at:], rate_at, flat_steps)
        for level in reversed(levels[:at] if best is None else []):
            trial = await self._try(setup.under(Load(level)))
            if trial is None or self._changes_labels(setup) or self._is_acceptable(trial):
                return trial if trial and self._is_acceptable(trial) else None
        return best

    async def _try(self, condition: Condition) -> Trial | None:
        if condition not in self._tried and not self._changes_labels(condition.setup):
            rows = self._next_rows(condition)
            self._tried[condition] = trial = await self.runner.run(condition, "search", 1, rows)
            if trial:
                await self._measure_baseline_noise(trial)
                self._best = self._better(self._best or trial, trial)
                self.on_best(self.baseline or trial, self._best)
        return self._tried.get(condition)

    def _next_rows(self, condition: Condition) -> list[str]:
        """Return a trial's rows. Every setup goes through the rows in the same order."""
        size, used = (
            self.runner.items_per_request(condition.setup),
            self._rows_used[condition.setup],
        )
        count = max(2 * condition.concurrency * size, _FEWEST_ROWS)
        if self._best:
            if _ROWS_FOR_LABELS / self._best.rate < _CHEAP_SHARE * self.runner.left_s:
                count = max(count, _ROWS_FOR_LABELS - used)
            if not self.runner.evidence.of(condition, "search"):
                known = max((trial.rate for trial in self._trials_of(condition.setup)), default=0)
                self._require_time_for(
                    self.runner.start_s(condition) + 2 * count / (known or self._best.rate)
                )
        count = min(count + -count % size, len(self.rows))
        self._rows_used[condition.setup] += count
        return list(islice(cycle(self.rows), used, used + count))

    async def _measure_baseline_noise(self, trial: Trial) -> None:
        """Have the baseline answer its rows again, once, and only if some setup's labels differ."""
        evidence, baseline = self.runner.evidence, self.baseline
        if baseline and evidence.aim.keep == "labels" and not evidence.repeated_rows:
            labelled = min(self._rows_used[evidence.baseline], 2 * _ROWS_FOR_LABELS)
            cost_s = self.runner.start_s(baseline.condition) + labelled / baseline.rate
            if (
                evidence.any_label_differs([trial])
                and cost_s < 3 * _CHEAP_SHARE * self.runner.left_s
            ):
                await self.runner.run(baseline.condition, "repeat", 0, self.rows[:labelled])

    def _require_time_for(self, next_s: float) -> None:
        """Raise OutOfTime if spending `next_s` would leave too little to confirm a finalist."""
        baseline, best = self.baseline, self._best
        is_late = baseline and best and self.runner.left_s - next_s < self.reserve_s(baseline, best)
        if is_late and self.finalists():
            raise OutOfTime

    def _trials_of(self, setup: Setup) -> list[Trial]:
        return [trial for trial in self._tried.values() if trial and trial.condition.setup == setup]

    def _changes_labels(self, setup: Setup) -> bool:
        """Return whether a setup's otherwise sound trials, pooled, change too many labels."""
        sound = [
            trial
            for trial in self._trials_of(setup)
            if self.runner.evidence.violation([trial]) in (None, "labels")
        ]
        return bool(sound) and self.runner.evidence.violation(sound) == "labels"

    def _is_acceptable(self, trial: Trial) -> bool:
        """Return whether a trial meets the limits, and its setup is not seen to change labels."""
        violation = self.runner.evidence.violation([trial])
        return violation in (None, "labels") and not self._changes_labels(trial.condition.setup)

    def _is_usable_baseline(self, trial: Trial) -> bool:
        """Return whether a trial that misses a limit can be the baseline.

        A baseline that misses a limit still gives the labels to keep, and the rate to beat.
        """
        if (best := self.baseline) is None:
            return True
        faults = {self.runner.evidence.violation([candidate]) for candidate in (best, trial)}
        return (
            faults == {"invalid"}
            and invalid_share([trial]) < invalid_share([best]) + _INVALID_SHARE_MARGIN
        )

    def _better(self, best: Trial, other: Trial | None) -> Trial:
        """Return `other` if it is faster and looks likely to be confirmed, or else `best`."""
        if other is None or other.rate <= best.rate or not self._is_acceptable(other):
            return best
        comparison = self.runner.evidence.compare(self._trials_of(other.condition.setup))
        return other if comparison.share <= self.runner.evidence.aim.tolerance else best
