"""Reading a run folder. A run is data: nothing in it is executed or contacted."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from evalkit import files
from evalkit.errors import InputError
from evalkit.panel.panel import LoadedPanel, read_panel
from evalkit.record.facts import Line, PassEnd, PassStart, Response, Sample
from evalkit.record.manifest import MANIFEST_FILE, PANEL_FOLDER, PASSES_FOLDER, Manifest

_LINES = msgspec.json.Decoder(Line)


@dataclass(frozen=True)
class Pass:
    start: PassStart
    responses: list[Response]
    samples: list[Sample]
    end: PassEnd


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    manifest: Manifest
    panel: LoadedPanel | None  # a decode run has none
    passes: list[Pass]  # the finished ones, in the order they were measured

    @property
    def name(self) -> str:
        return self.folder.resolve().name


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    if not path.is_file():
        cause = f"has no {MANIFEST_FILE}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} is not a run: it {cause}")
    manifest = files.parse(files.without_stamp(files.read_json(path), "run", path), Manifest, path)
    if list(manifest.servers) != list(manifest.race.backends):
        raise InputError(f"{path} is damaged: its servers are not the backends of its race")
    return manifest


def read_run(folder: Path) -> StoredRun:
    manifest = read_manifest(folder)
    panel = None
    if manifest.items_digest is not None:
        panel = read_panel(folder / PANEL_FOLDER, foreign=True)
        if panel.origin.digest != manifest.items_digest:
            raise InputError(f"the items in {folder} are not the ones that it measured")
        if (panel.variant.requests_digest, panel.variant.task.label) != manifest.task_key:
            raise InputError(f"the task or schema in {folder} was edited after it was measured")
    ids = sorted(item.id for item in panel.items) if panel else None
    passes: dict[tuple[object, ...], Pass] = {}
    for path, finished in finished_passes(folder):
        start = finished.start
        key = (start.backend, start.concurrency, start.prompt_tokens, start.round)
        if start.backend not in manifest.servers or key in passes:
            raise InputError(f"{path} does not belong to this run, or is a copy of another pass")
        if ids is not None and sorted(response.id for response in finished.responses) != ids:
            raise InputError(f"{path} is damaged: it does not hold each item once")
        passes[key] = finished
    return StoredRun(folder, manifest, panel, list(passes.values()))


def finished_passes(folder: Path) -> Iterator[tuple[Path, Pass]]:
    for path in sorted((folder / PASSES_FOLDER).glob("[0-9]*.jsonl")):
        if finished := _read_pass(path):
            yield path, finished


def _read_pass(path: Path) -> Pass | None:
    whole_lines, _, last_line = path.read_bytes().rstrip().rpartition(b"\n")
    try:
        end = _LINES.decode(last_line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None  # torn by a crash or a full disk
    if not isinstance(end, PassEnd):
        return None
    try:
        first, _, rest = whole_lines.partition(b"\n")
        header = files.without_stamp(msgspec.json.decode(first), "pass", path)
        lines = _LINES.decode_lines(rest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    responses = [line for line in lines if isinstance(line, Response)]
    if len(responses) != end.responses:
        raise InputError(f"{path} is damaged: it has {len(responses)} of {end.responses} responses")
    samples = [line for line in lines if isinstance(line, Sample)]
    return Pass(files.parse(header, PassStart, path), responses, samples, end)
