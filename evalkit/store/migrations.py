"""Convert runs and journals in older formats to the current ones as they are read.

What each version of a format added:

    run      2  lists its conditions, and stores its variants
             3  says which servers reuse items
             4  has rows without their text
    pass     2  names its condition, and gives each request a role
             3  has timed copies
    journal  2  keys each answer by its request and model, and not by its row number

Opening a version 1 journal moves its answers to the table `numbered_answers`. They get their keys
once a job resumes with the same input and task.
"""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from evalkit import files
from evalkit.data.panel import LoadedPanel, read_panel
from evalkit.data.sources.table import Table
from evalkit.errors import InputError
from evalkit.store.facts import Line, PassEnd, PassStart, Response
from evalkit.store.manifest import MANIFEST_FILE, PANEL_FOLDER, Manifest
from evalkit.store.race import Race
from evalkit.store.secrets import CredentialFinder, Secrets, slow_digest, without_query_values
from evalkit.task.decode import decode_name
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant

if TYPE_CHECKING:  # a report needs none of the readers
    from evalkit.data.queue import Queue

Data = dict[str, Any]

_V1_FINGERPRINT_KEYS = {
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
_V1_SECRET_NAME = re.compile(
    r"(^|[^a-z])((api|access|secret|auth)?(key|keys|token)|secrets?|pass(word|wd|phrase)?"
    r"|auth(orization)?|credentials?|cookie|sig(nature)?)($|[^a-z])",
    re.IGNORECASE,
)


def _v1_condition(backend: str, prompt_tokens: int | str | None, concurrency: int) -> Data:
    """Return the condition that version 1 stored as three separate values."""
    variant = decode_name(int(prompt_tokens)) if prompt_tokens else DEFAULT_VARIANT
    return {"backend": backend, "variant": variant, "load": {"concurrency": concurrency}}


def migrate_manifest(data: Any, path: Path) -> Any:
    """Check the version of a manifest's JSON, and return it in the current format."""
    if files.version_of(data, "run", path) > 1:
        return data
    try:
        return _migrate_v1_manifest(data)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def mask_stored_query_values(manifest: Manifest) -> Manifest:
    """Mask the query values that older runs stored in the clear, so that no report shows them."""
    data = msgspec.to_builtins(manifest)
    data["race"]["backends"] = without_query_values(data["race"]["backends"])
    for backend in data["backends"].values():
        for setup in backend["setups"].values():
            if request := setup.get("request"):
                request["url"] = without_query_values(request["url"])
    return msgspec.convert(data, Manifest)


def _migrate_v1_manifest(old: Data) -> Data:
    """Convert a version 1 manifest, which lists each server's levels and prompt lengths."""
    servers = old["servers"]
    conditions = [
        _v1_condition(name, length, level)
        for name, server in servers.items()
        if server["ready"]
        for level in server["levels"]
        for length in server["prompt_words"] or [None]
    ]
    backends = {name: _v1_backend_facts(server) for name, server in servers.items()}
    return old | {"conditions": conditions, "backends": backends, "sealed": False}


def _v1_backend_facts(server: Data) -> Data:
    """Convert what version 1 stored about a server to the fields of `BackendFacts`."""
    search = {"steps": server["search"], "stopped_by": server["search_stopped_by"]}
    default_setup = {key: server[key] for key in ("request", "latency_s")}
    if search["stopped_by"]:
        default_setup["search"] = search
    decode_setups = {
        decode_name(int(length)): {"prompt_words": words}
        for length, words in server["prompt_words"].items()
    }
    setups = decode_setups or {DEFAULT_VARIANT: default_setup}
    problems = [
        problem | {"load": problem["concurrency"] and {"concurrency": problem["concurrency"]}}
        for problem in server["problems"]
    ]
    return server | {"setups": setups, "problems": problems}


def decode_old_pass(content: bytes, version: int) -> tuple[list[Line], tuple[int, int]]:
    """Decode an older pass file. Return its lines, and the value of `Pass.unrecorded`."""
    if version == 1:
        lines, unrecorded = _decode_v1_pass(content)
    else:
        lines = msgspec.json.Decoder(Line).decode_lines(content)
        unrecorded = (0, 0)
    if version <= 2:
        _mark_rejected_api_key(lines)
    return lines, unrecorded


def _decode_v1_pass(content: bytes) -> tuple[list[Line], tuple[int, int]]:
    """Decode a version 1 pass, which stores only the scored requests and counts the padding."""
    start, *middle, end = msgspec.json.Decoder().decode_lines(content)
    start["condition"] = _v1_condition(
        start["backend"], start["prompt_tokens"], start["concurrency"]
    )
    for fact in middle:
        if fact["type"] == "response":
            fact.update(role="scored", items=[fact["id"]])
    sent = sum(client["padding_sent"] for client in end["clients"])
    failed = sum(client["padding_failed"] for client in end["clients"])
    lines = msgspec.convert([start, *middle, end], list[Line])
    for line in lines:
        if isinstance(line, Response):
            line.drop_impossible_counts()
    return lines, (sent, failed)


def _mark_rejected_api_key(lines: list[Line]) -> None:
    """Mark a tune's pass to be redone if its last scored requests failed on the API key."""
    start, *middle, end = lines
    if not isinstance(start, PassStart) or not isinstance(end, PassEnd) or not start.stage:
        return
    scored = [line for line in middle if isinstance(line, Response) and line.role == "scored"]
    if scored and all(response.status in (401, 402, 403) for response in scored[-3:]):
        end.server_away = True


def render_v1_variant(run: Path, measured: Manifest) -> TaskVariant:
    """Render a run's prompts, which version 1 did not store, and check them against its digest."""
    first = read_panel(run / PANEL_FOLDER, foreign=True).variant
    same = first.requests_digest == measured.requests_digest
    if not same:  # a template that draws at random can never match, and so cannot be verified
        same = read_panel(run / PANEL_FOLDER, foreign=True).variant.prompts != first.prompts
    if not same or first.task.label != measured.label_path:
        raise InputError(f"the task or schema in {run} was edited after it was measured")
    return first


def v1_race_fingerprint(race: Race) -> str:
    """Return version 1's digest of a whole race, with what it took for credentials masked."""
    finder = CredentialFinder(lambda name, _: bool(_V1_SECRET_NAME.search(name)))
    masked = msgspec.to_builtins(Secrets(race, finder=finder).race_without_credentials())
    return slow_digest([list(race.backends), {key: masked[key] for key in _V1_FINGERPRINT_KEYS}])


def migrate_v2_tune(manifest: Manifest, panel: LoadedPanel) -> Manifest:
    """Fill in the facts that a version 2 tune lacks. Return any other manifest unchanged.

    Such a tune's rows are its panel, and its finalists share the whole 5% risk.
    """
    if not (tune := manifest.tune) or tune.drawn_rows:
        return manifest
    count = len(tune.finalists)
    queue_name = panel.origin.source if tune.queue_rows else None
    completed = msgspec.structs.replace(
        tune,
        drawn_rows=len(panel.items),
        alphas=[0.05 / (k * (k + 1)) * (count + 1) / count for k in range(1, count + 1)],
        queue=msgspec.structs.replace(tune.queue, name=queue_name),
    )
    return msgspec.structs.replace(manifest, tune=completed)


def is_v2_queue_tune(run: Path) -> bool:
    """Return whether a folder holds a version 2 tune on a queue, which must be resumed as such."""
    if not (run / MANIFEST_FILE).is_file():
        return False
    manifest = files.read_json(run / MANIFEST_FILE)
    tune = isinstance(manifest, dict) and manifest.get("tune")
    return isinstance(tune, dict) and bool(tune.get("queue_rows")) and not tune.get("queue_digest")


@contextmanager
def migrating_journal(database: sqlite3.Connection, tables: set[str]) -> Iterator[None]:
    """Migrate a journal that has these tables, around a block that creates the current ones."""
    v1_header = _set_numbered_rows_aside(database)
    yield
    if "verified" not in tables:  # a journal without this table trusted all that it had checked
        database.execute("INSERT INTO verified SELECT * FROM checked")
    if v1_header is not None:
        database.execute("INSERT INTO job VALUES ('', ?)", (v1_header,))
        database.execute("INSERT INTO spending VALUES ('', ?)", (_v1_accounts(v1_header),))


def _set_numbered_rows_aside(database: sqlite3.Connection) -> str | None:
    """Rename a version 1 journal's tables, and return its header; None for any other journal."""
    if "row" not in (name for _, name, *_ in database.execute("PRAGMA table_info(answers)")):
        return None
    database.execute("ALTER TABLE answers RENAME TO numbered_answers")
    database.execute("ALTER TABLE job RENAME TO numbered_job")
    return next((str(head) for (head,) in database.execute("SELECT head FROM numbered_job")), None)


def _v1_accounts(header: str) -> str:
    """Return the tokens and the time that a version 1 header holds, as an account with no name."""
    with suppress(ValueError, AttributeError):  # reading the header itself reports any damage
        old = json.loads(header)
        account = {"usage": old.get("usage", {}), "seconds": old.get("spent_s", 0)}
        return json.dumps({"": account})
    return "{}"


def has_numbered_rows(database: sqlite3.Connection) -> bool:
    """Return whether the journal has version 1 answers that have no keys yet."""
    query = "SELECT 1 FROM sqlite_master WHERE name = 'numbered_answers'"
    is_there = database.execute(query).fetchone()
    return bool(is_there and database.execute("SELECT 1 FROM numbered_answers").fetchone())


def first_numbered_row(database: sqlite3.Connection, queue: "Queue", variant: TaskVariant) -> int:
    """Return the row number under which a version 1 journal stored the queue's first row.

    Raises InputError if the task has changed, or the input has other than by added rows at its end.
    """
    header = json.loads(database.execute("SELECT head FROM numbered_job").fetchone()[0])
    (stored,) = database.execute("SELECT max(row) + 1 FROM numbered_answers").fetchone()
    advice = "a journal of release 2 must be resumed once with its own"
    task = [variant.name, msgspec.to_builtins(variant.task), variant.schema.document]
    if header["task_digest"] != hashlib.sha256(json.dumps(task, default=str).encode()).hexdigest():
        raise InputError(f"cannot resume: the task, its schema or its shape has changed; {advice}")
    for rows in (None, stored):
        digest, header_rows = _v1_input_digest(queue, rows)
        if digest == header["input_digest"]:
            return header_rows
    raise InputError(
        f"cannot resume: {queue.table.name} is not the input that the job began on; {advice}"
    )


def key_numbered_rows(
    database: sqlite3.Connection, scope: int, max_tokens: int, keys: Iterable[tuple[int, bytes]]
) -> None:
    """Store a version 1 journal's valid answers under their rows' keys, in one transaction."""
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


def _v1_input_digest(queue: "Queue", first_rows: int | None) -> tuple[str, int]:
    """Return version 1's digest of a queue, and how many header rows it took as data."""
    table = queue.source.open(queue.fields)
    digests = bytearray()
    keys = dict[str, object]()
    rows = _v1_rows(table, queue.source.source)
    first = list(islice(rows, 1))  # reading a row makes the table read its header
    in_the_header = [table.wanted_cells(row) for row in table.header_rows[1:]]
    rows = islice(chain(in_the_header, first, rows), first_rows)
    while batch := list(islice(rows, 256)):
        digests += hashlib.blake2b(ascii(batch).encode(), digest_size=8).digest()
        if table.header is None:
            for values in batch:
                keys |= values[-1]
    columns = list(keys) if table.header is None else table.header
    return hashlib.sha256(ascii(columns).encode() + digests).hexdigest(), len(in_the_header)


def _v1_rows(table: Table, source: Any) -> Iterator[Any]:
    """Yield each row's text cells followed by the whole row, as version 1 read them."""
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
