"""A pass under arrivals: times from when each request was due, and whether the server kept up."""

from collections.abc import Sequence
from statistics import linear_regression, pvariance

from msgspec.structs import replace

from evalkit.analysis.scoring.steady import INSTANT_S
from evalkit.store.facts import Response

_BEYOND_NOISE = 3  # standard errors
_GROWING = 0.1  # seconds of latency for each second
_TIMES_THE_QUICKEST = 4


def from_due(response: Response) -> Response:
    """Whoever sent it has been waiting since then, however late it left."""
    if not (wait_s := response.late_s + response.held_s):
        return response
    times = ("latency_s", "first_token_s", "first_answer_s", "last_token_s")
    known = {name: value + wait_s for name in times if (value := getattr(response, name))}
    return replace(response, sent_s=response.sent_s - wait_s, **known)


def was_cut(responses: Sequence[Response]) -> bool:
    return any(one.failure == "unsent" for one in responses)


def backlog_grew(own: Sequence[Response], padding: Sequence[Response]) -> bool:
    if was_cut(own):
        return True
    latencies = [one.latency_s for one in (*own, *padding) if not one.failure]
    return _growth(own) > _GROWING and max(latencies) > _TIMES_THE_QUICKEST * min(latencies)


def seconds_of(own: Sequence[Response], padding: Sequence[Response], rate: float) -> float:
    """What the requests took to arrive; or to be answered, where answers fell behind."""
    sent = [one for one in own if one.failure != "unsent"]
    if len(sent) == len(own):
        return len(own) / rate * (1 + _growth(own))
    ended = [one for one in (*sent, *padding) if one.failure != "abandoned"]
    span_s = max(one.sent_s + one.latency_s for one in ended) - min(one.sent_s for one in ended)
    return len(sent) * max(span_s / len(ended), 1 / rate, INSTANT_S)


def _growth(responses: Sequence[Response]) -> float:
    """The slope of latency over time, where it clearly rises."""
    answered = [(one.sent_s, one.latency_s) for one in responses if not one.failure]
    if len(answered) < 5 or len({due for due, _ in answered}) < 2:
        return 0.0
    due, latency = zip(*answered, strict=True)
    slope = linear_regression(due, latency).slope
    variance = max(pvariance(latency) / pvariance(due) - slope**2, 0) / (len(due) - 2)
    return slope if slope > max(_BEYOND_NOISE * variance**0.5, 1e-6) else 0.0
