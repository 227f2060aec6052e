"""A race's tables of speed, scaling, labels and confidence."""

import math
from collections.abc import Iterator

from evalkit.analysis.decision import Analysis, Scaling, SpeedComparison
from evalkit.analysis.figures import (
    ClassificationFigures,
    ConfidenceFigures,
    Figures,
)
from evalkit.analysis.statistics import Agreement, Interval
from evalkit.analysis.words import distinct_name
from evalkit.render.document import (
    CONDITION,
    WORKLOAD,
    Block,
    Paragraph,
    Section,
    TableColumn,
    TextColumn,
    condition_columns,
    count,
    number,
    share,
    share_span,
    span,
    table,
    with_notes,
)
from evalkit.text import counted, listed, percent

_BOTTLENECKS = {
    "kv_cache": "its KV cache",
    "slots": "its slots",
    "compute": "compute, as no request waits",
}
_SCALING_KINDS = {
    "scales": "grows",
    "slows": "grows a little",
    "flat": "stops growing",
    "queueing": "requests only queue",
    "saturation": "the server is full",
    "client_bound": "evalkit is the limit",
    "rate_limited": "a rate limit caps it",
    "failing": "requests fail",
}
_REVIEWED_SHARES_SHOWN = (0.05, 0.1, 0.2)
_PROMISING_AUC = 0.75  # from here on, a result within chance is put down to too few errors
_CONFIDENCE_NOTES = {
    "speed": "Speed is a multiple of the same setup's without confidence.",
    "AUC": "AUC is the area under the ROC curve: how often a right answer has a higher confidence "
    "than a wrong one, where 0.5 is chance.",
    "ECE": "ECE is the mean gap between the confidence and the share that is right, and Brier the "
    "mean squared error of the confidence. For both, 0 is perfect.",
    "found in 5%": "The last columns are the errors among that share of the least sure answers.",
}


def recommended(report: Analysis) -> Figures | None:
    """Return the figures of the recommended condition, if there is one."""
    return report.recommendation.best if report.recommendation else None


def without(columns: list[TableColumn], *headings: str) -> list[TableColumn]:
    """Return the columns, except those with the given headings."""
    return [column for column in columns if column[0] not in headings]


def speed_comparison_sections(report: Analysis) -> Iterator[Section]:
    """Yield the sections on scaling and on pairs of backends, where they have data."""
    if any(series.steps for series in report.scaling):
        yield _scaling_section(report)
    best = recommended(report) or next(reversed(report.timed), None)
    # The JSON has every pair, at every concurrency.
    if shown := [one for one in report.comparisons if best and best.condition in (one.a, one.b)]:
        yield _comparison_section(report, shown)


def speed_section(report: Analysis, *, brief: bool = False) -> Section:
    """Return the table of every classification condition's rate and latency."""
    if report.under_arrivals:
        return _live_traffic_section(report, brief)
    columns: list[TableColumn] = [
        ("items/s", lambda c: number(c.valid_per_s)),
        ("95% interval", lambda c: span(c.valid_per_s_ci)),
        ("speed-up", lambda c: number(c.speedup)),
        ("requests/s", lambda c: number(c.requests_per_s)),
        ("valid", lambda c: f"{c.valid:,}/{c.attempted:,}"),
        ("median, s", lambda c: number(c.latency_p50_s)),
        ("p95, s", lambda c: number(c.latency_p95_s)),
        ("first token, s", lambda c: number(c.ttft_p50_s)),
        ("cost/1,000", lambda c: number(c.cost_per_1000)),
    ]
    if brief:
        columns = without(columns, "requests/s", "median, s", "first token, s")
    notes = {
        "items/s": "Items/s counts valid (well-formed) answers.",
        "speed-up": f"Speed-up is over the baseline, {report.baseline}.",
        "requests/s": "Requests/s and times cover completed answers, valid or not.",
        "p95, s": "95% of answers came within p95.",
    }
    why = ""
    if not report.published and not all(c.valid_per_s_ci for c in report.classified if c.rate):
        why = "An interval takes at least two passes with valid answers."
    rows = table(report.timed, CONDITION, columns, recommended(report))
    return Section(
        "Speed at every concurrency", with_notes(rows, notes, why), _has_several_setups(report)
    )


def _has_several_setups(report: Analysis) -> bool:
    return len({figures.condition.setup for figures in report.conditions}) > 1


def _live_traffic_section(report: Analysis, brief: bool) -> Section:
    """Return the table of latency and the share of requests on time, at each arrival rate."""

    def holds(c: ClassificationFigures) -> str | None:
        if c.backlog_grew:
            return "no: backlog"
        if c.holds is None:
            return "undecided" if c.deadline_s else None
        return "yes" if c.holds else "no"

    columns: list[TableColumn] = [
        ("on time", lambda c: share(c.on_time_share)),
        ("bounds", lambda c: share_span(c.on_time_share_ci)),
        TextColumn("holds", holds),
        ("items/s", lambda c: number(c.valid_per_s)),
        ("valid", lambda c: f"{c.valid:,}/{c.attempted:,}"),
        ("median, s", lambda c: number(c.latency_p50_s)),
        ("p95, s", lambda c: number(c.latency_p95_s)),
        ("sent late, ms", lambda c: number(1000 * c.lateness_p95_s)),
        ("cost/1,000", lambda c: number(c.cost_per_1000)),
    ]
    if brief:
        columns = without(columns, "items/s", "sent late, ms")
    notes = {
        "p95, s": "Times run from when a request was due; 95% of answers came within p95.",
        "sent late, ms": "Sent late is evalkit's own delay, for 95% of requests.",
    }
    if (
        first := next(c for c in report.classified if not c.recorded)
    ).deadline_s and first.on_time_target:
        notes["on time"] = (
            f"A request is on time if it has a valid answer within {first.deadline_s:g} s. A rate "
            f"holds if {percent(first.on_time_target)} or more are shown to be on time."
        )
    rows = table(report.timed, CONDITION, columns, recommended(report))
    return Section("Live traffic", with_notes(rows, notes), _has_several_setups(report))


def _comparison_section(report: Analysis, shown: list[SpeedComparison]) -> Section:
    """Return a table of pairwise speed ratios, with their intervals and verdicts."""

    def verdict(comparison: SpeedComparison) -> str:
        if comparison.repeats_needed:
            return f"{comparison.verdict}; needs {comparison.repeats_needed} repeats"
        return comparison.verdict

    naming = [
        WORKLOAD,
        TextColumn("setup", lambda c: str(c.a.setup)),
        ("concurrency", lambda c: str(c.a.concurrency)),
    ]
    columns: list[TableColumn] = [
        TextColumn("against", lambda c: str(c.b.setup)),
        ("times its rate", lambda c: number(c.ratio)),
        ("95% interval", lambda c: span(c.ratio_ci)),
        TextColumn("verdict", verdict),
    ]
    note = "Faster, slower and tie need the whole interval beyond, or inside, a margin of 5%."
    if not any(comparison.ratio_ci for comparison in shown):
        columns = without(columns, "verdict")
        note = "Single figures have no interval, so every verdict is inconclusive."
    if len(report.runs) > 1:
        note += " Separate runs were not interleaved: drift between them counts as a difference."
    if any(run.resumed for run in report.runs):
        note += " A run was resumed, so its passes may lie far apart in time."
    return Section(
        f"Comparisons at {shown[0].a.load}",
        [table(shown, naming, columns), Paragraph(note, aside=True)],
    )


def _scaling_section(report: Analysis) -> Section:
    """Return the table of how each setup's rate changes as concurrency rises."""
    rates = {
        (figures.condition.setup, figures.concurrency): figures.rate
        for figures in report.conditions
    }

    def stretch(series: Scaling, kind: str, low: int, high: int) -> str:
        """Describe how the rate changes from one concurrency to a higher one."""
        before = rates[series.setup, low]
        after = rates[series.setup, high]
        if not before or not after:
            return f"{low} to {high}: {_SCALING_KINDS[kind]}"
        # The kind depends on this, and not on the ratio over the whole stretch.
        gain = (after / before) ** (1 / math.log2(high / low)) - 1
        return f"{low} to {high}: {_SCALING_KINDS[kind]} ({gain:+.1%} for each doubling)"

    columns: list[TableColumn] = [
        ("enough", lambda s: s.knee and str(s.knee)),
        TextColumn(
            "its rate, as concurrency rises",
            lambda s: "; ".join(stretch(s, *steps) for steps in s.stretches()),
        ),
        TextColumn("limited by", lambda s: _BOTTLENECKS.get(s.limited_by)),
    ]
    naming = [WORKLOAD, TextColumn("setup", lambda s: str(s.setup))]
    rows = table([series for series in report.scaling if series.steps], naming, columns)
    note = (
        "Enough is the lowest concurrency that gives 90% of the best rate, if a higher was tried."
    )
    return Section("What more concurrency gains", with_notes(rows, {"enough": note}))


def _same_of_all(agreement: Agreement | None) -> str | None:
    """Format agreement as "same/all", counting missing items among all."""
    if agreement is None:
        return None
    return f"{agreement.same:,}/{agreement.same + agreement.different + agreement.missing:,}"


def _score(value: float | None) -> str | None:
    """Format a score such as kappa or F1 to two decimal places, or return None if unknown."""
    return None if value is None else f"{value:.2f}"


def _score_span(bounds: Interval | None) -> str | None:
    """Format an interval of scores to two decimal places, if there is one."""
    return bounds and f"{bounds[0]:.2f} to {bounds[1]:.2f}"


def _field_sections(conditions: list[ClassificationFigures]) -> Iterator[Section]:
    """Yield the table of agreement and accuracy by field, if answers have several fields."""
    rows = [(c, name, field) for c in conditions for name, field in c.fields.items()]
    naming = condition_columns(lambda r: r[0].condition)
    columns: list[TableColumn] = [
        TextColumn("field", lambda r: r[1]),
        ("same", lambda r: _same_of_all(r[2].agreement)),
        ("accuracy", lambda r: share(r[2].accuracy)),
        ("95% interval", lambda r: share_span(r[2].accuracy_ci)),
    ]
    if len(rows) > len(conditions):
        yield Section("Fields", [table(rows, naming, columns)])


def _per_label_section(figures: ClassificationFigures) -> Section:
    """Return the section with each label's precision and recall."""
    rows = [
        (name, label, score)
        for name, field in figures.fields.items()
        for label, score in field.per_label.items()
    ]
    naming = [TextColumn("label", lambda r: r[1])]
    if len(figures.fields) > 1:
        naming.insert(0, TextColumn("field", lambda r: r[0]))
    columns: list[TableColumn] = [
        ("precision", lambda r: share(r[2].precision)),
        ("recall", lambda r: share(r[2].recall)),
    ]
    note = (
        "Precision is how often that answer is right, and recall how many of the label's items "
        "get it."
    )
    blocks = with_notes(table(rows, naming, columns), {}, note)
    return Section(f"Each label, for {figures.condition}", blocks)


def labels_section(report: Analysis, *, brief: bool = False) -> Section:
    """Return the table of every condition's agreement and accuracy."""
    columns: list[TableColumn] = [
        ("same", lambda c: c.agreement and count(c.agreement.same)),
        ("different", lambda c: c.agreement and count(c.agreement.different)),
        ("missing", lambda c: c.agreement and count(c.agreement.missing)),
        ("kappa", lambda c: c.agreement and _score(c.agreement.kappa)),
        ("same in every pass", lambda c: _same_of_all(c.repeat_agreement)),
        ("accuracy", lambda c: share(c.accuracy)),
        ("95% interval", lambda c: share_span(c.accuracy_ci)),
        ("macro-F1", lambda c: _score(c.macro_f1)),
    ]
    notes = {
        "same": f"Same and different count items against the baseline, {report.baseline}. "
        "Agreement is consistency, not accuracy.",
        "missing": "Missing items have no valid answer on one side.",
        "kappa": "Kappa is agreement beyond chance, and 1 is perfect.",
        "macro-F1": "Macro-F1 weighs rare labels like common ones, and 1 is perfect.",
    }
    levels = [
        f"{b.name} {_same_of_all(b.level_agreement)}" for b in report.backends if b.level_agreement
    ]
    alike = ""
    if levels:
        alike = f"Items with one label at every concurrency: {listed(levels, 10)}."
    if brief:
        columns = without(columns, "missing", "same in every pass", "macro-F1")
    blocks = with_notes(table(report.classified, CONDITION, columns), notes, alike)
    return Section("Labels in detail", blocks, folded=not report.recorded)


def pass_count_sections(report: Analysis) -> Iterator[Section]:
    """Yield the counts of stable and of right answers, for a report with recorded answers."""
    rows = [
        (figures.condition, name, counts)
        for figures in report.classified
        if figures.by_pass and (figures.passes or 0) > 1
        for name, counts in (*figures.by_pass_and_stratum.items(), ("all", figures.by_pass))
    ]
    naming = [
        TextColumn("setup", lambda r: distinct_name(r[0], (row[0] for row in rows))),
        TextColumn("stratum", lambda r: r[1]),
    ]
    columns: list[TableColumn] = [
        ("items", lambda r: count(r[2].items)),
        ("same reply", lambda r: count(r[2].identical_replies)),
        ("same label", lambda r: count(r[2].identical_labels)),
        ("right, by pass", lambda r: " ".join(map(str, r[2].right)) or None),
        ("invalid", lambda r: count(sum(r[2].invalid) or None)),
    ]
    notes = {
        "same label": "Same reply and same label count the items that never vary.",
        "invalid": "An invalid reply has no label, so it is neither the same label nor right.",
    }
    if rows and report.recorded:
        yield Section("Pass by pass", with_notes(table(rows, naming, columns), notes), folded=False)


def label_sections(report: Analysis) -> Iterator[Section]:
    """Yield the tables of agreement and accuracy: overall, by field, stratum and label."""
    if not (conditions := report.classified):
        return
    yield labels_section(report)
    yield from pass_count_sections(report)
    yield from _field_sections(conditions)
    if strata := list(conditions[0].strata):
        yield Section("Accuracy (macro-F1) by stratum", _by_stratum(conditions, strata))
    shown = recommended(report) or conditions[0]
    if isinstance(shown, ClassificationFigures) and shown.confusion:
        yield _per_label_section(shown)


def _by_stratum(conditions: list[ClassificationFigures], strata: list[str]) -> list[Block]:
    """Return tables of accuracy and macro F1 by stratum, with four strata in each."""

    def column(name: str) -> TableColumn:
        return (
            name,
            lambda c: (
                (found := c.strata.get(name))
                and f"{share(found.accuracy)} ({_score(found.macro_f1) or '-'})"
            ),
        )

    groups = (strata[start : start + 4] for start in range(0, len(strata), 4))
    return [table(conditions, CONDITION, map(column, group)) for group in groups]


def with_confidence(report: Analysis) -> list[tuple[ClassificationFigures, ConfidenceFigures]]:
    """Return each setup that gives a confidence, at its fastest load."""
    by_rate = sorted(report.classified, key=lambda figures: figures.rate)
    fastest = {figures.condition.setup: figures for figures in by_rate}.values()
    return [(f, f.confidence) for f in report.classified if f.confidence and f in fastest]


def confidence_sections(report: Analysis, *, brief: bool) -> Iterator[Section]:
    """Yield the section on confidence, if any setup gives one."""
    if not (setups := with_confidence(report)):
        return
    columns: list[TableColumn] = [
        ("speed", lambda f: number(f.confidence.speed_ratio)),
        ("speed's interval", lambda f: span(f.confidence.speed_ratio_ci)),
        ("AUC", lambda f: _score(f.confidence.roc_auc)),
        ("95% interval", lambda f: _score_span(f.confidence.roc_auc_ci)),
        ("ECE", lambda f: _score(f.confidence.ece)),
        ("Brier", lambda f: _score(f.confidence.brier)),
        ("errors", lambda f: count(f.confidence.errors)),
        *map(_review_column, _REVIEWED_SHARES_SHOWN),
    ]
    if brief:
        columns = without(columns, "speed's interval", f"in {percent(_REVIEWED_SHARES_SHOWN[-1])}")
    blocks = with_notes(
        table([figures for figures, _ in setups], CONDITION, columns), _CONFIDENCE_NOTES
    )
    blocks += [
        Paragraph(f"{figures.condition.setup}: {remark}.")
        for figures, confidence in setups
        for remark in _confidence_remarks(confidence)
    ]
    yield Section("Confidence", blocks, folded=False)


def _review_column(reviewed: float) -> TableColumn:
    """Return the column of the errors that are among one share of the least sure answers."""

    def found(figures: ClassificationFigures) -> str | None:
        assert figures.confidence
        for review in figures.confidence.reviews:
            if review.reviewed == reviewed:
                return f"{round(review.errors, 1):g} ({review.share_of_errors:.0%})"
        return None

    heading = f"in {percent(reviewed)}"
    if reviewed == _REVIEWED_SHARES_SHOWN[0]:
        heading = f"found {heading}"
    return heading, found


def _confidence_remarks(confidence: ConfidenceFigures) -> Iterator[str]:
    """Yield remarks on a confidence that is no better than chance, unmeasured or missing."""
    if confidence.better_than_chance is False and (confidence.roc_auc or 0) >= _PROMISING_AUC:
        yield "there are too few errors to tell whether its confidence is better than chance"
    elif confidence.better_than_chance is False:
        yield (
            f"on {counted(confidence.items, 'item')}, its confidence is no better than chance at "
            "telling wrong labels from right ones"
        )
    elif not confidence.items:
        yield "no item has both a confidence and a reference label, so its use is not measured"
    elif confidence.roc_auc is None:
        kind = "right" if confidence.errors else "wrong"
        yield f"no answer is {kind}, so the use of its confidence is not measured"
    if confidence.missing:
        answers = counted(confidence.missing, "valid answer")
        yield f"the confidence is missing from {answers}, taken to be the least sure"
