"""The steps of `tune`: from a race to a run folder with a verdict, within a budget."""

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
from evalkit.workflows.race.load_search import DOUBLING
from evalkit.workflows.race.runner import RaceRunner
from evalkit.workflows.race.start import RunOptions, open_race
from evalkit.workflows.tune.loop import search_and_confirm
from evalkit.workflows.tune.rows import DrawnRows
from evalkit.workflows.tune.search import Space
from evalkit.workflows.tune.trials import LiveTrialRunner

_EVERY_SHAPE = ("label-only", "prefilled", "letter", "packed-4")
_FOR_A_START, _TO_STOP_A_SERVER = 0.25, 0.01  # of the budget


def plan_tune(given: RaceInput, rows: DrawnRows) -> Plan:
    """Plan a race on the drawn rows, with every shape unless variants are named."""
    race = given.race
    if race.method == "batch":
        raise InputError("a tune measures the rate of a long queue, so its method is steady")
    if not race.variants and "variants" not in given.stated:
        race = msgspec.structs.replace(
            race, variants={name: {"shape": name} for name in _EVERY_SHAPE}
        )
    plan = plan_on(given._replace(race=race), rows.panel)
    return replace(plan, search_rows=rows.for_the_search)


def run_tune(plan: Plan, options: RunOptions, wanted: TuneFacts, began: float) -> None:
    """Open the run folder, and search and confirm until the budget that `began` is spent."""
    budget_s = wanted.budget_s
    with open_race(replace(plan, longest_start_s=_FOR_A_START * budget_s), options, wanted) as race:
        assert race.manifest.tune
        facts = msgspec.structs.replace(race.manifest.tune, budget_s=budget_s)
        race.save(tune=facts)
        clock.run(_tune_until(began + budget_s - facts.spent_s, race, facts))


async def _tune_until(deadline: float, race: RaceRunner, facts: TuneFacts) -> None:
    plan, progress = race.context.plan, race.context.progress
    assert plan.panel
    levels = {name: plan.race.levels_of(name) or _reachable_levels() for name in plan.race.backends}
    space, rows = Space(levels, plan.settings), [item.id for item in plan.panel.items]

    def on_best(baseline: Trial, best: Trial) -> None:
        progress.best_so_far = f"best so far: {best.condition}, {figure(best.rate)} rows/s"
        if baseline.rate and best.condition.setup != baseline.condition.setup:
            progress.best_so_far += f", {figure(best.rate / baseline.rate)} times the baseline"

    async with aclosing(LiveTrialRunner(race, deadline)) as runner:
        progress.deadline, folder = deadline, race.context.writer.folder
        progress.say(f"Tuning for up to {duration(max(runner.left_s, 0))}; writing to {folder}")
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(runner.left_s - _TO_STOP_A_SERVER * facts.budget_s):
                    await search_and_confirm(
                        runner, space, rows, facts, save=runner.save, on_best=on_best
                    )
        finally:
            runner.save()


def _reachable_levels() -> list[int]:
    levels = []
    with suppress(InputError):
        for level in DOUBLING:
            allow_connections(level)
            levels.append(level)
    return levels
