"""The format-independent model of a rendered result, and helpers that build its tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from evalkit.analysis.statistics import Interval
from evalkit.render.charts import Chart
from evalkit.store.race import Condition
from evalkit.text import figure, percent

Tone = Literal["plain", "good", "bad", "unsure"]

SIMULATED = "SIMULATED: these figures come from evalkit's simulator, not from a model."
RECORDED = "RECORDED: the answers of {} were made elsewhere, and have no speed."

ABSENT = "-"
GATE_TONES: dict[str, Tone] = {"pass": "good", "fail": "bad", "inconclusive": "unsure"}

TableColumn = tuple[str, Callable[[Any], str | None]]


class Point(NamedTuple):
    """A text with a short label that names its topic, as in a definition list."""

    topic: str
    text: str
    is_command: bool = False


@dataclass(frozen=True)
class Paragraph:
    """A paragraph. An `aside` is a note, and is shown dimmed."""

    text: str
    aside: bool = False


@dataclass(frozen=True)
class Bullets:
    """A bulleted list."""

    texts: list[str]


@dataclass(frozen=True)
class Points:
    """A definition list."""

    points: Sequence[Point]


@dataclass(frozen=True)
class Table:
    """A table of formatted cells. `numeric` marks the columns to align right."""

    headings: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    naming: int = 1  # how many leading columns identify a row
    highlight: int | None = None
    # Where the first column after the names is a verdict: its tone in each row.
    tones: Sequence[Tone] = ()


@dataclass(frozen=True)
class Entry:
    """A titled record, such as one item, finding or backend."""

    title: str
    lines: Sequence[str] = ()
    quote: str | None = None  # a user's or a model's text, with its line breaks
    points: Sequence[Point] = ()
    code: str | None = None


@dataclass(frozen=True)
class Code:
    """Preformatted text, such as a command, a program or a log."""

    text: str


Block = Paragraph | Bullets | Points | Table | Entry | Code | Chart


@dataclass(frozen=True)
class Section:
    """A titled group of blocks. In HTML, a `folded` one starts collapsed."""

    title: str
    blocks: Sequence[Block]
    folded: bool = True
    html_only: bool = False


@dataclass(frozen=True)
class Opening:
    """The top of a result: what to do, and a few short points. The statistics are `details`."""

    headline: str
    tone: Tone
    points: list[Point]
    details: Sequence[Point] = ()

    def detail_sections(self) -> list[Section]:
        """Return the section of details, if there are any."""
        if not self.details:
            return []
        return [Section("Details", [Points(self.details)], folded=False)]


@dataclass(frozen=True)
class Document:
    """A whole result, ready for any exporter."""

    title: str
    banners: list[str]
    opening: Opening
    sections: list[Section] = field(default_factory=list)
    last_line: str | None = None

    @property
    def text_sections(self) -> list[Section]:
        """The sections that text and Markdown show."""
        return [section for section in self.sections if not section.html_only]


def points(*topics: tuple[str, Sequence[str]]) -> list[Point]:
    """Return a point for each topic that has sentences, with those joined."""
    return [Point(topic, " ".join(sentences)) for topic, sentences in topics if sentences]


def first_entries(entries: Sequence[Entry], limit: int, *, brief: bool = False) -> list[Block]:
    """Return the first `limit` entries, and a note of how many are left out."""
    more = len(entries) - limit
    if more <= 0:
        return list(entries)
    where = "--full shows more" if brief else "the JSON has them all"
    return [*entries[:limit], Paragraph(f"And {more:,} more; {where}.", aside=True)]


class TextColumn(NamedTuple):
    """A left-aligned column of text. A plain tuple is a right-aligned column of figures."""

    heading: str
    read: Callable[[Any], str | None]


def condition_columns(
    condition_of: Callable[[Any], Condition], numbered: Sequence[Any] = ()
) -> list[TableColumn]:
    """Return the columns that identify a row's condition: its setup and its load.

    If `numbered` lists the rows, each setup is prefixed with its position, as in the charts.
    """

    def setup(row: Any) -> str:
        name = str(condition_of(row).setup) + " (recorded)" * condition_of(row).is_recorded
        if numbered:
            return f"{numbered.index(row) + 1}. {name}"
        return name

    def concurrency(row: Any) -> str | None:
        load = condition_of(row).load
        return str(load.concurrency) if load.concurrency and not load.rate else None

    def arrivals(row: Any) -> str | None:
        rate = condition_of(row).load.rate
        return f"{rate:g}" if rate else None

    return [TextColumn("setup", setup), ("concurrency", concurrency), ("arrivals/s", arrivals)]


WORKLOAD = TextColumn("workload", lambda row: row.workload)
CONDITION = condition_columns(lambda row: row.condition)


def table(
    items: Sequence[Any],
    naming: Iterable[TableColumn],
    columns: Iterable[TableColumn],
    highlight: Any = None,
) -> Table:
    """Build a table with a row for each item, leaving out the columns that are empty.

    The `naming` columns come first and identify the row. `highlight` is the item to emphasise.
    """

    def filled(candidates: Iterable[TableColumn]) -> list[tuple[TableColumn, list[str | None]]]:
        cells = ((column, [column[1](item) for item in items]) for column in candidates)
        return [(column, values) for column, values in cells if any(values)]

    names = filled(naming)
    kept = names + filled(columns)
    return Table(
        headings=[column[0] for column, _ in kept],
        rows=[[values[row] or ABSENT for _, values in kept] for row in range(len(items))],
        numeric=[not isinstance(column, TextColumn) for column, _ in kept],
        naming=max(len(names), 1),
        highlight=next((row for row, item in enumerate(items) if item is highlight), None),
    )


def verdict_table(
    items: Sequence[Any],
    naming: Iterable[TableColumn],
    verdict: Callable[[Any], tuple[str, Tone]],
    columns: Iterable[TableColumn],
    highlight: Any = None,
) -> Table:
    """Build a table in which each row has a verdict, straight after its name."""
    first = TextColumn("verdict", lambda item: verdict(item)[0] or ABSENT)
    shown = table(items, naming, [first, *columns], highlight)
    return replace(shown, tones=[verdict(item)[1] for item in items])


def with_notes(shown: Table, notes: Mapping[str, str], *more: str) -> list[Block]:
    """Return a table and a note: the `notes` of the columns that it has, and then `more`."""
    texts = [text for heading, text in notes.items() if heading in shown.headings]
    note = " ".join(filter(None, [*texts, *more]))
    if not note:
        return [shown]
    return [shown, Paragraph(note, aside=True)]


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
