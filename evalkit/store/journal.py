"""A journal: an SQLite file of answers, keyed by request and model, and of the jobs that use it."""

import hashlib
import operator
import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import starmap
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from evalkit import files
from evalkit.errors import EvalkitError, InputError
from evalkit.store.costs import Account
from evalkit.store.manifest import BackendFacts
from evalkit.store.migrations import has_numbered_rows, migrating_journal
from evalkit.task.shapes.config import OutputConstraint

KEY_BYTES = 16

_PRAGMAS = """
PRAGMA page_size = 1024;
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA wal_autocheckpoint = 0;
PRAGMA temp.cache_size = -16000;
PRAGMA temp.journal_mode = OFF;
"""
_TABLES = (
    "job (output TEXT PRIMARY KEY, head TEXT NOT NULL)",
    "answers (id INTEGER PRIMARY KEY, scope INTEGER, key BLOB, outcome TEXT, content TEXT,"
    " max_tokens INTEGER)",
    # The id of each scope's last answer before its server reported the same model.
    "checked (scope INTEGER PRIMARY KEY, id INTEGER)",
    # The same, for when the model was verified: by a digest of its weights, or by asking again.
    "verified (scope INTEGER PRIMARY KEY, id INTEGER)",
    # What the checks of each scope's model have seen of its noise.
    "noise (scope INTEGER PRIMARY KEY, rows INTEGER, changed INTEGER, varied INTEGER)",
    "spending (output TEXT PRIMARY KEY, accounts TEXT)",
    "cascades (identity TEXT PRIMARY KEY, state BLOB, digest TEXT)",
    "batches (name TEXT PRIMARY KEY, job TEXT, state BLOB, lines BLOB)",
    "batch_failures (scope INTEGER, key BLOB, attempts INTEGER, answer BLOB,"
    " PRIMARY KEY (scope, key)) WITHOUT ROWID",
    "reviews (job TEXT, kind TEXT, state BLOB, PRIMARY KEY (job, kind))",
    # The file is only appended to. A stored index would have a page forced to disk for each row.
    "temp.by_key (scope INTEGER, key BLOB, id INTEGER, PRIMARY KEY (scope, key)) WITHOUT ROWID",
)


TrialStatus = Literal[
    "unsupported", "untried", "slower", "changes labels", "undecided", "promising", "confirmed"
]


class ShapeTrial(msgspec.Struct, kw_only=True):
    """What a job's search has found of one shape."""

    status: TrialStatus
    reason: str = ""  # why it is unsupported
    form: OutputConstraint | None = None
    speedup: float | None = None  # over the baseline, in a short trial
    rows: int = 0  # that were compared last
    changed: float | None = None  # the share of those rows
    alpha: float = 0.0  # its share of the risk, once it is tested on fresh rows


class SearchState(msgspec.Struct, kw_only=True):
    """The progress of `label --tolerance`. It holds for one tolerance, model and request."""

    tolerance: float
    scope: int
    trials: dict[str, ShapeTrial] = {}  # by the variant's name
    screened_rows: int = 0  # of the sample, from its end
    overhead_s: float = 0.0  # the time that the trials have added to the job
    has_student: bool = False


class JobHeader(msgspec.Struct, kw_only=True):
    """The state of the job that writes one output: its backend, its model and its totals."""

    backend: BackendFacts = BackendFacts()
    task_digest: str = ""  # of the task that the backend's facts were learned for
    model_digest: str = ""
    first_model_digest: str = ""  # before the server moved to another address, if it did
    place: str = ""  # a digest of the server's address
    reply_model: str | None = None  # as the server's replies name it
    scope: int | None = None  # of its latest answers
    concurrency: int | None = None  # at which it began, or that it has settled on
    search: SearchState | None = None
    spent_s: float = 0.0
    checking_s: float = 0.0  # the part of it in which the reference answered
    asking_s: float = 0.0  # the part in which the model answered
    first_stage_s: float = 0.0  # the part in which it waited for a cascade's first stage
    requests: int = 0
    repeated_requests: int = 0  # besides those, to check the model
    rows_asked: int = 0
    is_batching: bool = False  # it has sent batches since it last wrote its output
    partial_digests: list[str] = []  # of the files that it wrote at its cap
    output_digests: list[str] = []  # of the files that it wrote, and may so replace


class Entry(NamedTuple):
    """The outcome of one row's request."""

    key: bytes
    outcome: str
    content: str  # JSON: a valid answer's values, or else the cause


class Journal:
    """An open journal. Use `open_journal` to get one."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self.path = path
        self.database = database
        self.last_id = 0  # the highest id so far, even of a deleted entry
        self.is_worth_keeping = False  # keep the file even if it has no answers

    def header(self, output: str) -> JobHeader | None:
        """Return the header of an output's job, or None if that job has stored nothing."""
        query = "SELECT CAST(head AS BLOB) FROM job WHERE output = ?"
        if not (stored := self.database.execute(query, (output,)).fetchone()):
            return None
        try:
            data = files.without_stamp(msgspec.json.decode(stored[0]), "journal", self.path)
        except (msgspec.DecodeError, UnicodeError):
            raise InputError(
                f"{self.path} is damaged: its record of the job is not valid JSON. Restore it, "
                "or move it away to start anew"
            ) from None
        header = files.parse(data, JobHeader, self.path)
        if header.output_digests or self.has_answers:
            return header
        return None

    def headers(self) -> dict[str, JobHeader]:
        """Return the header of every job, by its output."""
        outputs = [output for (output,) in self.database.execute("SELECT output FROM job")]
        return {output: header for output in outputs if (header := self.header(output))}

    def save(self, output: str, header: JobHeader) -> None:
        """Store a job's header, and force it and all added entries onto the disk."""
        content = msgspec.json.encode(files.stamp("journal") | msgspec.to_builtins(header))
        with self.database:
            self.database.execute("REPLACE INTO job VALUES (?, ?)", (output, content.decode()))
        self.database.execute("PRAGMA wal_checkpoint")

    def accounts(self, output: str) -> dict[str, Account]:
        """Return what an output's job has been billed for, by each backend's role and address."""
        query = "SELECT CAST(accounts AS BLOB) FROM spending WHERE output = ?"
        (stored,) = self.database.execute(query, (output,)).fetchone() or (b"{}",)
        try:
            return msgspec.json.decode(stored, type=dict[str, Account])
        except (msgspec.DecodeError, UnicodeError):
            raise InputError(
                f"{self.path} is damaged: its record of the cost is not valid"
            ) from None

    def save_accounts(self, output: str, accounts: dict[str, Account]) -> None:
        """Commit a job's accounts."""
        with self.database as database:
            row = output, msgspec.json.encode(accounts).decode()
            database.execute("REPLACE INTO spending VALUES (?, ?)", row)

    def open_batches(self) -> dict[str, int]:
        """Count the batches that each job has not finished with."""
        return dict(self.database.execute("SELECT job, count(*) FROM batches GROUP BY job"))

    def drop_job(self, output: str) -> None:
        """Remove a job's header. Keep its answers for other jobs, and its cost for its limit."""
        with self.database:
            self.database.execute("DELETE FROM job WHERE output = ?", (output,))

    def drop_cascade(self, identity: str) -> None:
        """Remove what a cascade stored under an identity."""
        with self.database:
            self.database.execute("DELETE FROM cascades WHERE identity = ?", (identity,))

    def copy_scope(self, old: int, new: int) -> None:
        """Copy one scope's answers to another, in order, with their checked and verified marks."""
        (offset,) = self.database.execute("SELECT coalesce(max(id), 0) FROM answers").fetchone()
        with self.database as database:
            database.execute(
                "INSERT INTO answers SELECT id + ?, ?, key, outcome, content, max_tokens"
                " FROM answers WHERE scope = ?",
                (offset, new, old),
            )
            for table in ("checked", "verified"):
                query = f"REPLACE INTO {table} SELECT ?, id + ? FROM {table} WHERE scope = ?"
                database.execute(query, (new, offset, old))

    def mark(self, scopes: Iterable[int], last_id: int, *, is_verified: bool) -> None:
        """Record that the entries up to `last_id` came from the expected model."""
        marks = [(scope, last_id) for scope in scopes]
        with self.database as database:
            database.executemany("REPLACE INTO checked VALUES (?, ?)", marks)
            if is_verified:
                database.executemany("REPLACE INTO verified VALUES (?, ?)", marks)

    def verified(self, scope: int) -> int:
        """Return the id up to which a scope's answers are verified to come from its model."""
        query = "SELECT coalesce(max(id), 0) FROM verified WHERE scope = ?"
        return int(self.database.execute(query, (scope,)).fetchone()[0])

    def noise(self, scope: int) -> tuple[int, int, int]:
        """Return the rows of a scope that were checked, and how many changed or varied."""
        query = "SELECT rows, changed, varied FROM noise WHERE scope = ?"
        return self.database.execute(query, (scope,)).fetchone() or (0, 0, 0)

    def add_noise(self, scope: int, counts: Sequence[int]) -> None:
        """Add a good check's counts to those that `noise` returns."""
        totals = map(operator.add, self.noise(scope), counts)
        with self.database as database:
            database.execute("REPLACE INTO noise VALUES (?, ?, ?, ?)", (scope, *totals))

    def forget(self, scope: int, *, since_verified: bool = False) -> int:
        """Delete a scope's answers since its last check or verification. Return how many."""
        table = "verified" if since_verified else "checked"
        with self.database:
            return self.database.execute(
                "DELETE FROM answers WHERE scope = ?1"
                f" AND id > coalesce((SELECT id FROM {table} WHERE scope = ?1), 0)",
                (scope,),
            ).rowcount

    @property
    def has_answers(self) -> bool:
        """Whether any row has an outcome, or awaits one in a batch."""
        query = "SELECT 1 FROM answers UNION ALL SELECT 1 FROM batches LIMIT 1"
        has_any = self.database.execute(query).fetchone()
        return bool(has_any) or has_numbered_rows(self.database)


class Answers:
    """The entries of one scope: requests to one model that differ only in their rows' prompts."""

    def __init__(self, journal: Journal, scope: int, max_tokens: int, values: int) -> None:
        """Index the scope's valid answers, and delete its other entries.

        An answer that does not hold `values` values is damaged, and is deleted. One that was given
        under a cap above `max_tokens` is not indexed, as it may not fit.
        """
        self.journal = journal
        self.scope = scope
        self._max_tokens = max_tokens
        highest = "SELECT max(id) FROM answers UNION SELECT max(id) FROM checked"
        journal.last_id = max(
            journal.last_id, *(n or 0 for (n,) in journal.database.execute(highest))
        )
        with journal.database as database:
            database.execute(
                "DELETE FROM answers WHERE scope = ? AND outcome IS NOT 'valid'", (scope,)
            )
            self.damaged = database.execute(
                "DELETE FROM answers WHERE scope = ?"
                " AND iif(json_valid(content), json_array_length(content), -1) IS NOT ?",
                (scope, values),
            ).rowcount
            self.valid = database.execute(
                "REPLACE INTO by_key SELECT scope, key, max(id) FROM answers"
                " WHERE scope = ? AND max_tokens <= ? GROUP BY key",
                (scope, max_tokens),
            ).rowcount

    def add(self, entries: Sequence[Entry]) -> None:
        """Commit entries, replacing any with the same keys. They survive a crash of the process."""
        journal = self.journal
        scope = f"{self.scope:d}"
        cap = f"{self._max_tokens:d}"
        numbered = [(number, *entry) for number, entry in enumerate(entries, journal.last_id + 1)]
        journal.last_id += len(entries)
        with journal.database as database:
            database.executemany(
                f"INSERT INTO answers VALUES (?, {scope}, ?, ?, ?, {cap})", numbered
            )
            database.executemany(
                f"REPLACE INTO by_key VALUES ({scope}, ?2, ?1)", [n[:2] for n in numbered]
            )
        self.valid += sum(entry.outcome == "valid" for entry in entries)

    def get(self, keys: Sequence[bytes]) -> dict[bytes, tuple[str, str]]:
        """Return the outcome and content of each key that has one. Takes a few thousand keys."""
        found = self.journal.database.execute(
            "SELECT by_key.key, outcome, content FROM by_key CROSS JOIN answers USING (id)"
            f" WHERE by_key.scope = ? AND by_key.key IN ({','.join('?' * len(keys))})",
            (self.scope, *keys),
        )
        return {key: (outcome, content) for key, outcome, content in found}

    def valid_entry(self, key: bytes) -> tuple[int, str] | None:
        """Return the id and the content of a key's answer, if it has a valid one."""
        found: tuple[int, str] | None = self.journal.database.execute(
            "SELECT id, content FROM by_key CROSS JOIN answers USING (id)"
            " WHERE by_key.scope = ? AND by_key.key = ? AND outcome = 'valid'",
            (self.scope, key),
        ).fetchone()
        return found

    def valid_entries(self) -> Iterator[list[Entry]]:
        """Yield the rows' valid entries in batches. Others can be added meanwhile."""
        query = (
            "SELECT by_key.key, outcome, content FROM by_key CROSS JOIN answers USING (id)"
            f" WHERE by_key.scope = ? AND by_key.key > ? AND length(by_key.key) = {KEY_BYTES}"
            " AND outcome = 'valid' ORDER BY by_key.key LIMIT 2000"
        )
        last = b""
        while found := self.journal.database.execute(query, (self.scope, last)).fetchall():
            yield list(starmap(Entry, found))
            last = found[-1][0]

    def latest_keys(self, count: int) -> set[bytes]:
        """Return the keys of the last entries that came after the model was last verified."""
        query = "SELECT key FROM answers WHERE scope = ? AND id > ? ORDER BY id DESC LIMIT ?"
        values = self.scope, self.journal.verified(self.scope), count
        return {key for (key,) in self.journal.database.execute(query, values)}

    def distinct(self) -> Iterator[tuple[str, str]]:
        """Yield each different pair of an outcome and its content."""
        query = "SELECT DISTINCT outcome, content FROM answers WHERE scope = ?"
        yield from self.journal.database.execute(query, (self.scope,))

    def delete(self, keys: Iterable[bytes]) -> None:
        """Delete the entries of these keys."""
        with self.journal.database as database:
            database.executemany(
                "DELETE FROM answers"
                " WHERE id IN (SELECT id FROM by_key WHERE scope = ? AND key = ?)",
                ((self.scope, key) for key in keys),
            )


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Open or create a journal, and lock it. On closing, remove it if it holds nothing."""
    if not path.exists():
        path.touch(0o600)  # it holds answers, and a row in its example request
    try:
        with closing(sqlite3.connect(path, timeout=0, check_same_thread=False)) as database:
            _lock_and_create_tables(database, path)
            journal = Journal(path, database)
            try:
                yield journal
            finally:
                jobs_with_output = "SELECT 1 FROM job WHERE head NOT LIKE '%\"output_digests\":[]%'"
                is_kept = journal.is_worth_keeping or journal.has_answers
                if not is_kept and not database.execute(jobs_with_output).fetchone():
                    database.close()
                    path.unlink()
    except sqlite3.Error as error:
        raise _user_error(error, path) from None


@contextmanager
def copy_of_journal(path: Path) -> Iterator[Journal]:
    """Open a temporary copy of a journal, or an empty one if there is none."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        if path.is_file():
            with open_journal(path) as journal, closing(sqlite3.connect(copy)) as target:
                journal.is_worth_keeping = True
                journal.database.backup(target)
        with open_journal(copy) as journal:
            yield journal


def _lock_and_create_tables(database: sqlite3.Connection, path: Path) -> None:
    """Take the lock, and create the tables. Another program's database is left as it is."""
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    if tables and not tables >= {"job", "answers"}:
        raise InputError(f"{path} is a database, but not a journal of evalkit's")
    database.executescript(_PRAGMAS)
    with database:
        database.execute("BEGIN EXCLUSIVE")
        with migrating_journal(database, tables):
            for table in _TABLES:
                database.execute(f"CREATE TABLE IF NOT EXISTS {table}")


def _user_error(error: sqlite3.Error, path: Path) -> EvalkitError:
    """Explain an error of SQLite's: a lock, a full disk, a folder that is read-only, or damage."""
    kind = getattr(error, "sqlite_errorname", "")
    if kind.startswith("SQLITE_BUSY"):
        return InputError(f"another evalkit is writing to {path}")
    if kind.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
        return EvalkitError(
            f"cannot write {path} ({error}): make room on the disk, and go on with --resume"
        )
    if kind.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY")) and not path.is_dir():
        is_file_read_only = path.exists() and not os.access(path, os.W_OK)
        where = path if is_file_read_only else path.parent
        return InputError(f"cannot write to {where}: it is read-only, or permission is denied")
    return InputError(f"{path} cannot be used as a journal: {error}")


def key_of(prompt: str, repeat: int = 0) -> bytes:
    """Return a prompt's key. `repeat` tells apart equal prompts that are each to be sent."""
    salt = repeat.to_bytes(8, signed=True)
    return hashlib.blake2b(prompt.encode(), digest_size=KEY_BYTES, salt=salt).digest()
