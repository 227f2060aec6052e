"""The frozen part of a panel: its items, and the record of how they were drawn."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from evalkit import files
from evalkit.errors import InputError

ITEMS_FILE = "items.jsonl"
ORIGIN_FILE = "panel.json"


class Item(msgspec.Struct, frozen=True, gc=False):
    """One frozen example: its text fields, and its reference label and stratum if it has them."""

    id: str
    fields: dict[str, str]
    label: str | None = None
    stratum: str | None = None
    # The references of further label columns, by column. Left out where there are none.
    labels: dict[str, str] | msgspec.UnsetType = msgspec.UNSET

    @property
    def text(self) -> str:
        """Return all fields as one text for display, each under its name if there are several."""
        if len(self.fields) == 1:
            return next(iter(self.fields.values()))
        return "\n".join(f"{name}: {text}" for name, text in self.fields.items())


class Cell(msgspec.Struct, frozen=True):
    """The number of source rows that have one combination of label and stratum."""

    label: str | None
    stratum: str | None
    rows: int


class LabelColumn(msgspec.Struct, frozen=True):
    """A label column of the source, with the labels that occur in it."""

    name: str
    labels: list[str]  # all that the source has; of a set, its members
    is_set: bool = False


class Origin(msgspec.Struct, kw_only=True):
    """The record of how a panel's items were drawn, as stored in panel.json."""

    digest: str  # SHA-256 of the items file
    source: str  # a name without its folder: panels get published
    revision: str | None = None
    credit: str | None = None
    seed: int
    sampling: str  # balanced, proportional or all
    items: int
    labels: dict[str, int]
    strata: dict[str, int]
    skipped: dict[str, int]
    source_cells: list[Cell]  # the source's mix of labels, used to weight a queue's forecast
    columns: list[LabelColumn] = []  # where there are several, or a set
    # Where the items are rows of a tune, in the order of its packs: what they were drawn from.
    tuned_on: Literal["queue", "panel"] | msgspec.UnsetType = msgspec.UNSET

    @property
    def has_sets(self) -> bool:
        """Return whether the first label column holds sets, which sampling does not group by."""
        return bool(self.columns) and self.columns[0].is_set

    def cell_of(self, item: Item) -> tuple[str | None, str | None]:
        """Return the label and stratum of the source cell that the item was drawn from."""
        return None if self.has_sets else item.label, item.stratum


def encode_items(items: Sequence[Item]) -> bytes:
    """Encode the items as JSON Lines."""
    return msgspec.json.Encoder().encode_lines(items)


def items_digest(items: Sequence[Item]) -> str:
    """Return the SHA-256 digest of the items as they are written to a file."""
    return hashlib.sha256(encode_items(items)).hexdigest()


def write_items(folder: Path, items: Sequence[Item], origin: Origin) -> None:
    """Write the items and their origin into a panel's folder."""
    folder.mkdir(parents=True, exist_ok=True)
    files.write_atomically(folder / ITEMS_FILE, encode_items(items))
    files.write_stamped(folder / ORIGIN_FILE, "panel", origin)


def copy_items(source: Path, folder: Path, origin: Origin) -> None:
    """Verify a panel's items and copy them, with their origin, into another folder.

    The items are not encoded again, which could change their bytes and break their digest.
    """
    folder.mkdir(parents=True, exist_ok=True)
    files.write_atomically(folder / ITEMS_FILE, _verified(source / ITEMS_FILE, origin))
    files.write_atomically(folder / ORIGIN_FILE, (source / ORIGIN_FILE).read_bytes())


def _verified(path: Path, origin: Origin) -> bytes:
    """Return the content of an items file, after checking it against the origin's digest."""
    # Read as text, so that a checkout with Windows line ends keeps its digest.
    content = files.read_text(path).encode()
    if hashlib.sha256(content).hexdigest() != origin.digest:
        raise InputError(
            f"{path} was edited after it was frozen (its digest no longer matches {ORIGIN_FILE}): "
            "restore it, or change the source and freeze again"
        )
    return content


def read_items(folder: Path) -> tuple[list[Item], Origin]:
    """Read a panel's items and origin, checking the digest and that the ids are unique."""
    path = folder / ORIGIN_FILE
    origin = files.read_stamped(path, "panel", Origin)
    path = folder / ITEMS_FILE
    content = _verified(path, origin)
    try:
        items = msgspec.json.Decoder(Item).decode_lines(content)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: {error}") from None
    if not items or len({item.id for item in items}) != len(items):
        raise InputError(f"{path} must hold at least one item, each with an id of its own")
    return items, origin
