"""How long a queue will take. A balanced panel is not the queue, so items are weighted back."""

from collections import Counter

from evalkit.analysis.figures.model import ClassificationFigures
from evalkit.analysis.model import Recommendation
from evalkit.analysis.scoring.backends import ScoredBackend, items_by_id
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.stats.intervals import around, typical
from evalkit.text import percent


def add_forecast(
    choice: Recommendation,
    condition: ClassificationFigures,
    backend: ScoredBackend | None,
    items: int,
) -> None:
    """Hours until `items` have a valid answer; what is invalid is taken to be sent again."""
    rates = list(condition.pass_rates.values())
    choice.queue_items, choice.queue_weighted = items, False
    if backend and (weights := _weights(backend, choice)):
        rates = [_weighted_rate(one, weights) for one in backend.conditions[choice.condition]]
        choice.queue_weighted = True
    if not (rate := typical(rates)):
        return
    choice.queue_hours = items / rate / 3600
    choice.queue_hours_ci = around(choice.queue_hours, rates)
    if backend and (price := backend.config.price_per_hour) is not None:
        choice.queue_cost = choice.queue_hours * price
        choice.queue_cost_ci = around(choice.queue_cost, rates)


def _weights(backend: ScoredBackend, choice: Recommendation) -> list[float] | None:
    """For each item, how many of the source's rows it stands for."""
    assert backend.run.panel
    source = {(c.label, c.stratum): c.rows for c in backend.run.panel.origin.source_cells}
    cells = [(item.label, item.stratum) for item in items_by_id(backend.run)]
    drawn = Counter(cells)
    if not drawn.keys() <= source.keys():
        return None
    if left_out := sum(rows for cell, rows in source.items() if cell not in drawn):
        share = percent(left_out / sum(source.values()))
        choice.caveats.append(f"The panel has no item like {share} of the source's rows.")
    return [source[cell] / drawn[cell] for cell in cells]


def _weighted_rate(one: ScoredPass, weights: list[float]) -> float:
    slot_s = [result.response.slot_s for result in one.results]
    valid = sum(
        w
        for w, result in zip(weights, one.results, strict=True)
        if result.reading.outcome == "valid"
    )
    weighted_slot_s = sum(w * seconds for w, seconds in zip(weights, slot_s, strict=True))
    return valid / (one.seconds * weighted_slot_s / sum(slot_s))
