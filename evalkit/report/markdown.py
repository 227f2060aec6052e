"""A document as GitHub-flavoured Markdown."""

import re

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

# An underscore inside a word is not emphasis. A web address would link itself.
_MARKUP = re.compile(r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LIST_START = re.compile(r"^(\d*)([-+=.)])(?=[\s=-])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def _escaped(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", one_line(text)).translate(_ENTITIES)
    return _LIST_START.sub(r"\1\\\2", escaped)


def as_markdown(document: Document) -> str:
    """Render a document as Markdown, with all markup in its texts escaped."""
    parts = [f"# {_escaped(document.opening.headline)}"]
    parts += [f"> **{_escaped(banner)}**" for banner in document.banners]
    parts += map(_render_point, document.opening.points)
    for section in document.text_sections:
        parts += [f"## {_escaped(section.title)}", *map(_render_block, section.blocks)]
    return "\n\n".join(parts) + "\n"


def _render_point(point: Point) -> str:
    topic = f"**{_escaped(point.topic)}:** " if point.topic else ""
    return (
        f"{topic}\n\n{_render_block(Code(point.text))}"
        if point.is_command
        else topic + _escaped(point.text)
    )


def _render_block(block: Block) -> str:
    match block:
        case Paragraph():
            return _escaped(block.text)
        case Code():
            longest = max(map(len, re.findall("`+", block.text)), default=0)
            fence = "`" * max(longest + 1, 3)
            return f"{fence}\n{printable(block.text).rstrip()}\n{fence}"
        case Bullets():
            return "\n".join(f"- {_escaped(text)}" for text in block.texts)
        case Points():
            return "\n\n".join(map(_render_point, block.points))
        case Entry():
            quoted = [f"> {_escaped(line)}  " for line in (block.quote or "").splitlines()]
            if quoted:
                quoted.append("")
            lines = [f"- {_escaped(line)}" for line in block.lines if line.strip()]
            lines += [f"- {_render_point(point)}" for point in block.points]
            code = ["", _render_block(Code(block.code))] if block.code else []
            return "\n".join([f"**{_escaped(block.title)}**", "", *quoted, *lines, *code])
        case Table():
            rule = ["---:" if numeric else "---" for numeric in block.numeric]
            heading, *rows = ([*map(_escaped, row)] for row in [block.headings, *block.rows])
            return "\n".join(f"| {' | '.join(row)} |" for row in [heading, rule, *rows])
    return ""  # a chart
