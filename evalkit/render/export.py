"""Render a document as terminal text, Markdown or one HTML page, and save its charts."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from textwrap import indent

import jinja2
from markupsafe import Markup
from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from evalkit.errors import InputError
from evalkit.render.charts import CannotDraw, Chart, draw, inline_svgs
from evalkit.render.document import (
    Block,
    Bullets,
    Code,
    Document,
    Entry,
    Paragraph,
    Point,
    Points,
    Table,
)
from evalkit.stderr import tell
from evalkit.text import one_line, printable

WIDTH = 100
_FOLDED_COLUMN_WIDTH = 16
_TONE_STYLES = {"plain": "bold", "good": "bold green", "bad": "bold red", "unsure": "bold yellow"}

# An underscore inside a word is not emphasis. A web address would link itself.
_MARKUP = re.compile(r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LIST_START = re.compile(r"^(\d*)([-+=.)])(?=[\s=-])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def _rich_line(content: str, style: str = "") -> Text:
    """Return content as one line of rich text, which folds if it is too wide."""
    return Text(one_line(content), style=style, overflow="fold")


def as_text(document: Document, *, width: int = WIDTH, colour: bool = False) -> str:
    """Render a document as wrapped text, with ANSI styles if `colour` is set."""
    output = io.StringIO()
    console = Console(
        file=output,
        width=max(min(width, WIDTH), 20),
        force_terminal=colour,
        force_jupyter=False,
        color_system="standard" if colour else None,
    )
    for banner in document.banners:
        console.print(_rich_line(banner, "bold yellow"))
    console.print(_rich_line(document.opening.headline, _TONE_STYLES[document.opening.tone]))
    _print_points(console, document.opening.points)
    for section in document.text_sections:
        console.print()
        console.print(_rich_line(section.title, "bold underline"))
        for block in section.blocks:
            _print_block(console, block)
    if document.last_line:
        console.print()
        console.print(_rich_line(document.last_line, "dim"))
    return "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())


def _print_points(console: Console, points: Sequence[Point], margin: int = 0) -> None:
    """Print points as two columns, indented by `margin`."""
    width = min(
        max((cell_len(one_line(point.topic)) for point in points), default=0), console.width // 4
    )
    for topic, text, is_command in points:
        if is_command:  # not folded, so that it can be copied
            console.print(
                Text.assemble((topic.ljust(width + 2), "bold"), printable(text)), soft_wrap=True
            )
        elif topic:
            row = RichTable.grid(padding=(0, 2))
            row.add_column(width=width, overflow="fold")
            row.add_column(overflow="fold")
            row.add_row(_rich_line(topic, "bold"), _rich_line(text))
            console.print(Padding(row, (0, 0, 0, margin)))
        else:
            console.print(_rich_line(text))


def _print_block(console: Console, block: Block) -> None:
    """Print one block. Charts are left out."""
    match block:
        case Paragraph():
            style = "dim" if block.aside else ""
            console.print(_rich_line(block.text, style))
        case Code():
            # Not folded, so that a command can be copied.
            console.print(
                Text(indent(printable(block.text.rstrip()), "    "), "dim"), soft_wrap=True
            )
        case Bullets():
            _print_points(console, [Point("-", text) for text in block.texts])
        case Points():
            _print_points(console, block.points)
        case Entry():
            console.print(_rich_line(block.title, "bold"))
            for line in block.lines:
                console.print(Padding(_rich_line(line), (0, 0, 0, 2)))
            if block.quote:
                console.print(
                    Padding(Text(printable(block.quote), "italic", overflow="fold"), (0, 0, 0, 2))
                )
            _print_points(console, block.points, 2)
            if block.code:
                _print_block(console, Code(block.code))
        case Table():
            for part in _split_to_fit(block, console.width):
                console.print(_rich_table(part))


def _split_to_fit(table: Table, width: int) -> list[Table]:
    """Split a table by columns to fit the width, repeating the naming columns in each part.

    That way a figure is never wrapped.
    """
    widths = [
        max(cell_len(one_line(cell)) for cell in column)
        for column in zip(table.headings, *table.rows, strict=True)
    ]
    needs = []
    for cells, numeric in zip(widths, table.numeric, strict=True):
        if not numeric:  # text can be folded
            cells = min(cells, _FOLDED_COLUMN_WIDTH)
        needs.append(cells + 2)
    naming = table.naming
    groups: list[list[int]] = [[*range(naming)]]
    for column in range(naming, len(needs)):
        if len(groups[-1]) > naming and sum(needs[n] for n in [*groups[-1], column]) > width + 2:
            groups.append([*range(naming)])
        groups[-1].append(column)
    return [
        Table(
            [table.headings[n] for n in group],
            [[row[n] for n in group] for row in table.rows],
            [table.numeric[n] for n in group],
            naming,
            table.highlight,
        )
        for group in groups
    ]


def _rich_table(table: Table) -> RichTable:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, numeric in zip(table.headings, table.numeric, strict=True):
        justify: JustifyMethod = "right" if numeric else "left"
        grid.add_column(_rich_line(heading), justify=justify, no_wrap=numeric, overflow="fold")
    for index, row in enumerate(table.rows):
        style = "bold" if index == table.highlight else ""
        grid.add_row(*map(_rich_line, row), style=style)
    return grid


def _escape_markdown(text: str) -> str:
    """Return the text as one line in which nothing is read as Markdown or HTML."""
    escaped = _MARKUP.sub(r"\\\g<0>", one_line(text)).translate(_ENTITIES)
    return _LIST_START.sub(r"\1\\\2", escaped)


def as_markdown(document: Document) -> str:
    """Render a document as Markdown, with all markup in its texts escaped."""
    parts = [f"# {_escape_markdown(document.opening.headline)}"]
    parts += [f"> **{_escape_markdown(banner)}**" for banner in document.banners]
    parts += map(_markdown_point, document.opening.points)
    for section in document.text_sections:
        parts += [f"## {_escape_markdown(section.title)}", *map(_markdown_block, section.blocks)]
    return "\n\n".join(parts) + "\n"


def _markdown_point(point: Point) -> str:
    topic = f"**{_escape_markdown(point.topic)}:** " if point.topic else ""
    if point.is_command:
        return f"{topic}\n\n{_markdown_block(Code(point.text))}"
    return topic + _escape_markdown(point.text)


def _markdown_block(block: Block) -> str:
    """Render one block as Markdown. A chart gives no text."""
    match block:
        case Paragraph():
            return _escape_markdown(block.text)
        case Code():
            longest = max(map(len, re.findall("`+", block.text)), default=0)
            fence = "`" * max(longest + 1, 3)
            return f"{fence}\n{printable(block.text).rstrip()}\n{fence}"
        case Bullets():
            return "\n".join(f"- {_escape_markdown(text)}" for text in block.texts)
        case Points():
            return "\n\n".join(map(_markdown_point, block.points))
        case Entry():
            quoted = [f"> {_escape_markdown(line)}  " for line in (block.quote or "").splitlines()]
            if quoted:
                quoted.append("")
            lines = [f"- {_escape_markdown(line)}" for line in block.lines if line.strip()]
            lines += [f"- {_markdown_point(point)}" for point in block.points]
            if block.code:
                lines += ["", _markdown_block(Code(block.code))]
            return "\n".join([f"**{_escape_markdown(block.title)}**", "", *quoted, *lines])
        case Table():
            rule = ["---:" if numeric else "---" for numeric in block.numeric]
            heading, *rows = (
                [*map(_escape_markdown, row)] for row in [block.headings, *block.rows]
            )
            return "\n".join(f"| {' | '.join(row)} |" for row in [heading, rule, *rows])
    return ""  # a chart


def as_html(document: Document) -> str:
    """Render a document as a self-contained HTML page."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("evalkit.render", "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    parts = [part for chart in _charts(document) for part in (chart.wide, *chart.parts) if part]
    no_charts = None
    try:
        svgs = dict(zip(map(id, parts), inline_svgs(parts), strict=True))
    except CannotDraw as error:
        no_charts = f"This page has no charts, because {error}."
        tell(no_charts)
        document = _without_charts(document)
    # Vega escapes every text that it draws.
    environment.filters["inline_svg"] = lambda part: Markup(svgs[id(part)])
    return environment.get_template("page.html").render(document=document, no_charts=no_charts)


def _charts(document: Document) -> list[Chart]:
    blocks = (block for section in document.sections for block in section.blocks)
    return [block for block in blocks if isinstance(block, Chart)]


def _without_charts(document: Document) -> Document:
    """Return a document without its charts, and without the sections that held nothing else."""
    sections = []
    for section in document.sections:
        if blocks := [block for block in section.blocks if not isinstance(block, Chart)]:
            sections.append(replace(section, blocks=blocks))
    return replace(document, sections=sections)


def render_document(document: Document, format: str) -> str:
    """Render a document as `text`, `md` or `html`."""
    if format == "text":
        return as_text(document)
    if format == "md":
        return as_markdown(document)
    if format == "html":
        return as_html(document)
    raise InputError(f"this result has no format {format!r}")


def save_charts(document: Document, folder: Path) -> list[Path]:
    """Write each of a document's charts as SVG and PNG, and return the paths."""
    charts = _charts(document)
    specs = [chart.standalone_spec() for chart in charts]
    images = list(zip(charts, draw("svg", specs), draw("png", specs, scale=3), strict=True))
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for chart, svg, png in images:
        for suffix, content in ((".svg", svg.encode()), (".png", png)):
            path = folder / f"{chart.name}{suffix}"
            path.write_bytes(content)
            written.append(path)
    return written
