"""Write and read pass files, which have one JSON line for each fact, and a run's checksums."""

import hashlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from evalkit import clock, files
from evalkit.errors import InputError
from evalkit.store import migrations
from evalkit.store.facts import Gauges, Line, PassEnd, PassStart, Response, Sample
from evalkit.store.manifest import PASSES_FOLDER, SET_ASIDE_FOLDER

CHECKSUMS_FILE = "SHA256SUMS"

_FLUSH_INTERVAL_S = 0.1
_BUFFER_BYTES = 2**18
_LINE_DECODER = msgspec.json.Decoder(Line)
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def digest_of(path: Path, last_line: bytes = b"") -> str:
    """Return the SHA-256 of a file with Unix line ends, as if `last_line` were appended."""
    digest = hashlib.sha256()
    with path.open("rb") as lines:
        for line in lines:
            digest.update(line.replace(b"\r\n", b"\n"))  # a checkout may change line ends
    digest.update(last_line)
    return digest.hexdigest()


def checksum_name(path: Path) -> str:
    """Return a file's name in the list of checksums."""
    return f"{path.parent.name}/{path.name}"


def read_checksums(run: Path) -> dict[str, str]:
    """Return a run's checksums by file name, or none if it has no list."""
    path = run / CHECKSUMS_FILE
    if not path.exists():
        return {}
    lines = files.read_text(path).splitlines()
    return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}


def add_checksums(run: Path, digests: dict[Path, str]) -> None:
    """Add checksums to a run's list, and drop those of files that are gone."""
    present = {
        name: digest for name, digest in read_checksums(run).items() if (run / name).exists()
    }
    checksums = present | {checksum_name(path): digest for path, digest in digests.items()}
    listing = "".join(f"{digest}  {name}\n" for name, digest in checksums.items())
    files.write_atomically(run / CHECKSUMS_FILE, listing.encode())


@dataclass(frozen=True)
class Pass:
    """A finished pass, as it is read from its file."""

    start: PassStart
    scored: list[Response]
    unscored: list[Response]
    unrecorded: tuple[int, int]  # padding requests that have no line: sent, and failed
    samples: list[Sample]
    gauges: list[Gauges]
    end: PassEnd

    @property
    def copies(self) -> list[Response]:
        """The marked copies that were timed in place of the scored requests, if any were."""
        return [response for response in self.unscored if response.role == "copy"]

    def in_order(self) -> list[Response]:
        """Return every request in the order it was sent, the warm-ups first."""
        every = [*self.unscored, *self.scored]
        return sorted(every, key=lambda response: (response.role != "warm-up", response.sent_s))


class LineWriter:
    """Appends JSON lines to a file, and flushes them ten times a second."""

    def __init__(self, path: Path, mode: str) -> None:
        path.parent.mkdir(exist_ok=True)
        self.path = path
        self._file = path.open(mode, buffering=_BUFFER_BYTES)
        self._flushed_at = -math.inf
        self._encode = msgspec.json.Encoder().encode

    def add(self, line: object) -> None:
        """Append one line."""
        self._file.write(self._encode(line) + b"\n")
        if (now := clock.now()) - self._flushed_at >= _FLUSH_INTERVAL_S:
            self._flushed_at = now
            self._file.flush()

    def sync(self) -> None:
        """Force all lines onto the disk."""
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Close the file."""
        self._file.close()


class PassWriter:
    """Writes the lines of one pass."""

    def __init__(self, lines: LineWriter, start: PassStart) -> None:
        self._lines = lines
        self._responses = 0
        lines.add(files.stamp("pass") | msgspec.to_builtins(start))

    def add_response(self, response: Response) -> None:
        """Append one request's facts."""
        self._responses += 1
        self._lines.add(response)

    def add_sample(self, sample: Sample | Gauges) -> None:
        """Append a reading of the machine or of the server."""
        self._lines.add(sample)

    def finish(self, end: PassEnd) -> None:
        """Write the pass's checksum and its end line."""
        end = msgspec.structs.replace(end, responses=self._responses)
        path = self._lines.path
        # The end line comes last of all, so that a finished pass is always whole and sealed.
        self._lines.sync()
        add_checksums(path.parents[1], {path: digest_of(path, msgspec.json.encode(end) + b"\n")})
        self._lines.add(end)
        self._lines.sync()


def pass_files(run: Path) -> list[Path]:
    """Return a run's pass files, finished or not, in the order they were begun."""
    return sorted((run / PASSES_FOLDER).glob("[0-9]*.jsonl"))


def finished_passes(run: Path) -> Iterator[tuple[Path, Pass]]:
    """Read each pass that has its end line. Raises InputError for a damaged one."""
    for path in pass_files(run):
        content = path.read_bytes().rstrip()
        if not _is_finished(content):
            continue
        try:
            yield path, read_pass(content, path)
        except (*_DECODE_ERRORS, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from None


def set_aside_unfinished(run: Path, among: list[Path]) -> None:
    """Move aside the passes that were cut short or lost their server, so they can be redone."""
    for path in among:
        content = path.read_bytes().rstrip()
        if not _is_finished(content) or read_pass(content, path).end.server_away:
            (run / SET_ASIDE_FOLDER).mkdir(exist_ok=True)
            path.replace(run / SET_ASIDE_FOLDER / path.name)


def _is_finished(content: bytes) -> bool:
    """Return whether a pass file's last line is a complete end record."""
    try:
        last = msgspec.json.decode(content.rpartition(b"\n")[2])
    except _DECODE_ERRORS:
        return False  # torn by a crash or a full disk
    return isinstance(last, dict) and last.get("type") == "end"


def read_pass(content: bytes, path: Path) -> Pass:
    """Decode and check the content of a finished pass file, of any version."""
    header = msgspec.json.decode(content.partition(b"\n")[0])
    version = files.version_of(header, "pass", path)
    if version < files.VERSIONS["pass"]:
        decoded, unrecorded = migrations.decode_old_pass(content, version)
    else:
        decoded = _LINE_DECODER.decode_lines(content)
        unrecorded = (0, 0)
    start, *lines, end = decoded
    if not isinstance(start, PassStart) or not isinstance(end, PassEnd):
        raise ValueError("it has no start")
    responses = [line for line in lines if isinstance(line, Response)]
    _check_pass(start, responses, end)
    return Pass(
        start=start,
        scored=[response for response in responses if response.role == "scored"],
        unscored=[response for response in responses if response.role != "scored"],
        unrecorded=unrecorded,
        samples=[line for line in lines if isinstance(line, Sample)],
        gauges=[line for line in lines if isinstance(line, Gauges)],
        end=end,
    )


def _check_pass(start: PassStart, responses: list[Response], end: PassEnd) -> None:
    """Raise ValueError if a pass's responses or its end line are incomplete or inconsistent."""
    if len(responses) != end.responses:
        raise ValueError(f"it has {len(responses)} of {end.responses} responses")
    scored = [response for response in responses if response.role == "scored"]
    if any(response.latency_s and not response.slot_s for response in scored):
        raise ValueError("a response has no slot_s")
    copied_items = sorted(response.items for response in responses if response.role == "copy")
    if copied_items and copied_items != sorted(response.items for response in scored):
        raise ValueError("its timed copies are not those of its scored requests")
    working = min((client.slots - client.stalled_slots for client in end.clients), default=0)
    if working < 1 and not start.condition.is_recorded:
        raise ValueError("it has no working slot")
