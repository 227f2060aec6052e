"""A review's results as documents and as JSON."""

import shlex
from collections.abc import Iterator
from itertools import islice
from typing import Any

from evalkit.analysis.errors import LabelShare
from evalkit.analysis.words import interval
from evalkit.render.charts import BLUE, Bar, Chart, Scale, Segment, bar_parts
from evalkit.render.document import (
    SIMULATED,
    Block,
    Document,
    Opening,
    Paragraph,
    Point,
    Section,
    TableColumn,
    TextColumn,
    points,
    share,
    share_span,
    table,
)
from evalkit.render.json import fields_except
from evalkit.render.sections import wrong_sections
from evalkit.text import counted, listed, one_line, percent, sentence
from evalkit.verbs.review.result import DrawnSheet, FieldReview, ReviewResult

_MAX_BRIEF_LABELS = 12
_MAX_CHARTED_LABELS = 16
_MIN_SURE_ROWS = 10  # with fewer, a precision or a recall is marked as rough
_COLOURS = {"by the model": "#999999", "corrected": BLUE}


def sheet_document(drawn: DrawnSheet, *, brief: bool) -> Document:
    """Build the summary of a sheet that was drawn."""
    headline = f"Drew {drawn.random:,} of {counted(drawn.rows, 'row')} at random"
    if drawn.unsure:
        headline += f", and the {drawn.unsure:,} least sure of the others"
    how = [
        f"Have a person fill in {listed(drawn.checked_columns)}, from the top, and skip no row for "
        "being hard.",
        "Random rows do not show the model's label, as a reviewer tends to agree with it.",
    ]
    lead = points(("Sheet", [f"It is in {drawn.sheet}."] if drawn.sheet else []), ("To do", how))
    if drawn.labelled and drawn.sheet:
        command = shlex.join(["evalkit", "review", drawn.labelled, "--checked", drawn.sheet])
        lead.append(Point("Next", command, is_command=True))
    banners = [SIMULATED] if drawn.simulated else []
    return Document("evalkit review", banners, Opening(headline, "plain", lead))


def review_document(result: ReviewResult, *, brief: bool) -> Document:
    """Build the report on a checked sheet."""
    first = next(iter(result.fields.values()))
    headline = "No random row is checked yet, so there is no estimate"
    if first.accuracy is not None:
        headline = (
            f"{percent(first.accuracy)} of the model's labels are right"
            f"{interval(first.accuracy_ci, percent)}"
        )
    several = len(result.fields) > 1
    by_field = [
        f"{name}: {percent(field.accuracy)}{interval(field.accuracy_ci, percent)}."
        for name, field in result.fields.items()
        if several and field.accuracy is not None
    ]
    if several and first.accuracy is not None:
        headline = f"In {next(iter(result.fields))}, {headline}"
    lead = points(
        ("Right", by_field),
        ("Sample", [*_sample(result, first)]),
        ("Corrections", [*_corrections(result)]),
        *(("Warning", [sentence(warning)]) for warning in result.warnings),
        ("Notes", result.notes),
    )
    if result.panel:
        command = f"evalkit run --panel {shlex.quote(result.panel)} --backend URL --prompt TEXT"
        lead += [Point("Panel", f"The checked random rows are now the panel {result.panel}.")]
        lead += [Point("Next", command, is_command=True)]
    sections = []
    for name, field in result.fields.items():
        where = f" in {name}" if several else ""
        if field.checked:
            sections.append(_shares(f"Each label{where}", field, result.simulated, brief))
            sections += wrong_sections(f"Wrong rows{where}", "Row", field.wrong, brief=brief)
    is_whole = first.checked and not result.unchecked and not result.warnings
    return Document(
        "evalkit review",
        [SIMULATED] if result.simulated else [],
        Opening(headline, "plain" if is_whole else "unsure", lead),
        sections,
        "The page that --report writes has a chart and every wrong row."
        if brief and sections
        else None,
    )


def _sample(result: ReviewResult, first: FieldReview) -> Iterator[str]:
    """Yield which rows the estimates rest on."""
    yield f"{counted(first.checked, 'random row')} of {result.rows:,} were checked."
    if result.unchecked:
        yield (
            f"The sheet is not finished: {result.unchecked:,} of its {result.random:,} random rows "
            "are empty or missing. If those are the hard ones, the estimates are too good."
        )
    if result.others_checked:
        others = counted(result.others_checked, "further row")
        yield f"{others} were not drawn at random, and are in no estimate."


def _corrections(result: ReviewResult) -> Iterator[str]:
    """Yield what became of the reviewer's labels."""
    yield f"The reviewer's label differs from the model's on {counted(result.corrected, 'row')}."
    if not result.labelled:
        yield "`.to_pandas()` gives the corrected rows."
    elif result.is_kept:
        yield f"{result.labelled} now has the reviewer's labels, and `label --resume` keeps them."
    else:
        yield f"{result.labelled} is left as it is, since no journal of its job was found."


def _shares(title: str, field: FieldReview, is_simulated: bool, brief: bool) -> Section:
    """Return the table of each label's shares, precision and recall, with a chart unless brief."""
    shares = field.shares
    scores = field.per_label
    labels = list(shares)[: _MAX_BRIEF_LABELS if brief else None]

    def score(value: float | None, rows: int) -> str | None:
        return None if value is None else percent(value) + "*" * (rows < _MIN_SURE_ROWS)

    def precision(label: str) -> str | None:
        return score(scores[label].precision, scores[label].answers) if label in scores else None

    def recall(label: str) -> str | None:
        return score(scores[label].recall, scores[label].references) if label in scores else None

    columns: list[TableColumn] = [
        ("by the model", lambda label: share(shares[label].model)),
        ("corrected", lambda label: share(shares[label].corrected)),
        ("95% interval", lambda label: share_span(shares[label].ci)),
        ("precision", precision),
        ("recall", recall),
    ]
    note = (
        "Corrected is the label's likely true share of the file. Precision is how often that "
        "answer is right, and recall how many of the label's rows get it."
    )
    shown = table(labels, [TextColumn("label", str)], columns)
    if any(cell.endswith("*") for row in shown.rows for cell in row[1:]):
        note += f" * marks a figure from under {_MIN_SURE_ROWS} rows."
    if more := len(shares) - len(labels):
        note += f" There are {more:,} more labels."
    blocks: list[Block] = [shown, Paragraph(note, aside=True)]
    if not brief:
        blocks.append(_share_chart(shares, is_simulated))
    return Section(title, blocks, folded=False)


def _share_chart(shares: dict[str, LabelShare], is_simulated: bool) -> Chart:
    """Return the chart of the commonest labels' shares, by the model and corrected."""
    charted = dict(islice(shares.items(), _MAX_CHARTED_LABELS))
    bars = []
    for label, found in charted.items():
        for kind, value, bounds in zip(
            _COLOURS, (found.model, found.corrected), (None, found.ci), strict=True
        ):
            name = f"{one_line(label, 28)}, {kind}: {percent(value)}"
            bars.append(Bar(name, [Segment(kind, 0, value, name)], bounds))
    highest = max(max(found.model, found.ci[1]) for found in charted.values())
    parts = bar_parts(
        bars, Scale(0, min(1.05 * highest, 1), format=".0%"), "share of rows", _COLOURS
    )
    origin = "SIMULATED" if is_simulated else None
    return Chart("shares", "Each label's share", parts, origin, "Thin lines are 95% intervals.")


def review_json(result: ReviewResult) -> Any:
    """Return the data that `--json` prints. The first field's figures stand at its top too."""
    return fields_except(next(iter(result.fields.values()))) | fields_except(result)
