"""The rows of a private queue that a tune has sent. At most 1,000 are stored with their text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from evalkit import files
from evalkit.data.items import Item, encode_items
from evalkit.data.panel import LoadedPanel, fields_by_id
from evalkit.errors import InputError
from evalkit.store.checksums import add_checksums, digest_of, name_of, read_checksums
from evalkit.store.manifest import ROWS_FOLDER
from evalkit.task.prompts import render_prompts
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant

MOST_WITH_TEXT = 1000


class StoredRow(Item, frozen=True, gc=False):
    """A row that was sent. One without `fields` has only the key of its prompt in a journal."""

    key: str | msgspec.UnsetType = msgspec.UNSET


def make_private(run: Path) -> None:
    """Close a run's folder to other users, and to git."""
    run.chmod(0o700)
    files.write_atomically(run / ".gitignore", b"*\n")


def add_rows(run: Path, rows: Sequence[StoredRow]) -> None:
    """Store further rows in a file of their own. Its checksum comes last, and makes it count."""
    (folder := run / ROWS_FOLDER).mkdir(exist_ok=True)
    path = folder / f"{len(list(folder.glob('*.jsonl'))) + 1:06}.jsonl"
    files.write_atomically(path, encode_items(rows))
    add_checksums(run, {path: digest_of(path)})


def read_rows(run: Path) -> list[StoredRow]:
    """Read the stored rows. Raises InputError if any were edited."""
    checksums = read_checksums(run)
    rows = []
    for path in sorted((run / ROWS_FOLDER).glob("*.jsonl")):
        if checksum := checksums.get(name_of(path)):
            if checksum != digest_of(path):
                raise InputError(f"{path} was edited after it was measured")
            rows += msgspec.json.Decoder(StoredRow).decode_lines(path.read_bytes())
    return rows


def with_rows(
    panel: LoadedPanel, variants: Mapping[str, TaskVariant], rows: Sequence[Item]
) -> tuple[LoadedPanel, dict[str, TaskVariant]]:
    """Return a panel and its variants with the rows after its own items."""
    if not rows:
        return panel, dict(variants)
    fields = fields_by_id([row for row in rows if row.fields])
    joined = {}
    for name, variant in variants.items():
        prompts = render_prompts(variant.task.template, fields, panel.folder) if fields else {}
        joined[name] = replace(variant, prompts=variant.prompts | prompts)
    return replace(panel, items=[*panel.items, *rows], variant=joined[DEFAULT_VARIANT]), joined
