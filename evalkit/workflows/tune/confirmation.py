"""Confirm a finalist: at two loads, on the panel, and on rows that the search never saw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from evalkit.analysis.comparison.answers import Labels
from evalkit.analysis.comparison.compare import Comparison
from evalkit.analysis.comparison.growing_sample import measure_noise, sample_until_decided
from evalkit.analysis.comparison.lost_labels import MOST_ROWS_FOR_RARE_LABELS
from evalkit.analysis.tuning.evidence import Trial, rows_of
from evalkit.analysis.tuning.status import (
    MIN_TIMED_BLOCKS,
    checked_for_lost_labels,
    fresh_trials,
    label_status,
    lost_labels,
    on_fresh_rows,
    request_s,
    requests_to_decide,
    status_of,
)
from evalkit.store.conditions import Condition, Load
from evalkit.workflows.tune.trials import TrialRunner, rows_to_time

_SMALLEST_BLOCK = 32
_LARGEST_BLOCK = 768
_ROWS_AT_BOTH_LOADS = 24
_DIFFERENCES = 2
_FEWEST_LONG_ROWS = 4
_MOST_LONG_ROWS = 12
_ROWS_A_TOLERANCE = 5  # so many, over the tolerance, confirm a first finalist that changes nothing
_STILL_RUNNING = ("undecided", "confirmed")
_MARGIN = 1.25  # for the ends of passes, the panel and the check of the load


def confirming_s(runner: TrialRunner, baseline: Trial, best: Trial) -> float:
    """Estimate the seconds that confirming `best` against `baseline` takes, if nothing differs."""
    facts = runner.facts
    each = runner.rows_per_request(best.condition.setup)
    rows = max(each * _ROWS_A_TOLERANCE / facts.aim.tolerance, rows_to_time(runner, best.condition))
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
