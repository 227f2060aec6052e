"""Writing a run folder, so that whatever finished survives a crash or a full disk."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import msgspec

from evalkit import files
from evalkit.errors import InputError
from evalkit.panel.panel import LoadedPanel
from evalkit.record.facts import ClientFacts, PassEnd, PassStart, Response, Sample
from evalkit.record.manifest import (
    LOGS_FOLDER,
    MANIFEST_FILE,
    PANEL_FOLDER,
    PASSES_FOLDER,
    Manifest,
)
from evalkit.record.reader import finished_passes, read_manifest

_LOCK_FILE = ".lock"
_BEFORE_THE_MANIFEST = {_LOCK_FILE, PANEL_FOLDER, f".{MANIFEST_FILE}.partial"}


class PassWriter:
    def __init__(self, path: Path, start: PassStart) -> None:
        self._file = path.open("xb")
        self._encode = msgspec.json.Encoder().encode
        self._responses = 0
        self._write(files.stamp("pass") | msgspec.to_builtins(start))

    def add_response(self, response: Response) -> None:
        self._responses += 1
        self._write(response)

    def add_sample(self, sample: Sample) -> None:
        self._write(sample)

    def finish(self, clients: list[ClientFacts], counters: dict[str, float]) -> None:
        os.fsync(self._file.fileno())  # the end line must not reach the disk before the rest
        self._write(PassEnd(responses=self._responses, clients=clients, counters=counters))
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _write(self, line: object) -> None:
        self._file.write(self._encode(line) + b"\n")
        self._file.flush()


class RunWriter:
    def __init__(self, folder: Path, manifest: Manifest, *, resumed: bool) -> None:
        self.folder = folder
        self.manifest = manifest
        self.resumed = resumed
        self.finished: list[PassStart] = []
        kept = set()
        for path, finished in finished_passes(folder):
            self.finished.append(finished.start)
            kept.add(path)
        for path in set((folder / PASSES_FOLDER).glob("[0-9]*.jsonl")) - kept:
            path.unlink()
        self._last_number = max((int(path.name.partition("-")[0]) for path in kept), default=0)

    def save(self) -> None:
        files.write_stamped(self.folder / MANIFEST_FILE, "run", self.manifest)

    def log_path(self, backend: str) -> Path:
        number = list(self.manifest.servers).index(backend) + 1
        return self.folder / LOGS_FOLDER / f"{number}-{_slug(backend)}.log"

    @contextmanager
    def new_pass(self, start: PassStart) -> Iterator[PassWriter]:
        self._last_number += 1
        name = f"{self._last_number:06}-{_slug(start.backend)}-c{start.concurrency}-r{start.round}"
        (self.folder / PASSES_FOLDER).mkdir(exist_ok=True)
        writer = PassWriter(self.folder / PASSES_FOLDER / f"{name}.jsonl", start)
        try:
            yield writer
        finally:
            writer.close()
        self.finished.append(start)

    def discard(self) -> None:
        """Take back a new run that holds nothing, so that its name can be used again."""
        shutil.rmtree(self.folder / PANEL_FOLDER, ignore_errors=True)
        (self.folder / MANIFEST_FILE).unlink()


@contextmanager
def open_run(
    folder: Path, manifest: Manifest, panel: LoadedPanel | None, *, resume: bool
) -> Iterator[RunWriter]:
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    half_made = _LOCK_FILE in names and names <= _BEFORE_THE_MANIFEST
    if names and MANIFEST_FILE not in names and not half_made:
        raise InputError(f"{folder} already holds other files: name a new folder with -o")
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        resumed = (folder / MANIFEST_FILE).exists()
        if resumed and not resume:
            raise InputError(
                f"{folder} already holds a run: name a new folder with -o, or add --resume"
            )
        if resumed:
            manifest = _same_race(folder, manifest)
        elif panel:
            panel.copy_to(folder / PANEL_FOLDER)
        writer = RunWriter(folder, manifest, resumed=resumed)
        writer.save()
        yield writer


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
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


def _same_race(folder: Path, wanted: Manifest) -> Manifest:
    stored = read_manifest(folder)
    changed = [
        key
        for key in stored.race.__struct_fields__
        if key != "panel" and getattr(stored.race, key) != getattr(wanted.race, key)
    ]
    if stored.items_digest != wanted.items_digest:
        cause = "the panel's items have changed"
    elif stored.task_key != wanted.task_key:
        cause = "the panel's task or schema has changed"
    elif stored.race_fingerprint != wanted.race_fingerprint:
        cause = f"the race has changed ({', '.join(changed) or 'backends'})"
    else:
        stored.resumed = True
        return stored
    raise InputError(f"cannot resume {folder}: {cause}")


def _slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:40]
