"""Normalizing a column of labels or strata: merging spellings, and detecting sets of labels."""

from collections import Counter
from dataclasses import dataclass, field

from evalkit.data.freeze.spelling import (
    category,
    listed,
    lookalikes,
    merged_spellings,
    natural_order,
)
from evalkit.data.items import LabelColumn
from evalkit.data.limits import MAX_LABELS
from evalkit.data.sources.cells import cell_text
from evalkit.errors import InputError
from evalkit.task.label_text import label_key, set_text
from evalkit.text import counted, one_line

_COMMON_SEPARATORS = ",;|"
_RARE_SEPARATORS = "+/& "


@dataclass
class NormalizedColumn:
    """A normalized column: the label for each distinct cell, with notes and warnings."""

    column: LabelColumn
    labels: dict[str, str]  # what each cell becomes; one that is left out has no label
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def normalize_column(
    cells: Counter[str], part: str, column: str, separator: str | None = None
) -> NormalizedColumn:
    """Map each distinct cell of a column to its label, given how many rows have each cell.

    `part` is "label" or "stratum". Only labels can be sets.
    """
    members = {cell: _members(cell, separator) for cell in cells} if part == "label" else {}
    is_set = any(len(parts) > 1 for parts in members.values())
    counts: Counter[str] = Counter()
    for cell, rows in cells.items():
        counts.update(dict.fromkeys(filter(category, members[cell] if is_set else [cell]), rows))
    if not counts:
        raise InputError(f"the --{part} column {column} is empty in every row that has text")
    spellings = merged_spellings(counts)
    if len(names := set(spellings.values())) > MAX_LABELS:
        raise InputError(
            f"the --{part} column {column} has {len(names):,} different values, over the limit "
            f"of {MAX_LABELS:,}: is it the right column?"
        )
    normalized = NormalizedColumn(
        LabelColumn(column, sorted(names, key=natural_order), is_set), spellings
    )
    if is_set:
        normalized.labels = {
            cell: set_text(spellings[member] for member in parts) for cell, parts in members.items()
        }
        empty = sum(rows for cell, rows in cells.items() if not members[cell])
        normalized.notes.append(
            f"Read {column} as sets of {counted(len(names), 'label')}"
            + (f", which are empty in {counted(empty, 'row')}." if empty else ".")
        )
    elif part == "label":
        normalized.warnings += _compound_label_warnings(names, column)
    changes = [
        f"{text!r} as {spellings[text]!r} ({counted(count, 'row')})"
        for text, count in sorted(counts.items())
        if text != spellings[text]
    ]
    if changes:
        normalized.notes.append(f"Merged {part} spellings: read {', '.join(changes)}.")
    normalized.warnings += [
        f"{' and '.join(map(repr, group))} each count as a {part} of their own; "
        "if they are one, fix the source"
        for group in lookalikes(names)
    ]
    return normalized


def _members(cell: str, separator: str | None) -> list[str]:
    """Split a cell into the labels that it holds, as a list or between separators."""
    parts = listed(cell)
    if parts is None:
        parts = [*cell.split(separator)] if separator else [cell]
    # A member that is itself a list is kept as its text.
    texts = (" ".join(cell_text(part).split()) for part in parts)
    return [text.strip("[]") if len(listed(text) or ()) > 1 else text for text in texts if text]


def _compound_label_warnings(labels: set[str], column: str) -> list[str]:
    """Warn of labels that look like a record, or like several labels joined."""
    if record := next(
        (label for label in sorted(labels) if label.startswith("{") and ":" in label), None
    ):
        return [
            f"{column} holds records such as {one_line(record, 60)!r}, and each is one "
            "label: name its part with the label, or join them and give --label-separator"
        ]
    known = set(map(label_key, labels))
    for separator in _COMMON_SEPARATORS + _RARE_SEPARATORS:
        split = {
            label: {*filter(None, map(label_key, label.split(separator)))}
            for label in sorted(labels)
        }
        uses = Counter(part for parts in split.values() for part in parts)
        recurring = {part for part, n in uses.items() if n > 1 and separator in _COMMON_SEPARATORS}
        plain = known | recurring
        if joined := [label for label, parts in split.items() if len(parts) > 1 and parts <= plain]:
            example = one_line(joined[0], 60)
            return [
                f"{counted(len(joined), 'label')} in {column}, such as {example!r}, "
                f"may be several joined: if so, add --label-separator {separator!r}"
            ]
    return []
