"""Read and check a run folder, and store its variants and rows.

A run is data: nothing in it is executed.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from evalkit import files
from evalkit.data.panel import (
    Item,
    LoadedPanel,
    encode_items,
    fields_by_id,
    read_items,
    read_task_and_schema,
)
from evalkit.errors import InputError
from evalkit.store import migrations
from evalkit.store.manifest import (
    MANIFEST_FILE,
    PANEL_FOLDER,
    ROWS_FOLDER,
    VARIANTS_FOLDER,
    BackendFacts,
    Manifest,
)
from evalkit.store.passes import (
    CHECKSUMS_FILE,
    Pass,
    add_checksums,
    checksum_name,
    digest_of,
    finished_passes,
    read_checksums,
)
from evalkit.store.race import Condition
from evalkit.task.decode import decode_variants
from evalkit.task.schema import Schema
from evalkit.task.task import Example, Task, render_prompts
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant, Variant

MAX_ROWS_WITH_TEXT = 1000  # rows of a queue whose text a run stores


class StoredRow(Item, frozen=True, gc=False):
    """A queue's row that was sent. Without `fields`, it has only its prompt's journal key."""

    key: str | msgspec.UnsetType = msgspec.UNSET


def make_private(run: Path) -> None:
    """Make a run's folder readable only by its owner, and have git ignore it."""
    run.chmod(0o700)
    files.write_atomically(run / ".gitignore", b"*\n")


def add_rows(run: Path, rows: Sequence[StoredRow]) -> None:
    """Store more rows in a new file. Readers ignore the file until its checksum is written."""
    folder = run / ROWS_FOLDER
    folder.mkdir(exist_ok=True)
    path = folder / f"{len(list(folder.glob('*.jsonl'))) + 1:06}.jsonl"
    files.write_atomically(path, encode_items(rows))
    add_checksums(run, {path: digest_of(path)})


def read_rows(run: Path) -> list[StoredRow]:
    """Read the stored rows. Raises InputError if any were edited."""
    checksums = read_checksums(run)
    rows = []
    for path in sorted((run / ROWS_FOLDER).glob("*.jsonl")):
        if checksum := checksums.get(checksum_name(path)):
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


class _StoredVariant(msgspec.Struct):
    """The content of a variant's file."""

    name: str
    task: Task
    schema: Any
    prompts: dict[str, str]
    examples: list[Example] = []


def _variant_path(run: Path, position: int) -> Path:
    return run / VARIANTS_FOLDER / f"{position + 1}.json"


def write_variants(run: Path, variants: list[TaskVariant]) -> dict[str, str]:
    """Write a file for each variant, and return the files' SHA-256 digests by variant name."""
    digests = {}
    for position, variant in enumerate(variants):
        path = _variant_path(run, position)
        path.parent.mkdir(exist_ok=True)
        stored = _StoredVariant(
            variant.name, variant.task, variant.schema.document, variant.prompts, variant.examples
        )
        digests[variant.name] = _write_json_with_digest(
            path, files.stamp("variant") | msgspec.to_builtins(stored)
        )
    return digests


def _write_json_with_digest(path: Path, document: object) -> str:
    """Write JSON and return its SHA-256. It is streamed, to keep the timed process small."""
    digest = hashlib.sha256()
    with files.writing_atomically(path) as file:
        for piece in json.JSONEncoder(ensure_ascii=False, indent=2).iterencode(document):
            content = piece.encode()
            file.write(content)
            digest.update(content)
    return digest.hexdigest()


def read_variants(run: Path, digests: dict[str, str]) -> dict[str, TaskVariant]:
    """Read a run's variants by name, and refuse any whose digest has changed."""
    variants = {}
    for position, (name, digest) in enumerate(digests.items()):
        path = _variant_path(run, position)
        if _text_digest(path) != digest:
            raise InputError(f"{path} was edited after it was measured")
        stored = files.read_stamped(path, "variant", _StoredVariant)
        schema = Schema(stored.schema, path)
        variants[name] = TaskVariant(name, stored.task, schema, stored.prompts, stored.examples)
    return variants


def _text_digest(path: Path) -> str:
    """Return the SHA-256 of a file read as text, so that Windows line ends do not change it."""
    return hashlib.sha256(files.read_text(path).encode()).hexdigest()


@dataclass(frozen=True)
class StoredRun:
    """The contents of a run folder."""

    folder: Path
    manifest: Manifest
    panel: LoadedPanel | None  # a decode run has none
    variants: Mapping[str, Variant]
    passes: list[Pass]  # the finished ones, in the order they were measured
    shows_text: bool = False  # the user has asked for a report that quotes the queue's rows

    @property
    def name(self) -> str:
        """The name of the run's folder."""
        return self.folder.resolve().name

    def without_recordings(self) -> "StoredRun":
        """Return the run with only what it measured itself."""
        live = [stored for stored in self.passes if not stored.start.condition.is_recorded]
        manifest = msgspec.structs.replace(self.manifest, recordings={})
        return replace(self, manifest=manifest, passes=live)

    @property
    def _items(self) -> Sequence[Item]:
        return self.panel.items if self.panel else []

    @property
    def has_private_rows(self) -> bool:
        """Whether it sent rows of a user's queue. No report quotes them or their answers."""
        is_from_a_queue = self.panel and self.panel.origin.tuned_on == "queue"
        return bool(is_from_a_queue or (self.manifest.tune and self.manifest.tune.queue_rows))

    @cached_property
    def private_ids(self) -> frozenset[str]:
        """The ids of the items that are rows of a user's queue."""
        panel = self.panel
        tune = self.manifest.tune
        if not panel or not self.has_private_rows:
            return frozenset()
        items = panel.items
        if tune and tune.keeps_rows_apart and panel.origin.tuned_on != "queue":
            items = items[panel.origin.items :]  # the panel's own items are public
        return frozenset(item.id for item in items)

    @property
    def rows_with_text(self) -> int:
        """How many of a queue's rows are stored with their text."""
        return sum(bool(item.fields) for item in self._items if item.id in self.private_ids)

    @cached_property
    def public_texts(self) -> dict[str, str]:
        """The text of each item that a report may quote, by its id."""
        hidden = () if self.shows_text else self.private_ids
        return {item.id: item.text for item in self._items if item.fields and item.id not in hidden}


def read_manifest(folder: Path) -> Manifest:
    """Read and validate a run's manifest, migrating it from an earlier format if needed."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        cause = f"has no {MANIFEST_FILE}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} is not a run: it {cause}")
    data = migrations.migrate_manifest(files.read_json(path), path)
    manifest = files.parse(data, Manifest, path)
    if list(manifest.backends) != list(manifest.race.backends):
        raise InputError(f"{path} is damaged: its backends are not those of its race")
    return migrations.mask_stored_query_values(manifest)


def read_run(folder: Path) -> StoredRun:
    """Read a run folder. Raises InputError if it is damaged or was edited."""
    manifest = read_manifest(folder)
    variants: Mapping[str, Variant]
    if manifest.items_digest is None:
        race = manifest.race
        panel = None
        variants = {
            variant.name: variant for variant in decode_variants(race.prompt_tokens, race.seed)
        }
    else:
        panel, tasks = _read_panel_and_variants(folder, manifest)
        panel, variants = with_rows(panel, tasks, read_rows(folder))
        manifest = migrations.migrate_v2_tune(manifest, panel)
    for condition in manifest.conditions:
        known = manifest.backends.get(condition.backend, BackendFacts()).setups
        if condition.variant not in variants or condition.variant not in known:
            raise InputError(f"{folder / MANIFEST_FILE} is damaged: {condition} is not of its race")
    return StoredRun(folder, manifest, panel, variants, _read_passes(folder, manifest, panel))


def _read_panel_and_variants(
    folder: Path, manifest: Manifest
) -> tuple[LoadedPanel, dict[str, TaskVariant]]:
    """Read a run's panel and variants. Raise InputError if they differ from those measured."""
    items, origin = read_items(folder / PANEL_FOLDER)
    if origin.digest != manifest.items_digest:
        raise InputError(f"the items in {folder} are not the ones that it measured")
    variants = read_variants(folder, manifest.variants) or {
        DEFAULT_VARIANT: migrations.render_v1_variant(folder, manifest)
    }
    default = variants.get(DEFAULT_VARIANT)
    task, schema = read_task_and_schema(folder / PANEL_FOLDER, foreign=True)
    if default is None or not default.has_task_and_schema(task, schema):
        raise InputError(f"the task or schema in {folder} was edited after it was measured")
    return LoadedPanel(folder / PANEL_FOLDER, items, origin, default), variants


def _read_passes(folder: Path, manifest: Manifest, panel: LoadedPanel | None) -> list[Pass]:
    """Read a run's finished passes. Raise InputError if one is foreign, damaged or edited."""
    ids = {item.id for item in panel.items} if panel else set()
    conditions = {*manifest.conditions, *map(Condition.recorded, manifest.recordings)}
    seen = set()
    passes = []
    checksums = read_checksums(folder)
    for path, finished in finished_passes(folder):
        start = finished.start
        key = start.condition, start.stage, start.round
        if manifest.tune:
            is_planned = bool(start.stage)
        else:
            is_planned = 1 <= start.round <= manifest.repeats_of(start.condition.backend)
        is_copy = key in seen and not finished.end.server_away
        if start.condition not in conditions or not is_planned or is_copy:
            raise InputError(f"{path} does not belong to this run, or is a copy of another pass")
        held = [item for response in finished.scored for item in response.items]
        may_have_some = manifest.tune or start.condition.is_recorded
        wanted = ids.intersection(held) if may_have_some else ids
        if ids and (not held or len(held) != len(wanted) or wanted != set(held)):
            raise InputError(f"{path} is damaged: it does not hold each item once")
        if manifest.sealed and checksums.get(checksum_name(path)) != digest_of(path):
            raise InputError(f"{path} was edited or added after the run: see {CHECKSUMS_FILE}")
        if not finished.end.server_away:  # such a pass may have been redone
            seen.add(key)
        passes.append(finished)
    return passes
