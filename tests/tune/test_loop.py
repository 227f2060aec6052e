"""The search and the confirmation, on made-up servers. `benchmarks/search.py` runs many more."""

from statistics import fmean

import pytest

from benchmarks.search import decoys, first_study, grid
from evalkit.verbs.tune.evidence import next_alpha
from evalkit.verbs.tune.search import Space
from tests.support.worlds import Interrupted, ModelledTrialRunner, Spent, World, tuned


def test_a_faster_setup_that_changes_labels_is_seldom_confirmed():
    decisions = [tuned(decoys(seed, one_is_true=False), 3600, seed)[0] for seed in range(8)]
    assert sum(outcome.verdict == "confirmed" for outcome in decisions) <= 1


def test_one_that_keeps_them_is_found_among_those():
    winners = [tuned(decoys(seed, one_is_true=True), 3600, seed)[0].winner for seed in range(8)]
    assert sum(winner.condition.variant == "true" for winner in winners) >= 7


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


def test_the_first_study_is_settled_in_an_eighth_of_its_race():
    world, race_s = first_study()
    decision, _ = tuned(world, race_s / 8)
    assert decision.verdict == "confirmed"
    assert decision.winner.condition.backend == "vllm-mtp"


def test_a_small_gain_is_not_worth_a_higher_load():
    rates = {"default": {1: 10, 2: 10}, "short": {1: 30, 2: 31}}
    world = World(
        Space({"a": [1, 2]}, {}),
        list(rates),
        lambda condition: rates[condition.variant][condition.concurrency],
        lambda _: 0,
    )
    assert str(tuned(world, 3600)[0].winner.condition) == "a with short at concurrency 1"


def test_a_load_that_changes_labels_is_seldom_chosen():
    world = World(
        Space({"a": [1, 2, 4, 8, 16, 32]}, {}),
        ["default", "short"],
        lambda condition: condition.concurrency * (3 if condition.variant == "short" else 1),
        lambda _: 0,
        change_by_load=lambda concurrency: 0.25 * (concurrency > 2),
    )
    winners = [str(tuned(world, 3600, seed)[0].winner.condition) for seed in range(20)]
    assert winners.count("a with short at concurrency 2") >= 19


def test_the_search_stops_where_no_gain_could_repay_it():
    rates, space = {"a": 10, "b": 30}, Space({"a": [1], "b": [1]}, {})
    world = World(space, ["default"], lambda c: rates[c.backend], lambda _: 0, start_s=180)
    for world.queue_rows, winner in [(1000, "a"), (100_000, "b")]:
        assert tuned(world, 3600)[0].winner.condition.backend == winner


def test_resuming_again_and_again_adds_no_risk():
    more_s = [30] * 6
    outcomes = [
        tuned(decoys(seed, one_is_true=False), 40, seed, more_s=more_s)[0] for seed in range(5)
    ]
    assert sum(outcome.verdict == "confirmed" for outcome in outcomes) <= 1
    alphas = []
    for _ in range(1000):
        alphas.append(next_alpha(alphas))
    assert sum(alphas) < 0.05


def many_slow_slots():
    speeds = {"default": 2.5, "short": 5.5} | {f"v{n}": 9 for n in range(6)}
    return World(
        Space({"a": [1, 2, 4, 8, 16, 32, 64]}, {}),
        list(speeds),
        lambda condition: speeds[condition.variant] * min(condition.concurrency / 32, 1) ** 0.3,
        lambda setup: 0.5 * setup.variant.startswith("v"),
    )


@pytest.mark.parametrize("budget_s", range(500, 700, 20))
def test_the_search_leaves_time_for_whole_blocks(budget_s):
    assert tuned(many_slow_slots(), budget_s)[0].verdict == "confirmed"


def test_a_tune_that_runs_out_asks_for_enough_time():
    world = many_slow_slots()
    world.variants, world.space = ["default", "short"], Space({"a": [32]}, {})
    decision, _ = tuned(world, 100)
    assert decision.verdict == "unconfirmed"
    assert tuned(world, 100, more_s=[decision.shortfall.more_s])[0].verdict == "confirmed"


@pytest.mark.parametrize("caches", [True, False])
def test_a_tune_that_is_stopped_before_every_trial_finds_the_same_winner(caches):
    class Stopped(ModelledTrialRunner):
        may_go_on = True

        async def run(self, *trial, **options):
            self.may_go_on = not self.may_go_on
            if not self.may_go_on:
                raise Interrupted
            return await super().run(*trial, **options)

    rates, space = {"a": 10, "b": 30}, Space({"a": [1, 2], "b": [1, 2]}, {})
    world = World(
        space,
        ["default", "short"],
        lambda c: rates[c.backend] * len(c.variant),
        lambda _: 0,
        start_s=5,
        caches=caches,
    )
    stopped, undisturbed = tuned(world, 3600, runner=Stopped)[0], tuned(world, 3600)[0]
    assert stopped.verdict == "confirmed"
    assert stopped.winner.condition == undisturbed.winner.condition


def two_backends(**options):
    rates, space = {"a": 10, "b": 30}, Space({"a": [1, 4], "b": [1, 4]}, {})
    return World(
        space, ["default"], lambda c: rates[c.backend] * c.concurrency, lambda _: 0, **options
    )


def test_a_leader_whose_server_is_lost_ends_the_tune_without_a_verdict():
    class Lost(ModelledTrialRunner):
        async def run(self, condition, stage, rows, **options):
            self.missed_any |= (is_lost := condition.backend == "b" and stage != "search")
            return None if is_lost else await super().run(condition, stage, rows, **options)

    assert tuned(two_backends(), 3600, runner=Lost)[0].verdict == "unconfirmed"


def test_a_tune_that_ends_in_the_load_check_does_not_say_to_stay_with_the_baseline():
    class Ended(ModelledTrialRunner):
        async def run(self, condition, stage, rows, **options):
            if stage == "load":
                raise Spent
            return await super().run(condition, stage, rows, **options)

    assert tuned(two_backends(), 3600, runner=Ended)[0].verdict == "unconfirmed"


def test_what_the_load_does_to_the_baseline_is_not_taken_for_noise():
    class SwayedBaseline(ModelledTrialRunner):
        async def run(self, condition, *trial, **options):
            is_swayed = condition.backend == "a" and condition.concurrency > 1
            self.world.flips = 0.25 if is_swayed else 0.1 if condition.backend == "b" else 0
            return await super().run(condition, *trial, **options)

    winners = [tuned(two_backends(), 3600, seed, SwayedBaseline)[0].winner for seed in range(6)]
    assert [winner.condition.backend for winner in winners].count("b") <= 1


def test_a_latency_limit_holds_for_the_trials_that_give_the_winners_rate():
    class SlowOnFreshRows(ModelledTrialRunner):
        """The confirmation gives no rate, so further rows are timed, and those are slow."""

        async def run(self, condition, stage, rows, *, timed=True):
            trial = await super().run(condition, stage, rows, timed=timed and stage != "confirm")
            if (condition.backend, stage) == ("b", "timing"):
                trial.latencies_s[0] = 5
            return trial

    for max_p95, backend in [(9, "b"), (1, "a")]:
        outcome, _ = tuned(two_backends(), 3600, runner=SlowOnFreshRows, max_p95=max_p95)
        assert outcome.winner.condition.backend == backend
