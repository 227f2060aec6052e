"""A document as text for a terminal, at most 100 columns wide."""

import io
from collections.abc import Sequence
from textwrap import indent

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from evalkit.report.document import (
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
from evalkit.text import one_line, printable

WIDTH = 100
_STYLES = {"plain": "bold", "good": "bold green", "bad": "bold red", "unsure": "bold yellow"}


def _text(content: str, style: str = "") -> Text:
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
        console.print(_text(banner, "bold yellow"))
    console.print(_text(document.opening.headline, _STYLES[document.opening.tone]))
    _print_points(console, document.opening.points)
    for section in document.text_sections:
        console.print()
        console.print(_text(section.title, "bold underline"))
        for block in section.blocks:
            _print_block(console, block)
    if document.last_line:
        console.print()
        console.print(_text(document.last_line, "dim"))
    return "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())


def _print_points(console: Console, points: Sequence[Point], margin: int = 0) -> None:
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
            row.add_row(_text(topic, "bold"), _text(text))
            console.print(Padding(row, (0, 0, 0, margin)))
        else:
            console.print(_text(text))


def _print_block(console: Console, block: Block) -> None:
    match block:
        case Paragraph():
            console.print(_text(block.text, "dim" if block.aside else ""))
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
            console.print(_text(block.title, "bold"))
            for line in block.lines:
                console.print(Padding(_text(line), (0, 0, 0, 2)))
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
        max(Text(one_line(cell)).cell_len for cell in column)
        for column in zip(table.headings, *table.rows, strict=True)
    ]
    needs = [
        2 + (w if numeric else min(w, 16)) for w, numeric in zip(widths, table.numeric, strict=True)
    ]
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
        grid.add_column(
            _text(heading), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold"
        )
    for index, row in enumerate(table.rows):
        grid.add_row(*map(_text, row), style="bold" if index == table.highlight else "")
    return grid
