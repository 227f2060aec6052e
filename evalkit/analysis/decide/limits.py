"""The user's limits, held against one condition's figures."""

from collections.abc import Iterator, Sequence

from evalkit.analysis.decide.decision import Limits
from evalkit.analysis.decide.model import Violation
from evalkit.analysis.decide.scaling import sheds_load
from evalkit.analysis.figures.model import ClassificationFigures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.provenance import Replayed
from evalkit.analysis.findings.rates import CountDisagrees


def violations_of(
    figures: ClassificationFigures, limits: Limits, findings: Sequence[Finding]
) -> Iterator[Violation]:
    """Yield each limit that the figures break. What was not measured cannot meet a limit."""
    found = {type(one) for one in findings if figures.condition in one.conditions}
    if Replayed in found:
        yield Violation("replayed", None, 0)
    if figures.backlog_grew:
        yield Violation("backlog", None, 0)
        return
    if figures.on_time_target and (figures.on_time_share or 0) < figures.on_time_target:
        yield Violation("late", figures.on_time_share, figures.on_time_target)
    valid = figures.valid_share
    if valid is not None and (valid < limits.min_valid or not valid):
        yield Violation("validity", valid, limits.min_valid)
    elif sheds_load(figures):
        yield Violation("unanswered", figures.unanswered, 0)
    agreements = [figures.agreement, *(one.agreement for one in figures.fields.values())]
    agreed = min((one.share for one in agreements if one), default=None)
    if (least := limits.min_agreement) is not None and (agreed is None or agreed < least):
        yield Violation("agreement", agreed, least)
    if (least := limits.min_accuracy) is not None:
        measured = {
            k: one.accuracy for k, one in figures.fields.items() if one.accuracy is not None
        }
        if not measured:
            yield Violation("accuracy", None, least)
        for field, accuracy in measured.items():
            if accuracy < least:
                yield Violation("accuracy", accuracy, least, field if len(measured) > 1 else None)
    p95_s = None if CountDisagrees in found else figures.latency_p95_s  # of favoured items only
    if limits.max_p95 and _over(p95_s, limits.max_p95):
        yield Violation("p95", p95_s, limits.max_p95)
    if limits.max_gpu_gib and _over(figures.gpu_gib, limits.max_gpu_gib):
        yield Violation("gpu_memory", figures.gpu_gib, limits.max_gpu_gib)


def _over(value: float | None, limit: float) -> bool:
    return value is None or value > limit
