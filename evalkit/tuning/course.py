"""A tune from start to end: the search, then the confirmation of what it left."""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from evalkit.analysis.tuning.evidence import Trial
from evalkit.record.tuning import TuneFacts
from evalkit.tuning.bench import Bench
from evalkit.tuning.confirmation import Confirmation, reserve_s
from evalkit.tuning.search import Search
from evalkit.tuning.space import Space


async def run_course(
    bench: Bench,
    space: Space,
    rows: Sequence[str],
    facts: TuneFacts,
    *,
    save: Callable[[TuneFacts], None],
    on_best: Callable[[Trial, Trial], None] = lambda baseline, best: None,
) -> None:
    """`save` gets the finalists before any meets a fresh row. From then on they are fixed."""
    if not any(one.stage == "confirm" for one in bench.evidence.trials):
        reserve = partial(reserve_s, bench, facts.budget_s, len(rows) - facts.search_rows)
        search = Search(bench, space, rows[: facts.search_rows], reserve, on_best)
        searched_all = False
        try:
            searched_all = await search.run()
        finally:
            baseline = search.baseline and search.baseline.condition
            facts = replace(
                facts, baseline=baseline, finalists=search.finalists(), searched_all=searched_all
            )
            save(facts)
    # A search that was cut short with nothing to confirm stays open for a larger budget.
    has_labels = any(one.rate for one in bench.evidence.trials)
    if facts.baseline and has_labels and (facts.finalists or facts.searched_all):
        await Confirmation(bench, facts.baseline, facts.finalists, rows[facts.search_rows :]).run()
