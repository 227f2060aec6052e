"""A result as it is read, before it has a format. Every string in it is plain text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.stats.intervals import Interval
from evalkit.report.words.findings import Worded, worded
from evalkit.text import figure, percent

T = TypeVar("T")
Tone = Literal["plain", "good", "bad", "unsure"]

ABSENT = "-"
SIMULATED = "SIMULATED: these figures come from evalkit's simulator, not from a model."


@dataclass(frozen=True)
class Paragraph:
    text: str
    aside: bool = False


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    highlight: int | None = None


@dataclass(frozen=True)
class Entry:
    title: str
    lines: list[str]
    code: str | None = None


@dataclass(frozen=True)
class Code:
    text: str


Block = Paragraph | Table | Entry | Code


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    formats: tuple[str, ...] = ("text", "md", "html")


@dataclass(frozen=True)
class Document:
    title: str
    headline: str
    tone: Tone
    banners: list[str]
    lead: list[str]
    findings: list[Finding] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)

    @property
    def findings_section(self) -> list[Section]:
        entries = [finding_entry(finding) for finding in worded(self.findings)]
        return [Section("Findings", entries)] if entries else []

    def sections_for(self, format: str) -> list[Section]:
        return [one for one in (*self.findings_section, *self.sections) if format in one.formats]


def table(
    items: Sequence[T],
    columns: Iterable[tuple[str, Callable[[T], str | None]]],
    *,
    text_columns: Iterable[str] = ("backend",),
    highlight: T | None = None,
) -> Table:
    """A column with nothing measured in it is left out."""
    cells = [(heading, [read(item) for item in items]) for heading, read in columns]
    kept = [(heading, values) for heading, values in cells if any(values)]
    return Table(
        headings=[heading for heading, _ in kept],
        rows=[[values[row] or ABSENT for _, values in kept] for row in range(len(items))],
        numeric=[heading not in text_columns for heading, _ in kept],
        highlight=next((row for row, item in enumerate(items) if item is highlight), None),
    )


def number(value: float | None) -> str | None:
    return None if value is None else figure(value)


def count(value: int | None) -> str | None:
    return None if value is None else f"{value:,}"


def share(value: float | None) -> str | None:
    return None if value is None else percent(value)


def span(interval: Interval | None) -> str | None:
    return interval and f"{figure(interval[0])} to {figure(interval[1])}"


def share_span(interval: Interval | None) -> str | None:
    return interval and f"{percent(interval[0])} to {percent(interval[1])}"


def finding_entry(finding: Worded) -> Entry:
    title = finding.code + (f": {finding.backend}" if finding.backend else "")
    return Entry(title, [finding.message, f"Remedy: {finding.remedy}"], finding.detail)


def at_most(entries: Sequence[Entry], limit: int) -> list[Block]:
    more = len(entries) - limit
    rest = [Paragraph(f"And {more:,} more; the JSON has them all.", aside=True)] if more > 0 else []
    return [*entries[:limit], *rest]
