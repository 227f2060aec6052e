"""The search and the confirmation, on made-up servers. `benchmarks/search.py` runs many more."""

from statistics import fmean

import pytest

from benchmarks.search import decoys, first_study, grid
from evalkit.workflows.tune.search import Space
from tests.support.worlds import Interrupted, ModelledTrialRunner, World, tuned


def test_a_faster_setup_that_changes_labels_is_seldom_confirmed():
    decisions = [tuned(decoys(seed, one_is_true=False), 3600, seed)[0] for seed in range(20)]
    assert sum(outcome.verdict == "confirmed" for outcome in decisions) <= 1


def test_one_that_keeps_them_is_found_among_those():
    winners = [tuned(decoys(seed, one_is_true=True), 3600, seed)[0].winner for seed in range(20)]
    assert sum(winner.condition.variant == "true" for winner in winners) >= 18


def test_a_noisy_baseline_does_not_count_against_a_finalist():
    confirmed = 0
    for seed in range(20):
        world = decoys(seed, one_is_true=True)
        world.variants, world.flips = ["default", "true"], 0.02
        confirmed += tuned(world, 3600, seed)[0].verdict == "confirmed"
    assert confirmed >= 17


def test_the_winner_is_near_the_best_and_its_rate_is_not_flattered():
    near, errors = [], []
    for seed in range(50):
        world, best = grid(seed)
        winner = tuned(world, 3600, seed)[0].winner
        near.append(world.rate(winner.condition) >= 0.9 * best)
        errors.append(winner.valid_per_s / world.rate(winner.condition) - 1)
    assert fmean(near) >= 0.9
    assert abs(fmean(errors)) < 0.02


def test_the_first_study_is_settled_in_a_sixth_of_its_race():
    world, race_s = first_study()
    decision, _ = tuned(world, race_s / 6)
    assert decision.verdict == "confirmed"
    assert decision.winner.condition.backend == "vllm-mtp"


def test_a_small_gain_does_not_take_a_finalist_off_the_baselines_load():
    rates = {"default": {1: 10, 2: 10}, "short": {1: 30, 2: 32.5}}
    world = World(
        Space({"a": [1, 2]}, {}),
        list(rates),
        lambda condition: rates[condition.variant][condition.concurrency],
        lambda _: 0,
    )
    assert str(tuned(world, 3600)[0].winner.condition) == "a with short at concurrency 1"


def many_slow_slots():
    """A pass's lead-in and filler take as long as its rows."""
    speeds = {"default": 2.5, "short": 5.5} | {f"v{n}": 9 for n in range(6)}
    return World(
        Space({"a": [1, 2, 4, 8, 16, 32, 64]}, {}),
        list(speeds),
        lambda condition: speeds[condition.variant] * min(condition.concurrency / 32, 1) ** 0.3,
        lambda setup: 0.5 * setup.variant.startswith("v"),
    )


@pytest.mark.parametrize("budget_s", range(500, 700, 20))
def test_the_search_leaves_time_for_whole_blocks_and_their_filler(budget_s):
    assert tuned(many_slow_slots(), budget_s)[0].verdict == "confirmed"


def test_a_tune_that_runs_out_counts_only_compared_rows_and_asks_for_enough_time():
    world = many_slow_slots()
    world.variants, world.space = ["default", "short"], Space({"a": [32]}, {})
    enough_s = next(s for s in range(80, 600) if tuned(world, s)[0].verdict == "confirmed")
    decision, _ = tuned(world, enough_s - 1)  # within the baseline's turn
    assert {tried.rows for tried in decision.tried} == {64}
    assert decision.shortfall.more_s >= (64 + 64) / 2.5


@pytest.mark.parametrize("forgets", [True, False])
def test_a_tune_that_is_stopped_before_every_trial_finds_the_same_winner(forgets):
    class Stopped(ModelledTrialRunner):
        may_go_on = False

        def can_repeat_rows(self, backend):
            return forgets

        async def run(self, *trial):
            if trial[:3] not in self._stored:
                self.may_go_on = not self.may_go_on
                if self.may_go_on:
                    raise Interrupted
            return await super().run(*trial)

    rates = {"a": 10, "b": 30}
    space = Space({"a": [1], "b": [1]}, {})
    world = World(
        space, ["default"], lambda condition: rates[condition.backend], lambda _: 0, start_s=5
    )
    stopped, undisturbed = tuned(world, 3600, runner=Stopped)[0], tuned(world, 3600)[0]
    assert stopped.verdict == "confirmed"
    assert stopped.winner == undisturbed.winner
