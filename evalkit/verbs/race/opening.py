"""The opening of a report: the chosen setup and the evidence for it, in words.

`decision_opening` writes what a race and a tune both say. `race_opening` adds the race's own
sentences to it, and the tune adds its own in `tune/report.py`.
"""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import asdict

from evalkit.analysis.decision import (
    Analysis,
    CascadeSaving,
    Decision,
    Forecast,
    Limits,
    Recommendation,
    SetupResult,
)
from evalkit.analysis.figures import ClassificationFigures, FieldFigures
from evalkit.analysis.findings.caveats import SPEED_DOUBTS, label_warnings, speed_verdict
from evalkit.analysis.statistics import group_by_key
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
from evalkit.render.sections import (
    baseline_explained,
    in_plain_words,
    shapes_explained,
    spent_sentences,
)
from evalkit.store.race import Condition
from evalkit.task.variant import DECISION, DEFAULT_VARIANT
from evalkit.text import counted, duration_range, figure, listed, percent

Topic = Literal[
    "",
    "Time",
    "Labels",
    "Prompts",
    "Order",
    "Review",
    "Cascade",
    "Speed",
    "To be sure",
    "Baseline",
    "Warning",
    "Next",
    "Rate",
    "Accuracy",
    "Answers",
    "Tested on",
    "Stored",
    "Not chosen",
    "Not tried",
    "Notes",
]

_MIN_CLOSE_RIVALS = 2  # for a warning that the winner's rate is partly luck
_MAX_REJECTED_SHOWN = 2
_MAX_PROMPTS_SHOWN = 4
_MIN_SAVING_SHARE = 0.01
_REVIEWED_SHARE = 0.1
_RUNNER_UP_VERDICTS = {  # by how the winner compares with it
    "faster": "is slower",
    "slower": "is faster",
    "tie": "is as fast, to within 5%",
    "inconclusive": "may be as fast",
}


@dataclass(frozen=True, kw_only=True)
class OpeningFacts:
    """A decision, with the figures and the few words that its opening needs."""

    decision: Decision
    best: SetupResult | ClassificationFigures
    baseline: SetupResult | ClassificationFigures | None
    forecast: Forecast | None  # None where the user's queue is not known
    baseline_forecast: Forecast | None
    noun: Literal["item", "row"]  # as in the report's table
    verb: Literal["Use", "Stay with", "Measured"]  # of the headline, if the choice is confirmed
    changes: str  # a clause on how the winner's labels differed from the baseline's
    why_not_compared: str | None = None  # a sentence that replaces the verdict on labels
    has_several_fields: bool = False
    is_present_setup: bool = True  # the baseline stands for what the user runs today
    is_published: bool = False

    @property
    def nothing_confirmed(self) -> bool:
        """Whether a tune ended without a verdict, so that `best` is only the baseline."""
        return any(caveat.code == "nothing_confirmed" for caveat in self.decision.caveats)


def decision_opening(facts: OpeningFacts, own: Mapping[Topic, Iterable[str]]) -> Opening:
    """Build the opening of a race or a tune. `own` has the sentences that only that verb says."""
    decision = facts.decision

    def topic(
        name: Topic, first: Iterable[str] = (), last: Iterable[str] = ()
    ) -> tuple[str, list[str]]:
        return name, [*first, *own.get(name, ()), *last]

    setup = [] if facts.nothing_confirmed else in_plain_words(decision)
    lead = points(
        topic("", setup),
        topic("Time", _time_and_cost(facts)),
        topic("Labels", _label_evidence(facts), last=label_warnings(decision.caveats)),
        topic("Prompts"),
        topic("Order"),
        topic("Speed", speed_with_doubts(_speed(facts), decision, facts.is_published)),
        topic("Review"),
        topic("Cascade"),
        topic("To be sure"),
        topic("Baseline", _baseline(facts)),
        topic("Warning"),
        topic("Next"),
    )
    details = points(
        topic("Rate", _rate_with_interval(facts)),
        topic("Accuracy"),
        topic("Answers", last=_unchecked(decision)),
        topic("Tested on"),
        topic("Stored"),
        topic("Not chosen"),
        topic("Not tried"),
        topic("Notes"),
    )
    return Opening(_headline(facts), tone_of(decision, facts.is_published), lead, details)


def _headline(facts: OpeningFacts) -> str:
    if facts.nothing_confirmed:
        return "Unconfirmed: no faster setup is shown to give the same labels yet"
    if facts.decision.is_provisional:
        return f"Probably fastest, not yet confirmed: {facts.decision.condition}"
    return f"{facts.verb} {facts.decision.condition}"


def tone_of(decision: Decision, is_published: bool) -> Tone:
    """Return the headline's tone: good only for a measured result without a caveat."""
    if decision.caveats:
        return "unsure"
    return "plain" if is_published else "good"


def _time_and_cost(facts: OpeningFacts) -> Iterator[str]:
    """Yield how long the user's queue takes, or else one of 10,000 items, and what it costs."""
    best = facts.best
    forecast = facts.forecast
    baseline_s = None
    if forecast and forecast.hours is not None:
        if facts.baseline_forecast and facts.baseline_forecast.hours:
            baseline_s = 3600 * facts.baseline_forecast.hours
        time = time_against(3600 * forecast.hours, baseline_s)
        yield f"Your {counted(forecast.items, facts.noun)} take {time}."
    elif forecast:
        yield "There is no forecast for your queue: see the notes."
    elif best.valid_per_s and not best.condition.load.rate:
        if facts.baseline and facts.baseline.valid_per_s:
            baseline_s = EXAMPLE_QUEUE / facts.baseline.valid_per_s
        time = time_against(EXAMPLE_QUEUE / best.valid_per_s, baseline_s)
        yield f"{EXAMPLE_QUEUE:,} such {facts.noun}s take {time}."
    if forecast and forecast.cost is not None:
        yield f"They cost {figure(forecast.cost)} {IN_YOUR_CURRENCY}."
    elif best.cost_per_1000 is not None:
        yield f"1,000 {facts.noun}s cost {figure(best.cost_per_1000)} {IN_YOUR_CURRENCY}."


def _label_evidence(facts: OpeningFacts) -> Iterator[str]:
    """Yield whether the winner gives the baseline's labels, and the bounds that show it."""
    decision = facts.decision
    yield _label_verdict(facts)
    if (at_most := _bound_against_baseline(decision)) is not None:
        any_field = " in any field" if facts.has_several_fields else ""
        yield f"In a long queue, at most {percent(at_most)} would differ{any_field}."
    yield from _other_confirmation(decision)
    yield from noise_allowed_for(decision.labels or decision.accuracy)


def _label_verdict(facts: OpeningFacts) -> str:
    """Say whether the winner's labels are confirmed, unchanged or not compared."""
    decision = facts.decision
    if facts.why_not_compared:
        return facts.why_not_compared
    if facts.nothing_confirmed:
        return "Unchanged, as long as you stay with the baseline."
    if facts.best is facts.baseline:
        return "Unchanged: this is the baseline, which stands for your present setup."
    if decision.is_provisional:
        return f"Not yet confirmed: {facts.changes}."
    if decision.confirmed_by == "construction":
        whose = "the baseline"
        if decision.reference != decision.baseline:
            whose = f"the more accurate {decision.reference}"
        return f"The same by construction: it is the request of {whose}, ended after the label."
    if decision.confirmed_by == "labels" and decision.reference == decision.baseline:
        return f"Confirmed: {facts.changes}."
    return f"Confirmed by accuracy: {facts.changes}."


def _bound_against_baseline(decision: Decision) -> float | None:
    """Return the bound on labels that differ from the baseline's, if there is one under 100%."""
    if decision.labels and decision.reference == decision.baseline and decision.labels.at_most != 1:
        return decision.labels.at_most
    return None


def _other_confirmation(decision: Decision) -> Iterator[str]:
    """Yield what confirms the labels, unless it is that they are the baseline's."""
    against_baseline = decision.reference == decision.baseline
    if decision.confirmed_by == "construction":
        yield "A label can then differ only as the server's own vary from one request to the next."
    elif decision.confirmed_by == "accuracy" and decision.accuracy:
        loss = percent(max(decision.accuracy.at_most or 0, 0))
        yield f"In a long queue, it loses at most {loss.removesuffix('%')} points of accuracy."
    elif decision.confirmed_by == "reference" and not against_baseline:
        yield "It is chosen for being more accurate than the baseline."
    elif decision.confirmed_by == "labels" and decision.labels and not against_baseline:
        at_most = percent(decision.labels.at_most or 0)
        yield f"At most {at_most} differ from those of the more accurate {decision.reference}."


def _speed(facts: OpeningFacts) -> str:
    """Return a clause with the winner's rate, and its speed-up over the baseline."""
    best = facts.best
    if best.condition.load.rate:
        return f"it keeps up with {best.condition.load}"
    speed = f"{figure(best.valid_per_s or 0)} {facts.noun}s a second"
    if facts.nothing_confirmed:
        return f"the baseline labels {speed}"
    if best.speedup and facts.baseline and best is not facts.baseline:
        return f"{speed}, {figure(best.speedup)} times the baseline's rate"
    return speed


def speed_with_doubts(speed: str, decision: Decision, is_published: bool) -> Iterator[str]:
    """Yield a speed, and whether it can be relied on."""
    if is_published:
        yield f"As published: {speed}. These are single figures, with no intervals."
    else:
        yield from speed_verdict(speed, decision.caveats)


def _baseline(facts: OpeningFacts) -> Iterator[str]:
    """Name the baseline, unless the headline does."""
    if facts.baseline and (facts.best is not facts.baseline or facts.nothing_confirmed):
        yield baseline_explained(facts.baseline.condition, facts.is_present_setup)


def _rate_with_interval(facts: OpeningFacts) -> Iterator[str]:
    """Yield the winner's measured rate, unless the load was an arrival rate."""
    best = facts.best
    if not best.condition.load.rate:
        rate = figure(best.valid_per_s or 0)
        yield f"{rate} {facts.noun}s a second{interval(best.valid_per_s_ci)}."


def _unchecked(decision: Decision) -> Iterator[str]:
    """Yield the labels and the items that the comparison says nothing of."""
    if comparison := decision.labels or decision.accuracy:
        reference = "the baseline"
        if decision.reference != decision.baseline:
            reference = str(decision.reference)
        yield from not_checked(comparison.unchecked_labels, comparison.reference_failed, reference)


def first_rejected(sentences: Sequence[str]) -> Iterator[str]:
    """Yield the first few sentences on setups that were not chosen, and count the rest."""
    yield from sentences[:_MAX_REJECTED_SHOWN]
    if more := sentences[_MAX_REJECTED_SHOWN:]:
        yield f"And {counted(len(more), 'more such setup')}, in the table."


def race_opening(report: Analysis) -> Opening:
    """Build the opening of a race's report: the recommendation and the evidence for it."""
    tested = [*tested_on(report)]
    if report.recorded and all(backend.recording for backend in report.backends):
        return _recorded_opening(report, tested)
    if (choice := report.recommendation) is None:
        why = "No setup meets the limits." if report.conditions else "Nothing was measured."
        lead = points(
            ("Why", [why, "The findings below give the causes."]),
            ("Order", [*_order_effects(report)]),
        )
        return Opening("No recommendation", "unsure", lead, points(("Tested on", tested)))
    best = choice.best
    decision = choice.decision
    assert isinstance(best, ClassificationFigures)
    facts = OpeningFacts(
        decision=decision,
        best=best,
        baseline=report.baseline_figures,
        forecast=choice.forecast,
        baseline_forecast=choice.baseline_forecast,
        noun="item",
        verb="Measured" if _races_an_earlier_choice(report) else "Use",
        changes=_changed_items(best, decision),
        why_not_compared=_why_not_compared(report),
        has_several_fields=len(best.fields) > 1,
        is_present_setup=not report.published,
        is_published=report.published,
    )
    return decision_opening(
        facts,
        {
            "Prompts": _variants_against_baseline(report),
            "Order": _order_effects(report),
            "Review": _worth_of_a_review(report, choice.with_confidence or best.condition),
            "Cascade": _cascade(report.cascade),
            "To be sure": _how_to_confirm(choice),
            "Rate": _latency_and_queue(choice, best),
            "Answers": _accuracy_and_validity(decision, best, report),
            "Tested on": tested,
            "Not chosen": _ruled_out(choice),
            "Notes": notes_on(choice),
        },
    )


def _recorded_opening(report: Analysis, tested: list[str]) -> Opening:
    """Build the opening of a report that has only recorded answers, and so recommends nothing."""
    ranked = sorted(report.classified, key=lambda figures: -(figures.accuracy or 0))
    accuracy = []
    same = []
    stability = []
    for figures in ranked[:_MAX_PROMPTS_SHOWN]:
        name = figures.backend
        if figures.accuracy is not None:
            right = f"{percent(figures.accuracy)} right{interval(figures.accuracy_ci, percent)}"
            accuracy.append(f"{name} gets {right}.")
        if figures.agreements and figures is not report.baseline_figures:
            same.append(f"With {name}, {_changed_items(figures, None)}.")
        if (counts := figures.by_pass) and counts.identical_labels is not None:
            stability.append(
                f"{name} gives {counts.identical_labels:,} of {counted(counts.items, 'item')} the "
                f"same label in all {figures.passes} passes."
            )
    if accuracy:
        accuracy += _mix_caveat(report)
    if report.baseline and same:
        same.append(f"The baseline is {report.baseline.backend}.")
    lead = points(
        ("Accuracy", accuracy or ["Unknown, as the items came with no right answers."]),
        ("Labels", same),
        ("Stability", stability),
        ("Speed", ["Not measured. To compare a server with these answers, add --backend."]),
    )
    names = listed([backend.name for backend in report.backends])
    return Opening(f"Recorded answers of {names}", "plain", lead, points(("Tested on", tested)))


def _variants_against_baseline(report: Analysis) -> Iterator[str]:
    """Yield what the user's own variants fixed and broke, the most accurate few first."""
    if not (baseline := report.baseline_figures):
        return
    by_variant = group_by_key(
        (figures.condition.variant, figures)
        for figures in report.classified
        if figures.backend == baseline.backend and figures.accuracy_change_ci
        if figures.condition.variant != DEFAULT_VARIANT
        and not shapes_explained([figures.condition])
        if not figures.condition.variant.endswith("confidence")
    )
    firsts = sorted((first for first, *_ in by_variant.values()), key=lambda f: -(f.accuracy or 0))
    for figures in firsts[:_MAX_PROMPTS_SHOWN]:
        low, high = (100 * end for end in figures.accuracy_change_ci or ())
        change = f"{100 * (figures.accuracy_change or 0):+.1f} points ({low:.1f} to {high:.1f})"
        yield f"{figures.condition.variant} fixed {figures.fixed}, broke {figures.broke}: {change}."
    if firsts:
        yield "That is against the baseline, with a 95% interval."


def _order_effects(report: Analysis) -> Iterator[str]:
    """Yield how many labels each backend flips when they are listed in another order."""
    tested = group_by_key((f.backend, f.order) for f in report.classified if f.order)
    for backend, (effect, *_) in tested.items():
        flips = f"On {backend}, {percent(effect.changed)} of labels flip in another order"
        if effect.baseline_noise is None:
            yield f"{flips}. That includes any noise, which takes --repeats 2 to measure."
        else:
            yield f"{flips}, beyond the server's own noise of {percent(effect.baseline_noise)}."
    if not all(effect.is_in_the_rubric for effect, *_ in tested.values()):
        yield (
            "The rubric has no list of the labels, so only the schema's changed, which many "
            "servers do not show the model."
        )


def _worth_of_a_review(report: Analysis, condition: Condition) -> Iterator[str]:
    """Yield how many errors a review of a condition's least sure labels finds, if it has any."""
    found = next(
        figures.confidence for figures in report.classified if figures.condition == condition
    )
    if not found:
        return
    review = next((one for one in found.reviews if one.reviewed == _REVIEWED_SHARE), None)
    if review is None:
        yield "What a review of the least sure labels would find is not measured."
    else:
        yield (
            f"The least sure {percent(review.reviewed)} of labels, or "
            f"{round(review.reviewed * EXAMPLE_QUEUE):,} rows in {EXAMPLE_QUEUE:,}, hold "
            f"{review.share_of_errors:.0%} of the errors "
            f"({round(review.errors, 1):g} of {found.errors:,} here)."
        )
        if not found.better_than_chance:
            yield "That is not shown to be better than reviewing at random."
    if found.speed_ratio:
        yield f"With label --confidence, it runs at {figure(found.speed_ratio)} times the speed."


def _cascade(saving: CascadeSaving | None) -> Iterator[str]:
    """Yield what a cascade of a cheap backend and a dear one would save."""
    if not saving:
        return
    first = saving.first_stage
    shares = {"cost": saving.cost_saved, "time": saving.time_saved}
    gains = [
        f"{share:.0%} of the {what}"
        for what, share in shares.items()
        if share and share >= _MIN_SAVING_SHARE
    ]
    yield (
        f"{first.setup} could label about {saving.first_stage_share:.0%} of a long queue in place "
        f"of {saving.model.setup}, with at most {percent(saving.tolerance)} of labels changed."
    )
    if not gains:
        yield "That would save nothing."
        return
    name = shlex.quote(first.backend + f":{DECISION}" * first.variant.startswith(DECISION))
    yield f"That would save about {listed(gains)}: give label --cascade {name}."
    if saving.time_saved < 0:
        yield f"It would take {-saving.time_saved:.0%} longer."


def _races_an_earlier_choice(report: Analysis) -> bool:
    """Return whether the report's only condition is an earlier run's choice, from `run --use`."""
    return bool(report.runs and report.runs[0].setup_from and len(report.conditions) == 1)


def _why_not_compared(report: Analysis) -> str | None:
    """Say why a race has no labels to compare the winner's with, or return None if it has."""
    if _races_an_earlier_choice(report):
        return "Not compared yet: `evalkit gate` compares them with an earlier tune's or run's."
    if len(report.conditions) == 1:
        return "No other setup was measured, so there are no labels to compare."
    if report.baseline_figures is None:
        return "Unknown: the baseline was not measured, so there is nothing to compare with."
    return None


def _changed_items(best: ClassificationFigures, decision: Decision | None) -> str:
    """Count the items whose label differs from the baseline's, in the field where most do."""
    if not best.agreements:
        return "it is unknown how many differ from the baseline's"
    worst = max(best.agreements, key=lambda agreement: agreement.different)
    items = counted(worst.same + worst.different, "item")
    text = f"all {items} get the baseline's label"
    if best.repeat_agreement and best.repeat_agreement.different:
        text += " most of the time"
    if worst.different:
        label = "label"
        if len(best.fields) > 1:
            label = next(name for name, field in best.fields.items() if field.agreement is worst)
        get = "gets" if worst.different == 1 else "get"
        text = f"{worst.different:,} of {items} {get} a different {label} from the baseline's"
    labels = decision.labels if decision and _bound_against_baseline(decision) else None
    if labels and labels.share and labels.is_worth_fewer_rows:
        text += f", or {percent(labels.share)} {IN_THE_SOURCES_MIX}"
    return text


def _how_to_confirm(choice: Recommendation) -> Iterator[str]:
    """Yield why a provisional recommendation is not confirmed, and name the fastest that is."""
    decision = choice.decision
    if not decision.is_provisional:
        return
    if decision.stands_in:
        yield "Nothing is confirmed, since the baseline gave too few labels to compare with."
        return
    if decision.labels and decision.labels.rows_needed:
        yield f"Race again on {items_needed(decision.labels)}."
    if (confirmed := choice.fastest_confirmed) is None:
        yield "No setup within the limits is confirmed."
        return
    text = f"The fastest confirmed setup is {confirmed.condition}"
    if not confirmed.condition.load.rate:
        text += f", with {figure(confirmed.rate or 0)} items a second"
    yield f"{text}."


def _latency_and_queue(choice: Recommendation, best: ClassificationFigures) -> Iterator[str]:
    """Yield the winner's latency, and the intervals of the queue's time and cost."""
    if best.condition.load.rate:
        yield _sustained_rate(best)
        return
    if best.latency_p95_s:
        yield f"95% of answers come within {figure(best.latency_p95_s)} s."
    if (forecast := choice.forecast) and forecast.hours_ci:
        spread = duration_range(*(3600 * hours for hours in forecast.hours_ci))
        if forecast.weighted:
            yield f"The queue, with the mix of labels in the panel's source file, takes {spread}."
        else:
            yield f"The queue takes {spread}."
    if forecast and forecast.cost_ci:
        yield f"It costs {from_to(*map(figure, forecast.cost_ci))}."


def _accuracy_and_validity(
    decision: Decision, best: ClassificationFigures, report: Analysis
) -> Iterator[str]:
    """Yield the winner's accuracy and validity, and name the reference if it is a third setup."""
    baseline = report.baseline_figures
    baseline_fields = baseline.fields if baseline and baseline is not best else {}
    for name, field in best.fields.items():
        if field.accuracy is not None:
            for_field = f" for {name}" if len(best.fields) > 1 else ""
            yield _field_accuracy(field, baseline_fields.get(name), for_field)
    if best.fields and all(field.accuracy is None for field in best.fields.values()):
        yield "Accuracy is unknown, as the items came with no right answers."
    else:
        yield from _mix_caveat(report)
    if best.valid_share == 1:
        yield "All answers were well-formed."
    elif best.valid_share is not None:
        yield f"{percent(best.valid_share)} of answers were well-formed."
    if decision.reference not in (report.baseline, best.condition):
        why = "stands in for" if decision.stands_in else "is more accurate than"
        yield f"Labels were compared with those of {decision.reference}, which {why} the baseline."


def _mix_caveat(report: Analysis) -> Iterator[str]:
    """Yield a warning if an accuracy on the panel is not that on its source."""
    if report.panel and report.panel.has_another_mix:
        yield "The panel has another mix of labels than its file, where the accuracy may differ."


def _field_accuracy(figures: FieldFigures, baseline: FieldFigures | None, for_field: str) -> str:
    """Return a sentence on one field's accuracy, compared with the baseline's if known."""
    text = f"By the reference labels, {percent(figures.accuracy or 0)} are right{for_field}"
    text += interval(figures.accuracy_ci, percent)
    if baseline is None or baseline.accuracy is None:
        return f"{text}."
    if baseline.accuracy == figures.accuracy:
        return f"{text}, as for the baseline."
    return f"{text}, against the baseline's {percent(baseline.accuracy)}."


def tested_on(report: Analysis) -> Iterator[str]:
    """Yield sentences on what was measured: the items, setups, loads and baseline."""
    if study := report.study:
        yield f"The study's authors measured it on {study.hardware}."
    if panel := report.panel:
        passes = sorted({figures.passes for figures in report.timed if figures.passes})
        items = counted(panel.items, "item")
        if passes:
            times = "once"
            if passes != [1]:
                times = f"{from_to(str(passes[0]), str(passes[-1]))} times"
            items += f", sent {times} to each setup. Each sending is one pass"
        yield f"{items}."
    if report.timed:
        setups = counted(len({figures.condition.setup for figures in report.timed}), "setup")
        loads = sorted({figures.condition.load for figures in report.timed})
        sizes = from_to(f"{loads[0].size:g}", f"{loads[-1].size:g}")
        unit = "arrivals a second" if report.under_arrivals else "at a time (the concurrency)"
        models = dict.fromkeys(
            backend.identity.model
            for backend in report.backends
            if backend.identity and not backend.recording
        )
        if models and not report.simulated:
            setups += f" of the model{'s' * (len(models) > 1)} {listed(list(models), 2)}"
        yield f"{setups}, with {sizes} {unit}."
    if report.baseline and len(report.conditions) > 1 and not report.baseline.is_recorded:
        baseline = "the first backend"
        if sum(f.condition.setup == report.baseline.setup for f in report.conditions) > 1:
            load = "rate" if report.under_arrivals else "concurrency"
            baseline += f" at its lowest {load},"
        yield f"The baseline is {baseline} with the panel's task."
    yield from spent_sentences(report.spent, "The race" if len(report.runs) == 1 else "The races")


def notes_on(choice: Recommendation) -> Iterator[str]:
    """Yield sentences on the runner-up, and the recommendation's other remarks."""
    second = choice.runner_up
    if second and second.behind and second.condition.setup != choice.best.condition.setup:
        verdict = _RUNNER_UP_VERDICTS[second.behind.verdict]
        if (ratio := second.behind.value) and not second.behind.interval:
            verdict = f"gives {percent(1 / ratio)} of the winner's rate"
        yield f"The runner-up, {second.condition}, {verdict}."
    yield from _remarks(choice)


def _ruled_out(choice: Recommendation) -> Iterator[str]:
    """Yield a sentence for each faster setup that the limits rule out, up to a few."""
    fastest = {judged.condition.setup: judged for judged in reversed(choice.ruled_out)}
    faster = [judged for judged in choice.ruled_out if judged is fastest[judged.condition.setup]]
    yield from first_rejected(
        [
            f"{judged.condition} is faster, but not recommended: {judged.why_not}."
            for judged in faster
        ]
    )


def why_recommended(choice: Recommendation) -> str:
    """Explain why the recommended condition was chosen."""
    best = choice.best
    if not isinstance(best, ClassificationFigures):
        return choice.reason
    if best.condition.load.rate:
        return _sustained_rate(best)
    text = best.rate_with_unit + interval(best.valid_per_s_ci)
    if choice.baseline and best is not choice.baseline and best.speedup:
        text += f", {figure(best.speedup)} times {choice.baseline.condition}"
    if best.valid_share is not None:
        text += f", with {percent(best.valid_share)} of answers valid"
    if best.accuracy is not None:
        text += f" and {percent(best.accuracy)} right"
    setup = "setup"
    if best.simulated:
        setup = "simulated setup"
    elif best.published:
        setup = "published setup"
    if choice.by_forecast and choice.forecast and choice.forecast.weighted:
        return f"The fastest {setup} for your file's mix of labels. On the panel: {text}."
    return f"The fastest {setup} within the limits: {text}."


def _sustained_rate(best: ClassificationFigures) -> str:
    """Describe the highest arrival rate that a setup sustains."""
    rate = "simulated rate" if best.simulated else "rate"
    text = f"The highest {rate} that it keeps up with"
    if best.on_time_share is not None:
        text += f": {percent(best.on_time_share)} of requests valid within {best.deadline_s:g} s"
    return f"{text}, and 95% answered within {figure(best.latency_p95_s or 0)} s."


def caveat_sentences(choice: Recommendation) -> Iterator[str]:
    """Yield every caveat of a recommendation, for the JSON."""
    if choice.doubts:
        doubts = (f"{SPEED_DOUBTS[code]} ({code})" for code in choice.doubts)
        yield f"Its rate is in doubt: {'; '.join(doubts)}."
    yield from _how_to_confirm(choice)
    if choice.about_labels:
        codes = ", ".join(finding.code for finding in choice.about_labels)
        yield f"Its labels need a look: see the findings {codes}."
    yield from (found.message for found in choice.decision.caveats if found.code == "undecided")
    yield from _remarks(choice)


def _remarks(choice: Recommendation) -> Iterator[str]:
    """Yield notes on the forecast, the limits, close rivals and loads that were not tried."""
    if choice.forecast and (share := choice.forecast.unlike_the_panel):
        yield f"{percent(share)} of your file's rows are of a kind that the panel lacks."
    if choice.forecast and not choice.by_forecast:
        lacking = "Some setups have no forecast"
        if choice.forecast.withheld:
            lacking = "There is no forecast"
        yield (
            f"{lacking}. The panel's mix of labels is not your file's, and requests waited too "
            "long to tell how much time each label takes. Race concurrency 1 too, or freeze "
            "with --sampling proportional."
        )
    if flags := _limit_flags(choice.decision.limits):
        yield f"To make the same choice, label --use needs {flags} too."
    if choice.close_rivals >= _MIN_CLOSE_RIVALS:
        yield (
            f"The winner is the best of {choice.close_rivals + 1} setups that are too close to "
            "rank, so its rate is probably a little high."
        )
    best = choice.best
    if isinstance(best, ClassificationFigures) and best.on_time_share_ci and not best.holds:
        if choice.surely_holding:
            yield f"{choice.surely_holding.condition} is shown to be on time."
        else:
            yield "More repeats would show whether it is on time."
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
