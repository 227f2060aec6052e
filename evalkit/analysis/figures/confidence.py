"""Evaluate a condition's confidence: its cost in speed, and the errors that it points to."""

from collections.abc import Mapping, Sequence

from evalkit.analysis.decide.ranking import ratio_between
from evalkit.analysis.figures.model import ClassificationFigures, ConfidenceFigures, Review
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.stats.ranking import area_under_roc, errors_found
from evalkit.task.variant import TaskVariant

REVIEWED = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def add_confidence(conditions: Sequence[ClassificationFigures], backend: ScoredBackend) -> None:
    """Add the figures of their confidence to those of a backend's conditions that ask for one."""
    variants = {
        condition: passes[0].variant
        for condition, passes in backend.conditions.items()
        if isinstance(passes[0].variant, TaskVariant)
    }
    own = [figures for figures in conditions if figures.condition in variants]
    for figures in (figures for figures in own if variants[figures.condition].gives_confidence):
        condition = figures.condition
        found = _ranking(backend.conditions[condition], backend.tables[condition].columns[0].truth)
        without = variants[condition].with_confidence(False).requests_digest
        for other in () if condition.load.rate else own:
            is_twin = variants[other.condition].requests_digest == without
            if is_twin and other.condition.load == condition.load:
                ratio = ratio_between(figures, other)
                found.speed_ratio = ratio.value
                found.speed_ratio_ci = ratio.interval
        figures.confidence = found


def _ranking(passes: Sequence[ScoredPass], references: Mapping[str, str]) -> ConfidenceFigures:
    """Score the confidence against the references. Each item counts once, by its first answer.

    An answer without one counts as the least sure.
    """
    right = list[float]()
    wrong = list[float]()
    missing = 0
    for results in zip(*(one.results for one in passes), strict=True):
        if not (first := next((r for r in results if r.parsed.outcome == "valid"), None)):
            continue
        missing += 1 if first.confidence is None else 0
        if (reference := references.get(first.id)) is not None:
            score = -1 if first.confidence is None else first.confidence
            (right if first.parsed.label == reference else wrong).append(score)
    if max([*right, *wrong], default=-1) < 0:
        return ConfidenceFigures(missing=missing, items=0)
    figures = ConfidenceFigures(missing=missing, items=len(right) + len(wrong))
    figures.errors = len(wrong)
    if right and wrong:
        figures.roc_auc, figures.roc_auc_ci = area_under_roc(right, wrong)
        figures.better_than_chance = figures.roc_auc_ci[0] > 0.5
        figures.reviews = [
            Review(share, errors, errors / len(wrong))
            for share, errors in zip(REVIEWED, errors_found(right, wrong, REVIEWED), strict=True)
        ]
    return figures
