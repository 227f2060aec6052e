"""Read the pool: every source row that has text, with its normalized label and stratum."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import msgspec

from evalkit.data.labels import (
    INTEGER_AS_FLOAT,
    canonical_spellings,
    lookalikes,
    normalize_label,
    parse_list,
    single_spaced,
)
from evalkit.data.panel import LabelColumn
from evalkit.data.sources.table import MAX_ITEM_CHARS, MAX_LABELS, MAX_PANEL_ITEMS, Table, cell_text
from evalkit.errors import InputError
from evalkit.task.answers import label_key, members_of, set_text
from evalkit.text import counted, natural_order, one_line

_COMMON_SEPARATORS = ",;|"
_RARE_SEPARATORS = "+/& "

_TOTAL_ROW = re.compile(rb'^\["(grand )?(total|sum)s?:?"', re.IGNORECASE)


@dataclass(frozen=True)
class Roles:
    """The source columns to use as text, labels, id, stratum and raters."""

    text: list[str]
    labels: list[str]
    separator: str | None  # of the labels in one cell
    id: str | None
    stratum: str | None
    raters: list[str]

    @property
    def columns(self) -> list[str]:
        """Return all the columns to read, in the order in which a row's cells are parsed."""
        single = [column for column in (self.id, self.stratum) if column is not None]
        return [*self.text, *self.labels, *single, *self.raters]


class Row(msgspec.Struct, gc=False):
    """A source row in compact form. A missing id, label or stratum is an empty string."""

    content: bytes  # the texts as a JSON array: hashed as it is, and far smaller than str
    id: str
    label: str
    stratum: str
    further_labels: tuple[str, ...] = ()  # the labels in the further label columns


@dataclass
class Pool:
    """The rows that a panel is drawn from, with the notes and warnings gathered so far."""

    fields: list[str]
    rows: list[Row] = field(default_factory=list)
    rows_read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    columns: list[LabelColumn] = field(default_factory=list)

    @property
    def has_sets(self) -> bool:
        """Return whether the first label column holds sets of labels."""
        return bool(self.columns) and self.columns[0].is_set

    def group_of(self, row: Row) -> tuple[str, str]:
        """Return the label and stratum under which a row is sampled.

        Sets of labels are left out, because they have too many combinations to draw from each.
        """
        if self.has_sets:
            return "", row.stratum
        return row.label, row.stratum

    def label_cells(self, position: int) -> Iterable[str]:
        """Return every row's cell in one of the label columns."""
        if position == 0:
            return (row.label for row in self.rows)
        return (row.further_labels[position - 1] for row in self.rows)

    def single_labels(self, labels: Iterable[str]) -> Iterable[str]:
        """Return labels of the first label column, with each set replaced by its members."""
        if self.has_sets:
            return chain.from_iterable(map(members_of, labels))
        return labels

    def require_no_blank_label(self) -> None:
        """Raise InputError if a column has one label and blank cells, which may be another."""
        for at, column in enumerate(self.columns):
            cells = self.label_cells(at)
            if len(column.labels) == 1 and (blank := sum(not cell for cell in cells)):
                label = one_line(column.labels[0], 60)
                raise InputError(
                    f"the --label column {column.name} has only the label {label!r}, and "
                    f"{counted(blank, 'blank cell')}: to keep those rows, fill the blank cells "
                    f"with a label of their own, such as 'not {label}'; if they are only "
                    "unlabelled, list all of the labels with --labels"
                )


def read_pool(table: Table, roles: Roles, *, keep_all: bool) -> Pool:
    """Read and check a table's rows. With `keep_all`, they must all fit in one panel."""
    _check_columns(table, roles)
    pool = Pool(table.columns[: len(roles.text)])
    first_with_id: dict[str, int] = {}
    with_few_ratings = 0
    for number, values in table.rows:
        pool.rows_read += 1
        try:
            row, ratings = _parse_row([cell_text(value) for value in values], roles)
        except UnicodeError:
            raise InputError(
                f"{table.place(number)} holds text that is not valid Unicode"
            ) from None
        except ValueError as error:
            raise InputError(f"{table.place(number)}: {error}") from None
        if row is None:
            pool.skipped["no text"] += 1
            continue
        if row.id and (first := first_with_id.setdefault(row.id, number)) != number:
            raise InputError(
                f"{table.place(number)} repeats the id {one_line(row.id, 60)!r} of {table.unit} "
                f"{first}: make the ids unique, or leave out --id"
            )
        if ratings < 2:
            with_few_ratings += 1
        pool.rows.append(row)
        if keep_all and len(pool.rows) > MAX_PANEL_ITEMS:
            raise InputError(f"a panel holds at most {MAX_PANEL_ITEMS:,} items: give a --size")
    if not pool.rows:
        raise InputError(f"{table.name} has no row with text in {', '.join(pool.fields)}")
    pool.notes = table.notes
    pool.warnings = table.warnings
    if _TOTAL_ROW.search(pool.rows[-1].content):
        pool.warnings.append("the last row was read as an item; if it is a total, delete it")
    if roles.raters and with_few_ratings:
        pool.warnings.append(
            f"{counted(with_few_ratings, 'row')} with fewer than two ratings counted as clear"
        )
    if all(INTEGER_AS_FLOAT.fullmatch(row.id) and row.id.endswith(".0") for row in pool.rows):
        for row in pool.rows:
            row.id = row.id.removesuffix(".0")
    _normalize_columns(pool, roles, table.columns[len(roles.text) :][: len(roles.labels)])
    return pool


def _check_columns(table: Table, roles: Roles) -> None:
    """Raise InputError if a column is named twice, or is both a text and a label."""
    texts = table.columns[: len(roles.text)]
    if len(set(texts)) != len(texts):
        raise InputError(f"the --text columns need different names, not {', '.join(texts)}")
    at = len(texts)
    labels = table.positions[at : at + len(roles.labels)]
    for name, position in zip(table.columns[at:], labels, strict=False):
        if position in table.positions[:at]:
            raise InputError(
                f"{name} is both the label and a text, so prompts would hold the answer"
            )
    if len(set(labels)) != len(labels):
        raise InputError("--label names one column twice")
    raters = table.positions[len(table.positions) - len(roles.raters) :]
    if len(set(raters)) != len(raters):
        raise InputError("--raters names one column twice")


def _parse_row(cells: Sequence[str], roles: Roles) -> tuple[Row | None, int]:
    """Parse cells into a row (None if it has no text) and its number of ratings."""
    texts = cells[: len(roles.text)]
    rest = iter(cells[len(roles.text) :])
    if not (size := sum(map(len, texts))):
        return None, 0
    if size > MAX_ITEM_CHARS:
        raise ValueError(f"the text has {size:,} characters, over the limit of {MAX_ITEM_CHARS:,}")
    label, *further_labels = [sys.intern(next(rest)) for _ in roles.labels] or [""]
    id = "" if roles.id is None else next(rest)
    stratum = "" if roles.stratum is None else next(rest)
    if roles.id is not None and not id:
        raise ValueError("the id is empty: fill it in, or leave out --id")
    # Half a surrogate pair fails here, where the row is known.
    "".join([label, *further_labels, id, stratum]).encode()
    ratings = [label_key(rating) for rating in map(normalize_label, rest) if rating]
    if roles.raters:
        stratum = "contested" if len(set(ratings)) > 1 else "clear"
    stratum = sys.intern(stratum) if normalize_label(stratum) else ""
    return Row(msgspec.json.encode(texts), id, label, stratum, tuple(further_labels)), len(ratings)


def _normalize_columns(pool: Pool, roles: Roles, names: list[str]) -> None:
    """Normalize every row's labels and stratum in place."""
    mappings = [
        _normalize_column(pool, Counter(pool.label_cells(at)), "label", name, roles.separator)
        for at, name in enumerate(names)
    ]
    if mappings:
        first, *others = mappings
        for row in pool.rows:
            row.label = first.get(row.label, "")
            if others:
                pairs = zip(others, row.further_labels, strict=True)
                row.further_labels = tuple(labels.get(cell, "") for labels, cell in pairs)
    if roles.stratum is not None:
        cells = Counter(row.stratum for row in pool.rows)
        strata = _normalize_column(pool, cells, "stratum", roles.stratum)
        for row in pool.rows:
            row.stratum = strata.get(row.stratum, "")


def _normalize_column(
    pool: Pool, cells: Counter[str], part: str, column: str, separator: str | None = None
) -> dict[str, str]:
    """Map each distinct cell of a column to its label. A cell that has no label is left out.

    `cells` counts the rows that have each. `part` is "label" or "stratum", and only labels can be
    sets. The pool gets the notes and warnings, and the LabelColumn of a label column.
    """
    members = {}
    if part == "label":
        members = {cell: _split_cell(cell, separator) for cell in cells}
    is_set = any(len(parts) > 1 for parts in members.values())
    counts: Counter[str] = Counter()
    for cell, rows in cells.items():
        texts = members[cell] if is_set else [cell]
        counts.update(dict.fromkeys(filter(normalize_label, texts), rows))
    if not counts:
        raise InputError(f"the --{part} column {column} is empty in every row that has text")
    spellings = canonical_spellings(counts)
    if len(names := set(spellings.values())) > MAX_LABELS:
        raise InputError(
            f"the --{part} column {column} has {len(names):,} different values, over the limit "
            f"of {MAX_LABELS:,}: is it the right column?"
        )
    if part == "label":
        pool.columns.append(LabelColumn(column, sorted(names, key=natural_order), is_set))
    if is_set:
        note = f"Read {column} as sets of {counted(len(names), 'label')}"
        if empty := sum(rows for cell, rows in cells.items() if not members[cell]):
            note += f", which are empty in {counted(empty, 'row')}"
        pool.notes.append(f"{note}.")
    elif part == "label":
        pool.warnings += _compound_label_warnings(names, column)
    changes = [
        f"{text!r} as {spellings[text]!r} ({counted(count, 'row')})"
        for text, count in sorted(counts.items())
        if text != spellings[text]
    ]
    if changes:
        pool.notes.append(f"Merged {part} spellings: read {', '.join(changes)}.")
    pool.warnings += [
        f"{' and '.join(map(repr, group))} each count as a {part} of their own; "
        "if they are one, fix the source"
        for group in lookalikes(names)
    ]
    if not is_set:
        return spellings
    return {cell: set_text(spellings[text] for text in parts) for cell, parts in members.items()}


def _split_cell(cell: str, separator: str | None) -> list[str]:
    """Split a cell into the labels that it holds, as a list or between separators."""
    parts = parse_list(cell)
    if parts is None:
        parts = [*cell.split(separator)] if separator else [cell]
    members = []
    for text in filter(None, map(single_spaced, parts)):
        if len(parse_list(text) or ()) > 1:  # a member that is itself a list is kept as its text
            text = text.strip("[]")
        members.append(text)
    return members


def _compound_label_warnings(labels: set[str], column: str) -> list[str]:
    """Warn of labels that look like a record, or like several labels joined."""
    records = [label for label in labels if label.startswith("{") and ":" in label]
    if records:
        return [
            f"{column} holds records such as {one_line(min(records), 60)!r}, and each is one "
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
