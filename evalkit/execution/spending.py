"""Count what requests cost, and keep the total under `--max-cost`.

A `Ledger` holds the accounts of a run, and a `Meter` counts one backend's requests. Before a
request is sent, its maximum cost is reserved and saved. So the cap also covers the requests in
flight, and those that a kill cuts off.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from evalkit import clock
from evalkit.errors import InputError
from evalkit.execution.failures import CapReached, stall_limit_s
from evalkit.store.costs import Account, Spent, Tokens
from evalkit.store.facts import Response
from evalkit.store.race import Backend
from evalkit.task.request import PROBE_MAX_TOKENS
from evalkit.task.task import CHAT_TEMPLATE_TOKENS
from evalkit.text import figure

_HEADROOM_FACTOR = 2  # times the largest count so far, since a server may bill over a limit
_UNCAPPED_OUTPUT_TOKENS = 2048  # for a request that has no cap on its answer
_DECISION_OUTPUT_TOKENS = 256  # for one question, which has no cap and needs no more
_OVERRUN_ALLOWANCE_TOKENS = 64  # tokens over an answer's cap that a server may add of its own
_TIME_CHECK_EVERY_S = 1
_STOP_MARGIN_S = 4
T = TypeVar("T")


class _Caps(msgspec.Struct):
    """The fields of a request's body that limit its answer."""

    max_completion_tokens: Any = None
    max_tokens: Any = None
    options: Any = None
    n: Any = None
    questions: list[Any] | dict[str, Any] | None = None


_decode_caps = msgspec.json.Decoder(_Caps).decode


class RequestSize(NamedTuple):
    """The figures that bound a request's tokens."""

    body_bytes: int  # a token is at least a byte
    output_cap: int | None
    is_dialect_trial: bool  # so the server may ignore its cap

    @classmethod
    def of(cls, body: bytes, *, is_dialect_trial: bool) -> "RequestSize":
        """Read them from the encoded body, since a backend's settings may change the caps."""
        caps = _decode_caps(body)
        if caps.questions:  # a server may read the item once for each
            count = len(caps.questions)
            return cls(count * len(body), count * _DECISION_OUTPUT_TOKENS, is_dialect_trial)
        given = [caps.max_completion_tokens, caps.max_tokens]
        if isinstance(caps.options, dict):  # Ollama's
            given.append(caps.options.get("num_predict"))
        cap = max((cap for cap in given if isinstance(cap, int) and cap > 0), default=None)
        if cap and isinstance(caps.n, int):
            cap *= caps.n
        return cls(len(body), cap, is_dialect_trial)


class Hold(NamedTuple):
    """The tokens that are reserved for one request."""

    size: RequestSize
    tokens: Tokens
    test_cap: int  # unless 0, a copy with this cap is to be sent first, under this hold


class RemoteMeter(NamedTuple):
    """A worker's link to the `Meter` of a priced backend."""

    reserve: Callable[[RequestSize, bool], Awaitable[Hold]]
    settle: Callable[[Hold, Response], None]


def require_prices(cap: float | None, backends: Mapping[str, Backend]) -> None:
    """Raise InputError if a cap is not a positive amount, or a backend under it has no price."""
    if cap is None:
        return
    if isinstance(cap, bool) or not isinstance(cap, int | float) or not 0 < cap < math.inf:
        raise InputError(f"--max-cost is an amount above 0, such as 20, and not {cap!r}")
    for name, backend in backends.items():
        if not backend.priced:
            raise InputError(
                f"--max-cost needs prices, and {name} has none: give --price IN,OUT, which is "
                "0,0 if it is free"
            )


class Ledger:
    """The accounts of one run or job, and their cap. Time is charged to the backend last used."""

    def __init__(
        self,
        accounts: dict[str, Account],
        cap: float | None = None,
        store: Callable[[dict[str, Account]], None] = lambda _: None,
        since: float | None = None,
    ) -> None:
        self.accounts = accounts
        self.cap = cap
        self._store = store
        self._counted_until = clock.now() if since is None else since
        self._charged: Account | None = None
        self._waiting: list[asyncio.Future[None]] = []
        self.is_exhausted = False
        for account in accounts.values():
            account.write_off()

    def meter(self, key: str, backend: Backend) -> "Meter":
        """Return the meter of an account, which gets the backend's prices."""
        account = self.accounts.setdefault(key, Account())
        account.price_per_million = backend.price_per_million
        account.price_per_hour = backend.price_per_hour
        return Meter(self, account, backend.max_billed_tokens)

    @property
    def spent(self) -> Spent:
        """What all of the work has cost so far."""
        return Spent.of(self.accounts.values())

    @property
    def in_flight(self) -> int:
        """The requests that are reserved and not yet settled."""
        return sum(account.in_flight for account in self.accounts.values())

    def charge_time_to(self, account: Account | None) -> None:
        """Charge the time so far to the current account, and from now on to `account`."""
        if self._charged:
            now = clock.now()
            self._charged.seconds += now - self._counted_until
            self._counted_until = now
        self._charged = account

    def left(self) -> float:
        """Return how much of the cap is neither spent nor reserved."""
        self.charge_time_to(self._charged)
        return (self.cap or math.inf) - sum(account.at_most for account in self.accounts.values())

    def save(self) -> None:
        """Store the accounts, and wake the requests that wait for room under the cap."""
        self.charge_time_to(self._charged)
        waiting = self._waiting
        self._waiting = []
        for future in waiting:
            if not future.done():
                future.set_result(None)
        self._store(self.accounts)

    def within_the_cap(self, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """Wrap a coroutine so that it is stopped before an hourly price passes the cap."""
        if self.cap is None:
            return work
        return self._run_within_cap(work)

    async def _run_within_cap(self, work: Coroutine[Any, Any, T]) -> T:
        """Await the work, and raise CapReached when its time is about to pass the cap."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_TIME_CHECK_EVERY_S))[0]:
                price = self._charged.price_per_hour if self._charged else None
                if price and self.left() < price * _STOP_MARGIN_S / 3600:
                    raise CapReached(self.stop_message("its time, which is priced by the hour,"))
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            self.charge_time_to(None)

    def stop_message(self, what_follows: str) -> str:
        """Say what has been spent, and that `what_follows` could pass the cap."""
        cap = self.cap or 0.0
        most = cap - self.left()
        cost = self.spent.cost
        if cost is None:
            cost = most
        so_far = figure(cost)
        if figure(most) != so_far:
            so_far += f" (up to {figure(most)}, with what was not counted)"
        return (
            f"it has cost {so_far}, and {what_follows} could pass --max-cost {cap:g}, which must "
            "be raised to go on"
        )

    async def wait_for_change(self) -> None:
        """Wait until the accounts have changed."""
        self._waiting.append(future := asyncio.get_running_loop().create_future())
        await future


class Meter:
    """Counts the requests to one backend in its account."""

    def __init__(self, ledger: Ledger, account: Account, max_billed_tokens: int | None) -> None:
        self._ledger = ledger
        self._account = account
        self._slowest_s = 1.0
        self._max_billed_tokens = max_billed_tokens  # tokens of one answer, where the user says
        self._cap_test: Literal["due", "sent", "done"] = "due"  # whether a cap limits reasoning
        self._overrun = ""  # describes an answer that was billed for more than its cap
        self.is_priced = account.priced
        self.usage = account.usage
        self._uncounted_before = account.usage.uncounted

    def start_charging_time(self) -> None:
        """Charge the time from now on to this backend."""
        self._ledger.charge_time_to(self._account)

    async def reserve(self, size: RequestSize, may_wait: bool) -> Hold:
        """Reserve the most that a request can cost, or raise CapReached at the cap.

        A job `may_wait` for room. A timed pass may not, since that would lower its load.
        """
        ledger = self._ledger
        account = self._account
        if ledger.cap is not None:
            await self._wait_for_room(size, may_wait)
        is_unbounded = ledger.cap and account.price_per_million and not self._max_billed_tokens
        test_cap = 0
        if is_unbounded and self._cap_test == "due" and not size.is_dialect_trial:
            test_cap = min(PROBE_MAX_TOKENS, math.ceil(account.longest_reasoning / 2))
        hold = Hold(size, self._max_tokens(size), test_cap)
        if test_cap:
            self._cap_test = "sent"
        account.held = account.held.plus(hold.tokens)
        account.in_flight += 1
        ledger.save()
        return hold

    def settle(self, hold: Hold, response: Response) -> None:
        """Release a request's hold, and count its response instead."""
        account = self._account
        account.held = account.held.plus(hold.tokens, -1)
        account.in_flight -= 1
        self._count(hold, response)
        self._ledger.save()

    def most_cost(self, size: RequestSize) -> float:
        """Return the most that a request's tokens can cost. Raises InputError if unknown."""
        if not (prices := self._account.price_per_million):
            return 0.0
        self._require_bounds(size)
        return prices.at_most(*self._max_tokens(size))

    def count_unreserved(self, size: RequestSize, response: Response) -> None:
        """Count a response that came in a batch. The caller saves the ledger."""
        self._count(Hold(size, self._max_tokens(size), 0), response)

    def _count(self, hold: Hold, response: Response) -> None:
        """Add a response's tokens to the account, or the most that they can be if it has none."""
        account = self._account
        if not self.usage.add(response):
            account.unknown = account.unknown.plus(hold.tokens)
        self._note_output(hold, response)
        account.longest_output = max(account.longest_output, response.output_tokens or 0)
        tokens_per_byte = (response.prompt_tokens or 0) / hold.size.body_bytes
        account.tokens_a_byte = max(account.tokens_a_byte, tokens_per_byte)
        if not response.failure:
            self._slowest_s = max(self._slowest_s, response.latency_s)

    def write_off(self) -> None:
        """Give up on the requests in flight, whose worker has gone."""
        self._account.write_off()
        if self._cap_test == "sent":
            self._cap_test = "due"

    def _note_output(self, hold: Hold, response: Response) -> None:
        """Note whether an answer was billed for reasoning, and for more than its cap."""
        billed = response.output_tokens or 0
        cap = hold.test_cap or hold.size.output_cap
        account = self._account
        account.longest_reasoning = max(account.longest_reasoning, response.reasoning_tokens or 0)
        if hold.test_cap:
            self._cap_test = "done"
        allowance = 1 if response.reasoning_tokens else _OVERRUN_ALLOWANCE_TOKENS
        may_exceed_cap = hold.size.is_dialect_trial or self._max_billed_tokens
        if cap and billed > cap + allowance and not may_exceed_cap:
            self._overrun = f"{billed:,} tokens under a cap of {cap:,}"

    def _max_tokens(self, size: RequestSize) -> Tokens:
        """Return the most tokens that a request of this size is expected to be billed for."""
        account = self._account
        tokens_per_byte = max(_HEADROOM_FACTOR * account.tokens_a_byte, 1)
        output = max(
            size.output_cap or _UNCAPPED_OUTPUT_TOKENS, _HEADROOM_FACTOR * account.longest_output
        )
        if self._max_billed_tokens:
            output = max(self._max_billed_tokens, size.output_cap or 0, account.longest_output)
        return Tokens(math.ceil(tokens_per_byte * size.body_bytes) + CHAT_TEMPLATE_TOKENS, output)

    async def _wait_for_room(self, size: RequestSize, may_wait: bool) -> None:
        """Return once a request fits under the cap.

        Raises CapReached if it does not fit and no request is in flight any more.
        """
        ledger = self._ledger
        account = self._account
        while True:
            prices = account.price_per_million
            if prices and not (self._overrun and ledger.in_flight):
                self._require_bounds(size)
            needed = prices.at_most(*self._max_tokens(size)) if prices else 0.0
            needed += (account.price_per_hour or 0) * stall_limit_s(self._slowest_s) / 3600
            is_blocked = ledger.is_exhausted or (prices and self._overrun)
            has_room = not is_blocked and needed <= ledger.left()
            # A job's first request goes alone, to show whether and how tokens are counted.
            awaits_first_answer = may_wait and prices and not self.usage.answers
            must_go_alone = awaits_first_answer or self._cap_test == "sent"
            if has_room and not (must_go_alone and account.in_flight):
                return
            ledger.is_exhausted |= not has_room and not may_wait
            if not ledger.in_flight:
                further = f"further requests, at up to {figure(needed)} each,"
                raise CapReached(ledger.stop_message(further))
            await ledger.wait_for_change()

    def _require_bounds(self, size: RequestSize) -> None:
        """Raise InputError if a request's cost has no bound, or the server counts no tokens."""
        if self.usage.uncounted > self._uncounted_before and not self.usage.answers:
            raise InputError(
                "--max-cost needs a server that counts tokens, and this one's answer had no "
                "counts; some give them only with stream = false"
            )
        if self._max_billed_tokens:
            return
        if self._overrun:
            raise InputError(
                f"--max-cost cannot be kept, as the server billed {self._overrun}: give the "
                "backend max_billed_tokens in the race file, which is the most that the model can "
                f"write in one answer, with its reasoning. "
                f"It has cost {figure(self._ledger.spent.cost or 0)} so far"
            )
        if size.output_cap is None:
            raise InputError(
                "--max-cost needs a cap on each answer, and these requests have none: put "
                "max_tokens in your batch file's bodies, or take it off the backend's omit list"
            )
