"""Findings about the labels that were given."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from evalkit.analysis.comparison.answers import AnswerTable
from evalkit.analysis.comparison.words import items_needed
from evalkit.analysis.decide.decision import Decision
from evalkit.analysis.findings.finding import Finding
from evalkit.store.conditions import Condition, Setup
from evalkit.text import counted, one_line, percent, sentence

_NEARLY_ALL = 0.9
_TRULY_COMMON = 0.75
_FEWEST_ITEMS = 20


def findings_on_choice(
    decision: Decision, baseline: Condition | None, tables: Mapping[Condition, AnswerTable]
) -> Iterator[Finding]:
    """Yield findings on the labels that the recommended condition changes."""
    chosen = decision.condition
    labels = decision.labels
    if chosen not in tables:
        return
    counts = ", ".join(
        f"{column.field.path} for {agreement.different:,}"
        for before, column in (tables[baseline].matched_with(tables[chosen]) if baseline else ())
        if (agreement := column.agreement_with(before)) and agreement.different
    )
    if counts:
        items = counted(len(tables[chosen].answers), "item")
        message = f"{chosen} differs from {baseline} in {counts} of {items}."
        yield Finding.on([chosen], "labels_differ", message)
    if decision.is_provisional and labels and labels.share and labels.rows_needed:
        size = f"{percent(labels.share)}, and at most {percent(labels.at_most or 0)},"
        enough = sentence(f"{items_needed(labels)} would tell")
        message = f"{chosen} changes {size} of the labels of {decision.reference}. {enough}"
        yield Finding.on([chosen], "panel_too_small", message)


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
) -> Finding | None:
    """Return a finding if nearly all the labels are alike, and the references are not."""
    given = Counter(label for label in labels if label is not None)
    if given.total() < _FEWEST_ITEMS:
        return None
    ((label, count),) = given.most_common(1)
    referenced = len(references) - references.count(None)
    if count < _NEARLY_ALL * given.total() or references.count(label) > _TRULY_COMMON * referenced:
        return None
    share = percent(count / given.total())
    message = f"{condition.setup} gives {share} of items the label {one_line(label, 80)}."
    return Finding.on([condition], "one_label", message)
