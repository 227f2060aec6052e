"""The failure policy of every verb: what kind a failure is, and what is done about it.

| kind | response |
| --- | --- |
| the row's own | It is that row's outcome, and counts against no server. |
| transient | A job retries, on another replica if there is one. |
| rate limit | The request waits as asked, and is sent again (`sender.py`). |
| account | If a request that should succeed fails alike, the backend is stopped. |
| an unhealthy server | It is out of use until a known good request succeeds (`recovery.py`). |
| a stall | It is reported. A job sends the row again, and a pass sends no more filler. |
"""

import math
import random
import re
from enum import Enum, auto

from evalkit.errors import EvalkitError
from evalkit.store.facts import Response
from evalkit.task.request import Request
from evalkit.task.task import tokens_needed, was_cut_to_fit

MAX_SPARE_ATTEMPTS = 3  # for a row that failed on an unhealthy server, which it may have crashed
MIN_PATIENCE_S = 30
_MAX_ATTEMPTS = 6
_MAX_ATTEMPTS_BY_OUTCOME = {
    "timeout": 2,
    "truncated": 2,
    "refused": 2,
}  # slow, and likely to fail alike
_FIRST_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 30
_STALL_FACTOR = 10
_MIN_STALL_S = 30
_FILLER_PER_REQUEST = 2
_FILLER_PER_SLOT = 4

_QUOTA_CODES = {"insufficient_quota", "billing_hard_limit_reached", "insufficient_credits"}
_ACCOUNT_CODES = {"401", "402", "403", *_QUOTA_CODES}
_LENGTH_CODES = {"context_length_exceeded", "exceed_context_size_error", "string_above_max_length"}
_LENGTH_MESSAGE = re.compile(
    r"context|too (long|large)|maximum.{0,30}(length|tokens)", re.IGNORECASE
)


class WorkStopped(EvalkitError):
    """The work cannot go on for now. What is finished is kept, and `--resume` does the rest."""


class FailureKind(Enum):
    """The likely cause of a failed request, judged by that request alone."""

    ROW = auto()
    TRANSIENT = auto()
    RATE_LIMIT = auto()
    ACCOUNT = auto()


def failure_kind(response: Response) -> FailureKind | None:
    """Classify a request that got no whole answer. Return None for one that did."""
    if not response.failure:
        return None
    if not _ACCOUNT_CODES.isdisjoint([str(response.status), *response.error_code.split()]):
        return FailureKind.ACCOUNT
    if response.is_rate_limited:
        return FailureKind.RATE_LIMIT
    if response.is_bad_request:
        return FailureKind.ROW
    return FailureKind.TRANSIENT


def is_account_error(response: Response) -> bool:
    """Return whether a request failed because of its key, its permissions or a spent quota."""
    return failure_kind(response) is FailureKind.ACCOUNT


def suggests_outage(response: Response) -> bool:
    """Return whether a request failed as every one would if the server or the account were down."""
    is_broken = response.failure == "cut" and not response.finish_reason
    is_silent = response.failure == "connection" or (response.stalled and bool(response.failure))
    is_refused = (response.status or 0) >= 500 or is_account_error(response)
    return is_broken or is_silent or is_refused


def attempts_allowed(outcome: str, response: Response) -> int:
    """Return how many attempts a job gives a row whose last attempt ended like this."""
    if failure_kind(response) in (None, FailureKind.TRANSIENT):
        return _MAX_ATTEMPTS_BY_OUTCOME.get(outcome, _MAX_ATTEMPTS)
    return 1  # a rate limit has had its own retries by now


def backoff_s(failures: int) -> float:
    """Return the wait after so many failures. It doubles, with jitter to spread the retries."""
    doubled_s = _FIRST_BACKOFF_S * 2.0 ** (max(failures, 1) - 1)
    return min(doubled_s, _MAX_BACKOFF_S) * random.uniform(1, 1.5)


def patience_s(at_stake_s: float, longest_s: float) -> float:
    """Return how long to wait out an outage: longer where more work is at stake."""
    return min(max(at_stake_s, MIN_PATIENCE_S), longest_s)


def stall_limit_s(slowest_s: float) -> float:
    """Return the time after which a request has stalled. It is infinite until one returns."""
    if not slowest_s:
        return math.inf
    return max(_STALL_FACTOR * slowest_s, _MIN_STALL_S)


def filler_limit(requests: int, slots: int) -> int:
    """Return the most filler that a pass may send while it waits for its last requests."""
    return max(_FILLER_PER_REQUEST * requests, _FILLER_PER_SLOT * slots)


def too_long_cause(
    request: Request, response: Response, context: int, *, sets_context: bool
) -> str | None:
    """Return why a prompt did not fit the context, or None if it did.

    An error about length is not enough: a server whose cache is full says the same of a short
    prompt. A prompt that the server silently truncated also counts as too long.
    `sets_context` says that the server takes its context from the request, as Ollama does.
    """
    if response.status == 413 or not _LENGTH_CODES.isdisjoint(response.error_code.split()):
        return response.error
    if response.failure:
        is_refused = response.status in (200, 400, 422) and _LENGTH_MESSAGE.search(response.error)
        needed = tokens_needed(request.rubric, [request.prompt], request.decoding.max_tokens)
        # An error within a stream may be transient, so there the prompt must exceed the context.
        threshold = context if response.status == 200 else context / 2
        if is_refused and needed > threshold:
            return response.error
        return None
    tokens = response.prompt_tokens
    if not tokens or len(request.prompt) + len(request.rubric) < context / 4:
        return None
    if sets_context and request.fills_the_context(tokens):
        return f"the server counted {tokens:,} tokens in a context of {context:,}, so it was cut"
    if was_cut_to_fit(tokens, request.rubric, request.prompt, context):
        characters = len(request.rubric) + len(request.prompt)
        return f"the server counted {tokens:,} tokens for {characters:,} characters, so it was cut"
    return None
