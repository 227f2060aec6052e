"""The parts of a rubric: its instruction, and the lists of labels that follow it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from evalkit.task.answers import Field

ANSWER_FORMAT_OPENING = "\n\nAnswer with one JSON object"
_BULLET = r"[ \t]*(?:[-*•]|\d+[.)]) +"
_FORMAT_LINE = re.compile(r'(Answer with one JSON object|and whose ").*:\s*')
_SEPARATOR = r"""["'`]?(?:,? (?:or|and) |, | ?[/|] ?)["'`]?"""


class ListedLabel(NamedTuple):
    """A label's entry in one of a rubric's lists."""

    field: str
    label: str
    description: str
    lines: range


def instruction_in(rubric: str) -> str:
    """Return the part of a rubric that comes before the format of the answer, or else all of it."""
    return rubric.partition(ANSWER_FORMAT_OPENING)[0]


def _any_of(labels: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def listed_labels(rubric: str, fields: Sequence[Field]) -> Iterator[ListedLabel]:
    """Yield the entries of a rubric's lists of labels. Each is of the field that was last named."""
    lines = rubric.split("\n")
    listed = [field for field in fields if field.choices]
    entry = {
        field: re.compile(
            rf'{_BULLET}["*`]*({_any_of(field.choices or ())})["*`]*(?:(?::| -) (.*)|\s*)'
        )
        for field in listed
    }
    end = 0
    for number, line in enumerate(lines):
        if number < end:
            continue
        for field in listed:
            if found := entry[field].fullmatch(line):
                more = [
                    *takewhile(
                        lambda next_line: _indent(next_line) > _indent(found[0]),
                        lines[number + 1 :],
                    )
                ]
                end = number + 1 + len(more)
                description = " ".join(map(str.strip, [found[2] or "", *more])).strip()
                yield ListedLabel(field.path, found[1], description, range(number, end))
                break
        else:
            listed.sort(key=lambda field: not _names(line, field.path))


def descriptions_in(rubric: str, fields: Sequence[Field]) -> dict[tuple[str, str], str]:
    """Return what a rubric's lists say of each label, by its field and its name."""
    entries = reversed([*listed_labels(rubric, fields)])  # so that the first description counts
    return {(one.field, one.label): one.description for one in entries if one.description}


def _names(line: str, path: str) -> bool:
    """Return whether a line begins what a rubric says of one of the answer's properties."""
    name = re.escape(path.rpartition(".")[2])
    return bool(re.match(rf'{_BULLET}{name}:|.*whose "{name}"', line))


def without_format(rubric: str, fields: Sequence[Field], dropped: Sequence[str]) -> str:
    """Return a rubric without its lists of labels, its demand for JSON and the `dropped` paths."""
    entries = {number for entry in listed_labels(rubric, fields) for number in entry.lines}
    bare = re.compile(rf"{_BULLET}\S+: exactly one of these labels")
    kept = (
        line
        for number, line in enumerate(rubric.split("\n"))
        if number not in entries and not _FORMAT_LINE.fullmatch(line) and not bare.fullmatch(line)
        if not any(re.match(_BULLET, line) and _names(line, path) for path in dropped)
    )
    return "\n".join(kept).strip()


def reordered(rubric: str, fields: Sequence[Field], orders: Mapping[str, Sequence[str]]) -> str:
    """Return a rubric with each field's labels in another order, in a list or in a sentence."""
    lines = rubric.split("\n")
    parts = [[line] for line in lines]
    entries = list(listed_labels(rubric, fields))
    for path, order in orders.items():
        own = [entry for entry in entries if entry.field == path]
        # A rubric may list the labels more than once, and each list is put in order by itself.
        lists: list[dict[str, ListedLabel]] = [{}]
        for entry in own:
            if entry.label in lists[-1]:
                lists.append({})
            lists[-1][entry.label] = entry
        moved = [one[label] for one in lists for label in order if label in one]
        for place, entry in zip(own, moved, strict=True):
            block = lines[entry.lines.start : entry.lines.stop]
            bullet = re.findall(_BULLET, lines[place.lines.start])[0]  # which may be a number
            block[0] = bullet + re.sub(_BULLET, "", block[0], count=1)
            parts[place.lines.start : place.lines.stop] = [block] + [[]] * (len(place.lines) - 1)
    rubric = "\n".join(line for part in parts for line in part)
    for order in orders.values():
        rubric = _with_sentences_reordered(rubric, order)
    return rubric


def _with_sentences_reordered(rubric: str, order: Sequence[str]) -> str:
    """Reorder each run of all the labels, such as "a, b or c"."""
    label = rf"(?<!\w)(?:{_any_of(order)})(?!\w)"

    def reorder(run: re.Match[str]) -> str:
        if set(re.findall(label, run[0])) != set(order):
            return run[0]
        labels = iter(order)
        return re.sub(label, lambda _: next(labels), run[0])

    return re.sub(rf"{label}(?:{_SEPARATOR}{label}){{{len(order) - 1}}}", reorder, rubric)
