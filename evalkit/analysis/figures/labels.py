"""A condition's labels, set against the references; and the items whose labels flip."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from evalkit.analysis.figures.model import FieldFigures
from evalkit.analysis.model import Flip, GivenLabel
from evalkit.analysis.scoring.backends import ScoredBackend, items_by_id
from evalkit.analysis.scoring.columns import Column
from evalkit.analysis.stats.agreement import Accuracy, accuracy, by_label
from evalkit.analysis.stats.shares import tango, wilson
from evalkit.record.reader import StoredRun
from evalkit.task.answers import rationale_of

NO_LABEL = "(no valid answer)"
_SHOWN_CHARS = 2000


def field_figures(column: Column) -> FieldFigures:
    figures = FieldFigures(repeat_agreement=column.repeat_agreement)
    if column.referenced:
        sets = column.field.is_set
        figures.accuracy, figures.macro_f1 = (
            column.accuracy,
            accuracy(column.table, sets=sets).macro_f1,
        )
        figures.accuracy_ci = wilson(column.accuracy, column.referenced)
        figures.per_label = by_label(column.table, sets=sets)
    return figures


def set_against(figures: FieldFigures, column: Column, baseline: Column) -> None:
    figures.agreement = baseline.agreement_with(column)
    if column.referenced and baseline.referenced and column is not baseline:
        gains, losses = column.gains_and_losses(baseline)
        figures.accuracy_change = (gains - losses) / column.referenced
        figures.accuracy_change_ci = tango(gains, losses, column.referenced)


def by_stratum(run: StoredRun, column: Column) -> dict[str, Accuracy]:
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
    confusion: defaultdict[str, dict[str, int]] = defaultdict(dict)
    named = (
        (truth, NO_LABEL if label is None else label, n)
        for (truth, label), n in column.table.items()
    )
    for reference, answer, count in sorted(named):
        confusion[reference][answer] = count
    return dict(confusion)


def item_text(fields: Mapping[str, str], *, whole: bool = False) -> str:
    parts = fields.values() if len(fields) == 1 else (f"{k}: {v}" for k, v in fields.items())
    text = "\n".join(parts)
    return text if whole or len(text) <= _SHOWN_CHARS else text[:_SHOWN_CHARS] + "…"


def flips(backends: Sequence[ScoredBackend]) -> list[Flip]:
    """Items that got more than one valid label, anywhere."""
    run = backends[0].run
    references = run.panel.references if run.panel else {}
    passes = [one for backend in backends for one in backend.passes]
    rows = zip(*(one.labels for one in passes), strict=True)
    found = []
    for index, (item, row) in enumerate(zip(items_by_id(run), rows, strict=False)):
        if len(set(row) - {None}) < 2:
            continue
        answers: dict[str, GivenLabel] = {}
        for label, one in zip(row, passes, strict=True):
            if label is None:
                continue
            if label not in answers:
                rationale = rationale_of(one.results[index].response.text)
                answers[label] = GivenLabel(label=label, rationale=rationale, conditions=[])
            if one.condition not in answers[label].conditions:
                answers[label].conditions.append(one.condition)
        text, reference = item_text(item.fields), references.get(item.id)
        found.append(Flip(id=item.id, text=text, reference=reference, answers=[*answers.values()]))
    return found
