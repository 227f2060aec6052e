"""The tuning loop: search for the fastest setup that may keep the labels, and confirm it.

A finalist that fails is set aside, and the search goes on without it. Each step looks first at the
stored trials, so a resumed tune takes the same path.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from evalkit.analysis.answers import Labels
from evalkit.analysis.compare import Comparison
from evalkit.analysis.growing_sample import measure_noise, sample_until_decided
from evalkit.analysis.lost_labels import MOST_ROWS_FOR_RARE_LABELS
from evalkit.store.manifest import TuneFacts
from evalkit.store.race import Condition, Load
from evalkit.verbs.tune.evidence import (
    MIN_SPEEDUP,
    MIN_TIMED_BLOCKS,
    Status,
    Trial,
    baseline_trials,
    checked_for_lost_labels,
    fresh_trials,
    label_status,
    lost_labels,
    next_alpha,
    on_fresh_rows,
    request_s,
    requests_to_decide,
    rows_of,
    status_of,
    timed,
)
from evalkit.verbs.tune.search import Search, Space, StopSearch
from evalkit.verbs.tune.trials import TrialRunner, rows_to_time

_MIN_BLOCK_ROWS = 32
_MAX_BLOCK_ROWS = 768
_LOAD_CHECK_REQUESTS = 24
_MIN_CHANGES_BY_LOAD = 2
_MIN_LONG_ROWS = 4
_MAX_LONG_ROWS = 12
_ROWS_TIMES_TOLERANCE = (
    5  # so many, over the tolerance, confirm a first finalist that changes nothing
)
_NOT_REJECTED = ("undecided", "confirmed")
_TIME_MARGIN = 1.25  # for the ends of passes, the panel and the check of the load


def rows_to_confirm(facts: TuneFacts, rows_per_request: int = 1) -> float:
    """Estimate the fresh rows that confirm the first finalist, if none of their labels change."""
    return rows_per_request * _ROWS_TIMES_TOLERANCE / facts.aim.tolerance


def _confirmation_seconds(runner: TrialRunner, baseline: Trial, best: Trial) -> float:
    """Estimate the seconds that confirming `best` against `baseline` takes, if nothing differs."""
    facts = runner.facts
    each = runner.rows_per_request(best.condition.setup)
    rows = max(rows_to_confirm(facts, each), rows_to_time(runner, best.condition))
    rows = min(rows, facts.drawn_rows - facts.search_rows)
    starts_s = sum(runner.start_s(trial.condition) for trial in (baseline, best))
    known = len(rows_of(runner.evidence.alike(baseline.condition, "confirm")))
    sending_s = rows * request_s(best) / each + max(rows - known, 0) * request_s(baseline)
    return _TIME_MARGIN * sending_s + 2 * starts_s


async def _load_changes_labels(
    runner: TrialRunner, condition: Condition, lowest: Load, rows: Sequence[str]
) -> bool:
    """Return whether two or more rows get other labels at the lowest load, beyond its own noise."""
    evidence = runner.evidence
    at_lowest = condition.setup.under(lowest)
    if condition.load <= lowest or evidence.reference_load or evidence.aim.keep != "labels":
        return False
    count = min(_LOAD_CHECK_REQUESTS * runner.rows_per_request(condition.setup), len(rows))
    sent = rows_of(evidence.of(condition, "search", "load"))
    if sum(row in sent for row in rows) < count:
        await runner.run(
            condition, "load", [row for row in rows if row not in sent][:count], timed=False
        )
    trials = evidence.of(condition, "search", "load")
    drawn = set(rows)
    # The last ones, since the first rows of a pass meet a server that is not yet full.
    rows = [row for row in rows_of(trials) if row in drawn][-count:]
    loaded = _first_valid_answers(trials)

    async def answers_at_lowest(turn: int) -> dict[str, Labels]:
        """Return the first or the second answers to these rows at the lowest load."""
        while (
            len(
                passes := [
                    t for t in evidence.of(at_lowest, "load") if t.answers.keys() >= set(rows)
                ]
            )
            <= turn
        ):
            if not rows or not await runner.run(at_lowest, "load", rows, timed=False):
                return {}
        return _first_valid_answers([passes[turn]])

    def count_changes(answers: dict[str, Labels], others: dict[str, Labels]) -> int:
        return sum(answers[row] != others[row] for row in answers.keys() & others.keys())

    first = await answers_at_lowest(0)
    if (changed := count_changes(first, loaded)) < _MIN_CHANGES_BY_LOAD:
        return False
    return changed - count_changes(first, await answers_at_lowest(1)) >= _MIN_CHANGES_BY_LOAD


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

    async def test(self, finalist: Condition, max_seconds: float) -> None:
        """Compare a finalist with the baseline until it has a verdict, and time both if it passes.

        It stops sooner when the rows run out, or after `max_seconds` once the finalist has answered
        as many rows as it was expected to need.
        """
        runner = self.runner
        evidence = self.runner.evidence
        stop_at_s = runner.left_s - max_seconds
        expected = requests_to_decide(evidence, runner.facts, finalist) or 0
        await self._label_panel_items(finalist)

        async def add_rows(found: Comparison) -> bool:
            is_overdue = runner.left_s < stop_at_s and found.rows >= expected
            if is_overdue or status_of(evidence, runner.facts, finalist) not in _NOT_REJECTED:
                return False
            # Only a queue's random rows show that a label is rare.
            is_confirmed = label_status(evidence, runner.facts, finalist) == "confirmed"
            if is_confirmed and (
                not runner.facts.queue_rows or found.rows >= MOST_ROWS_FOR_RARE_LABELS
            ):
                return False
            blocks = self._next_blocks(finalist)
            return bool(blocks) and await self._run_blocks(finalist, blocks)

        await sample_until_decided(
            lambda: on_fresh_rows(evidence, runner.facts, finalist),
            add_rows,
            self._repeat_baseline,
            lambda _: label_status(evidence, runner.facts, finalist) != "undecided",
        )
        if label_status(evidence, runner.facts, finalist) == "confirmed":
            needs = {self.baseline: 1, finalist: MIN_TIMED_BLOCKS}
            for condition in sorted(needs, key=runner.start_s):
                await self.measure_rate(condition, needs[condition])

    async def measure_rate(self, condition: Condition, blocks: int = MIN_TIMED_BLOCKS) -> None:
        """Time a condition on unseen rows until it has so many trials, and then on long rows."""
        runner = self.runner
        evidence = self.runner.evidence
        long_rows = self.runner.facts.long_rows
        size = self._block_size(condition)
        usual = [row for row in self.rows if row not in long_rows]
        while len(fresh_trials(evidence, condition)) < blocks:
            answered = rows_of(evidence.of(condition, "confirm", "timing"))
            # From the end, so that the next finalist's first rows stay unseen.
            new = [row for row in reversed(usual) if row not in answered]
            rows = list(dict.fromkeys([*runner.unseen(condition.setup, new), *new, *usual]))[:size]
            if not await runner.run(condition, "timing", rows):
                return
        if long_rows and not evidence.of(condition, "long"):
            count = min(max(condition.concurrency, _MIN_LONG_ROWS), _MAX_LONG_ROWS, len(long_rows))
            spread = [long_rows[int((n + 0.5) * len(long_rows) / count)] for n in range(count)]
            await runner.run(condition, "long", spread)

    async def _label_panel_items(self, finalist: Condition) -> None:
        """Have the finalist answer the panel's items that the reference has."""
        evidence = self.runner.evidence
        answered = rows_of([*evidence.alike(finalist, "search"), *evidence.of(finalist, "panel")])
        if rows := [r for r in self.panel_items if evidence.has_reference(r) and r not in answered]:
            await self.runner.run(finalist, "panel", rows, timed=False)
        if lost_labels(evidence, finalist):
            trials = checked_for_lost_labels(evidence, finalist)
            await measure_noise(partial(evidence.compare, trials), self._repeat_baseline)

    def _block_size(self, *conditions: Condition) -> int:
        """Return the rows of a block: enough to time each condition, and few enough for several."""
        busy = min(
            max(rows_to_time(self.runner, condition) for condition in conditions), _MAX_BLOCK_ROWS
        )
        return max(min(max(_MIN_BLOCK_ROWS, busy), len(self.rows) // MIN_TIMED_BLOCKS), 1)

    def _next_blocks(self, finalist: Condition) -> list[list[str]]:
        """Return the next block; or all that are likely needed, where each turn starts a server."""
        runner = self.runner
        evidence = self.runner.evidence
        answered = rows_of(evidence.of(finalist, "confirm"))
        size = self._block_size(finalist, self.baseline)
        rows = [row for row in self.rows if row not in answered or not evidence.has_reference(row)]
        count = 1
        size = max(size, min(len(answered) // 3, _MAX_BLOCK_ROWS))
        if runner.start_s(finalist) or runner.start_s(self.baseline):
            needed = requests_to_decide(evidence, runner.facts, finalist) or 0
            wanted = needed * runner.rows_per_request(finalist.setup)
            count = min(max(math.ceil(wanted / size), 1), 2 * MIN_TIMED_BLOCKS)
            size = min(size, math.ceil(wanted / count)) if count > 1 else size
        return [
            rows[start : start + size] for start in range(0, min(count * size, len(rows)), size)
        ]

    async def _run_blocks(self, finalist: Condition, blocks: list[list[str]]) -> bool:
        """Send blocks to both sides, and return whether every trial ran.

        Where a server caches rows, only the side that goes first is timed, so the two take turns.
        """
        runner = self.runner
        evidence = self.runner.evidence
        answered = rows_of(evidence.of(finalist, "confirm"))
        sides = sorted(
            [finalist, self.baseline],
            key=lambda side: (runner.start_s(side), len(fresh_trials(evidence, side))),
        )
        for side in sides:
            has = answered.__contains__ if side == finalist else evidence.has_reference
            for block in blocks:
                if not (rows := [row for row in block if not has(row)]):
                    continue
                can_be_timed = len(runner.unseen(side.setup, rows)) == len(rows) > len(block) / 2
                if not await runner.run(side, "confirm", rows, timed=can_be_timed):
                    return False
        return True

    async def _repeat_baseline(self, rows: list[str]) -> None:
        await self.runner.run(self.baseline, "repeat", rows, timed=False)


_MAX_RESERVED_SHARE = 0.6  # of the budget, for confirming
_MIN_SAVING_S = 30
_MAX_PANEL_S = 20
_MAX_ITEMS_PER_LABEL = 8
_MIN_ITEMS_PER_LABEL = 4


@dataclass
class TuningLoop:
    """One call of `tune`, from its stored trials to a verdict or the end of its budget."""

    runner: TrialRunner
    space: Space
    rows: Sequence[str]
    panel_items: Callable[[int], list[str]]  # given how many to take for each label
    stops_for_no_gain: bool = True
    _deferred: list[Condition] = field(default_factory=list)  # undecided, after a share of the time
    _searched_all: bool = False  # the last search tried all that it meant to
    _statuses: dict[Condition, Status] = field(default_factory=dict)  # as a search begins
    _leader: tuple[Trial | None, float] = (
        None,
        0.0,
    )  # and the time that was left when it took over

    async def run(self) -> None:
        """Search and confirm until a finalist is confirmed, or else time the baseline."""
        runner = self.runner
        facts = self.runner.facts
        usual = [row for row in self.rows if row not in facts.long_rows]
        searched = [row for row in self.rows[: facts.search_rows] if row not in facts.long_rows]
        spare = usual[: len(usual) * 2 // 3 : -1]  # a confirmation seldom gets so far
        search = Search(runner, self.space, searched, spare, self._is_set_aside, self._require_time)
        runner.save(stopped_for_no_gain=False)
        self._deferred = [
            c for c in facts.finalists if requests_to_decide(runner.evidence, facts, c) is None
        ]
        while baseline := await self._search(search):
            leader = search.leader()
            chosen = leader.condition if leader and self._can_be_finalist(leader) else None
            if chosen:
                self._add_finalist(chosen)
            elif self._confirmed():
                runner.save(searched_all=self._searched_all)
                return
            if await self._detect_load_effect(chosen or baseline, search):
                continue
            runner.save(searched_all=self._searched_all and not runner.missed_any)
            base = search.baseline_trial()
            runner.begin(
                "confirming",
                _confirmation_seconds(runner, base, leader) if base and leader else None,
            )
            confirmation = Confirmation(
                runner,
                baseline,
                self.rows[facts.search_rows :],
                self.panel_items(_MAX_ITEMS_PER_LABEL),
            )
            if leader is None or chosen is None:
                await self._use_remaining_time(confirmation)
                return
            await confirmation.test(
                chosen, min(runner.left_s / 2, self._max_confirmation_seconds(leader))
            )
            if chosen not in self._confirmed():
                self._deferred.append(chosen)
                continue
            # What its own load does to the baseline's labels would have passed for noise.
            is_alike = (chosen.backend, chosen.load) == (baseline.backend, baseline.load)
            is_unchecked = runner.evidence.baseline_is_noisy and not is_alike
            if not is_unchecked or not await self._detect_load_effect(baseline, search):
                return

    async def _detect_load_effect(self, condition: Condition, search: Search) -> bool:
        """Check a condition's load. If that changes labels, trust only the baseline's lowest."""
        runner = self.runner
        levels = self.space.levels
        runner.begin("repeatability")
        if not await _load_changes_labels(
            runner, condition, Load(levels[condition.backend][0]), search.rows
        ):
            return False
        runner.evidence.restrict_reference_to(
            lowest := Load(levels[runner.evidence.baseline.backend][0])
        )
        runner.save(reference_load=lowest)
        self._deferred.clear()
        return True

    async def _search(self, search: Search) -> Condition | None:
        """Search as far as there is time for. Return the baseline, if it gives any labels."""
        runner = self.runner
        self._searched_all = False
        pairs = zip(runner.facts.finalists, runner.facts.alphas, strict=True)
        tested = {c: alpha for c, alpha in pairs if runner.evidence.of(c, "confirm", "panel")}
        finalists = list(tested)
        alphas = list(tested.values())
        runner.save(finalists=finalists, alphas=alphas, searched_all=False)
        self._statuses = {c: status_of(runner.evidence, runner.facts, c) for c in finalists}
        runner.begin("shorter answers")
        try:
            with suppress(StopSearch):
                if (
                    base := await search.try_shapes(self.panel_items(_MIN_ITEMS_PER_LABEL))
                ) and base.rate:
                    await self._label_panel_items(base)
                    runner.begin("concurrency and settings")
                    await search.improve(base)
                self._searched_all = not runner.missed_any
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
        runner = self.runner
        for finalist in self._deferred:
            if self._statuses.get(finalist) == "undecided":
                (trial, *_) = timed(runner.evidence.of(finalist, "search"))
                await confirmation.test(finalist, self._max_confirmation_seconds(trial))
                if self._confirmed():
                    return
        await confirmation.measure_rate(confirmation.baseline)

    def _confirmed(self) -> list[Condition]:
        evidence = self.runner.evidence
        facts = self.runner.facts
        return [c for c in facts.finalists if status_of(evidence, facts, c) == "confirmed"]

    def _can_be_finalist(self, leader: Trial) -> bool:
        """Return whether some risk is left for a leader, and nothing confirmed is as fast."""
        evidence = self.runner.evidence
        facts = self.runner.facts
        if leader.condition in facts.finalists:
            return True
        rates = (t.rate or 0 for c in self._confirmed() for t in evidence.of(c, "search"))
        is_faster = (leader.rate or 0) > MIN_SPEEDUP * max(rates, default=0)
        return is_faster and next_alpha(facts.alphas) is not None

    def _add_finalist(self, finalist: Condition) -> None:
        """Fix a new finalist's share of the risk, before it meets any fresh row."""
        facts = self.runner.facts
        if finalist not in facts.finalists:
            alphas = [*facts.alphas, next_alpha(facts.alphas)]
            self.runner.save(finalists=[*facts.finalists, finalist], alphas=alphas)

    def _is_set_aside(self, condition: Condition) -> bool:
        """Return whether a finalist like this condition has failed, or has had its turn."""
        untested = (waiting for waiting in self._deferred if waiting not in self._statuses)
        if any(waiting.setup == condition.setup for waiting in untested):  # its server was lost
            return True
        for finalist, status in self._statuses.items():
            if finalist.setup != condition.setup:
                continue
            if status == "confirmed" or (status == "undecided" and finalist not in self._deferred):
                continue
            # A lower load may be quick enough, answer validly, or leave the labels alone.
            failure_depends_on_concurrency = status in ("p95", "invalid") or bool(
                self.runner.facts.reference_load
            )
            if not failure_depends_on_concurrency or condition.load >= finalist.load:
                return True
        return False

    def _require_time(self, base: Trial, best: Trial, next_s: float) -> None:
        """Raise StopSearch if the next step would not leave enough time for a confirmation.

        Also raise it if the search for a better leader would take longer than it could save.
        """
        runner = self.runner
        if self._leader[0] is not best:
            self._leader = best, runner.left_s
        if self._leader[1] - runner.left_s + next_s > self._max_saving_seconds(best):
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
        """Return how long a finalist is worth testing for: as long as the baseline would label."""
        trials = baseline_trials(self.runner.evidence, self.runner.facts)
        return self._max_saving_seconds(trials[0] if trials else finalist)
