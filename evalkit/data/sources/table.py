"""The types that all readers share: the columns wanted from a source, and the table returned."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from evalkit.data.sources.cells import cell_text
from evalkit.errors import InputError, suggest
from evalkit.task.label_text import label_key
from evalkit.text import one_line

NumberedRow = tuple[int, Sequence[object]]


@dataclass(frozen=True)
class Wanted:
    """The columns to read, by name or position. The first is a text column."""

    columns: list[str]
    label: str | None = None
    header: bool = True
    whole: bool = False  # each row's values are followed by the row itself, as it was stored

    @property
    def names(self) -> set[str]:
        """Return the normalized names of the columns that are not given by position."""
        return {name_key(column) for column in self.columns if not is_position(column)}


@dataclass
class Table:
    """The wanted columns of a source. Notes and warnings are complete once the rows are read."""

    name: str
    unit: str  # what a row's number counts, as the user would look it up: line, row or record
    columns: list[str] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    rows: Iterable[NumberedRow] = ()
    revision: str | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Where rows are wanted whole: the names of their cells, unless each is a mapping.
    header: list[str] | None = None
    arrow_schema: object = None  # of a source whose columns have types

    def place(self, number: int) -> str:
        """Return a row's location for a message, such as "reviews.csv, line 3"."""
        return f"{self.name}, {self.unit} {number}"

    def choose(self, names: Sequence[str], wanted: Wanted) -> list[int]:
        """Find the wanted columns among all of the source's, and return their positions."""
        positions = [position_of(column, names, self.name) for column in wanted.columns]
        self.positions = positions
        self.header = list(names) if wanted.whole else None
        self.columns = [
            cell_text(names[position]) or f"column_{position}" for position in positions
        ]
        for column, position in zip(wanted.columns, positions, strict=True):
            if is_position(column) and int(column) != position and int(column) < len(names):
                self.warnings.append(
                    f"{column!r} was taken as the name of the column at position {position}; "
                    "if the first row is data, add --no-header"
                )
        return positions

    def picked(self, cells: Sequence[object]) -> list[object]:
        """Return a row's wanted cells, followed by the whole row if that is wanted too."""
        values = [cells[position] for position in self.positions]
        return values if self.header is None else [*values, cells[: len(self.header)]]


def name_key(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or Unicode form."""
    return label_key(cell_text(name))


def is_position(column: str) -> bool:
    """Return whether a column is given as digits, which can be a position."""
    return column.isascii() and column.isdigit()


def position_of(wanted: str, names: Sequence[str], where: str, kind: str = "column") -> int:
    """Return the position of a column, sheet or split, or raise with the available names.

    An exact name wins over one in another case, and a name wins over a position.
    """
    key = name_key(wanted)
    matches = [position for position, name in enumerate(names) if name == wanted] or [
        position for position, name in enumerate(names) if name_key(name) == key
    ]
    if len(matches) > 1:
        raise InputError(
            f"{where} has {len(matches)} {kind}s named {wanted!r}, at positions "
            f"{', '.join(map(str, matches))}: give the position instead of the name"
        )
    if matches:
        return matches[0]
    if is_position(wanted) and int(wanted) < len(names):
        return int(wanted)
    known = [one_line(name, 40) or f"{position} (unnamed)" for position, name in enumerate(names)]
    listing = one_line(", ".join(known), 1000) or "none"
    hint = suggest(wanted, known)
    raise InputError(
        f"{where} has no {kind} {wanted!r}; its {kind}s are {listing}"
        + (f"; {hint}" if hint.endswith("?") else "")
    )
