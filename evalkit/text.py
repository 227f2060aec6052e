"""Make text from users, servers and models safe to show, and format numbers for messages."""

import math
import re
from collections.abc import Sequence

# Control characters drive terminals, direction marks reorder a line, and lone surrogates cannot
# be encoded at all. XML allows none of these, nor the last two.
_UNSAFE_CHARACTER = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Return the text with each unsafe character escaped. Tabs and line feeds stay."""
    return _UNSAFE_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_formula(text: str) -> str:
    """Return the text escaped so that a spreadsheet never evaluates it as a formula."""
    if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith("\t"):
        return "'" + printable(text)
    return printable(text)


def one_line(text: str, limit: int | None = None) -> str:
    """Return the text as one printable line, cut at the end to `limit` characters."""
    line = printable(" ".join(text.split()))
    if limit is None or len(line) <= limit:
        return line
    return line[: limit - 1] + "…"


def shorten_middle(text: str, limit: int) -> str:
    """Return the text as one printable line, cut in the middle to `limit` characters."""
    line = one_line(text)
    if len(line) <= limit:
        return line
    return f"{line[: limit // 2]}…{line[1 - limit // 2 :]}"


def listed(names: Sequence[str], most: int = 4) -> str:
    """Join names as "a, b and c". With more than `most`, the last ones are only counted."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def unique_name(name: str, taken: set[str]) -> str:
    """Return the name, numbered if it is taken, and add it to `taken`. Case is ignored."""
    free = name
    number = 1
    while free.casefold() in taken:
        number += 1
        free = f"{name}_{number}"
    taken.add(free.casefold())
    return free


def counted(number: int, noun: str) -> str:
    """Return a number and its noun, such as "1 pass" or "2 passes"."""
    if number != 1:
        noun += "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number:,} {noun}"


def figure(value: float) -> str:
    """Format a number to at least three significant digits, without an exponent."""
    if value == 0:
        return "0"
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{max(0, 2 - exponent)}f}"


def percent(share: float) -> str:
    """Format a share as a percentage that is never rounded to 0% or 100%."""
    if 0.999 < share < 1:
        return ">99.9%"
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share * 100:.1f}".removesuffix(".0") + "%"


def duration(seconds: float) -> str:
    """Format a duration in seconds, minutes, hours or days, according to its length."""
    if 0 < seconds <= 0.5:
        return "under 1 s"
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    hours = seconds / 3600
    if hours < 100:
        return f"{hours:.1f} h"
    return f"{figure(hours / 24)} days"


def roughly(seconds: float) -> str:
    """Format an estimated duration: "about 3 min", or "under 1 s"."""
    return f"about {duration(seconds)}" if seconds > 0.5 else "under 1 s"


def sentence(text: str) -> str:
    """Capitalise the text, unless it starts with a URL, and end it with a full stop."""
    if not text.startswith("http"):
        text = text[:1].upper() + text[1:]
    if not text.endswith((".", "?")):
        text += "."
    return text


def duration_range(shortest_s: float, longest_s: float) -> str:
    """Format a range of durations, or one duration if both ends read the same."""
    return " to ".join(dict.fromkeys([duration(shortest_s), duration(longest_s)]))


def natural_order(name: str | None) -> tuple[float, str]:
    """Return a sort key that puts numbers first, by value."""
    name = name or ""
    if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name):
        return float(name), name
    return math.inf, name
