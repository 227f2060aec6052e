"""Estimate the time and cost of a queue, with the panel's items weighted to the source's mix."""

from evalkit.analysis.decide.model import Forecast
from evalkit.analysis.figures.costs import cost_per_1000
from evalkit.analysis.figures.model import Figures
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.mix import Mix, source_mix
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.scoring.served import served_times, slot_times
from evalkit.analysis.stats.intervals import log_t_interval, mean_rate

_THE_SAME_MIX = 0.02


def forecast(figures: Figures, backend: ScoredBackend | None, items: int) -> Forecast:
    """Estimate the hours and cost until `items` have a valid answer, if invalid ones are resent."""
    result = Forecast(items=items, pass_rates=figures.pass_rates)
    mix = source_mix(backend.run.panel) if backend else None
    if backend and mix:
        passes = backend.conditions[figures.condition]
        alike = mix.distance < _THE_SAME_MIX
        times = slot_times(passes) if alike else served_times(backend, figures.condition)
        if times is None:
            return Forecast(items=items, withheld=True)
        rates = zip(passes, times, strict=True)
        result.pass_rates = {
            scored.round: _weighted_rate(scored, served_s, mix) for scored, served_s in rates
        }
        result.weighted = True
        result.unlike_the_panel = mix.left_out
    by_pass = list(result.pass_rates.values())
    if not (rate := mean_rate(by_pass)):
        return result
    result.hours = items / rate / 3600
    result.hours_ci = log_t_interval(result.hours, by_pass)
    if backend:
        passes = backend.conditions[figures.condition]
        weights = mix.weights if mix else None
        if (cost := cost_per_1000(backend.config, passes, rate, weights)) is not None:
            result.cost = cost * items / 1000
            pass_rates = zip(passes, by_pass, strict=True)
            costs = [
                cost_per_1000(backend.config, [scored], pass_rate, weights)
                for scored, pass_rate in pass_rates
            ]
            result.cost_ci = log_t_interval(result.cost, costs)
    return result


def _weighted_rate(scored: ScoredPass, served_s: list[float], mix: Mix) -> float:
    """Return a pass's valid items a second, with its items weighted to the source's mix."""
    weights = mix.weights
    valid = sum(
        w for w, r in zip(weights, scored.results, strict=True) if r.parsed.outcome == "valid"
    )
    weighted_s = sum(w * seconds for w, seconds in zip(weights, served_s, strict=True))
    return valid and valid / (scored.seconds * weighted_s / sum(served_s))
