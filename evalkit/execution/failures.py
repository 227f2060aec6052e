"""The failure policy of every verb. A failure is judged by what the server does next.

When a request fails, one that succeeded before is sent again:

| that request | the failure is | response |
| --- | --- | --- |
| succeeds | the row's own | It holds up no other row. A job retries it, unless it was refused. |
| is throttled | passing | All requests wait, for up to a minute (`rate_limit.py`). |
| is refused | the account's | The backend is stopped. |
| fails otherwise | an outage | The server is out of use until it succeeds (`recovery.py`). |

In a job that adapts its concurrency, a request that meets a busy server first waits alone, for as
long as others are answered. That lowers the load at once, and leaves none of a rate limit unused.

A stall is reported. A job then sends the row again, and a pass sends no more filler.
"""

import math
import random
import re
from http import HTTPStatus

from evalkit.errors import EvalkitError
from evalkit.store.facts import Response

MAX_SPARE_ATTEMPTS = 3  # for a row that failed on an unhealthy server, which it may have crashed
MIN_PATIENCE_S = 30
RATE_WINDOW_S = 65  # rate limits are counted by the minute
_MAX_ATTEMPTS = 6
_MAX_THROTTLED_ATTEMPTS = 3  # for a row that is throttled while others are answered
_FINAL_STATUSES = (400, 401, 402, 403, 413, 422)
# These are slow, and likely to fail alike.
_MAX_ATTEMPTS_BY_OUTCOME = {"timeout": 2, "truncated": 2, "refused": 2}
_FIRST_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 30
_MAX_OWN_WAITS = 6
_MAX_OWN_WAIT_S = 2  # a server that asks for more gets no request at all meanwhile
_STALL_FACTOR = 10
_MIN_STALL_S = 30
_FILLER_PER_REQUEST = 2
_FILLER_PER_SLOT = 4


class WorkStopped(EvalkitError):
    """The work cannot go on for now. What is finished is kept, and `--resume` does the rest."""


class CapReached(WorkStopped):
    """Any further work could cost more than `--max-cost`."""


def is_throttled(response: Response) -> bool:
    """Return whether the server asked for a wait: with HTTP 429, or with Retry-After."""
    is_too_large = response.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE  # no wait mends that
    is_error = (response.status or 0) >= HTTPStatus.BAD_REQUEST
    asks_to_wait = is_error and response.retry_after_s is not None
    return response.is_rate_limited or (asks_to_wait and not is_too_large)


def is_overload(response: Response) -> bool:
    """Return whether a request failed as one does when too many are sent: 429, 503 or a timeout."""
    is_busy = _error_status(response) == HTTPStatus.SERVICE_UNAVAILABLE
    return is_busy or is_throttled(response) or response.failure == "timeout"


def is_refused(response: Response) -> bool:
    """Return whether a request failed with a 4xx status that does not ask for another try."""
    status = _error_status(response)
    return (
        400 <= status < 500 and status != HTTPStatus.REQUEST_TIMEOUT and not is_throttled(response)
    )


def _error_status(response: Response) -> int:
    """Return the status of a server's error, which an error in a stream gives as its code."""
    if response.failure != "server":
        return 0
    if (response.status or 0) >= HTTPStatus.MULTIPLE_CHOICES:
        return response.status or 0
    codes = (int(code) for code in response.error_code.split() if re.fullmatch(r"[45]\d\d", code))
    return next(codes, 0)


def suggests_outage(response: Response) -> bool:
    """Return whether a request failed as every one would if the server were down."""
    is_broken = response.failure == "cut" and not response.finish_reason
    is_silent = response.failure == "connection" or (response.stalled and bool(response.failure))
    is_error = response.failure == "server" and not (is_refused(response) or is_throttled(response))
    return is_broken or is_silent or is_error


def attempts_allowed(outcome: str, response: Response) -> int:
    """Return how many attempts a job gives a row whose last attempt ended like this."""
    if is_throttled(response):
        is_worth_waiting = (response.retry_after_s or 0) <= RATE_WINDOW_S
        return _MAX_THROTTLED_ATTEMPTS if is_worth_waiting else 1
    if response.status in _FINAL_STATUSES:
        return 1
    return _MAX_ATTEMPTS_BY_OUTCOME.get(outcome, _MAX_ATTEMPTS)


def backoff_s(failures: int) -> float:
    """Return the wait after so many failures. It doubles, with jitter to spread the retries."""
    doubled_s = _FIRST_BACKOFF_S * 2.0 ** (max(failures, 1) - 1)
    return min(doubled_s, _MAX_BACKOFF_S) * random.uniform(1, 1.5)


def own_wait_s(response: Response, tries: int) -> float:
    """Return how long a request that met a busy server waits alone, or 0 if it does not."""
    is_busy = is_overload(response) and response.failure != "timeout"
    if not is_busy or tries > _MAX_OWN_WAITS or (response.retry_after_s or 0) > _MAX_OWN_WAIT_S:
        return 0.0
    return (response.retry_after_s or 0) + random.uniform(0, backoff_s(min(tries + 1, 3)))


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
