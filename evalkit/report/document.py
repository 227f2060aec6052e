"""A result as it is read, before it has a format. Every string in it is plain text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from evalkit.report.charts.chart import Chart

Tone = Literal["plain", "good", "bad", "unsure"]

SIMULATED = "SIMULATED: these figures come from evalkit's simulator, not from a model."


class Point(NamedTuple):
    """A text beside the word or two that say what it is about."""

    topic: str
    text: str
    is_command: bool = False


@dataclass(frozen=True)
class Paragraph:
    text: str
    aside: bool = False


@dataclass(frozen=True)
class Bullets:
    texts: list[str]


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    naming: int = 1  # the first columns, which say what a row is of
    highlight: int | None = None


@dataclass(frozen=True)
class Entry:
    title: str
    lines: Sequence[str] = ()
    quote: str | None = None  # a user's or a model's text, with its line breaks
    points: Sequence[Point] = ()
    code: str | None = None


@dataclass(frozen=True)
class Code:
    text: str


Block = Paragraph | Bullets | Table | Entry | Code | Chart


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    folded: bool = True
    only_on_a_page: bool = False


@dataclass(frozen=True)
class Opening:
    """What to do, and all that it takes to judge that."""

    headline: str
    tone: Tone
    points: list[Point]


@dataclass(frozen=True)
class Document:
    title: str
    banners: list[str]
    opening: Opening
    sections: list[Section] = field(default_factory=list)
    last_line: str | None = None

    @property
    def written_sections(self) -> list[Section]:
        return [one for one in self.sections if not one.only_on_a_page]


def points(*topics: tuple[str, Sequence[str]]) -> list[Point]:
    """From each topic's sentences. One that has none is left out."""
    return [Point(topic, " ".join(sentences)) for topic, sentences in topics if sentences]


def at_most(entries: Sequence[Entry], limit: int, *, brief: bool = False) -> list[Block]:
    more, where = len(entries) - limit, "--full shows more" if brief else "the JSON has them all"
    rest = [Paragraph(f"And {more:,} more; {where}.", aside=True)] if more > 0 else []
    return [*entries[:limit], *rest]
