"""Findings about the labels that were given."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from evalkit.analysis.comparison.answers import AnswerTable
from evalkit.analysis.comparison.compare import Comparison
from evalkit.analysis.decide.decision import Decision
from evalkit.analysis.findings.finding import Finding
from evalkit.store.conditions import Condition, Setup

_NEARLY_ALL = 0.9
_TRULY_COMMON = 0.75
_FEWEST_ITEMS = 20


class OneLabel(Finding, frozen=True, kw_only=True):
    """A setup gives nearly every item the same label, which the references do not justify."""

    code: str = "one_label"
    label: str
    share: float


class LabelsDiffer(Finding, frozen=True, kw_only=True):
    """The recommended condition's labels differ from the baseline's."""

    code: str = "labels_differ"
    baseline: Condition
    items: int
    different: dict[str, int]  # by field


class PanelTooSmall(Finding, frozen=True, kw_only=True):
    """The recommended condition changes some labels, and the panel cannot bound how many."""

    code: str = "panel_too_small"
    reference: Condition | None
    labels: Comparison


def findings_on_choice(
    decision: Decision, baseline: Condition | None, tables: Mapping[Condition, AnswerTable]
) -> Iterator[Finding]:
    """Yield findings on the labels that the recommended condition changes."""
    chosen, labels = decision.condition, decision.labels
    if chosen not in tables:
        return
    counts = {
        column.field.path: agreement.different
        for before, column in (tables[baseline].matched_with(tables[chosen]) if baseline else ())
        if (agreement := column.agreement_with(before)) and agreement.different
    }
    if baseline and counts:
        yield LabelsDiffer(
            backend=chosen.backend,
            conditions=[chosen],
            baseline=baseline,
            items=len(tables[chosen].answers),
            different=counts,
        )
    if decision.is_provisional and labels and labels.share and labels.rows_needed:
        yield PanelTooSmall(
            backend=chosen.backend, conditions=[chosen], reference=decision.reference, labels=labels
        )


def one_label_findings(tables: Mapping[Condition, AnswerTable]) -> Iterator[Finding]:
    """Yield a finding for each setup that gives nearly every item the same label."""
    seen: set[Setup] = set()
    for condition, table in tables.items():
        column = table.columns[0]
        if condition.setup not in seen and (
            found := one_label(condition, column.usual, [*column.truth.values()])
        ):
            seen.add(condition.setup)
            yield found


def one_label(
    condition: Condition, labels: Sequence[str | None], references: Sequence[str | None]
) -> OneLabel | None:
    """Return a finding if nearly all the labels are alike, and the references are not."""
    given = Counter(label for label in labels if label is not None)
    if given.total() < _FEWEST_ITEMS:
        return None
    ((label, count),) = given.most_common(1)
    referenced = len(references) - references.count(None)
    if count < _NEARLY_ALL * given.total() or references.count(label) > _TRULY_COMMON * referenced:
        return None
    share = count / given.total()
    return OneLabel(backend=condition.backend, conditions=[condition], label=label, share=share)
