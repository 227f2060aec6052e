"""The format-independent model of a rendered result. Every string in it is plain text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from evalkit.report.charts.chart import Chart

Tone = Literal["plain", "good", "bad", "unsure"]

SIMULATED = "SIMULATED: these figures come from evalkit's simulator, not from a model."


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
        return [Section("Details", [Points(self.details)], folded=False)] if self.details else []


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


def at_most(entries: Sequence[Entry], limit: int, *, brief: bool = False) -> list[Block]:
    """Return the first `limit` entries, and a note of how many are left out."""
    more = len(entries) - limit
    where = "--full shows more" if brief else "the JSON has them all"
    rest = [Paragraph(f"And {more:,} more; {where}.", aside=True)] if more > 0 else []
    return [*entries[:limit], *rest]
