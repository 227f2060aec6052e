"""The steps of `tune`: plan the race, open its run folder, and run the loop within the budget.

It also estimates, from the first few answers, whether the budget will be enough.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

import msgspec

from evalkit import clock
from evalkit.data.panel import Item, LoadedPanel, fields_by_id
from evalkit.data.queue import GivenTask
from evalkit.execution.scheduler import connections_allowed
from evalkit.store.manifest import MANIFEST_FILE, TuneFacts
from evalkit.store.race import Setup
from evalkit.store.reader import read_manifest, with_rows
from evalkit.task.variant import (
    DECISION,
    DEFAULT_VARIANT,
    SHORTER_SHAPES,
    STOP_EARLY,
    TaskVariant,
    shapes_to_try,
)
from evalkit.text import duration
from evalkit.verbs.race.plan import Plan, plan_on, refuse_tests
from evalkit.verbs.race.preparation import DOUBLING
from evalkit.verbs.race.race_file import RaceInput
from evalkit.verbs.race.runner import RaceRunner
from evalkit.verbs.race.steps import RunOptions, open_race
from evalkit.verbs.tune.evidence import can_sample_confirm
from evalkit.verbs.tune.loop import TuningLoop, rows_to_confirm
from evalkit.verbs.tune.search import ROWS_FOR_LABELS, Space
from evalkit.verbs.tune.trials import MIN_PANEL_ITEMS, DrawnRows, LiveTrialRunner, panel_items

_MAX_START_SHARE = 0.25  # of the budget, for one start of a server
_SHUTDOWN_SHARE = 0.01  # of the budget, kept for stopping a server
_MAX_ESTIMATE_DELAY_S = 50
_CONCURRENCY_SEARCH_REQUESTS = 100  # about, where nothing goes wrong


def _budget_estimate(
    latencies_s: Mapping[str, float], other_backends: int, left_s: float, facts: TuneFacts
) -> Iterator[str]:
    """Yield sentences on whether the budget will cover the tune.

    `latencies_s` has each shape's time for one row with no other load, the baseline's first.
    """
    baseline_s = next(iter(latencies_s.values()))
    quickest_s = min(latencies_s.values())
    shapes_s = ROWS_FOR_LABELS * sum(latencies_s.values())
    search_s = _CONCURRENCY_SEARCH_REQUESTS * quickest_s
    confirming_s = _rows_compared(facts) * (baseline_s + quickest_s)
    total_s = shapes_s + search_s + confirming_s
    parts = (
        f"the shorter answers ({duration(shapes_s)}), the search for a concurrency "
        f"({duration(search_s)}) and a confirmation ({duration(confirming_s)})"
    )
    if total_s <= left_s:
        more = "; other backends and settings get the rest" if other_backends else ""
        yield f"By the first few answers, the budget should cover {parts}{more}."
    else:
        yield (
            f"By the first few answers, the budget may not cover {parts}. It does if the server "
            f"is {total_s / max(left_s, 1):.1f} times as fast with many requests; if not, add "
            "--resume later."
        )
    tuned_s = 0 if other_backends else quickest_s  # another backend may be any amount faster
    yield from _short_queue_warning(facts, baseline_s, total_s, tuned_s)


def _baseline_estimate(baseline_s: float, left_s: float, facts: TuneFacts) -> Iterator[str]:
    """Yield sentences on the time needed, while only the baseline's time for a row is known."""
    own_s = (ROWS_FOR_LABELS + _rows_compared(facts)) * baseline_s
    yield (
        f"By the first few answers, the baseline alone needs {duration(own_s)} for a tune, and "
        f"the budget has {duration(max(left_s, 0))} left. The other shapes are not timed yet."
    )
    yield from _short_queue_warning(facts, baseline_s, own_s, 0)


def _rows_compared(facts: TuneFacts) -> float:
    """Return about how many rows each side answers in a confirmation."""
    return MIN_PANEL_ITEMS + rows_to_confirm(facts)


def _short_queue_warning(
    facts: TuneFacts, baseline_s: float, tuning_s: float, tuned_s: float
) -> Iterator[str]:
    """Yield a warning if the baseline would finish the queue before a tune and its winner.

    `baseline_s` and `tuned_s` are the times for one row, and `tuning_s` is that of the whole tune.
    """
    rows = facts.queue_rows or 0
    if rows and rows * baseline_s < tuning_s + rows * tuned_s:
        yield (
            f"Tuning is unlikely to save time: the baseline would label your {rows:,} rows in "
            f"{duration(rows * baseline_s)} or less. To do that, run `evalkit label` instead."
        )


def run_tune(
    given: RaceInput,
    panel: LoadedPanel,
    drawn: DrawnRows,
    options: RunOptions,
    wanted: TuneFacts,
    began: float,
) -> None:
    """Open the run folder, then search and confirm until there is a verdict or the budget is spent.

    The budget counts from the clock time `began`.
    """
    race = msgspec.structs.replace(given.race, method="steady")  # it is a long queue's rate
    skipped: dict[str, str] = {}
    if not race.variants and "variants" not in given.stated:
        shapes, skipped = _shapes_to_try(panel.variant, options)
        race = msgspec.structs.replace(race, variants={name: {"shape": name} for name in shapes})
    given = given._replace(race=race)
    budget_s = wanted.budget_s
    own_panel = None  # the panel, if it has items to ask about besides the drawn rows
    # A panel that was made from the queue's first rows has no items of its own.
    if wanted.keeps_rows_apart and not panel.drawn:
        own_panel = panel
        raced = with_rows(panel, {DEFAULT_VARIANT: panel.variant}, drawn.items)[0]
    else:
        raced = drawn.as_panel(panel, race.seed)
    plan = plan_on(given, raced)
    refuse_tests(plan, "tune")
    plan = replace(
        plan,
        skipped={**plan.skipped, **skipped},
        search_rows=drawn.for_the_search,
        has_fresh_rows=wanted.keeps_rows_apart,
        longest_start_s=_MAX_START_SHARE * budget_s,
    )
    stored = None
    if wanted.keeps_rows_apart:
        stored = _plan_to_store(plan, own_panel or _placeholder_panel(panel))
    with open_race(plan, options, wanted, stored) as runner:
        before = runner.manifest.tune
        assert before
        runner.save(tune=msgspec.structs.replace(before, budget_s=budget_s))
        items = partial(panel_items, own_panel, race.seed)
        trials = LiveTrialRunner(runner, drawn, began + budget_s - before.spent_s)
        levels = {
            name: race.levels_of(name) or _reachable_levels(wanted.queue_rows)
            for name in race.backends
        }
        rows = [item.id for item in drawn.items]
        # A user who resumes with a larger budget wants more tried, even if it saves no time.
        stops_for_no_gain = budget_s <= before.budget_s
        loop = TuningLoop(trials, Space(levels, plan.settings), rows, items, stops_for_no_gain)
        clock.run(runner.context.ledger.within_the_cap(_run_within_budget(loop, trials, runner)))


def _shapes_to_try(default: TaskVariant, options: RunOptions) -> tuple[list[str], dict[str, str]]:
    """Return the shapes to try where none is named, and why any is left out.

    A resumed tune keeps those that it began with.
    """
    shapes, skipped = shapes_to_try(default)
    if options.resume and (options.output / MANIFEST_FILE).is_file():
        begun = read_manifest(options.output)
        if "label-only" in begun.race.variants:
            shapes = list(SHORTER_SHAPES)
            skipped = {}
        for added in {STOP_EARLY, DECISION} - {*begun.race.variants, *begun.skipped}:
            shapes = [shape for shape in shapes if shape != added]
            skipped.pop(added, None)
    return shapes, skipped


def _placeholder_panel(panel: LoadedPanel) -> LoadedPanel:
    """Return a panel with the same task and one made-up item, so that it holds no private row."""
    item = Item(
        "placeholder", {field: f"Your {field} goes here" for field in panel.items[0].fields}
    )
    return GivenTask(panel.variant.task, panel.variant.schema).panel_of([item])


def _plan_to_store(plan: Plan, panel: LoadedPanel) -> Plan:
    """Return the plan as it is stored: with the panel's prompts, and none of the queue's."""
    variants = {DEFAULT_VARIANT: panel.variant}
    for name, variant in plan.variants.items():
        assert isinstance(variant, TaskVariant)
        task = msgspec.structs.replace(variant.task, context=variant.context)  # packs of long rows
        variants.setdefault(name, replace(variant, task=task).on(fields_by_id(panel.items), name))
    return replace(plan, panel=panel, variants=variants)


async def _run_within_budget(loop: TuningLoop, trials: LiveTrialRunner, race: RaceRunner) -> None:
    """Run the loop until it ends or the budget does, and say early what the budget will cover."""
    progress = race.context.progress
    folder = race.context.writer.folder
    async with aclosing(trials):
        progress.deadline = clock.now() + trials.left_s
        progress.say(f"Tuning for up to {duration(max(trials.left_s, 0))}; writing to {folder}")
        trials.begin("")
        progress.say(progress.plan)
        timeout_s = trials.left_s - _SHUTDOWN_SHARE * trials.facts.budget_s
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await _prepare_baseline(trials, race)
                    await loop.run()
        finally:
            trials.save()


async def _prepare_baseline(trials: LiveTrialRunner, race: RaceRunner) -> None:
    """Run the first backend's preflight, and show the estimate of the tune's time.

    If the preflight takes long, an estimate from the answers so far is shown first.
    """
    name, session = next(iter(race.sessions.items()))

    def show_estimate() -> None:
        by_shape = {
            key: (setup.latency_s or 0) / trials.pack_size(Setup(name, key))
            for key, setup in session.facts.setups.items()
        }
        if trials.evidence.trials or not can_sample_confirm(trials.facts.aim):
            return
        if any(by_shape.values()):
            lines = _budget_estimate(by_shape, len(race.sessions) - 1, trials.left_s, trials.facts)
        elif session.slowest_s:
            lines = _baseline_estimate(session.slowest_s, trials.left_s, trials.facts)
        else:
            return
        for line in lines:
            race.context.progress.say(line)

    early = asyncio.get_running_loop().call_later(_MAX_ESTIMATE_DELAY_S, show_estimate)
    try:
        await trials.variants_of(name)
    finally:
        early.cancel()
    show_estimate()


def _reachable_levels(queue_rows: int | None) -> list[int]:
    """Return the levels that the queue can fill, and that this process has connections for."""
    most = connections_allowed(min(queue_rows or DOUBLING[-1], DOUBLING[-1]))
    return [level for level in DOUBLING if level <= most]
