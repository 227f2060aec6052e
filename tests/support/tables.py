"""Answer tables from plain lists of labels."""

from evalkit.analysis.answers import AnswerTable
from evalkit.store.race import Condition, Load
from evalkit.task.answers import Field

LABEL = Field("label")


def table(*columns, fields=(LABEL,), truth=(), name="a", planned_repeats=None):
    """A column has a label for each row, or a tuple with its label in each repeat."""
    paths = [field.path for field in fields]
    answers = {}
    for row, cells in enumerate(zip(*columns, strict=True)):
        repeats = zip(
            *(cell if isinstance(cell, tuple) else (cell,) for cell in cells), strict=True
        )
        answers[str(row)] = [dict(zip(paths, labels, strict=True)) for labels in repeats]
    right = {paths[0]: {str(row): label for row, label in enumerate(truth)}}
    return AnswerTable(Condition(name, "default", Load(1)), fields, answers, right, planned_repeats)
