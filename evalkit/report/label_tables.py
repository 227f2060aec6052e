"""A report's sections on labels: agreement and accuracy."""

from collections.abc import Iterator

from evalkit.analysis.figures.model import ClassificationFigures
from evalkit.analysis.model import Analysis
from evalkit.analysis.stats.agreement import Agreement
from evalkit.report.columns import (
    CONDITION,
    Column,
    TextColumn,
    condition_columns,
    count,
    share,
    share_span,
    table,
    with_notes,
)
from evalkit.report.document import Block, Paragraph, Section, Table
from evalkit.report.speed import recommended
from evalkit.text import listed

_WIDEST_MATRIX = 8


def _same(agreement: Agreement | None) -> str | None:
    """Format agreement as "same/all", counting missing items among all."""
    if agreement is None:
        return None
    return f"{agreement.same:,}/{agreement.same + agreement.different + agreement.missing:,}"


def _score(value: float | None) -> str | None:
    """Format a score such as kappa or F1 to two decimal places, or return None if unknown."""
    return None if value is None else f"{value:.2f}"


def _fields(conditions: list[ClassificationFigures]) -> Iterator[Section]:
    """Yield the table of agreement and accuracy by field, if answers have several fields."""
    rows = [(c, name, field) for c in conditions for name, field in c.fields.items()]
    naming = condition_columns(lambda r: r[0].condition)
    columns: list[Column] = [
        TextColumn("field", lambda r: r[1]),
        ("same", lambda r: _same(r[2].agreement)),
        ("accuracy", lambda r: share(r[2].accuracy)),
        ("95% interval", lambda r: share_span(r[2].accuracy_ci)),
    ]
    if len(rows) > len(conditions):
        yield Section("Fields", [table(rows, naming, columns)])


def _each_label(figures: ClassificationFigures) -> Section:
    """Return the section with each label's precision and recall, and the confusion matrix."""
    rows = [
        (name, label, score)
        for name, field in figures.fields.items()
        for label, score in field.per_label.items()
    ]
    naming = [
        TextColumn("field", lambda r: r[0] if len(figures.fields) > 1 else None),
        TextColumn("label", lambda r: r[1]),
    ]
    columns: list[Column] = [
        ("precision", lambda r: share(r[2].precision)),
        ("recall", lambda r: share(r[2].recall)),
    ]
    note = (
        "Precision is how often that answer is right, and recall how many of the label's items "
        "get it. The second table counts answers against the reference labels."
    )
    blocks: list[Block] = [
        table(rows, naming, columns),
        _confusion(figures),
        Paragraph(note, aside=True),
    ]
    return Section(f"Each label, for {figures.condition}", blocks)


def label_sections(report: Analysis) -> Iterator[Section]:
    """Yield the tables of agreement and accuracy: overall, by field, stratum and label."""
    if not (conditions := report.classified):
        return
    columns: list[Column] = [
        ("same", lambda c: c.agreement and count(c.agreement.same)),
        ("different", lambda c: c.agreement and count(c.agreement.different)),
        ("missing", lambda c: c.agreement and count(c.agreement.missing)),
        ("kappa", lambda c: c.agreement and _score(c.agreement.kappa)),
        ("same in every pass", lambda c: _same(c.repeat_agreement)),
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
    levels = [f"{b.name} {_same(b.level_agreement)}" for b in report.backends if b.level_agreement]
    alike = f"Items with one label at every concurrency: {listed(levels, 10)}." if levels else ""
    yield Section(
        "Labels in detail", with_notes(table(conditions, CONDITION, columns), notes, alike)
    )
    yield from _fields(conditions)
    if strata := list(conditions[0].strata):
        yield Section("Accuracy (macro-F1) by stratum", _by_stratum(conditions, strata))
    shown = recommended(report) or conditions[0]
    if isinstance(shown, ClassificationFigures) and shown.confusion:
        yield _each_label(shown)


def _by_stratum(conditions: list[ClassificationFigures], strata: list[str]) -> list[Block]:
    """Return tables of accuracy and macro F1 by stratum, with four strata in each."""

    def column(name: str) -> Column:
        return (
            name,
            lambda c: (
                f"{share(c.strata[name].accuracy)} ({_score(c.strata[name].macro_f1) or '-'})"
            ),
        )

    groups = (strata[start : start + 4] for start in range(0, len(strata), 4))
    return [table(conditions, CONDITION, map(column, group)) for group in groups]


def _confusion(condition: ClassificationFigures) -> Table:
    """Return the confusion matrix, or the commonest errors where it would be too wide."""
    confusion = condition.confusion
    given = {answer for row in confusion.values() for answer in row}
    answers = [*confusion, *sorted(given - confusion.keys())]
    if len(answers) <= _WIDEST_MATRIX:
        rows = [[ref, *(f"{row.get(a, 0):,}" for a in answers)] for ref, row in confusion.items()]
        return Table(["reference", *answers], rows, [False] + [True] * len(answers))
    wrong = [(n, ref, a) for ref, row in confusion.items() for a, n in row.items() if a != ref]
    rows = [[ref, answer, f"{n:,}"] for n, ref, answer in sorted(wrong, reverse=True)[:20]]
    return Table(["reference", "commonest wrong answers", "times"], rows, [False, False, True])
