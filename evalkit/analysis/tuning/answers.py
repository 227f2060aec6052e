"""The rows that a tune's chosen setup answered, which a later run repeats and is compared with."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import msgspec

from evalkit.analysis.comparison.fixed_sample import fewest_rows
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.mix import effective_rows, source_mix
from evalkit.analysis.scoring.passes import ItemResult, ScoredPass
from evalkit.data.items import items_digest
from evalkit.data.panel import LoadedPanel
from evalkit.store.conditions import Condition
from evalkit.store.reader import StoredRun
from evalkit.task.variant import TaskVariant

# Of the fewest rows that can pass a gate. With so many, one changed label still passes.
_ROOM_FOR_ONE_CHANGE = 1.6


def first_answers(backend: ScoredBackend, condition: Condition) -> dict[str, ItemResult]:
    """Return a condition's first answer to each row, preferring the answers that confirmed it."""
    answers: dict[str, ItemResult] = {}
    for scored in _confirming_first(backend.conditions[condition]):
        for result in scored.results:
            if not result.response.reached_no_model:
                answers.setdefault(result.id, result)
    return answers


def confirming_rows(backend: ScoredBackend, condition: Condition) -> LoadedPanel:
    """Return the rows that confirmed a condition as a panel, in the order of their packs.

    Where those are too few for a gate, the other random rows that it answered are added, and then
    further rows of the tune. Those cannot be compared with the tune, but can with a later run.
    """
    run = backend.run
    passes = _confirming_first(backend.conditions[condition])
    assert run.manifest.tune
    tune = run.manifest.tune
    confirming = _packed(scored for scored in passes if scored.facts.start.stage == "confirm")
    enough = _ROOM_FOR_ONE_CHANGE * fewest_rows(tune.aim.tolerance)
    if confirming and _worth(panel := _as_panel(run, confirming)) >= enough:
        return panel
    random = (
        scored
        for scored in passes
        if scored.facts.start.stage not in ("long", "repeat")
        and (not tune.queue_rows or run.private_ids.issuperset(r.id for r in scored.results))
    )
    # A tune that stopped early may have asked only about its panel's items.
    rows = dict.fromkeys(_packed(random) or _packed(passes))
    assert run.panel
    for item in run.panel.items:
        if (
            len(rows) < enough
            and item.fields
            and (item.id in run.private_ids or not tune.queue_rows)
        ):
            rows[item.id] = None
    return _as_panel(run, list(rows))


def _confirming_first(passes: Iterable[ScoredPass]) -> list[ScoredPass]:
    return sorted(passes, key=lambda scored: scored.facts.start.stage != "confirm")


def _packed(passes: Iterable[ScoredPass]) -> list[str]:
    """List the rows of the full packs that reached a model, leaving out packs that repeat a row."""
    packs = [
        response.items
        for scored in passes
        for response in sorted(scored.scored, key=lambda response: response.sent_s)
        if not response.reached_no_model and _has_the_text_of(scored, response.items)
    ]
    size = max(map(len, packs), default=0)
    rows = dict[str, None]()
    for pack in packs:
        if len(pack) == size and rows.keys().isdisjoint(pack):
            rows |= dict.fromkeys(pack)
    return list(rows)


def _has_the_text_of(scored: ScoredPass, rows: Iterable[str]) -> bool:
    return isinstance(scored.variant, TaskVariant) and scored.variant.prompts.keys() >= set(rows)


def _worth(panel: LoadedPanel) -> float:
    """Return how many random rows of its source a panel is worth."""
    mix = source_mix(panel)
    return effective_rows(mix.weights, mix.largest_absent) if mix else len(panel.items)


def _as_panel(run: StoredRun, rows: list[str]) -> LoadedPanel:
    assert run.panel and run.manifest.tune
    by_id = {item.id: item for item in run.panel.items}
    tune = run.manifest.tune
    items = [by_id[row] for row in rows]
    origin = msgspec.structs.replace(
        run.panel.origin,
        digest=items_digest(items),
        items=len(items),
        labels=dict(Counter(item.label for item in items if item.label is not None)),
        strata=dict(Counter(item.stratum for item in items if item.stratum is not None)),
        tuned_on="queue" if run.has_private_rows else "panel",
    )
    if tune.queue_rows:  # random rows, which need no weights
        source = tune.queue.name or origin.source
        origin = msgspec.structs.replace(origin, source=source, source_cells=[], credit=None)
    return replace(run.panel, items=items, origin=origin, drawn=True)
