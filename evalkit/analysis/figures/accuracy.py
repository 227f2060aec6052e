"""Score a condition's labels against the references and the baseline."""

from collections import Counter, defaultdict

from evalkit.analysis.figures.model import FieldFigures
from evalkit.analysis.scoring.backends import items_by_id
from evalkit.analysis.scoring.columns import Column
from evalkit.analysis.stats.agreement import Accuracy, accuracy, by_label
from evalkit.analysis.stats.shares import tango, wilson
from evalkit.store.reader import StoredRun

NO_LABEL = "(no valid answer)"


def field_figures(column: Column) -> FieldFigures:
    """Compute a field's agreement between repeats and, where it has references, its accuracy."""
    figures = FieldFigures(repeat_agreement=column.repeat_agreement)
    if column.referenced:
        sets = column.field.is_set
        overall = accuracy(column.table, sets=sets)
        figures.accuracy, figures.macro_f1 = overall.accuracy, overall.macro_f1
        figures.accuracy_ci = wilson(overall.accuracy, column.referenced)
        figures.per_label = by_label(column.table, sets=sets)
    return figures


def add_baseline_comparison(figures: FieldFigures, column: Column, baseline: Column) -> None:
    """Add to `figures` the agreement with the baseline, and the change in accuracy from it."""
    figures.agreement = baseline.agreement_with(column)
    gains, losses, items = column.gains_and_losses(baseline)
    if items and baseline.referenced and column is not baseline:
        figures.accuracy_change = (gains - losses) / items
        figures.accuracy_change_ci = tango(gains, losses, items)


def by_stratum(run: StoredRun, column: Column) -> dict[str, Accuracy]:
    """Return the accuracy within each stratum of the panel."""
    strata: defaultdict[str, Counter[tuple[str, str | None]]] = defaultdict(Counter)
    for index, item in enumerate(items_by_id(run)):
        if (reference := column.references[index]) is not None and item.stratum is not None:
            for number, label in enumerate(column.rows[index]):
                if (number, index) not in column.unasked:
                    strata[item.stratum][reference, label] += 1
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
        for (truth, label), n in column.table.items()
    )
    for reference, answer, count in sorted(named):
        confusion[reference][answer] = count
    return dict(confusion)
