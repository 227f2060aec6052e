"""A recommendation in words."""

from collections.abc import Iterator

from msgspec.structs import asdict

from evalkit.analysis.decide.decision import Limits
from evalkit.analysis.decide.model import AssessedCondition, Leaders, Recommendation, Violation
from evalkit.analysis.figures.model import ClassificationFigures, Figures
from evalkit.report.words.caveats import CLAUSES
from evalkit.report.words.comparison import items_needed, lost_labels
from evalkit.report.words.names import IN_THE_SOURCES_MIX, interval
from evalkit.text import counted, figure, percent

_MANY_RIVALS = 2
_MEASURES = {
    "agreement": "agreement",
    "p95": "latency",
    "gpu_memory": "GPU memory",
    "accuracy": "accuracy",
}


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


def violations(ruled_out: AssessedCondition) -> str:
    """Say what rules a condition out, and how many items would decide where the panel cannot."""
    labels = ruled_out.labels
    clauses = [_describe_violation(violation, ruled_out) for violation in ruled_out.violations]
    if labels and labels.rows_needed and all(v.kind != "lacks" for v in ruled_out.violations):
        clauses.append(f"{items_needed(labels)} would decide")
    return "; ".join(clauses)


def not_confirmed(choice: Recommendation) -> Iterator[str]:
    """Yield why a provisional recommendation is not confirmed, and name the fastest that is."""
    decision, labels = choice.decision, choice.decision.labels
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
        doubts = (f"{CLAUSES[code]} ({code})" for code in choice.doubts)
        yield f"Its rate is in doubt: {'; '.join(doubts)}."
    yield from not_confirmed(choice)
    if choice.about_labels:
        codes = ", ".join(finding.code for finding in choice.about_labels)
        yield f"Its labels need a look: see the findings {codes}."
    best = choice.best
    if isinstance(best, ClassificationFigures) and best.on_time_share_ci and not best.holds:
        yield f"As few as {percent(best.on_time_share_ci[0])} of requests may be on time."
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
    best, sure = choice.best, choice.surely_holding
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
    given, defaults = asdict(limits), asdict(Limits())
    return " ".join(
        f"--{name.replace('_', '-')} {value}"
        for name, value in given.items()
        if value != defaults[name]
    )


def _describe_violation(violation: Violation, judged: AssessedCondition) -> str:
    labels = judged.labels
    value, limit = violation.value, violation.limit
    if violation.kind == "replayed":
        return "its answers came from a cache"
    if violation.kind == "backlog":
        return "its backlog grew"
    if violation.kind == "lacks":
        return f"it gives no {violation.field}"
    if violation.kind == "not_compared":
        return "its labels could not be compared with the baseline's"
    if violation.kind == "lost_label":
        return lost_labels(labels.lost_labels if labels else [])
    if value is None:
        return f"its {_MEASURES[violation.kind]} was not measured"
    field = f" in {violation.field}" if violation.field else ""
    mix = f" {IN_THE_SOURCES_MIX}" if labels and labels.is_worth_fewer_rows else ""
    match violation.kind:
        case "accuracy":
            return f"{percent(value)} accurate{field}, under {percent(limit)}"
        case "less_accurate":
            points = f"{percent(value).removesuffix('%')} points"
            return f"{points} less accurate{field} than {violation.against}{mix}"
        case "changed":
            text = f"{percent(value)} of labels changed{field}{mix}, with {percent(limit)} allowed"
            if judged.accuracy and violation.field is None:
                text += f", and it is not shown to be as accurate as {violation.against}"
            return text
        case "late":
            return f"{percent(value)} on time, under {percent(limit)}"
        case "validity":
            return f"{percent(value)} of answers valid, under {percent(limit)}"
        case "unanswered":
            return f"{counted(int(value), 'request')} got no answer"
        case "agreement":
            return f"{percent(value)} agreement, under {percent(limit)}"
        case "p95":
            return f"95% of answers within {figure(value)} s, over {limit:g}"
        case "gpu_memory":
            return f"GPU memory {figure(value)} GiB, over {limit:g}"


def _leaders(leaders: Leaders) -> str:
    """Return a sentence that names a decode run's fastest backend, in total and for one user."""
    best, alone = leaders.best, leaders.single_user
    text = f"{best.backend} has the highest decode total, {figure(best.rate or 0)} tokens/s "
    text += f"at {counted(best.concurrency, 'user')}"
    if alone and alone is not best:
        text += f"; for one user {alone.backend} is fastest, at {figure(alone.rate or 0)}"
    return f"With {best.workload}, {text}." if best.workload else f"{text}."
