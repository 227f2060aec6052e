"""A report's section on confidence: what it costs, and whether it points to the errors."""

from collections.abc import Iterator

from evalkit.analysis.figures.model import ClassificationFigures, ConfidenceFigures
from evalkit.analysis.model import Analysis
from evalkit.report.columns import CONDITION, Column, count, number, span, table, with_notes
from evalkit.report.document import Paragraph, Section
from evalkit.text import counted, percent

_REVIEWS_SHOWN = (0.05, 0.1, 0.2)
_PROMISING = 0.75  # an area under the ROC curve
_NOTES = {
    "speed": "Speed is a multiple of the same setup's without confidence.",
    "AUC": "AUC is the area under the ROC curve: how often a right answer has a higher confidence "
    "than a wrong one, where 0.5 is chance.",
    "found in 5%": "The last columns are the errors among that share of the least sure answers.",
}


def with_confidence(report: Analysis) -> list[tuple[ClassificationFigures, ConfidenceFigures]]:
    """Return each setup that gives a confidence, at its fastest load."""
    by_rate = sorted(report.classified, key=lambda figures: figures.rate)
    fastest = {figures.condition.setup: figures for figures in by_rate}.values()
    return [(f, f.confidence) for f in report.classified if f.confidence and f in fastest]


def confidence_sections(report: Analysis, *, brief: bool) -> Iterator[Section]:
    """Yield the section on confidence, if any setup gives one."""
    if not (setups := with_confidence(report)):
        return
    columns: list[Column] = [
        ("speed", lambda f: number(f.confidence.speed_ratio)),
        ("speed's interval", lambda f: None if brief else span(f.confidence.speed_ratio_ci)),
        ("AUC", lambda f: None if (area := f.confidence.roc_auc) is None else f"{area:.2f}"),
        ("95% interval", lambda f: (ends := f.confidence.roc_auc_ci) and _two_places(*ends)),
        ("errors", lambda f: count(f.confidence.errors)),
        *map(_review_column, _REVIEWS_SHOWN),
    ]
    blocks = with_notes(table([figures for figures, _ in setups], CONDITION, columns), _NOTES)
    blocks += [
        Paragraph(f"{figures.condition.setup}: {remark}.")
        for figures, confidence in setups
        for remark in _remarks(confidence)
    ]
    yield Section("Confidence", blocks, folded=False)


def _two_places(low: float, high: float) -> str:
    return f"{low:.2f} to {high:.2f}"


def _review_column(reviewed: float) -> Column:
    """Return the column of the errors that are among one share of the least sure answers."""

    def found(figures: ClassificationFigures) -> str | None:
        reviews = figures.confidence.reviews if figures.confidence else []
        review = next((review for review in reviews if review.reviewed == reviewed), None)
        return f"{round(review.errors, 1):g} ({review.share_of_errors:.0%})" if review else None

    return f"{'found ' if reviewed == _REVIEWS_SHOWN[0] else ''}in {percent(reviewed)}", found


def _remarks(confidence: ConfidenceFigures) -> Iterator[str]:
    """Yield what the table's figures leave unsaid, and why any is absent."""
    if confidence.better_than_chance is False and (confidence.roc_auc or 0) >= _PROMISING:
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
