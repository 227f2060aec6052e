"""Pass files: one line for each fact, flushed as it happens."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from evalkit import files
from evalkit.errors import InputError
from evalkit.record import v1
from evalkit.record.facts import ClientFacts, Line, PassEnd, PassStart, Response, Sample
from evalkit.record.manifest import PASSES_FOLDER

_LINES = msgspec.json.Decoder(Line)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


@dataclass(frozen=True)
class Pass:
    start: PassStart
    scored: list[Response]
    unscored: list[Response]
    unrecorded: tuple[int, int]  # version 1 only counted its padding: sent, and failed
    samples: list[Sample]
    end: PassEnd

    def in_order(self) -> list[Response]:
        """Every request as it was sent, the warm-ups first."""
        every = [*self.unscored, *self.scored]
        return sorted(every, key=lambda one: (one.role != "warm-up", one.sent_s))


class LineWriter:
    def __init__(self, path: Path, mode: str) -> None:
        path.parent.mkdir(exist_ok=True)
        self._file = path.open(mode)
        self._encode = msgspec.json.Encoder().encode

    def add(self, line: object) -> None:
        self._file.write(self._encode(line) + b"\n")
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class PassWriter:
    def __init__(self, lines: LineWriter, start: PassStart) -> None:
        self._lines = lines
        self._responses = 0
        lines.add(files.stamp("pass") | msgspec.to_builtins(start))

    def add_response(self, response: Response) -> None:
        self._responses += 1
        self._lines.add(response)

    def add_sample(self, sample: Sample) -> None:
        self._lines.add(sample)

    def finish(self, clients: list[ClientFacts], counters: dict[str, float]) -> None:
        self._lines.sync()  # the end line must not reach the disk before the rest
        self._lines.add(PassEnd(responses=self._responses, clients=clients, counters=counters))
        self._lines.sync()


def pass_files(run: Path) -> list[Path]:
    return sorted((run / PASSES_FOLDER).glob("[0-9]*.jsonl"))


def finished_passes(run: Path) -> Iterator[tuple[Path, Pass]]:
    for path in pass_files(run):
        content = path.read_bytes().rstrip()
        if not _has_its_end(content):
            continue
        try:
            yield path, _read_pass(content, path)
        except (*_UNREADABLE, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from None


def drop_unfinished(run: Path) -> None:
    for path in pass_files(run):
        if not _has_its_end(path.read_bytes().rstrip()):
            path.unlink()


def _has_its_end(content: bytes) -> bool:
    try:
        last: Any = msgspec.json.decode(content.rpartition(b"\n")[2])
    except _UNREADABLE:
        return False  # torn by a crash or a full disk
    return isinstance(last, dict) and last.get("type") == "end"


def _read_pass(content: bytes, path: Path) -> Pass:
    header = msgspec.json.decode(content.partition(b"\n")[0])
    sent = failed = 0
    if files.version_of(header, "pass", path) == 1:
        upgraded, sent, failed = v1.pass_lines(msgspec.json.Decoder().decode_lines(content))
        start, *lines, end = msgspec.convert(upgraded, list[Line])
    else:
        start, *lines, end = _LINES.decode_lines(content)
    if not isinstance(start, PassStart) or not isinstance(end, PassEnd):
        raise ValueError("it has no start")
    responses = [line for line in lines if isinstance(line, Response)]
    if len(responses) != end.responses:
        raise ValueError(f"it has {len(responses)} of {end.responses} responses")
    return Pass(
        start=start,
        scored=[one for one in responses if one.role == "scored"],
        unscored=[one for one in responses if one.role != "scored"],
        unrecorded=(sent, failed),
        samples=[line for line in lines if isinstance(line, Sample)],
        end=end,
    )
