"""Count the tokens and time that each backend bills for, price them, and store the accounts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from evalkit.store.facts import Response
from evalkit.store.manifest import PASSES_FOLDER, PREPARATION_FOLDER, SET_ASIDE_FOLDER
from evalkit.store.race import Backend, Prices

_GATEWAY_TIMEOUT_STATUSES = (408, 504, 524)  # the model may have gone on generating
# The account, the route or the server's capacity is at fault, so no model has read the request.
_UNBILLED_STATUSES = (401, 402, 403, 404, 405, 503, 529)

SPENDING_FILE = "spending.json"

_decode_response = msgspec.json.Decoder(Response).decode
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError)  # another fact, or torn by a crash


def _is_unbilled(response: Response) -> bool:
    """Return whether a failed request was rejected or lost before any model read it."""
    return (
        response.reached_no_model or response.unreachable or response.status in _UNBILLED_STATUSES
    )


class Usage(msgspec.Struct, omit_defaults=True):
    """Running totals of tokens and requests. Only a request that no model read is free."""

    prompt: float = 0
    output: float = 0
    cached: float = 0
    cache_write: float = 0
    answers: int = 0  # with token counts
    uncounted: int = 0  # whole answers without counts
    unfinished: int = 0  # requests that ended before their counts came
    failed: int = 0  # requests that got an error before any output, which some servers bill

    def add(self, response: Response, weight: float = 1) -> bool:
        """Add a response, with its tokens times `weight`. Return whether its cost is known."""
        if response.prompt_tokens and response.output_tokens is not None:
            self.prompt += weight * response.prompt_tokens
            self.output += weight * response.output_tokens
            self.cached += weight * (response.cached_tokens or 0)
            self.cache_write += weight * (response.cache_write_tokens or 0)
            self.answers += 1
        elif not response.failure:
            self.uncounted += 1
            return False
        elif response.chunks or response.status in _GATEWAY_TIMEOUT_STATUSES:
            self.unfinished += 1
            return False
        elif not _is_unbilled(response):
            if response.failure == "server":
                self.failed += 1
            else:
                self.unfinished += 1
            return False
        return True

    def priced_at(self, prices: Prices) -> float:
        """Return the cost of the counted tokens."""
        return prices.of(self.prompt, self.output, self.cached, self.cache_write)

    def cost(self, backend: Backend, seconds: float) -> float | None:
        """Return the cost of the time plus the tokens, or None without prices or counts."""
        prices = backend.price_per_million
        if not backend.priced or (prices and self.uncounted):
            return None
        by_token = self.priced_at(prices) if prices else 0
        return by_token + (backend.price_per_hour or 0) * seconds / 3600


class Tokens(NamedTuple):
    """The most tokens that some requests can be billed for."""

    prompt: int = 0
    output: int = 0

    def plus(self, other: "Tokens", times: int = 1) -> "Tokens":
        """Return these tokens plus `times` times the others."""
        return Tokens(self.prompt + times * other.prompt, self.output + times * other.output)


class Account(msgspec.Struct, omit_defaults=True, kw_only=True):
    """One backend's prices, and the tokens and time that it has used."""

    price_per_million: Prices | None = None
    price_per_hour: float | None = None
    usage: Usage = msgspec.field(default_factory=Usage)
    seconds: float = 0.0  # for which it was in use
    is_partly_recorded: bool = False  # rebuilt from records, so it lacks some time and `unknown`
    unknown: Tokens = Tokens()  # upper bound for the requests whose counts never came
    in_flight: int = 0
    held: Tokens = Tokens()  # upper bound for the requests in flight
    longest_output: int = 0
    longest_reasoning: int = 0
    tokens_a_byte: float = 0.0  # of a prompt, at most

    @property
    def priced(self) -> bool:
        """Whether it has a price, by the hour or by the token."""
        return self.price_per_hour is not None or self.price_per_million is not None

    @property
    def cost(self) -> float | None:
        """The cost of its time and its counted tokens, or None if too much is unknown."""
        prices = self.price_per_million
        usage = self.usage
        if prices and usage.uncounted and (self.is_partly_recorded or not usage.answers):
            return None
        if self.price_per_hour and self.is_partly_recorded:
            return None
        if not prices:
            return self._time_cost
        return self._time_cost + usage.priced_at(prices)

    @property
    def _time_cost(self) -> float:
        return (self.price_per_hour or 0) * self.seconds / 3600

    @property
    def without_counts(self) -> int:
        """How many requests have no token counts, though they may be billed."""
        return self.usage.unfinished + self.usage.uncounted + self.in_flight

    @property
    def at_most(self) -> float:
        """An upper bound on its cost, including the requests that have no token counts."""
        if not (prices := self.price_per_million):
            return self._time_cost
        known = self.usage.priced_at(prices.with_cache_write_price())
        return self._time_cost + known + prices.at_most(*self.unknown.plus(self.held))

    def write_off(self) -> None:
        """Count the requests in flight as unfinished, after a crash or a stop cut them off."""
        self.usage.unfinished += self.in_flight
        self.unknown = self.unknown.plus(self.held)
        self.held = Tokens()
        self.in_flight = 0


class Spent(msgspec.Struct, frozen=True):
    """What the priced backends of some work have cost. Field names are JSON keys."""

    cost: float | None = None  # of the tokens that were counted, and of the time
    cost_at_most: float | None = None  # with what was not counted, or has no price
    requests_cut_off: int = 0
    requests_failed: int = 0  # with an error, and perhaps billed
    unpriced_cache_writes: int = 0  # tokens, which `cost` has at the price of input

    @classmethod
    def of(cls, accounts: Iterable[Account]) -> "Spent":
        """Add up some accounts. The cost is None if there is no price, or a part is unknown."""
        priced = [account for account in accounts if account.priced]
        costs = [account.cost for account in priced]
        if not costs or None in costs:
            return cls()
        by_token = [account for account in priced if account.price_per_million]
        cost_at_most = None
        if not any(
            account.is_partly_recorded and (account.without_counts or account.usage.failed)
            for account in by_token
        ):
            cost_at_most = sum(account.at_most for account in priced)
        return cls(
            cost=sum(filter(None, costs), 0.0),
            cost_at_most=cost_at_most,
            requests_cut_off=sum(account.without_counts for account in by_token),
            requests_failed=sum(account.usage.failed for account in by_token),
            unpriced_cache_writes=sum(
                int(account.usage.cache_write)
                for account in by_token
                if account.price_per_million and account.price_per_million.cache_write is None
            ),
        )


Accounts = dict[str, Account]


def read_accounts(run: Path, backends: Mapping[str, Backend]) -> Accounts:
    """Return the account of each priced backend of a run, at the backend's present prices.

    An account that the file lacks is rebuilt from the backend's recorded requests.
    """
    stored = Accounts()
    accounts = {}
    with suppress(OSError, *_DECODE_ERRORS):
        stored = msgspec.json.decode((run / SPENDING_FILE).read_bytes(), type=Accounts)
    for name, backend in backends.items():
        if backend.priced:
            account = stored.get(name) or _rebuild_account(run, name)
            account.price_per_million = backend.price_per_million
            account.price_per_hour = backend.price_per_hour
            accounts[name] = account
    return accounts


@contextmanager
def accounts_file(run: Path) -> Iterator[Callable[[Accounts], None]]:
    """Yield a function that saves the priced accounts in one write, so as to survive a kill."""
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
            # Padded with spaces, to overwrite all of any longer content.
            longest = file.write(msgspec.json.encode(priced).ljust(longest))

    try:
        yield save
    finally:
        if file:
            file.close()


def _rebuild_account(run: Path, backend: str) -> Account:
    """Add up every recorded request to a backend, including checks and passes set aside."""
    account = Account()
    for folder in (PREPARATION_FOLDER, PASSES_FOLDER, SET_ASIDE_FOLDER):
        for path in (run / folder).glob("*.jsonl"):
            with path.open("rb") as lines:
                if _backend_of(lines.readline()) == backend:
                    account.is_partly_recorded = True
                    for line in lines:
                        with suppress(*_DECODE_ERRORS):
                            account.usage.add(_decode_response(line))
    return account


def _backend_of(header: bytes) -> object:
    """Return the backend that a file's first line names, or None if the line is unreadable."""
    with suppress(*_DECODE_ERRORS, AttributeError):
        start = msgspec.json.decode(header)
        return start.get("condition", start).get("backend")
    return None
