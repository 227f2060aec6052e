"""The tuning loop: the search, then the confirmation of what it left."""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from evalkit.analysis.tuning.evidence import Trial
from evalkit.store.tuning import TuneFacts
from evalkit.workflows.tune.confirmation import Confirmation, reserve_s
from evalkit.workflows.tune.search import Search, Space
from evalkit.workflows.tune.trials import TrialRunner


async def search_and_confirm(
    runner: TrialRunner,
    space: Space,
    rows: Sequence[str],
    facts: TuneFacts,
    *,
    save: Callable[[TuneFacts], None],
    on_best: Callable[[Trial, Trial], None] = lambda baseline, best: None,
) -> None:
    """Search for finalists, and then confirm them on fresh rows.

    `save` gets the finalists before any meets a fresh row. From then on they are fixed.
    """
    if not any(trial.stage == "confirm" for trial in runner.evidence.trials):
        reserve = partial(reserve_s, runner, facts.budget_s, len(rows) - facts.search_rows)
        search = Search(runner, space, rows[: facts.search_rows], reserve, on_best)
        searched_all = False
        try:
            searched_all = await search.run() and not runner.missed_any
        finally:
            baseline = search.baseline and search.baseline.condition
            facts = replace(
                facts, baseline=baseline, finalists=search.finalists(), searched_all=searched_all
            )
            save(facts)
    # A search that was cut short with nothing to confirm stays open for a larger budget.
    has_labels = any(trial.rate for trial in runner.evidence.trials)
    if facts.baseline and has_labels and (facts.finalists or facts.searched_all):
        await Confirmation(runner, facts.baseline, facts.finalists, rows[facts.search_rows :]).run()
