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
from evalkit.verbs.tune.search import Search, Space, Stop
from evalkit.verbs.tune.trials import TrialRunner, rows_to_time

_SMALLEST_BLOCK = 32
_LARGEST_BLOCK = 768
_ROWS_AT_BOTH_LOADS = 24
_DIFFERENCES = 2
_FEWEST_LONG_ROWS = 4
_MOST_LONG_ROWS = 12
_ROWS_A_TOLERANCE = 5  # so many, over the tolerance, confirm a first finalist that changes nothing
_STILL_RUNNING = ("undecided", "confirmed")
_MARGIN = 1.25  # for the ends of passes, the panel and the check of the load


def rows_to_confirm(facts: TuneFacts, rows_per_request: int = 1) -> float:
    """Estimate the fresh rows that confirm the first finalist, if none of their labels change."""
    return rows_per_request * _ROWS_A_TOLERANCE / facts.aim.tolerance


def confirming_s(runner: TrialRunner, baseline: Trial, best: Trial) -> float:
    """Estimate the seconds that confirming `best` against `baseline` takes, if nothing differs."""
    facts = runner.facts
    each = runner.rows_per_request(best.condition.setup)
    rows = max(rows_to_confirm(facts, each), rows_to_time(runner, best.condition))
    rows = min(rows, facts.drawn_rows - facts.search_rows)
    starts_s = sum(runner.start_s(trial.condition) for trial in (baseline, best))
    known = len(rows_of(runner.evidence.alike(baseline.condition, "confirm")))
    sending_s = rows * request_s(best) / each + max(rows - known, 0) * request_s(baseline)
    return _MARGIN * sending_s + 2 * starts_s


async def load_changes_labels(
    runner: TrialRunner, condition: Condition, lowest: Load, rows: Sequence[str]
) -> bool:
    """Return whether two or more rows get other labels at the lowest load, beyond its own noise."""
    evidence = runner.evidence
    alone = condition.setup.under(lowest)
    if condition.load <= lowest or evidence.reference_load or evidence.aim.keep != "labels":
        return False
    count = min(_ROWS_AT_BOTH_LOADS * runner.rows_per_request(condition.setup), len(rows))
    sent = rows_of(evidence.of(condition, "search", "load"))
    if sum(row in sent for row in rows) < count:
        await runner.run(
            condition, "load", [row for row in rows if row not in sent][:count], timed=False
        )
    trials = evidence.of(condition, "search", "load")
    drawn = set(rows)
    # The last ones, since the first rows of a pass meet a server that is not yet full.
    rows = [row for row in rows_of(trials) if row in drawn][-count:]
    loaded = _answers(trials)

    async def answers_alone(turn: int) -> dict[str, Labels]:
        """Return the first or the second answers to these rows at the lowest load."""
        while (
            len(passes := [t for t in evidence.of(alone, "load") if t.answers.keys() >= set(rows)])
            <= turn
        ):
            if not rows or not await runner.run(alone, "load", rows, timed=False):
                return {}
        return _answers([passes[turn]])

    def differences(answers: dict[str, Labels], others: dict[str, Labels]) -> int:
        return sum(answers[row] != others[row] for row in answers.keys() & others.keys())

    first = await answers_alone(0)
    if (changed := differences(first, loaded)) < _DIFFERENCES:
        return False
    return changed - differences(first, await answers_alone(1)) >= _DIFFERENCES


def _answers(trials: Sequence[Trial]) -> dict[str, Labels]:
    """Return each row's first valid answer."""
    return {row: labels for t in reversed(trials) for row, labels in t.answers.items() if labels}


@dataclass
class Confirmation:
    """Tests a finalist against the baseline on fresh rows, and times both."""

    runner: TrialRunner
    baseline: Condition
    rows: Sequence[str]
    panel_items: Sequence[str]

    async def test(self, finalist: Condition, longest_s: float) -> None:
        """Go on until the finalist has a verdict, the rows run out, or `longest_s` would not do."""
        runner = self.runner
        evidence = self.runner.evidence
        stop_at_s = runner.left_s - longest_s
        expected = requests_to_decide(evidence, runner.facts, finalist) or 0
        await self._ask_about_the_panel(finalist)

        async def add_rows(found: Comparison) -> bool:
            is_overdue = runner.left_s < stop_at_s and found.rows >= expected
            if is_overdue or status_of(evidence, runner.facts, finalist) not in _STILL_RUNNING:
                return False
            # Only a queue's random rows show that a label is rare.
            is_confirmed = label_status(evidence, runner.facts, finalist) == "confirmed"
            if is_confirmed and (
                not runner.facts.queue_rows or found.rows >= MOST_ROWS_FOR_RARE_LABELS
            ):
                return False
            blocks = self._next_blocks(finalist)
            return bool(blocks) and await self._compare_on(finalist, blocks)

        await sample_until_decided(
            lambda: on_fresh_rows(evidence, runner.facts, finalist),
            add_rows,
            self._repeat,
            lambda _: label_status(evidence, runner.facts, finalist) != "undecided",
        )
        if label_status(evidence, runner.facts, finalist) == "confirmed":
            needs = {self.baseline: 1, finalist: MIN_TIMED_BLOCKS}
            for condition in sorted(needs, key=runner.start_s):
                await self.time(condition, needs[condition])

    async def time(self, condition: Condition, blocks: int = MIN_TIMED_BLOCKS) -> None:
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
            count = min(
                max(condition.concurrency, _FEWEST_LONG_ROWS), _MOST_LONG_ROWS, len(long_rows)
            )
            spread = [long_rows[int((n + 0.5) * len(long_rows) / count)] for n in range(count)]
            await runner.run(condition, "long", spread)

    async def _ask_about_the_panel(self, finalist: Condition) -> None:
        """Have the finalist answer the panel's items that the reference has."""
        evidence = self.runner.evidence
        answered = rows_of([*evidence.alike(finalist, "search"), *evidence.of(finalist, "panel")])
        if rows := [r for r in self.panel_items if evidence.has_reference(r) and r not in answered]:
            await self.runner.run(finalist, "panel", rows, timed=False)
        if lost_labels(evidence, finalist):
            trials = checked_for_lost_labels(evidence, finalist)
            await measure_noise(partial(evidence.compare, trials), self._repeat)

    def _block_size(self, *conditions: Condition) -> int:
        """Return the rows of a block: enough to time each condition, and few enough for several."""
        busy = min(
            max(rows_to_time(self.runner, condition) for condition in conditions), _LARGEST_BLOCK
        )
        return max(min(max(_SMALLEST_BLOCK, busy), len(self.rows) // MIN_TIMED_BLOCKS), 1)

    def _next_blocks(self, finalist: Condition) -> list[list[str]]:
        """Return the next block; or all that are likely needed, where each turn starts a server."""
        runner = self.runner
        evidence = self.runner.evidence
        answered = rows_of(evidence.of(finalist, "confirm"))
        size = self._block_size(finalist, self.baseline)
        rows = [row for row in self.rows if row not in answered or not evidence.has_reference(row)]
        count = 1
        size = max(size, min(len(answered) // 3, _LARGEST_BLOCK))
        if runner.start_s(finalist) or runner.start_s(self.baseline):
            needed = requests_to_decide(evidence, runner.facts, finalist) or 0
            wanted = needed * runner.rows_per_request(finalist.setup)
            count = min(max(math.ceil(wanted / size), 1), 2 * MIN_TIMED_BLOCKS)
            size = min(size, math.ceil(wanted / count)) if count > 1 else size
        return [
            rows[start : start + size] for start in range(0, min(count * size, len(rows)), size)
        ]

    async def _compare_on(self, finalist: Condition, blocks: list[list[str]]) -> bool:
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

    async def _repeat(self, rows: list[str]) -> None:
        await self.runner.run(self.baseline, "repeat", rows, timed=False)


_MAX_RESERVED_SHARE = 0.6  # of the budget, for confirming
_TOO_SHORT_TO_COUNT_S = 30
_QUICK_PANEL_S = 20
_MOST_A_LABEL = 8
_FEWEST_A_LABEL = 4


@dataclass
class TuningLoop:
    """One call of `tune`, from its stored trials to a verdict or the end of its budget."""

    runner: TrialRunner
    space: Space
    rows: Sequence[str]
    panel_items: Callable[[int], list[str]]  # given how many to take for each label
    stops_for_no_gain: bool = True
    _waiting: list[Condition] = field(default_factory=list)  # undecided, after a share of the time
    _is_complete: bool = False  # the last search tried all that it meant to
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
        self._waiting = [
            c for c in facts.finalists if requests_to_decide(runner.evidence, facts, c) is None
        ]
        while baseline := await self._search(search):
            leader = search.leader()
            chosen = leader.condition if leader and self._may_test(leader) else None
            if chosen:
                self._enter(chosen)
            elif self._confirmed():
                runner.save(searched_all=self._is_complete)
                return
            if await self._finds_that_the_load_matters(chosen or baseline, search):
                continue
            runner.save(searched_all=self._is_complete and not runner.missed_any)
            base = search.best_of_the_baseline()
            runner.begin(
                "confirming", confirming_s(runner, base, leader) if base and leader else None
            )
            confirmation = Confirmation(
                runner, baseline, self.rows[facts.search_rows :], self.panel_items(_MOST_A_LABEL)
            )
            if leader is None or chosen is None:
                await self._finish(confirmation)
                return
            await confirmation.test(chosen, min(runner.left_s / 2, self._worth_s(leader)))
            if chosen not in self._confirmed():
                self._waiting.append(chosen)
                continue
            # What its own load does to the baseline's labels would have passed for noise.
            is_alike = (chosen.backend, chosen.load) == (baseline.backend, baseline.load)
            is_unchecked = runner.evidence.baseline_is_noisy and not is_alike
            if not is_unchecked or not await self._finds_that_the_load_matters(baseline, search):
                return

    async def _finds_that_the_load_matters(self, condition: Condition, search: Search) -> bool:
        """Check a condition's load. If that changes labels, trust only the baseline's lowest."""
        runner = self.runner
        levels = self.space.levels
        runner.begin("repeatability")
        if not await load_changes_labels(
            runner, condition, Load(levels[condition.backend][0]), search.rows
        ):
            return False
        runner.evidence.trust_only(lowest := Load(levels[runner.evidence.baseline.backend][0]))
        runner.save(reference_load=lowest)
        self._waiting.clear()
        return True

    async def _search(self, search: Search) -> Condition | None:
        """Search as far as there is time for. Return the baseline, if it gives any labels."""
        runner = self.runner
        self._is_complete = False
        pairs = zip(runner.facts.finalists, runner.facts.alphas, strict=True)
        tested = {c: alpha for c, alpha in pairs if runner.evidence.of(c, "confirm", "panel")}
        finalists = list(tested)
        alphas = list(tested.values())
        runner.save(finalists=finalists, alphas=alphas, searched_all=False)
        self._statuses = {c: status_of(runner.evidence, runner.facts, c) for c in finalists}
        runner.begin("shorter answers")
        try:
            with suppress(Stop):
                if (
                    base := await search.try_shapes(self.panel_items(_FEWEST_A_LABEL))
                ) and base.rate:
                    await self._ask_about_the_panel(base)
                    runner.begin("concurrency and settings")
                    await search.improve(base)
                self._is_complete = not runner.missed_any
        finally:
            runner.save(baseline=search.baseline())
        base = search.best_of_the_baseline()
        if base is None or not base.rate:
            return None
        await self._ask_about_the_panel(base)
        return runner.facts.baseline

    async def _ask_about_the_panel(self, base: Trial) -> None:
        """Have the baseline answer some of the panel's items, for its accuracy and rare labels."""
        runner = self.runner
        rows = self.panel_items(_MOST_A_LABEL)
        if len(rows) * request_s(base) > _QUICK_PANEL_S:
            rows = self.panel_items(_FEWEST_A_LABEL)
        if rows := [row for row in rows if not runner.evidence.has_reference(row)]:
            runner.begin("panel")
            await runner.run(base.condition, "panel", rows, timed=False)

    async def _finish(self, confirmation: Confirmation) -> None:
        """Give the time that is left to the undecided finalists, or else time the baseline."""
        runner = self.runner
        for finalist in self._waiting:
            if self._statuses.get(finalist) == "undecided":
                (trial, *_) = timed(runner.evidence.of(finalist, "search"))
                await confirmation.test(finalist, self._worth_s(trial))
                if self._confirmed():
                    return
        await confirmation.time(confirmation.baseline)

    def _confirmed(self) -> list[Condition]:
        evidence = self.runner.evidence
        facts = self.runner.facts
        return [c for c in facts.finalists if status_of(evidence, facts, c) == "confirmed"]

    def _may_test(self, leader: Trial) -> bool:
        """Return whether some risk is left for a leader, and nothing confirmed is as fast."""
        evidence = self.runner.evidence
        facts = self.runner.facts
        if leader.condition in facts.finalists:
            return True
        rates = (t.rate or 0 for c in self._confirmed() for t in evidence.of(c, "search"))
        is_faster = (leader.rate or 0) > MIN_SPEEDUP * max(rates, default=0)
        return is_faster and next_alpha(facts.alphas) is not None

    def _enter(self, finalist: Condition) -> None:
        """Fix a new finalist's share of the risk, before it meets any fresh row."""
        facts = self.runner.facts
        if finalist not in facts.finalists:
            alphas = [*facts.alphas, next_alpha(facts.alphas)]
            self.runner.save(finalists=[*facts.finalists, finalist], alphas=alphas)

    def _is_set_aside(self, condition: Condition) -> bool:
        """Return whether a finalist like this condition has failed, or has had its turn."""
        untested = (waiting for waiting in self._waiting if waiting not in self._statuses)
        if any(waiting.setup == condition.setup for waiting in untested):  # its server was lost
            return True
        for finalist, status in self._statuses.items():
            if finalist.setup != condition.setup:
                continue
            if status == "confirmed" or (status == "undecided" and finalist not in self._waiting):
                continue
            # A lower load may be quick enough, answer validly, or leave the labels alone.
            is_the_loads = status in ("p95", "invalid") or bool(self.runner.facts.reference_load)
            if not is_the_loads or condition.load >= finalist.load:
                return True
        return False

    def _require_time(self, base: Trial, best: Trial, next_s: float) -> None:
        """Raise Stop if a step would leave too little time to confirm, or cannot repay itself."""
        runner = self.runner
        if self._leader[0] is not best:
            self._leader = best, runner.left_s
        if self._leader[1] - runner.left_s + next_s > self._queue_s(best):
            runner.save(stopped_for_no_gain=True)
            raise Stop
        reserve_s = min(
            confirming_s(runner, base, best), _MAX_RESERVED_SHARE * runner.facts.budget_s
        )
        if best is not base and runner.left_s - next_s < reserve_s:
            raise Stop

    def _queue_s(self, trial: Trial) -> float:
        """Return the most that a faster setup could save: the queue's time at a trial's rate."""
        rows = self.runner.facts.queue_rows
        if not rows or not trial.rate or not self.stops_for_no_gain:
            return math.inf
        return max(rows / trial.rate, _TOO_SHORT_TO_COUNT_S)

    def _worth_s(self, finalist: Trial) -> float:
        """Return how long a finalist is worth testing for: as long as the baseline would label."""
        trials = baseline_trials(self.runner.evidence, self.runner.facts)
        return self._queue_s(trials[0] if trials else finalist)
