"""Confirming the finalists in their order, on blocks of rows that the search never saw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evalkit.analysis.tuning.evidence import Trial
from evalkit.analysis.tuning.status import (
    MIN_TIMED_BLOCKS,
    Pace,
    alpha_of,
    block_size,
    confirming_s,
    rate_of,
    status_of,
)
from evalkit.store.conditions import Condition
from evalkit.workflows.tune.trials import TrialRunner, at_once

_NOISE_SAMPLE_ROWS = 64
_ROWS_A_TOLERANCE = 6  # so many, over the tolerance, confirm a first finalist that changes nothing
_MAX_RESERVED_SHARE = 0.6
_MARGIN = 1.5  # a pass waits for its slowest row


def reserve_s(
    runner: TrialRunner, budget_s: float, fresh_rows: int, baseline: Trial, best: Trial
) -> float:
    """Estimate the seconds to keep back for confirming `best` against `baseline`."""
    best_pace, baseline_pace = (
        Pace(t.rate, at_once(runner, t.condition), t.sends_per_item) for t in (best, baseline)
    )
    rows = min(_ROWS_A_TOLERANCE / runner.evidence.aim.tolerance, fresh_rows)
    size, twice = block_size(best_pace.at_once, fresh_rows), runner.evidence.baseline_is_noisy
    starts_s = MIN_TIMED_BLOCKS * (
        runner.start_s(baseline.condition) + runner.start_s(best.condition)
    )
    needed_s = _MARGIN * confirming_s(rows, size, best_pace, baseline_pace, twice=twice) + starts_s
    return min(needed_s, _MAX_RESERVED_SHARE * budget_s)


@dataclass
class Confirmation:
    """The stage that tests each finalist against the baseline on fresh rows."""

    runner: TrialRunner
    baseline: Condition
    finalists: Sequence[Condition]
    rows: Sequence[str]

    async def run(self) -> None:
        """Test the finalists in order until one is confirmed, or else time the baseline again."""
        # First each gets a share of the time; then those that are still undecided get the rest.
        for share in (0.5, 1.0):
            for position, finalist in enumerate(self.finalists):
                is_last = position == len(self.finalists) - 1
                if await self._confirm(finalist, position, 1.0 if is_last else share):
                    return
        for number in range(
            1, min(MIN_TIMED_BLOCKS, self._blocks) + 1
        ):  # the baseline wins, timed afresh
            if not await self.runner.run(self.baseline, "confirm", number, self._block(number)):
                return

    @property
    def _size(self) -> int:
        first = next(iter(self.finalists), self.baseline)
        return block_size(at_once(self.runner, first), len(self.rows))

    @property
    def _blocks(self) -> int:
        return math.ceil(len(self.rows) / self._size)

    def _block(self, number: int) -> Sequence[str]:
        return self.rows[(number - 1) * self._size : number * self._size]

    async def _confirm(self, finalist: Condition, position: int, share: float) -> bool:
        """Run blocks for `share` of the time left, and return whether the finalist is confirmed."""
        runner, evidence = self.runner, self.runner.evidence
        alpha, stop_at_s = alpha_of(position, len(self.finalists)), (1 - share) * runner.left_s
        while True:
            trials = evidence.of(finalist, "confirm")
            found = status_of(evidence, self.baseline, finalist, alpha)
            number = self._next_block(finalist, trials)
            if found == "confirmed":
                if (
                    len(trials) >= MIN_TIMED_BLOCKS
                    or number > self._blocks
                    or runner.left_s < self._block_s(trials)
                ):
                    return True
            elif (
                found != "undecided"
                or number > self._blocks
                or (len(trials) >= MIN_TIMED_BLOCKS and runner.left_s < stop_at_s)
            ):
                return False
            if not await self._run_block(finalist, number, trials):
                return False

    def _next_block(self, finalist: Condition, trials: list[Trial]) -> int:
        """Return the number of the finalist's next block.

        The baseline's answers serve every finalist, unless a server might remember the rows.
        """
        evidence = self.runner.evidence
        if trials and trials[-1].round > len(evidence.of(self.baseline, "confirm")):
            return trials[-1].round  # it was interrupted before the baseline's turn
        if not self.runner.can_repeat_rows(finalist.backend):
            used = (
                trial.round for rival in self.finalists for trial in evidence.of(rival, "confirm")
            )
            return max(used, default=0) + 1
        return trials[-1].round + 1 if trials else 1

    def _block_s(self, trials: list[Trial]) -> float:
        baseline_trials = self.runner.evidence.of(self.baseline, "confirm")
        return _MARGIN * sum(
            self._size * t[0].sends_per_item / rate_of(t) + self.runner.start_s(t[0].condition)
            for t in (trials, baseline_trials)
        )

    async def _run_block(self, finalist: Condition, number: int, trials: list[Trial]) -> bool:
        """Send a block to the finalist and the baseline, and return whether both trials ran."""
        runner, evidence, rows = self.runner, self.runner.evidence, self._block(number)
        is_new = number > len(evidence.of(self.baseline, "confirm"))
        # Decided before the block is seen, so that the bet stays fair.
        unsure = evidence.repeated_rows < _NOISE_SAMPLE_ROWS and evidence.any_label_differs(trials)
        twice = is_new and evidence.aim.keep == "labels" and (evidence.baseline_is_noisy or unsure)
        turns = [finalist, self.baseline]
        # On one server the finalist goes first, so that a cache could only help the baseline.
        if finalist.backend != self.baseline.backend and runner.start_s(
            self.baseline
        ) < runner.start_s(finalist):
            turns.reverse()
        for condition in turns:
            if not await runner.run(condition, "confirm", number, rows):
                return False
            if twice and condition == self.baseline:
                await runner.run(condition, "repeat", number, rows)
        return True
