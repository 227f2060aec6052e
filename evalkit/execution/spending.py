"""Count what requests cost, and keep that under `--max-cost`.

Before a request goes out, the most that it can cost is set aside and stored. So the cap holds for
the requests in flight, and for those that a kill cuts off.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from evalkit import clock
from evalkit.errors import InputError
from evalkit.execution.failures import WorkStopped, stall_limit_s
from evalkit.store.costs import Account, Spent, Tokens
from evalkit.store.facts import Response
from evalkit.store.race import Backend
from evalkit.task.request import SMALL_CAP
from evalkit.task.task import CHAT_TEMPLATE_TOKENS
from evalkit.text import figure

_OVER_THE_LARGEST = 2  # seen so far, where a server bills more than a request should allow
_USUAL_OUTPUT = 2048  # for a request that has no cap on its answer
_MISCOUNTED = 64  # tokens over an answer's cap that a server may add of its own
_LOOK_EVERY_S = 1
_TO_STOP_S = 4
T = TypeVar("T")


class _Caps(msgspec.Struct):
    """The fields of a request's body that limit its answer."""

    max_completion_tokens: Any = None
    max_tokens: Any = None
    options: Any = None
    n: Any = None


_decode_caps = msgspec.json.Decoder(_Caps).decode


class Size(NamedTuple):
    """What bounds a request's tokens."""

    body_bytes: int  # a token is at least a byte
    output_cap: int | None
    is_trial: bool  # of a form of request, whose cap the server may ignore

    @classmethod
    def of(cls, body: bytes, *, is_trial: bool) -> "Size":
        """Read it from the very body that is sent, since a backend's settings may change that."""
        caps = _decode_caps(body)
        ollamas = caps.options.get("num_predict") if isinstance(caps.options, dict) else None
        given = caps.max_completion_tokens, caps.max_tokens, ollamas
        cap = max((cap for cap in given if isinstance(cap, int) and cap > 0), default=None)
        return cls(len(body), cap and cap * (caps.n if isinstance(caps.n, int) else 1), is_trial)


class Hold(NamedTuple):
    """What is set aside for one request."""

    size: Size
    tokens: Tokens
    test_cap: int  # unless 0, a copy with this cap is to be sent first, under this hold


class RemoteMeter(NamedTuple):
    """A worker's link to the `Meter` of a priced backend."""

    reserve: Callable[[Size, bool], Awaitable[Hold]]
    settle: Callable[[Hold, Response], None]


def require_prices(cap: float | None, backends: Mapping[str, Backend]) -> None:
    """Raise InputError unless a cap, if one is given, is an amount that every backend can count."""
    if cap is None:
        return
    if isinstance(cap, bool) or not isinstance(cap, int | float) or not 0 < cap < math.inf:
        raise InputError(f"--max-cost is an amount above 0, such as 20, and not {cap!r}")
    for name in (name for name, backend in backends.items() if not backend.priced):
        raise InputError(
            f"--max-cost needs prices, and {name} has none: give it price_per_million in the race "
            "file, or price_per_hour = 0 if it is free"
        )


class Ledger:
    """The accounts of one run or job, and their cap. Time counts for the backend last used."""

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
        self._in_use: Account | None = None
        self._waiting: list[asyncio.Future[None]] = []
        self.is_used_up = False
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

    def turn_to(self, account: Account | None) -> None:
        """Count the time so far, and from now on count it for this account."""
        if self._in_use:
            now = clock.now()
            self._in_use.seconds += now - self._counted_until
            self._counted_until = now
        self._in_use = account

    def left(self) -> float:
        """Return how much of the cap is neither spent nor set aside."""
        self.turn_to(self._in_use)
        return (self.cap or math.inf) - sum(account.at_most for account in self.accounts.values())

    def save(self) -> None:
        """Store the accounts, and let the requests that wait for room look again."""
        self.turn_to(self._in_use)
        waiting = self._waiting
        self._waiting = []
        for future in waiting:
            if not future.done():
                future.set_result(None)
        self._store(self.accounts)

    def within_the_cap(self, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """Return the work, which is now stopped before a price by the hour passes the cap."""
        return work if self.cap is None else self._watching_the_time(work)

    async def _watching_the_time(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_LOOK_EVERY_S))[0]:
                price = self._in_use.price_per_hour if self._in_use else None
                if price and self.left() < price * _TO_STOP_S / 3600:
                    raise WorkStopped(self.why_it_stopped("its time, which is priced by the hour,"))
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            self.turn_to(None)

    def why_it_stopped(self, what_follows: str) -> str:
        """Say what has been spent, and that `what_follows` could pass the cap."""
        cap = self.cap or 0.0
        most = cap - self.left()
        so_far = figure(cost if (cost := self.spent.cost) is not None else most)
        if figure(most) != so_far:
            so_far += f" (up to {figure(most)}, with what was not counted)"
        return (
            f"it has cost {so_far}, and {what_follows} could pass --max-cost {cap:g}, which must "
            "be raised to go on"
        )

    async def next_settlement(self) -> None:
        """Wait until the accounts have changed."""
        self._waiting.append(future := asyncio.get_running_loop().create_future())
        await future


class Meter:
    """Counts the requests to one backend in its account."""

    def __init__(self, ledger: Ledger, account: Account, most_billed: int | None) -> None:
        self._ledger = ledger
        self._account = account
        self._slowest_s = 1.0
        self._most_billed = most_billed  # tokens of one answer, where the user says
        self._cap_test: Literal["due", "sent", "done"] = "due"  # whether a cap limits reasoning
        self._overrun = ""  # describes an answer that was billed for more than its cap
        self.is_priced = account.priced
        self.usage = account.usage
        self._uncounted_before = account.usage.uncounted

    def begin_turn(self) -> None:
        """Count the time from now on for this backend."""
        self._ledger.turn_to(self._account)

    async def reserve(self, size: Size, may_wait: bool) -> Hold:
        """Set aside the most that a request can cost, or raise WorkStopped at the cap.

        A job `may_wait` for room. A timed pass may not, since that would lower its load.
        """
        ledger = self._ledger
        account = self._account
        if ledger.cap is not None:
            await self._wait_for_room(size, may_wait)
        is_unbounded = ledger.cap and account.price_per_million and not self._most_billed
        tests = is_unbounded and self._cap_test == "due" and not size.is_trial
        test_cap = min(SMALL_CAP, math.ceil(account.longest_reasoning / 2)) if tests else 0
        hold = Hold(size, self._most_tokens(size), test_cap)
        if test_cap:
            self._cap_test = "sent"
        account.held = account.held.plus(hold.tokens)
        account.in_flight += 1
        ledger.save()
        return hold

    def settle(self, hold: Hold, response: Response) -> None:
        """Count a response, in place of what was set aside for it."""
        account = self._account
        is_known = self.usage.add(response)
        account.held = account.held.plus(hold.tokens, -1)
        account.in_flight -= 1
        if not is_known:
            account.unknown = account.unknown.plus(hold.tokens)
        self._note_the_output(hold, response)
        account.longest_output = max(account.longest_output, response.output_tokens or 0)
        a_byte = (response.prompt_tokens or 0) / hold.size.body_bytes
        account.tokens_a_byte = max(account.tokens_a_byte, a_byte)
        self._slowest_s = max(self._slowest_s, 0 if response.failure else response.latency_s)
        self._ledger.save()

    def write_off(self) -> None:
        """Give up on the requests in flight, whose worker has gone."""
        self._account.write_off()
        self._cap_test = "due" if self._cap_test == "sent" else self._cap_test

    def _note_the_output(self, hold: Hold, response: Response) -> None:
        """Note whether an answer was billed for reasoning, and for more than its cap."""
        billed = response.output_tokens or 0
        cap = hold.test_cap or hold.size.output_cap
        account = self._account
        account.longest_reasoning = max(account.longest_reasoning, response.reasoning_tokens or 0)
        self._cap_test = "done" if hold.test_cap else self._cap_test
        allowance = 1 if response.reasoning_tokens else _MISCOUNTED
        if cap and billed > cap + allowance and not (hold.size.is_trial or self._most_billed):
            self._overrun = f"{billed:,} tokens under a cap of {cap:,}"

    def _most_tokens(self, size: Size) -> Tokens:
        account = self._account
        a_byte = max(_OVER_THE_LARGEST * account.tokens_a_byte, 1)
        output = max(size.output_cap or _USUAL_OUTPUT, _OVER_THE_LARGEST * account.longest_output)
        if self._most_billed:
            output = max(self._most_billed, size.output_cap or 0, account.longest_output)
        return Tokens(math.ceil(a_byte * size.body_bytes) + CHAT_TEMPLATE_TOKENS, output)

    async def _wait_for_room(self, size: Size, may_wait: bool) -> None:
        """Return once a request fits under the cap. To stop, first let those in flight end."""
        ledger = self._ledger
        account = self._account
        while True:
            prices = account.price_per_million
            if prices and not (self._overrun and ledger.in_flight):
                self._require_bounds(size)
            needed = prices.at_most(*self._most_tokens(size)) if prices else 0.0
            needed += (account.price_per_hour or 0) * stall_limit_s(self._slowest_s) / 3600
            has_room = (
                not (ledger.is_used_up or (prices and self._overrun)) and needed <= ledger.left()
            )
            # A job's first goes alone, to show that tokens are counted, and how.
            awaits_the_first = may_wait and prices and not self.usage.answers
            if has_room and not (
                account.in_flight and (awaits_the_first or self._cap_test == "sent")
            ):
                return
            ledger.is_used_up |= not has_room and not may_wait
            if not ledger.in_flight:
                further = f"further requests, at up to {figure(needed)} each,"
                raise WorkStopped(ledger.why_it_stopped(further))
            await ledger.next_settlement()

    def _require_bounds(self, size: Size) -> None:
        """Raise InputError if nothing bounds a request's cost, or nothing will tell it."""
        if self.usage.uncounted > self._uncounted_before and not self.usage.answers:
            raise InputError(
                "--max-cost needs a server that counts tokens, and this one's answer had no "
                "counts; some give them only with stream = false"
            )
        if self._most_billed:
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
