"""The tuning loop: search for the fastest setup that may keep the labels, and confirm it.

The search's best candidate becomes a finalist, and is tested on fresh rows, which the search has
not used. A variant that keeps the labels by construction goes first, and is only timed. A finalist
that fails is set aside, and the search goes on without it. Each step looks first at the stored
trials, so a resumed tune takes the same path.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from evalkit.analysis.answers import Labels
from evalkit.analysis.compare import Comparison
from evalkit.analysis.growing_sample import measure_noise, sample_until_decided
from evalkit.analysis.lost_labels import MAX_ROWS_FOR_RARE_LABELS
from evalkit.store.manifest import TuneFacts
from evalkit.store.race import Condition, Load
from evalkit.verbs.tune.evidence import (
    FRESH_STAGES,
    MIN_SPEEDUP,
    MIN_TIMED_BLOCKS,
    Status,
    Trial,
    baseline_trials,
    compare_on_fresh_rows,
    fresh_trials,
    label_status,
    lost_labels,
    next_alpha,
    request_s,
    requests_to_decide,
    rows_of,
    status_of,
    timed,
    trials_for_lost_labels,
)
from evalkit.verbs.tune.search import Search, Space, StopSearch
from evalkit.verbs.tune.trials import TrialRunner, rows_to_time

_MIN_BLOCK_ROWS = 32
_MAX_BLOCK_ROWS = 768
_MIN_LONG_ROWS = 4
_MAX_LONG_ROWS = 12
_NOT_REJECTED = ("undecided", "confirmed")

_LOAD_CHECK_REQUESTS = 24
_MIN_CHANGES_BY_LOAD = 2  # rows, to conclude that the load changes labels

_MIN_ITEMS_PER_LABEL = 4
_MAX_ITEMS_PER_LABEL = 8
_MAX_PANEL_S = 20  # if the baseline needs longer for the panel's items, it gets the minimum

_ROWS_TIMES_TOLERANCE = 5  # at a tolerance of 5%, about 100 rows confirm the first finalist
_SMALLEST_TOLERANCE = 0.001  # for that estimate
_TIME_MARGIN = 1.25  # for the ends of passes, the panel and the check of the load
_MAX_RESERVED_SHARE = 0.6  # of the budget, for confirming
_MIN_SAVING_S = 30  # a search or a confirmation may take this long, however short the queue


def rows_to_confirm(facts: TuneFacts, rows_per_request: int = 1) -> float:
    """Estimate the fresh rows that confirm the first finalist, if none of their labels change."""
    return rows_per_request * _ROWS_TIMES_TOLERANCE / max(facts.aim.tolerance, _SMALLEST_TOLERANCE)


def _confirmation_seconds(runner: TrialRunner, baseline: Trial, best: Trial) -> float:
    """Estimate the seconds that confirming `best` against `baseline` takes, if nothing differs."""
    facts = runner.facts
    per_request = runner.rows_per_request(best.condition.setup)
    rows = max(rows_to_confirm(facts, per_request), rows_to_time(runner, best.condition))
    if runner.evidence.is_exact(best.condition):
        rows = max(rows_to_time(runner, best.condition), _MIN_BLOCK_ROWS)
    rows = min(rows, facts.drawn_rows - facts.search_rows)
    starts_s = sum(runner.start_s(trial.condition) for trial in (baseline, best))
    answered = len(rows_of(runner.evidence.trials_for_labels(baseline.condition, "confirm")))
    finalist_s = rows * request_s(best) / per_request
    baseline_s = max(rows - answered, 0) * request_s(baseline)
    return _TIME_MARGIN * (finalist_s + baseline_s) + 2 * starts_s


async def _load_changes_labels(
    runner: TrialRunner, condition: Condition, lowest: Load, rows: Sequence[str]
) -> bool:
    """Return whether a condition's labels differ from those of its setup at the lowest load.

    Two or more rows must differ, beyond as many as differ between two passes at the lowest load.
    """
    evidence = runner.evidence
    at_lowest = condition.setup.under(lowest)
    if condition.load <= lowest or evidence.reference_load or evidence.aim.keep != "labels":
        return False
    count = min(_LOAD_CHECK_REQUESTS * runner.rows_per_request(condition.setup), len(rows))
    sent = rows_of(evidence.of(condition, "search", "load"))
    if sum(row in sent for row in rows) < count:
        unsent = [row for row in rows if row not in sent]
        await runner.run(condition, "load", unsent[:count], timed=False)
    trials = evidence.of(condition, "search", "load")
    drawn = set(rows)
    # Compare the last rows, since the first rows of a pass meet a server that is not yet full.
    rows = [row for row in rows_of(trials) if row in drawn][-count:]
    loaded = _first_valid_answers(trials)

    async def answers_at_lowest(index: int) -> dict[str, Labels]:
        """Return the answers of the first (0) or second (1) pass at the lowest load."""
        while True:
            passes = [t for t in evidence.of(at_lowest, "load") if t.answers.keys() >= set(rows)]
            if index < len(passes):
                return _first_valid_answers([passes[index]])
            if not rows or not await runner.run(at_lowest, "load", rows, timed=False):
                return {}

    def count_changes(answers: dict[str, Labels], others: dict[str, Labels]) -> int:
        return sum(answers[row] != others[row] for row in answers.keys() & others.keys())

    first = await answers_at_lowest(0)
    if (changed := count_changes(first, loaded)) < _MIN_CHANGES_BY_LOAD:
        return False
    noise = count_changes(first, await answers_at_lowest(1))
    return changed - noise >= _MIN_CHANGES_BY_LOAD


def _first_valid_answers(trials: Sequence[Trial]) -> dict[str, Labels]:
    """Return each row's first valid answer."""
    return {row: labels for t in reversed(trials) for row, labels in t.answers.items() if labels}


@dataclass
class Confirmation:
    """Tests a finalist against the baseline on fresh rows, and times both."""

    runner: TrialRunner
    baseline: Condition
    rows: Sequence[str]
    panel_items: Sequence[str]

    @property
    def _reference(self) -> Condition:
        """The condition that gives the labels to keep: the baseline, or a faster exact one."""
        evidence = self.runner.evidence
        facts = self.runner.facts
        for finalist in filter(evidence.is_exact, facts.finalists):
            if status_of(evidence, facts, finalist) == "confirmed":
                return finalist.setup.under(self.baseline.load)
        return self.baseline

    async def test(self, finalist: Condition, max_seconds: float) -> None:
        """Compare a finalist with the baseline until it has a verdict, and time both if it passes.

        It stops sooner when the rows run out, or after `max_seconds` once the finalist has answered
        as many rows as it was expected to need.
        """
        runner = self.runner
        evidence = runner.evidence
        stop_at_s = runner.left_s - max_seconds
        expected = requests_to_decide(evidence, runner.facts, finalist) or 0

        async def add_rows(found: Comparison) -> bool:
            """Compare the next blocks of rows. Return False if the test is to stop instead."""
            is_overdue = runner.left_s < stop_at_s and found.requests >= expected
            if is_overdue or status_of(evidence, runner.facts, finalist) not in _NOT_REJECTED:
                return False
            # Only a queue's random rows show that a label is rare.
            is_confirmed = label_status(evidence, runner.facts, finalist) == "confirmed"
            seeks_rare_labels = runner.facts.queue_rows and found.rows < MAX_ROWS_FOR_RARE_LABELS
            if is_confirmed and not seeks_rare_labels:
                return False
            blocks = self._next_blocks(finalist)
            return bool(blocks) and await self._run_blocks(finalist, blocks)

        if not evidence.is_exact(finalist):
            await self._label_panel_items(finalist)
            await sample_until_decided(
                lambda: compare_on_fresh_rows(evidence, runner.facts, finalist),
                add_rows,
                self._repeat_baseline,
                lambda _: label_status(evidence, runner.facts, finalist) != "undecided",
            )
        if label_status(evidence, runner.facts, finalist) == "confirmed":
            min_trials = {self.baseline: 1, finalist: MIN_TIMED_BLOCKS}
            for condition in sorted(min_trials, key=runner.start_s):
                await self.measure_rate(condition, min_trials[condition])

    async def measure_rate(self, condition: Condition, min_trials: int = MIN_TIMED_BLOCKS) -> None:
        """Time a condition on unseen rows until it has `min_trials`, and then on long rows."""
        runner = self.runner
        long_rows = runner.facts.long_rows
        size = self._block_size(condition)
        usual = [row for row in self.rows if row not in long_rows]
        while len(fresh_trials(runner.evidence, condition)) < min_trials:
            answered = rows_of(runner.evidence.of(condition, "confirm", "timing"))
            # From the end, so that the next finalist's first rows stay unseen.
            new = [row for row in reversed(usual) if row not in answered]
            rows = list(dict.fromkeys([*runner.unseen(condition.setup, new), *new, *usual]))[:size]
            if not await runner.run(condition, "timing", rows):
                return
        if long_rows and not runner.evidence.of(condition, "long"):
            count = min(max(condition.concurrency, _MIN_LONG_ROWS), _MAX_LONG_ROWS, len(long_rows))
            spread = [long_rows[int((n + 0.5) * len(long_rows) / count)] for n in range(count)]
            await runner.run(condition, "long", spread)

    async def _label_panel_items(self, finalist: Condition) -> None:
        """Have the finalist answer the panel's items that the baseline has answered.

        If it seems to lose a label, the baseline answers again, to tell a loss from noise.
        """
        evidence = self.runner.evidence
        answered = rows_of(
            [*evidence.trials_for_labels(finalist, "search"), *evidence.of(finalist, "panel")]
        )
        if rows := [r for r in self.panel_items if evidence.has_reference(r) and r not in answered]:
            await self.runner.run(finalist, "panel", rows, timed=False)
        if lost_labels(evidence, finalist):
            trials = trials_for_lost_labels(evidence, finalist)
            await measure_noise(partial(evidence.compare, trials), self._repeat_baseline)

    def _block_size(self, *conditions: Condition) -> int:
        """Return a block's rows: enough to time each condition, but leaving rows for several."""
        needed = max(rows_to_time(self.runner, condition) for condition in conditions)
        size = min(
            max(needed, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS, len(self.rows) // MIN_TIMED_BLOCKS
        )
        return max(size, 1)

    def _next_blocks(self, finalist: Condition) -> list[list[str]]:
        """Return the next block of rows to compare. Blocks grow with the rows already answered.

        Where switching sides starts a server, return all the blocks that are likely needed.
        """
        runner = self.runner
        evidence = runner.evidence
        answered = rows_of(evidence.of(finalist, "confirm"))
        rows = [row for row in self.rows if row not in answered or not evidence.has_reference(row)]
        size = self._block_size(finalist, self.baseline)
        size = max(size, min(len(answered) // 3, _MAX_BLOCK_ROWS))
        count = 1
        if runner.start_s(finalist) or runner.start_s(self.baseline):
            requests = requests_to_decide(evidence, runner.facts, finalist) or 0
            wanted = requests * runner.rows_per_request(finalist.setup)
            count = min(max(math.ceil(wanted / size), 1), 2 * MIN_TIMED_BLOCKS)
            if count > 1:
                size = min(size, math.ceil(wanted / count))
        end = min(count * size, len(rows))
        return [rows[start : start + size] for start in range(0, end, size)]

    async def _run_blocks(self, finalist: Condition, blocks: list[list[str]]) -> bool:
        """Send blocks to both sides, and return whether every trial ran.

        Where a server caches rows, only the side that goes first is timed, so the two take turns.
        """
        runner = self.runner
        evidence = runner.evidence
        answered = rows_of(evidence.of(finalist, "confirm"))
        sides = sorted(
            [finalist, self._reference],
            key=lambda side: (runner.start_s(side), len(fresh_trials(evidence, side))),
        )
        for side in sides:
            has_answered = answered.__contains__ if side == finalist else evidence.has_reference
            for block in blocks:
                if not (rows := [row for row in block if not has_answered(row)]):
                    continue
                can_be_timed = len(runner.unseen(side.setup, rows)) == len(rows) > len(block) / 2
                if not await runner.run(side, "confirm", rows, timed=can_be_timed):
                    return False
        return True

    async def _repeat_baseline(self, rows: list[str]) -> None:
        await self.runner.run(self._reference, "repeat", rows, timed=False)


@dataclass
class TuningLoop:
    """One call of `tune`, from its stored trials to a verdict or the end of its budget."""

    runner: TrialRunner
    space: Space
    rows: Sequence[str]
    panel_items: Callable[[int], list[str]]  # given how many to take for each label
    stops_for_no_gain: bool = True  # once going on would take longer than it could save
    _deferred: list[Condition] = field(default_factory=list)  # tested, but not confirmed in time
    _searched_all: bool = False  # the last search was not cut short
    _statuses: dict[Condition, Status] = field(default_factory=dict)  # when the last search began
    _leader: Trial | None = None
    _left_s_at_new_leader: float = 0.0  # the budget that was left when it took the lead

    async def run(self) -> None:
        """Search and confirm until a finalist is confirmed, or else time the baseline."""
        runner = self.runner
        facts = runner.facts
        usual = [row for row in self.rows if row not in facts.long_rows]
        searched = [row for row in self.rows[: facts.search_rows] if row not in facts.long_rows]
        spare = usual[: len(usual) * 2 // 3 : -1]  # the last third, which is seldom reached
        search = Search(runner, self.space, searched, spare, self._is_set_aside, self._require_time)
        runner.save(stopped_for_no_gain=False)
        self._deferred = [
            c for c in facts.finalists if requests_to_decide(runner.evidence, facts, c) is None
        ]
        if runner.evidence.exact_variants:
            await self._find_winner(search, only_exact=True)
        await self._find_winner(search, only_exact=False)

    async def _find_winner(self, search: Search, *, only_exact: bool) -> None:
        """Test the search's leaders in turn. With `only_exact`, stop at any that needs a sample."""
        runner = self.runner
        while baseline := await self._search(search, only_exact=only_exact):
            leader = search.leader()
            if only_exact and not (leader and runner.evidence.is_exact(leader.condition)):
                return
            finalist = None
            if leader and self._can_be_finalist(leader):
                finalist = leader.condition
                self._add_finalist(finalist)
            elif self._confirmed():
                runner.save(searched_all=self._searched_all)
                return
            if await self._detect_load_effect(finalist or baseline, search):
                continue
            runner.save(searched_all=self._searched_all and not runner.missed_any)
            estimate_s = None
            if (base := search.baseline_trial()) and leader:
                estimate_s = _confirmation_seconds(runner, base, leader)
            runner.begin("confirming", estimate_s)
            confirmation = Confirmation(
                runner,
                baseline,
                self.rows[runner.facts.search_rows :],
                self.panel_items(_MAX_ITEMS_PER_LABEL),
            )
            if leader is None or finalist is None:
                await self._use_remaining_time(confirmation)
                return
            max_seconds = min(runner.left_s / 2, self._max_confirmation_seconds(leader))
            await confirmation.test(finalist, max_seconds)
            if finalist not in self._confirmed():
                self._deferred.append(finalist)
                continue
            # If the baseline's load changes its labels, those changes were counted as noise.
            has_same_load = (finalist.backend, finalist.load) == (baseline.backend, baseline.load)
            needs_check = runner.evidence.baseline_is_noisy and not has_same_load
            if not needs_check or not await self._detect_load_effect(baseline, search):
                return

    async def _detect_load_effect(self, condition: Condition, search: Search) -> bool:
        """Return whether a condition's load changes its labels.

        If so, the reference labels come from the baseline at its lowest load from now on.
        """
        runner = self.runner
        levels = self.space.levels
        runner.begin("repeatability")
        lowest = Load(levels[condition.backend][0])
        if not await _load_changes_labels(runner, condition, lowest, search.rows):
            return False
        reference_load = Load(levels[runner.evidence.baseline.backend][0])
        runner.evidence.restrict_reference_to(reference_load)
        runner.save(reference_load=reference_load)
        self._deferred.clear()
        return True

    async def _search(self, search: Search, *, only_exact: bool) -> Condition | None:
        """Search as far as there is time for. Return the baseline, if it gives any labels."""
        runner = self.runner
        self._searched_all = False
        # A finalist that has no trial on fresh rows or on the panel gives its alpha back.
        pairs = zip(runner.facts.finalists, runner.facts.alphas, strict=True)
        tested = {c: alpha for c, alpha in pairs if runner.evidence.of(c, *FRESH_STAGES, "panel")}
        runner.save(finalists=list(tested), alphas=list(tested.values()), searched_all=False)
        self._statuses = {c: status_of(runner.evidence, runner.facts, c) for c in tested}
        runner.begin("shorter answers")
        try:
            with suppress(StopSearch):
                items = self.panel_items(_MIN_ITEMS_PER_LABEL)
                base = await search.try_shapes(items, only_exact=only_exact)
                if base and base.rate and not only_exact:
                    await self._label_panel_items(base)
                    runner.begin("concurrency and settings")
                    await search.improve(base)
                self._searched_all = not (runner.missed_any or only_exact)
        finally:
            runner.save(baseline=search.baseline_condition())
        base = search.baseline_trial()
        if base is None or not base.rate:
            return None
        await self._label_panel_items(base)
        return runner.facts.baseline

    async def _label_panel_items(self, base: Trial) -> None:
        """Have the baseline answer some of the panel's items, for its accuracy and rare labels."""
        runner = self.runner
        rows = self.panel_items(_MAX_ITEMS_PER_LABEL)
        if len(rows) * request_s(base) > _MAX_PANEL_S:
            rows = self.panel_items(_MIN_ITEMS_PER_LABEL)
        if rows := [row for row in rows if not runner.evidence.has_reference(row)]:
            runner.begin("panel")
            await runner.run(base.condition, "panel", rows, timed=False)

    async def _use_remaining_time(self, confirmation: Confirmation) -> None:
        """Give the time that is left to the undecided finalists, or else time the baseline."""
        for finalist in self._deferred:
            if self._statuses.get(finalist) == "undecided":
                trial = timed(self.runner.evidence.of(finalist, "search"))[0]
                await confirmation.test(finalist, self._max_confirmation_seconds(trial))
                if self._confirmed():
                    return
        await confirmation.measure_rate(confirmation.baseline)

    def _confirmed(self) -> list[Condition]:
        evidence = self.runner.evidence
        facts = self.runner.facts
        return [c for c in facts.finalists if status_of(evidence, facts, c) == "confirmed"]

    def _can_be_finalist(self, leader: Trial) -> bool:
        """Return whether a leader is a finalist already, or can become one.

        To become one it must clearly beat every confirmed finalist, and some alpha must be left.
        """
        facts = self.runner.facts
        if leader.condition in facts.finalists:
            return True
        trials = (t for c in self._confirmed() for t in self.runner.evidence.of(c, "search"))
        to_beat = max((trial.rate or 0 for trial in trials), default=0)
        return (leader.rate or 0) > MIN_SPEEDUP * to_beat and next_alpha(facts.alphas) is not None

    def _add_finalist(self, finalist: Condition) -> None:
        """Store a new finalist with its alpha, which must be fixed before it answers fresh rows."""
        facts = self.runner.facts
        if finalist not in facts.finalists:
            is_exact = self.runner.evidence.is_exact(finalist)
            alphas = [*facts.alphas, 0.0 if is_exact else next_alpha(facts.alphas)]
            self.runner.save(finalists=[*facts.finalists, finalist], alphas=alphas)

    def _is_set_aside(self, condition: Condition) -> bool:
        """Return whether a rejected or deferred finalist of its setup rules a condition out."""
        untested = (finalist for finalist in self._deferred if finalist not in self._statuses)
        if any(finalist.setup == condition.setup for finalist in untested):  # its server was lost
            return True
        for finalist, status in self._statuses.items():
            if finalist.setup != condition.setup:
                continue
            if status == "confirmed" or (status == "undecided" and finalist not in self._deferred):
                continue
            # A lower load may be quick enough, answer validly, or leave the labels alone.
            load_changes_labels = bool(self.runner.facts.reference_load)
            failure_depends_on_concurrency = status in ("p95", "invalid") or load_changes_labels
            if not failure_depends_on_concurrency or condition.load >= finalist.load:
                return True
        return False

    def _require_time(self, base: Trial, best: Trial, next_s: float) -> None:
        """Raise StopSearch if the next step would not leave enough time for a confirmation.

        Also raise it if the search for a better leader would take longer than it could save.
        """
        runner = self.runner
        if self._leader is not best:
            self._leader = best
            self._left_s_at_new_leader = runner.left_s
        without_gain_s = self._left_s_at_new_leader - runner.left_s
        if without_gain_s + next_s > self._max_saving_seconds(best):
            runner.save(stopped_for_no_gain=True)
            raise StopSearch
        reserve_s = min(
            _confirmation_seconds(runner, base, best), _MAX_RESERVED_SHARE * runner.facts.budget_s
        )
        if best is not base and runner.left_s - next_s < reserve_s:
            raise StopSearch

    def _max_saving_seconds(self, trial: Trial) -> float:
        """Return the most that a faster setup could save: the queue's time at a trial's rate."""
        rows = self.runner.facts.queue_rows
        if not rows or not trial.rate or not self.stops_for_no_gain:
            return math.inf
        return max(rows / trial.rate, _MIN_SAVING_S)

    def _max_confirmation_seconds(self, finalist: Trial) -> float:
        """Return the time limit of a finalist's test: the baseline's time for the whole queue."""
        trials = baseline_trials(self.runner.evidence, self.runner.facts)
        return self._max_saving_seconds(trials[0] if trials else finalist)
