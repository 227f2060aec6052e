"""From a race to a tune's run folder, within its budget."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import replace

import msgspec

from evalkit import clock
from evalkit.analysis.tuning.evidence import Trial
from evalkit.errors import InputError
from evalkit.open_files import allow_connections
from evalkit.store.tuning import TuneFacts
from evalkit.text import duration, figure
from evalkit.workflows.plan.plan import Plan, plan_on
from evalkit.workflows.plan.race_input import RaceInput
from evalkit.workflows.race.load_search import HIGHEST_LEVEL
from evalkit.workflows.race.passes import Means
from evalkit.workflows.race.runner import Runner
from evalkit.workflows.race.start import RunOptions, running
from evalkit.workflows.tune.loop import search_and_confirm
from evalkit.workflows.tune.rows import DrawnRows
from evalkit.workflows.tune.search import Space
from evalkit.workflows.tune.trials import LiveTrialRunner

_EVERY_SHAPE = ("label-only", "prefilled", "letter", "packed-4")
_DOUBLING = [2**n for n in range(HIGHEST_LEVEL.bit_length())]
_TO_STOP_A_SERVER = 0.01  # of the budget


def plan_tune(given: RaceInput, rows: DrawnRows) -> Plan:
    race = given.race
    if race.method == "batch":
        raise InputError("a tune measures the rate of a long queue, so its method is steady")
    if not race.variants and "variants" not in given.stated:
        race = msgspec.structs.replace(race, variants={one: {"shape": one} for one in _EVERY_SHAPE})
    plan = plan_on(given._replace(race=race), rows.panel)
    return replace(plan, search_rows=rows.for_the_search)


def run_tune(plan: Plan, options: RunOptions, wanted: TuneFacts, began: float) -> None:
    budget_s = wanted.budget_s
    with running(plan, options, wanted) as (runner, means):
        assert runner.manifest.tune
        facts = msgspec.structs.replace(runner.manifest.tune, budget_s=budget_s)
        runner.save(tune=facts)
        clock.run(_within(began + budget_s - facts.spent_s, runner, means, facts))


async def _within(deadline: float, runner: Runner, means: Means, facts: TuneFacts) -> None:
    plan = means.plan
    assert plan.panel
    levels = {name: plan.race.levels_of(name) or _reachable_levels() for name in plan.race.backends}

    def on_best(baseline: Trial, best: Trial) -> None:
        standing = f"best so far: {best.condition}, {figure(best.rate)} rows/s"
        if baseline.rate and best.condition.setup != baseline.condition.setup:
            standing += f", {figure(best.rate / baseline.rate)} times the baseline"
        means.progress.standing = standing

    async with aclosing(LiveTrialRunner(runner, means, deadline)) as bench:
        means.progress.deadline = deadline
        means.progress.say(
            f"Tuning for up to {duration(max(bench.left_s, 0))}; writing to {means.writer.folder}"
        )
        rows = [item.id for item in plan.panel.items]
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(bench.left_s - _TO_STOP_A_SERVER * facts.budget_s):
                    await search_and_confirm(
                        bench,
                        Space(levels, plan.settings),
                        rows,
                        facts,
                        save=bench.save,
                        on_best=on_best,
                    )
        finally:
            bench.save()


def _reachable_levels() -> list[int]:
    levels = []
    with suppress(InputError):
        for level in _DOUBLING:
            allow_connections(level)
            levels.append(level)
    return levels
