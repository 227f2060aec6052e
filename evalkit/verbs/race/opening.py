"""The opening of a race's report: the recommendation in words."""

from collections.abc import Iterator

from msgspec.structs import asdict

from evalkit.analysis.compare import Comparison
from evalkit.analysis.decision import Analysis, Decision, Leaders, Limits, Recommendation
from evalkit.analysis.figures import ClassificationFigures, FieldFigures, Figures
from evalkit.analysis.findings.caveats import SPEED_DOUBTS, label_warnings, speed_verdict
from evalkit.analysis.words import (
    EXAMPLE_QUEUE,
    IN_THE_SOURCES_MIX,
    IN_YOUR_CURRENCY,
    from_to,
    interval,
    items_needed,
    noise_allowed_for,
    not_checked,
    time_against,
)
from evalkit.render.document import Opening, Tone, points
from evalkit.render.sections import baseline_explained, in_plain_words, spent_sentences
from evalkit.text import counted, duration_range, figure, listed, percent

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


_RULED_OUT_SHOWN = 2
_RUNNER_UP = {
    "faster": "is slower",
    "slower": "is faster",
    "tie": "is as fast, to within 5%",
    "inconclusive": "may be as fast",
}


def race_opening(report: Analysis) -> Opening:
    """Build the opening of a race's report: the recommendation and the evidence for it."""
    tested = "Tested on", [*tested_on(report)]
    if (choice := report.recommendation) is None:
        why = "No setup meets the limits." if report.conditions else "Nothing was measured."
        lead = points(("Why", [why, "The findings below give the causes."]))
        return Opening("No recommendation", "unsure", lead, points(tested))
    best = choice.best
    decision = choice.decision
    tone: Tone = "unsure" if decision.caveats else "plain" if report.published else "good"
    if not isinstance(best, ClassificationFigures):
        headline = f"Fastest decoding: {best.backend} at {counted(best.concurrency, 'user')}"
        lead = points(("Fastest", [reason(choice)]), ("Speed", [*_speed(choice, report)]))
        return Opening(headline, tone, lead, points(tested, ("Notes", [*_notes(choice)])))
    if decision.is_provisional:
        headline = f"Probably fastest, not yet confirmed: {best.condition}"
    else:
        headline = f"{'Measured' if _setup_from(report) else 'Use'} {best.condition}"
    baseline = report.baseline if report.baseline != best.condition else None
    return Opening(
        headline,
        tone,
        points(
            ("", in_plain_words(decision)),
            ("Time", [*_time(choice, best, report)]),
            ("Labels", [*_labels(choice, best, report), *label_warnings(decision.caveats)]),
            ("Speed", [*_speed(choice, report)]),
            ("To be sure", [*not_confirmed(choice)]),
            ("Baseline", [baseline_explained(baseline, not report.published)] if baseline else []),
        ),
        points(
            ("Rate", [*_rate(choice, best)]),
            ("Answers", [*_answers(choice, best, report)]),
            tested,
            ("Not chosen", [*_ruled_out(choice)]),
            ("Notes", [*_notes(choice)]),
        ),
    )


def _setup_from(report: Analysis) -> str | None:
    """Return the run whose choice was raced, if the report has that one condition alone."""
    return report.runs[0].setup_from if report.runs and len(report.conditions) == 1 else None


def _time(choice: Recommendation, best: ClassificationFigures, report: Analysis) -> Iterator[str]:
    """Yield how long the user's queue takes, or else one of 10,000 items, and what it costs."""
    forecast = choice.forecast
    baseline = report.baseline_figures
    if forecast and forecast.hours is not None:
        before = choice.baseline_forecast.hours if choice.baseline_forecast else None
        time = time_against(3600 * forecast.hours, before and 3600 * before)
        yield f"Your {counted(forecast.items, 'item')} take {time}."
        if forecast.cost is not None:
            yield f"They cost {figure(forecast.cost)} {IN_YOUR_CURRENCY}."
    elif forecast:
        yield "There is no forecast for your queue: see the notes."
    elif best.rate and not best.condition.load.rate:
        before = EXAMPLE_QUEUE / baseline.rate if baseline and baseline.rate else None
        time = time_against(EXAMPLE_QUEUE / best.rate, before)
        yield f"{EXAMPLE_QUEUE:,} such items take {time}."
    if best.cost_per_1000 is not None and not (forecast and forecast.cost is not None):
        yield f"1,000 items cost {figure(best.cost_per_1000)} {IN_YOUR_CURRENCY}."


def _speed(choice: Recommendation, report: Analysis) -> Iterator[str]:
    """Yield the recommended condition's speed, and whether it can be relied on."""
    best = choice.best
    if not isinstance(best, ClassificationFigures):
        speed = f"{figure(best.rate or 0)} tokens a second"
    elif best.condition.load.rate:
        speed = f"it keeps up with {best.condition.load}"
    else:
        speed = f"{figure(best.rate)} items a second"
        if best.speedup and report.baseline not in (None, best.condition):
            speed += f", {figure(best.speedup)} times the baseline's rate"
    if report.published:
        yield f"As published: {speed}. These are single figures, with no intervals."
    else:
        yield from speed_verdict(speed, choice.decision.caveats)


def _rate(choice: Recommendation, best: ClassificationFigures) -> Iterator[str]:
    """Yield the recommended condition's rate and forecast with their intervals, and its latency."""
    if best.condition.load.rate:
        yield reason(choice)
        return
    yield f"{figure(best.rate)} items a second{interval(best.valid_per_s_ci)}."
    if best.latency_p95_s:
        yield f"95% of answers come within {figure(best.latency_p95_s)} s."
    if (forecast := choice.forecast) and forecast.hours_ci:
        spread = duration_range(*(3600 * hours for hours in forecast.hours_ci))
        mix = ", with the mix of labels in the panel's source file," if forecast.weighted else ""
        yield f"The queue{mix} takes {spread}."
    if forecast and forecast.cost_ci:
        yield f"It costs {from_to(*map(figure, forecast.cost_ci))}."


def _labels(choice: Recommendation, best: ClassificationFigures, report: Analysis) -> Iterator[str]:
    """Yield whether the recommended condition gives the baseline's labels."""
    decision = choice.decision
    baseline = report.baseline_figures
    if _setup_from(report):
        yield "Not compared yet: `evalkit gate` compares them with an earlier tune's or run's."
    elif len(report.conditions) == 1:
        yield "No other setup was measured, so there are no labels to compare."
    elif best is baseline:
        yield "Unchanged: this is the baseline, which stands for your present setup."
    elif baseline is None:
        yield "Unknown: the baseline was not measured, so there is nothing to compare with."
    else:
        is_kept = decision.confirmed_by == "labels" and decision.reference == baseline.condition
        verdict = "Confirmed" if is_kept else "Confirmed by accuracy"
        verdict = "Not yet confirmed" if choice.decision.is_provisional else verdict
        bounded = decision.labels if decision.reference == baseline.condition else None
        yield f"{verdict}: {_changes(best, bounded)}."
    yield from _confirmation(decision, report)
    yield from noise_allowed_for(decision.labels)


def _answers(
    choice: Recommendation, best: ClassificationFigures, report: Analysis
) -> Iterator[str]:
    """Yield the recommended condition's accuracy and validity, and what was not checked."""
    decision = choice.decision
    baseline = report.baseline_figures
    for name, field in best.fields.items():
        baseline_field = baseline.fields.get(name) if baseline and baseline is not best else None
        if field.accuracy is not None:
            yield _accuracy(field, baseline_field, f" for {name}" if len(best.fields) > 1 else "")
    if best.fields and all(field.accuracy is None for field in best.fields.values()):
        yield "Accuracy is unknown, as the items came with no right answers."
    if best.valid_share is not None:
        share = "All" if best.valid_share == 1 else f"{percent(best.valid_share)} of"
        yield f"{share} answers were well-formed."
    if decision.reference not in (report.baseline, best.condition):
        why = "stands in for" if decision.stands_in else "is more accurate than"
        yield f"Labels were compared with those of {decision.reference}, which {why} the baseline."
    if labels := decision.labels:
        yield from not_checked(
            labels.unchecked_labels, labels.reference_failed, str(decision.reference)
        )


def _changes(best: ClassificationFigures, labels: Comparison | None) -> str:
    """Count the items that differ from the baseline's, with the bound if that is the reference."""
    if not best.agreements:
        return "it is unknown how many differ from the baseline's"
    worst = max(best.agreements, key=lambda agreement: agreement.different)
    items = counted(worst.same + worst.different, "item")
    text = f"all {items} get the baseline's label"
    if best.repeat_agreement and best.repeat_agreement.different:
        text += " most of the time"
    if worst.different:
        named = (name for name, field in best.fields.items() if field.agreement is worst)
        label = next(named) if len(best.fields) > 1 else "label"
        get = "gets" if worst.different == 1 else "get"
        text = f"{worst.different:,} of {items} {get} a different {label} from the baseline's"
    if labels is None or (at_most := labels.at_most or 1) == 1:
        return text
    if labels.is_worth_fewer_rows and labels.share:
        text += f", or {percent(labels.share)} {IN_THE_SOURCES_MIX}"
    any_field = " in any field" if len(best.fields) > 1 else ""
    return f"{text}. In a long queue, at most {percent(at_most)} would differ{any_field}"


def _confirmation(decision: Decision, report: Analysis) -> Iterator[str]:
    """Yield what confirms the labels, unless it is that they are the baseline's."""
    against_baseline = decision.reference == report.baseline
    if decision.confirmed_by == "accuracy" and decision.accuracy:
        loss = percent(max(decision.accuracy.at_most or 0, 0))
        yield f"It loses at most {loss.removesuffix('%')} points of accuracy."
    elif decision.confirmed_by == "reference" and not against_baseline:
        yield "It is more accurate than the baseline, so the others are compared with it."
    elif decision.confirmed_by == "labels" and decision.labels and not against_baseline:
        at_most = percent(decision.labels.at_most or 0)
        yield f"At most {at_most} differ from those of the more accurate {decision.reference}."


def _accuracy(figures: FieldFigures, baseline: FieldFigures | None, for_field: str) -> str:
    """Return a sentence on one field's accuracy, compared with the baseline's if known."""
    text = f"By the reference labels, {percent(figures.accuracy or 0)} are right{for_field}"
    text += interval(figures.accuracy_ci, percent)
    if baseline and baseline.accuracy is not None:
        is_same = baseline.accuracy == figures.accuracy
        comparison = f", against the baseline's {percent(baseline.accuracy)}"
        text += ", as for the baseline" if is_same else comparison
    return f"{text}."


def tested_on(report: Analysis) -> Iterator[str]:
    """Yield sentences on what was measured: the items, setups, loads and baseline."""
    if study := report.study:
        yield f"The study's authors measured it on {study.hardware}."
    if panel := report.panel:
        passes = sorted({figures.passes for figures in report.conditions if figures.passes})
        items = counted(panel.items, "item")
        if passes:
            times = "once" if passes == [1] else f"{from_to(str(passes[0]), str(passes[-1]))} times"
            items += f", sent {times} to each setup. Each sending is one pass"
        yield f"{items}."
    if report.conditions:
        count = len({figures.condition.setup for figures in report.conditions})
        loads = sorted({figures.condition.load for figures in report.conditions})
        sizes = from_to(f"{loads[0].size:g}", f"{loads[-1].size:g}")
        unit = "arrivals a second" if report.under_arrivals else "at a time (the concurrency)"
        models = dict.fromkeys(
            backend.identity.model for backend in report.backends if backend.identity
        )
        of = f" of {listed(list(models), 2)}" if models and not report.simulated else ""
        yield f"{counted(count, 'setup')}{of}, with {sizes} {unit}."
    if report.baseline and len(report.conditions) > 1:
        setups = [figures.condition.setup for figures in report.conditions]
        load = "rate" if report.under_arrivals else "concurrency"
        lowest = f" at its lowest {load}," if setups.count(report.baseline.setup) > 1 else ""
        yield f"The baseline is the first backend{lowest} with the panel's task."
    yield from spent_sentences(report.spent, "The race" if len(report.runs) == 1 else "The races")


def _notes(choice: Recommendation) -> Iterator[str]:
    """Yield sentences on the runner-up, and the recommendation's other remarks."""
    second = choice.runner_up
    if second and second.behind and second.condition.setup != choice.best.condition.setup:
        verdict = _RUNNER_UP[second.behind.verdict]
        if (ratio := second.behind.value) and not second.behind.interval:
            verdict = f"gives {percent(1 / ratio)} of the winner's rate"
        yield f"The runner-up, {second.condition}, {verdict}."
    yield from remarks(choice)


def _ruled_out(choice: Recommendation) -> Iterator[str]:
    """Yield a sentence for each faster setup that the limits rule out, up to a few."""
    fastest = {judged.condition.setup: judged for judged in reversed(choice.ruled_out)}
    faster = [judged for judged in choice.ruled_out if judged is fastest[judged.condition.setup]]
    for judged in faster[:_RULED_OUT_SHOWN]:
        condition = judged.condition
        yield f"{condition} is faster, but not recommended: {judged.why_not}."
    if more := faster[_RULED_OUT_SHOWN:]:
        yield f"The table has {counted(len(more), 'other faster setup')} that cannot be used."
