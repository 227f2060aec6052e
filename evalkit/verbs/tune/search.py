"""A tune's search: short trials that change one thing at a time from the best setup so far.

The search can reject a setup, but only a confirmation can accept one. Its state is the stored
trials, so running it again costs only the trials that are new.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from evalkit.analysis.growing_sample import measure_noise
from evalkit.store.race import Condition, Load, Setting, Setup
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.verbs.race.preparation import climb
from evalkit.verbs.tune.evidence import (
    MIN_SPEEDUP,
    Evidence,
    Trial,
    invalid_share,
    request_s,
    rows_of,
    timed,
)
from evalkit.verbs.tune.trials import TrialRunner, rows_to_time

_SHAPE_CONCURRENCY = 4  # at which the shapes are compared
_MAX_SWEEPS = 2

ROWS_FOR_LABELS = 24  # on which a setup's labels are compared with the baseline's
_MIN_ROWS_FOR_LABELS = 16  # in a slow setup's first trial
_MIN_ROWS_TO_TIME = 8  # in its later trials

_CHEAP_TIME_SHARE = 0.03  # of the time left
_AFFORDABLE_TIME_SHARE = 3 * _CHEAP_TIME_SHARE

# A backend or a variant is searched no further if it has less than this share of the best rate.
_MIN_BACKEND_RATE_RATIO = 0.4
_MIN_VARIANT_RATE_RATIO = 0.8

_LARGE_CHANGE_SHARE = 0.25  # of labels
_REPEATS_FOR_LARGE_CHANGE = 4  # rows; noise that explains a large change shows in this many
_INVALID_SHARE_MARGIN = 0.2  # between the invalid shares of two short trials


@dataclass(frozen=True)
class Space:
    """The backends, settings and concurrency levels that a search may try."""

    levels: Mapping[str, list[int]]  # by backend, rising; the first backend is the baseline's
    settings: Mapping[str, Setting]

    def families(self) -> list[list[str]]:
        """Group the backends' names into families: each holds all the settings of one backend."""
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


class StopSearch(Exception):
    """Ends the search, to leave time for confirming or because it can no longer save time."""


@dataclass
class Search:
    """A coordinate search over variants, concurrency and settings, starting from the baseline."""

    runner: TrialRunner
    space: Space
    rows: Sequence[str]
    spare_rows: Sequence[str]  # to time a server that has cached the others
    is_set_aside: Callable[[Condition], bool]  # by the outcome of a confirmation
    # Takes the baseline's trial, the best trial and the next step's seconds. May raise StopSearch.
    require_time: Callable[[Trial, Trial, float], None]
    _panel_rows: int = 0  # how many of `rows`, from the start, are the panel's items
    _unmeasurable: set[Condition] = field(default_factory=set)

    @property
    def evidence(self) -> Evidence:
        """The tune's trials so far."""
        return self.runner.evidence

    async def try_shapes(self, panel_items: list[str], *, only_exact: bool) -> Trial | None:
        """Try the baseline and then every variant, on the same rows and at one moderate load.

        Return the baseline's trial, if it could be measured. A slow baseline is tried on the
        panel's items, which it must answer anyway. With `only_exact`, only the variants that give
        its labels by construction are tried.
        """
        setup = self.evidence.baseline
        variants = await self.runner.variants_of(setup.backend)
        if not variants:
            return None
        if first := next(iter(rows_of(self.evidence.trials)), None):
            begins_with_panel = first in panel_items
        else:
            begins_with_panel = not self._is_cheap(self.runner.latency_s(setup))
        if begins_with_panel and panel_items and not self._panel_rows:
            self.rows = [*panel_items, *self.rows]
            self._panel_rows = len(panel_items)
        base = await self._time_baseline(setup)
        if base and base.rate:
            for variant in variants:
                condition = Condition(setup.backend, variant, base.condition.load)
                if self.evidence.is_exact(condition) or not only_exact:
                    await self._measure(condition, compares_shapes=True)
        return base

    async def improve(self, base: Trial) -> None:
        """Search the load and the settings with the cheapest shape, and then the other backends."""
        await self._coordinate_search(base)
        if self.evidence.aim.max_p95:  # the best load of another shape may break the limit
            await self._search_concurrency(base.condition.setup, base.condition.concurrency)
        for family in self.space.families()[1:]:
            await self._search_family(family, self.leader() or base)
        while (leader := self.leader()) is not None:
            await self._search_concurrency(leader.condition.setup, leader.condition.concurrency)
            if self.leader() is leader:
                return

    def leader(self) -> Trial | None:
        """Return the fastest trial that may keep the labels, if it beats the baseline."""
        base = self.baseline_trial()
        rivals = [t for t in self._timed_trials() if not self.evidence.is_reference(t.condition)]
        faster = (t for t in rivals if base and self._speedup(t, base) > MIN_SPEEDUP)
        return _best_trial([t for t in faster if self._is_acceptable(t)])

    def baseline_condition(self) -> Condition | None:
        """Return the baseline at the load that was best for its backend."""
        if (base := self.baseline_trial()) is None:
            return None
        if self._is_baseline_load_fixed():
            return base.condition
        backend = self.evidence.baseline.backend
        on_backend = [trial for trial in self._timed_trials() if trial.condition.backend == backend]
        best = _best_trial([trial for trial in on_backend if self._is_acceptable(trial)])
        if best is None or self._speedup(best, base) <= MIN_SPEEDUP:
            return base.condition
        return self.evidence.baseline.under(best.condition.load)

    def baseline_trial(self) -> Trial | None:
        """Return the baseline's best usable trial, or else its trial at the lowest load."""
        trials = self._baseline_trials()
        best = _best_trial([trial for trial in trials if self._is_usable(trial)])
        return best or min(trials, key=lambda trial: trial.condition.load, default=None)

    async def _time_baseline(self, setup: Setup) -> Trial | None:
        """Time the baseline at a moderate load, or at a lower one if that breaks a limit."""
        best = None
        wanted = 1 if self.evidence.reference_load else _SHAPE_CONCURRENCY
        highest = self._level_up_to(setup.backend, wanted)
        for level in reversed([n for n in self.space.levels[setup.backend] if n <= highest]):
            if (trial := await self._measure(setup.under(Load(level)))) is None:
                continue
            violation = self.evidence.violation([trial])
            if best and violation == "invalid" and _is_as_valid(best, trial):
                break
            best = trial
            if not violation:
                break
        return best

    async def _search_family(self, family: list[str], lead: Trial) -> None:
        """Search another backend from its first working setting, at the best variant and load."""
        if not self.evidence.can_be_chosen(lead.condition.on(family[0])):
            return
        for backend in family:
            if not any(trial.condition.backend == backend for trial in self._timed_trials()):
                self._require_time(self.runner.start_s(lead.condition.on(backend)))
            if variants := await self.runner.variants_of(backend):
                break
        for variant in dict.fromkeys([lead.condition.variant, DEFAULT_VARIANT]):
            if variant not in variants:
                continue
            setup = Setup(backend, variant)
            if trial := await self._search_concurrency(setup, lead.condition.concurrency):
                is_competitive = _rate(trial) > _MIN_BACKEND_RATE_RATIO * _rate(lead)
                if is_competitive or variant != lead.condition.variant:
                    await self._coordinate_search(trial)
                return

    async def _coordinate_search(self, best: Trial) -> None:
        """Vary the variant, the concurrency and each setting in turn, keeping what is faster."""
        first_load = best.condition.load  # the first sweep compares all variants at this load
        for sweep in range(_MAX_SWEEPS):
            before = best
            backend = best.condition.backend
            for variant in await self.runner.variants_of(backend):
                setup = Setup(backend, variant)
                if variant == best.condition.variant or self._is_much_slower(setup, best):
                    continue
                load = best.condition.load if sweep else first_load
                best = self._pick_better(best, await self._measure(setup.under(load)))
            trial = await self._search_concurrency(best.condition.setup, best.condition.concurrency)
            best = self._pick_better(best, trial)
            for key in self.space.keys_of(backend):
                for neighbour in self.space.neighbours(best.condition.backend, key):
                    other = best.condition.on(neighbour)
                    if not self.evidence.can_be_chosen(other):
                        continue  # before its server is started
                    if not self._trial_for(other):
                        self._require_time(self.runner.start_s(other))
                    if other.variant in await self.runner.variants_of(neighbour):
                        best = self._pick_better(best, await self._measure(other))
            if best is before:
                return

    async def _search_concurrency(self, setup: Setup, start: int) -> Trial | None:
        """Raise the concurrency while the rate grows, or else lower it while the rate holds."""
        levels = self.space.levels[setup.backend]
        at = levels.index(self._level_up_to(setup.backend, start))
        last_step_s = 0.0
        usable = list[Trial]()

        async def rate_at(level: int) -> float | None:
            nonlocal last_step_s
            trial = await self._measure(setup.under(Load(level)))
            if trial is None or not self._is_usable(trial):
                return None
            last_step_s = request_s(trial) * len(trial.packs) + self.runner.start_s(trial.condition)
            usable.append(trial)
            return trial.rate

        def max_flat_steps() -> int:
            """Allow a second step without a gain only where steps are cheap."""
            return 2 if 2 * last_step_s < _CHEAP_TIME_SHARE * self.runner.left_s else 1

        await climb(levels[at:], rate_at, max_flat_steps)
        for level in reversed(levels[:at]):
            best = _best_trial(usable)
            if best and best.condition.concurrency > levels[levels.index(level) + 1]:
                break
            if best and not self._trial_for(setup.under(Load(level))) and max_flat_steps() < 2:
                break  # a lower load that is no faster is not worth a costly trial
            await rate_at(level)
        return _best_trial(usable)

    async def _measure(
        self, condition: Condition, *, compares_shapes: bool = False
    ) -> Trial | None:
        """Return a condition's timed trial, running one if it has none and is not ruled out."""
        is_reference = self.evidence.is_reference(condition)
        if trial := self._trial_for(condition):
            if self.evidence.reference_load and not is_reference:
                # Its labels were compared with a reference that has since been replaced.
                await self._label_untimed(condition, self._rows_to_compare(condition))
            return trial
        if condition in self._unmeasurable or self._is_ruled_out(condition):
            return None
        compared = self._rows_to_compare(condition)
        count = self._trial_size(condition, compares_shapes)
        answered = rows_of(self.evidence.trials_for_labels(condition, "search"))
        others = [row for row in self.rows if row not in answered and row not in compared]
        rows = list(dict.fromkeys([*compared, *others, *self.rows]))[: max(count, len(compared))]
        # Cached rows would inflate the rate, so time others if there are enough.
        if len(self.runner.unseen(condition.setup, rows)) < len(rows):
            candidates = [row for row in [*self.rows, *self.spare_rows] if row not in compared]
            unseen = self.runner.unseen(condition.setup, candidates)
            if len(unseen) >= count:
                await self._label_untimed(condition, compared)
                rows = unseen[:count]
        if (trial := await self.runner.run(condition, "search", rows)) is None:
            self._unmeasurable.add(condition)
        elif not self.evidence.has_reference_labels(condition):
            await self._measure_noise(condition)
        return trial

    async def _label_untimed(self, condition: Condition, rows: list[str]) -> None:
        """Get labels for rows that cannot be timed."""
        if rows:
            await self.runner.run(condition, "search", rows, timed=False)
            await self._measure_noise(condition)

    def _rows_to_compare(self, condition: Condition) -> list[str]:
        """Return the rows on which all setups are compared, less those that this one answered."""
        if self.evidence.is_reference(condition):
            return [
                row for row in self.rows[: self._panel_rows] if not self.evidence.has_reference(row)
            ]
        if self.evidence.is_exact(condition):
            return []
        count = self._panel_rows or ROWS_FOR_LABELS
        shared = [row for row in self.rows if self.evidence.has_reference(row)][:count]
        answered = rows_of(self.evidence.trials_for_labels(condition, "search"))
        return [row for row in shared if row not in answered]

    def _trial_size(self, condition: Condition, compares_shapes: bool) -> int:
        """Return how many rows to time. Raises StopSearch if there is no time for them."""
        runner = self.runner
        per_request = runner.rows_per_request(condition.setup)
        known = [request_s(t) for t in self._timed_trials() if t.condition.setup == condition.setup]
        row_s = (min(known, default=0) or runner.latency_s(condition.setup)) / per_request
        if self._is_cheap(row_s):
            min_rows = ROWS_FOR_LABELS
        elif known:
            min_rows = _MIN_ROWS_TO_TIME
        else:
            min_rows = _MIN_ROWS_FOR_LABELS
        count = max(rows_to_time(runner, condition), min_rows)
        cost_s = runner.start_s(condition) + count * row_s
        if not compares_shapes or cost_s > _AFFORDABLE_TIME_SHARE * runner.left_s:
            self._require_time(cost_s)
        count += -count % per_request  # round up to whole requests
        return min(count, len(self.rows))

    def _is_cheap(self, row_s: float) -> bool:
        """Return whether a whole trial of such rows takes only a little of the time left."""
        return ROWS_FOR_LABELS * row_s < _CHEAP_TIME_SHARE * self.runner.left_s

    async def _measure_noise(self, condition: Condition) -> None:
        """Have the baseline answer again where a condition's labels differ, if that is cheap."""
        runner = self.runner
        base = self.baseline_trial()
        trials = self.evidence.trials_for_labels(condition, "search")
        compare = partial(self.evidence.compare, trials)

        async def repeat(rows: list[str]) -> None:
            if not self.evidence.baseline_is_noisy and (compare().share or 0) > _LARGE_CHANGE_SHARE:
                rows = rows[: max(_REPEATS_FOR_LARGE_CHANGE - self.evidence.repeated_rows, 0)]
            if base and rows:
                cost_s = runner.start_s(base.condition) + len(rows) * request_s(base)
                if cost_s < _AFFORDABLE_TIME_SHARE * runner.left_s:
                    await runner.run(base.condition, "repeat", rows[:ROWS_FOR_LABELS], timed=False)

        await measure_noise(compare, repeat)

    def _require_time(self, next_s: float) -> None:
        if (base := self.baseline_trial()) and base.rate:
            self.require_time(base, self.leader() or base, next_s)

    def _timed_trials(self) -> list[Trial]:
        return [trial for trial in timed(self.evidence.trials) if trial.stage == "search"]

    def _baseline_trials(self) -> list[Trial]:
        return [t for t in self._timed_trials() if self.evidence.is_reference(t.condition)]

    def _trial_for(self, condition: Condition) -> Trial | None:
        return next(iter(timed(self.evidence.of(condition, "search"))), None)

    def _level_up_to(self, backend: str, wanted: int) -> int:
        """Return a backend's highest level up to `wanted`, or else its lowest."""
        levels = self.space.levels[backend]
        return max((level for level in levels if level <= wanted), default=levels[0])

    def _is_baseline_load_fixed(self) -> bool:
        """Return whether a latency limit or its labels restrict the baseline's load."""
        return bool(self.evidence.reference_load or self.evidence.aim.max_p95)

    def _speedup(self, trial: Trial, base: Trial) -> float:
        """Return how many times as fast as the baseline a setup is.

        A higher load on the same backend would speed up the baseline too. So, unless its load is
        fixed, the setup's trial at the baseline's load is used where there is one.
        """
        if not base.rate:
            return 0.0
        is_same_backend = trial.condition.backend == base.condition.backend
        is_higher = trial.condition.load > base.condition.load
        if is_same_backend and is_higher and not self._is_baseline_load_fixed():
            trial = self._trial_for(trial.condition.setup.under(base.condition.load)) or trial
        return _rate(trial) / base.rate

    def _is_much_slower(self, setup: Setup, best: Trial) -> bool:
        """Return whether a setup was much slower than the best one's, at a load that both had."""
        pairs = (
            (trial, self._trial_for(best.condition.setup.under(trial.condition.load)))
            for trial in self._timed_trials()
            if trial.condition.setup == setup
        )
        return any(
            other and _rate(trial) < _MIN_VARIANT_RATE_RATIO * _rate(other)
            for trial, other in pairs
        )

    def _is_ruled_out(self, condition: Condition) -> bool:
        """Return whether a condition cannot be chosen, or changes labels in sound trials."""
        if self.evidence.is_reference(condition):
            return False
        if self.is_set_aside(condition) or not self.evidence.can_be_chosen(condition):
            return True
        trials = self.evidence.trials_for_labels(condition, "search")
        sound = [trial for trial in trials if self.evidence.violation([trial]) in (None, "labels")]
        return bool(sound) and self.evidence.violation(sound) == "labels"

    def _is_acceptable(self, trial: Trial) -> bool:
        """Return whether a trial meets the limits, and its setup is not seen to change labels."""
        violation = self.evidence.violation([trial])
        return violation in (None, "labels") and not self._is_ruled_out(trial.condition)

    def _is_usable(self, trial: Trial) -> bool:
        """Return whether a trial is acceptable, or is the baseline's and no worse than its others.

        A baseline that gives invalid answers still gives the labels to keep, and the rate to beat.
        """
        is_reference = self.evidence.is_reference(trial.condition)
        if not is_reference or self.evidence.violation([trial]) != "invalid":
            return self._is_acceptable(trial)
        return all(
            self.evidence.violation([other]) and _is_as_valid(trial, other)
            for other in self._baseline_trials()
        )

    def _pick_better(self, best: Trial, other: Trial | None) -> Trial:
        """Return `other` if it is faster and looks likely to be confirmed, or else `best`."""
        if other is None or not self._is_acceptable(other):
            return best
        to_beat = _rate(best)
        is_other_setup = other.condition.setup != best.condition.setup
        if is_other_setup and self.evidence.is_reference(best.condition):
            to_beat *= MIN_SPEEDUP
        if _rate(other) <= to_beat and self._is_usable(best):
            return best
        if self.evidence.is_reference(other.condition):
            return other
        comparison = self.evidence.compare(
            self.evidence.trials_for_labels(other.condition, "search")
        )
        if (comparison.share or 0) <= self.evidence.aim.tolerance:
            return other
        return best


def _rate(trial: Trial) -> float:
    return trial.rate or 0.0


def _best_trial(trials: list[Trial]) -> Trial | None:
    """Return the fastest trial, or one of its setup that is nearly as fast at a lower load."""
    if not trials:
        return None
    fastest = max(trials, key=_rate)
    same_setup = (trial for trial in trials if trial.condition.setup == fastest.condition.setup)
    ties = (trial for trial in same_setup if _rate(trial) * MIN_SPEEDUP >= _rate(fastest))
    return min(ties, key=lambda trial: trial.condition.load)


def _is_as_valid(trial: Trial, other: Trial) -> bool:
    """Return whether a trial's share of invalid answers is not clearly above another's."""
    return invalid_share([trial]) < invalid_share([other]) + _INVALID_SHARE_MARGIN
