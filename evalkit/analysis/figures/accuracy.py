"""Score a condition's labels against the references and the baseline."""

from collections import Counter, defaultdict

from evalkit.analysis.comparison.answers import Column
from evalkit.analysis.figures.model import FieldFigures
from evalkit.analysis.stats.agreement import Accuracy, accuracy, by_label
from evalkit.analysis.stats.shares import tango, wilson
from evalkit.store.reader import StoredRun

NO_LABEL = "(no valid answer)"


def field_figures(column: Column) -> FieldFigures:
    """Compute a field's agreement between repeats and, where it has references, its accuracy."""
    figures = FieldFigures(repeat_agreement=column.repeat_agreement)
    if column.referenced:
        sets = column.field.is_set
        overall = accuracy(column.confusion, sets=sets)
        figures.accuracy = overall.accuracy
        figures.macro_f1 = overall.macro_f1
        figures.accuracy_ci = wilson(overall.accuracy, column.referenced)
        figures.per_label = by_label(column.confusion, sets=sets)
    return figures


def add_baseline_comparison(figures: FieldFigures, column: Column, baseline: Column) -> None:
    """Add to `figures` the agreement with the baseline, and the change in accuracy from it."""
    figures.agreement = baseline.agreement_with(column)
    truth = baseline.truth
    rows = [row for row in baseline.shared_rows(column) if row in truth]
    verdicts = Counter(
        (now == truth[row], before == truth[row])
        for row, now, before in zip(
            rows, column.usual_on(rows), baseline.usual_on(rows), strict=True
        )
    )
    if rows and column is not baseline:
        gains = verdicts[True, False]
        losses = verdicts[False, True]
        figures.accuracy_change = (gains - losses) / len(rows)
        figures.accuracy_change_ci = tango(gains, losses, len(rows))


def by_stratum(run: StoredRun, column: Column) -> dict[str, Accuracy]:
    """Return the accuracy within each stratum of the panel."""
    strata: defaultdict[str, Counter[tuple[str, str | None]]] = defaultdict(Counter)
    for item in run.panel.items if run.panel else ():
        if item.id in column.truth and item.stratum is not None:
            for label in column.rows.get(item.id, ()):
                strata[item.stratum][column.truth[item.id], label] += 1
    return {
        name: accuracy(table, sets=column.field.is_set) for name, table in sorted(strata.items())
    }


def confusion_of(column: Column) -> dict[str, dict[str, int]]:
    """Return the confusion matrix's non-zero counts, by reference and then by answer.

    It only regroups the column's counts, which does not justify importing `sklearn.metrics`.
    """
    confusion: defaultdict[str, dict[str, int]] = defaultdict(dict)
    named = (
        (truth, NO_LABEL if label is None else label, n)
        for (truth, label), n in column.confusion.items()
    )
    for reference, answer, count in sorted(named):
        confusion[reference][answer] = count
    return dict(confusion)
