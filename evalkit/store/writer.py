"""Writing a run folder, so that whatever finished survives a crash or a full disk."""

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
from evalkit.store.checksums import add_checksums, digest_of
from evalkit.store.facts import PassStart
from evalkit.store.manifest import (
    LOGS_FOLDER,
    MANIFEST_FILE,
    PANEL_FOLDER,
    PASSES_FOLDER,
    PREPARATION_FOLDER,
    SET_ASIDE_FOLDER,
    VARIANTS_FOLDER,
    Manifest,
)
from evalkit.store.passes import (
    LineWriter,
    Pass,
    PassWriter,
    pass_files,
    read_pass,
    set_aside_unfinished,
)
from evalkit.store.race import Race
from evalkit.store.reader import StoredRun, read_run
from evalkit.store.resuming import resumed_manifest
from evalkit.store.rows import make_private
from evalkit.store.spending import SPENDING_FILE
from evalkit.store.variants import write_variants
from evalkit.task.variant import TaskVariant, Variant

_LOCK_FILE = ".lock"
_BEFORE_THE_MANIFEST = {
    _LOCK_FILE,
    ".gitignore",
    PANEL_FOLDER,
    VARIANTS_FOLDER,
    f".{MANIFEST_FILE}.partial",
}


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
        return self.folder / LOGS_FOLDER / f"{self._stem(backend)}.log"

    @contextmanager
    def preparation(self, backend: str) -> Iterator[LineWriter]:
        """Open a new file for a backend's requests outside its passes."""
        folder = self.folder / PREPARATION_FOLDER
        stem = self._stem(backend)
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
        """Set the latest pass aside if it was cut short or met no server."""
        set_aside_unfinished(self.folder, pass_files(self.folder)[-1:])

    def discard(self) -> None:
        """Take back a new run that holds nothing, so that its name can be used again."""
        for name in (PANEL_FOLDER, VARIANTS_FOLDER, PREPARATION_FOLDER):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / SPENDING_FILE).unlink(missing_ok=True)
        (self.folder / MANIFEST_FILE).unlink()

    def _stem(self, backend: str) -> str:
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
    half_made = _LOCK_FILE in names and names <= _BEFORE_THE_MANIFEST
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
