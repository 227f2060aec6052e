"""The rows that still need an answer, as the requests that would give them one."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from evalkit.data.limits import BATCH_BYTES, MAX_ITEM_CHARS
from evalkit.execution.backlog import Work
from evalkit.store.journal import KEY_BYTES, Answers, Entry
from evalkit.task.prompts import renderer
from evalkit.task.variant import TaskVariant

_ROWS_AT_A_TIME = 16  # more would keep the replies that arrive meanwhile waiting
_HELD_CHARS = 4 * BATCH_BYTES


class Row(NamedTuple):
    """A row's prompt, and its key in the journal."""

    position: int  # in the queue, from 0
    key: bytes
    prompt: str  # or, with an outcome, the cause
    outcome: str | None = None  # of a row that cannot be sent


def key_of(prompt: str, repeat: int = 0) -> bytes:
    """Return a prompt's key. `repeat` tells apart equal prompts that are each to be sent."""
    salt = repeat.to_bytes(8, signed=True)
    return hashlib.blake2b(prompt.encode(), digest_size=KEY_BYTES, salt=salt).digest()


def rendered(
    variant: TaskVariant, fields: list[str], texts: Iterable[tuple[int, list[str]]]
) -> Iterator[Row]:
    """Render each row's texts. Equal prompts share a key, unless the task draws at random."""
    render = renderer(variant.task.template)
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:  # a temporary file
        seen.execute("CREATE TABLE seen (key BLOB PRIMARY KEY, times INTEGER) WITHOUT ROWID")
        for position, row_texts in texts:
            outcome = None
            if not (length := sum(map(len, row_texts))):
                outcome = "no_text"
                prompt = "it has no text"
            elif length > MAX_ITEM_CHARS:
                outcome = "too_long"
                prompt = f"it is over {MAX_ITEM_CHARS:,} characters"
            else:
                try:
                    prompt = render(str(position + 1), dict(zip(fields, row_texts, strict=True)))
                except Exception as error:  # a template can raise whatever its filters raise
                    outcome = "template_error"
                    prompt = str(error)
            key = key_of(prompt, -1 if outcome else 0)
            if variant.task.temperature and not outcome:
                count = "INSERT INTO seen VALUES (?, 0) ON CONFLICT DO UPDATE SET times = times + 1"
                seen.execute(count, (key,))
                (times,) = seen.execute("SELECT times FROM seen WHERE key = ?", (key,)).fetchone()
                key = key_of(prompt, times)
            yield Row(position, key, prompt, outcome)


class Step(NamedTuple):
    """What to do about a few more rows."""

    works: list[Work]
    unsendable: list[Entry]
    passed_over: int  # rows that need no request of their own


class Backlog:
    """Turns rows into requests, and keeps track of those that await an answer."""

    def __init__(self, variant: TaskVariant, answers: Answers, concurrency: int) -> None:
        self._variant = variant
        self._answers = answers
        self._fewest_held = 2 * concurrency * variant.pack_size
        self._awaited: dict[str, Row] = {}  # by the id under which each is sent
        self._awaited_keys: set[bytes] = set()
        self._held_chars = 0

    @property
    def is_full(self) -> bool:
        """Whether the rows that await an answer fill both the slots and their share of memory."""
        return self._held_chars > _HELD_CHARS and len(self._awaited) >= self._fewest_held

    def steps(self, runs: Iterable[Iterable[Row]]) -> Iterator[Step]:
        """Yield the requests for the rows that have no entry, each prompt once.

        A pack holds neighbouring rows of one run.
        """
        shape = self._variant.shape
        size = self._variant.pack_size
        for run in runs:
            pack: dict[str, str] = {}
            for rows in a_few_at_a_time(run):
                known = self._answers.get([row.key for row in rows])
                works = []
                unsendable = []
                asked = 0
                for row in rows:
                    if row.key in known or row.key in self._awaited_keys:
                        continue
                    if row.outcome:
                        unsendable.append(Entry(row.key, row.outcome, json.dumps(row.prompt)))
                        continue
                    self._await(row_id := str(row.position + 1), row)
                    pack[row_id] = row.prompt
                    asked = asked + 1
                    if len(pack) == size:
                        works.append(Work(shape.requests(pack, 0)[0], pack))
                        pack = {}
                yield Step(works, unsendable, len(rows) - asked)
            if pack:
                yield Step([Work(shape.requests(pack, 0)[0], pack)], [], 0)

    def key_of(self, row_id: str) -> bytes:
        """Return the key of a row that awaits an answer."""
        return self._awaited[row_id].key

    def prompt_of(self, row_id: str) -> str:
        """Return the prompt of a row that awaits an answer."""
        return self._awaited[row_id].prompt

    def settle(self, row_id: str) -> None:
        """Note that a row's outcome is in the journal."""
        row = self._awaited.pop(row_id)
        self._awaited_keys.remove(row.key)
        self._held_chars -= len(row.prompt)

    def _await(self, row_id: str, row: Row) -> None:
        self._awaited[row_id] = row
        self._awaited_keys.add(row.key)
        self._held_chars += len(row.prompt)


def a_few_at_a_time(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Yield the rows in batches that are small in number and in size."""
    few = []
    chars = 0
    for row in rows:
        few.append(row)
        if len(few) == _ROWS_AT_A_TIME or (chars := chars + len(row.prompt)) > BATCH_BYTES:
            yield few
            few = []
            chars = 0
    if few:
        yield few
