"""The search: short trials, one change at a time from the best so far. It only ever rejects.

It keeps no state but the trials, so running it again costs only the trials that are new.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from evalkit.analysis.growing_sample import measure_noise
from evalkit.store.race import Condition, Load, Setting, Setup
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.verbs.race.preparation import climb
from evalkit.verbs.tune.evidence import MIN_SPEEDUP, Trial, invalid_share, request_s, rows_of, timed
from evalkit.verbs.tune.trials import TrialRunner, rows_to_time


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


_SHAPE_CONCURRENCY = 4  # at which the shapes are compared
_MIN_ROWS_TO_TIME = 8
_MIN_ROWS_FOR_LABELS = 16
ROWS_FOR_LABELS = 24
_CHEAP_TIME_SHARE = 0.03  # of the time left
_MIN_BACKEND_RATE_RATIO = 0.4
_MIN_VARIANT_RATE_RATIO = 0.8
_MAX_SWEEPS = 2
_LARGE_CHANGE_SHARE = 0.25  # share of labels
_REPEATS_FOR_LARGE_CHANGE = 4  # noise that explains a large change shows in so many
_INVALID_SHARE_MARGIN = 0.2  # between the invalid shares of two short trials


class StopSearch(Exception):
    """The search ends here: the time is needed for confirming, or no gain could repay it."""


@dataclass
class Search:
    """A coordinate search over variants, concurrency and settings, starting from the baseline."""

    runner: TrialRunner
    space: Space
    rows: Sequence[str]
    spare_rows: Sequence[str]  # to time a server that has cached the others
    is_set_aside: Callable[[Condition], bool]  # by the confirmation
    # Takes the baseline's trial, the best trial and the next step's seconds. May raise StopSearch.
    require_time: Callable[[Trial, Trial, float], None]
    _panel_rows: int = 0  # where the rows begin with the panel's items
    _unmeasurable: set[Condition] = field(default_factory=set)  # they could not be measured

    async def try_shapes(self, panel_items: list[str]) -> Trial | None:
        """Try the baseline and then every variant, on the same rows and at one moderate load.

        Return the baseline's trial, if it could be measured. A slow baseline is tried on the
        panel's items, which it must answer anyway.
        """
        setup = self.runner.evidence.baseline
        variants = await self.runner.variants_of(setup.backend)
        if not variants:
            return None
        if first := next(iter(rows_of(self.runner.evidence.trials)), None):
            begins_with_panel = first in panel_items
        else:
            begins_with_panel = not self._is_cheap(self.runner.latency_s(setup))
        if begins_with_panel and panel_items and not self._panel_rows:
            self.rows = [*panel_items, *self.rows]
            self._panel_rows = len(panel_items)
        base = await self._time_baseline(setup)
        for variant in variants if base and base.rate else ():
            assert base
            await self._measure(
                Condition(setup.backend, variant, base.condition.load), compares_shapes=True
            )
        return base

    async def improve(self, base: Trial) -> None:
        """Search the load and the settings with the cheapest shape, and then the other backends."""
        await self._coordinate_search(base)
        if self.runner.evidence.aim.max_p95:  # the best load of another shape may break the limit
            await self._search_concurrency(base.condition.setup, base.condition.concurrency)
        for family in self.space.families()[1:]:
            await self._search_family(family, self.leader() or base)
        while (leader := self.leader()) is not None:
            await self._search_concurrency(leader.condition.setup, leader.condition.concurrency)
            if self.leader() is leader:
                return

    def leader(self) -> Trial | None:
        """Return the fastest trial that may keep the labels, if it beats the baseline."""
        evidence = self.runner.evidence
        base = self.baseline_trial()
        rivals = [t for t in self._timed_trials() if not evidence.is_reference(t.condition)]
        faster = (t for t in rivals if base and self._speedup(t, base) > MIN_SPEEDUP)
        return self._best_trial([t for t in faster if self._is_acceptable(t)])

    def baseline_condition(self) -> Condition | None:
        """Return the baseline at the load that was best for its backend."""
        evidence = self.runner.evidence
        own = self.baseline_trial()
        if own is None or evidence.reference_load or evidence.aim.max_p95:
            return own.condition if own else None
        backend = evidence.baseline.backend
        there = [
            t
            for t in self._timed_trials()
            if t.condition.backend == backend and self._is_acceptable(t)
        ]
        best = self._best_trial(there)
        if best is None or self._speedup(best, own) <= MIN_SPEEDUP:
            return own.condition
        return evidence.baseline.under(best.condition.load)

    async def _time_baseline(self, setup: Setup) -> Trial | None:
        """Time the baseline at a moderate load, or at a lower one if that breaks a limit."""
        evidence = self.runner.evidence
        best = None
        highest = self._level_up_to(
            setup.backend, 1 if evidence.reference_load else _SHAPE_CONCURRENCY
        )
        for level in reversed([n for n in self.space.levels[setup.backend] if n <= highest]):
            if (trial := await self._measure(setup.under(Load(level)))) is None:
                continue
            violation = evidence.violation([trial])
            if best and violation == "invalid" and self._is_as_valid(best, trial):
                break
            best = trial
            if not violation:
                break
        return best

    async def _search_family(self, family: list[str], lead: Trial) -> None:
        """Search another backend from its first working setting, at the best variant and load."""
        for backend in family:
            if not any(trial.condition.backend == backend for trial in self._timed_trials()):
                self._require_time(self.runner.start_s(lead.condition.on(backend)))
            if variants := await self.runner.variants_of(backend):
                break
        for variant in dict.fromkeys([lead.condition.variant, DEFAULT_VARIANT]):
            if variant in variants and (
                trial := await self._search_concurrency(
                    Setup(backend, variant), lead.condition.concurrency
                )
            ):
                if (
                    _rate(trial) > _MIN_BACKEND_RATE_RATIO * _rate(lead)
                    or variant != lead.condition.variant
                ):
                    await self._coordinate_search(trial)
                return

    async def _coordinate_search(self, best: Trial) -> None:
        """Vary the variant, the concurrency and each setting in turn, keeping what is faster."""
        varied_at = best.condition.load  # variants are compared at one load on each backend
        for sweep in range(_MAX_SWEEPS):
            before = best
            backend = best.condition.backend
            for variant in await self.runner.variants_of(backend):
                load = best.condition.load if sweep else varied_at
                if variant != best.condition.variant and not self._is_much_slower(
                    Setup(backend, variant), best
                ):
                    best = self._pick_better(
                        best, await self._measure(Condition(backend, variant, load))
                    )
            best = self._pick_better(
                best,
                await self._search_concurrency(best.condition.setup, best.condition.concurrency),
            )
            for key in self.space.keys_of(backend):
                for neighbour in self.space.neighbours(best.condition.backend, key):
                    if not self._trial_for(other := best.condition.on(neighbour)):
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
            best = self._best_trial(usable)
            if best and best.condition.concurrency > levels[levels.index(level) + 1]:
                break
            if best and not self._trial_for(setup.under(Load(level))) and max_flat_steps() < 2:
                break  # a lighter load that is as fast is only a convenience
            await rate_at(level)
        return self._best_trial(usable)

    async def _measure(
        self, condition: Condition, *, compares_shapes: bool = False
    ) -> Trial | None:
        """Return a condition's timed trial, measuring it unless its labels are known to change."""
        runner = self.runner
        evidence = self.runner.evidence
        if (
            (trial := self._trial_for(condition))
            or condition in self._unmeasurable
            or self._is_ruled_out(condition)
        ):
            if not trial or not evidence.reference_load or evidence.is_reference(condition):
                return trial
            # Its labels were compared with a reference that has since been replaced.
            await self._label_untimed(condition, self._rows_to_compare(condition))
            return trial
        compared = self._rows_to_compare(condition)
        count = self._trial_size(condition, compares_shapes)
        answered = rows_of(evidence.alike(condition, "search"))
        others = [row for row in self.rows if row not in answered and row not in compared]
        rows = list(dict.fromkeys([*compared, *others, *self.rows]))[: max(count, len(compared))]
        if len(runner.unseen(condition.setup, rows)) < len(rows):
            fresh = runner.unseen(
                condition.setup,
                [row for row in [*self.rows, *self.spare_rows] if row not in compared],
            )
            if len(fresh) >= count:
                await self._label_untimed(condition, compared)
                rows = fresh[:count]
        if (trial := await runner.run(condition, "search", rows)) is None:
            self._unmeasurable.add(condition)
        elif not evidence.is_reference(condition):
            await self._measure_noise(condition)
        return trial

    async def _label_untimed(self, condition: Condition, rows: list[str]) -> None:
        """Get labels for rows that cannot be timed."""
        if rows:
            await self.runner.run(condition, "search", rows, timed=False)
            await self._measure_noise(condition)

    def _rows_to_compare(self, condition: Condition) -> list[str]:
        """Return the rows that every setup answers, as far as this one has yet to."""
        evidence = self.runner.evidence
        if evidence.is_reference(condition):
            return [row for row in self.rows[: self._panel_rows] if not evidence.has_reference(row)]
        shared = list(filter(evidence.has_reference, self.rows))[
            : self._panel_rows or ROWS_FOR_LABELS
        ]
        answered = rows_of(evidence.alike(condition, "search"))
        return [row for row in shared if row not in answered]

    def _trial_size(self, condition: Condition, compares_shapes: bool) -> int:
        """Return how many rows to time. Raises StopSearch if there is no time for them."""
        runner = self.runner
        count = rows_to_time(runner, condition)
        per_request = runner.rows_per_request(condition.setup)
        known = [request_s(t) for t in self._timed_trials() if t.condition.setup == condition.setup]
        row_s = (min(known, default=0) or runner.latency_s(condition.setup)) / per_request
        is_cheap = self._is_cheap(row_s)
        count = max(
            count,
            ROWS_FOR_LABELS if is_cheap else _MIN_ROWS_TO_TIME if known else _MIN_ROWS_FOR_LABELS,
        )
        cost_s = runner.start_s(condition) + count * row_s
        if not compares_shapes or cost_s > 3 * _CHEAP_TIME_SHARE * runner.left_s:
            self._require_time(cost_s)
        return min(count + -count % per_request, len(self.rows))

    def _is_cheap(self, row_s: float) -> bool:
        """Return whether a whole trial of such rows takes only a little of the time left."""
        return ROWS_FOR_LABELS * row_s < _CHEAP_TIME_SHARE * self.runner.left_s

    async def _measure_noise(self, condition: Condition) -> None:
        """Have the baseline answer again where a condition's labels differ, if that is cheap."""
        runner = self.runner
        evidence = self.runner.evidence
        base = self.baseline_trial()
        trials = evidence.alike(condition, "search")
        compare = partial(evidence.compare, trials)

        async def repeat(rows: list[str]) -> None:
            if not evidence.baseline_is_noisy and (compare().share or 0) > _LARGE_CHANGE_SHARE:
                rows = rows[: max(_REPEATS_FOR_LARGE_CHANGE - evidence.repeated_rows, 0)]
            if base and rows:
                cost_s = runner.start_s(base.condition) + len(rows) * request_s(base)
                if cost_s < 3 * _CHEAP_TIME_SHARE * runner.left_s:
                    await runner.run(base.condition, "repeat", rows[:ROWS_FOR_LABELS], timed=False)

        await measure_noise(compare, repeat)

    def _require_time(self, next_s: float) -> None:
        if (base := self.baseline_trial()) and base.rate:
            self.require_time(base, self.leader() or base, next_s)

    def _timed_trials(self) -> list[Trial]:
        return [trial for trial in timed(self.runner.evidence.trials) if trial.stage == "search"]

    def _trial_for(self, condition: Condition) -> Trial | None:
        return next(iter(timed(self.runner.evidence.of(condition, "search"))), None)

    def _level_up_to(self, backend: str, wanted: int) -> int:
        """Return a backend's highest level up to `wanted`, or else its lowest."""
        levels = self.space.levels[backend]
        return max((level for level in levels if level <= wanted), default=levels[0])

    def baseline_trial(self) -> Trial | None:
        """Return the reference's fastest trial: within the limits, if it has one that is."""
        evidence = self.runner.evidence
        own = [trial for trial in self._timed_trials() if evidence.is_reference(trial.condition)]
        best = self._best_trial([trial for trial in own if self._is_usable(trial)])
        return best or min(own, key=lambda trial: trial.condition.load, default=None)

    def _speedup(self, trial: Trial, base: Trial) -> float:
        """Return how many times as fast as the baseline a setup is, at a load that both had."""
        evidence = self.runner.evidence
        alike = self._trial_for(trial.condition.setup.under(base.condition.load))
        # The baseline gains from the same load, unless a limit or its labels keep it from that.
        is_held_back = evidence.reference_load or evidence.aim.max_p95
        if alike and trial.condition.backend == base.condition.backend and not is_held_back:
            trial = alike if trial.condition.load > alike.condition.load else trial
        return _rate(trial) / base.rate if base.rate else 0.0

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

    @staticmethod
    def _best_trial(trials: list[Trial]) -> Trial | None:
        """Return the fastest trial, or one of its setup that is nearly as fast at a lower load."""
        if (best := max(trials, key=_rate, default=None)) is None:
            return None
        own = (trial for trial in trials if trial.condition.setup == best.condition.setup)
        ties = (trial for trial in own if _rate(trial) * MIN_SPEEDUP >= _rate(best))
        return min(ties, key=lambda trial: trial.condition.load)

    def _is_ruled_out(self, condition: Condition) -> bool:
        """Return whether a condition is set aside, or its sound trials change too many labels."""
        evidence = self.runner.evidence
        if evidence.is_reference(condition):
            return False
        trials = evidence.alike(condition, "search")
        sound = [trial for trial in trials if evidence.violation([trial]) in (None, "labels")]
        return self.is_set_aside(condition) or (
            bool(sound) and evidence.violation(sound) == "labels"
        )

    def _is_acceptable(self, trial: Trial) -> bool:
        """Return whether a trial meets the limits, and its setup is not seen to change labels."""
        violation = self.runner.evidence.violation([trial])
        return violation in (None, "labels") and not self._is_ruled_out(trial.condition)

    def _is_usable(self, trial: Trial) -> bool:
        """Return whether a trial is acceptable, or is the baseline's and no worse than its others.

        A baseline that gives invalid answers still gives the labels to keep, and the rate to beat.
        """
        evidence = self.runner.evidence
        if not evidence.is_reference(trial.condition) or evidence.violation([trial]) != "invalid":
            return self._is_acceptable(trial)
        own = [other for other in self._timed_trials() if evidence.is_reference(other.condition)]
        return all(evidence.violation([other]) and self._is_as_valid(trial, other) for other in own)

    @staticmethod
    def _is_as_valid(trial: Trial, other: Trial) -> bool:
        return invalid_share([trial]) < invalid_share([other]) + _INVALID_SHARE_MARGIN

    def _pick_better(self, best: Trial, other: Trial | None) -> Trial:
        """Return `other` if it is faster and looks likely to be confirmed, or else `best`."""
        evidence = self.runner.evidence
        if other is None or not self._is_acceptable(other):
            return best
        leaves_baseline = (
            evidence.is_reference(best.condition) and other.condition.setup != best.condition.setup
        )
        to_beat = _rate(best) * (MIN_SPEEDUP if leaves_baseline else 1)
        if _rate(other) <= to_beat and self._is_usable(best):
            return best
        if evidence.is_reference(other.condition):
            return other
        comparison = evidence.compare(evidence.alike(other.condition, "search"))
        return other if (comparison.share or 0) <= evidence.aim.tolerance else best


def _rate(trial: Trial) -> float:
    return trial.rate or 0.0
