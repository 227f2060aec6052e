"""The lines of a pass file and of a preparation file. They hold what happened, never a score."""

from typing import Literal

import msgspec

from evalkit.store.manifest import Stage
from evalkit.store.race import Condition
from evalkit.task.request import Phase

# Why a request has no complete answer. Only an unscored request is ever "abandoned". A request is
# "unsent" if a growing backlog ended its pass.
Failure = Literal["timeout", "connection", "server", "cut", "size", "abandoned", "unsent"]
# Why a request was sent. Lead-ins and filler keep a server full around the scored requests.
# A "throttled" request met a rate limit, and was sent again. A "cut-short" one was ended before its
# label was certain, and was sent again in full. A "copy" has a unique prefix, and is timed in place
# of a scored request whose text the server may have cached.
Role = Literal[
    "scored", "copy", "lead-in", "filler", "warm-up", "check", "search", "throttled", "cut-short"
]
# How a pass keeps its server full while it is timed: with lead-ins and filler ("padded"), with its
# own first and last rows ("own_rows"), or not at all ("burst"). With "none" it gives labels only.
Timing = Literal["padded", "own_rows", "burst", "none"]
TransportName = Literal["lean", "aiohttp", "openai"]
PADDING = ("lead-in", "filler")
_RATE_LIMIT_CODES = {"429", "rate_limit_exceeded", "rate_limit_error", "too_many_requests"}
_MAX_PLAUSIBLE_TOKENS = 100_000_000


def _in_range_or_none(count: int | None, least: int, most: int) -> int | None:
    """Return a count if it lies between `least` and `most`, and otherwise None."""
    return count if count is not None and least <= count <= most else None


class PassStart(msgspec.Struct, tag="start", kw_only=True):
    """The first line of a pass file."""

    condition: Condition
    round: int  # from 1
    started: str
    server_slots: int | None = None
    stage: Stage | None = None  # in a tune, whose passes each hold some of the rows
    timing: Timing = "padded"


class SearchStart(msgspec.Struct, tag="search"):
    """In a preparation file: the requests that follow try this condition."""

    condition: Condition


class Response(msgspec.Struct, tag="response", kw_only=True, omit_defaults=True, gc=False):
    """One request. `sent_s` counts from the start of the load; other times, from the send."""

    role: Role
    items: tuple[str, ...] = ()  # the ids that it asked about
    phase: Phase | None = None  # in a decode run
    worker: int = 0
    replica: int = 0
    sent_s: float = 0.0
    slot_s: float = 0.0  # how long the slot was taken, the client's own work included
    held_s: float = 0.0  # before it was sent, for a rate limit
    late_s: float = 0.0  # under arrivals: how long after it was due it was sent, holds aside
    latency_s: float = 0.0
    first_token_s: float | None = None
    first_answer_s: float | None = None
    last_token_s: float | None = None
    median_gap_s: float | None = None  # between chunks, which need not be tokens
    chunks: int = 0
    status: int | None = None
    model: str = ""  # as the reply names it
    reply_id: str = ""
    unreachable: bool = False  # no connection could be opened
    cache_hit: bool = False  # a header says that the whole reply was a stored one
    retry_after_s: float | None = None  # as an error's headers ask
    failure: Failure | None = None
    error: str = ""
    error_code: str = ""  # the codes and types in the error's body, separated by spaces
    stalled: bool = False  # it was out for far longer than any other request
    text: str = ""
    reasoning: str = ""
    refusal: str = ""
    finish_reason: str | None = None
    confidences: tuple[float | None, ...] = ()  # of each item's label, where they were asked for
    confidence_problem: str = ""
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None  # like the cached ones, a part of the prompt's
    reasoning_tokens: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    server_decode_s: float | None = None
    server_load_s: float | None = None  # of the model, as the server says

    def drop_impossible_counts(self) -> None:
        """Set to None each token count that cannot be true, such as that of an empty prompt."""
        min_output = 1 if self.text or self.reasoning else 0
        self.prompt_tokens = _in_range_or_none(self.prompt_tokens, 1, _MAX_PLAUSIBLE_TOKENS)
        self.cached_tokens = _in_range_or_none(self.cached_tokens, 0, self.prompt_tokens or -1)
        self.cache_write_tokens = _in_range_or_none(
            self.cache_write_tokens, 0, self.uncached_tokens or -1
        )
        self.output_tokens = _in_range_or_none(
            self.output_tokens, min_output, _MAX_PLAUSIBLE_TOKENS
        )
        self.reasoning_tokens = _in_range_or_none(self.reasoning_tokens, 0, _MAX_PLAUSIBLE_TOKENS)
        self.drafted_tokens = _in_range_or_none(self.drafted_tokens, 0, _MAX_PLAUSIBLE_TOKENS)
        if (
            self.drafted_tokens is None
            or not 0 <= (self.accepted_tokens or 0) <= self.drafted_tokens
        ):
            self.drafted_tokens = self.accepted_tokens = None

    def start_earlier(self, wait_s: float) -> None:
        """Count its times from so many seconds before it was sent."""
        self.sent_s -= wait_s
        for name in ("latency_s", "first_token_s", "first_answer_s", "last_token_s"):
            if seconds := getattr(self, name):
                setattr(self, name, seconds + wait_s)

    def read_less_than(self, other: "Response") -> bool:
        """Return whether it had under half as many uncached prompt tokens as `other`."""
        ours = self.uncached_tokens
        theirs = other.uncached_tokens
        return ours is not None and theirs is not None and 2 * ours < theirs

    @property
    def uncached_tokens(self) -> int | None:
        """The prompt tokens that the server had to read, where it counts any."""
        return self.prompt_tokens and self.prompt_tokens - (self.cached_tokens or 0)

    @property
    def reached_no_model(self) -> bool:
        """Whether it was rate limited or never sent, and so says nothing about labels."""
        return self.is_rate_limited or self.failure == "unsent"

    @property
    def is_bad_request(self) -> bool:
        """Whether the server rejected the request because of its content."""
        return self.status in (400, 413, 422)

    @property
    def is_rate_limited(self) -> bool:
        """Whether it met HTTP 429, as its status or as an error event before any text."""
        if self.status == 429:
            return True
        return not self.chunks and not _RATE_LIMIT_CODES.isdisjoint(self.error_code.split())

    @property
    def answered_in_reasoning(self) -> bool:
        """Whether the server put the JSON answer in its reasoning field, and none in the text."""
        thoughts = self.reasoning.strip()
        return not self.text.strip() and thoughts.startswith("{") and thoughts.endswith("}")

    @property
    def thought(self) -> bool:
        """Whether the model wrote any reasoning."""
        return bool(
            self.reasoning.strip()
            or self.reasoning_tokens
            or self.text.lstrip().startswith("<think>")
        )


class Sample(msgspec.Struct, tag="sample", kw_only=True, omit_defaults=True):
    """A reading of this machine during a pass."""

    at_s: float
    gpu_bytes: int | None = None
    gpu_memory_of: Literal["server", "device", "all processes"] | None = None
    gpu_busy: float | None = None
    gpu_watts: float | None = None
    server_bytes: int | None = None
    server_cpu_s: float | None = None  # cumulative


class Gauges(msgspec.Struct, tag="gauges", kw_only=True, omit_defaults=True):
    """A reading of the server's own metrics during a pass."""

    at_s: float
    waiting: float | None = None  # requests
    kv_cache: float | None = None  # the share in use, on the fullest replica


class ClientFacts(msgspec.Struct, kw_only=True):
    """The load and the CPU use of one sending process, while its scored requests were out."""

    worker: int = 0
    transport: TransportName = "aiohttp"
    slots: int
    stalled_slots: int = 0  # whose lead-in request never returned
    filler_stopped: bool = False  # at its limit or at a stall, while scored requests were out
    peak_in_flight: int
    mean_in_flight: float
    cpu_share: float
    cpu_per_request_s: float
    loop_lag_s: float  # how long a ready event typically waited
    loop_lag_max_s: float


class CpuUse(msgspec.Struct, kw_only=True):
    """The use of this machine's CPU during a pass, as shares of all its cores."""

    idle: float
    other_work: float  # neither evalkit's nor the server's


class PassEnd(msgspec.Struct, tag="end", kw_only=True):
    """The last line. A file without it is an unfinished pass."""

    responses: int = 0  # of every role
    clients: list[ClientFacts]
    counters: dict[str, float] = {}  # what the server's own counters grew by
    cpu: CpuUse | None = None
    server_away: bool = False  # the server was unavailable, so the pass is to be redone


Line = PassStart | Response | Sample | Gauges | PassEnd
