"""Convert older runs and journals to the current formats as they are read.

Opening one sets its rows aside. They get their keys once a job brings the same input and task.
"""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from evalkit import files
from evalkit.data.panel import LoadedPanel, read_panel
from evalkit.data.queue import Queue
from evalkit.data.sources.table import Table
from evalkit.errors import InputError
from evalkit.store.facts import PassStart, Response
from evalkit.store.manifest import MANIFEST_FILE, PANEL_FOLDER, Manifest
from evalkit.store.race import Race
from evalkit.store.secrets import CredentialFinder, Secrets, slow_digest
from evalkit.task.decode import decode_name
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant

Data = dict[str, Any]

_FINGERPRINTED = {
    "prompt_tokens",
    "concurrency",
    "repeats",
    "warmup",
    "method",
    "cache",
    "timeout",
    "max_reply_mib",
    "auto_seconds",
    "seed",
    "backends",
}
_SECRET_NAME = re.compile(
    r"(^|[^a-z])((api|access|secret|auth)?(key|keys|token)|secrets?|pass(word|wd|phrase)?"
    r"|auth(orization)?|credentials?|cookie|sig(nature)?)($|[^a-z])",
    re.IGNORECASE,
)


def _condition(backend: str, prompt_tokens: int | str | None, concurrency: int) -> Data:
    variant = decode_name(int(prompt_tokens)) if prompt_tokens else DEFAULT_VARIANT
    return {"backend": backend, "variant": variant, "load": {"concurrency": concurrency}}


def manifest(old: Data) -> Data:
    """Convert a manifest. Version 1 listed each server's levels and lengths, not conditions."""
    servers = old["servers"]
    conditions = [
        _condition(name, length, level)
        for name, server in servers.items()
        if server["ready"]
        for level in server["levels"]
        for length in server["prompt_words"] or [None]
    ]
    backends = {name: _backend(server) for name, server in servers.items()}
    return old | {"conditions": conditions, "backends": backends, "sealed": False}


def _backend(server: Data) -> Data:
    search = {"steps": server["search"], "stopped_by": server["search_stopped_by"]}
    preflight = {key: server[key] for key in ("request", "latency_s")}
    setups = {
        decode_name(int(length)): {"prompt_words": words}
        for length, words in server["prompt_words"].items()
    } or {DEFAULT_VARIANT: preflight | {"search": search if search["stopped_by"] else None}}
    problems = [
        problem | {"load": problem["concurrency"] and {"concurrency": problem["concurrency"]}}
        for problem in server["problems"]
    ]
    return server | {"setups": setups, "problems": problems}


def pass_lines(old: list[Data]) -> tuple[list[Data], int, int]:
    """Convert a pass's lines, and return them with the counts of sent and failed padding.

    Version 1 stored only the scored requests, and counted the others.
    """
    start, *middle, end = old
    condition = _condition(start["backend"], start["prompt_tokens"], start["concurrency"])
    lines = [
        line | {"role": "scored", "items": [line["id"]]} if line["type"] == "response" else line
        for line in middle
    ]
    sent, failed = (
        sum(client[key] for client in end["clients"]) for key in ("padding_sent", "padding_failed")
    )
    return [start | {"condition": condition}, *lines, end], sent, failed


def variant(run: Path, measured: Manifest) -> TaskVariant:
    """Render a run's prompts, which version 1 did not store, and check them against its digest."""
    first = read_panel(run / PANEL_FOLDER, foreign=True).variant
    same = first.requests_digest == measured.requests_digest
    if not same:  # a template that draws at random can never match, and so cannot be verified
        same = read_panel(run / PANEL_FOLDER, foreign=True).variant.prompts != first.prompts
    if not same or first.task.label != measured.label_path:
        raise InputError(f"the task or schema in {run} was edited after it was measured")
    return first


def fingerprint(race: Race) -> str:
    """Return version 1's digest of a whole race, less the values that it took for secrets."""
    finder = CredentialFinder(lambda name, _: bool(_SECRET_NAME.search(name)))
    masked = msgspec.to_builtins(Secrets(race, finder=finder).race_without_secrets())
    return slow_digest([list(race.backends), {key: masked[key] for key in _FINGERPRINTED}])


def met_a_refused_account(version: int, start: PassStart, responses: list[Response]) -> bool:
    """Return whether a tune's pass of version 2 ended in a refused key, and so is to be redone."""
    if version > 2 or not start.stage:
        return False
    last = [response.status for response in responses if response.role == "scored"][-3:]
    return bool(last) and all(status in (401, 402, 403) for status in last)


def with_a_tunes_later_facts(manifest: Manifest, panel: LoadedPanel) -> Manifest:
    """Complete a version 2 tune. Its panel is its rows, and its finalists share all the risk."""
    if not (tune := manifest.tune) or tune.drawn_rows:
        return manifest
    count = len(tune.finalists)
    completed = msgspec.structs.replace(
        tune,
        drawn_rows=len(panel.items),
        alphas=[0.05 / (k * (k + 1)) * (count + 1) / count for k in range(1, count + 1)],
        queue=msgspec.structs.replace(
            tune.queue, name=panel.origin.source if tune.queue_rows else None
        ),
    )
    return msgspec.structs.replace(manifest, tune=completed)


def holds_its_queue_as_a_panel(run: Path) -> bool:
    """Return whether a folder holds a version 2 tune on a queue, which must be resumed as such."""
    manifest = files.read_json(run / MANIFEST_FILE) if (run / MANIFEST_FILE).is_file() else None
    tune = isinstance(manifest, dict) and manifest.get("tune")
    return isinstance(tune, dict) and bool(tune.get("queue_rows")) and not tune.get("queue_digest")


def set_numbered_rows_aside(database: sqlite3.Connection) -> str | None:
    """Rename a version 1 journal's tables, and return its header; None for any other journal."""
    if "row" not in (name for _, name, *_ in database.execute("PRAGMA table_info(answers)")):
        return None
    database.execute("ALTER TABLE answers RENAME TO numbered_answers")
    database.execute("ALTER TABLE job RENAME TO numbered_job")
    return next((str(head) for (head,) in database.execute("SELECT head FROM numbered_job")), None)


def accounts_in(header: str) -> str:
    """Return the tokens and the time that a version 1 header holds, as an account with no name."""
    with suppress(ValueError, AttributeError):  # reading the header itself reports any damage
        old = json.loads(header)
        account = {"usage": old.get("usage", {}), "seconds": old.get("spent_s", 0)}
        return json.dumps({"": account})
    return "{}"


def has_numbered_rows(database: sqlite3.Connection) -> bool:
    """Return whether the journal has rows that were set aside."""
    query = "SELECT 1 FROM sqlite_master WHERE name = 'numbered_answers'"
    is_there = database.execute(query).fetchone()
    return bool(is_there and database.execute("SELECT 1 FROM numbered_answers").fetchone())


def first_numbered_row(database: sqlite3.Connection, queue: Queue, variant: TaskVariant) -> int:
    """Return the number under which the queue's first row was stored.

    Raises InputError unless the task is the same, and the input is too but for rows at its end.
    """
    header = json.loads(database.execute("SELECT head FROM numbered_job").fetchone()[0])
    (stored,) = database.execute("SELECT max(row) + 1 FROM numbered_answers").fetchone()
    once = "a journal of release 2 must be resumed once with its own"
    task = [variant.name, msgspec.to_builtins(variant.task), variant.schema.document]
    if header["task_digest"] != hashlib.sha256(json.dumps(task, default=str).encode()).hexdigest():
        raise InputError(f"cannot resume: the task, its schema or its shape has changed; {once}")
    for rows in (None, stored):
        digest, header_rows = _input_digest(queue, rows)
        if digest == header["input_digest"]:
            return header_rows
    raise InputError(
        f"cannot resume: {queue.table.name} is not the input that the job began on; {once}"
    )


def key_numbered_rows(
    database: sqlite3.Connection, scope: int, max_tokens: int, keys: Iterable[tuple[int, bytes]]
) -> None:
    """Store the valid answers that were set aside under their rows' keys, in one transaction."""
    (first_id,) = database.execute("SELECT coalesce(max(id), 0) + 1 FROM answers").fetchone()
    with database:
        database.executemany(
            f"INSERT INTO answers SELECT ?1 + {first_id:d}, {scope:d}, ?2, outcome, content,"
            f" {max_tokens:d} FROM numbered_answers WHERE row = ?1 AND outcome = 'valid'",
            keys,
        )
        for marks in ("checked", "verified"):
            database.execute(f"REPLACE INTO {marks} SELECT ?, max(id) FROM answers", (scope,))
        database.execute("DROP TABLE numbered_answers")
        database.execute("DROP TABLE numbered_job")


def _input_digest(queue: Queue, first_rows: int | None) -> tuple[str, int]:
    """Return version 1's digest of a queue, and how many header rows it took as data."""
    table = queue.source.open(queue.fields)
    digests = bytearray()
    keys = dict[str, object]()
    rows = _rows_as_read_before(table, queue.source.source)
    first = list(islice(rows, 1))  # by which the header has been read
    in_the_header = [table.picked(row) for row in table.header_rows[1:]]
    rows = islice(chain(in_the_header, first, rows), first_rows)
    while batch := list(islice(rows, 256)):
        digests += hashlib.blake2b(ascii(batch).encode(), digest_size=8).digest()
        for values in batch if table.header is None else ():
            keys |= values[-1]
    columns = list(keys) if table.header is None else table.header
    return hashlib.sha256(ascii(columns).encode() + digests).hexdigest(), len(in_the_header)


def _rows_as_read_before(table: Table, source: Any) -> Iterator[Any]:
    """Yield each row's text cells and then the whole of it, as the Python values of version 1."""
    for _, values in table.rows:
        if table.index_key:
            del values[-1][table.index_key]  # type: ignore[attr-defined]
        yield values
    for rows, batch in table.arrow_batches:
        if hasattr(source, "iloc"):
            part = source.iloc[rows[0][0] : rows[-1][0] + 1]
            wholes = part.astype(object).where(part.notna(), None).to_numpy().tolist()
        else:
            wholes = zip(*(column.to_pylist() for column in batch.columns), strict=True)
        yield from ((*values, whole) for (_, values), whole in zip(rows, wholes, strict=True))
