"""Building a table from column definitions, and formatting figures that may be missing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from evalkit.analysis.stats.intervals import Interval
from evalkit.report.document import Block, Paragraph, Table, Tone
from evalkit.store.conditions import Condition, Load
from evalkit.text import figure, percent

ABSENT = "-"
GATE_TONES: dict[str, Tone] = {"pass": "good", "fail": "bad", "inconclusive": "unsure"}

Column = tuple[str, Callable[[Any], str | None]]


class TextColumn(NamedTuple):
    """A left-aligned column of text. A plain tuple is a right-aligned column of figures."""

    heading: str
    read: Callable[[Any], str | None]


def condition_columns(
    condition_of: Callable[[Any], Condition], numbered: Sequence[Any] = ()
) -> list[Column]:
    """Return the columns that identify a row's condition: its setup and its load.

    If `numbered` lists the rows, each setup is prefixed with its position, as in the charts.
    """

    def setup(row: Any) -> str:
        name = str(condition_of(row).setup)
        return f"{numbered.index(row) + 1}. {name}" if numbered else name

    def load(row: Any) -> Load:
        return condition_of(row).load

    return [
        TextColumn("setup", setup),
        ("concurrency", lambda row: None if load(row).rate else str(load(row).concurrency)),
        ("arrivals/s", lambda row: f"{load(row).rate:g}" if load(row).rate else None),
    ]


WORKLOAD = TextColumn("workload", lambda row: row.workload)
CONDITION = condition_columns(lambda row: row.condition)


def table(
    items: Sequence[Any], naming: Iterable[Column], columns: Iterable[Column], highlight: Any = None
) -> Table:
    """Build a table with a row for each item, leaving out the columns that are empty.

    The `naming` columns come first and identify the row. `highlight` is the item to emphasise.
    """

    def filled(candidates: Iterable[Column]) -> list[tuple[Column, list[str | None]]]:
        cells = ((column, [column[1](item) for item in items]) for column in candidates)
        return [(column, values) for column, values in cells if any(values)]

    kept = [*(names := filled(naming)), *filled(columns)]
    return Table(
        headings=[column[0] for column, _ in kept],
        rows=[[values[row] or ABSENT for _, values in kept] for row in range(len(items))],
        numeric=[not isinstance(column, TextColumn) for column, _ in kept],
        naming=max(len(names), 1),
        highlight=next((row for row, item in enumerate(items) if item is highlight), None),
    )


def verdict_table(
    items: Sequence[Any],
    naming: Iterable[Column],
    verdict: Callable[[Any], tuple[str, Tone]],
    columns: Iterable[Column],
    highlight: Any = None,
) -> Table:
    """Build a table that decides something. Each row's verdict comes straight after its name."""
    first = TextColumn("verdict", lambda item: verdict(item)[0] or ABSENT)
    shown = table(items, naming, [first, *columns], highlight)
    return replace(shown, tones=[verdict(item)[1] for item in items])


def with_notes(shown: Table, notes: Mapping[str, str], *more: str) -> list[Block]:
    """Return a table with the notes, given by heading, of the columns that it has, and `more`."""
    texts = [text for heading, text in notes.items() if heading in shown.headings]
    note = " ".join(filter(None, [*texts, *more]))
    return [shown, Paragraph(note, aside=True)] if note else [shown]


def number(value: float | None) -> str | None:
    """Format a figure to three significant digits, if there is one."""
    return None if value is None else figure(value)


def count(value: int | None) -> str | None:
    """Format an integer with thousands separators, if there is one."""
    return None if value is None else f"{value:,}"


def share(value: float | None) -> str | None:
    """Format a share as a percentage, if there is one."""
    return None if value is None else percent(value)


def span(interval: Interval | None) -> str | None:
    """Format an interval of figures, if there is one."""
    return interval and f"{figure(interval[0])} to {figure(interval[1])}"


def share_span(interval: Interval | None) -> str | None:
    """Format an interval of shares as percentages, if there is one."""
    return interval and f"{percent(interval[0])} to {percent(interval[1])}"
