"""A recommendation in words."""

from collections.abc import Iterator

from evalkit.analysis.decide.model import Judged, Leaders, Objection, Recommendation
from evalkit.analysis.figures.model import ClassificationFigures, Figures
from evalkit.report.words.cautions import CLAUSES
from evalkit.report.words.names import interval
from evalkit.text import counted, figure, percent

_MANY_RIVALS = 2
_MEASURES = {
    "agreement": "agreement",
    "p95": "latency",
    "gpu_memory": "GPU memory",
    "accuracy": "accuracy",
}


def rate(figures: Figures) -> str:
    if isinstance(figures, ClassificationFigures):
        return f"{figure(figures.rate)} valid classifications/s"
    return f"{figure(figures.rate or 0)} tokens/s with {figures.workload}"


def reason(choice: Recommendation) -> str:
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
        return f"The fastest {origin}condition for the source's mix. On the panel: {text}."
    return f"The fastest {origin}condition within the limits: {text}."


def _holding(best: ClassificationFigures) -> str:
    text = f"The highest {'simulated ' * best.simulated}rate that it keeps up with"
    if best.on_time_share is not None:
        text += f": {percent(best.on_time_share)} of requests valid within {best.deadline_s:g} s"
    return f"{text}, and 95% answered within {figure(best.latency_p95_s or 0)} s."


def objections(ruled_out: Judged) -> str:
    return "; ".join(map(_objection, ruled_out.objections))


def caveats(choice: Recommendation) -> Iterator[str]:
    if choice.doubts:
        doubts = (f"{CLAUSES[code]} ({code})" for code in choice.doubts)
        yield f"Its rate is in doubt: {'; '.join(doubts)}."
    if choice.about_labels:
        codes = ", ".join(one.code for one in choice.about_labels)
        yield f"Its labels need a look: see the findings {codes}."
    best = choice.best
    if isinstance(best, ClassificationFigures) and best.on_time_share_ci and not best.holds:
        yield f"That it holds is undecided: {percent(best.on_time_share_ci[0])} may be on time."
    yield from remarks(choice)


def remarks(choice: Recommendation) -> Iterator[str]:
    if choice.forecast and (share := choice.forecast.unlike_the_panel):
        yield f"The panel has no item like {percent(share)} of the source's rows."
    if choice.forecast and not choice.by_forecast:
        lacking = "No forecast" if choice.forecast.withheld else "Some conditions have no forecast"
        yield (
            f"{lacking}, so the choice is for the panel's mix, which is not the source's: waiting "
            "hides what each item costs. Race concurrency 1 too, or freeze with --sampling "
            "proportional."
        )
    if choice.close_rivals >= _MANY_RIVALS:
        yield (
            f"It is the best of {choice.close_rivals + 1} setups that are too close to rank, so "
            "luck flatters its rate."
        )
    best, sure = choice.best, choice.surely_holding
    if isinstance(best, ClassificationFigures) and best.on_time_share_ci and not best.holds:
        yield f"{sure.condition} is shown to hold." if sure else "More repeats would tell."
    if choice.still_growing and best.condition.load.rate:
        yield "It is the highest rate that was tried; --rate auto looks further."
    elif choice.still_growing:
        yield "The winner's rate was still growing at the highest level; -c auto looks further."


def _objection(objection: Objection) -> str:
    value, limit = objection.value, objection.limit
    if objection.to == "replayed":
        return "its answers came from a cache"
    if objection.to == "backlog":
        return "its backlog grew"
    if objection.to == "lacks":
        return f"it gives no {objection.field}"
    if value is None:
        return f"its {_MEASURES[objection.to]} was not measured"
    field = f" in {objection.field}" if objection.field else ""
    match objection.to:
        case "accuracy":
            return f"{percent(value)} accurate{field}, under {percent(limit)}"
        case "less_accurate":
            best = f"{percent(limit)} for {objection.against}"
            return f"{percent(value)} accurate{field}, against {best}"
        case "changed":
            return f"{percent(value)} of labels changed{field}, over {percent(limit)}"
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
    best, alone = leaders.best, leaders.single_user
    text = f"{best.backend} has the highest decode total, {figure(best.rate or 0)} tokens/s "
    text += f"at {counted(best.concurrency, 'user')}"
    if alone and alone is not best:
        text += f"; for one user {alone.backend} is fastest, at {figure(alone.rate or 0)}"
    return f"With {best.workload}, {text}." if best.workload else f"{text}."
