"""Score a condition's confidence, and estimate what a cascade would save by it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, product

import numpy as np

from evalkit.analysis.backends import ScoredBackend, source_mix
from evalkit.analysis.decision import Analysis, CascadeSaving
from evalkit.analysis.figures import (
    ClassificationFigures,
    ConfidenceFigures,
    ReliabilityBin,
    Review,
)
from evalkit.analysis.scaling import ratio_between
from evalkit.analysis.scoring import ItemResult, ScoredPass
from evalkit.analysis.statistics import Z_95, Interval
from evalkit.store.race import Condition
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant

_REVIEWED_SHARES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_CALIBRATION_BINS = 10
_USED_SHARE = 0.7  # of its tolerance, by a job that must prove its bound from a sample


def area_under_roc(right: Sequence[float], wrong: Sequence[float]) -> tuple[float, Interval]:
    """Return the chance that a right answer scores above a wrong one, with a 95% interval.

    Ties count half. The interval is method 5 of Newcombe, "Confidence intervals for an effect size
    measure based on the Mann-Whitney statistic. Part 2" (2006), which holds up near 0 and 1.
    """
    from scipy.optimize import brentq

    below = np.sort(wrong)
    wins = np.searchsorted(below, right, "left") + np.searchsorted(below, right, "right")
    pairs = len(right) * len(wrong)
    others = (len(right) + len(wrong)) / 2 - 1
    area = float(wins.sum()) / 2 / pairs

    def beyond_the_margin(true: float) -> float:
        spread = 1 + others * ((1 - true) / (2 - true) + true / (1 + true))
        return abs(area - true) - Z_95 * math.sqrt(true * (1 - true) * spread / pairs)

    def bound_towards(end: float) -> float:
        if end == area:
            return end
        return float(brentq(beyond_the_margin, end, min(max(area, 1e-12), 1 - 1e-12)))

    return area, (bound_towards(0.0), bound_towards(1.0))


def errors_found(
    right: Sequence[float], wrong: Sequence[float], shares: Sequence[float]
) -> list[float]:
    """Return how many wrong answers are among each share of all answers that scores lowest.

    Equal scores are taken in a random order, so the count is an expected one.
    """
    scores, counts = np.unique([*right, *wrong], return_counts=True)
    reviewed = np.cumsum(counts)
    found = np.searchsorted(np.sort(wrong), scores, "right")
    wanted = np.multiply(shares, reviewed[-1])
    return [float(count) for count in np.interp(wanted, [0, *reviewed], [0, *found])]


def add_confidence(conditions: Sequence[ClassificationFigures], backend: ScoredBackend) -> None:
    """Add confidence figures to each of a backend's conditions that gives a confidence.

    Its speed is compared with that of the same request without a confidence, if that was raced.
    """
    variants = {
        condition: passes[0].variant
        for condition, passes in backend.conditions.items()
        if isinstance(passes[0].variant, TaskVariant)
    }
    own = [figures for figures in conditions if figures.condition in variants]
    for figures in own:
        condition = figures.condition
        if not variants[condition].gives_confidence and not variants[condition].decides:
            continue
        references = backend.tables[condition].columns[0].truth
        figures.confidence = _confidence_figures(backend.conditions[condition], references)
    by_condition = {figures.condition: figures for figures in own}
    for plain in own:
        twin = confidence_twin(backend, plain.condition)
        if twin and not twin.load.rate and (found := by_condition[twin].confidence):
            ratio = ratio_between(by_condition[twin], plain)
            found.speed_ratio = ratio.value
            found.speed_ratio_ci = ratio.interval


def confidence_twin(backend: ScoredBackend, plain: Condition) -> Condition | None:
    """Return the condition that differs from another only in asking for a confidence, if any."""
    variant = backend.conditions[plain][0].variant
    for condition, (first, *_) in backend.conditions.items():
        other = first.variant
        if not isinstance(variant, TaskVariant) or not isinstance(other, TaskVariant):
            continue
        if condition.load != plain.load or not other.gives_confidence:
            continue
        if other.with_confidence(False).requests_digest == variant.requests_digest:
            return condition
    return None


def _confidence_figures(
    passes: Sequence[ScoredPass], references: Mapping[str, str]
) -> ConfidenceFigures:
    """Score the confidence against the references. Each item counts once, by its first answer.

    An answer without one counts as the least sure.
    """
    right = list[float]()
    wrong = list[float]()
    missing = 0
    for first in _first_valid_results(passes):
        confidence = first.confidence
        if confidence is None:
            missing += 1
            confidence = -1
        if (reference := references.get(first.id)) is None:
            continue
        if first.parsed.label == reference:
            right.append(confidence)
        else:
            wrong.append(confidence)
    if max([*right, *wrong], default=-1) < 0:
        return ConfidenceFigures(missing=missing, items=0)
    figures = ConfidenceFigures(missing=missing, items=len(right) + len(wrong), errors=len(wrong))
    _add_calibration(figures, right, wrong)
    if right and wrong:
        figures.roc_auc, figures.roc_auc_ci = area_under_roc(right, wrong)
        figures.better_than_chance = figures.roc_auc_ci[0] > 0.5
        figures.reviews = [
            Review(share, errors, errors / len(wrong))
            for share, errors in zip(
                _REVIEWED_SHARES, errors_found(right, wrong, _REVIEWED_SHARES), strict=True
            )
        ]
    return figures


def _first_valid_results(passes: Sequence[ScoredPass]) -> Iterator[ItemResult]:
    """Yield the first valid answer of each item that has one."""
    for results in zip(*(one.results for one in passes), strict=True):
        if first := next((r for r in results if r.parsed.outcome == "valid"), None):
            yield first


def _add_calibration(figures: ConfidenceFigures, right: list[float], wrong: list[float]) -> None:
    """Add how well the confidence matches the chance of being right, where there is one."""
    scores = np.array([*right, *wrong])
    is_right = (np.arange(len(scores)) < len(right))[scores >= 0]
    scores = scores[scores >= 0]
    bins = np.searchsorted(np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1], scores)
    figures.reliability = [
        ReliabilityBin(float(scores[own].mean()), float(is_right[own].mean()), int(own.sum()))
        for own in (bins == number for number in np.unique(bins))
    ]
    gaps = (one.items * abs(one.confidence - one.accuracy) for one in figures.reliability)
    figures.ece = sum(gaps) / len(scores)
    figures.brier = float(np.mean((scores - is_right) ** 2))


def best_cascade(
    report: Analysis, scored: Mapping[str, ScoredBackend], tolerance: float
) -> CascadeSaving | None:
    """Return the cascade that would save most, of a backend with a confidence and a dearer one.

    The dearer one is asked as recommended, or else the panel's own task.
    """
    if report.under_arrivals or not 0 < tolerance < 1:
        return None
    by_rate = sorted(report.classified, key=lambda figures: figures.rate)
    fastest = {f.condition.setup: f for f in by_rate if f.valid_per_s and not f.order}.values()
    models = {f.backend: f for f in fastest if f.condition.variant == DEFAULT_VARIANT}
    if report.decision:
        models |= {f.backend: f for f in by_rate if f.condition == report.decision.condition}
    savings = [
        _cascade_saving(cheap, dear, scored, tolerance)
        for cheap, dear in product(fastest, models.values())
        if cheap.confidence and cheap.backend != dear.backend and _cost_ratio(cheap, dear) < 1
        if _is_asked_in_a_cascade(cheap.condition, dear.condition, scored)
    ]
    return max(
        savings,
        key=lambda one: one.time_saved if one.cost_saved is None else one.cost_saved,
        default=None,
    )


def _is_asked_in_a_cascade(
    cheap: Condition, dear: Condition, scored: Mapping[str, ScoredBackend]
) -> bool:
    """Return whether a job can ask its first stage so: for decisions, or as it asks its model."""
    first, model = (scored[one.backend].conditions[one][0].variant for one in (cheap, dear))
    assert isinstance(first, TaskVariant) and isinstance(model, TaskVariant)
    return first.decides or first.with_confidence(False).has_same_requests(
        model.with_confidence(False)
    )


def _cost_ratio(cheap: ClassificationFigures, dear: ClassificationFigures) -> float:
    """Return the ratio of two conditions' costs for an item, or else that of their times."""
    if cheap.cost_per_1000 is not None and dear.cost_per_1000:
        return cheap.cost_per_1000 / dear.cost_per_1000
    return dear.rate / cheap.rate


def _cascade_saving(
    cheap: ClassificationFigures,
    dear: ClassificationFigures,
    scored: Mapping[str, ScoredBackend],
    tolerance: float,
) -> CascadeSaving:
    """Give the cheap condition its surest items, for as long as few of its labels differ."""
    first, model = (
        {one.id: one for one in _first_valid_results(scored[f.backend].conditions[f.condition])}
        for f in (cheap, dear)
    )
    panel = scored[dear.backend].run.panel
    assert panel
    ids = sorted(item.id for item in panel.items)
    mix = source_mix(panel)
    weights = dict(zip(ids, mix.weights if mix else [1.0] * len(ids), strict=True))
    total = sum(weights.values())
    ranked = sorted(
        ((one.confidence, row) for row, one in first.items() if one.confidence), reverse=True
    )
    kept = changed = 0.0
    for _, equally_sure in groupby(ranked, lambda pair: pair[0]):
        rows = [row for _, row in equally_sure]
        differing = (r for r in rows if r not in model or model[r].parsed != first[r].parsed)
        changed += sum(weights[row] for row in differing) / total
        if changed > _USED_SHARE * tolerance:
            break
        kept += sum(weights[row] for row in rows) / total
    is_priced = cheap.cost_per_1000 is not None and dear.cost_per_1000
    return CascadeSaving(
        first_stage=cheap.condition,
        model=dear.condition,
        tolerance=tolerance,
        first_stage_share=kept,
        time_saved=kept - dear.rate / cheap.rate,
        cost_saved=kept - _cost_ratio(cheap, dear) if is_priced else None,
    )
