"""Every request that a run sent to a backend, in a finished pass or anywhere else."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from evalkit.record.facts import Response
from evalkit.record.manifest import PASSES_FOLDER, PREPARATION_FOLDER, SET_ASIDE_FOLDER
from evalkit.record.reader import StoredRun

_decode = msgspec.json.Decoder(Response).decode
_NOT_A_REQUEST = (msgspec.DecodeError, UnicodeDecodeError)  # another fact, or torn by a crash


def requests_to(run: StoredRun, backend: str) -> Iterator[Response]:
    for folder in (PREPARATION_FOLDER, PASSES_FOLDER, SET_ASIDE_FOLDER):
        for path in (run.folder / folder).glob("*.jsonl"):
            with path.open("rb") as lines:
                if _backend_of(lines.readline()) == backend:
                    for line in lines:
                        with suppress(*_NOT_A_REQUEST):
                            yield _decode(line)


def _backend_of(header: bytes) -> object:
    with suppress(*_NOT_A_REQUEST, AttributeError):
        start = msgspec.json.decode(header)
        return start.get("condition", start).get("backend")
    return None
