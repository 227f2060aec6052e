"""A document as GitHub-flavoured Markdown."""

import re

from evalkit.report.document import Block, Code, Document, Entry, Paragraph, Table
from evalkit.text import one_line, printable

# An underscore inside a word is not emphasis. A web address would link itself.
_MARKUP = re.compile(r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LIST_START = re.compile(r"^(\d*)([-+=.)])(?=[\s=-])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def _escaped(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", one_line(text)).translate(_ENTITIES)
    return _LIST_START.sub(r"\1\\\2", escaped)


def as_markdown(document: Document) -> str:
    parts = [f"# {_escaped(document.headline)}"]
    parts += [f"> **{_escaped(banner)}**" for banner in document.banners]
    parts += map(_escaped, document.lead)
    for section in document.sections_for("md"):
        parts += [f"## {_escaped(section.title)}", *map(_block, section.blocks)]
    return "\n\n".join(parts) + "\n"


def _block(block: Block) -> str:
    match block:
        case Paragraph():
            return _escaped(block.text)
        case Code():
            longest = max(map(len, re.findall("`+", block.text)), default=0)
            fence = "`" * max(longest + 1, 3)
            return f"{fence}\n{printable(block.text).rstrip()}\n{fence}"
        case Entry():
            lines = [f"- {_escaped(line)}" for line in block.lines if line.strip()]
            code = ["", _block(Code(block.code))] if block.code else []
            return "\n".join([f"**{_escaped(block.title)}**", "", *lines, *code])
        case Table():
            rule = ["---:" if numeric else "---" for numeric in block.numeric]
            heading, *rows = ([*map(_escaped, row)] for row in [block.headings, *block.rows])
            return "\n".join(f"| {' | '.join(row)} |" for row in [heading, rule, *rows])
