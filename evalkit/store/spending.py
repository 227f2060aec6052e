"""A run's file of accounts, which is rewritten before and after each request that has a price."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from evalkit.store.costs import Account
from evalkit.store.facts import Response
from evalkit.store.manifest import PASSES_FOLDER, PREPARATION_FOLDER, SET_ASIDE_FOLDER
from evalkit.store.race import Backend

SPENDING_FILE = "spending.json"
Accounts = dict[str, Account]

_decode = msgspec.json.Decoder(Response).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError)  # another fact, or torn by a crash


def read_accounts(run: Path, backends: Mapping[str, Backend]) -> Accounts:
    """Return the account of each priced backend of a run, at the backend's present prices.

    Where the file lacks one, as in a run of an earlier release, its recorded requests are added up.
    """
    stored = Accounts()
    accounts = {}
    with suppress(OSError, *_UNREADABLE):
        stored = msgspec.json.decode((run / SPENDING_FILE).read_bytes(), type=Accounts)
    for name, backend in backends.items():
        if backend.priced:
            accounts[name] = account = stored.get(name) or _from_the_records(run, name)
            account.price_per_million = backend.price_per_million
            account.price_per_hour = backend.price_per_hour
    return accounts


@contextmanager
def accounts_file(run: Path) -> Iterator[Callable[[Accounts], None]]:
    """Give a function that stores the priced accounts in one write, which survives a kill."""
    path = run / SPENDING_FILE
    file = None
    longest = 0

    def save(accounts: Accounts) -> None:
        nonlocal file, longest
        if priced := {name: account for name, account in accounts.items() if account.priced}:
            if file is None:
                path.touch()
                file = path.open("r+b", buffering=0)
                longest = path.stat().st_size
            file.seek(0)
            longest = file.write(msgspec.json.encode(priced).ljust(longest))

    try:
        yield save
    finally:
        if file:
            file.close()


def _from_the_records(run: Path, backend: str) -> Account:
    """Add up every recorded request to a backend, including checks and passes set aside."""
    account = Account()
    for folder in (PREPARATION_FOLDER, PASSES_FOLDER, SET_ASIDE_FOLDER):
        for path in (run / folder).glob("*.jsonl"):
            with path.open("rb") as lines:
                if _backend_of(lines.readline()) == backend:
                    account.is_partly_recorded = True
                    for line in lines:
                        with suppress(*_UNREADABLE):
                            account.usage.add(_decode(line))
    return account


def _backend_of(header: bytes) -> object:
    """Return the backend that a file's first line names, or None if the line is unreadable."""
    with suppress(*_UNREADABLE, AttributeError):
        start = msgspec.json.decode(header)
        return start.get("condition", start).get("backend")
    return None
