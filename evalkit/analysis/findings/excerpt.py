"""As much of an invalid answer as it takes to see what is wrong with it."""

import re

_WHOLE_CHARS, _END_CHARS = 600, 120
_POSITION = re.compile(r"\(char (\d+)\)")  # as the json module gives it
_QUOTED = re.compile(r"""["']([^"']+)""")
_BLANKS = re.compile(r"\s{12,}")
_VISIBLE = str.maketrans({"\n": "↵", "\r": "␍", "\t": "⇥"})


def around_its_fault(text: str, cause: str) -> str:
    """Its opening, its end, and the place that the cause names. White space is made visible."""
    if len(_shortened(text)) <= _WHOLE_CHARS:
        return _shortened(text).translate(_VISIBLE)
    at, spans = _fault_at(text, cause), [[0, _END_CHARS]]
    ending = len(text.rstrip()) - _END_CHARS
    for start, end in sorted([(at - _END_CHARS, at + _END_CHARS), (ending, len(text))]):
        if start <= spans[-1][1]:
            spans[-1][1] = max(end, spans[-1][1])
        else:
            spans.append([start, end])
    return " […] ".join(_shortened(text[start:end]) for start, end in spans).translate(_VISIBLE)


def _fault_at(text: str, cause: str) -> int:
    if position := _POSITION.search(cause):
        return int(position[1])
    return max(text.find(quoted[1]), 0) if (quoted := _QUOTED.search(cause)) else 0


def _shortened(text: str) -> str:
    return _BLANKS.sub(lambda run: f"[{len(run[0]):,} blank characters]", text)
