"""Reading a run folder. A run is data: nothing in it is executed or contacted."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from evalkit import files
from evalkit.data.items import read_items
from evalkit.data.panel import LoadedPanel, read_task_and_schema
from evalkit.errors import InputError
from evalkit.store import migrations
from evalkit.store.checksums import CHECKSUMS_FILE, digest_of, name_of, read_checksums
from evalkit.store.manifest import MANIFEST_FILE, PANEL_FOLDER, BackendFacts, Manifest
from evalkit.store.passes import Pass, finished_passes
from evalkit.store.queries import without_query_values
from evalkit.store.rows import read_rows, with_rows
from evalkit.store.variants import read_variants
from evalkit.task.decode import decode_variants
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant, Variant


@dataclass(frozen=True)
class StoredRun:
    """The contents of a run folder."""

    folder: Path
    manifest: Manifest
    panel: LoadedPanel | None  # a decode run has none
    variants: Mapping[str, Variant]
    passes: list[Pass]  # the finished ones, in the order they were measured

    @property
    def name(self) -> str:
        """The name of the run's folder."""
        return self.folder.resolve().name

    @property
    def has_private_rows(self) -> bool:
        """Whether it sent rows of a user's queue. No report quotes those, or answers to them."""
        is_from_a_queue = self.panel and self.panel.origin.tuned_on == "queue"
        return bool(is_from_a_queue or (self.manifest.tune and self.manifest.tune.queue_rows))

    @cached_property
    def private_ids(self) -> frozenset[str]:
        """The ids of the items that are rows of a user's queue."""
        panel = self.panel
        tune = self.manifest.tune
        if not panel or not self.has_private_rows:
            return frozenset()
        has_a_public_panel = tune and tune.keeps_rows_apart and panel.origin.tuned_on != "queue"
        own_items = panel.origin.items if has_a_public_panel else 0
        return frozenset(item.id for item in panel.items[own_items:])

    @property
    def rows_with_text(self) -> int:
        """How many of a queue's rows it holds the text of."""
        items = self.panel.items if self.panel else []
        return sum(bool(item.fields) for item in items if item.id in self.private_ids)

    @cached_property
    def public_texts(self) -> dict[str, str]:
        """The text of each item that a report may quote, by its id."""
        items = self.panel.items if self.panel else []
        return {item.id: item.text for item in items if item.id not in self.private_ids}


def read_manifest(folder: Path) -> Manifest:
    """Read and validate a run's manifest, migrating it from an earlier format if needed."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        cause = f"has no {MANIFEST_FILE}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} is not a run: it {cause}")
    data = files.read_json(path)
    if files.version_of(data, "run", path) == 1:
        try:
            data = migrations.manifest(data)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
    manifest = files.parse(data, Manifest, path)
    if list(manifest.backends) != list(manifest.race.backends):
        raise InputError(f"{path} is damaged: its backends are not those of its race")
    return _without_query_values(manifest)


def _without_query_values(manifest: Manifest) -> Manifest:
    """Mask what earlier releases stored in the clear, so that no report repeats it."""
    data = msgspec.to_builtins(manifest)
    data["race"]["backends"] = without_query_values(data["race"]["backends"])
    for backend in data["backends"].values():
        for setup in backend["setups"].values():
            if request := setup.get("request"):
                request["url"] = without_query_values(request["url"])
    return msgspec.convert(data, Manifest)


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
        panel, variants = with_rows(*_read_panel_and_variants(folder, manifest), read_rows(folder))
        manifest = migrations.with_a_tunes_later_facts(manifest, panel)
    for condition in manifest.conditions:
        known = manifest.backends.get(condition.backend, BackendFacts()).setups
        if condition.variant not in variants or condition.variant not in known:
            raise InputError(f"{folder / MANIFEST_FILE} is damaged: {condition} is not of its race")
    return StoredRun(folder, manifest, panel, variants, _read_passes(folder, manifest, panel))


def _read_panel_and_variants(
    folder: Path, manifest: Manifest
) -> tuple[LoadedPanel, dict[str, TaskVariant]]:
    items, origin = read_items(folder / PANEL_FOLDER)
    if origin.digest != manifest.items_digest:
        raise InputError(f"the items in {folder} are not the ones that it measured")
    variants = read_variants(folder, manifest.variants) or {
        DEFAULT_VARIANT: migrations.variant(folder, manifest)
    }
    default = variants.get(DEFAULT_VARIANT)
    task, schema = read_task_and_schema(folder / PANEL_FOLDER, foreign=True)
    if default is None or not default.has_task_and_schema(task, schema):
        raise InputError(f"the task or schema in {folder} was edited after it was measured")
    return LoadedPanel(folder / PANEL_FOLDER, items, origin, default), variants


def _read_passes(folder: Path, manifest: Manifest, panel: LoadedPanel | None) -> list[Pass]:
    """Read a run's finished passes. Raise InputError if one is foreign, damaged or edited."""
    ids = {item.id for item in panel.items} if panel else set()
    conditions = set(manifest.conditions)
    seen = set()
    passes = []
    checksums = read_checksums(folder)
    for path, finished in finished_passes(folder):
        condition = finished.start.condition
        number = finished.start.round
        key = condition, finished.start.stage, number
        in_range = finished.start.stage if manifest.tune else 1 <= number <= manifest.race.repeats
        if (
            condition not in conditions
            or not in_range
            or (key in seen and not finished.end.server_away)
        ):
            raise InputError(f"{path} does not belong to this run, or is a copy of another pass")
        held = [item for response in finished.scored for item in response.items]
        wanted = ids.intersection(held) if manifest.tune else ids
        if ids and (not held or len(held) != len(wanted) or wanted != set(held)):
            raise InputError(f"{path} is damaged: it does not hold each item once")
        if manifest.sealed and checksums.get(name_of(path)) != digest_of(path):
            raise InputError(f"{path} was edited or added after the run: see {CHECKSUMS_FILE}")
        if not finished.end.server_away:  # such a pass may have been redone
            seen.add(key)
        passes.append(finished)
    return passes
