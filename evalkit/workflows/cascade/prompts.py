"""A queue's distinct prompts, which a cascade reads in any order."""

import hashlib
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from os.path import commonprefix

import msgspec
import numpy as np
from numpy.typing import NDArray

from evalkit.store.cascades import Numbers
from evalkit.store.journal import KEY_BYTES
from evalkit.workflows.label.backlog import Row

_KEY = f"S{KEY_BYTES}"
_STUDENT_CHARS = 4000  # of a row, that a student reads
_decode = msgspec.msgpack.Decoder(tuple[int, str, str]).decode


class Prompts:
    """The prompts that can be sent, numbered in the order of their keys, in a temporary file.

    So their numbers do not depend on the order of the queue's rows.
    """

    def __init__(self, rows: Iterable[tuple[Row, list[str]]]) -> None:
        """Take each row as it is rendered, and its own texts."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        keys = bytearray()
        ends = array("q", [0])
        self.unsendable: dict[bytes, Row] = {}
        shared = None  # what every text begins with, such as a batch file's instruction
        for row, texts in rows:
            if row.outcome:
                self.unsendable.setdefault(row.key, row)
                continue
            keys += row.key
            stored = row.position, row.prompt, (text := "\n".join(texts))
            if shared is None or not text.startswith(shared):
                shared = commonprefix([text if shared is None else shared, text])  # noqa: RUF071
            ends.append(ends[-1] + self._file.write(msgspec.msgpack.encode(stored)))
        self._ends = ends
        start = (shared or "").rfind(" ") + 1
        self._own_part = slice(start, start + _STUDENT_CHARS)
        self._keys, self._first_row, self.weights = np.unique(
            np.frombuffer(keys, _KEY), return_index=True, return_counts=True
        )
        self.rows = int(self.weights.sum())
        self.digest = hashlib.sha256(self._keys.tobytes() + self.weights.tobytes()).hexdigest()
        # As a random order of the rows first meets each prompt.
        self.shuffled: Numbers = np.argsort(self.random("order").exponential(1 / self.weights))

    def __len__(self) -> int:
        return len(self._keys)

    def random(self, purpose: str) -> np.random.Generator:
        """Return random numbers that depend only on the prompts and the purpose."""
        return np.random.default_rng(list(f"{self.digest} {purpose}".encode()))

    def keys(self, numbers: Numbers) -> list[bytes]:
        """Return the journal's key of each prompt."""
        return [key.ljust(KEY_BYTES, b"\0") for key in self._keys[numbers].tolist()]

    def find(self, joined_keys: bytes) -> tuple[Numbers, NDArray[np.bool_]]:
        """Return the numbers of the keys that are the queue's, and which keys those are."""
        keys = np.frombuffer(joined_keys, _KEY)
        is_here = np.isin(keys, self._keys)
        return np.searchsorted(self._keys, keys[is_here]), is_here

    def row(self, number: int) -> Row:
        """Return the first row that has a prompt."""
        position, prompt, _ = self._stored(number)
        return Row(position, self._keys[number].ljust(KEY_BYTES, b"\0"), prompt)

    def texts(self, numbers: Numbers) -> Iterator[str]:
        """Yield what a student reads of each prompt: its text, less what all begin with."""
        return (self._stored(number)[2][self._own_part] for number in numbers)

    def close(self) -> None:
        """Delete the temporary file."""
        self._file.close()

    def _stored(self, number: int) -> tuple[int, str, str]:
        row = self._first_row[number]
        self._file.seek(start := self._ends[row])
        return _decode(self._file.read(self._ends[row + 1] - start))
