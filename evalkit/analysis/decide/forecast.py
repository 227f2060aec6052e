"""How long a queue will take. A balanced panel is not the queue, so items are weighted back."""

from evalkit.analysis.decide.model import Forecast
from evalkit.analysis.figures.model import Figures
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.mix import source_mix
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.stats.intervals import around, typical


def forecast(figures: Figures, backend: ScoredBackend | None, items: int) -> Forecast:
    """Hours until `items` have a valid answer; what is invalid is taken to be sent again."""
    result, rates = Forecast(items=items), list(figures.pass_rates.values())
    if backend and (mix := source_mix(backend.run)):
        rates = [_weighted_rate(one, mix.weights) for one in backend.conditions[figures.condition]]
        result.weighted, result.unlike_the_panel = True, mix.left_out
    if not (rate := typical(rates)):
        return result
    result.hours = items / rate / 3600
    result.hours_ci = around(result.hours, rates)
    if backend and (price := backend.config.price_per_hour) is not None:
        result.cost = result.hours * price
        result.cost_ci = around(result.cost, rates)
    return result


def _weighted_rate(one: ScoredPass, weights: list[float]) -> float:
    slot_s = [result.response.slot_s for result in one.results]
    valid = sum(
        w
        for w, result in zip(weights, one.results, strict=True)
        if result.reading.outcome == "valid"
    )
    weighted_slot_s = sum(w * seconds for w, seconds in zip(weights, slot_s, strict=True))
    return valid / (one.seconds * weighted_slot_s / sum(slot_s))
