"""The steps of `tune`: from a race to a run folder with a verdict, within a budget."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

import msgspec

from evalkit import clock
from evalkit.data.given_task import GivenTask
from evalkit.data.panel import Item, LoadedPanel, fields_by_id
from evalkit.errors import InputError
from evalkit.execution.scheduler import allow_connections
from evalkit.store.manifest import MANIFEST_FILE, TuneFacts
from evalkit.store.race import Setup
from evalkit.store.reader import read_manifest, with_rows
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant
from evalkit.text import duration, listed
from evalkit.verbs.race.plan import Plan, plan_on
from evalkit.verbs.race.preparation import DOUBLING
from evalkit.verbs.race.race_file import RaceInput
from evalkit.verbs.race.runner import RaceRunner
from evalkit.verbs.race.steps import RunOptions, open_race
from evalkit.verbs.tune.loop import TuningLoop, rows_to_confirm
from evalkit.verbs.tune.search import ROWS_FOR_LABELS, Space
from evalkit.verbs.tune.trials import MIN_PANEL_ITEMS, DrawnRows, LiveTrialRunner, panel_items

_CONCURRENCY_SEARCH_REQUESTS = 100


def _budget_estimate(
    latencies_s: Mapping[str, float], other_backends: int, left_s: float, facts: TuneFacts
) -> Iterator[str]:
    """Yield the estimate, from each shape's time for one row alone. The baseline's comes first."""
    baseline_s = next(iter(latencies_s.values()))
    quickest_s = min(latencies_s.values())
    shapes_s = ROWS_FOR_LABELS * sum(latencies_s.values())
    search_s = _CONCURRENCY_SEARCH_REQUESTS * quickest_s
    confirming_s = _rows_compared(facts) * (baseline_s + quickest_s)
    total_s = shapes_s + search_s + confirming_s
    parts = (
        f"the shorter answers ({duration(shapes_s)}), the search for a concurrency "
        f"({duration(search_s)}) "
        "and a "
        f"confirmation ({duration(confirming_s)})"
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
    yield from _short_queue_warning(facts, baseline_s, total_s, 0 if other_backends else quickest_s)


def _baseline_estimate(baseline_s: float, left_s: float, facts: TuneFacts) -> Iterator[str]:
    """Yield the estimate while only the baseline's time for one row is known."""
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
    """Yield a warning if the baseline would finish the queue before a tune and its winner."""
    rows = facts.queue_rows or 0
    if rows and rows * baseline_s < tuning_s + rows * tuned_s:
        yield (
            f"Tuning is unlikely to save time: the baseline would label your {rows:,} rows in "
            f"{duration(rows * baseline_s)} or less. To do that, run `evalkit label` instead."
        )


_SHAPES = ("label-only", "prefilled", "letter", "packed-4")
_EXPLANATION_KEYS = (
    "rationale",
    "reasoning",
    "explanation",
    "justification",
)  # which may be dropped
_MAX_START_SHARE = 0.25  # of the budget
_SHUTDOWN_SHARE = 0.01  # of the budget
_MAX_ESTIMATE_DELAY_S = 50


def run_tune(
    given: RaceInput,
    panel: LoadedPanel,
    drawn: DrawnRows,
    options: RunOptions,
    wanted: TuneFacts,
    began: float,
) -> None:
    """Open the run folder, and search and confirm until the budget that `began` is spent."""
    race = msgspec.structs.replace(given.race, method="steady")  # it is a long queue's rate
    skipped: dict[str, str] = {}
    if not race.variants and "variants" not in given.stated:
        shapes, skipped = _shapes_to_try(panel.variant, options)
        race = msgspec.structs.replace(race, variants={name: {"shape": name} for name in shapes})
    given = given._replace(race=race)
    budget_s = wanted.budget_s
    if wanted.keeps_rows_apart:
        # A panel that was made from the queue's first rows has no items of its own to ask about.
        joined = with_rows(panel, {DEFAULT_VARIANT: panel.variant}, drawn.items)[0]
        plan = plan_on(given, drawn.as_panel(panel, race.seed) if panel.drawn else joined)
        panel = _placeholder_panel(panel) if panel.drawn else panel
    else:
        plan = plan_on(given, drawn.as_panel(panel, race.seed))
    plan = replace(
        plan,
        skipped={**plan.skipped, **skipped},
        search_rows=drawn.for_the_search,
        has_fresh_rows=wanted.keeps_rows_apart,
        longest_start_s=_MAX_START_SHARE * budget_s,
    )
    stored = _plan_to_store(plan, panel) if wanted.keeps_rows_apart else None
    with open_race(plan, options, wanted, stored) as runner:
        before = runner.manifest.tune
        assert before
        runner.save(tune=msgspec.structs.replace(before, budget_s=budget_s))
        items = partial(
            panel_items, panel if wanted.keeps_rows_apart and not panel.drawn else None, race.seed
        )
        trials = LiveTrialRunner(runner, drawn, began + budget_s - before.spent_s)
        levels = {
            name: race.levels_of(name) or _reachable_levels(wanted.queue_rows)
            for name in race.backends
        }
        rows = [item.id for item in drawn.items]
        # Whoever comes back with a larger budget wants more tried, whatever it saves.
        loop = TuningLoop(
            trials, Space(levels, plan.settings), rows, items, budget_s <= before.budget_s
        )
        clock.run(runner.context.ledger.within_the_cap(_run_within_budget(loop, trials, runner)))


def _shapes_to_try(default: TaskVariant, options: RunOptions) -> tuple[list[str], dict[str, str]]:
    """Return the shapes to try where none is named, and why any is left out.

    A shape gives only the labels, so none is tried where the user needs another property.
    """
    if options.resume and (options.output / MANIFEST_FILE).is_file():
        begun = read_manifest(options.output)
        if "label-only" in begun.race.variants:
            return list(_SHAPES), {}
    labels = [field.path for field in default.fields]
    dropped = [path for path in default.answer_paths if path not in labels]
    if needed := [
        path for path in dropped if path.rpartition(".")[2].lower() not in _EXPLANATION_KEYS
    ]:
        why = f"its answers would have no {listed(needed)}. To accept that, name it with --variant"
        return [], dict.fromkeys(_SHAPES, why)
    return [name for name in _SHAPES if dropped or name != "label-only"], {}


def _placeholder_panel(panel: LoadedPanel) -> LoadedPanel:
    """Return a panel with the same task, and one item that is no row of the queue's."""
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
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(trials.left_s - _SHUTDOWN_SHARE * trials.facts.budget_s):
                    await _prepare_baseline(trials, race)
                    await loop.run()
        finally:
            trials.save()


async def _prepare_baseline(trials: LiveTrialRunner, race: RaceRunner) -> None:
    """Check the first backend, and give the outlook: from its first answers, if that takes long."""
    name, session = next(iter(race.sessions.items()))

    def show_estimate() -> None:
        by_shape = {
            key: (setup.latency_s or 0) / trials.pack_size(Setup(name, key))
            for key, setup in session.facts.setups.items()
        }
        if trials.evidence.trials or not (any(by_shape.values()) or session.slowest_s):
            return
        for line in (
            _budget_estimate(by_shape, len(race.sessions) - 1, trials.left_s, trials.facts)
            if any(by_shape.values())
            else _baseline_estimate(session.slowest_s, trials.left_s, trials.facts)
        ):
            race.context.progress.say(line)

    early = asyncio.get_running_loop().call_later(_MAX_ESTIMATE_DELAY_S, show_estimate)
    try:
        await trials.variants_of(name)
    finally:
        early.cancel()
    show_estimate()


def _reachable_levels(queue_rows: int | None) -> list[int]:
    """Return the levels that the queue can fill, and that this process has connections for."""
    levels = []
    with suppress(InputError):
        for level in (level for level in DOUBLING if level <= (queue_rows or level)):
            allow_connections(level)
            levels.append(level)
    return levels
