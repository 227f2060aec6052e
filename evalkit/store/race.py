"""The records of a race: its backends, their prices, and the loads, setups and conditions."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from evalkit.task.decode import DECODE_PREFIX
from evalkit.task.variant import DEFAULT_VARIANT

# Above this share of requests without an answer there is no steady state to measure.
FAILING_SHARE = 0.05
# A step in concurrency is flat where log(rate ratio) / log(concurrency ratio) is under this.
MAX_FLAT_SLOPE = 0.15
# The knee is the lowest concurrency with this share of the best rate.
KNEE_SHARE = 0.9
# A rate limit sets the rate where requests are held for this share of their time.
HELD_SHARE = 0.1

MAX_CONCURRENCY = 16_384
EMBEDDED = "embedded"
BATCH_DISCOUNT = 0.5  # off the price of tokens, as most providers give
LEVEL_PLACEHOLDER = "{concurrency}"  # in `start` and `env`
_CACHE_WRITE_PRICE_FACTOR = 1.25  # times the input price, at OpenAI and Anthropic

Level = Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY)]
Levels = Annotated[list[Level], Meta(min_length=1)] | Literal["auto"]
Seconds = Annotated[float, Meta(gt=0, le=7 * 86_400)]
Rate = Annotated[float, Meta(ge=0.001, le=1e6)]
Price = Annotated[float, Meta(ge=0, le=1e9)]

Scalar = str | int | float | bool


class Load(msgspec.Struct, frozen=True, order=True, omit_defaults=True):
    """A concurrency, or arrivals at a rate. Recorded answers have neither."""

    concurrency: int  # under arrivals: the slots that its server is started with, or else 0
    rate: float = 0.0  # requests a second

    @property
    def size(self) -> float:
        """The arrival rate, or else the concurrency."""
        return self.rate or self.concurrency

    @property
    def short(self) -> str:
        """A short name, such as `c4` or `2/s`."""
        if self.rate:
            return f"{self.rate:g}/s"
        return f"c{self.concurrency}" if self.concurrency else "recorded"

    def __str__(self) -> str:
        if self.rate:
            return f"{self.rate:g} requests/s"
        return f"concurrency {self.concurrency}" if self.concurrency else "an unknown load"


class Setup(msgspec.Struct, frozen=True):
    """A backend and the variant that it is asked."""

    backend: str
    variant: str

    def __str__(self) -> str:
        """Name the backend, and the variant unless it is the default or a prompt length."""
        if self.variant == DEFAULT_VARIANT or self.variant.startswith(DECODE_PREFIX):
            return self.backend
        return f"{self.backend} with {self.variant}"

    def under(self, load: Load) -> "Condition":
        """Return the condition of this setup under a load."""
        return Condition(self.backend, self.variant, load)


class Condition(msgspec.Struct, frozen=True):
    """A setup under one load."""

    backend: str
    variant: str
    load: Load

    @property
    def concurrency(self) -> int:
        """The load's concurrency."""
        return self.load.concurrency

    @property
    def setup(self) -> Setup:
        """The backend and the variant, without the load."""
        return Setup(self.backend, self.variant)

    @classmethod
    def recorded(cls, name: str) -> "Condition":
        """Return the condition of answers that were made elsewhere."""
        return cls(name, DEFAULT_VARIANT, Load(0))

    @property
    def is_recorded(self) -> bool:
        """Whether its answers were made elsewhere, so that it has no load and no speed."""
        return not self.load.size

    def on(self, backend: str) -> "Condition":
        """Return the same variant and load on another backend."""
        return msgspec.structs.replace(self, backend=backend)

    def __str__(self) -> str:
        return f"{self.setup} (recorded)" if self.is_recorded else f"{self.setup} at {self.load}"


def replica_of(slot: int, replicas: int) -> int:
    """Return the replica that a slot sends to. Slots are numbered across all workers, in order."""
    return slot % replicas


def is_failing(lost: int, sent: int) -> bool:
    """Return whether all requests were lost, or more than one and more than FAILING_SHARE."""
    return lost == sent > 0 or lost > max(1, FAILING_SHARE * sent)


class Prices(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """The prices of a million tokens."""

    input: Price
    output: Price
    cached: Price | None = None  # as for other input, unless given
    cache_write: Price | None = None  # likewise

    def of(self, prompt: float, output: float, cached: float = 0, cache_write: float = 0) -> float:
        """Return the cost of some tokens. `prompt` includes a cache's reads and writes."""
        cost = (prompt - cached - cache_write) * self.input + output * self.output
        for tokens, price in ((cached, self.cached), (cache_write, self.cache_write)):
            if price is None:
                price = self.input
            cost += tokens * price
        return cost / 1e6

    def with_cache_write_price(self) -> "Prices":
        """Return these prices, with the usual surcharge for a cache write if none is given."""
        if self.cache_write is not None:
            return self
        return msgspec.structs.replace(self, cache_write=_CACHE_WRITE_PRICE_FACTOR * self.input)

    def at_most(self, prompt: float, output: float) -> float:
        """Return the most that some tokens can cost, whatever the cache does with them."""
        dearest = max(self.input, self.cached or 0, self.with_cache_write_price().cache_write or 0)
        return (prompt * dearest + output * self.output) / 1e6


class Backend(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A server and how to reach or start it: a [backends.NAME] table of the race file."""

    url: str | Annotated[list[str], Meta(min_length=1)]
    model: str | None = None
    engine: str | None = None
    concurrency: Levels | None = None
    api_key_env: str | None = None
    headers: dict[str, str] = {}
    proxy: str | None = None
    extra_body: dict[str, Any] = {}
    omit: list[str] = []
    stream: bool = True
    client: Literal["evalkit", "openai"] = "evalkit"
    start: list[str] = []
    env: dict[str, str | int | float] = {}
    start_timeout: Seconds = 1800.0
    slots: Level | None = None
    local: bool | None = None
    weights: str | None = None
    max_per_minute: Annotated[float, Meta(ge=0.01, le=1e9)] | None = None
    price_per_hour: Price | None = None
    price_per_million: Prices | None = None
    batch_discount: Annotated[float, Meta(ge=0, le=1)] = BATCH_DISCOUNT
    max_billed_tokens: Annotated[int, Meta(ge=1)] | None = None  # of an answer, with its reasoning
    settings: dict[str, Any] = {}  # once the race is read, the values that it was given

    @property
    def urls(self) -> list[str]:
        """The addresses of its replicas, or a list of its only address."""
        return [self.url] if isinstance(self.url, str) else self.url

    @property
    def priced(self) -> bool:
        """Whether it has a price, by the hour or by the token."""
        return self.price_per_hour is not None or self.price_per_million is not None

    def at_batch_prices(self) -> "Backend":
        """Return the backend with the prices of its batch route, which is never by the hour."""
        prices = self.price_per_million
        if prices:
            given = msgspec.to_builtins(prices).items()
            prices = Prices(**{key: price * (1 - self.batch_discount) for key, price in given})
        return msgspec.structs.replace(self, price_per_million=prices, price_per_hour=None)

    @property
    def managed(self) -> bool:
        """Whether evalkit starts and stops its server."""
        return bool(self.start) or self.url == EMBEDDED


class Setting(msgspec.Struct, frozen=True):
    """One combination of a backend's `settings`. It is raced as a backend of its own."""

    backend: str
    values: dict[str, Scalar | list[Scalar]]


class Race(msgspec.Struct, frozen=True, kw_only=True):
    """The backends, variants, loads and method of a run: a race file's content."""

    panel: str | None = None
    prompt_tokens: list[Annotated[int, Meta(ge=100, le=1_000_000)]] = []
    concurrency: Levels = msgspec.field(default_factory=lambda: [1, 2, 4, 8])
    rate: list[Rate] | Literal["auto"] = []  # of arrivals, in place of a concurrency
    deadline: Seconds | None = None
    on_time: Annotated[float, Meta(gt=0, lt=1)] = 0.95  # the share that must meet the deadline
    repeats: Annotated[int, Meta(ge=1, le=1000)] = 3
    warmup: Annotated[int, Meta(ge=0, le=1000)] = 3
    method: Literal["steady", "batch"] = "steady"
    cache: Literal["shared", "off"] = "shared"
    timeout: Seconds = 1800.0
    max_reply_mib: Annotated[float, Meta(gt=0, le=1024)] = 8.0
    auto_seconds: Seconds = 600.0
    seed: int = 0
    variants: dict[str, dict[str, Any]] = {}  # keys of a task, laid over the panel's
    backends: dict[str, Backend] = {}

    def levels_of(self, backend: str) -> list[int] | None:
        """Return a backend's concurrency levels in rising order, or None if they are `auto`."""
        levels = self.backends[backend].concurrency or self.concurrency
        return None if levels == "auto" else sorted(set(levels))

    def is_searched(self, backend: str) -> bool:
        """Return whether a backend's loads are found by a search."""
        return self.rate == "auto" or (not self.rate and self.levels_of(backend) is None)


def setting_text(value: object) -> str:
    """Return a setting's value as it is written in a command or a name."""
    if isinstance(value, list):
        return " ".join(map(setting_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def map_values(change: Callable[[Any], Any], settings: Any) -> Any:
    """Return a copy of nested dicts and lists, with `change` applied to every other value."""
    if isinstance(settings, dict):
        return {key: map_values(change, inner) for key, inner in settings.items()}
    if isinstance(settings, list):
        return [map_values(change, inner) for inner in settings]
    return change(settings)
