"""Write or resume a run folder, so that whatever finished survives a crash."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import filelock
from msgspec.structs import replace

from evalkit import files
from evalkit.data.panel import LoadedPanel
from evalkit.errors import InputError
from evalkit.store import migrations
from evalkit.store.costs import SPENDING_FILE
from evalkit.store.facts import PassStart
from evalkit.store.manifest import (
    LOGS_FOLDER,
    MANIFEST_FILE,
    PANEL_FOLDER,
    PASSES_FOLDER,
    PREPARATION_FOLDER,
    SET_ASIDE_FOLDER,
    VARIANTS_FOLDER,
    BackendFacts,
    Manifest,
    StoredFinding,
)
from evalkit.store.passes import (
    LineWriter,
    Pass,
    PassWriter,
    add_checksums,
    digest_of,
    pass_files,
    read_pass,
    set_aside_unfinished,
)
from evalkit.store.race import Backend, Race
from evalkit.store.reader import StoredRun, make_private, read_run, write_variants
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant, Variant

# A backend's keys that may change on resuming. They only describe it or say how to reach it, and
# its identity is checked in any case.
_CHANGEABLE_KEYS = (
    "url",
    "proxy",
    "api_key_env",
    "start_timeout",
    "local",
    "weights",
    "price_per_hour",
    "price_per_million",
    "max_billed_tokens",
    "batch_discount",
)

_LOCK_FILE = ".lock"
_WRITTEN_BEFORE_MANIFEST = {
    _LOCK_FILE,
    ".gitignore",
    PANEL_FOLDER,
    VARIANTS_FOLDER,
    f".{MANIFEST_FILE}.partial",
}


def resumed_manifest(
    run: StoredRun, wanted: Manifest, variants: Mapping[str, Variant], race: Race
) -> Manifest:
    """Return the run's manifest updated to the wanted race, or raise if it cannot be resumed.

    `race` is the race of `wanted` with its secrets unmasked.
    """
    stored = run.manifest
    measured = {
        finished_pass.start.condition.backend
        for finished_pass in run.without_recordings().passes
        if not finished_pass.end.server_away
    }
    if (stored.tune and stored.tune.aim) != (wanted.tune and wanted.tune.aim):
        cause = "it was begun with another verb, --keep, --tolerance or --max-p95"
    elif (stored.tune and stored.tune.queue_digest) != (wanted.tune and wanted.tune.queue_digest):
        cause = "the queue's rows have changed"
    elif (stored.used and stored.used.condition) != (wanted.used and wanted.used.condition):
        cause = "it was begun with another --use"
    elif stored.items_digest != wanted.items_digest:
        cause = "the panel's items have changed"
    elif stored.recordings != wanted.recordings:
        cause = "the --answers have changed"
    elif variant := _changed_variant(run.variants, variants):
        whose = "the panel" if variant == DEFAULT_VARIANT else f"the variant {variant}"
        cause = f"{whose}'s task or schema has changed"
    elif changed := list(_blocking_changes(stored, wanted, measured, race)):
        cause = f"the race has changed ({', '.join(changed)})"
    else:
        return _updated_manifest(stored, wanted, measured)
    raise InputError(f"cannot resume {run.folder}: {cause}")


def _changed_variant(before: Mapping[str, Variant], after: Mapping[str, Variant]) -> str | None:
    """Return the name of the first variant whose task or schema has changed, or None."""
    for name, old in before.items():
        new = after.get(name)
        if (
            isinstance(old, TaskVariant)
            and isinstance(new, TaskVariant)
            and not old.has_same_requests(new)
        ):
            return name
    return None


def _blocking_changes(
    stored: Manifest, wanted: Manifest, measured: set[str], race: Race
) -> Iterator[str]:
    """Yield the name of each change to the race that rules out resuming."""
    old = stored.race
    new = wanted.race
    for key in old.__struct_fields__:
        if key not in ("panel", "backends") and getattr(old, key) != getattr(new, key):
            yield key
            return
    if list(old.backends) != list(new.backends):
        yield "the list of backends"
        return
    for name in measured:
        before = old.backends[name]
        after = new.backends[name]
        if (len(before.urls), before.managed) != (len(after.urls), after.managed):
            yield f"url of {name}"
    if stored.race_fingerprint:
        comparable = {
            name: _undo_allowed_changes(backend, old.backends[name])
            for name, backend in race.backends.items()
        }
        fingerprint = migrations.v1_race_fingerprint(replace(race, backends=comparable))
        if fingerprint != stored.race_fingerprint:
            yield "backends"
        return
    for name in sorted(measured):
        before = old.backends[name]
        after = _undo_allowed_changes(new.backends[name], old.backends[name])
        for key in before.__struct_fields__:
            if getattr(before, key) != getattr(after, key):
                yield f"{key} of {name}"
        if stored.withheld_digests.get(name) != wanted.withheld_digests.get(name):
            yield f"a masked header or variable of {name}"


def _undo_allowed_changes(backend: Backend, before: Backend) -> Backend:
    """Return the backend with the keys that may change set back to their earlier values."""
    return replace(backend, **{key: getattr(before, key) for key in _CHANGEABLE_KEYS})


def _updated_manifest(stored: Manifest, wanted: Manifest, measured: set[str]) -> Manifest:
    """Apply the allowed changes to the manifest. A changed, unmeasured backend starts afresh."""
    backends = dict(stored.backends)
    for name, facts in stored.backends.items():
        before = stored.race.backends[name]
        after = wanted.race.backends[name]
        query = wanted.query_digests.get(name)
        if name not in measured and before != after:
            backends[name] = BackendFacts()
        elif before.url != after.url or stored.query_digests.get(name, query) != query:
            message = "its address changed when the run was resumed, so it may be another machine"
            moved = StoredFinding(code="not_like_for_like", message=message)
            backends[name] = replace(facts, problems=list(dict.fromkeys([*facts.problems, moved])))
    return replace(
        stored,
        race=replace(wanted.race, panel=stored.race.panel),
        withheld_digests=wanted.withheld_digests,
        query_digests=wanted.query_digests,
        race_fingerprint=None,
        conditions=[
            condition for condition in stored.conditions if backends[condition.backend].ready
        ],
        backends=backends,
    )


class RunWriter:
    """The writer of a run folder's manifest, passes and preparation requests."""

    def __init__(self, run: StoredRun) -> None:
        """Continue from `run`, which is what the folder holds so far."""
        self.folder = run.folder
        self.variants = run.variants
        self.finished = [stored.start for stored in run.passes if not stored.end.server_away]
        self._backends = list(run.manifest.backends)
        earlier = [*pass_files(run.folder), *(run.folder / SET_ASIDE_FOLDER).glob("[0-9]*")]
        numbers = (int(re.split(r"\D", path.name)[0]) for path in earlier)
        self._last_number = max(numbers, default=0)

    def save(self, manifest: Manifest) -> None:
        """Write the manifest."""
        files.write_stamped(self.folder / MANIFEST_FILE, "run", manifest)

    def log_path(self, backend: str) -> Path:
        """Return the path of a backend's server log."""
        return self.folder / LOGS_FOLDER / f"{self._file_stem(backend)}.log"

    @contextmanager
    def preparation(self, backend: str) -> Iterator[LineWriter]:
        """Open a new file for a backend's requests outside its passes."""
        folder = self.folder / PREPARATION_FOLDER
        stem = self._file_stem(backend)
        attempt = len(list(folder.glob(f"{stem}-*.jsonl"))) + 1
        with closing(LineWriter(folder / f"{stem}-{attempt}.jsonl", "ab")) as lines:
            lines.add(files.stamp("preparation") | {"type": "start", "backend": backend})
            yield lines

    @contextmanager
    def new_pass(self, start: PassStart) -> Iterator[PassWriter]:
        """Open the file of the next pass."""
        self._last_number += 1
        backend = _slug(start.condition.backend)
        load = start.condition.load
        name = f"{self._last_number:06}-{backend}-{_slug(load.short)}-r{start.round}.jsonl"
        with closing(LineWriter(self.folder / PASSES_FOLDER / name, "xb")) as lines:
            yield PassWriter(lines, start)

    def last_pass(self) -> Pass:
        """Read back the latest pass."""
        path = pass_files(self.folder)[-1]
        return read_pass(path.read_bytes().rstrip(), path)

    def set_aside_last_pass(self) -> None:
        """Set the latest pass aside if it was cut short or lost its server."""
        set_aside_unfinished(self.folder, pass_files(self.folder)[-1:])

    def discard(self) -> None:
        """Delete the files of a new run that has no passes, so that its name can be reused."""
        for name in (PANEL_FOLDER, VARIANTS_FOLDER, PREPARATION_FOLDER):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / SPENDING_FILE).unlink(missing_ok=True)
        (self.folder / MANIFEST_FILE).unlink()

    def _file_stem(self, backend: str) -> str:
        """Return the part of a file name that identifies a backend: its number and its name."""
        return f"{self._backends.index(backend) + 1}-{_slug(backend)}"


@contextmanager
def open_run(
    folder: Path,
    manifest: Manifest,
    panel: LoadedPanel | None,
    variants: Mapping[str, Variant],
    *,
    race: Race,
    resume: bool,
) -> Iterator[tuple[RunWriter, Manifest]]:
    """Lock a run folder, create or resume its run, and yield its writer and manifest.

    A resumed run keeps its own manifest and prompts. `race` has its secrets, and is never stored.
    """
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    half_made = _LOCK_FILE in names and names <= _WRITTEN_BEFORE_MANIFEST
    if names and MANIFEST_FILE not in names and not half_made:
        raise InputError(f"{folder} already holds other files: name a new folder with -o")
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        if not (folder / MANIFEST_FILE).exists():
            run = StoredRun(folder, manifest, panel, variants, [])
            if run.has_private_rows:
                make_private(folder)
            if panel:
                panel.copy_to(folder / PANEL_FOLDER)
        elif resume:
            run = read_run(folder)
            manifest = resumed_manifest(run, manifest, variants, race)
            set_aside_unfinished(folder, pass_files(folder))
            add_checksums(folder, {path: digest_of(path) for path in pass_files(folder)})
            manifest = replace(manifest, resumed=True, sealed=True)
        else:
            raise InputError(
                f"{folder} already holds a run: name a new folder with -o, or add --resume"
            )
        if not manifest.variants:
            tasks = [
                variant for variant in run.variants.values() if isinstance(variant, TaskVariant)
            ]
            manifest = replace(manifest, variants=write_variants(folder, tasks))
        writer = RunWriter(run)
        del run  # its passes would stay in memory while new ones are timed
        writer.save(manifest)
        yield writer, manifest


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a run folder's lock, and remove the folder afterwards if nothing was written."""
    lock = filelock.FileLock(folder / _LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another evalkit is writing to {folder}") from None
    try:
        yield
    finally:
        lock.release()
        if {path.name for path in folder.iterdir()} <= {_LOCK_FILE}:
            with suppress(OSError):
                (folder / _LOCK_FILE).unlink(missing_ok=True)
                folder.rmdir()


def _slug(name: str) -> str:
    """Return a name shortened, and made safe to use in a file name."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:40]
