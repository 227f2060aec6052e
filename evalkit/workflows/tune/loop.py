"""The tuning loop: search for the fastest setup that may keep the labels, and confirm it.

A finalist that fails is set aside, and the search goes on without it. Each step looks first at the
stored trials, so a resumed tune takes the same path.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from evalkit.analysis.tuning.evidence import Trial, timed
from evalkit.analysis.tuning.status import (
    MIN_SPEEDUP,
    Status,
    baseline_trials,
    next_alpha,
    request_s,
    requests_to_decide,
    status_of,
)
from evalkit.store.conditions import Condition, Load
from evalkit.workflows.tune.confirmation import Confirmation, confirming_s, load_changes_labels
from evalkit.workflows.tune.search import Search, Space, Stop
from evalkit.workflows.tune.trials import TrialRunner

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
