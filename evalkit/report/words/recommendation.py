"""A recommendation in words."""

from collections.abc import Iterator

from msgspec.structs import asdict

from evalkit.analysis.comparison.words import items_needed
from evalkit.analysis.decide.caveats import SPEED_DOUBTS
from evalkit.analysis.decide.decision import Limits
from evalkit.analysis.decide.model import Leaders, Recommendation
from evalkit.analysis.figures.model import ClassificationFigures, Figures
from evalkit.analysis.words import interval
from evalkit.text import counted, figure, percent

_MANY_RIVALS = 2


def rate(figures: Figures) -> str:
    """Return a condition's rate with its unit."""
    if isinstance(figures, ClassificationFigures):
        return f"{figure(figures.rate)} valid classifications/s"
    return f"{figure(figures.rate or 0)} tokens/s with {figures.workload}"


def reason(choice: Recommendation) -> str:
    """Explain why the recommended condition was chosen."""
    best = choice.best
    if not isinstance(best, ClassificationFigures):
        return " ".join(map(_leaders, choice.leaders))
    if best.condition.load.rate:
        return _holding(best)
    text = rate(best) + interval(best.valid_per_s_ci)
    if choice.baseline and best is not choice.baseline and best.speedup:
        text += f", {figure(best.speedup)} times {choice.baseline.condition}"
    if best.valid_share is not None:
        text += f", with {percent(best.valid_share)} of answers valid"
    if best.accuracy is not None:
        text += f" and {percent(best.accuracy)} right"
    origin = "simulated " if best.simulated else "published " if best.published else ""
    if choice.by_forecast and choice.forecast and choice.forecast.weighted:
        return f"The fastest {origin}setup for your file's mix of labels. On the panel: {text}."
    return f"The fastest {origin}setup within the limits: {text}."


def _holding(best: ClassificationFigures) -> str:
    """Describe the highest arrival rate that a setup sustains."""
    text = f"The highest {'simulated ' if best.simulated else ''}rate that it keeps up with"
    if best.on_time_share is not None:
        text += f": {percent(best.on_time_share)} of requests valid within {best.deadline_s:g} s"
    return f"{text}, and 95% answered within {figure(best.latency_p95_s or 0)} s."


def not_confirmed(choice: Recommendation) -> Iterator[str]:
    """Yield why a provisional recommendation is not confirmed, and name the fastest that is."""
    decision = choice.decision
    labels = choice.decision.labels
    if not decision.is_provisional:
        return
    if decision.stands_in:
        yield "Nothing is confirmed, since the baseline gave too few labels to compare with."
        return
    if labels and labels.rows_needed:
        yield f"Race again on {items_needed(labels)}."
    if (confirmed := choice.fastest_confirmed) is None:
        yield "No setup within the limits is confirmed."
        return
    speed = (
        ""
        if confirmed.condition.load.rate
        else f", with {figure(confirmed.rate or 0)} items a second"
    )
    yield f"The fastest confirmed setup is {confirmed.condition}{speed}."


def caveats(choice: Recommendation) -> Iterator[str]:
    """Yield every caveat of a recommendation, for the JSON."""
    if choice.doubts:
        doubts = (f"{SPEED_DOUBTS[code]} ({code})" for code in choice.doubts)
        yield f"Its rate is in doubt: {'; '.join(doubts)}."
    yield from not_confirmed(choice)
    if choice.about_labels:
        codes = ", ".join(finding.code for finding in choice.about_labels)
        yield f"Its labels need a look: see the findings {codes}."
    yield from (found.message for found in choice.decision.caveats if found.code == "undecided")
    yield from remarks(choice)


def remarks(choice: Recommendation) -> Iterator[str]:
    """Yield notes on the forecast, the limits, close rivals and loads that were not tried."""
    if choice.forecast and (share := choice.forecast.unlike_the_panel):
        yield f"{percent(share)} of your file's rows are of a kind that the panel lacks."
    if choice.forecast and not choice.by_forecast:
        lacking = (
            "There is no forecast" if choice.forecast.withheld else "Some setups have no forecast"
        )
        yield (
            f"{lacking}. The panel's mix of labels is not your file's, and requests waited too "
            "long to tell how much time each label takes. Race concurrency 1 too, or freeze "
            "with --sampling proportional."
        )
    if flags := _limit_flags(choice.decision.limits):
        yield f"To make the same choice, label --use needs {flags} too."
    if choice.close_rivals >= _MANY_RIVALS:
        yield (
            f"The winner is the best of {choice.close_rivals + 1} setups that are too close to "
            "rank, so "
            "its rate is probably a little high."
        )
    best = choice.best
    sure = choice.surely_holding
    if isinstance(best, ClassificationFigures) and best.on_time_share_ci and not best.holds:
        yield (
            f"{sure.condition} is shown to be on time."
            if sure
            else "More repeats would show whether it is on time."
        )
    if choice.still_growing and best.condition.load.rate:
        yield "No higher arrival rate was tried; --rate auto goes higher."
    elif choice.still_growing:
        yield "The rate was still growing at the highest concurrency tried; -c auto goes higher."


def _limit_flags(limits: Limits) -> str:
    """Spell the limits that are not the defaults as options."""
    given = asdict(limits)
    defaults = asdict(Limits())
    return " ".join(
        f"--{name.replace('_', '-')} {value}"
        for name, value in given.items()
        if value != defaults[name]
    )


def _leaders(leaders: Leaders) -> str:
    """Return a sentence that names a decode run's fastest backend, in total and for one user."""
    best = leaders.best
    alone = leaders.single_user
    text = f"{best.backend} has the highest decode total, {figure(best.rate or 0)} tokens/s "
    text += f"at {counted(best.concurrency, 'user')}"
    if alone and alone is not best:
        text += f"; for one user {alone.backend} is fastest, at {figure(alone.rate or 0)}"
    return f"With {best.workload}, {text}." if best.workload else f"{text}."
